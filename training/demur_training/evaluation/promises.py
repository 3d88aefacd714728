"""What each policy did on the evaluated images, and whether its promises held."""

from dataclasses import dataclass

import numpy as np

from demur.schemas import Flags, Policy, describe_population
from demur.stats import Status, Tally, judge, lower_bound, upper_bound
from demur_training.calibration.observations import Observations
from demur_training.calibration.population import Population
from demur_training.evaluation.prediction_sets import SetOutcome, set_outcome


def share(part: float, whole: float) -> float | None:
    return float(part / whole) if whole else None


@dataclass(frozen=True)
class Promise:
    """The bounds are exact, one-sided and at 95%. The status is the monitor's, which asks more."""

    text: str
    promised: float
    failures: int
    trials: int
    rate: float | None
    lower_bound: float
    upper_bound: float
    status: Status


@dataclass(frozen=True)
class ClassOutcome:
    images: int
    accuracy: float | None
    referred: float | None
    wrongly_accepted: float | None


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
    by_class: dict[str, ClassOutcome]
    sets: SetOutcome | None

    @property
    def broken(self) -> list[Promise]:
        return [promise for promise in self.promises if promise.status == "broken"]


def judge_promise(
    text: str, promised: float, failed: Flags, among: Flags, promises: int
) -> Promise:
    """`promises` is how many the policy makes in all."""
    failures, trials = int((failed & among).sum()), int(among.sum())
    status = judge(Tally(failures, trials), promised, promises).status
    low, high = lower_bound(failures, trials), float(upper_bound(failures, trials))
    return Promise(text, promised, failures, trials, share(failures, trials), low, high, status)


def _promises(policy: Policy, seen: Observations) -> list[Promise]:
    if not policy.certified:
        return []
    served, population = seen.decide(policy), Population.draw(seen, policy.prevalence)
    claims, counting = [], describe_population(None, policy.unit)
    for target in policy.guarantee.targets if policy.guarantee else ():
        failed, among = seen.failures_and_trials(target, ~served.referred, served.predicted)
        text = target.describe() + counting
        claims.append((text, target.max, failed, among & population.rows_for(target)))
    if policy.budget:
        most = policy.budget.max_referred
        text = f"at most {most * 100:g}% of images are referred{counting}"
        claims.append((text, most, served.referred, population.rows))
    return [judge_promise(*claim, promises=len(claims)) for claim in claims]


def policy_outcome(
    policy: Policy, seen: Observations, independent: Flags, samples: int
) -> PolicyOutcome:
    """Promises are judged on the `independent` images, as they were made."""
    served = seen.decide(policy)
    referred, wrong = served.referred, seen.judge(served.predicted)
    draws_by_look = np.array([*(policy.stopping.after if policy.stopping else ()), samples])
    slipped = wrong & ~referred

    return PolicyOutcome(
        description=policy.describe(),
        score=policy.score,
        threshold=policy.threshold,
        accepted=float((~referred).mean()),
        error_among_accepted=share(slipped.sum(), (~referred).sum()),
        errors_caught=share((wrong & referred).sum(), wrong.sum()),
        mean_samples=float(draws_by_look[served.look].mean()),
        reasons={name: int(flags.sum()) for name, flags in served.reasons.items() if flags.any()},
        promises=_promises(policy, seen.take(independent)),
        by_class=_by_class(seen, wrong, referred) if seen.task.form.answers_a_class else {},
        sets=set_outcome(policy, seen.take(independent)),
    )


def _by_class(seen: Observations, wrong: Flags, referred: Flags) -> dict[str, ClassOutcome]:
    def count(flags: Flags) -> list[int]:
        return list(np.bincount(seen.labels[flags], minlength=len(seen.classes)).tolist())

    tallies = zip(
        count(np.ones_like(wrong)),
        count(~wrong),
        count(referred),
        count(wrong & ~referred),
        strict=True,
    )
    return {
        name: ClassOutcome(images, *(share(part, images) for part in parts))
        for name, (images, *parts) in zip(seen.classes, tallies, strict=True)
    }
