"""A table's cells as a number for each image."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from demur.cells import MARKS, parse_number, read_numbers
from demur.core.errors import DataError, OptionError
from demur.tables import Table
from demur.tasks import TaskName
from demur_training.data.listings import Inventory
from demur_training.data.opening import Reader
from demur_training.data.request import Findings
from demur_training.data.source import Mask, Overview, Rows, Sample, Source

STRATA = 5
# A value is far from the rest if the gap to them is this many times their own range.
FAR = 3


@dataclass(frozen=True)
class RegressionSource(Source):
    """It has no classes. Its `labels` are ranges of the values, which every split should span."""

    task: ClassVar[TaskName] = "regression"
    truth_noun: ClassVar[str] = "values"

    @classmethod
    def of(cls, images: Source, annotations: Sequence[Any]) -> Self:
        labels = _ranges(np.array(annotations, dtype=np.float64))
        return replace(
            super().of(images, annotations), classes=(), labels=labels, classes_fixed=True
        )

    @cached_property
    def values(self) -> NDArray[np.float64]:
        return np.array(self.annotations, dtype=np.float64)

    def with_classes(self, classes: Sequence[str]) -> Self:
        if classes:
            raise OptionError("--classes does not go with regression, which has no classes.")
        return self

    def truths(self, rows: Rows, masks: Iterable[Mask]) -> NDArray[Any]:
        return self.values[rows]

    def overview(self, rows: Rows, masks: Iterable[Mask]) -> Overview:
        values = self.values[rows]
        ranges = _ranges(values)
        names = [
            " to ".join(dict.fromkeys(f"{end:.7g}" for end in (own.min(), own.max())))
            for own in (values[ranges == number] for number in range(ranges.max() + 1))
        ]
        spread = (
            f"Values: mean {values.mean():.4g} and standard deviation {values.std():.4g}, "
            "which is the RMSE to beat."
        )
        return Overview(
            "value", names, lambda some: np.bincount(ranges[some], None, len(names)), [spread]
        )

    def label_texts(self, rows: Rows) -> list[str]:
        return [f"{value:g}" for value in self.values[rows].tolist()]


def _ranges(values: NDArray[np.float64]) -> NDArray[np.int64]:
    """Number each value's fifth of the set, or the value itself if there are only a few."""
    edges = np.unique(values)
    if len(edges) > STRATA:
        edges = np.unique(np.quantile(values, np.arange(1, STRATA) / STRATA, method="lower"))
    return np.searchsorted(edges, values).astype(np.int64)


def read_values(samples: list[Sample], inventory: Inventory) -> Source:
    findings, numbers = inventory.findings, {}
    for table in (listing.table for listing in inventory.listings):
        lines = {each.truth: each.line for each in reversed(samples) if each.origin == table.name}
        numbers[table.name] = _numbers(table, lines, findings) if lines else {}
    kept, values = [], []
    for each in samples:
        if each.truth in numbers[each.origin]:
            kept.append(each)
            values.append(numbers[each.origin][each.truth])
        else:
            findings.problems.append(
                f"{each.origin}, line {each.line}: '{each.truth}' is no number."
            )
    distinct, counts = np.unique(values, return_counts=True)
    for end, next_to_it in ((0, 1), (-1, -2)) if len(distinct) > STRATA else ():
        if counts[end] > 1 and abs(distinct[end] - distinct[next_to_it]) > FAR * np.ptp(
            distinct[1:-1]
        ):
            findings.stop_unless_meant(
                f"value {distinct[end]:g}",
                f"{counts[end]:,} images have the value {distinct[end]:g}, far from the others. "
                "If it means 'missing', empty those cells and pass --skip-unreadable.",
            )
    return RegressionSource.of(Source.of_samples(kept), values)


def _numbers(table: Table, lines: dict[str, int], findings: Findings) -> dict[str, float]:
    """The value of each cell that is a number. `lines` has the first line of every cell."""

    def where(cell: str) -> str:
        return f"'{cell}' on line {lines[cell]}"

    parsed = {cell: parse_number(cell) for cell in lines}
    units = {number.unit: cell for cell, number in parsed.items() if number}
    if not units:
        raise DataError(
            f"{table.describe()} Its labels are no numbers. Name another column with "
            "--label-column, or pass --task classification."
        )
    if len(units) > 1:
        first, second, *_ = map(where, sorted(units.values(), key=lines.__getitem__))
        raise DataError(f"{table.name}: {first} and {second} may be in different units.")
    if min(units):
        findings.notes.append(f"{table.name}: the values are read without their '{min(units)}'.")
    # Semicolons and tabs are what programs use where the comma is the decimal mark.
    usual_mark = None if table.delimiter in (";", "\t") else "."
    try:
        return read_numbers(lines, where, MARKS.get(findings.flag("decimal") or ""), usual_mark)
    except DataError as error:
        raise DataError(
            f"{table.name}: {error} Pass --decimal point or --decimal comma."
        ) from error


READER = Reader("values", read_values, ("decimal",))
