"""A mask on channels before a 1 by 1 convolution, moved into that convolution's weights.

All draws are then one matrix product with the map, which is no longer copied for each of them.
"""

from collections.abc import Mapping

from onnx import TensorProto

from demur.core.bundles.manifest import NoiseSite
from demur.runtime.rewrites.editor import Editor
from demur.runtime.rewrites.grid import IMAGES, Preparation
from demur.runtime.rewrites.patterns import plain_kernel, site_of


def mask_the_weights(
    editor: Editor, source: str, sites: Mapping[str, NoiseSite]
) -> dict[str, Preparation]:
    """Rewrite `source * mask -> convolution`. Return how its masks become weights."""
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
