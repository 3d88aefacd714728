"""Training a network to give an image a class."""

import math

import numpy as np
import torch
from scipy import optimize
from torch import Tensor, nn
from torch.nn import functional

from demur_training.data import Dataset
from demur_training.data.dataset import Rows
from demur_training.networks.batches import Batches
from demur_training.progress import say, warn
from demur_training.tasks.fitting import Draws, Fitting, Judged, joined, last_layer

CLASSES_LISTED = 40
# On the logits. Without bounds, validation images that are all right would push it to infinity.
FACTORS = (0.25, 2)
# Together with its decay, this lowers the AUGRC of a frozen backbone's head by 3% to 34%, on
# CIFAR-10, blood cells and solar cells. Twice as much does harm where labels are noisy.
FROZEN_SMOOTHING = 0.05


class ClassFitting(Fitting):
    frozen_decay = 1.0

    def describe(self, dataset: Dataset, training: Rows) -> None:
        classes = self.classes
        counts = np.bincount(dataset.labels, minlength=len(classes))
        listed = [f"{name} ({n:,})" for name, n in zip(classes, counts.tolist(), strict=True)]
        if len(listed) > CLASSES_LISTED:
            listed[CLASSES_LISTED:] = [
                f"... (from {counts.min():,} to {counts.max():,} images each)"
            ]
        say(f"Found {len(dataset):,} images in {len(classes):,} classes: {', '.join(listed)}.")
        trained = set(dataset.labels[training].tolist())
        untrained = [name for k, name in enumerate(classes) if k not in trained]
        if untrained:
            warn(f"No training image has the class {', '.join(untrained)}.")

    def batches(self, dataset: Dataset, rows: Rows, side: int) -> Batches:
        return Batches(dataset.pixels, dataset.labels, rows)

    def loss(self, outputs: Tensor, truths: Tensor) -> Tensor:
        return functional.cross_entropy(outputs, truths)

    def frozen_loss(self, outputs: Tensor, truths: Tensor) -> Tensor:
        return functional.cross_entropy(outputs, truths, label_smoothing=FROZEN_SMOOTHING)

    def judge(self, draws: Draws, error_limit: float | None) -> Judged:
        """A miss is the odds of the likeliest wrong class against the true one."""
        logits, labels = joined(draws)
        mean = logits.softmax(2).mean(0)
        true = functional.one_hot(labels, mean.shape[1])
        misses = (mean * (1 - true)).amax(1) / (mean * true).sum(1)
        return Judged(misses, -mean.amax(1), float((mean - true).square().sum(1).mean()))

    def guessing(self, validation: Batches) -> float:
        shares = np.bincount(validation.labels[validation.rows]) / len(validation.rows)
        return 1 - float(np.square(shares).sum())

    def temper(self, network: nn.Sequential, draws: Draws) -> None:
        factor = best_factor(*joined(draws))
        scale_logits(network, factor)
        say(f"Temperature {1 / factor:.2f}, fitted on the validation images.")


def best_factor(logits: Tensor, labels: Tensor) -> float:
    """The factor on (draws, images, classes) logits that makes the labels most probable."""

    def loss(log_factor: float) -> float:
        draws = (logits.double() * math.exp(log_factor)).log_softmax(2)
        return -float(draws[:, torch.arange(len(labels)), labels].logsumexp(0).mean())

    bounds = [math.log(factor) for factor in FACTORS]
    return math.exp(optimize.minimize_scalar(loss, bounds=bounds, method="bounded").x)


@torch.no_grad()
def scale_logits(network: nn.Module, factor: float) -> None:
    """Multiply the last layer's weights by `factor`, so that a bundle need not store it."""
    for weights in last_layer(network).parameters():
        weights.mul_(factor)
