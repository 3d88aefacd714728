"""Images with a number each."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from demur.core.errors import OptionError
from demur_training.data.source import Mask, Overview, Rows, Source, TaskName

STRATA = 5


@dataclass(frozen=True)
class RegressionSource(Source):
    """It has no classes. Its `labels` are ranges of the values, which every split should span."""

    task: ClassVar[TaskName] = "regression"
    truth_noun: ClassVar[str] = "values"

    values: NDArray[np.float64] = field(kw_only=True)

    @classmethod
    def of(cls, images: Source, truths: Sequence[Any]) -> Self:
        """`images` with these numbers in place of its classes."""
        values = np.array(truths, dtype=np.float64)
        own: dict[str, Any] = {"classes": (), "labels": _ranges(values), "classes_fixed": True}
        return cls(**images.common_fields() | own, values=values)

    def joining(self, images: Source, parts: Sequence[Self]) -> Self:
        return self.of(images, np.concatenate([part.values for part in parts]).tolist())

    def with_classes(self, classes: Sequence[str]) -> Self:
        if classes:
            raise OptionError("--classes does not go with regression, which has no classes.")
        return self

    def _stand_in_truths(self, count: int) -> dict[str, Any]:
        return {"values": np.append(self.values, self.values[:1].repeat(count))}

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
