"""The head's first convolution in a cheaper form, with the mask and pooling before it.

`rewrite_convolution` works on (position, channel, image, draw) tensors. In that layout each step is
one large matrix product or a pass over whole rows, and masks are stored ready for it.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import NodeProto, TensorProto

from demur.bundles.manifest import NoiseSite
from demur.runtime.rewrites.editor import Editor, as_pooling, plain_kernel, site_of
from demur.runtime.rewrites.grid import IMAGE_COUNT, IMAGES, Mask, Preparation
from demur.runtime.rewrites.transforms import Transform, cheaper_form


@dataclass(frozen=True)
class _Maps:
    """The name of a tensor in the fast layout, and the size of the feature maps in it."""

    name: str
    channels: int
    height: int
    width: int

    @property
    def shape(self) -> list[int]:
        return [self.channels, self.height, self.width]

    def named(self, name: str, step: int = 1) -> "_Maps":
        return _Maps(name, self.channels, self.height // step, self.width // step)


def rewrite_convolution(
    editor: Editor, source: str, sites: Mapping[str, NoiseSite], rate: float | None
) -> dict[str, Preparation]:
    """Rewrite `source * mask [-> pool] -> convolution`. Return how to lay out its masks."""
    shape, masking = editor.shape(source), editor.only_reader(source)
    site = site_of(editor, masking, sites, shape)
    if len(shape) != 3 or 0 in shape or not site or not masking:
        return {}
    _, height, width = shape
    pooling = as_pooling(editor.only_reader(masking.output[0]), height, width)
    convolution = editor.only_reader((pooling or masking).output[0])
    kernel, step = plain_kernel(editor, convolution), 2 if pooling else 1
    transform = None if kernel is None else cheaper_form(kernel, height // step, width // step)
    if transform is None or kernel is None or convolution is None:
        return {}

    editor.remove(masking, convolution, *filter(None, [pooling]))
    layout = _FastLayout(editor)
    maps = layout.enter(source, shape)
    if pooling and site.distribution == "bernoulli":
        maps = layout.look_up_pooled(maps, site, site.rate if rate is None else rate)
    else:
        maps = layout.mask(maps, site)
        maps = layout.pool(maps) if pooling else maps
    maps = layout.convolve(maps, transform, kernel.shape, convolution)
    layout.finish(maps, convolution)
    return layout.preparations


class _FastLayout:
    """Adds nodes that work on (position, channel, image, draw) tensors."""

    def __init__(self, editor: Editor) -> None:
        self._editor = editor
        self.preparations: dict[str, Preparation] = {}

    def enter(self, source: str, shape: list[int]) -> _Maps:
        """Move `source` into this layout. The draws' axis has length 1 until the first mask."""
        editor = self._editor
        chosen = editor.reshape(editor.add("Gather", source, IMAGES), 0, shape[0], -1, 1)
        return _Maps(editor.add("Transpose", chosen, perm=[2, 1, 0, 3]), *shape)

    def mask(self, maps: _Maps, site: NoiseSite) -> _Maps:
        self.preparations[site.input] = _laid_out
        masks = self._editor.declare(site.input, TensorProto.FLOAT, 4)
        return maps.named(self._editor.add("Mul", maps.name, masks))

    def pool(self, maps: _Maps) -> _Maps:
        editor, name = self._editor, maps.name
        # Pairs of rows, and then pairs of columns: each half is a long run in memory.
        for pairs in (maps.height // 2, maps.height * maps.width // 4):
            name = editor.add("Max", *editor.halves(editor.reshape(name, pairs, 2, -1)))
        return maps.named(name, step=2)

    def look_up_pooled(self, maps: _Maps, site: NoiseSite, rate: float) -> _Maps:
        """Masking and pooling in one: a window has 16 possible results, and a draw picks one."""
        editor = self._editor
        positions = np.arange(maps.height * maps.width).reshape(-1, 2, maps.width // 2, 2)
        corners = positions.transpose(1, 3, 0, 2).reshape(4, -1)

        def patterns(masks: Mask) -> NDArray[np.int32]:
            kept = _laid_out((masks > 0).view(np.uint8))
            bits = [kept[corner] << number for number, corner in enumerate(corners)]
            return np.asarray(np.bitwise_or.reduce(bits), dtype=np.int32)

        self.preparations[site.input] = patterns
        masks = ((np.arange(16) >> np.arange(4)[:, None]) & 1) / (1 - rate)
        masked = [
            editor.add(
                "MatMul",
                editor.reshape(editor.add("Gather", maps.name, editor.constant(corner)), -1, 1),
                editor.constant(mask[None], np.float32),
            )
            for corner, mask in zip(corners, masks, strict=True)
        ]
        table = editor.reshape(editor.add("Max", *masked), corners.shape[1], maps.channels, -1, 16)
        by_image = editor.add("Concat", IMAGE_COUNT, editor.constant([1]), axis=0)
        picks = editor.add("Expand", editor.declare(site.input, TensorProto.INT32, 4), by_image)
        return maps.named(editor.add("GatherElements", table, picks, axis=3), step=2)

    def convolve(
        self, maps: _Maps, transform: Transform, kernel: tuple[int, ...], node: NodeProto
    ) -> _Maps:
        editor, name = self._editor, maps.name
        for stage in transform:
            name = self._multiply(stage, name)
        result = _Maps(name, kernel[0], maps.height - kernel[2] + 1, maps.width - kernel[3] + 1)
        if len(node.input) > 2 and node.input[2]:
            rows = editor.reshape(name, result.height * result.width, result.channels, -1)
            result = result.named(editor.add("Add", rows, editor.reshape(node.input[2], -1, 1)))
        return result

    def finish(self, maps: _Maps, last: NodeProto) -> None:
        """Leave this layout, under the name of the output of `last`."""
        editor = self._editor
        # Two swaps of whole blocks are much faster than one reversal of three axes.
        rows = editor.reshape(maps.name, maps.height * maps.width, maps.channels, -1)
        rows = editor.add("Transpose", rows, perm=[1, 0, 2])
        rows = editor.reshape(rows, maps.channels * maps.height * maps.width, -1)
        editor.reshape(editor.add("Transpose", rows), -1, *maps.shape, output=last.output[0])

    def _multiply(self, stage: NDArray[np.floating], name: str) -> str:
        rows = self._editor.reshape(name, len(stage), stage.shape[2], -1)
        return self._editor.add("MatMul", self._editor.constant(stage, np.float32), rows)


def _laid_out(masks: NDArray[Any]) -> NDArray[Any]:
    """From (draw, channel, height, width) to (position, channel, 1, draw)."""
    return masks.reshape(*masks.shape[:2], -1).transpose(2, 1, 0)[:, :, None]


def mask_the_weights(
    editor: Editor, source: str, sites: Mapping[str, NoiseSite]
) -> dict[str, Preparation]:
    """Move a mask on channels into the next 1 by 1 convolution, and return how to prepare it.

    All draws are then one matrix product with the map, which is no longer copied for each of them.
    """
    masking = editor.only_reader(source)
    site = site_of(editor, masking, sites, [*editor.shape(source)[:1], 1, 1])
    convolution = editor.only_reader(masking.output[0]) if masking and site else None
    kernel = plain_kernel(editor, convolution)
    if not (masking and site and convolution) or kernel is None or kernel.shape[2:] != (1, 1):
        return {}

    editor.remove(masking, convolution)
    outputs, inputs = kernel.shape[:2]
    maps = editor.reshape(editor.add("Gather", source, IMAGES), 0, inputs, -1)
    product = editor.add("MatMul", editor.declare(site.input, TensorProto.FLOAT, 2), maps)
    if len(convolution.input) > 2 and convolution.input[2]:
        by_output = editor.reshape(product, 0, -1, outputs, editor.add("Shape", maps, start=2))
        product = editor.add("Add", by_output, editor.reshape(convolution.input[2], -1, 1))
    size = editor.add("Shape", source, start=2)
    editor.reshape(product, -1, outputs, size, output=convolution.output[0])
    return {site.input: lambda masks: (masks[:, None] * kernel).reshape(-1, inputs)}
