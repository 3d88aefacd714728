"""What the upload page draws of each task's answer. `templates/evidence/` has the other half."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from demur.http.pages.evidence import classification, regression, segmentation
from demur.images import Pixels
from demur.models.predictor import Predictor


class Drawing(Protocol):
    @property
    def has_answer(self) -> bool:
        """False if the network gave NaN or infinity."""


@dataclass(frozen=True)
class Evidence:
    # From the model's pixels, the reply and the model, to what the template draws.
    gather: Callable[[Pixels, Any, Predictor], Drawing]
    # The extras that the reply needs for that.
    include: frozenset[str] = frozenset()
    preview_side: int = 384


EVIDENCE = {
    "classification": Evidence(classification.gather, frozenset({"draws"})),
    "segmentation": Evidence(segmentation.gather, frozenset({"mask", "doubt"}), segmentation.SIDE),
    "regression": Evidence(regression.gather),
}
