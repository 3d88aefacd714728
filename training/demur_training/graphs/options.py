"""What `demur import` was asked for. None means that it is read from the model, or assumed."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from demur.images import Resize
from demur.tasks import TaskName
from demur_training.calibration.inheriting import Succession
from demur_training.graphs.network import Network

Method = Literal["laplace", "sgld", "dropout", "none"]
SecondOutput = Literal["log-variance", "variance", "deviation"]


@dataclass(frozen=True)
class ImportOptions:
    model: str
    out: Path
    further_models: tuple[str, ...] = ()
    task: TaskName | None = None
    # A mask's least Dice, or a number's tolerance.
    error_limit: float | None = None
    second_output: SecondOutput | None = None
    views: int = 1
    draws: Method | None = None
    samples: int | None = None
    seed: int = 0
    classes: tuple[str, ...] | None = None
    size: int | None = None
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    bgr: bool = False
    resize: Resize | None = None
    intensity_range: tuple[float, float] | None = None
    output: str | None = None
    skip_unreadable: bool = False
    show_images: bool = True
    keep_examples: bool = False
    int8: bool = False
    max_unfamiliar: float | None = None
    sweep_images: int = 100
    # For `demur retrain`: the network in place of `model`, and the version whose policies it gets.
    network: Network | None = None
    succeeds: Succession | None = None
