"""Finding a network's last linear layer.

Exporters write that layer in many ways, so its weights are measured and not parsed: the graph is
cut at the last product, and what follows is run on unit vectors.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from demur.runtime.draws.reference import relative_difference
from demur.runtime.trunk import PIXELS
from demur_training.graphs.builder import needed_nodes
from demur_training.graphs.network import LOGITS, Network, probe_planes
from demur_training.graphs.probing import PRODUCTS, open_part, run_part

MOST_INPUTS = 2**15
ROWS_AT_ONCE = 256
# Wide enough for a graph that computes in float16.
TOLERANCE = 5e-3


@dataclass(frozen=True)
class LastLayer:
    """The logits are `tensor`, flattened to (N, D), times the (D, K) weights plus the bias."""

    tensor: str
    weights: NDArray[np.float32]
    bias: NDArray[np.float32]


def find_last_layer(network: Network, answer: str = LOGITS) -> LastLayer | None:
    """The layer that gives the tensor `answer`. None if the graph does not end in a linear one."""
    model, graph = network.graph, network.graph.graph
    products = [node for node in needed_nodes(graph.node, [answer], ()) if node.op_type in PRODUCTS]
    if not products:
        return None
    tensor = products[-1].input[0]
    planes = probe_planes(network.preprocessing, network.fixed_batch or 2)
    inputs, logits = run_part(model, {PIXELS: planes}, [tensor, answer])
    width = inputs.size // len(planes)
    if inputs.ndim < 2 or len(inputs) != len(planes) or width > MOST_INPUTS:
        return None

    # The pixels may be needed still, but only for the size of their batch.
    needs_pixels = any(
        PIXELS in node.input for node in needed_nodes(graph.node, [answer], [tensor])
    )
    blank = {PIXELS: np.zeros_like(planes)} if needs_pixels else {}
    session = open_part(model, blank | {tensor: inputs}, [answer])
    step = len(planes) if network.fixed_batch or needs_pixels else ROWS_AT_ONCE
    parts = []
    # Row 0 is all zeros, and row d + 1 has a one in column d.
    for first in range(0, width + 1, step):
        units = np.eye(step, width, first - 1, dtype=inputs.dtype).reshape(-1, *inputs.shape[1:])
        parts.append(session.run(None, blank | {tensor: units})[0])
    measured = np.concatenate(parts)[: width + 1]
    layer = LastLayer(tensor, measured[1:] - measured[0], measured[0])
    rebuilt = inputs.reshape(len(planes), width).astype(np.float32) @ layer.weights + layer.bias
    return layer if relative_difference(rebuilt, logits) <= TOLERANCE else None
