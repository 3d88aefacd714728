"""A mask's areas as flat figures, and the mask and its maps as pictures."""

from collections.abc import Mapping
from typing import ClassVar

from demur.core.schemas.policy import SIX_SCORES
from demur.core.schemas.segmentation import SegmentationAssessment
from demur.tables import Cell
from demur.tasks.dice import counted_classes
from demur.tasks.outputs.layout import REFERRAL_OUTPUTS, Layout, Output, score_outputs


def found_classes(reply: SegmentationAssessment) -> list[tuple[str, float]]:
    """The classes in the mask with their areas, largest first and without the background."""
    areas = zip(reply.areas.items(), counted_classes(reply.classes), strict=True)
    found = [(name, area) for (name, area), counts in areas if area and counts]
    return sorted(found, key=lambda pair: -pair[1])


def _map(score: str) -> Output:
    def read(reply: SegmentationAssessment) -> list[str]:
        """Empty for a score that the model does not have."""
        return [(reply.maps or {}).get(score, "")]

    return Output("BYTES", read, extra="maps", is_picture=True)


def _map_ranges(reply: SegmentationAssessment) -> list[float | None]:
    return [(reply.map_ranges or {}).get(score) for score in SIX_SCORES]


class MaskLayout(Layout[SegmentationAssessment]):
    outputs: ClassVar[Mapping[str, Output]] = {
        "areas": Output("FP64", lambda reply: [*reply.areas.values()], "classes"),
        "score": Output("FP64", lambda reply: [reply.referral.value]),
        **score_outputs(SIX_SCORES),
        **REFERRAL_OUTPUTS,
        "mask": Output("BYTES", lambda reply: [reply.mask], extra="mask", is_picture=True),
        **{f"{score}_map": _map(score) for score in SIX_SCORES},
        "map_ranges": Output("FP64", _map_ranges, len(SIX_SCORES), "maps"),
    }

    def heading(self) -> str:
        return f"{'class':{self.name_width}}    area"

    def answer(self, reply: SegmentationAssessment) -> str:
        name, area = next(iter(found_classes(reply)), ("none", 0))
        return f"{name:{self.name_width}}  {area:6.1%}"

    def columns(self) -> list[str]:
        return [
            *("file", *(f"area_{name}" for name in self.classes), "refer", "reasons", "policy"),
            *("score", "value", "threshold", *SIX_SCORES, "novelty", "novelty_threshold"),
            *("mask", "error"),
        ]

    def answer_cells(self, reply: SegmentationAssessment) -> dict[str, Cell]:
        return {
            "areas": "; ".join(f"{name} {area:.6g}" for name, area in found_classes(reply)),
            **{f"area_{name}": area for name, area in reply.areas.items()},
        }
