"""Giving one number for the whole image. A draw is a value and the variance of its noise."""

import math
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from demur.core.schemas.arrays import Flags, Floats
from demur.core.schemas.assessment import finite_or_none
from demur.core.schemas.policy import Policy, ScoreName
from demur.core.schemas.regression import Deviations, Estimate, RegressionAssessment
from demur.tasks.moments import Moments
from demur.tasks.task import Sampled, Score, Summary, Task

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


class Regression(Task):
    name = "regression"
    truth_field = "value"
    scores: Mapping[ScoreName, Score[Any]] = SCORES
    shown_scores = tuple(SCORES)
    draw_shape = (2,)
    error_limit: float

    @property
    def wrong_means(self) -> str:
        return f"A value is wrong if it is off by more than {self.error_limit:.6g}."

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

    def is_wrong(self, answers: ArrayLike, truths: ArrayLike) -> Flags:
        """An answer or truth that is no number is wrong."""
        errors = np.abs(np.asarray(answers, np.float64) - np.asarray(truths, np.float64))
        return np.asarray(~(errors <= self.error_limit * (1 + ROUNDING)))
