"""What the upload page draws: the likeliest classes, with their draws."""

from dataclasses import dataclass

import numpy as np

from demur.core.arrays import Indices
from demur.images import Pixels
from demur.tasks.classification.schemas import Assessment, Draws
from demur.tasks.showing import Seen

CLASSES_SHOWN = 5


@dataclass(frozen=True)
class Bar:
    """A class's probability, and the range that holds the middle 90% of its draws."""

    label: str
    mean: float
    low: float
    high: float
    draws: list[float]


@dataclass(frozen=True)
class LikeliestClasses:
    seen: Seen
    bars: list[Bar]

    @property
    def has_answer(self) -> bool:
        return bool(self.bars)


def likeliest_classes(pixels: Pixels, reply: Assessment) -> LikeliestClasses:
    if reply.draws is None or reply.prediction.probability is None:
        return LikeliestClasses(Seen.of(pixels), [])
    mean = np.array([*reply.probabilities.values()], dtype=np.float64)
    likeliest = np.argsort(-mean, kind="stable")[:CLASSES_SHOWN]
    return LikeliestClasses(Seen.of(pixels), bars_of(reply.draws, likeliest))


def bars_of(draws: Draws, classes: Indices) -> list[Bar]:
    values = np.array(draws.values, dtype=np.float64)
    mean, (low, high) = values.mean(axis=0), np.quantile(values, [0.05, 0.95], axis=0)
    return [Bar(draws.classes[k], mean[k], low[k], high[k], values[:, k].tolist()) for k in classes]
