"""Finding the map of class scores among an ONNX graph's outputs, and turning it into logits."""

import math
from collections.abc import Sequence

import numpy as np
import onnx
from onnx import TensorProto

from demur.core.errors import ExportError, OptionError
from demur.images import IGNORED
from demur_training.make.graphs.builder import Builder
from demur_training.make.importing.class_names import choose_classes
from demur_training.make.importing.network import LOGITS
from demur_training.make.importing.onnx_output import (
    RESHAPING,
    TINY,
    Answer,
    Probed,
    last_operation,
)
from demur_training.make.importing.options import ImportOptions

STRIDES = (1, 2, 4, 8, 16, 32)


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
    last = last_operation(probed.graph, name, (*RESHAPING, "Transpose", "Resize"))
    scores = builder.add("Cast", name, to=TensorProto.FLOAT)
    if values.ndim == 3:
        axes = builder.add(
            "Gather", builder.add("Shape", scores), builder.constant([1, 2], np.int64)
        )
        shape = builder.add("Concat", builder.constant([-1, 1], np.int64), axes, axis=0)
        scores, values = builder.add("Reshape", scores, shape), values[:, None]
    elif not _covers(values.shape[2:], probed.size):
        scores = builder.add("Transpose", scores, perm=[0, 3, 1, 2])
        values = values.transpose(0, 3, 1, 2)
    count = values.shape[1]
    if not _covers(values.shape[2:], probed.size) or count > IGNORED:
        raise ExportError(
            f"The graph gives {probed.listed} for {probed.size[1]} by {probed.size[0]} pixels, "
            f"which is no map of the whole image with at most {IGNORED} classes."
        )
    if last.op_type == "Sigmoid" and count > 1:
        raise ExportError(
            f"The model ends in {count} separate sigmoids, so it allows several labels a pixel. "
            "Demur takes models that choose one class."
        )
    if activated := last.op_type in ("Softmax", "LogSoftmax", "Sigmoid"):
        # Leaving the activation out keeps small probabilities, and exposes the last layer.
        last.op_type = "Identity"
        del last.attribute[:]
    sums_to_one = (values >= 0).all() and np.allclose(values.sum(axis=1), 1, atol=0.02)
    if count == 1:
        notes.append("It gives one number a pixel, taken as the evidence for the second class.")
        zeros = builder.add("Mul", scores, builder.constant(0))
        scores, count = builder.add("Concat", zeros, scores, axis=1), 2
    else:
        if sums_to_one and not activated:
            scores = builder.add("Log", builder.add("Add", scores, builder.constant(TINY)))
        kind = "probabilities" if activated or sums_to_one else "logits"
        notes.append(f"It gives {kind} for {count:,} classes at each pixel.")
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
