"""How often a policy's prediction sets held the true class, and how large they were."""

from dataclasses import dataclass

import numpy as np

from demur.core.schemas import Flags, Policy
from demur.core.stats import Estimate, exact_interval
from demur_training.calibration.observations import Observations
from demur_training.calibration.population import Population
from demur_training.calibration.prediction_sets import covered_and_sizes


@dataclass(frozen=True)
class SetFigures:
    images: int
    # With its exact interval.
    coverage: Estimate
    mean_size: float


@dataclass(frozen=True)
class SetOutcome:
    promised: float
    per_class: bool
    # All, accepted and referred images; and each true class. A part without images is left out.
    by_decision: dict[str, SetFigures]
    by_class: dict[str, SetFigures]


def set_outcome(policy: Policy, seen: Observations) -> SetOutcome | None:
    if policy.sets is None:
        return None
    served, counted = seen.decide(policy), Population.draw(seen, policy.prevalence).rows
    covered, sizes = covered_and_sizes(policy.sets, seen, served.predicted)

    def figures(among: Flags) -> SetFigures:
        hits, images = int(covered[among].sum()), int(among.sum())
        coverage = Estimate(hits / images, *exact_interval(hits, images))
        return SetFigures(images, coverage, float(sizes[among].mean()))

    parts = {
        "all": counted,
        "accepted": counted & ~served.referred,
        "referred": counted & served.referred,
    }
    return SetOutcome(
        promised=policy.sets.coverage,
        per_class=policy.sets.per_class,
        by_decision={name: figures(among) for name, among in parts.items() if among.any()},
        by_class={
            seen.classes[number]: figures(seen.labels == number)
            for number in np.unique(seen.labels)
        },
    )
