"""Folding large draws where they were made, so that only their sums leave the device."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from demur.core.schemas.arrays import Floats

SUMS = "sums"
# Inside, the axes are (image, draw, class, position).
GRAPH = """
<ir_version: 8, opset_import: ["": 18]>
class_sums (float[{axes}] logits, int64[1] draws) => ({kind}[?, ?, ?, ?] sums)
<int64[3] three_axes = {{0, 0, -1}}, int64[1] rest = {{-1}},
 int64[1] over_draws = {{1}}, int64[1] over_classes = {{2}}>
{{
    rows = Reshape(logits, three_axes)
    of_a_row = Shape<start = 1>(rows)
    four_axes = Concat<axis = 0>(rest, draws, of_a_row)
    narrow = Reshape(rows, four_axes)
    largest = ReduceMax(narrow, over_classes)
    is_winner = Equal(narrow, largest)
    wins = Cast<to = {code}>(is_winner)
    votes = ReduceSum(wins, over_draws)

    wide = Cast<to = {code}>(narrow)
    wide_largest = Cast<to = {code}>(largest)
    shifted = Sub(wide, wide_largest)
    powers = Exp(shifted)
    total = ReduceSum(powers, over_classes)
    probabilities = Div(powers, total)
    mean = ReduceMean(probabilities, over_draws)
    deviations = Sub(probabilities, mean)
    squares = Mul(deviations, deviations)
    squared_deviations = ReduceSum(squares, over_draws)

    log_total = Log(total)
    weighted = Mul(probabilities, shifted)
    mean_shifted = ReduceSum(weighted, over_classes)
    entropy = Sub(log_total, mean_shifted)
    entropies = ReduceSum(entropy, over_draws)
    sums = Concat<axis = 2>(mean, squared_deviations, votes, entropies)
}}
"""


def summing_graph(rank: int) -> bytes:
    """For logits of that rank. As on the host, classes are summed in float64 and pixels are not."""
    kind, code = ("double", onnx.TensorProto.DOUBLE) if rank == 2 else ("float", 1)
    text = GRAPH.format(axes=", ".join("?" * rank), kind=kind, code=code)
    return bytes(onnx.parser.parse_model(text).SerializeToString())


@dataclass(frozen=True)
class ClassSums:
    """Of `count` draws of N images. The arrays are (N, K, ...), and `entropies` is (N, ...)."""

    count: int
    mean: Floats
    squared_deviations: Floats
    votes: Floats
    entropies: Floats

    @classmethod
    def unpack(cls, count: int, sums: NDArray[Any], grid: list[int]) -> "ClassSums":
        sums = sums.reshape(len(sums), -1, *grid)
        mean, squared_deviations, votes = np.split(sums[:, :-1], 3, axis=1)
        return cls(count, mean, squared_deviations, votes, sums[:, -1])
