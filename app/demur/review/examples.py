"""Handing a model's verdicts to retraining."""

import json
from collections.abc import Iterator
from functools import partial

from sqlalchemy import Connection, select

from demur.bundles.bundle import Bundle
from demur.core.errors import DataError
from demur.core.retraining import Attempts, Example, Verdicts
from demur.monitor.ledger.fair_sample import FairSample, kept_apart_sample, lot_of
from demur.monitor.ledger.streams import read_streams
from demur.monitor.ledger.tables import ledger
from demur.monitor.shift import find_shift
from demur.review import added_classes, backlog
from demur.review.arrivals import GIVEN_DRAWS
from demur.review.attachments import read_attachment
from demur.review.cases import HAS_IMAGE
from demur.review.tables import cases, originals
from demur.storage.database import Database


def read_verdicts(
    database: Database, bundle: Bundle, fair_since: float, attempts: Attempts
) -> Verdicts:
    """`bundle` is the version in service."""
    with database.reading() as connection:
        shift, changed_at = find_shift(connection, bundle)
        sample = kept_apart_sample(connection, bundle.name, max(fair_since, changed_at))
        return Verdicts(
            examples=list(_examples(connection, bundle, sample, max(fair_since, changed_at))),
            read_image=partial(_read_image, database),
            read_mask=partial(_read_mask, database),
            added_classes=added_classes.read(connection, bundle.name),
            waiting=backlog.waiting(connection, bundle.name).open,
            held_back=sum(drawn.is_known for drawn in sample.outside),
            lost=sample.lost,
            shift=shift,
            fair_since=max(fair_since, changed_at),
            attempts=attempts,
        )


def _examples(
    connection: Connection, bundle: Bundle, sample: FairSample, since: float
) -> Iterator[Example]:
    manifest, fair = bundle.manifest, {drawn.case_id: drawn for drawn in sample.inside}
    alike = [
        stream.id
        for stream in read_streams(connection, model=bundle.name).values()
        if stream.open_task().shares_truths_with(bundle.task)
    ]
    has_verdict = cases.c.outcome.in_(["label", "none_of_these"])
    query = (
        select(cases.c.id, cases.c.group_name, cases.c.truth, has_verdict.label("has_verdict"))
        .add_columns((ledger.c.kept_apart & (ledger.c.at > since)).label("kept_apart"))
        .join_from(cases, ledger, ledger.c.case_id == cases.c.id)
        .where(cases.c.stream_id.in_(alike), has_verdict | ledger.c.kept_apart)
        .order_by(cases.c.id)
    )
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
            )


def _read_image(database: Database, example: Example) -> bytes:
    with database.reading() as connection:
        image = connection.scalar(select(originals.c.image).filter_by(case_id=example.case))
    if image is None:
        raise _deleted_meanwhile(example)
    return bytes(image)


def _read_mask(database: Database, example: Example) -> str:
    with database.reading() as connection:
        mask = read_attachment(connection, example.case, str(example.truth))
    if mask is None:
        raise _deleted_meanwhile(example)
    return mask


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
    if draws := stored.get(GIVEN_DRAWS):
        rows = [dict(zip(draws["classes"], row, strict=True)) for row in draws["values"]]
    if len(rows) != manifest.samples:
        return None
    return [[row[name] for name in manifest.classes] for row in rows]
