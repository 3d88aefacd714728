"""The uncertainty scores of several findings.

Each finding is a question with two answers, and so has a classifier's scores. An image's score is
that of its most doubtful finding. A finding is most in doubt at its cut, so its odds are first
divided by the cut's odds, which puts the cut at one half.
"""

from collections.abc import Callable, Sequence
from itertools import compress

import numpy as np

from demur.core.arrays import Answers, Flags, Floats, Indices
from demur.core.decision import Summary
from demur.core.policy import ScoreName
from demur.tasks.classification.scores import SCORES as OF_CLASSES
from demur.tasks.classification.scores import ClassTotals, entropy
from demur.tasks.totals import Moments, Score


def names_where(flags: Flags, classes: Sequence[str]) -> Answers:
    """For each row of (N, K) flags, the sorted names of those that are set."""
    rows = (tuple(sorted(compress(classes, row))) for row in flags.tolist())
    return np.fromiter(rows, dtype=object, count=len(flags))


def around_cuts(probabilities: Floats, cuts: Floats) -> Floats:
    """From (..., K) to (..., K, 2): the shares for "no" and "yes", which are equal at the cut."""
    no, yes = (1 - probabilities) * cuts, probabilities * (1 - cuts)
    return np.stack([no / (no + yes), yes / (no + yes)], axis=-1)


class FindingTotals(Moments):
    """Sums over (N, t, K) probabilities. One draw of NaN makes every score of its image NaN."""

    def __init__(self, images: int, classes: Sequence[str], cuts: Floats) -> None:
        super().__init__(images, len(classes))
        self.classes, self.cuts = classes, cuts
        # A row for each finding of each image.
        self.questions = ClassTotals(images * len(classes), 2)

    def add(self, images: Indices | slice, draws: Floats) -> None:
        super().add(images, draws)
        rows = np.arange(self.mean.size).reshape(self.mean.shape)[images].ravel()
        sides = around_cuts(draws, self.cuts).swapaxes(1, 2)
        self.questions.add(rows, sides.reshape(len(rows), draws.shape[1], 2))

    def summary(self) -> Summary:
        answers = names_where(self.mean > self.cuts, self.classes)
        answers[~np.isfinite(self.mean).all(axis=1)] = None
        return Summary(answers, self.mean.copy(), self.score(SCORES))


# These take the mean first and move it afterwards, so that they peak just where the answer changes.
OF_THE_MEAN: dict[ScoreName, Callable[[Floats], Floats]] = {
    "predictive_entropy": entropy,
    "least_confidence": lambda sides: sides.min(axis=-1),
}


def _of_the_mean(name: ScoreName, mean: Floats, cuts: Floats) -> Floats:
    return np.asarray(OF_THE_MEAN[name](around_cuts(mean, cuts)).max(axis=1))


def early_bound(name: ScoreName, draws: Floats, cuts: Floats, standard_errors: float) -> Floats:
    """The score if each finding's mean so far were that much nearer to its cut."""
    mean = draws.mean(axis=1)
    margin = standard_errors * draws.std(axis=1, ddof=1) / np.sqrt(draws.shape[1])
    return _of_the_mean(name, np.clip(cuts, mean - margin, mean + margin), cuts)


def _most_doubtful(name: ScoreName, meaning: str) -> Score[FindingTotals]:
    def compute(totals: FindingTotals) -> Floats:
        if name in OF_THE_MEAN:
            return _of_the_mean(name, totals.mean, totals.cuts)
        by_finding = OF_CLASSES[name].compute(totals.questions).reshape(totals.mean.shape)
        return np.asarray(by_finding.max(axis=1))

    meaning = f"{meaning}, for the most doubtful finding."
    return Score(meaning, compute, needs_draws=OF_CLASSES[name].needs_draws)


def _chance_of_any_error(totals: FindingTotals) -> Floats:
    right = np.where(totals.mean > totals.cuts, totals.mean, 1 - totals.mean)
    return np.asarray(1 - right.prod(axis=1))


_MEANINGS: dict[ScoreName, str] = {
    "sigma_pred": "How much the answer's probability moves between draws",
    "sigma_squared": "The variance between draws",
    # With two answers, this is the same number as sigma_pred.
    "sigma_model": "The spread between draws",
    "variation_ratio": "The share of draws that fall on the other side of the cut from most",
    "predictive_entropy": "How evenly the average answer is split between yes and no",
    "mutual_information": "The part of the doubt that comes from draws disagreeing",
    "least_confidence": "The share that is left for the other answer",
}
SCORES: dict[ScoreName, Score[FindingTotals]] = {
    **{name: _most_doubtful(name, meaning) for name, meaning in _MEANINGS.items()},
    "expected_loss": Score(
        "The chance that any finding is wrong, if the findings are independent.",
        _chance_of_any_error,
        needs_draws=False,
    ),
}
