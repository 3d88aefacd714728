"""What the served path says of labelled images."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from demur.classifier import Classifier, Sampled
from demur.images import Pixels
from demur.policy import Flags, Policy, any_reason
from demur.scores import ALL_SCORES, Floats, ScoreName, Summary, summarise
from demur.stopping import STOPPABLE, Stopping
from demur_training.datasets.dataset import Dataset, Rows
from demur_training.progress import progress


@dataclass(frozen=True)
class Looks:
    """(N, S) arrays: what S looks at the draws show. The first whose bar is met accepts."""

    values: Floats
    bars: Floats
    predicted: NDArray[np.int64]

    def take(self, index: Rows | Flags) -> "Looks":
        return Looks(self.values[index], self.bars[index], self.predicted[index])

    @staticmethod
    def join(parts: Sequence["Looks"], axis: int) -> "Looks":
        return Looks(
            np.concatenate([part.values for part in parts], axis),
            np.concatenate([part.bars for part in parts], axis),
            np.concatenate([part.predicted for part in parts], axis),
        )


@dataclass(frozen=True)
class Replay:
    """What serving would have answered under a policy."""

    referred: Flags
    predicted: NDArray[np.int64]
    values: Floats
    # The number of the look that decided; the last is at all T draws.
    look: NDArray[np.int64]


@dataclass(frozen=True)
class Observations:
    classes: tuple[str, ...]
    labels: NDArray[np.int64]
    summary: Summary
    unfamiliarity: Floats | None = None
    early: dict[tuple[Stopping, ScoreName], Looks] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def wrong(self) -> Flags:
        return np.asarray(self.summary.predicted != self.labels)

    def looks(self, policy: Policy, score: ScoreName) -> Looks:
        """A bar is infinite where the policy refers the image under any threshold."""
        values = self.summary.scores[score][:, None]
        looks = Looks(values, values, self.summary.predicted[:, None])
        if policy.stopping and score in STOPPABLE:
            looks = Looks.join([self.early[policy.stopping, score], looks], axis=1)
        bars = looks.bars.copy()
        for column, predicted in zip(bars.T, looks.predicted.T, strict=True):
            reasons = policy.reasons_from(column, predicted, self.unfamiliarity, self.classes)
            reasons.pop("uncertified" if policy.threshold is None else "uncertain")
            column[any_reason(reasons)] = np.inf
        return replace(looks, bars=bars)

    def replay(self, policy: Policy) -> Replay:
        looks = self.looks(policy, policy.score)
        met = looks.bars <= (-np.inf if policy.threshold is None else policy.threshold)
        referred = np.asarray(~met.any(axis=1))
        look = np.where(referred, met.shape[1] - 1, met.argmax(axis=1))
        rows = np.arange(len(self))
        return Replay(referred, looks.predicted[rows, look], looks.values[rows, look], look)

    def referred_by(self, policy: Policy) -> Flags:
        return self.replay(policy).referred

    def take(self, index: Rows | Flags) -> "Observations":
        scores = {name: values[index] for name, values in self.summary.scores.items()}
        return Observations(
            self.classes,
            self.labels[index],
            Summary(self.summary.mean[index], scores),
            None if self.unfamiliarity is None else self.unfamiliarity[index],
            {key: looks.take(index) for key, looks in self.early.items()},
        )


def early_looks(draws: Floats, stopping: Stopping, score: ScoreName) -> Looks:
    values, bars = np.transpose(
        [stopping.look(draws[:, :t], score) for t in stopping.after], (1, 2, 0)
    )
    predicted = [draws[:, :t].mean(axis=1).argmax(axis=1) for t in stopping.after]
    return Looks(values, bars, np.transpose(predicted))


class Collector:
    """Keeps the summary of each step's draws, and lets the draws go."""

    def __init__(self, stoppings: Iterable[Stopping | None] = ()) -> None:
        self._summaries: list[Summary] = []
        self._unfamiliarity: list[Floats] = []
        self._early: dict[tuple[Stopping, ScoreName], list[Looks]] = {
            (stopping, score): [] for stopping in stoppings if stopping for score in STOPPABLE
        }

    def add(self, sampled: Sampled, samples: int | None = None) -> None:
        self._summaries.append(summarise(sampled.draws[:, :samples]))
        if sampled.unfamiliarity is not None:
            self._unfamiliarity.append(sampled.unfamiliarity)
        for key, parts in self._early.items():
            parts.append(early_looks(sampled.draws, *key))

    def observations(self, classes: tuple[str, ...], labels: NDArray[np.int64]) -> Observations:
        parts = self._summaries
        summary = Summary(
            np.concatenate([part.mean for part in parts]),
            {name: np.concatenate([part.scores[name] for part in parts]) for name in ALL_SCORES},
        )
        unfamiliarity = np.concatenate(self._unfamiliarity) if self._unfamiliarity else None
        early = {key: Looks.join(looks, axis=0) for key, looks in self._early.items()}
        return Observations(classes, labels, summary, unfamiliarity, early)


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
    stoppings: Iterable[Stopping | None] = (),
) -> Observations:
    collector = Collector(stoppings)
    for sampled in sample_rows(classifier, dataset.pixels, rows, description, samples, change):
        collector.add(sampled)
    return collector.observations(classifier.classes, dataset.labels[rows])
