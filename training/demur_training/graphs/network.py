"""A network in the one form that the rest of `demur import` takes."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx
from numpy.typing import NDArray

from demur.images import Preprocessing
from demur.tasks import TaskName

LOGITS = "logits"


@dataclass(frozen=True)
class Network:
    # From `pixels`, float32 (N, C, H, W) in [0, 1], to `logits`. N may be fixed.
    graph: onnx.ModelProto
    classes: tuple[str, ...]
    preprocessing: Preprocessing
    # Where it came from, for the model card.
    origin: str
    task: TaskName
    # What had to be assumed, for the user to check.
    notes: tuple[str, ...] = ()
    error_limit: float | None = None

    @property
    def answer_shape(self) -> tuple[int | str, ...]:
        """The shape of one image's logits. An axis that depends on the image's size has a name."""
        axes = self.graph.graph.output[0].type.tensor_type.shape.dim[1:]
        return tuple(axis.dim_value or axis.dim_param for axis in axes)

    @property
    def fixed_batch(self) -> int | None:
        return self.graph.graph.input[0].type.tensor_type.shape.dim[0].dim_value or None


def distinct_names(names: Sequence[str]) -> tuple[str, ...]:
    """Add its class number to each name that occurs more than once: `crane (134)`."""
    counts = Counter(names)
    return tuple(name if counts[name] == 1 else f"{name} ({k})" for k, name in enumerate(names))


def probe_planes(preprocessing: Preprocessing, count: int) -> NDArray[np.float32]:
    """Unlike images of stripes, as (count, C, H, W) in [0, 1], to see what a graph does."""
    height, width, channels = preprocessing.shape
    waves = np.random.default_rng(0).normal(0, 0.15, (3, count, channels, 1, 1))
    phase = waves[0] * np.arange(height)[:, None] + waves[1] * np.arange(width) + 20 * waves[2]
    return np.asarray((1 + np.sin(phase)) / 2, dtype=np.float32)
