"""Finding the value, and any measure of its noise, among an ONNX graph's outputs."""

from collections.abc import Sequence

import numpy as np
from onnx import TensorProto

from demur.core.errors import ExportError, OptionError
from demur_training.make.graphs.builder import Builder
from demur_training.make.importing.network import LOGITS
from demur_training.make.importing.onnx_output import Answer, Probed
from demur_training.make.importing.options import ImportOptions

# (N, 1) tensors. The second is there only if the network gives two numbers.
VALUE, SECOND = "value", "second_number"


def read_numbers(
    probed: Probed,
    builder: Builder,
    options: ImportOptions,
    data_classes: Sequence[str] | None,
    notes: list[str],
) -> Answer:
    """Add the nodes that give (N, 2) `LOGITS`: the value, and the second number or zero."""
    if options.classes:
        raise OptionError("--classes does not go with regression, which has no classes.")
    widths = {name: values.size // probed.images for name, values in probed.floats.items()}
    widths = {name: width for name, width in widths.items() if width in (1, 2)}
    if not widths:
        raise ExportError(
            f"This is no regression network: it gives {probed.listed}, and not one number an "
            "image, or one with its variance. Pass another --task."
        )
    if sum(widths.values()) > 2:
        raise OptionError(f"The graph gives {probed.listed}; name the value's as --output.")
    columns = [
        builder.add("Gather", rows, builder.constant([column], np.int64), axis=1)
        for name, width in widths.items()
        for rows in [builder.reshape(builder.add("Cast", name, to=TensorProto.FLOAT), -1, width)]
        for column in range(width)
    ]
    builder.add("Identity", columns[0], output=VALUE)
    if len(columns) == 2:
        notes.append("It gives two numbers, of which the first is taken as the value.")
        second = builder.add("Identity", columns[1], output=SECOND)
    elif options.second_output:
        raise OptionError("The graph gives only one number; leave out --second-output.")
    else:
        notes.append("It gives one number, taken as the value in the labels' units.")
        second = builder.add("Mul", VALUE, builder.constant(0))
    builder.add("Concat", VALUE, second, output=LOGITS, axis=1)
    return Answer(tuple(widths), (), (2,))
