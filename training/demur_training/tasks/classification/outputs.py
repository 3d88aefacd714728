"""Finding the class scores among an ONNX graph's outputs."""

from collections.abc import Sequence

from demur_training.graphs.builder import Builder
from demur_training.graphs.class_names import choose_classes
from demur_training.graphs.network import LOGITS
from demur_training.graphs.onnx_output import Answer, Probed, add_logits, choose_scores
from demur_training.options import ImportOptions


def read_scores(
    probed: Probed,
    builder: Builder,
    options: ImportOptions,
    data_classes: Sequence[str] | None,
    notes: list[str],
) -> Answer:
    """Add the nodes that give a classifier's (N, K) `LOGITS`."""
    name = choose_scores(probed, len(options.classes or probed.classes or data_classes or ()))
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
