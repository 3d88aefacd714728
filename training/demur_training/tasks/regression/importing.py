"""Giving an imported regression network its noise and its draws."""

import math
from pathlib import Path
from typing import get_args

import numpy as np
from numpy.typing import ArrayLike

from demur.bundles import Bundle
from demur.core.errors import OptionError
from demur.core.settings import Settings
from demur_training.data import Dataset
from demur_training.data.dealing import SplitData
from demur_training.graphs import assembly
from demur_training.graphs.assembly import LAYER_INPUT, MASK, DrawNodes
from demur_training.graphs.builder import Builder
from demur_training.graphs.importer import (
    Importer,
    Measured,
    describe_prior,
    measure_plain,
)
from demur_training.graphs.laplace import PRIOR_DEVIATIONS, Curvature, Matrix
from demur_training.graphs.last_layer import LastLayer, find_last_layer
from demur_training.graphs.network import LOGITS, Network
from demur_training.options import ImportOptions, SecondOutput
from demur_training.progress import say
from demur_training.tasks.regression.outputs import (
    SECOND,
    VALUE,
    ConstantNoise,
    FittedNoise,
    OwnNoise,
    Scatter,
    misfit,
    read_numbers,
    squared_errors,
)

# (N, 2): the value and the logarithm of the noise's variance.
ANSWER = "plain_answer"
# Draws move the value and leave the variance.
OF_THE_VALUE = np.array([[1.0], [0.0]])


class Regressor(Importer):
    read_output = staticmethod(read_numbers)

    def __init__(
        self, network: Network, options: ImportOptions, samples: int, *, has_data: bool
    ) -> None:
        super().__init__(network, options, samples, has_data=has_data)
        if not network.error_limit:
            raise OptionError("Say with --tolerance how far off a value may be before it is wrong.")
        self.layer = find_last_layer(network, VALUE)
        self.method = self.choose_method(len(self.layer.weights) if self.layer else None)
        self.gives_two = any(SECOND in node.output for node in network.graph.graph.node)

    def error_of(self, logits: Matrix, dataset: Dataset, row: int) -> float:
        return float(abs(logits[0] - dataset.truths(np.array([row]))[0]))

    def write(self, folder: Path, data: SplitData | None, settings: Settings) -> Bundle:
        assembler, layer = assembly.Assembler(self.network, self.layer), self.layer
        measured = measure_plain(assembler, data, settings) if data else None
        noise = self._fit_noise(*measured) if measured else self._assume_noise()
        trunk = Builder("noise")
        trunk.add("Concat", VALUE, noise.add_nodes(trunk), output=ANSWER, axis=1)
        if layer and self.method == "dropout":
            usual = measured[0].layer_inputs.mean(axis=0) if measured else 0
            draws = _dropout_draws(layer, usual, self.samples)
        elif layer and measured and self.method == "laplace":
            curvature, prior = fit_posterior(*measured, noise)
            describe_prior(len(layer.weights), prior)
            draws = assembly.laplace_draws(curvature, prior, self.samples, ANSWER)
        else:
            draws = assembly.no_draws((2,), ANSWER)
        draws.trunk.nodes[:0] = trunk.nodes
        draws.trunk.weights += trunk.weights
        return assembler.write(folder, draws, {}, self.options.seed)

    def _assume_noise(self) -> Scatter:
        if self.gives_two:
            kind = self.options.second_output or "log-variance"
            say(f"Taking the second number as the noise's {kind} (--second-output).")
            return OwnNoise(kind)
        self.advise(
            "The network gives no variance, and without --data none can be fitted. The noise is "
            "taken to be the tolerance for every image, so it cannot tell which to refer."
        )
        return ConstantNoise(2 * math.log(self.network.error_limit or 1))

    def _fit_noise(self, fitting: Measured, validation: Measured) -> Scatter:
        error, spread = math.sqrt(squared_errors(fitting).mean()), float(fitting.labels.std())
        if error >= spread:
            self.advise(
                f"Its values are off by {error:.3g} (RMSE), and the labels' mean would be off by "
                f"{spread:.3g}. The likely cause is the preprocessing (--mean, --std, --bgr, "
                "--size, --resize), or that it answers in other units than the labels."
            )
        if self.options.second_output:
            return OwnNoise(self.options.second_output)
        fitted = FittedNoise.fit(fitting, validation)
        if not self.gives_two:
            say("The noise's variance is fitted to the errors on these images.")
            return fitted
        readings = [OwnNoise(kind) for kind in get_args(SecondOutput)]
        own = min(readings, key=lambda each: misfit(validation, each.log_variances(validation)))
        # A second number that is something else, such as another measurement, is far less likely.
        own_misfit, fitted_misfit = (
            misfit(validation, each.log_variances(validation)) for each in (own, fitted)
        )
        if own_misfit > fitted_misfit + 1:
            say(
                "The second number does not fit the errors, so the noise's variance is fitted anew."
            )
            return fitted
        say(f"The second number fits the errors best as the noise's {own.kind} (--second-output).")
        return own


def fit_posterior(
    fitting: Measured, validation: Measured, noise: Scatter
) -> tuple[Curvature, float]:
    """The last layer's curvature, and the prior precision that best predicts held-out labels."""
    precisions = np.exp(-noise.log_variances(fitting))
    rows = fitting.layer_inputs.astype(np.float64)
    values, axes = np.linalg.eigh(rows.T * (precisions / precisions.sum()) @ rows)
    curvature = Curvature(values.clip(0), axes, precisions.sum(keepdims=True), OF_THE_VALUE)
    variances = np.exp(noise.log_variances(validation))

    def misfit_under(prior: float) -> float:
        spread = curvature.deviations(validation.layer_inputs, prior)[:, 0]
        return misfit(validation, np.log(variances + spread**2))

    priors = (values.sum() + 1) / (PRIOR_DEVIATIONS**2 * variances.mean())
    return curvature, float(min(priors, key=misfit_under))


def _dropout_draws(layer: LastLayer, usual: ArrayLike, samples: int) -> DrawNodes:
    """A dropped unit takes its `usual` value, so that the spread does not grow with the answer."""
    width, head = len(layer.weights), Builder("head")
    lost = head.add(
        "Mul",
        head.add("Sub", LAYER_INPUT, head.constant(usual)),
        head.add("Sub", MASK, head.constant(1)),
    )
    head.add("Gemm", lost, head.constant(layer.weights @ OF_THE_VALUE.T), ANSWER, output=LOGITS)
    outputs: assembly.Outputs = {ANSWER: (2,), LAYER_INPUT: (width,)}
    return DrawNodes(
        "dropout", samples, outputs=outputs, head=head, mask=assembly.dropout_mask(width)
    )
