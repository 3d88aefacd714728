"""The trunk: the part of a network that is the same in every draw, and so runs once an image."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

from demur.bundles.bundle import Bundle
from demur.bundles.manifest import TRUNK
from demur.core.settings import Settings
from demur.images import Images
from demur.runtime.replays import open_graph
from demur.runtime.rewrites.softmax import spell_out_softmax
from demur.runtime.session import Values, chosen_device
from demur.runtime.tuning import Tuning, tuning_for

PIXELS = "pixels"
FEATURES = "features"

BYTES = "pixel_bytes"


@dataclass(frozen=True)
class Activations:
    """The trunk's output for some images. `values` stay on the device."""

    values: Values
    features: NDArray[np.float32]

    @property
    def values_an_image(self) -> int:
        shapes = [value.shape() for value in self.values.values()]
        return sum(int(math.prod(shape[1:])) for shape in (*shapes, self.features.shape))


class Trunk:
    def __init__(self, bundle: Bundle, settings: Settings, tuning: Tuning | None = None) -> None:
        device = chosen_device(settings.device, settings.gpu)
        self.settings = settings = settings.model_copy(update={"device": device})
        self.tuning = tuning = tuning or tuning_for(settings, bundle.manifest.preprocessing)
        with bundle.blaming(TRUNK):
            graph = take_bytes(bundle.read(TRUNK)) if tuning.few_transfers else bundle.read(TRUNK)
            graph = spell_out_softmax(graph) if tuning.cheaper_forms else graph
            self._graph = open_graph(graph, settings, tuning)
            self.values_an_image = sum(map(math.prod, self._graph.output_shapes().values()))
        # Many exported graphs take only one size of batch.
        self._fixed_batch = self._graph.fixed_batch()
        self.provider = self._graph.provider
        self._image_pixels = math.prod(bundle.manifest.preprocessing.shape[:2])

    @property
    def batch_size(self) -> int:
        """The most images that `run` should be given."""
        most = min(self.tuning.images, self.tuning.pixels // self._image_pixels)
        return self._fixed_batch or self.tuning.largest_batch(most)

    @property
    def warmed_sizes(self) -> list[int]:
        """The batch sizes to run at start-up, so that no request waits for one to be planned."""
        padded = {self.tuning.padded(size) for size in range(1, self.batch_size + 1)}
        return sorted(padded) if self.tuning.pad_batches and not self._fixed_batch else [1]

    def run(self, images: Images) -> Activations:
        """Run on (N, H, W, C) bytes, or on a list of images of one shape."""
        pixels = np.asarray(images)
        count, height, width, channels = pixels.shape
        rows = self._fixed_batch or self.tuning.padded(count)
        if self.tuning.few_transfers:
            padded = np.zeros((rows, height, width, channels), np.uint8)
            padded[:count] = pixels
            values = self._graph.run({BYTES: padded}, to_host=FEATURES)
        else:
            planes = np.empty((rows, channels, height, width), np.float32)
            planes[:count], planes[count:] = pixels.transpose(0, 3, 1, 2), 0
            planes /= 255
            values = self._graph.run({PIXELS: planes}, to_host=FEATURES)
        return Activations(values, values.pop(FEATURES).numpy()[:count].copy())

    def download(self, activations: Activations, name: str) -> NDArray[np.float32]:
        """Return one output on the host, without the rows that only filled the batch."""
        return self._graph.download(activations.values[name])[: len(activations.features)]

    def outputs(self, activations: Activations) -> dict[str, Callable[[], NDArray[np.float32]]]:
        """Return a way to fetch each output, so that one that nobody wants is not copied."""
        return {name: partial(self.download, activations, name) for name in activations.values}


def take_bytes(trunk: bytes) -> bytes:
    """Return a trunk that takes (N, H, W, C) bytes, a quarter the size of (N, C, H, W) floats."""
    model = onnx.load_from_string(trunk)
    graph, floats = model.graph, model.graph.input[0]
    axes = [axis.dim_value or axis.dim_param or None for axis in floats.type.tensor_type.shape.dim]
    steps = [
        helper.make_node("Cast", [BYTES], [f"{BYTES}_cast"], to=TensorProto.FLOAT),
        helper.make_node("Transpose", [f"{BYTES}_cast"], [f"{BYTES}_planes"], perm=[0, 3, 1, 2]),
        helper.make_node("Div", [f"{BYTES}_planes", f"{BYTES}_white"], [floats.name]),
    ]
    for place, step in enumerate(steps):
        graph.node.insert(place, step)
    graph.initializer.append(numpy_helper.from_array(np.array(255, np.float32), f"{BYTES}_white"))
    shape = [axes[axis] for axis in (0, 2, 3, 1)]
    floats.CopyFrom(helper.make_tensor_value_info(BYTES, TensorProto.UINT8, shape))
    return bytes(model.SerializeToString())
