"""The boxes that a detector's findings rest on. No promise is about them."""

from collections.abc import Collection, Sequence

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from demur.core.assessment import Result
from demur.images import Placement

# A further output of the trunk, (N, M, 6). A row has a box's left, top, right and bottom in shares
# of the model's pixels, its score, and its finding's number, or -1 if it is not to be shown. It
# holds each finding's best box, however weak, and all that the detector's library would show.
BOXES = "boxes"
WHOLE_IMAGE = (0, 0, 1, 1)


class Box(Result):
    label: str = Field(examples=["crack"])
    probability: float = Field(description="The detector's own score.", examples=[0.87])
    box: tuple[float, float, float, float] = Field(
        description="Left, top, right and bottom, in the pixels of the upright upload.",
        examples=[[104.5, 31.2, 180.9, 77.0]],
    )


def boxes_of(
    rows: NDArray[np.float32], classes: Sequence[str], labels: Collection[str], placement: Placement
) -> tuple[Box, ...]:
    """At least one box for each of the `labels` and none for other findings, strongest first."""
    numbers = [number for number, name in enumerate(classes) if name in labels]
    rows = rows[np.isin(rows[:, 5], numbers) & np.isfinite(rows).all(axis=1)]
    rows = rows[np.argsort(-rows[:, 4], kind="stable")]
    edges = placement.in_upload(rows[:, :4]).round(2).tolist()
    boxes = (
        Box(label=classes[int(number)], probability=score, box=box)
        for box, (score, number) in zip(edges, rows[:, 4:].tolist(), strict=True)
    )
    # A finding's best box is usually among those of the library too.
    return tuple(dict.fromkeys(boxes))
