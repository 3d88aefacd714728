"""Passes: each run of one member of an ensemble on one view of an image.

The T draws are dealt to the passes in runs, so a policy that stops early skips whole passes.
This order is part of the bundle format.
"""

from dataclasses import dataclass
from typing import Annotated

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from demur.images import Pixels

MOST_VIEWS = 16
MOST_MEMBERS = 16
Shift = Annotated[int, Field(ge=-512, le=512)]


class View(BaseModel):
    """A change to the model's pixels that keeps their class. Its steps apply in this order."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    mirror: bool = False
    turns: int = Field(0, ge=0, le=3, description="Quarter turns, anticlockwise.")
    right: Shift = 0
    down: Shift = 0

    def apply(self, pixels: Pixels) -> Pixels:
        """To (N, H, W, C) bytes. A shift fills the gap with a reflection, as training does."""
        turned = np.rot90(pixels[:, :, ::-1] if self.mirror else pixels, self.turns, (1, 2))
        if not (self.right or self.down):
            return turned
        _, height, width, _ = turned.shape
        reach = max(abs(self.right), abs(self.down))
        padded = np.pad(turned, ((0, 0), (reach, reach), (reach, reach), (0, 0)), "reflect")
        top, left = reach - self.down, reach - self.right
        return padded[:, top : top + height, left : left + width]


UNCHANGED = View()


@dataclass(frozen=True)
class Pass:
    member: int
    view: View
    # The draws that it gives, among the first T.
    draws: range


def deal_passes(members: int, views: tuple[View, ...], samples: int) -> tuple[Pass, ...]:
    """Every member on the first view, then on the second. Each gets an equal share of T."""
    pairs = [(member, view) for view in views for member in range(members)]
    edges = [-(-number * samples // len(pairs)) for number in range(len(pairs) + 1)]
    return tuple(
        Pass(member, view, range(edges[number], edges[number + 1]))
        for number, (member, view) in enumerate(pairs)
    )
