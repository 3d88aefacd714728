"""What `demur train` was asked for. None means the default of the network or the data."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from demur.core.settings import Device
from demur.images import Resize
from demur.tasks import TaskName
from demur_training.calibration.inheriting import Succession
from demur_training.data import DataRequest


@dataclass(frozen=True)
class TrainOptions:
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
    seed: int = 0
    samples: int | None = None
    views: int = 1
    members: int = 1
    size: int | None = None
    colour: Literal["rgb", "grey"] | None = None
    resize: Resize | None = None
    intensity_range: tuple[float, float] | None = None
    classes: tuple[str, ...] | None = None
    skip_unreadable: bool = False
    show_images: bool = True
    keep_examples: bool = False
    int8: bool = False
    max_unfamiliar: float | None = None
    sweep_images: int = 1_000
    device: Device = "auto"
    # `make_plan` takes it from the data.
    task: TaskName = "classification"
    min_dice: float | None = None
    tolerance: float | None = None
    # For `demur retrain`: the version whose policies the new one gets.
    succeeds: Succession | None = None
