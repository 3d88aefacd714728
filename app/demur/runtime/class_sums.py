"""Folding large draws where they were made, so that only their sums leave the device."""

import onnx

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
