"""What each policy did on the evaluated images, and whether its promises held."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from demur.offline import Decision
from demur.schemas import Flags, Policy, Target
from demur.stats import lower_bound, upper_bound
from demur_training.calibration.observations import Observations


def share(part: float, whole: float) -> float | None:
    return float(part / whole) if whole else None


@dataclass(frozen=True)
class Promise:
    """Broken means that the exact one-sided 95% lower bound is above the promised rate."""

    text: str
    promised: float
    failures: int
    trials: int
    rate: float | None
    lower_bound: float
    upper_bound: float
    status: Literal["kept", "within chance", "broken", "untested"]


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

    @property
    def broken(self) -> list[Promise]:
        return [promise for promise in self.promises if promise.status == "broken"]


def judge(text: str, promised: float, failed: Flags, among: Flags) -> Promise:
    failures, trials = int((failed & among).sum()), int(among.sum())
    rate, low = share(failures, trials), lower_bound(failures, trials)
    status: Literal["kept", "within chance", "broken", "untested"] = "untested"
    if rate is not None:
        status = "broken" if low > promised else "within chance" if rate > promised else "kept"
    high = float(upper_bound(failures, trials))
    return Promise(text, promised, failures, trials, rate, low, high, status)


def policy_outcome(
    policy: Policy, seen: Observations, independent: Flags, samples: int
) -> PolicyOutcome:
    """Promises are judged on the `independent` images, as they were made."""
    served = seen.decide(policy)
    referred, wrong = served.referred, seen.task.is_wrong(served.predicted, seen.labels)
    draws_by_look = np.array([*(policy.stopping.after if policy.stopping else ()), samples])
    slipped = wrong & ~referred
    promises = []
    if policy.certified and policy.guarantee:
        for target in policy.guarantee.targets:
            among = _trials(target, seen, served) & independent
            promises.append(judge(target.describe(), target.max, slipped, among))
    if policy.certified and policy.budget:
        most = policy.budget.max_referred
        text = f"at most {most * 100:g}% of images are referred"
        promises.append(judge(text, most, referred, independent))

    def count(flags: Flags) -> list[int]:
        return list(np.bincount(seen.labels[flags], minlength=len(seen.classes)).tolist())

    tallies = zip(
        count(wrong | ~wrong), count(~wrong), count(referred), count(slipped), strict=True
    )
    return PolicyOutcome(
        description=policy.describe(),
        score=policy.score,
        threshold=policy.threshold,
        accepted=float((~referred).mean()),
        error_among_accepted=share(slipped.sum(), (~referred).sum()),
        errors_caught=share((wrong & referred).sum(), wrong.sum()),
        mean_samples=float(draws_by_look[served.look].mean()),
        reasons={name: int(flags.sum()) for name, flags in served.reasons.items() if flags.any()},
        promises=promises,
        by_class={
            name: ClassOutcome(images, *(share(part, images) for part in parts))
            for name, (images, *parts) in zip(seen.classes, tallies, strict=True)
        },
    )


def _trials(target: Target, seen: Observations, served: Decision) -> Flags:
    if target.label is None:
        return ~served.referred
    label = seen.classes.index(target.label)
    if target.kind == "missed":
        return np.asarray(seen.labels == label)
    return np.asarray(~served.referred & (served.predicted == label))
