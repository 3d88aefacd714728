"""The head's first convolution in a cheaper form, with the masks and pooling around it.

This stretch works on (position, channel, image, draw) tensors. In that layout each step is one
large matrix product or a pass over whole rows, and masks are stored ready for it.
"""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray
from onnx import NodeProto, TensorProto

from demur.engine.noise_bank import Mask
from demur.engine.rewrites.editor import Editor, attributes
from demur.engine.rewrites.grid import IMAGES, Grid, Preparation
from demur.engine.rewrites.transforms import Transform, cheaper_form
from demur.manifest import NoiseSite

Order = NDArray[np.int64]
# Which of a pooling window's four units each of the 16 possible masks keeps.
PATTERNS = (np.arange(16) >> np.arange(4)[:, None]) & 1


def rewrite_convolution(
    editor: Editor, grid: Grid, source: str, sites: Mapping[str, NoiseSite], rate: float | None
) -> dict[str, Preparation]:
    """Match `source * mask [-> pool] -> convolution`, and return how its masks are now given."""
    shape = editor.shape(source)
    masking = editor.only_reader(source)
    if len(shape) != 3 or not (site := _site_of(editor, masking, sites, shape)) or not masking:
        return {}
    channels, height, width = shape
    pooling = _pooling(editor.only_reader(masking.output[0]), height, width)
    convolution = editor.only_reader((pooling or masking).output[0])
    kernel = _plain_kernel(editor, convolution)
    step = 2 if pooling else 1
    transform = None if kernel is None else cheaper_form(kernel, height // step, width // step)
    if transform is None or kernel is None or convolution is None:
        return {}

    stretch = _Stretch(editor, grid, sites)
    editor.remove(masking, convolution, *filter(None, [pooling]))
    order = _by_window(height, width) if pooling else np.arange(height * width)
    rows = stretch.enter(source, channels, order)
    if pooling and site.distribution == "bernoulli":
        rows = stretch.look_up_pooled(rows, site, order, site.rate if rate is None else rate)
    else:
        rows = stretch.mask(rows, site, order)
        rows = stretch.pool(rows) if pooling else rows
    result = [
        len(kernel),
        height // step - kernel.shape[2] + 1,
        width // step - kernel.shape[3] + 1,
    ]
    stretch.convolve_and_leave(rows, transform, convolution, result)
    return stretch.preparations


class _Stretch:
    def __init__(self, editor: Editor, grid: Grid, sites: Mapping[str, NoiseSite]) -> None:
        self._editor, self._grid, self._sites = editor, grid, sites
        self.preparations: dict[str, Preparation] = {}

    def enter(self, source: str, channels: int, order: Order) -> str:
        """To (position, channel, image, 1), with the positions in `order`."""
        editor = self._editor
        maps = editor.reshape(editor.add("Gather", source, IMAGES), 0, channels, -1, 1)
        return editor.add(
            "Gather", editor.add("Transpose", maps, perm=[2, 1, 0, 3]), editor.constant(order)
        )

    def mask(self, rows: str, site: NoiseSite, order: Order) -> str:
        self.preparations[site.input] = lambda masks: _laid_out(masks, order)
        return self._editor.add("Mul", rows, self._editor.declare(site.input, TensorProto.FLOAT, 4))

    def pool(self, rows: str) -> str:
        """The positions must be in the order of `_by_window`."""
        return self._editor.add("Max", *self._editor.split(rows, 4))

    def look_up_pooled(self, rows: str, site: NoiseSite, order: Order, rate: float) -> str:
        """Masking and pooling in one: a window has 16 possible results, and a draw picks one."""
        editor, windows, channels = self._editor, len(order) // 4, site.shape[0]

        def patterns(masks: Mask) -> NDArray[np.int32]:
            kept = _laid_out(masks > 0, order).reshape(4, windows, channels, 1, -1)
            return np.asarray(sum(kept[corner].astype(np.int32) << corner for corner in range(4)))

        self.preparations[site.input] = patterns
        scales = np.repeat(PATTERNS / (1 - rate), windows, axis=0).reshape(-1, 1, 1, 16)
        table = self.pool(editor.add("Mul", rows, editor.constant(scales, np.float32)))
        picks = editor.declare(site.input, TensorProto.INT32, 4)
        by_image = editor.add("Concat", self._grid.images, editor.constant([1]), axis=0)
        return editor.add("GatherElements", table, editor.add("Expand", picks, by_image), axis=3)

    def convolve_and_leave(
        self, rows: str, transform: Transform, convolution: NodeProto, shape: list[int]
    ) -> None:
        editor, (channels, height, width) = self._editor, shape
        # What follows in the same layout, found first since pooling decides the order of positions.
        chain, last = [], convolution
        while (node := editor.only_reader(last.output[0])) and (
            node.op_type == "Relu" or _site_of(editor, node, self._sites, shape)
        ):
            chain.append(last := node)
        pooling = _pooling(node, height, width)
        averaging = node if node and _averages_map(editor, node) else None
        order = _by_window(height, width) if pooling else np.arange(height * width)

        def multiply(matrix: NDArray[np.floating], tensor: str, *axes: int) -> str:
            return editor.add(
                "MatMul", editor.constant(matrix, np.float32), editor.reshape(tensor, *axes)
            )

        blocks, _, inputs = transform.weights.shape
        rows = multiply(transform.forward, rows, transform.forward.shape[1], -1)
        rows = multiply(transform.weights, rows, blocks, inputs, -1)
        rows = multiply(transform.backward[order], rows, len(transform.forward), -1)
        if len(convolution.input) > 2 and convolution.input[2]:
            bias = editor.reshape(convolution.input[2], -1, 1)
            rows = editor.add("Add", editor.reshape(rows, len(order), channels, -1), bias)
        rows = editor.reshape(rows, len(order), channels, self._grid.images, self._grid.draws)
        for link in chain:
            masks = [self._sites[name] for name in link.input if name in self._sites]
            rows = self.mask(rows, masks[0], order) if masks else editor.add("Relu", rows)
        if pooling:
            rows, height, width = self.pool(rows), height // 2, width // 2
        elif averaging:
            rows, height, width = (
                multiply(np.full((1, len(order)), 1 / len(order)), rows, len(order), -1),
                1,
                1,
            )
        ending = pooling or averaging
        editor.remove(*chain, *filter(None, [ending]))
        rows = editor.add(
            "Transpose", editor.reshape(rows, height * width, channels, -1), perm=[2, 1, 0]
        )
        editor.reshape(rows, -1, channels, height, width, output=(ending or last).output[0])


def _by_window(height: int, width: int) -> Order:
    """Every 2 by 2 window's first position, then every window's second, and so on."""
    positions = np.arange(height * width).reshape(height // 2, 2, width // 2, 2)
    return positions.transpose(1, 3, 0, 2).ravel()


def _laid_out(masks: NDArray[np.generic], order: Order) -> NDArray[np.generic]:
    """From (draw, channel, height, width) to (position, channel, 1, draw)."""
    return masks.reshape(*masks.shape[:2], -1).transpose(2, 1, 0)[order][:, :, None]


def _site_of(
    editor: Editor, node: NodeProto | None, sites: Mapping[str, NoiseSite], shape: list[int]
) -> NoiseSite | None:
    """The site whose mask `node` applies to every unit of a map of that shape."""
    if node is None or node.op_type != "Mul":
        return None
    site = next((sites[name] for name in node.input if name in sites), None)
    return site if site and list(site.shape) == shape and editor.only_reader(site.input) else None


def _is_plain(node: NodeProto, **expected: list[int]) -> bool:
    usual = {
        "dilations": [1, 1],
        "pads": [0] * 4,
        "strides": [1, 1],
        "auto_pad": b"NOTSET",
        "group": 1,
    }
    found = usual | attributes(node)
    return all(found.get(name) == value for name, value in (usual | expected).items())


def _pooling(node: NodeProto | None, height: int, width: int) -> NodeProto | None:
    if node is None or node.op_type != "MaxPool" or height % 2 or width % 2 or len(node.output) > 1:
        return None
    return node if _is_plain(node, kernel_shape=[2, 2], strides=[2, 2]) else None


def _plain_kernel(editor: Editor, node: NodeProto | None) -> NDArray[np.float32] | None:
    if node is None or node.op_type != "Conv" or not _is_plain(node):
        return None
    stored = all(editor.weight(name) is not None for name in node.input[2:] if name)
    return editor.weight(node.input[1]) if stored else None


def _averages_map(editor: Editor, node: NodeProto) -> bool:
    if node.op_type != "ReduceMean" or len(node.input) < 2:
        return node.op_type == "GlobalAveragePool"
    axes = editor.weight(node.input[1])
    return (
        axes is not None and sorted(axes % 4) == [2, 3] and attributes(node).get("keepdims", 1) == 1
    )
