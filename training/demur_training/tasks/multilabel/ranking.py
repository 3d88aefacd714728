"""How well a finding's scores put the images that have it first. Unknown ones take no part."""

from collections.abc import Sequence

import numpy as np
from scipy.optimize import linear_sum_assignment

from demur.core.arrays import Floats, Indices
from demur.core.stats import Ranking, RiskCurve
from demur.tasks.multilabel import ABSENT, PRESENT, UNKNOWN, Marks

# Of the mean AUROC, which is 0.5 for guessing.
NEAR_CHANCE, CLEARLY_BETTER = 0.625, 0.75
MOST_REORDERED = 100


class FindingRanking:
    """Sorted once, so that each resample costs linear time."""

    def __init__(self, scores: Floats, marks: Marks) -> None:
        self._known = marks != UNKNOWN
        self._ranking = Ranking(-scores[self._known], marks[self._known] == ABSENT)
        self.has_both = {PRESENT, ABSENT} <= set(marks.tolist())

    def curve(self, copies: Indices | None = None) -> RiskCurve:
        """From the highest score down: the images so far, and those that lack the finding."""
        return self._ranking.curve(None if copies is None else copies[self._known])

    def precision_and_recall(self, copies: Indices | None = None) -> tuple[Floats, Floats]:
        curve = self.curve(copies)
        found = curve.accepted - curve.errors
        if not found.any():
            return np.empty(0), np.empty(0)
        return found / curve.accepted, found / found[-1]

    def average_precision(self, copies: Indices | None = None) -> float:
        """The precision at each image that has the finding, averaged. NaN without any."""
        precision, recall = self.precision_and_recall(copies)
        return float(precision @ np.diff(recall, prepend=0)) if len(recall) else np.nan

    def auroc(self) -> float | None:
        return self.curve().auroc() if self.has_both else None


def rank_findings(scores: Floats, marks: Marks) -> list[FindingRanking]:
    return [FindingRanking(*columns) for columns in zip(scores.T, marks.T, strict=True)]


def mean_of_defined(values: Sequence[float]) -> float:
    defined = [value for value in values if not np.isnan(value)]
    return float(np.mean(defined)) if defined else np.nan


def near_chance_advice(
    classes: Sequence[str], scores: Floats, marks: Marks, cause: str
) -> str | None:
    """What to tell the user if the scores say little more than guessing would."""

    def mean_auroc(order: Indices) -> float:
        found = (each.auroc() for each in rank_findings(scores, marks[:, order]))
        return mean_of_defined([np.nan if area is None else area for area in found])

    area = mean_auroc(np.arange(len(classes)))
    if not area < NEAR_CHANCE:
        return None
    advice = (
        f"The findings have a mean AUROC of only {area:.2f}, and guessing would give 0.50. The "
        f"likely cause is {cause} or the order of the findings (--classes)."
    )
    if len(classes) <= MOST_REORDERED:
        standard = (scores - scores.mean(axis=0)) / (scores.std(axis=0) + 1e-9)
        order = linear_sum_assignment(standard.T @ (marks == PRESENT), maximize=True)[1]
        best = mean_auroc(order)
        if best >= CLEARLY_BETTER:
            advice += f" --classes {','.join(classes[k] for k in order)} would give {best:.2f}."
    return advice
