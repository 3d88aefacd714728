"""How models differ from the first on the same images, with paired intervals."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from demur.core.arrays import Floats, Indices
from demur.core.stats import Estimate, resample
from demur.core.stats.status import Finding
from demur_training.reports.metrics import Evaluation

# Lower is better for each.
FIGURES = {
    "error": "Error on all images",
    "error_among_accepted": "Error among accepted images",
    "wrongly_accepted": "Wrongly accepted",
    "referred": "Referred",
}


@dataclass(frozen=True)
class Difference:
    """Each share of `model` minus that of `against`."""

    model: str
    against: str
    figures: dict[str, Estimate]

    def title(self, name: str) -> str:
        return FIGURES[name]

    def points(self, name: str) -> str:
        return _points(self.figures[name].value)

    def interval(self, name: str) -> str:
        estimate = self.figures[name]
        return (
            "n/a"
            if estimate.low is None
            else f"{_points(estimate.low)} to {_points(estimate.high)}"
        )

    def finding(self, name: str) -> Finding:
        estimate = self.figures[name]
        if estimate.below_zero:
            return "better"
        return "worse" if estimate.above_zero else "not settled"

    def describe(self) -> str:
        lines = [
            f"  {title}: {self.points(name)} ({self.interval(name)}), {self.finding(name)}"
            for name, title in FIGURES.items()
        ]
        heading = f"{self.model} minus {self.against}, in points, with paired 95% intervals:"
        return "\n".join([heading, *lines])


def differences(evaluations: Sequence[Evaluation]) -> list[Difference]:
    first, *others = evaluations
    found = []
    for other in others:
        paired = _resampled(other, first.clusters) - _resampled(first, first.clusters)
        figures = {
            name: Estimate.of(column) for name, column in zip(FIGURES, paired.T, strict=True)
        }
        found.append(Difference(other.metrics.model, first.metrics.model, figures))
    return found


def _resampled(evaluation: Evaluation, clusters: Indices) -> Floats:
    seen = evaluation.seen
    served = seen.decide(evaluation.bundle.policy(None)[1])
    wrong, accepted = seen.judge(served.predicted), ~served.referred

    def figures(copies: Indices) -> list[float]:
        images, missed = copies.sum(), copies[wrong & accepted].sum()
        alone = copies[accepted].sum()
        among_accepted = missed / alone if alone else np.nan
        return [copies[wrong].sum() / images, among_accepted, missed / images, 1 - alone / images]

    return resample(clusters, figures)


def _points(share: float | None) -> str:
    return "n/a" if share is None else f"{share * 100:+.2f}"
