"""An imported network's value, and the scatter of true values around it, in ONNX."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from onnx import TensorProto
from scipy.optimize import minimize

from demur.core.arrays import Floats
from demur.core.errors import ExportError, OptionError
from demur.runtime.trunk import FEATURES
from demur_training.graphs.assembly import LAYER_INPUT
from demur_training.graphs.builder import Builder
from demur_training.graphs.importer import Measured
from demur_training.graphs.network import LOGITS
from demur_training.graphs.onnx_output import TINY, Answer, Probed
from demur_training.options import ImportOptions, SecondOutput

# (N, 1) tensors. The second is there only if the network gives two numbers.
VALUE, SECOND = "value", "second_number"
# From strong to weak. The first leaves nearly a constant.
PENALTIES = (1e4, 100, 10, 1, 0.1, 0.01, 0.001)
# The value and its square often say most, so they count as this many features each.
WEIGHT_OF_VALUE = 100
MOST_STEPS = 200


def read_numbers(
    probed: Probed,
    builder: Builder,
    options: ImportOptions,
    data_classes: Sequence[str] | None,
    notes: list[str],
) -> Answer:
    """Add the nodes that give (N, 2) `LOGITS`: the value, and the second number or zero."""
    if options.classes:
        raise OptionError("--classes does not go with regression, which has no classes.")
    if options.values:
        raise OptionError("--values does not go with regression, which has no probabilities.")
    widths = {name: values.size // probed.images for name, values in probed.floats.items()}
    widths = {name: width for name, width in widths.items() if width in (1, 2)}
    if not widths:
        raise ExportError(
            f"This is no regression network: it gives {probed.listed}, and not one number an "
            "image, or one with its variance. Pass another --task."
        )
    if sum(widths.values()) > 2:
        raise OptionError(f"The graph gives {probed.listed}; name the value's as --output.")
    columns = []
    for name, width in widths.items():
        rows = builder.reshape(builder.add("Cast", name, to=TensorProto.FLOAT), -1, width)
        for column in range(width):
            columns.append(
                builder.add("Gather", rows, builder.constant([column], np.int64), axis=1)
            )
    builder.add("Identity", columns[0], output=VALUE)
    if len(columns) == 2:
        notes.append("It gives two numbers, of which the first is taken as the value.")
        second = builder.add("Identity", columns[1], output=SECOND)
    elif options.second_output:
        raise OptionError("The graph gives only one number; leave out --second-output.")
    else:
        notes.append("It gives one number, taken as the value in the labels' units.")
        second = builder.add("Mul", VALUE, builder.constant(0))
    builder.add("Concat", VALUE, second, output=LOGITS, axis=1)
    return Answer(tuple(widths), (), (2,))


class Scatter(Protocol):
    """How far true values lie from the answers, as the logarithm of their variance."""

    def log_variances(self, measured: Measured) -> Floats: ...

    def add_nodes(self, trunk: Builder) -> str:
        """Return the name of an (N, 1) tensor with the same."""


def misfit(measured: Measured, log_variances: Floats) -> float:
    """The mean negative log-likelihood of the labels, but for a constant."""
    with np.errstate(over="ignore", invalid="ignore"):
        scaled = squared_errors(measured) * np.exp(-log_variances)
        return float(np.nan_to_num(np.mean(scaled + log_variances) / 2, nan=np.inf))


def squared_errors(measured: Measured) -> Floats:
    return np.asarray(np.square(measured.labels - measured.logits[:, 0]) + TINY, np.float64)


@dataclass(frozen=True)
class ConstantNoise:
    log_variance: float

    def log_variances(self, measured: Measured) -> Floats:
        return np.full(len(measured.logits), self.log_variance)

    def add_nodes(self, trunk: Builder) -> str:
        zeros = trunk.add("Mul", VALUE, trunk.constant(0))
        return trunk.add("Add", zeros, trunk.constant(self.log_variance))


@dataclass(frozen=True)
class OwnNoise:
    """The network's second number."""

    kind: SecondOutput

    def log_variances(self, measured: Measured) -> Floats:
        second = measured.logits[:, 1].astype(np.float64)
        if self.kind == "log-variance":
            return second
        with np.errstate(invalid="ignore", divide="ignore"):
            return np.log(second + TINY) * (2 if self.kind == "deviation" else 1)

    def add_nodes(self, trunk: Builder) -> str:
        if self.kind == "log-variance":
            return SECOND
        logarithm = trunk.add("Log", trunk.add("Add", SECOND, trunk.constant(TINY)))
        return trunk.add("Mul", logarithm, trunk.constant(2 if self.kind == "deviation" else 1))


