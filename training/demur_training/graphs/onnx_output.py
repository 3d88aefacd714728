"""Telling what an ONNX graph's output is, and turning it into logits.

The nodes after the last layer are run on values from tiny to huge. Probabilities stay between 0
and 1 whatever goes in, and logits do not.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto
from scipy.special import expit

from demur.core.arrays import Floats
from demur.core.errors import ExportError, OptionError
from demur.tasks.classification import softmax
from demur_training.graphs.builder import Builder, needed_nodes
from demur_training.graphs.probing import Tensors, ending_of, is_layer, open_part

# Added to a probability, so that its logarithm is finite.
TINY = 1e-30
# Multiples of what the last layer really gave.
STRENGTHS = np.outer(np.geomspace(1e-3, 30, 6), [1, -1]).ravel()
MOST_ROWS_A_RUN = 256
# Wide enough for probabilities that are rounded to bytes.
ROUNDING = 0.01
# Of a map of probabilities that is enlarged with a cubic filter.
OVERSHOOT = 0.5
# What certainty is written as: a probability, a percentage or a byte.
FULL_SCALES = (1, 100, 255)
# No two of one choice's probabilities can both be above this.
LIKELY = 0.6


@dataclass(frozen=True)
class Probed:
    """A model, and what it gave for some images of stripes."""

    model: onnx.ModelProto
    images: int
    # Their height and width.
    size: tuple[int, int]
    # The outputs that could be the answer.
    floats: Tensors
    # What the last layers gave on the way to those.
    of_last_layers: Tensors
    # All the outputs with their shapes, for a message.
    listed: str
    # Class names from the file.
    classes: list[str]


class Answer(NamedTuple):
    # The graph's outputs that it is made of.
    outputs: tuple[str, ...]
    classes: tuple[str, ...]
    # Of `LOGITS`, for one image.
    shape: tuple[int | str, ...]
    # The same for any further output that the nodes give, by its name.
    further: Mapping[str, tuple[int | str, ...]] = {}
    # As in `Network`.
    cut: float | None = None


def choose_scores(probed: Probed, named_classes: int) -> str:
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
            "--task segmentation. Of detectors, Demur takes those of Ultralytics and transformers."
        )
    fitting = [name for name in rows if named_classes in _class_counts(rows[name])] or list(rows)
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


def _class_counts(rows: NDArray[Any]) -> tuple[int, ...]:
    """One score may be for one finding, or for the second of two classes."""
    return (1, 2) if rows.shape[1] == 1 else (rows.shape[1],)


def add_logits(
    probed: Probed,
    output: str,
    as_rows: Callable[[NDArray[Any]], NDArray[Any]],
    stated: str | None,
    each: str,
    builder: Builder,
    notes: list[str],
    lone: str = "the second of two classes",
) -> str:
    """Return a tensor of logits in the shape of `output`.

    `as_rows` gives that shape a column for each class and a row for `each` thing that is
    classified. `stated` is what --values says the numbers are. One column alone is about `lone`.
    """
    real = as_rows(probed.floats[output])
    responses, shapes = _responses(probed, output, as_rows)
    values, count = responses[output], real.shape[1]
    full = next((top for top in FULL_SCALES if abs(values.max() / top - 1) < ROUNDING), 1)
    full = 100 if stated == "percentages" else full
    values = values / full
    slack = OVERSHOOT if values.max() > 1 else ROUNDING
    is_bounded = values.min() > -slack and values.max() < 1 + slack
    # Such as a softmax whose classes a further layer merges.
    sums_to_one = count > 1 and real.min() >= 0 and np.allclose(real.sum(axis=1), 1, atol=1e-3)
    are_probabilities = stated != "logits" if stated else is_bounded or sums_to_one
    if are_probabilities and not is_bounded and not sums_to_one and real.min() < 0:
        raise ExportError(f"The model gives negative numbers, which are no {stated}.")
    if count == 1 and values.min() == 1:
        raise ExportError("The model always gives 1, as a softmax over one value does.")
    if is_bounded and not stated and ((values > LIKELY).sum(axis=1) > 1).any():
        raise ExportError(
            f"The model gives {count} separate probabilities, so it allows several labels {each}. "
            "For findings of the whole image, pass --task multilabel. If it chooses one class, say "
            "with --values whether it gives probabilities or logits."
        )

    kind = "probability" if are_probabilities else "logit"
    if count == 1:
        notes.append(f"It gives one number {each}, taken as the {kind} of {lone}.")
    elif are_probabilities:
        notes.append(f"It gives probabilities for {count:,} classes.")
    else:
        notes.append(
            f"It gives logits for {count:,} classes. Assuming one class {each}: the answers are "
            "wrong if it was trained to give several labels at once (--task multilabel)."
        )

    # Starting before the activation keeps small probabilities, and exposes the last layer.
    if are_probabilities:
        source = _earliest_source(responses, softmax if count > 1 else expit, values)
    else:
        source = _earliest_source(responses, _log_softmax, responses[output])
    scores = builder.add("Cast", source or output, to=TensorProto.FLOAT)
    if source and shapes[source] != shapes[output]:
        return builder.add("Reshape", scores, builder.add("Shape", output))
    if source or not are_probabilities:
        return scores
    if count > 1:
        return _logarithm(builder, scores)
    against = builder.add("Sub", builder.constant(full), scores)
    return builder.add("Sub", _logarithm(builder, scores), _logarithm(builder, against))


def _log_softmax(rows: Floats) -> Floats:
    return np.asarray(rows - np.logaddexp.reduce(rows, axis=1, keepdims=True))


def _logarithm(builder: Builder, tensor: str) -> str:
    return builder.add(
        "Log", builder.add("Add", builder.add("Relu", tensor), builder.constant(TINY))
    )


def _earliest_source(
    responses: Mapping[str, Floats], activation: Callable[[Floats], Floats], result: Floats
) -> str | None:
    """The first of the tensors from which `activation` best makes `result`, if any does."""
    misfits = {name: np.abs(activation(rows) - result).max() for name, rows in responses.items()}
    close_enough = min(ROUNDING, min(misfits.values()) + ROUNDING / 10)
    return next((name for name, misfit in misfits.items() if misfit <= close_enough), None)


def _responses(
    probed: Probed, output: str, as_rows: Callable[[NDArray[Any]], NDArray[Any]]
) -> tuple[dict[str, Floats], dict[str, tuple[int, ...]]]:
    """Rows and shapes of `output` and of the tensors of its size before it, earliest first."""
    starts, made = ending_of(probed.model.graph, [output])
    real, like = {name: probed.of_last_layers[name] for name in starts}, probed.floats[output]
    names, generator = [*starts, *made], np.random.default_rng(0)
    session = open_part(probed.model, real, names)
    feeds = (
        {name: _noise_like(values, strength, generator) for name, values in real.items()}
        for strength in STRENGTHS
    )
    rows: dict[str, list[Floats]] = {}
    shapes = {}
    for feed in chain([real], feeds):
        seen = dict(zip(names, session.run(names, feed), strict=True))
        # A softmax that is spelled out may overflow.
        if feed is not real and not np.isfinite(seen[output]).all():
            continue
        for name, values in seen.items():
            is_floats = isinstance(values, np.ndarray) and values.dtype.kind == "f"
            if is_floats and values.size == like.size:
                shapes[name] = values.shape
                some = as_rows(values.reshape(like.shape))[:MOST_ROWS_A_RUN]
                rows.setdefault(name, []).append(np.nan_to_num(some).astype(float))
    return {name: np.concatenate(parts) for name, parts in rows.items()}, shapes


def _noise_like(
    real: NDArray[Any], strength: float, generator: np.random.Generator
) -> NDArray[Any]:
    """Its mean is not zero, so that pooling does not cancel it."""
    limits = np.finfo(real.dtype) if real.dtype.kind == "f" else np.iinfo(real.dtype)
    size = strength * max(1, np.abs(real.astype(float)).max())
    noise = size * generator.normal(1, 1, real.shape)
    return np.asarray(noise.clip(limits.min, limits.max), real.dtype)
