"""What `demur import` needs from a task, and what the tasks share in giving a network draws."""

import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import onnx
from numpy.typing import NDArray
from scipy.optimize import linear_sum_assignment

from demur.bundles import Bundle
from demur.core.arrays import Indices
from demur.core.errors import DataError, OptionError
from demur.core.settings import Settings
from demur.runtime.draws import open_draws
from demur_training.data import Dataset, Split
from demur_training.data.dealing import SplitData, some_rows
from demur_training.graphs import laplace
from demur_training.graphs.assembly import Assembler
from demur_training.graphs.builder import Builder
from demur_training.graphs.laplace import Matrix
from demur_training.graphs.last_layer import LastLayer
from demur_training.graphs.network import Network
from demur_training.graphs.onnx_output import Answer, Probed
from demur_training.options import ImportOptions, Method
from demur_training.progress import progress, say, warn

# More images than these would hardly change a posterior, and each costs a pass.
MOST_FITTING_IMAGES = 5_000
# Cohen's kappa, which is 0 for guessing and 1 for no errors.
NEAR_CHANCE = 0.25


@dataclass(frozen=True)
class Measured:
    """What the plain network makes of some labelled images."""

    features: Matrix
    layer_inputs: Matrix
    logits: Matrix
    labels: NDArray[Any]


# A last layer's inputs, and the images' labels.
LayerData = tuple[NDArray[np.floating], NDArray[Any]]
# From the old layer, the classes, and training and validation data.
LayerFitter = Callable[[LastLayer, tuple[str, ...], LayerData, LayerData], LastLayer]


class Importer(ABC):
    """One imported network on its way into a bundle. Each task has a subclass."""

    methods: ClassVar[tuple[Method, ...]] = ("laplace", "dropout", "none")
    # What such a model may come as: an "onnx" file, a "hub" model, or a "detector" of either kind.
    model_kinds: ClassVar[tuple[str, ...]] = ("onnx",)
    # What transformers calls such a model in its config.json.
    problem_type: ClassVar[str | None] = None
    # Whether the network gets an image in tiles, at its own size.
    in_tiles: ClassVar[bool] = False
    usual_limit: ClassVar[float | None] = None

    def __init__(
        self, network: Network, options: ImportOptions, samples: int, *, has_data: bool
    ) -> None:
        """A subclass finds the last layer here, so that a wrong option stops before any work."""
        self.network, self.options, self.has_data = network, options, has_data
        self.samples = samples
        # What the user must not miss, to be said again at the end.
        self.warnings: list[str] = []
        if options.draws and options.draws not in self.methods:
            raise OptionError(
                f"--draws {options.draws} is not for {network.task}, which takes "
                f"{', '.join(self.methods)}."
            )

    @staticmethod
    def recognises(model: onnx.ModelProto) -> bool:
        """Whether the graph is plainly of this task, so that it needs no --task."""
        return False

    @staticmethod
    def layer_fitter() -> LayerFitter | None:
        """How `demur retrain` teaches such a network, if it can."""
        return None

    @staticmethod
    @abstractmethod
    def read_output(
        probed: Probed,
        builder: Builder,
        options: ImportOptions,
        data_classes: Sequence[str] | None,
        notes: list[str],
    ) -> Answer:
        """Add the nodes that lead from an ONNX file's outputs to `LOGITS`."""

    @abstractmethod
    def error_of(self, logits: Matrix, dataset: Dataset, row: int) -> float:
        """How wrong the plain network's answer for an image is, or for its first tile."""

    @abstractmethod
    def write(self, folder: Path, data: SplitData | None, settings: Settings) -> Bundle:
        """A bundle of this network alone, with its draws."""

    def choose_method(self, inputs: int | None, unsuited: str | None = None) -> Method:
        """The method that was asked for, or else the best that this network allows.

        `inputs` is the width of its last layer, if it has one. `unsuited` is what that layer
        lacks for a posterior, if anything.
        """
        asked = self.options.draws
        wanted = asked or "laplace"
        if wanted != "none" and inputs is None:
            say(
                "The graph does not end in a linear layer that Demur can find, so there are no "
                "draws, and the scores that need them will be null."
            )
            return "none"
        if not inputs or wanted not in ("laplace", "sgld"):
            return wanted

        instead: Method
        if not self.has_data:
            lacking, instead = "labelled images, given as --data", "none"
        elif unsuited:
            lacking, instead = unsuited, "dropout"
        elif inputs > laplace.MOST_INPUTS:
            lacking, instead = f"a last layer of at most {laplace.MOST_INPUTS:,} inputs", "dropout"
        else:
            return wanted
        if asked:
            raise OptionError(f"--draws {asked} needs {lacking}.")
        say(f"Laplace draws need {lacking}, so this is --draws {instead}.")
        return instead

    @property
    def suspect(self) -> str:
        """What is likely to be wrong if it does little better than guessing."""
        if self.network.feed is None:  # A hub model brings its own preprocessing.
            return "that the model learned from other kinds of image,"
        return "the preprocessing (--mean, --std, --bgr, --size, --resize)"

    def advise(self, advice: str | None) -> None:
        if advice:
            several = self.options.further_models
            self.warnings.append(f"For {self.network.origin}: {advice}" if several else advice)
            warn(self.warnings[-1])


