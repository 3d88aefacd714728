"""Memories of the patches of good parts, and the trunk that searches them.

A patch is as strange as it is far from the nearest that is remembered, and an image as its
strangest patches (Roth et al., Towards Total Recall in Industrial Anomaly Detection, 2022). Each
memory is made from another resample of the good parts, so the draws show what hangs on a few.
"""

import warnings
from collections.abc import Sequence

import numpy as np
import onnx
from numpy.typing import NDArray
from scipy.cluster.vq import kmeans2

from demur.core.anomaly_scale import AnomalyScale
from demur.core.arrays import Floats, Indices
from demur.runtime.draws.stored import ALL_DRAWS, PLAIN_DRAW
from demur.runtime.heatmaps import MAP
from demur.runtime.trunk import FEATURES
from demur_training.graphs.builder import Builder, cut_model, float_tensor
from demur_training.graphs.network import LOGITS

Vectors = NDArray[np.float32]

MEMORIES, REMEMBERED = 8, 256
PATCHES_A_MEMORY, ROUNDS = 16_000, 5
STRANGEST_SHARE = 0.02


def remember(patches: Vectors, groups: Indices, generator: np.random.Generator) -> Vectors:
    """(memories, remembered, width) from (patches, width), each of which is from one of `groups`.

    Centres of clusters are kept, and not single patches, since a stray mark on one good part would
    otherwise excuse every defect like it.
    """
    memories, size = [], min(REMEMBERED, len(patches))
    for _ in range(MEMORIES):
        # The Bayesian bootstrap: each group gets a random weight.
        weights = generator.exponential(size=groups.max() + 1)[groups]
        count = min(PATCHES_A_MEMORY, len(patches))
        sample = patches[generator.choice(len(patches), count, p=weights / weights.sum())]
        # Equal patches leave a cluster empty, which then keeps the patch that it started from.
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            memories.append(kmeans2(sample, sample[:size], ROUNDS, minit="matrix")[0])
    return np.stack(memories)


def with_search(backbone: onnx.ModelProto, memories: Vectors, across: int) -> onnx.ModelProto:
    """From the pixels to `MAP`, and to `FEATURES`: the image's score under each memory.

    The backbone gives `across` by `across` patches as its `LOGITS`.
    """
    graph, (count, size, width) = Builder("search"), memories.shape
    flat = memories.reshape(-1, width)

    def reduce(how: str, tensor: str, axis: int, output: str | None = None) -> str:
        axes = graph.constant([axis], np.int64)
        return graph.add(f"Reduce{how}", tensor, axes, keepdims=0, output=output)

    # |p - m|² is |p|² + (|m|² - 2 p·m), and only the bracket decides which m is nearest.
    patches = graph.reshape(LOGITS, -1, width)
    weights, squares = graph.constant(-2 * flat.T), graph.constant(np.square(flat).sum(axis=1))
    brackets = graph.reshape(graph.add("Gemm", patches, weights, squares), -1, count, size)
    own_squares = graph.reshape(reduce("SumSquare", patches, 1), -1, 1)
    squared = graph.add("Relu", graph.add("Add", reduce("Min", brackets, 2), own_squares))
    distances = graph.reshape(graph.add("Sqrt", squared), -1, across**2, count)
    graph.reshape(reduce("Mean", distances, 2), -1, across, across, output=MAP)

    taken = graph.constant([max(1, round(STRANGEST_SHARE * across**2))], np.int64)
    strangest = graph.add("TopK", distances, taken, axis=1)
    graph.nodes[-1].output.append(f"{strangest}_places")
    reduce("Mean", strangest, 1, output=FEATURES)
    outputs = [float_tensor(MAP, "batch", across, across), float_tensor(FEATURES, "batch", count)]
    nodes = [*backbone.graph.node, *graph.nodes]
    return cut_model(backbone, nodes, backbone.graph.input, outputs, graph.weights)


def shares_of_memories(samples: int) -> Floats:
    """(memories, 1 + T): the plain pass takes their mean score, and the draws take turns."""
    turns = np.eye(MEMORIES)[:, np.arange(samples) % MEMORIES]
    return np.column_stack([np.full(MEMORIES, 1 / MEMORIES), turns])


def with_draws(search: onnx.ModelProto, scales: Sequence[AnomalyScale]) -> onnx.ModelProto:
    """The whole trunk. `scales` are those of the plain pass and then of each draw."""
    graph, shares = Builder("draws"), shares_of_memories(len(scales) - 1)
    outputs = list(search.graph.output)
    for name, part in ((PLAIN_DRAW, slice(1)), (ALL_DRAWS, slice(1, None))):
        centre, spread, slope, cut = (
            graph.constant([getattr(scale, field) for scale in scales[part]])
            for field in ("centre", "spread", "slope", "cut")
        )
        scores = graph.add("MatMul", FEATURES, graph.constant(shares[:, part]))
        spreads = graph.add("Div", graph.add("Sub", scores, centre), spread)
        log_odds = graph.add("Mul", graph.add("Sub", graph.add("Asinh", spreads), cut), slope)
        column = graph.reshape(log_odds, -1, len(scales[part]), 1)
        graph.add("Mul", column, graph.constant([-0.5, 0.5]), output=name)
        outputs.append(float_tensor(name, "batch", len(scales[part]), 2))
    nodes = [*search.graph.node, *graph.nodes]
    return cut_model(search, nodes, search.graph.input, outputs, graph.weights)
