"""Reading cases."""

from collections.abc import Sequence
from dataclasses import dataclass

from sqlalchemy import Connection, exists, func, select

from demur.core.errors import NotFoundError
from demur.core.tags import tags_of
from demur.images import ImageLimits, IntensityRange
from demur.images.previews import Windowed, read_windowed
from demur.images.studies import contact_sheet, files_in, side_on_sheet
from demur.monitor.ledger.streams import Stream, read_stream, read_streams
from demur.review.schemas import Case, Entry
from demur.review.stored_cases import (
    StoredCase,
    StoredEntry,
    read_attachment,
    read_case,
    read_history,
    readings,
    standing,
)
from demur.review.tables import cases, originals
from demur.tasks import REPLIES, AnyAssessment, ShownTruth

IS_STUDY = cases.c.study_size > 0
HAS_IMAGE = exists().where(originals.c.case_id == cases.c.id, func.length(originals.c.image) > 0)


@dataclass(frozen=True)
class Original:
    content: bytes
    file_name: str | None
    intensity_range: tuple[float, float] | None
    # Above 0, the content is a ZIP file of that many images.
    study_size: int = 0

    @property
    def files(self) -> list[bytes]:
        return files_in(self.content, self.study_size)

    def preview(
        self, side: int, limits: ImageLimits, window: IntensityRange | None = None
    ) -> Windowed:
        """All its images as one picture."""
        files = self.files
        each_side = side_on_sheet(len(files), side)
        shown = [
            read_windowed(file, each_side, self.intensity_range, window, limits) for file in files
        ]
        sheet, deep = (
            contact_sheet([each.image for each in shown], side),
            [each for each in shown if each.values],
        )
        if not deep:
            return Windowed(sheet)
        values = [value for each in deep for value in each.values or ()]
        return Windowed(sheet, (min(values), max(values)), deep[0].window)


def describe(
    connection: Connection, stored: Sequence[StoredCase], blind_for: str | None = None
) -> list[Case]:
    """The cases as the API shows them.

    The reviewer named by `blind_for` is not shown the assessment, whether a case is an audit, or
    the verdicts of others on a case that awaits another reader.
    """
    ids = [case.id for case in stored]
    streams = read_streams(connection, {case.stream_id for case in stored})
    histories = read_history(connection, ids)
    assessments = {} if blind_for else read_assessments(connection, ids)
    with_image = _ids_with_image(connection, ids)
    described = []
    for case in stored:
        stream, history, state = streams[case.stream_id], histories[case.id], case.state
        shows_verdict = case.shows_verdict
        is_one_of_two = case.readers > 1 and _is_one_of_two(history, blind_for)
        if blind_for and (state == "disputed" or is_one_of_two):
            shows_verdict = is_one_of_two or case.was_read_by(blind_for)
            history = _own_entries(history, blind_for) if shows_verdict else []
            state = "closed" if shows_verdict else "open"
        verdicts = standing(history) if shows_verdict else []
        described.append(
            Case(
                id=case.id,
                task=stream.task,
                state=state,
                revision=case.revision,
                created_at=case.created_at,
                reference=case.reference,
                group=case.group_name,
                tags=tags_of(stream.part),
                file=case.file_name,
                study_size=case.study_size,
                has_image=case.id in with_image,
                model=stream.model,
                policy=stream.policy,
                policy_version=stream.policy_version,
                audit=None if blind_for else case.audit,
                assessment=assessments.get(case.id),
                verdict=_entry(verdicts[-1], stream) if verdicts else None,
                history=[_entry(entry, stream) for entry in history],
            )
        )
    return described


def _is_one_of_two(history: Sequence[StoredEntry], reviewer: str | None) -> bool:
    """Two readers never see each other's verdict, or its absence would tell that they disagree."""
    given = readings(history)
    is_theirs_alone = len(given) <= 2 and not any(reading.final for reading in given)
    return is_theirs_alone and any(reading.reviewer == reviewer for reading in given)


def _own_entries(history: Sequence[StoredEntry], reviewer: str) -> list[StoredEntry]:
    """The reviewer's verdicts, and the undos that took those back."""
    own, authors = [], list[str]()
    for entry in history:
        if entry.action == "undo":
            author = authors.pop()
        else:
            author = entry.reviewer
            authors.append(author)
        if author == reviewer:
            own.append(entry)
    return own


def _entry(entry: StoredEntry, stream: Stream) -> Entry:
    source = {name: getattr(stream, name) for name in ("model", "policy", "policy_version")}
    truth = dict.fromkeys(ShownTruth.model_fields) | stream.open_task().show_truth(entry.truth)
    return Entry.model_validate(vars(entry) | source | truth)


def _ids_with_image(connection: Connection, ids: Sequence[str]) -> set[str]:
    # Both databases know a value's length without reading the value.
    query = select(originals.c.case_id).where(func.length(originals.c.image) > 0)
    return set(connection.scalars(query.where(originals.c.case_id.in_(ids))))


def read_assessments(connection: Connection, ids: Sequence[str]) -> dict[str, AnyAssessment]:
    query = select(originals.c.case_id, originals.c.assessment).where(originals.c.case_id.in_(ids))
    return {row.case_id: REPLIES.validate_json(row.assessment) for row in connection.execute(query)}


def get(connection: Connection, case_id: str, blind_for: str | None = None) -> Case:
    return describe(connection, [read_case(connection, case_id)], blind_for)[0]


def read_original(connection: Connection, case_id: str) -> Original:
    case = read_case(connection, case_id)
    content = connection.scalar(select(originals.c.image).where(originals.c.case_id == case_id))
    if not content:
        raise NotFoundError("No image was sent with this case.", code="no_image")
    stream = read_stream(connection, case.stream_id)
    return Original(content, case.file_name, stream.intensity_range, case.study_size)


def read_mask(
    connection: Connection, case_id: str, revision: int | None, blind_for: str | None
) -> str:
    """The mask of the verdict that holds, or of that revision, if `blind_for` may see it."""
    case = get(connection, case_id, blind_for)
    entry = case.verdict
    if revision is not None:
        entry = next((each for each in case.history if each.revision == revision), None)
    name = entry.mask_sha256 if entry else None
    mask = read_attachment(connection, case_id, name) if name else None
    if mask:
        return mask
    which = "that holds" if revision is None else f"at revision {revision}"
    raise NotFoundError(f"This case has no verdict {which} with a mask.", code="no_mask")
