"""Naming one class for the whole image. A draw is a probability for each class."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from demur.core.errors import OptionError
from demur.core.schemas.arrays import Flags, Floats
from demur.core.schemas.assessment import (
    Assessment,
    ClassProbability,
    Draws,
    Uncertainty,
    finite_or_none,
)
from demur.core.schemas.cases import Answer, Verdict
from demur.core.schemas.policy import SIX_SCORES, Policy, ScoreName
from demur.tasks.classification_scores import SCORES, ClassTotals
from demur.tasks.prediction_sets import named_set
from demur.tasks.task import Sampled, Score, Task

CLASSES_IN_A_MESSAGE = 12


def softmax(logits: NDArray[np.floating]) -> Floats:
    with np.errstate(invalid="ignore"):
        powers = np.subtract(logits, logits.max(axis=-1, keepdims=True), dtype=np.float64)
    np.exp(powers, out=powers)
    powers /= powers.sum(axis=-1, keepdims=True)
    return np.asarray(powers)


class Classification(Task):
    name = "classification"
    truth_field = "label"
    scores: Mapping[ScoreName, Score[Any]] = SCORES
    shown_scores = SIX_SCORES
    extras = ("draws",)

    def __init__(self, classes: tuple[str, ...], error_limit: None = None) -> None:
        super().__init__(classes)
        self.draw_shape = (len(classes),)

    @property
    def wrong_means(self) -> str:
        return "An answer is wrong if it is another class than the true one."

    def to_draws(self, outputs: NDArray[np.floating]) -> Floats:
        return softmax(outputs)

    def totals(self, images: int) -> ClassTotals:
        return ClassTotals(images, len(self.classes))

    def reply(
        self,
        step: Sampled,
        row: int,
        fitted: Policy | None,
        include: Collection[str],
        **common: Any,
    ) -> Assessment:
        summary = step.summary
        mean = summary.mean[row].tolist()
        if not np.isfinite(summary.mean[row]).all():
            mean = [finite_or_none(value) for value in mean]
        # A policy may have decided on another class than the likeliest.
        first = summary.predicted[row]
        likeliest, next_likeliest = np.argsort(-summary.mean[row], kind="stable")[:2]
        second = next_likeliest if first == likeliest else likeliest
        if fitted and fitted.sets:
            common["prediction_set"] = named_set(
                fitted.sets, summary.mean[row], first, self.classes
            )
        if "draws" in include:
            draws = step.draws[row, : step.counts[row]]
            values = [[finite_or_none(value) for value in draw] for draw in draws.tolist()]
            common["draws"] = Draws(classes=self.classes, values=values)
        scores = {name: finite_or_none(summary.scores[name][row]) for name in SIX_SCORES}
        return Assessment(
            prediction=ClassProbability(label=self.classes[first], probability=mean[first]),
            runner_up=ClassProbability(label=self.classes[second], probability=mean[second]),
            probabilities=dict(zip(self.classes, mean, strict=True)),
            uncertainty=Uncertainty(**scores),
            **common,
        )

    def check_verdict(self, verdict: Verdict, answer: Answer) -> Verdict:
        if verdict.label not in self.classes:
            named = ", ".join(self.classes[:CLASSES_IN_A_MESSAGE])
            more = ", ..." if len(self.classes) > CLASSES_IN_A_MESSAGE else ""
            raise OptionError(
                f"The label is not one of this case's classes: {named}{more}.", code="unknown_label"
            )
        return verdict

    def is_wrong(self, answers: ArrayLike, truths: ArrayLike) -> Flags:
        """Classes may be given by number or by name."""
        return np.asarray(answers != truths)
