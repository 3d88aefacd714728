"""Finding the class scores among an ONNX graph's outputs."""

from collections.abc import Sequence

from demur.core.errors import ExportError, OptionError
from demur_training.graphs.builder import Builder, needed_nodes
from demur_training.graphs.class_names import choose_classes
from demur_training.graphs.network import LOGITS
from demur_training.graphs.onnx_output import Answer, Probed, add_logits
from demur_training.graphs.probing import is_layer
from demur_training.options import ImportOptions


def read_scores(
    probed: Probed,
    builder: Builder,
    options: ImportOptions,
    data_classes: Sequence[str] | None,
    notes: list[str],
) -> Answer:
    """Add the nodes that give a classifier's (N, K) `LOGITS`."""
    name = _choose_output(probed, len(options.classes or probed.classes or data_classes or ()))
    count = probed.floats[name].size // probed.images
    logits = add_logits(
        probed,
        name,
        lambda each: each.reshape(-1, count),
        options.values,
        "an image",
        builder,
        notes,
    )
    logits = builder.reshape(logits, -1, count)
    if count == 1:
        notes.append("If that number is a measurement, pass --task regression.")
        zeros = builder.add("Mul", logits, builder.constant(0))
        logits, count = builder.add("Concat", zeros, logits, axis=1), 2
    builder.add("Identity", logits, output=LOGITS)
    classes = choose_classes(count, probed.classes, options, data_classes, notes)
    return Answer((name,), classes, (count,))


def _choose_output(probed: Probed, named_classes: int) -> str:
    """The name of the output that holds one score a class."""
    rows, has_boxes = {}, False
    for name, values in probed.floats.items():
        long_axes = sum(length != 1 for length in values.shape[1:])
        if values.size and (values.ndim <= 1 or (len(values) == probed.images and long_axes <= 1)):
            rows[name] = values.reshape(probed.images, -1)
        elif values.ndim <= 3 and values.shape[-1] == 4:
            has_boxes = True
    if not rows or has_boxes:
        raise ExportError(
            f"This is no image classifier: it gives {probed.listed}, as a detector or a "
            "segmentation model would, and not one score for each class. For masks, pass "
            "--task segmentation."
        )
    fitting = [name for name in rows if max(rows[name].shape[1], 2) == named_classes] or list(rows)
    nodes = {name: needed_nodes(probed.model.graph.node, [name], ()) for name in fitting}
    layers = {name: {node.output[0] for node in nodes[name] if is_layer(node)} for name in fitting}
    # Features come before the last layer, and logits before their probabilities.
    last = max(fitting, key=lambda name: (len(layers[name]), len(nodes[name])))
    for name in fitting:
        ranks_alike = rows[name].shape == rows[last].shape and (
            rows[name][0].argmax() == rows[last][0].argmax()
        )
        is_same_answer = layers[name] == layers[last] and ranks_alike
        if not (is_same_answer or layers[name] < layers[last]):
            raise OptionError(
                f"The graph gives {probed.listed}; name the one with the classes as --output."
            )
    return last
