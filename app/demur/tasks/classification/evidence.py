"""What the upload page draws: the likeliest classes, with their draws."""

from dataclasses import dataclass

import numpy as np

from demur.images import Pixels
from demur.tasks.classification.schemas import Assessment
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
    draws = np.array(reply.draws.values, dtype=np.float64)
    mean = draws.mean(axis=0)
    low, high = np.quantile(draws, [0.05, 0.95], axis=0)
    bars = [
        Bar(reply.draws.classes[k], mean[k], low[k], high[k], draws[:, k].tolist())
        for k in np.argsort(-mean, kind="stable")[:CLASSES_SHOWN]
    ]
    return LikeliestClasses(Seen.of(pixels), bars)
