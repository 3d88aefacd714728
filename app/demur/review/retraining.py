"""What the queue has for retraining, and letting the new version reorder the waiting cases."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from sqlalchemy import Connection, select, update

from demur.bundles.bundle import Bundle
from demur.core.errors import DataError, DemurError
from demur.core.labels import by_class
from demur.core.retraining import Attempts, Example, Verdicts
from demur.images.studies import files_in
from demur.models.predictor import Predictor
from demur.monitor.ledger.counts import Counts, read_counts
from demur.monitor.ledger.fair_sample import FairSample, kept_apart_sample, lot_of
from demur.monitor.ledger.measures import Measure
from demur.monitor.ledger.streams import read_streams, stream_ids_of
from demur.monitor.ledger.tables import ledger
from demur.monitor.retraining import find_shift
from demur.review import added_classes
from demur.review.cases import HAS_IMAGE, IS_STUDY
from demur.review.intake import GIVEN_DRAWS
from demur.review.stored_cases import read_attachment, read_backlog
from demur.review.tables import PENDING, TEACHES, cases, originals
from demur.storage.database import Database

CASES_AT_ONCE = 64
ABOUT_VERDICTS = (
    *(Measure.TEACHING, Measure.KEPT_APART),
    *(Measure.KEPT_APART_WITHOUT_TRUTH, Measure.WITHOUT_CLASS),
)


@dataclass(frozen=True)
class Progress:
    """How far a model's verdicts have come, for a person to see."""

    waiting: int
    # Verdicts by the key of their classes, which is empty for a value or a mask.
    teaching: Counter[str]
    kept_apart: Counter[str]
    kept_apart_without_truth: int
    # The added classes that the version in service does not know, and those removed again.
    added: list[str]
    removed: list[str]
    # Verdicts that are "none of these", or name a removed class.
    without_class: int


def read_progress(
    connection: Connection, model: str, known: Sequence[str], part: str = ""
) -> Progress:
    """`known` are the classes of the version in service."""
    by_stream = read_counts(
        connection, stream_ids_of(connection, model, part), measures=ABOUT_VERDICTS
    )
    counts = sum(by_stream.values(), Counts())
    added = [name for name in added_classes.read(connection, model) if name not in known]
    named = counts[Measure.TEACHING] + counts[Measure.KEPT_APART]
    removed = sorted(by_class(named).keys() - {*known, *added})
    return Progress(
        waiting=read_backlog(connection, model, part).open,
        teaching=counts[Measure.TEACHING],
        kept_apart=counts[Measure.KEPT_APART],
        kept_apart_without_truth=counts.total(Measure.KEPT_APART_WITHOUT_TRUTH),
        added=added,
        removed=removed,
        without_class=counts.total(Measure.WITHOUT_CLASS) + sum(named[name] for name in removed),
    )


def read_verdicts(
    database: Database, bundle: Bundle, fair_since: float, attempts: Attempts
) -> Verdicts:
    """Return all that retraining needs from the queue. `bundle` is the version in service."""
    with database.reading() as connection:
        shift, changed_at = find_shift(connection, bundle)
        fair_since = max(fair_since, changed_at)
        sample = kept_apart_sample(connection, bundle.name, fair_since)
        added = () if bundle.manifest.catch_all else added_classes.read(connection, bundle.name)
        return Verdicts(
            examples=list(_examples(connection, bundle, sample, fair_since)),
            read_image=partial(_read_image, database),
            read_attachment=partial(_read_attachment, database),
            added_classes=added,
            waiting=read_backlog(connection, bundle.name).open,
            held_back=sum(drawn.is_known for drawn in sample.outside),
            lost=sample.lost,
            shift=shift,
            fair_since=fair_since,
            attempts=attempts,
        )


