"""What a bundle's maker asked for. None means the default of the network or the data."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from demur.core.settings import Device
from demur.images import Resize
from demur.tasks import TaskName
from demur_training.calibration.requests import Succession
from demur_training.data.request import DataRequest

Method = Literal["laplace", "sgld", "dropout", "none"]
SecondOutput = Literal["log-variance", "variance", "deviation"]


@dataclass(frozen=True, kw_only=True)
class FinishOptions:
    """For the steps that every bundle ends with, however its network was made."""

    int8: bool = False
    views: int = 1
    max_unfamiliar: float | None = None
    keep_examples: bool = False
    show_images: bool = True
    sweep_images: int = 1_000
    # For `demur retrain`: the version whose policies the new one gets.
    succeeds: Succession | None = None


@dataclass(frozen=True, kw_only=True)
class NetworkOptions(FinishOptions):
    """What `demur train` and `demur import` both take."""

    seed: int = 0
    samples: int | None = None
    classes: tuple[str, ...] | None = None
    size: int | None = None
    resize: Resize | None = None
    intensity_range: tuple[float, float] | None = None
    skip_unreadable: bool = False
    # The second model of a cascade.
    then: str | None = None
    task: TaskName | None = None
    # When an answer is wrong. A task names its own as `limit_option`.
    min_dice: float | None = None
    tolerance: float | None = None


@dataclass(frozen=True)
class TrainOptions(NetworkOptions):
    """A bundle stores these by name, for its retraining."""

    data: DataRequest | str
    out: Path
    net: str | None = None
    minutes: float | None = None
    noise: str | None = None
    rate: float | None = None
    noise_from: str | None = None
    freeze: bool = False
    earlier_run: Path | None = None
    optimiser: Literal["muon", "sgd", "adamw"] | None = None
    epochs: int | None = None
    training_images: int | None = None
    batch_size: int | None = None
    augment: str | None = None
    members: int = 1
    colour: Literal["rgb", "grey"] | None = None
    device: Device = "auto"
    # The one class to learn from.
    normal: str | None = None


@dataclass(frozen=True)
class ImportOptions(NetworkOptions):
    model: str
    out: Path
    further_models: tuple[str, ...] = ()
    draws: Method | None = None
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    bgr: bool | None = None
    output: str | None = None
    values: Literal["probabilities", "percentages", "logits"] | None = None
    allow_odd_data: bool = False
    second_output: SecondOutput | None = None
    sweep_images: int = field(default=100, kw_only=True)
