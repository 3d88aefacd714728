"""Changes the head so that one run covers a grid of several images times several draws.

The stored head takes one row of activations and one row of masks for each result. The changed head
takes the trunk's whole output, the indices of the images wanted, and one row of masks a draw. It
repeats them itself, so that no copies are sent to the device. Results come out image by image.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto

from demur.runtime.rewrites.editor import Editor, attributes

# Two new inputs: the indices of the images wanted, and the number of draws.
IMAGES = "images"
DRAWS = "draws"
# A tensor inside the graph, which holds the length of IMAGES.
IMAGE_COUNT = "rewritten_image_count"

Mask = NDArray[np.float32]
# From (T, *shape) masks to the form in which the graph takes them.
Preparation = Callable[[Mask], NDArray[Any]]


def add_grid_inputs(editor: Editor) -> None:
    """Declare IMAGES and DRAWS, and have the graph take its number of rows from them."""
    for node in list(editor.nodes):
        if (
            node.op_type == "Identity"
            and node.input[0] in editor.inputs
            and editor.readers(node.output[0])
        ):
            editor.redirect(node.output[0], node.input[0])
            editor.remove(node)
    row_counts = [
        node
        for node in editor.nodes
        if node.op_type == "Shape"
        and node.input[0] in editor.inputs
        and attributes(node) == {"end": 1}
    ]
    editor.remove(*row_counts)
    editor.add("Shape", editor.declare(IMAGES, TensorProto.INT64, 1), output=IMAGE_COUNT)
    editor.declare(DRAWS, TensorProto.INT64, 1)
    for node in row_counts:
        editor.add("Mul", IMAGE_COUNT, DRAWS, output=node.output[0])


def tile(editor: Editor, name: str, *, by_image: bool) -> None:
    """Repeat the input `name`, which has a row an image or a row a draw, over the whole grid."""
    if not editor.readers(name):
        return
    shape: list[int | str] = [
        # A segmentation network's maps are as large as its tile makes them.
        length or editor.add("Shape", name, start=axis, end=axis + 1)
        for axis, length in enumerate(editor.shape(name), start=1)
    ]
    if by_image:
        rows = editor.reshape(editor.add("Gather", name, IMAGES), -1, 1, *shape)
    else:
        rows = editor.reshape(name, 1, -1, *shape)
    full = editor.axes(IMAGE_COUNT, DRAWS, *shape)
    editor.redirect(name, editor.reshape(editor.add("Expand", rows, full), -1, *shape))
