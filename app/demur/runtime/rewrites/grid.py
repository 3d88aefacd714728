"""One run of the head for several images times several draws.

The stored head takes one row of activations and one of masks for each result. Here it takes the
trunk's whole output, the numbers of the images wanted, and one row of masks a draw, so nothing is
tiled outside the device. Results come out image by image.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto

from demur.runtime.rewrites.editor import Editor, attributes

IMAGES = "images"
DRAWS = "draws"

Mask = NDArray[np.float32]
# From (T, *shape) masks to the form in which the graph takes them.
Preparation = Callable[[Mask], NDArray[Any]]


@dataclass(frozen=True)
class Grid:
    """The names of tensors that hold the number of images and of draws."""

    images: str
    draws: str


def open_grid(editor: Editor) -> Grid:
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
    images = editor.add("Shape", editor.declare(IMAGES, TensorProto.INT64, 1))
    grid = Grid(images, editor.declare(DRAWS, TensorProto.INT64, 1))
    for node in row_counts:
        editor.add("Mul", grid.images, grid.draws, output=node.output[0])
    return grid


def tile(editor: Editor, grid: Grid, name: str, *, by_image: bool) -> None:
    """Give what reads an input the rows that the stored graph expects."""
    if not editor.readers(name):
        return
    shape = editor.shape(name)
    if by_image:
        rows = editor.reshape(editor.add("Gather", name, IMAGES), -1, 1, *shape)
    else:
        rows = editor.reshape(name, 1, -1, *shape)
    full = editor.add("Concat", grid.images, grid.draws, editor.constant(shape), axis=0)
    editor.redirect(name, editor.reshape(editor.add("Expand", rows, full), -1, *shape))
