"""Recognising the nodes that the rewrites can replace."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray
from onnx import NodeProto

from demur.core.bundles.manifest import NoiseSite
from demur.runtime.rewrites.editor import Editor, attributes

# The attributes of a plain convolution or pooling.
PLAIN = {"dilations": [1, 1], "pads": [0] * 4, "strides": [1, 1], "auto_pad": b"NOTSET", "group": 1}


def site_of(
    editor: Editor, node: NodeProto | None, sites: Mapping[str, NoiseSite], shape: list[int]
) -> NoiseSite | None:
    """The site whose mask `node` applies to every unit of a map of that shape."""
    if node is None or node.op_type != "Mul":
        return None
    site = next((sites[name] for name in node.input if name in sites), None)
    return site if site and list(site.shape) == shape and editor.only_reader(site.input) else None


def _is_plain(node: NodeProto, **expected: list[int]) -> bool:
    found = PLAIN | attributes(node)
    return all(found.get(name) == value for name, value in (PLAIN | expected).items())


def as_pooling(node: NodeProto | None, height: int, width: int) -> NodeProto | None:
    """`node`, if it takes the maximum of 2 by 2 windows that tile the map."""
    if node is None or node.op_type != "MaxPool" or height % 2 or width % 2 or len(node.output) > 1:
        return None
    return node if _is_plain(node, kernel_shape=[2, 2], strides=[2, 2]) else None


def plain_kernel(editor: Editor, node: NodeProto | None) -> NDArray[np.float32] | None:
    """The weights of a convolution that has no padding, stride, dilation or groups."""
    if node is None or node.op_type != "Conv" or not _is_plain(node):
        return None
    stored = all(editor.weight(name) is not None for name in node.input[2:] if name)
    return editor.weight(node.input[1]) if stored else None
