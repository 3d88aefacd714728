"""A value and its interval, as flat figures."""

from collections.abc import Mapping
from typing import ClassVar

from demur.core.schemas.regression import RegressionAssessment
from demur.tables import Cell
from demur.tasks.outputs.layout import REFERRAL_OUTPUTS, Layout, Output, score_outputs

DEVIATIONS = ("epistemic", "aleatoric", "total")


def _interval(reply: RegressionAssessment) -> tuple[float | None, float | None]:
    return reply.prediction.interval or (None, None)


class ValueLayout(Layout[RegressionAssessment]):
    outputs: ClassVar[Mapping[str, Output]] = {
        "value": Output("FP64", lambda reply: [reply.prediction.value]),
        "interval": Output("FP64", _interval, 2),
        **score_outputs(DEVIATIONS),
        **REFERRAL_OUTPUTS,
    }

    def heading(self) -> str:
        return f"{'value':>11}  {'from':>11}  {'to':>11}"

    def answer(self, reply: RegressionAssessment) -> str:
        figures = (reply.prediction.value, *_interval(reply))
        return "  ".join(" " * 11 if each is None else f"{each:11.5g}" for each in figures)

    def columns(self) -> list[str]:
        return [
            *("file", "prediction", "interval_low", "interval_high", "refer", "reasons", "policy"),
            *(*DEVIATIONS, "novelty", "novelty_threshold", "error"),
        ]

    def answer_cells(self, reply: RegressionAssessment) -> dict[str, Cell]:
        low, high = _interval(reply)
        return {"prediction": reply.prediction.value, "interval_low": low, "interval_high": high}
