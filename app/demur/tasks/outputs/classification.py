"""A class and its probability, as flat figures."""

from collections.abc import Mapping
from typing import ClassVar

from demur.core.schemas.assessment import Assessment
from demur.core.schemas.policy import SIX_SCORES
from demur.tables import Cell
from demur.tasks.outputs.layout import REFERRAL_OUTPUTS, Layout, Output, score_outputs


def _in_set(reply: Assessment) -> list[bool]:
    held = set(reply.prediction_set or ())
    return [label in held for label in reply.probabilities]


class ClassLayout(Layout[Assessment]):
    outputs: ClassVar[Mapping[str, Output]] = {
        "probabilities": Output("FP64", lambda reply: [*reply.probabilities.values()], "classes"),
        "label": Output("BYTES", lambda reply: [reply.prediction.label]),
        **score_outputs(SIX_SCORES),
        **REFERRAL_OUTPUTS,
        "prediction_set": Output("BOOL", _in_set, "classes"),
    }

    def heading(self) -> str:
        return f"{'label':{self.name_width}}  probability"

    def answer(self, reply: Assessment) -> str:
        best = reply.prediction
        share = "" if best.probability is None else f"{best.probability:.1%}"
        return f"{best.label:{self.name_width}}  {share:>11}"

    def remark(self, reply: Assessment) -> str:
        return f"  set: {', '.join(reply.prediction_set)}" if reply.prediction_set else ""

    def columns(self) -> list[str]:
        return [
            *("file", "label", "probability", "refer", "reasons", "policy", *SIX_SCORES),
            *(f"p_{name}" for name in self.classes),
            *("error", "prediction_set", "novelty", "novelty_threshold"),
        ]

    def answer_cells(self, reply: Assessment) -> dict[str, Cell]:
        return {
            **reply.prediction.model_dump(),
            "prediction_set": "; ".join(reply.prediction_set or ()),
            **{f"p_{name}": value for name, value in reply.probabilities.items()},
        }
