"""Training a network to name an image's findings. Those that are unknown teach nothing."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import optimize
from scipy.special import expit, log_expit
from torch import Tensor, nn
from torch.nn import functional

from demur.cells import some
from demur.core.arrays import Floats
from demur.core.errors import DataError
from demur.tasks.multilabel import PRESENT, UNKNOWN, Marks, Multilabel
from demur_training.data import Dataset, Source
from demur_training.data.dataset import Rows
from demur_training.networks import resnet
from demur_training.networks.batches import Batches
from demur_training.networks.recipes import RECIPES, Recipe, recipe_for
from demur_training.progress import say, warn
from demur_training.tasks.fitting import Draws, Fitting, Judged, joined, last_layer
from demur_training.tasks.multilabel import network

FINDINGS_LISTED = 40
# Of an epoch, for the images without any finding, if there are more of them.
MOST_EMPTY = 1 / 3
# Bounds on the factor on all logits, and the deviation of the prior on each finding's shift.
FACTORS, SHIFT_DEVIATION = (0.25, 2), 2

_ON_RESNET18 = replace(
    RECIPES["resnet18"],
    build=partial(network.on_resnet, 4),
    layers=network.LAYERS,
    rate=0.1,
    noise_from="hidden",
    # A shift could push a small finding out of the picture.
    augment="flip",
    batch_sizes=(16, 32),
)
OWN_RECIPES = {
    "resnet18": _ON_RESNET18,
    "resnet": replace(
        _ON_RESNET18,
        build=partial(network.on_resnet, 2),
        origin=f"the first two stages of {resnet.ORIGIN}",
    ),
}


@dataclass(frozen=True)
class MostlyFindings(Batches):
    """An epoch has as many images as there are, but those with findings come several times."""

    @property
    def visits(self) -> Rows:
        has_finding = (self.labels[self.rows] == PRESENT).any(axis=1)
        found, empty = self.rows[has_finding], self.rows[~has_finding]
        count = round(MOST_EMPTY * len(self.rows))
        if len(found) == 0 or len(empty) <= count:
            return self.rows
        found, empty = (rows[torch.randperm(len(rows)).numpy()] for rows in (found, empty))
        return np.concatenate([np.resize(found, len(self.rows) - count), empty[:count]])


class FindingFitting(Fitting):
    # A small finding needs detail, and a large one its surroundings.
    nets_for_large_images = ("resnet", "resnet18")
    # A trial sees few images of each finding, and loses a quarter even to a turn that suits them.
    skill_kept = 0.5

    def recipe(self, net: str, frozen: bool) -> Recipe:
        # Training sees more findings than there are, which only tempering puts right.
        usual = replace(recipe_for(net, frozen), tempered=True)
        return OWN_RECIPES.get(net, usual)

    def may_rename(self, source: Source, names: Sequence[str]) -> bool:
        """Boxes need not have every class."""
        return source.numbered

    def marks(self, dataset: Dataset) -> Marks:
        return Multilabel(self.classes).marks_of(dataset.truths(np.arange(len(dataset))))

    def describe(self, dataset: Dataset, training: Rows) -> None:
        present = self.marks(dataset) == PRESENT
        if not present[training].any():
            raise DataError("No training image has a finding.")
        counts = zip(self.classes, present.sum(axis=0).tolist(), strict=True)
        listed = some([f"{name} ({count:,})" for name, count in counts], FINDINGS_LISTED)
        with_any = present.any(axis=1).sum()
        say(f"Found {len(dataset):,} images, of which {with_any:,} have findings: {listed}.")
        untrained = [name for k, name in enumerate(self.classes) if not present[training, k].any()]
        if untrained:
            warn(f"No training image has the finding {some(untrained, FINDINGS_LISTED)}.")

    def truth_arrays(self, dataset: Dataset) -> Iterable[NDArray[Any]]:
        return [self.marks(dataset)]

    def batches(self, dataset: Dataset, rows: Rows, side: int) -> Batches:
        return MostlyFindings(dataset.pixels, self.marks(dataset), rows)

    @torch.no_grad()
    def complete(self, network: nn.Sequential, training: Batches) -> None:
        """Start each finding at its odds, so that no steps go on learning that it is rare."""
        marks = training.labels[training.visits]
        shares = ((marks == PRESENT).sum(axis=0) + 1) / ((marks != UNKNOWN).sum(axis=0) + 2)
        last_layer(network).bias.copy_(torch.from_numpy(shares).logit())

    def loss(self, outputs: Tensor, truths: Tensor) -> Tensor:
        known, present = (truths != UNKNOWN).float(), (truths == PRESENT).float()
        losses = functional.binary_cross_entropy_with_logits(outputs, present, reduction="none")
        return (losses * known).sum() / known.sum().clamp_min(1)

    def judge(self, draws: Draws, error_limit: float | None) -> Judged:
        """A miss is the longest odds against any known finding's mark, once they are tempered."""
        logits, marks = _joined(draws)
        factor, shifts = best_correction(logits, marks)
        mean = expit(factor * logits + shifts).mean(axis=0)
        worst = torch.from_numpy(np.abs(mean - (marks == PRESENT)) * (marks != UNKNOWN)).amax(1)
        doubts = torch.from_numpy(-np.maximum(mean, 1 - mean).prod(axis=1))
        return Judged(worst / (1 - worst), doubts, _brier(mean, marks))

    def guessing(self, validation: Batches) -> float:
        marks = validation.labels[validation.rows]
        known = np.maximum((marks != UNKNOWN).sum(axis=0), 1)
        return _brier((marks == PRESENT).sum(axis=0) / known, marks)

    @torch.no_grad()
    def temper(self, network: nn.Sequential, draws: Draws) -> None:
        factor, shifts = best_correction(*_joined(draws))
        layer = last_layer(network)
        layer.weight.mul_(factor)
        layer.bias.mul_(factor).add_(torch.from_numpy(shifts).to(layer.bias))
        say(f"Temperature {1 / factor:.2f} and each finding's odds, fitted on validation images.")


def best_correction(logits: Floats, marks: Marks) -> tuple[float, Floats]:
    """The factor on (draws, images, K) logits, and K shifts, that make the marks most probable."""
    signs, known = np.where(marks == PRESENT, 1, -1), marks != UNKNOWN
    mean = logits.mean(axis=0)

    def loss(correction: Floats) -> tuple[float, Floats]:
        factor, shifts = correction[0], correction[1:]
        margins = signs * (factor * mean + shifts)
        slopes, pulls = -signs * expit(-margins) * known, shifts / SHIFT_DEVIATION**2
        value = shifts @ pulls / 2 - (log_expit(margins) * known).sum()
        return float(value), np.append((slopes * mean).sum(), slopes.sum(axis=0) + pulls)

    start = np.append(1, np.zeros(marks.shape[1]))
    bounds = [FACTORS, *[(None, None)] * marks.shape[1]]
    best = optimize.minimize(loss, start, jac=True, bounds=bounds).x
    return float(best[0]), best[1:]


def _joined(draws: Draws) -> tuple[Floats, Marks]:
    logits, marks = joined(draws)
    return logits.numpy(), marks.numpy()


def _brier(probabilities: Floats, marks: Marks) -> float:
    """Summed over an image's known findings."""
    return float((np.square(probabilities - (marks == PRESENT)) * (marks != UNKNOWN)).sum(1).mean())
