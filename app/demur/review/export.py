"""Writing reviewed cases as labelled data."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path

from sqlalchemy import ColumnElement, Connection, and_, func, select

from demur.cells import squashed
from demur.core.errors import DataError, OptionError
from demur.core.files import replacing, write_atomically
from demur.core.tags import tags_of
from demur.images.reader import file_type
from demur.images.studies import files_in
from demur.monitor.ledger.fair_sample import FairSample, even_sample
from demur.monitor.ledger.groups import images_since
from demur.monitor.ledger.streams import Stream, read_streams
from demur.monitor.ledger.tables import streams
from demur.review.cases import HAS_IMAGE, IS_STUDY, read_assessments
from demur.review.stored_cases import StoredCase, read_truth, within
from demur.review.tables import cases, originals
from demur.tables import USUAL_NAMES, Cell, csv_lines

LABELS = "labels.csv"
CLASSES = "classes.json"
# The cases of a random sample that have no truth. Calibration counts them against a promise.
UNKNOWN = "unknown.csv"
# After `path`, and the column that is named like the verdict's field.
COLUMNS = (
    *("group", "sampling", "case", "reference", "file", "created_at", "audit"),
    *("predicted", "model", "model_version", "policy", "policy_version"),
)
# A tag with such a name has the column `tag:NAME`, since the plain one means something else.
TAKEN_NAMES = {"study", *USUAL_NAMES, *map(squashed, COLUMNS)}
CASES_AT_ONCE = 1_000


@dataclass
class Selection:
    # Its task and classes are those of the export.
    latest: Stream
    sampling: str
    # The ids of cases, in order.
    labelled: list[str]
    tag_names: list[str]
    has_studies: bool
    unknown: list[str] = field(default_factory=list)
    lost: int = 0
    # What the person exporting should know about what was left out.
    remarks: list[str] = field(default_factory=list)

    @property
    def tag_columns(self) -> list[str]:
        return [f"tag:{name}" if squashed(name) in TAKEN_NAMES else name for name in self.tag_names]

    def tag_cells(self, stream: Stream) -> list[Cell]:
        return list(map(tags_of(stream.part).get, self.tag_names))


def choose(
    connection: Connection, *, model: str | None, since: float, random_sample: bool, part: str = ""
) -> Selection:
    model = _one_model(connection, model)
    known = read_streams(connection, model=model)
    ours = and_(cases.c.model == model, cases.c.created_at >= since, *within(part))
    has_verdict, has_truth = cases.c.outcome.is_not(None), cases.c.outcome == "label"
    newest = select(cases.c.stream_id, IS_STUDY).where(ours, has_truth).order_by(cases.c.id.desc())
    stream_id, has_studies = connection.execute(newest.limit(1)).first() or (min(known), False)
    latest = known[stream_id]
    task = latest.open_task()
    alike = (IS_STUDY if has_studies else ~IS_STUDY) & cases.c.stream_id.in_(
        [key for key, stream in known.items() if stream.open_task().shares_truths_with(task)]
    )
    usable = _ids(connection, ours, alike, HAS_IMAGE)
    labelled = _ids(connection, ours, alike, HAS_IMAGE, has_truth)
    tag_names = sorted({name for stream in known.values() for name in tags_of(stream.part)})
    selection = Selection(latest, "reviewed", labelled, tag_names, has_studies)
    if random_sample:
        _narrow(selection, even_sample(connection, model, since), usable, since)
    elif _count(connection, ours, has_verdict) == images_since(connection, model, since):
        selection.sampling = "random"
        selection.unknown = sorted(set(usable) - set(selection.labelled))
        selection.remarks.append("Every image was reviewed, so these are a whole sample.")
    left_out = {
        "Left out as 'none of these' or unusable": cases.c.outcome != "label",
        "Left out for an earlier task, other classes or another unit": has_truth & ~alike,
        "Left out for having no image": has_truth & alike & ~HAS_IMAGE,
        "Labels that still await a second opinion": has_truth & (cases.c.state == "disputed"),
    }
    for words, condition in left_out.items():
        amount = _count(connection, ours, condition)
        if amount:
            selection.remarks.append(f"{words}: {amount:,}.")
    if selection.unknown or selection.lost:
        selection.remarks.append(
            f"{UNKNOWN} lists {len(selection.unknown):,} cases with no truth that can confirm a "
            f"promise, and {selection.lost:,} that were deleted. Calibration counts each as an "
            "error unless it is referred."
        )
    if not selection.labelled:
        raise DataError(" ".join(["There is no labelled case to export.", *selection.remarks]))
    return selection


def _narrow(selection: Selection, sample: FairSample, usable: Sequence[str], since: float) -> None:
    if not sample.chance:
        raise DataError("A random sample needs cases from a time when DEMUR_AUDIT_RATE was not 0.")
    # Scouts that set a limit were chosen for having verdicts.
    drawn = [each for each in sample.inside if not (sample.outside and each.is_scout)]
    confirming = {each.case_id for each in drawn if each.is_known}
    selection.sampling, selection.lost = "random", sample.lost
    selection.labelled = [case for case in selection.labelled if case in confirming]
    unknown = {each.case_id for each in drawn} - set(selection.labelled)
    selection.unknown = [case for case in usable if case in unknown]
    if sample.start > since:
        selection.remarks.append(
            f"It starts at {_moment(sample.start)}, since retention has removed earlier cases."
        )
    unit = "group, through one of its images," if any(each.group for each in drawn) else "image"
    selection.remarks.append(
        f"Each {unit} had a {sample.chance * 100:.3g}% chance of being in the sample."
        if sample.chance < 1
        else "Every image became a case, so none is left out by chance."
    )
    if sample.outside:
        still_open = sum(each.is_open for each in (*sample.inside, *sample.outside))
        selection.remarks.append(
            f"Answering its {still_open:,} open cases would add up to "
            f"{len(sample.inside) + len(sample.outside) - len(drawn):,}."
        )


def write(
    connection: Connection, selection: Selection, folder: Path, advance: Callable[[], None]
) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise OptionError(f"{folder} is not an empty folder; export to a new one.")
    (folder / "images").mkdir(parents=True)
    known, task = read_streams(connection), selection.latest.open_task()
    if task.classes and not task.labels:
        # The table does not name them.
        (folder / CLASSES).write_text(json.dumps(task.classes) + "\n")
    if selection.unknown or selection.lost:
        _write_unknown(connection, selection, folder)
    # The table appears only once all its images are there.
    with replacing(folder / LABELS) as file:
        header = ["path", task.truth_field, *COLUMNS, *selection.tag_columns]
        header += ["study"] * selection.has_studies
        file.write(csv_lines([header]).encode())
        for case, path in _write_images(connection, selection.labelled, folder, "images"):
            stream = known[case.stream_id]
            reply = read_assessments(connection, [case.id])[case.id]
            truth = read_truth(connection, case.id, task, case.truth)
            truth_cell, predicted = task.export_cells(reply, truth, folder, case.id)
            cells = (
                *(path, truth_cell, case.group_name, selection.sampling, case.id, case.reference),
                *(case.file_name, _moment(case.created_at), str(case.audit).lower()),
                *(predicted, case.model, stream.model.version),
                *(stream.policy, stream.policy_version, *selection.tag_cells(stream)),
                *[case.id] * selection.has_studies,
            )
            file.write(csv_lines([cells]).encode())
            advance()


def _write_unknown(connection: Connection, selection: Selection, folder: Path) -> None:
    (folder / "unknown").mkdir()
    rows: list[Sequence[Cell]] = [("path", "group", "case", *selection.tag_columns)]
    known = read_streams(connection)
    for case, path in _write_images(connection, selection.unknown, folder, "unknown"):
        rows.append((path, case.group_name, case.id, *selection.tag_cells(known[case.stream_id])))
    rows += [(None, None, "deleted", *(None for _ in selection.tag_names))] * selection.lost
    write_atomically(folder / UNKNOWN, csv_lines(rows))


def _write_images(
    connection: Connection, ids: Sequence[str], folder: Path, inside: str
) -> Iterator[tuple[StoredCase, str]]:
    """Yield each case with each path, from `folder`, that an image of it was written to."""
    for first in range(0, len(ids), CASES_AT_ONCE):
        query = select(cases).where(cases.c.id.in_(ids[first : first + CASES_AT_ONCE]))
        for row in connection.execute(query.order_by(cases.c.id)).all():
            stored = select(originals.c.image).where(originals.c.case_id == row.id)
            files = files_in(connection.execute(stored).scalar_one(), row.study_size)
            for number, image in enumerate(files, start=1):
                name = f"{row.id}-{number}" if row.study_size else row.id
                path = f"{inside}/{name}{file_type(image).suffix}"
                (folder / path).write_bytes(image)
                yield StoredCase(*row), path


def _one_model(connection: Connection, model: str | None) -> str:
    names: list[str] = sorted(connection.scalars(select(streams.c.model).distinct()))
    if not names:
        raise DataError("There is no case to export.")
    if model is None and len(names) == 1:
        return names[0]
    if model is None or model not in names:
        raise OptionError(f"Name a model with --model: one of {', '.join(names)}.")
    return model


def _ids(connection: Connection, *conditions: ColumnElement[bool]) -> list[str]:
    return list(connection.scalars(select(cases.c.id).where(*conditions).order_by(cases.c.id)))


def _count(connection: Connection, *conditions: ColumnElement[bool]) -> int:
    query = select(func.count()).select_from(cases).where(*conditions)
    return connection.execute(query).scalar_one()


def _moment(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="seconds")