def _examples(
    connection: Connection, bundle: Bundle, sample: FairSample, since: float
) -> Iterator[Example]:
    manifest, fair = bundle.manifest, {drawn.case_id: drawn for drawn in sample.inside}
    parts = {
        stream.id: stream.part
        for stream in read_streams(connection, model=bundle.name).values()
        if stream.open_task().shares_truths_with(bundle.task)
    }
    has_verdict = cases.c.outcome.in_(["label", "none_of_these"])
    query = (
        select(cases.c.id, cases.c.group_name, cases.c.truth, has_verdict.label("has_verdict"))
        .add_columns((ledger.c.kept_apart & (ledger.c.at > since)).label("kept_apart"))
        .add_columns(cases.c.stream_id, cases.c.study_size)
        .join_from(cases, ledger, ledger.c.case_id == cases.c.id)
        .where(cases.c.stream_id.in_(parts), has_verdict | ledger.c.kept_apart)
        .order_by(cases.c.id)
    )
    # A new version is certified for the unit of the default policy.
    query = query.where(IS_STUDY if bundle.policy(None)[1].study else ~IS_STUDY)
    if manifest.takes_images:
        query = query.where(HAS_IMAGE)
    for case in connection.execute(query.execution_options(yield_per=1_000)):
        drawn = fair.get(case.id)
        if not (case.has_verdict or drawn):
            continue
        scores = None if manifest.takes_images else _read_scores(connection, case.id, bundle)
        if manifest.takes_images or scores:
            yield Example(
                case.id,
                case.group_name,
                case.truth,
                lot_of(case.id, case.group_name),
                kept_apart=case.kept_apart,
                fair=drawn is not None,
                is_known=drawn is None or drawn.is_known,
                scores=scores,
                part=parts[case.stream_id],
                study_size=case.study_size,
            )


def _read_image(database: Database, example: Example) -> bytes:
    with database.reading() as connection:
        image = connection.scalar(select(originals.c.image).filter_by(case_id=example.case))
    if image is None:
        raise _deleted_meanwhile(example)
    return files_in(bytes(image), example.study_size)[example.image]


def _read_attachment(database: Database, example: Example) -> str:
    with database.reading() as connection:
        content = read_attachment(connection, example.case, str(example.truth))
    if content is None:
        raise _deleted_meanwhile(example)
    return content


def _deleted_meanwhile(example: Example) -> DataError:
    # Going on without it would let a deletion hide an error.
    return DataError(f"Case {example.case} was deleted meanwhile; retrain again.")


def _read_scores(connection: Connection, case: str, bundle: Bundle) -> list[list[float]] | None:
    """None if they are of another version, or are not as many draws as its policies are for."""
    text = connection.scalar(select(originals.c.assessment).filter_by(case_id=case))
    stored, manifest = json.loads(text or "null"), bundle.manifest
    if not stored or stored["model"]["version"] != bundle.version:
        return None
    rows = [stored["probabilities"]]
    draws = stored.get(GIVEN_DRAWS)
    if draws:
        rows = [dict(zip(draws["classes"], row, strict=True)) for row in draws["values"]]
    if len(rows) != manifest.samples:
        return None
    return [[row[name] for name in manifest.classes] for row in rows]


def reorder(database: Database, model: str, predictor: Predictor) -> int:
    """Let a new version say which waiting cases would teach it most, and return how many it saw.

    Those that are kept apart keep their random order.
    """
    with database.reading() as connection:
        waiting = select(cases.c.id).where(PENDING, TEACHES, ~IS_STUDY, cases.c.model == model)
        ids = connection.scalars(waiting.order_by(cases.c.id)).all()
    judged, step = 0, predictor.input.batch_size(CASES_AT_ONCE)
    for start in range(0, len(ids), step):
        pixels = {}
        for case in ids[start : start + step]:
            with database.reading() as connection:
                image = connection.scalar(select(originals.c.image).filter_by(case_id=case))
            # A case may have no image, or may have been deleted meanwhile.
            with suppress(DemurError):
                pixels[case] = predictor.read(image or b"")
        assessments = predictor.assess(list(pixels.values()))
        with database.writing() as connection:
            for case, assessment in zip(pixels, assessments, strict=True):
                this = update(cases).where(cases.c.id == case)
                connection.execute(this.values(worth=predictor.task.worth(assessment)))
        judged += len(pixels)
    return judged
