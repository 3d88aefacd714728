"""Finding the class scores among an ONNX graph's outputs, and turning them into logits."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto

from demur.core.errors import ExportError, OptionError
from demur.tasks.classification import softmax
from demur_training.graphs.builder import Builder
from demur_training.graphs.class_names import choose_classes
from demur_training.graphs.network import LOGITS
from demur_training.options import ImportOptions

# They pass their first input's values on unchanged.
RESHAPING = ("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Cast", "Dropout")
# Added to a probability, so that its logarithm is finite.
TINY = 1e-30


@dataclass(frozen=True)
class Probed:
    """A graph, and what it gave for some images of stripes."""

    graph: onnx.GraphProto
    images: int
    # Their height and width.
    size: tuple[int, int]
    # The outputs that could be the answer.
    floats: Mapping[str, NDArray[Any]]
    # All the outputs with their shapes, for a message.
    listed: str
    # Class names from the file's metadata.
    classes: list[str]


class Answer(NamedTuple):
    # The graph's outputs that it is made of.
    outputs: tuple[str, ...]
    classes: tuple[str, ...]
    # Of `LOGITS`, for one image.
    shape: tuple[int | str, ...]


def read_scores(
    probed: Probed,
    builder: Builder,
    options: ImportOptions,
    data_classes: Sequence[str] | None,
    notes: list[str],
) -> Answer:
    """Add the nodes that give a classifier's (N, K) `LOGITS`."""
    name = _choose_output(probed)
    values = probed.floats[name].reshape(probed.images, -1)
    count = _add_logits(builder, probed.graph, name, values, notes)
    classes = choose_classes(count, probed.classes, options, data_classes, notes)
    return Answer((name,), classes, (count,))


def last_operation(graph: onnx.GraphProto, output: str, passing: Sequence[str]) -> onnx.NodeProto:
    """The node that computes `output`, apart from any of the `passing` kinds after it."""
    producers = {name: node for node in graph.node for name in node.output}
    last: onnx.NodeProto = producers[output]
    while last.op_type in passing and last.input[0] in producers:
        last = producers[last.input[0]]
    return last


def _choose_output(probed: Probed) -> str:
    """The name of the output that holds one score a class."""
    floats, images, listed = probed.floats, probed.images, probed.listed
    if not floats or not all(_is_one_vector_each(values, images) for values in floats.values()):
        raise ExportError(
            f"This is no image classifier: it gives {listed}, as a detector or a "
            "segmentation model would, and not one score for each class. For masks, pass "
            "--task segmentation."
        )
    rows = {name: values.reshape(images, -1) for name, values in floats.items()}
    for name, values in rows.items():
        # Logits are often exported beside their probabilities.
        others = (other for other in rows.values() if other is not values)
        if all(
            o.shape == values.shape and np.allclose(softmax(values), o, atol=1e-3) for o in others
        ):
            return name
    raise OptionError(f"The graph gives {listed}; name the one with the classes as --output.")


def _is_one_vector_each(values: NDArray[Any], images: int) -> bool:
    long_axes = sum(length != 1 for length in values.shape[1:])
    return values.size > 0 and (values.ndim <= 1 or (len(values) == images and long_axes <= 1))


def _add_logits(
    builder: Builder, graph: onnx.GraphProto, output: str, values: NDArray[Any], notes: list[str]
) -> int:
    """Add the nodes from `output` to (N, K) `LOGITS`, and return K. `values` is a sample of it."""
    last = last_operation(graph, output, RESHAPING)
    count, operator = values.shape[1], last.op_type
    if operator == "Sigmoid" and count > 1:
        raise ExportError(
            f"The model ends in {count} separate sigmoids, so it allows several labels an image. "
            "Demur takes models that choose one class."
        )
    if operator == "Softmax" and count == 1:
        raise ExportError("The model ends in a softmax over one value, so it always gives 1.")

    # Starting before the last activation keeps small probabilities, and exposes the last layer.
    activated = operator in ("Softmax", "LogSoftmax", "Sigmoid")
    scores = builder.add("Cast", last.input[0] if activated else output, to=TensorProto.FLOAT)
    scores = builder.reshape(scores, -1, count)
    sums_to_one = (values >= 0).all() and np.allclose(values.sum(axis=1), 1, atol=0.02)
    if count == 1:
        notes.append(
            "It gives one number, taken as the evidence for the second of two classes. If it is "
            "a measurement, pass --task regression."
        )
        zeros = builder.add("Mul", scores, builder.constant(0))
        builder.add("Concat", zeros, scores, output=LOGITS, axis=1)
        return 2
    if sums_to_one and not activated:
        scores = builder.add("Log", builder.add("Add", scores, builder.constant(TINY)))
    kind = "probabilities" if activated or sums_to_one else "logits"
    notes.append(f"It gives {kind} for {count:,} classes.")
    builder.add("Identity", scores, output=LOGITS)
    return int(count)
