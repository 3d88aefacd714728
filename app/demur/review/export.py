"""Writing reviewed cases as labelled data."""

import base64
import json
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path

from sqlalchemy import ColumnElement, Connection, exists, func, select

from demur.errors import DataError, OptionError
from demur.files import replacing
from demur.images.file_types import file_type
from demur.monitor.streams import Stream, read_streams
from demur.monitor.tables import streams, tallies
from demur.monitor.tallies import DAY, HOUR, Daily, Hourly
from demur.review.attachments import read_attachment
from demur.review.case_state import StoredCase
from demur.review.cases import read_assessments
from demur.review.tables import cases, originals
from demur.spreadsheet import Cell, csv_lines

LABELS = "labels.csv"
CLASSES = "classes.json"
# After `path`, and the column that is named like the verdict's field.
COLUMNS = (
    *("group", "sampling", "case", "reference", "file", "created_at", "audit"),
    *("predicted", "model", "model_version", "policy", "policy_version"),
)
HAS_IMAGE = exists().where(originals.c.case_id == cases.c.id, func.length(originals.c.image) > 0)


@dataclass
class Selection:
    conditions: list[ColumnElement[bool]]
    sampling: str
    # Its task and classes are those of the export.
    latest: Stream
    count: int = 0
    # What the person exporting should know about what was left out.
    remarks: list[str] = field(default_factory=list)


def choose(
    connection: Connection, *, model: str | None, since: float, random_sample: bool
) -> Selection:
    model = _one_model(connection, model)
    conditions = [cases.c.model == model, cases.c.created_at >= since]
    known = {
        key: each for key, each in read_streams(connection).items() if each.model.name == model
    }
    newest = select(cases.c.stream_id).where(*conditions, cases.c.outcome == "label")
    latest = known[connection.scalar(newest.order_by(cases.c.id.desc()).limit(1)) or min(known)]
    selection = Selection(conditions, "reviewed", latest)
    if random_sample:
        _sample(connection, selection, model, since)
    elif _all_reviewed(connection, selection, model, since):
        selection.sampling = "random"
        selection.remarks.append("Every image was reviewed, so these are a whole sample.")
    if classless := _count(connection, selection, cases.c.outcome != "label"):
        selection.remarks.append(f"Left out as 'none of these' or unusable: {classless:,}.")
    selection.conditions.append(cases.c.outcome == "label")
    alike = [key for key in known if known[key].shares_truths_with(latest.task, latest.classes)]
    if unlike := _count(connection, selection, cases.c.stream_id.not_in(alike)):
        selection.remarks.append(f"Left out for an earlier task or other classes: {unlike:,}.")
    selection.conditions.append(cases.c.stream_id.in_(alike))
    if imageless := _count(connection, selection, ~HAS_IMAGE):
        selection.remarks.append(f"Left out for having no image: {imageless:,}.")
    selection.conditions.append(HAS_IMAGE)
    if disputed := _count(connection, selection, cases.c.state == "disputed"):
        selection.remarks.append(f"Labels that still await a second opinion: {disputed:,}.")
    selection.count = _count(connection, selection)
    if not selection.count:
        raise DataError(" ".join(["There is no labelled case to export.", *selection.remarks]))
    return selection


def _all_reviewed(connection: Connection, selection: Selection, model: str, since: float) -> bool:
    """Whether every image since then became a case, is still here and has a verdict."""
    unanswered = _count(connection, selection, cases.c.outcome.is_(None))
    return not (
        unanswered
        or _images_without_a_case(connection, model, since, audit=True)
        or _images_without_a_case(connection, model, since, audit=False)
    )


def _images_without_a_case(connection: Connection, model: str, since: float, *, audit: bool) -> int:
    """Among the accepted images, or the referred ones, from the start of that hour."""
    start = math.floor(since / HOUR) * HOUR
    images = _tally(connection, Hourly.ACCEPTED if audit else Hourly.REFERRED, model, start)
    kept = select(func.count()).where(
        cases.c.model == model, cases.c.created_at >= start, cases.c.audit == audit
    )
    return images - connection.execute(kept).scalar_one()


def _tally(connection: Connection, measure: Hourly | Daily, model: str, start: int) -> int:
    query = select(func.sum(tallies.c.amount)).where(
        tallies.c.measure == measure.value,
        tallies.c.period >= start,
        tallies.c.stream_id.in_(select(streams.c.id).where(streams.c.model == model)),
    )
    return int(connection.scalar(query) or 0)


