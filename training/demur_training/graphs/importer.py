"""One imported network on its way into a bundle. Each task has a subclass."""

import tempfile
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import linear_sum_assignment

from demur.bundles import Bundle
from demur.core.arrays import Indices
from demur.core.errors import DataError, OptionError
from demur.core.settings import Settings
from demur.runtime.draws import open_draws
from demur_training.calibration.unfamiliar import add_familiarity
from demur_training.data import Dataset, Split
from demur_training.data.dataset import Rows
from demur_training.data.splits import SPLITS, shuffle_keys
from demur_training.graphs import laplace
from demur_training.graphs.assembly import Assembler
from demur_training.graphs.laplace import Matrix
from demur_training.graphs.network import Network
from demur_training.graphs.options import ImportOptions, Method
from demur_training.progress import progress, say, warn

# More images than these would hardly change a posterior, and each costs a pass.
MOST_FITTING_IMAGES = 5_000
# Cohen's kappa, which is 0 for guessing and 1 for no errors.
NEAR_CHANCE = 0.25


@dataclass(frozen=True)
class Labelled:
    dataset: Dataset
    roles: NDArray[np.int8]

    @property
    def rows(self) -> dict[Split, Rows]:
        return {split: np.flatnonzero(self.roles == split) for split in SPLITS}

    @property
    def sizes(self) -> dict[str, int]:
        return {split.name.lower(): len(rows) for split, rows in self.rows.items()}


@dataclass(frozen=True)
class Measured:
    """What the plain network makes of some labelled images."""

    features: Matrix
    layer_inputs: Matrix
    logits: Matrix
    labels: NDArray[Any]


class Member(ABC):
    methods: ClassVar[tuple[Method, ...]] = ("laplace", "dropout", "none")
    usual_samples: ClassVar[int] = 100
    usual_limit: ClassVar[float | None] = None

    def __init__(self, network: Network, options: ImportOptions, *, has_data: bool) -> None:
        """A subclass finds the last layer here, so that a wrong option stops before any work."""
        self.network, self.options, self.has_data = network, options, has_data
        self.samples = options.samples or self.usual_samples
        # What the user must not miss, to be said again at the end.
        self.warnings: list[str] = []
        if options.draws and options.draws not in self.methods:
            raise OptionError(
                f"--draws {options.draws} is not for {network.task}, which takes "
                f"{', '.join(self.methods)}."
            )

    @abstractmethod
    def write(self, folder: Path, data: Labelled | None, settings: Settings) -> Bundle:
        """A bundle of this network alone. With data, it has the check for unfamiliar images."""

    def choose_method(self, inputs: int | None, unsuited: str | None = None) -> Method:
        """`inputs` are the last layer's, if there is one. `unsuited` is what a posterior lacks."""
        asked = self.options.draws
        obstacle, instead = None, asked or "laplace"
        if instead != "none" and inputs is None:
            say(
                "The graph does not end in a linear layer that Demur can find, so there are no "
                "draws, and the scores that need them will be null."
            )
            return "none"
        if inputs and instead in ("laplace", "sgld"):
            if not self.has_data:
                obstacle, instead = "labelled images, given as --data", "none"
            elif unsuited or inputs > laplace.MOST_INPUTS:
                obstacle = unsuited or f"a last layer of at most {laplace.MOST_INPUTS:,} inputs"
                instead = "dropout"
        if obstacle and asked:
            raise OptionError(f"--draws {asked} needs {obstacle}.")
        if obstacle:
            say(f"Laplace draws need {obstacle}, so this is --draws {instead}.")
        return instead

    def advise(self, advice: str | None) -> None:
        if advice:
            several = self.options.further_models
            self.warnings.append(f"For {self.network.origin}: {advice}" if several else advice)
            warn(self.warnings[-1])

    def with_familiarity(self, bundle: Bundle, data: Labelled | None, settings: Settings) -> Bundle:
        if data is None:
            return bundle
        rows = data.rows[Split.TRAINING], data.rows[Split.VALIDATION]
        return add_familiarity(bundle, data.dataset, *rows, settings, self.options.max_unfamiliar)


def describe_prior(inputs: int, prior: float) -> None:
    say(f"The last layer has {inputs:,} inputs; its prior precision is {prior:.3g}.")


def some_rows(dataset: Dataset, rows: Rows, most: int) -> Rows:
    return np.sort(rows[np.argsort(shuffle_keys(dataset.fingerprints[rows], seed=0))[:most]])


def check_finite(*arrays: NDArray[Any]) -> None:
    if not all(np.isfinite(values).all() for values in arrays):
        raise DataError("The model gives NaN or infinity for some images; check its preprocessing.")


def measure_plain(
    assembler: Assembler, dataset: Dataset, rows: dict[Split, Rows], settings: Settings
) -> tuple[Measured, Measured]:
    """One pass of the plain network over the images that fit, and over those that validate."""
    with tempfile.TemporaryDirectory() as scratch:
        source = open_draws(assembler.write_for_measuring(Path(scratch)), settings)

    def run(split: Split) -> Measured:
        chosen, features, logits = some_rows(dataset, rows[split], MOST_FITTING_IMAGES), [], []
        for start in progress(range(0, len(chosen), source.batch_size), "Measuring features"):
            batch = source.begin(dataset.pixels[chosen[start : start + source.batch_size]])
            features.append(batch.features)
            logits.append(batch.draw(np.arange(len(batch.features)), 0, 1)[:, 0])
        parts = np.split(np.concatenate(features), [sum(assembler.feature_groups)], axis=1)
        measured = Measured(parts[0], parts[1], np.concatenate(logits), dataset.truths(chosen))
        check_finite(*parts, measured.logits)
        return measured

    return run(Split.TRAINING), run(Split.VALIDATION)


def near_chance_advice(
    network: Network, labels: Indices, predicted: Indices, things: str = "images"
) -> str | None:
    classes = network.classes
    shares = np.zeros((len(classes), len(classes)))
    np.add.at(shares, (predicted, labels), 1 / len(labels))
    accuracy, chance = shares.trace(), shares.sum(axis=0) @ shares.sum(axis=1)
    if accuracy - chance >= NEAR_CHANCE * (1 - chance):
        return None
    cause = "the preprocessing (--mean, --std, --bgr, --size, --resize)"
    if network.preprocessing.tiled:
        cause = "the preprocessing (--mean, --std, --bgr), images of another scale than it learned,"
    if network.preprocessing.scaling:  # A hub model brings its own preprocessing.
        cause = "that the model learned from other kinds of image,"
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
