"""Reading what an ONNX graph takes, and adding the nodes that make it from Demur's pixels.

A flag comes first, then the file's metadata, then what the graph is seen to do.
"""

import json
from collections.abc import Mapping
from contextlib import suppress

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto

from demur.core.errors import ExportError, OptionError
from demur.images import TILE_STEP, Preprocessing
from demur.images.scaling import Scaling
from demur.runtime.trunk import PIXELS
from demur_training.data.survey import TILE_SIDE, usual_margin
from demur_training.graphs.builder import Builder, descendants
from demur_training.graphs.detectors import ultralytics
from demur_training.graphs.network import BYTES, SIGNED, UNIT, Feed, Levels, probe_planes
from demur_training.graphs.probing import is_layer, run_part
from demur_training.options import ImportOptions

FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.DOUBLE)
# The value of black in each type. White is 255 more.
INTEGERS: dict[int, int] = {
    TensorProto.UINT8: 0,
    TensorProto.INT8: -128,
    TensorProto.INT32: 0,
    TensorProto.INT64: 0,
}
# The values of ONNX's key Image.NominalPixelRange.
NOMINAL_RANGES = {
    "nominalrange_0_255": BYTES,
    "normalized_0_1": UNIT,
    "normalized_1_1": SIGNED,
    "nominalrange_16_235": Levels("values from 16 to 235", (-16 / 219,), (1 / 219,)),
}
LONGEST_SIDE = 4_096
# A first layer that gets less of an image's contrast than this was meant to get larger values.
FAINT = 1 / 20


def read_input(
    model: onnx.ModelProto,
    metadata: Mapping[str, str],
    options: ImportOptions,
    tiled: bool,
    builder: Builder,
    notes: list[str],
) -> tuple[Preprocessing, Feed, int | None]:
    """Return how to prepare an image, how it is fed, and the batch size if the graph fixes one."""
    image = _image_input(model.graph)
    kind = image.type.tensor_type.elem_type
    batch, *axes = (max(axis.dim_value, 0) for axis in image.type.tensor_type.shape.dim)
    channels_last = axes[0] not in (1, 3) and axes[2] in (1, 3)
    channels, height, width = (axes[2], *axes[:2]) if channels_last else axes
    if channels not in (0, 1, 3):
        raise ExportError(f"The model takes images of shape {axes}, with neither 1 nor 3 channels.")
    form = _preprocessing(channels, height, width, metadata, options, tiled)
    if ultralytics.is_detector(metadata):
        form = ultralytics.letterboxed(form, metadata, options.resize, not (height or width))
        # An export that suppresses its own boxes may leave all but the first image empty.
        batch = batch or 1
    order = [0, 2, 3, 1] if channels_last else [0, 1, 2, 3]
    stripes = probe_planes(form, batch or 1).transpose(order)
    levels = _levels(model, image, stripes, metadata, options, notes)
    if not {len(levels.mean), len(levels.std)} <= {1, form.shape[2]}:
        raise OptionError("--mean and --std take one number, or one for each channel.")
    says_bgr = metadata.get("image.bitmappixelformat", "").lower().startswith("bgr")
    bgr = channels != 1 and (says_bgr if options.bgr is None else options.bgr)

    others = f"others are resized by {form.resize} (--resize)"
    if tiled:
        others = "an image keeps its scale, and is cut into tiles of up to that size"
    notes.append(
        f"It takes {'BGR' if bgr else 'grey' if channels == 1 else 'RGB'} images of {form.width} "
        f"by {form.height}, channels {'last' if channels_last else 'first'}; {others}."
    )
    values = PIXELS
    if levels != UNIT:
        values = builder.add("Sub", values, builder.constant(np.reshape(levels.mean, (-1, 1, 1))))
        values = builder.add("Div", values, builder.constant(np.reshape(levels.std, (-1, 1, 1))))
    if bgr:
        values = builder.add("Gather", values, builder.constant([2, 1, 0], np.int64), axis=1)
    if channels_last:
        values = builder.add("Transpose", values, perm=order)
    if kind in INTEGERS:
        values = builder.add("Add", values, builder.constant(INTEGERS[kind] + 0.5))
        values = builder.add("Floor", values)
    builder.add("Cast", values, output=image.name, to=kind)
    return form, Feed(levels, bgr, takes_integers=kind in INTEGERS), batch or None


