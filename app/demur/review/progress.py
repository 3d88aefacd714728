"""How far a model's verdicts have come, for a person to see."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from sqlalchemy import Connection

from demur.monitor.ledger.counts import Counts, read_counts
from demur.monitor.ledger.measures import Measure
from demur.monitor.ledger.streams import read_streams
from demur.review import added_classes, backlog

ABOUT_VERDICTS = (
    *(Measure.TEACHING, Measure.KEPT_APART),
    *(Measure.KEPT_APART_WITHOUT_TRUTH, Measure.WITHOUT_CLASS),
)


@dataclass(frozen=True)
class Progress:
    waiting: int
    # Verdicts by class, which is empty for a value or a mask.
    teaching: Counter[str]
    kept_apart: Counter[str]
    kept_apart_without_truth: int
    # The added classes that the version in service does not know, and those removed again.
    added: list[str]
    removed: list[str]
    # Verdicts that are "none of these", or name a removed class.
    without_class: int


def read_progress(connection: Connection, model: str, known: Sequence[str]) -> Progress:
    """`known` are the classes of the version in service."""
    by_stream = read_counts(
        connection, list(read_streams(connection, model=model)), measures=ABOUT_VERDICTS
    )
    counts = sum(by_stream.values(), Counts())
    added = [name for name in added_classes.read(connection, model) if name not in known]
    named = counts[Measure.TEACHING] + counts[Measure.KEPT_APART]
    removed = sorted(named.keys() - {"", *known, *added})
    return Progress(
        waiting=backlog.waiting(connection, model).open,
        teaching=counts[Measure.TEACHING],
        kept_apart=counts[Measure.KEPT_APART],
        kept_apart_without_truth=counts.total(Measure.KEPT_APART_WITHOUT_TRUTH),
        added=added,
        removed=removed,
        without_class=counts.total(Measure.WITHOUT_CLASS) + sum(named[name] for name in removed),
    )