def _sample(connection: Connection, selection: Selection, model: str, since: float) -> None:
    """Narrow the selection to a random sample, clear of missing and unanswered cases."""
    selection.sampling = "random"
    ours = streams.c.model == model
    purged_until = connection.scalar(select(func.max(streams.c.purged_until)).where(ours)) or 0
    selection.conditions.append(cases.c.created_at > purged_until)
    if purged_until > since:
        selection.remarks.append(
            f"It starts at {_moment(purged_until)}, since retention has removed earlier cases."
        )
    start = max(since, purged_until)
    if _images_without_a_case(connection, model, start, audit=True):
        _thin(connection, selection)
        deleted = _tally(connection, Daily.SAMPLE_DELETED, model, math.floor(start / DAY) * DAY)
    else:
        selection.remarks.append("Every image became a case, so none is left out by chance.")
        deleted = _images_without_a_case(connection, model, start, audit=False)
    if deleted:
        selection.remarks.append(
            f"Up to {deleted:,} of its cases were deleted on request; "
            "it is random only if that had nothing to do with what they showed."
        )

    # The cases answered first are the doubtful or the easy ones, so stop at the first gap.
    unanswered = cases.c.outcome.is_(None)
    gap = connection.scalar(select(func.min(cases.c.id)).where(*selection.conditions, unanswered))
    if gap is not None:
        later = _count(connection, selection, cases.c.id >= gap)
        waiting = _count(connection, selection, unanswered)
        selection.remarks.append(
            f"It stops before case {gap}, which has no verdict; "
            f"answering the oldest cases would add up to {later:,} ({waiting:,} still open)."
        )
        selection.conditions.append(cases.c.id < gap)


def _thin(connection: Connection, selection: Selection) -> None:
    """Keep the images whose lottery number is below the lowest audit rate that was in force.

    That number is random, and every image below the rate became a case.
    """
    selection.conditions.append(cases.c.audit_rate > 0)
    rate = connection.scalar(select(func.min(cases.c.audit_rate)).where(*selection.conditions))
    if rate is None:
        raise DataError("A random sample needs cases from a time when DEMUR_AUDIT_RATE was not 0.")
    selection.conditions.append(cases.c.lottery < rate)
    selection.remarks.append(f"Each image had a {rate * 100:g}% chance of being in the sample.")


def write(
    connection: Connection, selection: Selection, folder: Path, advance: Callable[[], None]
) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise OptionError(f"{folder} is not an empty folder; export to a new one.")
    (folder / "images").mkdir(parents=True)
    known, truth_field = read_streams(connection), selection.latest.open_task().truth_field
    truth_cells = TRUTH_CELLS[truth_field]
    if selection.latest.classes and not selection.latest.labels:
        # The table does not name them.
        (folder / CLASSES).write_text(json.dumps(selection.latest.classes) + "\n")
    # The table appears only once all its images are there.
    with replacing(folder / LABELS) as file:
        file.write(csv_lines([("path", truth_field, *COLUMNS)]).encode())
        for case, image in _with_images(connection, selection):
            path, stream = f"images/{case.id}{file_type(image).suffix}", known[case.stream_id]
            (folder / path).write_bytes(image)
            truth, predicted = truth_cells(connection, case, folder)
            cells = (
                *(path, truth, case.group_name, selection.sampling, case.id, case.reference),
                *(case.file_name, _moment(case.created_at), str(case.audit).lower()),
                *(predicted, case.model, stream.model.version),
                *(stream.policy, stream.policy_version),
            )
            file.write(csv_lines([cells]).encode())
            advance()


def _label_cells(connection: Connection, case: StoredCase, folder: Path) -> tuple[Cell, Cell]:
    return case.label, case.predicted


def _value_cells(connection: Connection, case: StoredCase, folder: Path) -> tuple[Cell, Cell]:
    return case.value, read_assessments(connection, [case.id])[case.id].answer


def _mask_cells(connection: Connection, case: StoredCase, folder: Path) -> tuple[Cell, Cell]:
    path, mask = (
        f"masks/{case.id}.png",
        read_attachment(connection, case.id, case.mask_sha256 or ""),
    )
    (folder / "masks").mkdir(exist_ok=True)
    (folder / path).write_bytes(base64.b64decode(mask or ""))
    return path, None


# Each gives a case's cells for the truth and for the model's answer, and writes any file they name.
TRUTH_CELLS = {"label": _label_cells, "value": _value_cells, "mask": _mask_cells}


def _with_images(
    connection: Connection, selection: Selection
) -> Iterator[tuple[StoredCase, bytes]]:
    query = select(cases).where(*selection.conditions).order_by(cases.c.id)
    for row in connection.execute(query.execution_options(yield_per=1_000)):
        image = select(originals.c.image).where(originals.c.case_id == row.id)
        yield StoredCase(*row), connection.execute(image).scalar_one()


def _one_model(connection: Connection, model: str | None) -> str:
    names: list[str] = sorted(connection.scalars(select(streams.c.model).distinct()))
    if not names:
        raise DataError("There is no case to export.")
    if model is None and len(names) == 1:
        return names[0]
    if model is None or model not in names:
        raise OptionError(f"Name a model with --model: one of {', '.join(names)}.")
    return model


def _count(connection: Connection, selection: Selection, *more: ColumnElement[bool]) -> int:
    query = select(func.count()).select_from(cases).where(*selection.conditions, *more)
    return connection.execute(query).scalar_one()


def _moment(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="seconds")
