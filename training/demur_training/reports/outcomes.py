"""What each policy did on the evaluated images, and whether its promises and sets held."""

from dataclasses import dataclass, replace

import numpy as np

from demur.core.arrays import Flags
from demur.core.costs import Costs
from demur.core.policy import Policy
from demur.core.stats import Estimate, exact_interval
from demur.core.tags import describe_part
from demur_training.calibration.costs import Priced
from demur_training.calibration.observations import Observations
from demur_training.calibration.population import Population
from demur_training.calibration.prediction_sets import covered_and_sizes
from demur_training.calibration.promises import Promise, judge_promises, share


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


@dataclass(frozen=True)
class ClassOutcome:
    images: int
    accuracy: float | None
    referred: float | None
    wrongly_accepted: float | None


@dataclass(frozen=True)
class PartOutcome:
    images: int
    # None if the part starts held.
    threshold: float | None
    accepted: float
    error_among_accepted: float | None


@dataclass(frozen=True)
class PolicyOutcome:
    description: str
    score: str
    threshold: float | None
    accepted: float
    error_among_accepted: float | None
    errors_caught: float | None
    mean_samples: float
    reasons: dict[str, int]
    promises: list[Promise]
    # Empty, unless the task fills it in.
    by_class: dict[str, ClassOutcome]
    sets: SetOutcome | None
    # The names that it is certified by, and the images by their tags, if they have any.
    tags: tuple[str, ...]
    parts: dict[str, PartOutcome]
    # None unless the bundle has prices.
    costs: Costs | None

    @property
    def withdrawn_parts(self) -> list[str]:
        promised = {promise.part for promise in self.promises}
        return [
            name for name, part in self.parts.items() if part.threshold is None and name in promised
        ]

    @property
    def is_withdrawn(self) -> bool:
        return self.threshold is None and bool(self.promises)

    @property
    def broken(self) -> list[Promise]:
        return [promise for promise in self.promises if promise.status == "broken"]


def policy_outcome(
    policy: Policy,
    seen: Observations,
    independent: Flags,
    samples: int,
    priced: Priced | None = None,
    certifying: bool = False,
) -> PolicyOutcome:
    """What the policy does to the images.

    Promises are judged on the `independent` images, as they were made. `certifying` says that
    these are the images that it was calibrated on.
    """
    served = seen.decide(policy)
    referred, wrong = served.referred, seen.judge(served.predicted)
    draws_by_look = np.array([*(policy.stopping.after if policy.stopping else ()), samples])
    slipped = wrong & ~referred
    by_part = seen.rows_by_part(policy.tags or None)
    parts = {
        describe_part(part): PartOutcome(
            images=len(rows),
            threshold=policy.for_part(part).threshold if policy.covers(part) else None,
            accepted=float((~referred[rows]).mean()),
            error_among_accepted=share(slipped[rows].sum(), (~referred[rows]).sum()),
        )
        for part, rows in by_part.items()
    }
    promises = judge_promises(policy, seen.take(independent))
    return PolicyOutcome(
        description=policy.describe(),
        score=policy.score,
        threshold=policy.threshold,
        accepted=float((~referred).mean()),
        error_among_accepted=share(slipped.sum(), (~referred).sum()),
        errors_caught=share((wrong & referred).sum(), wrong.sum()),
        mean_samples=float(draws_by_look[served.look].mean()),
        reasons={name: int(flags.sum()) for name, flags in served.reasons.items() if flags.any()},
        promises=[replace(promise, rests_on_these=certifying) for promise in promises],
        by_class={},
        sets=set_outcome(policy, seen.take(independent)),
        tags=policy.tags,
        parts=parts if policy.tags or any(by_part) else {},
        costs=priced.costs(policy) if priced else None,
    )
