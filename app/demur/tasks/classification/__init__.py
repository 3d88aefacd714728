"""Naming one class for the whole image. A draw is a probability for each class."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from demur.core.arrays import Answers, Flags, Floats
from demur.core.assessment import Uncertainty, finite_or_none
from demur.core.errors import OptionError
from demur.core.policy import SIX_SCORES, Policy, StudyRule
from demur.images import Pixels
from demur.tables import Cell
from demur.tasks.classification.evidence import LikeliestClasses, likeliest_classes
from demur.tasks.classification.prediction_sets import named_set
from demur.tasks.classification.schemas import Assessment, ClassProbability, Draws, Opinion
from demur.tasks.classification.scores import SCORES, ClassTotals
from demur.tasks.showing import REFERRAL_OUTPUTS, Output, score_outputs
from demur.tasks.task import Answer, Sampled, Task, rescaled_score

TINY = 1e-30
# A second class with this share of the first one's probability is a real rival.
TORN_SHARE = 1 / 3


def softmax(logits: NDArray[np.floating]) -> Floats:
    with np.errstate(invalid="ignore"):
        powers = np.subtract(logits, logits.max(axis=-1, keepdims=True), dtype=np.float64)
    np.exp(powers, out=powers)
    powers /= powers.sum(axis=-1, keepdims=True)
    return np.asarray(powers)


def _in_set(reply: Assessment) -> list[bool]:
    held = set(reply.prediction_set or ())
    return [label in held for label in reply.probabilities]


OUTPUTS = {
    "probabilities": Output("FP64", lambda reply: [*reply.probabilities.values()], "classes"),
    "label": Output("BYTES", lambda reply: [reply.prediction.label]),
    **score_outputs(SIX_SCORES),
    **REFERRAL_OUTPUTS,
    "prediction_set": Output("BOOL", _in_set, "classes"),
}


class Classification(Task):
    name = "classification"
    class_counts = range(2, 2**31)
    scores = SCORES
    usual_score = "predictive_entropy"
    shown_scores = SIX_SCORES
    extras = for_page = ("draws",)
    opinion = Opinion
    truth_field = "label"
    outputs = OUTPUTS
    draws_are_softmax = True
    combinations = ("mean", "any")

    def __init__(
        self,
        classes: tuple[str, ...],
        error_limit: float | None = None,
        settings: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(classes, error_limit, settings)
        self.draw_shape = (len(classes),)
        self.labels = classes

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
            common["draws"] = Draws.of(self.classes, step.draws[row, : step.counts[row]])
        scores = {name: finite_or_none(summary.scores[name][row]) for name in SIX_SCORES}
        return Assessment(
            prediction=ClassProbability(label=self.classes[first], probability=mean[first]),
            runner_up=ClassProbability(label=self.classes[second], probability=mean[second]),
            probabilities=dict(zip(self.classes, mean, strict=True)),
            uncertainty=Uncertainty(**scores),
            **common,
        )

    def moved(self, reply: Assessment, before: Floats, after: Floats) -> Floats:
        """The fall in the answer's log-odds, which still move where a probability is all but 1."""
        chosen, draws = self.classes.index(reply.label), np.vstack([before, after]).clip(TINY)
        log_odds = np.log(draws[:, chosen] / np.delete(draws, chosen, axis=1).sum(axis=1))
        return np.asarray(log_odds[0] - log_odds[1:])

    def describe_doubt(self, opinion: Opinion) -> str:
        known = {name: value for name, value in opinion.probabilities.items() if value is not None}
        if len(set(known.values())) < 2:
            return "The model favours no class."
        first, second = sorted(known, key=known.__getitem__, reverse=True)[:2]
        one, other = (f"'{name}' ({known[name]:.1%})" for name in (first, second))
        if known[second] >= TORN_SHARE * known[first]:
            return f"The model is torn between {one} and {other}."
        return f"The model leans to {one}, and its next guess is {other}."

    def most_suspect(self, draws: Floats, normal: str | None) -> Floats:
        """In each draw, the image that is least likely to be normal speaks for all."""
        worst = draws[..., self.classes.index(str(normal))].argmin(axis=0)
        return np.asarray(draws[worst, np.arange(draws.shape[1])])

    def truth_of_study(self, truths: Answers, rule: StudyRule) -> int:
        found: list[int] = np.unique(truths).tolist()
        if len(found) > 1:
            found = [number for number in found if self.classes[number] != rule.normal]
        if len(found) > 1:
            names = " and ".join(f"'{self.classes[number]}'" for number in found[:2])
            advice = "take --task multilabel" if rule.normal else "pass --combine any"
            raise ValueError(f"it has {names}. Label them alike, or {advice}")
        return found[0]

    @property
    def wrong_means(self) -> str:
        return "An answer is wrong if it is another class than the true one."

    def is_wrong(self, answers: ArrayLike, truths: ArrayLike) -> Flags:
        """Classes may be given by number or by name."""
        return np.asarray(answers != truths)

    def has_label(self, truths: Answers, label: str) -> Flags:
        """Classes may be given by number or by name."""
        return np.asarray(
            truths == (label if truths.dtype == object else self.classes.index(label))
        )

    def answer_of(self, reply: Assessment) -> str:
        return self.predicted_class(reply)

    def covers(self, reply: Assessment, truth: Answer) -> bool | None:
        return None if reply.prediction_set is None else truth in reply.prediction_set

    def check_truth(self, truth: Answer, answer: Answer) -> Answer:
        if truth not in self.classes:
            raise OptionError(
                f"The label is not one of this case's classes: {self.some_classes}.",
                code="unknown_label",
            )
        return truth

    def predicted_class(self, reply: Assessment) -> str:
        return "" if reply.prediction.probability is None else reply.prediction.label

    def favoured_class(self, reply: Assessment) -> tuple[str, float | None] | None:
        best = reply.prediction
        if best.probability == reply.runner_up.probability:
            return None
        return best.label, best.probability

    def second_probability(self, reply: Assessment) -> float | None:
        probabilities = list(reply.probabilities.values())
        return probabilities[1] if len(probabilities) == 2 else None

    def doubt(self, reply: Assessment) -> float:
        probability = reply.prediction.probability
        return 1 if probability is None else rescaled_score(reply.referral, 1 - probability)

    def worth(self, reply: Assessment) -> float:
        """Images between two classes teach the most."""
        first, second = reply.prediction.probability, reply.runner_up.probability
        # A model that is not trained yet favours no class, and so cannot tell.
        if first is None or second is None or len(set(reply.probabilities.values())) == 1:
            return 0
        return 1 - abs(first - second)

    def heading(self) -> str:
        return f"{'label':{self.name_width}}  probability"

    def answer_text(self, reply: Assessment) -> str:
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

    def cells(self, reply: Assessment) -> dict[str, Cell]:
        return {
            **super().cells(reply),
            **reply.prediction.model_dump(),
            "prediction_set": "; ".join(reply.prediction_set or ()),
            **{f"p_{name}": value for name, value in reply.probabilities.items()},
        }

    def export_cells(
        self, reply: Assessment, truth: str, folder: Path, case: str
    ) -> tuple[Cell, Cell]:
        return truth, self.predicted_class(reply)

    def evidence(self, pixels: Pixels, reply: Assessment, policy: Policy) -> LikeliestClasses:
        return likeliest_classes(pixels, reply)
