"""From a detector's candidates to the findings' `LOGITS`, and to the `BOXES` that show them.

The nodes are valid in every opset from 11 on.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from onnx import TensorProto

from demur.tasks.multilabel.boxes import BOXES, WHOLE_IMAGE
from demur_training.graphs.builder import Builder
from demur_training.graphs.network import LOGITS

OLDEST_OPSET = 11
MOST_BOXES = 300
# Added to both sides of the odds. The logit of a smaller probability is mostly rounding, which
# differs from one device to the next.
LEAST_CHANCE = 1e-3
# In shares of the image, which is further than any box reaches out of it.
CLASSES_APART = 4
# Edges, from a centre and a size.
TO_EDGES = np.array([[1, 0, 1, 0], [0, 1, 0, 1], [-0.5, 0, 0.5, 0], [0, -0.5, 0, 0.5]])


@dataclass(frozen=True)
class Candidates:
    """The A boxes in which a detector may have found something. Each has one class."""

    # (N, A, 4): left, top, right and bottom, in shares of the model's pixels.
    edges: str
    # Both (N, 1, A) floats.
    scores: str
    classes: str

    @classmethod
    def in_rows(cls, builder: Builder, rows: str, every_class: int | None = None) -> "Candidates":
        """From (N, 4 + C, A) rows: each box's centre and size, and a score for each class.

        A box has its likeliest class. Given C as `every_class`, it is a candidate for each.
        """
        centred = builder.add("Transpose", part(builder, rows, 1, 0, 4), perm=[0, 2, 1])
        edges = builder.add("MatMul", centred, builder.constant(TO_EDGES))
        scores = part(builder, rows, 1, 4)
        if every_class is None:
            scores, classes = _top(builder, scores, builder.constant([1], np.int64), 1)
            return cls(edges, scores, builder.add("Cast", classes, to=TensorProto.FLOAT))
        edges = builder.add("Tile", edges, builder.constant([1, every_class, 1], np.int64))
        classes = _numbered(builder, range(every_class), scores)
        return cls(edges, builder.reshape(scores, 0, 1, -1), builder.reshape(classes, 0, 1, -1))


def part(builder: Builder, tensor: str, axis: int, start: int, stop: int = 2**31) -> str:
    ends = (builder.constant([each], np.int64) for each in (start, stop, axis))
    return builder.add("Slice", tensor, *ends)


def finding_probability(score: float) -> float:
    """What `LOGITS` say of a finding whose best box has this score."""
    return (score + LEAST_CHANCE) / (1 + 2 * LEAST_CHANCE)


def add_findings(
    builder: Builder,
    found: Candidates,
    kept: Sequence[int],
    shown_above: float,
    most_overlap: float | None = None,
) -> None:
    """Add `LOGITS` and `BOXES` for the `kept` classes.

    The detector's library shows the boxes with a score that is `shown_above`. Of two in one class
    that share more than `most_overlap` of their area, it drops the weaker.
    """
    is_class = builder.add("Equal", found.classes, builder.constant(np.reshape(kept, (-1, 1))))
    by_class = builder.add("Cast", is_class, to=TensorProto.FLOAT)
    by_class = builder.add("Mul", by_class, found.scores)
    best, places = _top(builder, by_class, builder.constant([1], np.int64), 2)
    chance = builder.add("Flatten", best)
    sides = chance, builder.add("Sub", builder.constant(1), chance)
    odds = (builder.add("Add", side, builder.constant(LEAST_CHANCE)) for side in sides)
    builder.add("Log", builder.add("Div", *odds), output=LOGITS)

    has_box = builder.add("Greater", best, builder.constant(0))
    edges = _edges_at(builder, found.edges, places)
    edges = builder.add("Where", has_box, edges, builder.constant(WHOLE_IMAGE))
    numbers = _numbered(builder, range(len(kept)), best)
    best_rows = builder.add("Concat", edges, best, numbers, axis=2)
    if most_overlap is not None:
        found = _without_overlaps(builder, found, shown_above, most_overlap)
    shown_rows = _strongest(builder, found, kept, shown_above)
    builder.add("Concat", best_rows, shown_rows, axis=1, output=BOXES)


def _without_overlaps(
    builder: Builder, found: Candidates, shown_above: float, most_overlap: float
) -> Candidates:
    """The boxes that are dropped get a score of 0, so that no shape depends on the image."""
    classes = builder.reshape(found.classes, 0, -1, 1)
    shifts = builder.add("Mul", classes, builder.constant(CLASSES_APART))
    survivors = builder.add(
        "NonMaxSuppression",
        builder.add("Add", found.edges, shifts),
        found.scores,
        builder.constant([MOST_BOXES], np.int64),
        builder.constant([most_overlap]),
        builder.constant([shown_above]),
    )
    zeros = builder.add("ConstantOfShape", builder.add("Shape", found.scores))
    scores = builder.add("GatherND", found.scores, survivors)
    return replace(found, scores=builder.add("ScatterND", zeros, survivors, scores))


def _strongest(builder: Builder, found: Candidates, kept: Sequence[int], shown_above: float) -> str:
    """The (N, M, 6) rows of the strongest boxes."""
    scores, classes = (builder.reshape(each, 0, -1, 1) for each in (found.scores, found.classes))
    most = part(builder, builder.add("Shape", part(builder, scores, 1, 0, MOST_BOXES)), 0, 1, 2)
    scores, places = _top(builder, scores, most, 1)
    classes = builder.add("GatherElements", classes, places, axis=1)
    # This gives a kept class its place among the findings, counted from 1, and any other 0.
    is_class = builder.add("Equal", classes, builder.constant(kept))
    is_shown = builder.add("Greater", scores, builder.constant(shown_above))
    marks = builder.add("Cast", builder.add("And", is_class, is_shown), to=TensorProto.FLOAT)
    numbers = builder.add("MatMul", marks, builder.constant(np.arange(len(kept))[:, None] + 1))
    numbers = builder.add("Sub", numbers, builder.constant(1))
    return builder.add("Concat", _edges_at(builder, found.edges, places), scores, numbers, axis=2)


def _top(builder: Builder, tensor: str, count: str, axis: int) -> tuple[str, str]:
    """The largest values along an axis, and their places."""
    values = builder.add("TopK", tensor, count, axis=axis)
    builder.nodes[-1].output.append(f"{values}_places")
    return values, f"{values}_places"


def _numbered(builder: Builder, numbers: range, like: str) -> str:
    """A tensor in the shape of `like`, whose second axis holds the numbers."""
    column = builder.constant(np.reshape(numbers, (-1, 1)))
    return builder.add("Expand", column, builder.add("Shape", like))


def _edges_at(builder: Builder, edges: str, places: str) -> str:
    """The (N, M, 4) edges at (N, M, 1) places."""
    places = builder.add("Expand", places, builder.constant([1, 1, 4], np.int64))
    return builder.add("GatherElements", edges, places, axis=1)