def _image_input(graph: onnx.GraphProto) -> onnx.ValueInfoProto:
    weights = {tensor.name for tensor in graph.initializer}
    inputs: list[onnx.ValueInfoProto] = [info for info in graph.input if info.name not in weights]
    ranks = [len(info.type.tensor_type.shape.dim) for info in inputs]
    found = ", ".join(onnx.helper.printable_type(info.type) for info in inputs) or "nothing"
    if ranks != [4]:
        raise ExportError(
            "This is no network for images: that takes one batch of images with four axes, and "
            f"this model takes {found} with {', '.join(map(str, ranks)) or 0} axes."
        )
    if inputs[0].type.tensor_type.elem_type not in (*FLOATS, *INTEGERS):
        raise ExportError(f"The model takes pixels as {found}; export it to take floats or bytes.")
    return inputs[0]


def _preprocessing(
    channels: int,
    height: int,
    width: int,
    metadata: Mapping[str, str],
    options: ImportOptions,
    tiled: bool,
) -> Preprocessing:
    is_ultralytics = metadata.get("author") == "Ultralytics" and not tiled
    if is_ultralytics and not (height or width or options.size):
        with suppress(KeyError, TypeError, ValueError):
            height, width = map(int, json.loads(metadata["imgsz"]))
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
    scaling = None
    if is_ultralytics and not options.resize:
        # Like timm, it scales with torchvision and cuts out the centre.
        scaling = Scaling(library="timm", width=width, height=height, interpolation="bilinear")
    return Preprocessing(
        width=width,
        height=height,
        colour="grey" if channels == 1 else "rgb",
        resize=options.resize or ("crop" if scaling else "stretch"),
        scaling=scaling,
        intensity_range=options.intensity_range,
        tile_margin=usual_margin(min(height, width)) if tiled else None,
        fixed_tiles=tiled and fixed,
    )


def _levels(
    model: onnx.ModelProto,
    image: onnx.ValueInfoProto,
    stripes: NDArray[np.float32],
    metadata: Mapping[str, str],
    options: ImportOptions,
    notes: list[str],
) -> Levels:
    kind, has_flags = image.type.tensor_type.elem_type, options.mean or options.std
    if kind in INTEGERS:
        if has_flags:
            raise OptionError(
                "The graph takes bytes and scales them itself; drop --mean and --std."
            )
        return BYTES
    if has_flags:
        return Levels("the given --mean and --std", options.mean or (0,), options.std or (1,))
    stated = NOMINAL_RANGES.get(metadata.get("image.nominalpixelrange", "").lower())
    if metadata.get("author") == "Ultralytics":
        stated = UNIT
    if stated:
        notes.append(f"By its metadata, it takes {stated.name}.")
        return stated
    stripes = stripes.astype(onnx.helper.tensor_dtype_to_np_dtype(kind))
    if _loses_contrast(model, image.name, stripes):
        notes.append("The graph starts by scaling its input down, so it gets values from 0 to 255.")
        return BYTES
    notes.append(
        "Assuming that it takes values from 0 to 1. If it was trained on normalised images, give "
        "--mean and --std (for ImageNet's: --mean 0.485,0.456,0.406 --std 0.229,0.224,0.225)."
    )
    return UNIT


def _loses_contrast(model: onnx.ModelProto, image: str, stripes: NDArray[np.float32]) -> bool:
    """Whether images with values under 1 all look nearly the same to the first layer.

    They do if the graph divides them by 255, subtracts a mean of bytes, or rounds them to bytes.
    """
    nodes = model.graph.node
    from_image = descendants(nodes, {image})
    # Dynamic quantisation stretches any contrast, so it counts as part of the layer.
    layers = (node for node in nodes if is_layer(node) or node.op_type == "DynamicQuantizeLinear")
    entry = next((name for node in layers for name in node.input if name in from_image), image)
    dim, dimmer = stripes * 0.4, stripes * 0.1
    seen, seen_dimmer = (
        run_part(model, {image: each}, [entry])[0].astype(float) for each in (dim, dimmer)
    )
    contrast = np.abs(seen - seen_dimmer).mean() / (dim - dimmer).mean(dtype=float)
    return bool(contrast < FAINT * max(1, np.abs(seen).mean()))