@dataclass(frozen=True)
class FittedNoise:
    """Linear in the last layer's inputs, in the value and in its square, within limits."""

    # Whether there is a last layer. Otherwise the features for unfamiliar images stand in.
    of_layer: bool
    centre: float
    # Of the columns of `_predictors`, once their `means` are subtracted.
    weights: Floats
    means: Floats
    bias: float
    # The range seen in fitting. A line would make a strange image seem sure, or overflow.
    limits: tuple[float, float]

    @classmethod
    def fit(cls, fitting: Measured, validation: Measured) -> "FittedNoise":
        """Fit the variance to the network's errors.

        Validation images choose the penalty, and set the overall level.
        """
        centre = float(fitting.logits[:, 0].mean())
        inputs, held_out = (_predictors(each, centre) for each in (fitting, validation))
        means, spreads = inputs.mean(axis=0), inputs.std(axis=0)
        # A unit that hardly varies here may vary elsewhere, and must not be magnified.
        spreads[:-2] += spreads[:-2].mean() / 10
        spreads[-2:] /= np.sqrt(min(WEIGHT_OF_VALUE, len(spreads)))
        spreads[spreads == 0] = 1
        scaled, errors = (inputs - means) / spreads, squared_errors(fitting)
        errors, weights, candidates = errors / errors.mean(), np.zeros(len(means) + 1), []
        for penalty in PENALTIES:
            arguments = (scaled, errors, penalty)
            steps = {"maxiter": MOST_STEPS}
            weights = minimize(_loss, weights, arguments, "L-BFGS-B", jac=True, options=steps).x
            slopes = weights[:-1] / spreads
            seen = (inputs - means) @ slopes
            shape = ((held_out - means) @ slopes).clip(seen.min(), seen.max())
            level = float(np.log(np.mean(squared_errors(validation) * np.exp(-shape))))
            limits = (level + seen.min(), level + seen.max())
            of_layer = fitting.layer_inputs.size > 0
            candidates.append(cls(of_layer, centre, slopes, means, level, limits))
        return min(candidates, key=lambda each: misfit(validation, each.log_variances(validation)))

    def log_variances(self, measured: Measured) -> Floats:
        line = (_predictors(measured, self.centre) - self.means) @ self.weights + self.bias
        return np.asarray(line.clip(*self.limits))

    def add_nodes(self, trunk: Builder) -> str:
        value = trunk.add("Sub", VALUE, trunk.constant(self.centre))
        columns = (
            LAYER_INPUT if self.of_layer else FEATURES,
            value,
            trunk.add("Mul", value, value),
        )
        centred = trunk.add(
            "Sub", trunk.add("Concat", *columns, axis=1), trunk.constant(self.means)
        )
        line = trunk.add("MatMul", centred, trunk.constant(self.weights[:, None]))
        # Clip takes its limits in another way in each range of opsets.
        low, high = (trunk.constant(limit - self.bias) for limit in self.limits)
        over_low, over_high = (
            trunk.add("Relu", trunk.add("Sub", line, end)) for end in (low, high)
        )
        return trunk.add(
            "Add", trunk.add("Sub", over_low, over_high), trunk.constant(self.limits[0])
        )


def _predictors(measured: Measured, centre: float) -> Floats:
    value = measured.logits[:, 0].astype(np.float64) - centre
    inputs = measured.layer_inputs if measured.layer_inputs.size else measured.features
    return np.column_stack([inputs, value, value**2])


def _loss(weights: Floats, inputs: Floats, errors: Floats, penalty: float) -> tuple[float, Floats]:
    """The misfit and its gradient. The last weight is the bias, which is not penalised."""
    slopes = weights[:-1]
    log_variances = inputs @ slopes + weights[-1]
    scaled = errors * np.exp(-log_variances.clip(-50))
    pulls = (1 - scaled) / (2 * len(errors))
    loss = np.mean(scaled + log_variances) / 2 + penalty * slopes @ slopes / 2
    return float(loss), np.append(pulls @ inputs + penalty * slopes, pulls.sum())
