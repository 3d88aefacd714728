"""A network in the one form that the rest of `demur import` takes."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx
from numpy.typing import NDArray

from demur.core.arrays import Floats
from demur.images import Preprocessing
from demur.tasks import TaskName

LOGITS = "logits"


@dataclass(frozen=True)
class Levels:
    """A graph gets (pixels - mean) / std, for pixels in [0, 1] and in RGB order."""

    name: str = field(compare=False)
    mean: tuple[float, ...]
    std: tuple[float, ...]

    @property
    def flags(self) -> str:
        mean, std = (",".join(f"{x:.4g}" for x in each) for each in (self.mean, self.std))
        return f"--mean {mean} --std {std}"


UNIT = Levels("values from 0 to 1", (0,), (1,))
BYTES = Levels("values from 0 to 255", (0,), (1 / 255,))
SIGNED = Levels("values from -1 to 1", (0.5,), (0.5,))
IMAGENET = Levels("ImageNet's normalisation", (0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
CAFFE = Levels("bytes less ImageNet's mean", (0.485, 0.458, 0.408), (1 / 255,))
USUAL_LEVELS = (UNIT, BYTES, IMAGENET, SIGNED, CAFFE)


@dataclass(frozen=True)
class Feed:
    """What an ONNX file's own graph is given for Demur's pixels."""

    levels: Levels
    bgr: bool
    takes_integers: bool

    def imitate(self, other: "Feed", pixels: Floats) -> NDArray[np.float32]:
        """The (H, W, C) pixels from which this feed makes what `other` makes from `pixels`."""
        wanted = (pixels - other.levels.mean) / other.levels.std
        wanted = wanted if other.bgr == self.bgr else wanted[..., ::-1]
        return np.asarray(wanted * self.levels.std + self.levels.mean, np.float32)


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
    # None if the model's library says how its images are prepared.
    feed: Feed | None = None
    error_limit: float | None = None
    # The probability above which its own library reports a finding, if that is not one half.
    cut: float | None = None

    @property
    def answer_shape(self) -> tuple[int | str, ...]:
        """The shape of one image's logits. An axis that depends on the image's size has a name."""
        axes = self.graph.graph.output[0].type.tensor_type.shape.dim[1:]
        return tuple(axis.dim_value or axis.dim_param for axis in axes)

    @property
    def further_outputs(self) -> Sequence[onnx.ValueInfoProto]:
        """What it gives beside the logits, such as a detector's boxes. The trunk keeps them."""
        return list(self.graph.graph.output[1:])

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
