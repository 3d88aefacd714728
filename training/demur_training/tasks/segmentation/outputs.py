"""Finding an ONNX graph's map of class scores, and the convolution that gives it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from PIL import Image

from demur.core.errors import ExportError, OptionError
from demur.images import IGNORED
from demur.runtime.trunk import PIXELS
from demur_training.graphs.builder import Builder, needed_nodes
from demur_training.graphs.class_names import choose_classes
from demur_training.graphs.last_layer import TOLERANCE
from demur_training.graphs.network import LOGITS, Network, probe_planes
from demur_training.graphs.onnx_output import Answer, Probed, add_logits
from demur_training.graphs.probing import run_part
from demur_training.options import ImportOptions

STRIDES = (1, 2, 4, 8, 16, 32)
# Other ways of enlarging move a smooth map by less than this share of its spread.
LOOSE_TOLERANCE = 0.5


def gives_maps(model: onnx.ModelProto) -> bool:
    """Whether every output is declared as large as the input, or grows with it."""

    def sides(info: onnx.ValueInfoProto) -> list[tuple[int, ...]]:
        axes = tuple(axis.dim_value for axis in info.type.tensor_type.shape.dim)
        return [axes[2:], axes[1:3]] if len(axes) == 4 else []

    taken = {each for info in model.graph.input[:1] for each in sides(info) if 3 not in each}
    return all(not (taken - {(1, 1)}).isdisjoint(sides(info)) for info in model.graph.output)


def read_maps(
    probed: Probed,
    builder: Builder,
    options: ImportOptions,
    data_classes: Sequence[str] | None,
    notes: list[str],
) -> Answer:
    """Add the nodes that give (N, K, h, w) `LOGITS`."""
    maps = {name: values for name, values in probed.floats.items() if values.ndim in (3, 4)}
    if not maps:
        raise ExportError(
            f"This is no segmentation network: it gives {probed.listed}, and no map of scores for "
            "the classes. Export it without any ArgMax, or pass another --task."
        )
    if len(maps) > 1:
        raise OptionError(f"The graph gives {probed.listed}; name the mask's scores as --output.")
    ((name, values),) = maps.items()
    is_flat = values.ndim == 3
    channels_last = not is_flat and not _covers(values.shape[2:], probed.size)
    grid = values.shape[1:3] if is_flat or channels_last else values.shape[2:]
    count = 1 if is_flat else values.shape[3 if channels_last else 1]
    if not _covers(grid, probed.size) or count > IGNORED:
        raise ExportError(
            f"The graph gives {probed.listed} for {probed.size[1]} by {probed.size[0]} pixels, "
            f"which is no map of the whole image with at most {IGNORED} classes."
        )

    def as_rows(maps: NDArray[Any]) -> NDArray[Any]:
        return (maps if channels_last else np.moveaxis(maps, 1, -1)).reshape(-1, count)

    scores = add_logits(probed, name, as_rows, options.values, "a pixel", builder, notes)
    if is_flat:
        axes = builder.add(
            "Gather", builder.add("Shape", scores), builder.constant([1, 2], np.int64)
        )
        shape = builder.add("Concat", builder.constant([-1, 1], np.int64), axes, axis=0)
        scores = builder.add("Reshape", scores, shape)
    elif channels_last:
        scores = builder.add("Transpose", scores, perm=[0, 3, 1, 2])
    if count == 1:
        zeros = builder.add("Mul", scores, builder.constant(0))
        scores, count = builder.add("Concat", zeros, scores, axis=1), 2
    builder.add("Identity", scores, output=LOGITS)

    stored = probed.classes
    if not options.classes and len(stored) != count:
        if data_classes and len(data_classes) == count:
            stored = list(data_classes)
            notes.append(f"Assuming the masks' classes in their order: {', '.join(stored)}.")
        elif count == 2 and not data_classes:
            stored = ["background", "foreground"]
    classes = choose_classes(count, stored, options, data_classes, notes)
    return Answer((name,), classes, (count, "rows", "columns"))


def _covers(grid: Sequence[int], size: Sequence[int]) -> bool:
    """A network without padding answers only for the middle of the image."""
    return any(
        all(
            cells in (side // step, math.ceil(side / step))
            for cells, side in zip(grid, size, strict=True)
        )
        for step in STRIDES
    )


@dataclass(frozen=True)
class LastConvolution:
    """The network's logits are this convolution of `tensor`, perhaps enlarged."""

    tensor: str
    output: str
    # (K, D, height, width). Where the network gives one number, the first class's are zeros.
    kernel: NDArray[np.float32]
    attributes: dict[str, Any]
    gives_one_number: bool
    # Whether the network enlarges its logits as Demur would, so that draws can stay coarse.
    enlarges_alike: bool

    @property
    def is_pointwise(self) -> bool:
        plain = {"strides": [1, 1], "pads": [0] * 4}
        return self.kernel.shape[2:] == (1, 1) and all(
            self.attributes.get(name, value) == value for name, value in plain.items()
        )


def find_last_convolution(network: Network) -> LastConvolution | None:
    model, graph = network.graph, network.graph.graph
    nodes = [node for node in needed_nodes(graph.node, [LOGITS], ()) if node.op_type == "Conv"]
    if not nodes:
        return None
    node = nodes[-1]
    wanted = [node.input[0], node.input[1], node.output[0], LOGITS]
    planes = probe_planes(network.preprocessing, network.fixed_batch or 1)
    inputs, kernel, coarse, logits = (
        np.asarray(values, np.float32) for values in run_part(model, {PIXELS: planes}, wanted)
    )
    gives_one_number = len(kernel) == 1
    if gives_one_number:
        kernel = np.concatenate([np.zeros_like(kernel), kernel])
        coarse = np.concatenate([np.zeros_like(coarse), coarse], axis=1)
    if kernel.ndim != 4 or kernel.shape[:2] != (logits.shape[1], inputs.shape[1]):
        return None
    size = logits.shape[:1:-1]
    enlarged = [
        Image.fromarray(plane).resize(size, Image.Resampling.BILINEAR) for plane in coarse[0]
    ]
    error = np.array(enlarged) - logits[0]
    # Adding one number to all of a pixel's logits changes nothing.
    error -= error[0].copy()
    if error.std() > LOOSE_TOLERANCE * logits[0].std():
        return None
    return LastConvolution(
        node.input[0],
        node.output[0],
        kernel,
        {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute},
        gives_one_number,
        enlarges_alike=bool(np.abs(error).max() <= TOLERANCE * logits[0].std()),
    )
