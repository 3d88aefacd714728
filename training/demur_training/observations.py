"""What the served path says of labelled images."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from demur.classifier import Classifier, Sampled
from demur.images import Pixels
from demur.policy import Flags, Policy
from demur.scores import ALL_SCORES, Floats, Summary, summarise
from demur_training.datasets.dataset import Dataset, Rows
from demur_training.progress import progress


@dataclass(frozen=True)
class Observations:
    classes: tuple[str, ...]
    labels: NDArray[np.int64]
    summary: Summary
    unfamiliarity: Floats | None = None

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def wrong(self) -> Flags:
        return np.asarray(self.summary.predicted != self.labels)

    def referred_by(self, policy: Policy) -> Flags:
        return policy.refers(self.summary, self.unfamiliarity, self.classes)

    def take(self, index: Rows | Flags) -> "Observations":
        scores = {name: values[index] for name, values in self.summary.scores.items()}
        return Observations(
            self.classes,
            self.labels[index],
            Summary(self.summary.mean[index], scores),
            None if self.unfamiliarity is None else self.unfamiliarity[index],
        )


class Collector:
    """Keeps the summary of each step's draws, and lets the draws go."""

    def __init__(self) -> None:
        self._summaries: list[Summary] = []
        self._unfamiliarity: list[Floats] = []

    def add(self, sampled: Sampled, samples: int | None = None) -> None:
        self._summaries.append(summarise(sampled.draws[:, :samples]))
        if sampled.unfamiliarity is not None:
            self._unfamiliarity.append(sampled.unfamiliarity)

    def observations(self, classes: tuple[str, ...], labels: NDArray[np.int64]) -> Observations:
        parts = self._summaries
        summary = Summary(
            np.concatenate([part.mean for part in parts]),
            {name: np.concatenate([part.scores[name] for part in parts]) for name in ALL_SCORES},
        )
        unfamiliarity = np.concatenate(self._unfamiliarity) if self._unfamiliarity else None
        return Observations(classes, labels, summary, unfamiliarity)


def sample_rows(
    classifier: Classifier,
    pixels: Pixels,
    rows: Rows,
    description: str,
    samples: int | None = None,
    change: Callable[[Pixels], Pixels] = np.asarray,
) -> Iterator[Sampled]:
    step = classifier.step_size(samples or classifier.bundle.manifest.samples)
    for start in progress(range(0, len(rows), step), description):
        yield from classifier.sample(change(pixels[rows[start : start + step]]), samples)


def observe(
    classifier: Classifier,
    dataset: Dataset,
    rows: Rows,
    description: str,
    samples: int | None = None,
    change: Callable[[Pixels], Pixels] = np.asarray,
) -> Observations:
    collector = Collector()
    for sampled in sample_rows(classifier, dataset.pixels, rows, description, samples, change):
        collector.add(sampled)
    return collector.observations(classifier.classes, dataset.labels[rows])
