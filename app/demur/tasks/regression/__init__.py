"""Giving one number for the whole image. A draw is a value and the variance of its noise."""

import math
from collections.abc import Collection
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from demur.core.arrays import Flags, Floats
from demur.core.assessment import finite_or_none
from demur.core.decision import Summary
from demur.core.policy import Policy, ScoreName
from demur.images import Pixels
from demur.tables import Cell
from demur.tasks.regression.evidence import NumberLine, number_line
from demur.tasks.regression.schemas import (
    Deviations,
    Estimate,
    RegressionAssessment,
    RegressionOpinion,
)
from demur.tasks.showing import REFERRAL_OUTPUTS, Output, score_outputs
from demur.tasks.task import Answer, Sampled, Task
from demur.tasks.totals import Moments, Score

VALUE, NOISE = 0, 1
# So that 0.4 is within 0.1 of 0.3, as it is on paper.
ROUNDING = 1e-9

SCORES: dict[ScoreName, Score[Moments]] = {
    "epistemic": Score(
        "How much the value moves between draws.",
        lambda totals: np.sqrt(totals.variance[:, VALUE]),
    ),
    "aleatoric": Score(
        "How much the true values of images like this one scatter.",
        lambda totals: np.sqrt(totals.mean[:, NOISE]),
        needs_draws=False,
    ),
    "total": Score(
        "How far the true value may be expected to lie from the answer.",
        lambda totals: np.sqrt(totals.variance[:, VALUE] + totals.mean[:, NOISE]),
        needs_draws=False,
    ),
}


class NumberTotals(Moments):
    def summary(self) -> Summary:
        scores = self.score(SCORES)
        for values in scores.values():
            values[~np.isfinite(self.mean).all(axis=1)] = np.nan
        return Summary(self.mean[:, VALUE].copy(), self.mean.copy(), scores)


def _interval(reply: RegressionAssessment) -> tuple[float | None, float | None]:
    return reply.prediction.interval or (None, None)


OUTPUTS = {
    "value": Output("FP64", lambda reply: [reply.prediction.value]),
    "interval": Output("FP64", _interval, 2),
    **score_outputs(SCORES),
    **REFERRAL_OUTPUTS,
}


class Regression(Task):
    name = "regression"
    class_counts = range(1)
    largest_limit = math.inf
    scores = SCORES
    usual_score = "total"
    combinations = ("mean",)
    shown_scores = tuple(SCORES)
    opinion = RegressionOpinion
    truth_field = "value"
    outputs = OUTPUTS
    page_columns = ("prediction", "interval_low", "interval_high")
    draw_shape = (2,)
    error_limit: float

    def to_draws(self, outputs: NDArray[np.floating]) -> Floats:
        """The network gives the variance's logarithm."""
        draws = outputs.astype(np.float64)
        with np.errstate(over="ignore"):
            draws[..., NOISE] = np.exp(draws[..., NOISE])
        return np.where(np.isfinite(draws), draws, np.nan)

    def totals(self, images: int) -> NumberTotals:
        return NumberTotals(images, 2)

    def reply(
        self,
        step: Sampled,
        row: int,
        fitted: Policy | None,
        include: Collection[str],
        **common: Any,
    ) -> RegressionAssessment:
        value, scores = float(step.summary.predicted[row]), step.summary.scores
        intervals = fitted.intervals if fitted else None
        reach = intervals.deviations * float(scores["total"][row]) if intervals else math.nan
        interval = (value - reach, value + reach) if math.isfinite(reach) else None
        return RegressionAssessment(
            prediction=Estimate(value=finite_or_none(value), interval=interval),
            tolerance=self.error_limit,
            uncertainty=Deviations(**{name: finite_or_none(scores[name][row]) for name in SCORES}),
            **common,
        )

    def moved(self, reply: RegressionAssessment, before: Floats, after: Floats) -> Floats:
        return np.asarray(np.abs(after[:, VALUE] - before[VALUE]) / self.error_limit)

    def describe_doubt(self, opinion: RegressionOpinion) -> str:
        value, deviation = opinion.prediction.value, opinion.uncertainty.total
        if value is None or deviation is None:
            return "The model gives no value."
        return f"The model says {value:.4g}, give or take {deviation:.2g}. {self.wrong_means}"

    def caption(self, reply: RegressionAssessment) -> str:
        return "" if reply.prediction.value is None else f"{reply.prediction.value:.4g}"

    @property
    def wrong_means(self) -> str:
        return f"A value is wrong if it is off by more than {self.error_limit:.6g}."

    def is_wrong(self, answers: ArrayLike, truths: ArrayLike) -> Flags:
        """An answer or truth that is no number is wrong."""
        errors = np.abs(np.asarray(answers, np.float64) - np.asarray(truths, np.float64))
        return np.asarray(~(errors <= self.error_limit * (1 + ROUNDING)))

    def covers(self, reply: RegressionAssessment, truth: Answer) -> bool | None:
        if reply.prediction.interval is None:
            return None
        low, high = reply.prediction.interval
        return isinstance(truth, float) and low <= truth <= high

    def heading(self) -> str:
        return f"{'value':>11}  {'from':>11}  {'to':>11}"

    def answer_text(self, reply: RegressionAssessment) -> str:
        figures = (reply.prediction.value, *_interval(reply))
        return "  ".join(" " * 11 if each is None else f"{each:11.5g}" for each in figures)

    def columns(self) -> list[str]:
        return [
            *("file", "prediction", "interval_low", "interval_high", "refer", "reasons", "policy"),
            *(*SCORES, "novelty", "novelty_threshold", "error"),
        ]

    def cells(self, reply: RegressionAssessment) -> dict[str, Cell]:
        low, high = _interval(reply)
        return {
            **super().cells(reply),
            "prediction": reply.prediction.value,
            "interval_low": low,
            "interval_high": high,
        }

    def evidence(self, pixels: Pixels, reply: RegressionAssessment, policy: Policy) -> NumberLine:
        return number_line(pixels, reply, policy)