def describe_prior(inputs: int, prior: float) -> None:
    say(f"The last layer has {inputs:,} inputs; its prior precision is {prior:.3g}.")


def check_finite(*arrays: NDArray[Any]) -> None:
    if not all(np.isfinite(values).all() for values in arrays):
        raise DataError("The model gives NaN or infinity for some images; check its preprocessing.")


def measure_plain(
    assembler: Assembler, data: SplitData, settings: Settings
) -> tuple[Measured, Measured]:
    """One pass of the plain network over the images that fit, and over those that validate."""
    with tempfile.TemporaryDirectory() as scratch:
        source = open_draws(assembler.write_for_measuring(Path(scratch)), settings)

    def measure(split: Split) -> Measured:
        dataset, features, logits = data.dataset, [], []
        chosen = some_rows(dataset, data.rows(split), MOST_FITTING_IMAGES)
        for start in progress(range(0, len(chosen), source.batch_size), "Measuring features"):
            batch = source.begin(dataset.pixels[chosen[start : start + source.batch_size]])
            features.append(batch.features)
            logits.append(batch.draw(np.arange(len(batch.features)), 0, 1)[:, 0])
        parts = np.split(np.concatenate(features), [sum(assembler.feature_groups)], axis=1)
        measured = Measured(parts[0], parts[1], np.concatenate(logits), dataset.truths(chosen))
        check_finite(*parts, measured.logits)
        return measured

    return measure(Split.TRAINING), measure(Split.VALIDATION)


def near_chance_advice(
    network: Network, labels: Indices, predicted: Indices, things: str, cause: str
) -> str | None:
    """What to tell the user if the network does little better than guessing."""
    classes = network.classes
    shares = np.zeros((len(classes), len(classes)))
    np.add.at(shares, (predicted, labels), 1 / len(labels))
    accuracy, chance = shares.trace(), shares.sum(axis=0) @ shares.sum(axis=1)
    if accuracy - chance >= NEAR_CHANCE * (1 - chance):
        return None
    advice = (
        f"Only {accuracy:.0%} of these {things} are classified rightly, and guessing would give "
        f"{chance:.0%}. The likely cause is {cause} or the order of the classes (--classes)."
    )
    order = linear_sum_assignment(shares, maximize=True)[1]
    best = shares[np.arange(len(classes)), order].sum()
    # With few images a class, some order would fit by luck.
    if len(labels) >= 10 * len(classes) and best - chance >= 2 * NEAR_CHANCE * (1 - chance):
        advice += f" --classes {','.join(classes[k] for k in order)} would give {best:.0%}."
    return advice
