"""A table of scores as a `Dataset`, so that calibration and evaluation treat it as any other."""

from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
from pydantic import BaseModel

from demur.core.errors import ImageError
from demur.images import ImageInput
from demur.runtime.draws.given import normalise
from demur_training.data.dataset import Dataset
from demur_training.data.history import History
from demur_training.data.scores.identity import fingerprints_of
from demur_training.data.scores.table import ScoreTable
from demur_training.data.scores.values import Kind
from demur_training.data.source import Source
from demur_training.data.splits import find_clusters


class ImportedTable(BaseModel):
    """The content of a bundle's `table.json`. The digest gives each model its own version."""

    values: Kind
    sha256: str


@dataclass(frozen=True)
class ScoreSource(Source):
    table: ScoreTable = field(kw_only=True)

    @classmethod
    def of_table(cls, table: ScoreTable) -> "ScoreSource":
        return cls(
            table.classes,
            [name or f"line {line}" for name, line in zip(table.ids, table.lines, strict=True)],
            table.labels,
            np.array(table.splits, dtype=np.int8),
            table.groups,
            np.array(table.reviewed, dtype=bool),
            _no_image,
            classes_fixed=True,
            notes=table.notes,
            table=table,
        )

    def without_names(self) -> Self:
        return replace(self, names=[f"line {line}" for line in self.table.lines])

    def load(self, history: History, classes: tuple[str, ...]) -> Dataset:
        """The dataset for a bundle with that history, which has the classes in that order."""
        order = [self.classes.index(name) for name in classes]
        table = replace(self.table, probabilities=self.table.probabilities[..., order])
        source = self.with_classes(classes)
        fingerprints = fingerprints_of(table, np.concatenate(list(history.used.values())))
        # Rows are one image only if they have one id.
        pictures = find_clusters(fingerprints, table.ids)
        return Dataset(
            source,
            np.arange(len(source)),
            normalise(table.probabilities),
            source.labels,
            source.given_splits,
            fingerprints,
            clusters=find_clusters(pictures.astype(np.uint64), table.groups),
            pictures=pictures,
        )


def _no_image(row: int) -> ImageInput:
    raise ImageError("A table of scores holds no images.")
