"""Reading what an ONNX graph takes, and adding the nodes that make it from Demur's pixels."""

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

from demur.core.errors import ExportError, OptionError
from demur.images import TILE_STEP, Preprocessing
from demur.runtime.trunk import PIXELS
from demur_training.data.survey import TILE_SIDE, usual_margin
from demur_training.graphs.builder import Builder
from demur_training.options import ImportOptions

IMAGE_TYPES = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.DOUBLE, TensorProto.UINT8)
LONGEST_SIDE = 4_096
# In a graph's first arithmetic, a divisor or an offset this large is meant for bytes.
BYTE_SCALE = 20


def read_input(
    model: onnx.ModelProto, options: ImportOptions, tiled: bool, builder: Builder, notes: list[str]
) -> tuple[Preprocessing, int | None]:
    """Return how to prepare an image, and the batch size if the graph fixes one."""
    weights = {tensor.name for tensor in model.graph.initializer}
    inputs = [info for info in model.graph.input if info.name not in weights]
    tensor = inputs[0].type.tensor_type if len(inputs) == 1 else None
    if tensor is None or tensor.elem_type not in IMAGE_TYPES or len(tensor.shape.dim) != 4:
        found = ", ".join(onnx.helper.printable_type(info.type) for info in inputs) or "nothing"
        ranks = ", ".join(str(len(info.type.tensor_type.shape.dim)) for info in inputs)
        raise ExportError(
            "This is no network for images: that takes one batch of images with four axes, and "
            f"this model takes {found} with {ranks or 0} axes."
        )
    batch, *axes = (max(axis.dim_value, 0) for axis in tensor.shape.dim)
    channels_last = axes[0] not in (1, 3) and axes[2] in (1, 3)
    channels, height, width = (axes[2], *axes[:2]) if channels_last else axes
    if channels not in (0, 1, 3):
        raise ExportError(f"The model takes images of shape {axes}, with neither 1 nor 3 channels.")
    preprocessing = _preprocessing(channels, height, width, options, tiled)
    others = f"others are resized by {preprocessing.resize} (--resize)"
    if tiled:
        others = "an image keeps its scale, and is cut into tiles of up to that size"
    notes.append(
        f"It takes {'grey' if channels == 1 else 'BGR' if options.bgr else 'RGB'} images of "
        f"{preprocessing.width} by {preprocessing.height}, channels "
        f"{'last' if channels_last else 'first'}; {others}."
    )

    values = PIXELS
    mean, std = _normalisation(model, inputs[0], options, notes)
    if not {len(mean), len(std)} <= {1, preprocessing.shape[2]}:
        raise OptionError("--mean and --std take one number, or one for each channel.")
    values = builder.add("Sub", values, builder.constant(np.reshape(mean, (-1, 1, 1))))
    values = builder.add("Div", values, builder.constant(np.reshape(std, (-1, 1, 1))))
    if options.bgr and channels != 1:
        values = builder.add("Gather", values, builder.constant([2, 1, 0], np.int64), axis=1)
    if channels_last:
        values = builder.add("Transpose", values, perm=[0, 2, 3, 1])
    if tensor.elem_type == TensorProto.UINT8:
        # A cast drops the fraction, so this rounds.
        values = builder.add("Add", values, builder.constant(0.5))
    builder.add("Cast", values, output=inputs[0].name, to=tensor.elem_type)
    return preprocessing, batch or None


def _preprocessing(
    channels: int, height: int, width: int, options: ImportOptions, tiled: bool
) -> Preprocessing:
    if not (height and width) and not options.size and not tiled:
        raise OptionError("The graph takes images of any size; give the one it learned as --size.")
    if options.size and not {height, width} <= {0, options.size}:
        raise OptionError(f"The graph takes only {width} by {height} pixels; leave out --size.")
    if max(height, width) > LONGEST_SIDE:
        raise ExportError(
            f"The graph takes {width} by {height} pixels; {LONGEST_SIDE:,} is the most."
        )
    fixed = bool(height or width)
    height, width = (
        side or options.size or height or width or TILE_SIDE for side in (height, width)
    )
    if tiled and options.resize:
        raise OptionError("--resize is not for segmentation, where an image keeps its size.")
    if tiled and (min(height, width) < TILE_STEP or (not fixed and width % TILE_STEP)):
        raise OptionError(
            f"Tiles of {width} by {height} pixels will not do. A side must be at least "
            f"{TILE_STEP}, and --size a multiple of that."
        )
    return Preprocessing(
        width=width,
        height=height,
        colour="grey" if channels == 1 else "rgb",
        resize=options.resize or "stretch",
        intensity_range=options.intensity_range,
        tile_margin=usual_margin(min(height, width)) if tiled else None,
        fixed_tiles=tiled and fixed,
    )


def _normalisation(
    model: onnx.ModelProto, image: onnx.ValueInfoProto, options: ImportOptions, notes: list[str]
) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """The mean and deviation that turn pixels in [0, 1] into what the graph expects."""
    flags = options.mean or options.std
    if image.type.tensor_type.elem_type == TensorProto.UINT8:
        if flags:
            raise OptionError(
                "The graph takes bytes and scales them itself; drop --mean and --std."
            )
        return (0,), (1 / 255,)
    if flags:
        return options.mean or (0,), options.std or (1,)
    if _scales_bytes(model.graph, image.name):
        notes.append("The graph starts by scaling its input down, so it gets values from 0 to 255.")
        return (0,), (1 / 255,)
    notes.append(
        "Assuming that it takes values from 0 to 1. If it was trained on normalised images, give "
        "--mean and --std (for ImageNet's: --mean 0.485,0.456,0.406 --std 0.229,0.224,0.225)."
    )
    return (0,), (1,)


def _scales_bytes(graph: onnx.GraphProto, image: str) -> bool:
    """Whether the first arithmetic on the image is one that suits values from 0 to 255."""
    constants = {tensor.name: tensor for tensor in graph.initializer}
    for node in graph.node:
        if node.op_type == "Constant":
            constants[node.output[0]] = node.attribute[0].t
        elif image not in node.input or node.op_type == "Shape":
            continue
        elif node.op_type in ("Cast", "Transpose", "Identity", "Gather"):
            image = node.output[0]
        else:
            operands = [constants[name] for name in node.input if name in constants]
            if node.op_type not in ("Mul", "Div", "Sub", "Add") or not operands:
                return False
            size = float(np.abs(numpy_helper.to_array(operands[0])).mean())
            return size < 1 / BYTE_SCALE if node.op_type == "Mul" else size > BYTE_SCALE
    return False
