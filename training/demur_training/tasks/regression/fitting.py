"""Training a network to give one number, and the variance of its own error."""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import optimize
from torch import Tensor, nn

from demur.core.errors import DataError
from demur_training.data import Dataset
from demur_training.data.dataset import Rows
from demur_training.networks.batches import Batches
from demur_training.networks.recipes import Recipe, recipe_for
from demur_training.progress import say
from demur_training.tasks.fitting import Draws, Fitting, Judged, joined

# Of the labels' standard deviation.
USUAL_TOLERANCE = 0.5
# Bounds on the factor and the shift that correct the log of the noise's variance.
CORRECTIONS = ((0.25, 2), (-6, 6))
# Of the log of the noise's variance, where the labels' own variance is 1.
LOG_VARIANCES = (-12, 6)


class NumberFitting(Fitting):
    @property
    def outputs(self) -> int:
        return 2

    def recipe(self, net: str, frozen: bool) -> Recipe:
        # Any network's errors are smaller on the images that it learnt from than on new ones.
        return replace(recipe_for(net, frozen), tempered=True)

    def describe(self, dataset: Dataset, training: Rows) -> None:
        values = dataset.truths(np.arange(len(dataset)))
        if np.ptp(values[training].astype(np.float32)) == 0:
            raise DataError(f"Every training image has the value {values[training[0]]:g}.")
        say(
            f"Found {len(dataset):,} images with values from {values.min():g} to {values.max():g}: "
            f"mean {values.mean():.4g}, standard deviation {values.std():.4g}."
        )

    def usual_limit(self, dataset: Dataset, training: Rows) -> float:
        tolerance = float(f"{USUAL_TOLERANCE * dataset.truths(training).std():.2g}")
        say(
            f"A value is wrong if it is off by more than {tolerance:g}, which is half of the "
            "labels' standard deviation. Give --tolerance to say what your use can bear."
        )
        return tolerance

    def truth_arrays(self, dataset: Dataset) -> Iterable[NDArray[Any]]:
        return [dataset.truths(np.arange(len(dataset)))]

    def batches(self, dataset: Dataset, rows: Rows, side: int) -> Batches:
        return Batches(dataset.pixels, dataset.truths(np.arange(len(dataset))), rows)

    def complete(self, network: nn.Sequential, training: Batches) -> None:
        values = training.labels[training.rows]
        # Inside the head, if there is one, since a frozen backbone's head trains alone.
        last = getattr(network, "head", network)
        last.add_module("units", InLabelUnits(float(values.mean()), float(values.std()) or 1))

    def loss(self, outputs: Tensor, truths: Tensor) -> Tensor:
        """The Gaussian's loss, with each image weighted by its variance (Seitzer et al., 2022).

        Unweighted, a network explains hard images away as noise and stops learning from them.
        """
        values, log_variances = outputs.unbind(1)
        losses = ((truths - values).square() * (-log_variances).exp() + log_variances) / 2
        return (log_variances.detach().softmax(0) * losses).sum()

    def judge(self, draws: Draws, error_limit: float | None) -> Judged:
        assert error_limit is not None
        outputs, truths = joined(draws)
        values, log_variances = outputs.unbind(2)
        errors, doubts = values.mean(0) - truths, values.var(0) + log_variances.exp().mean(0)
        return Judged(errors.abs() / error_limit, doubts, float(errors.square().mean()))

    def guessing(self, validation: Batches) -> float:
        return float(validation.labels[validation.rows].var())

    def temper(self, network: nn.Sequential, draws: Draws) -> None:
        *_, units = network.modules()
        assert isinstance(units, InLabelUnits)
        outputs, truths = zip(*draws, strict=True)
        standard = ((torch.cat(outputs, 1) - units.offset) / units.scale).double().cpu().numpy()
        wanted = ((torch.cat(truths) - units.offset[0]) / units.scale[0]).cpu().numpy()
        squared, own = np.square(standard[..., 0].mean(0) - wanted), standard[..., 1].mean(0)
        spread = standard[..., 0].var(0, ddof=1)

        def loss(correction: Any) -> float:
            total = spread + np.exp(correction[0] * own + correction[1])
            return float((squared / total + np.log(total)).mean())

        factor, shift = optimize.minimize(loss, (1, 0), bounds=CORRECTIONS).x
        units.offset[1] += shift
        units.scale[1] *= factor
        ratio = np.sqrt(np.exp(factor * own + shift).mean() / np.exp(own).mean())
        say(f"The noise's deviation is {ratio:.2f} times as large, to fit the validation images.")


class InLabelUnits(nn.Module):
    """The last layer: from two standardised outputs to the value and the log of its variance."""

    scale: Tensor
    offset: Tensor

    def __init__(self, mean: float, deviation: float) -> None:
        super().__init__()
        self.register_buffer("scale", torch.tensor([deviation, 1.0]))
        self.register_buffer("offset", torch.tensor([mean, 2 * math.log(deviation)]))

    def forward(self, outputs: Tensor) -> Tensor:
        # An image unlike any other could otherwise have a variance that overflows.
        bounded = torch.cat([outputs[:, :1], outputs[:, 1:].clamp(*LOG_VARIANCES)], 1)
        return bounded.float() * self.scale + self.offset
