"""Judging promises on test images, and withdrawing those that they break."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from demur.core.arrays import Flags
from demur.core.assessment import describe_population
from demur.core.policy import Policy
from demur.core.stats import Status, Tally, judge, lower_bound, upper_bound
from demur.core.tags import describe_part
from demur_training.calibration.observations import Observations
from demur_training.calibration.population import Population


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
    # The tags that it is about, in words. None if it is about all images.
    part: str | None = None
    # Whether these very images certified it, and so cannot confirm it.
    rests_on_these: bool = False


def judge_promise(
    text: str, promised: float, failed: Flags, among: Flags, promises: int
) -> Promise:
    """Judge one of a policy's `promises` by how many of the images `among` have `failed`."""
    failures, trials = int((failed & among).sum()), int(among.sum())
    status = judge(Tally(failures, trials), promised, promises).status
    low, high = lower_bound(failures, trials), float(upper_bound(failures, trials))
    return Promise(text, promised, failures, trials, share(failures, trials), low, high, status)


def judge_promises(policy: Policy, seen: Observations) -> list[Promise]:
    if not policy.certified:
        return []
    if policy.tags:
        return _judge_parts(policy, seen)
    served, population = seen.decide(policy), Population.draw(seen, policy.prevalence)
    claims, counting = [], describe_population(None, policy.unit)
    for target in policy.guarantee.targets if policy.guarantee else ():
        failed, among = seen.failures_and_trials(target, ~served.referred, served.predicted)
        text = target.describe() + counting
        claims.append((text, target.max, failed, among & population.rows_for(target)))
    if policy.budget:
        most, text = policy.budget.max_referred, policy.budget.claim + counting
        claims.append((text, most, served.referred, population.rows))
    return [judge_promise(*claim, promises=len(claims)) for claim in claims]


def _judge_parts(policy: Policy, seen: Observations) -> list[Promise]:
    promises = []
    for part, rows in seen.rows_by_part(policy.tags).items():
        if policy.covers(part):
            words = describe_part(part)
            for promise in judge_promises(policy.for_part(part).without_tags(), seen.take(rows)):
                promises.append(replace(promise, text=f"{promise.text}, for {words}", part=words))
    return promises


def withdraw_broken(policies: Mapping[str, Policy], seen: Observations) -> dict[str, Policy]:
    """The policies, with no certificate that these independent test images speak against.

    A policy with tags loses only the parts whose own images do.
    """
    plain = {name: policy for name, policy in policies.items() if not policy.tags}
    standing = {**policies, **_withdraw_together(plain, seen)}
    for tags in {policy.tags for policy in policies.values() if policy.tags}:
        for part, rows in seen.rows_by_part(tags).items():
            of_part = {
                name: policy.for_part(part).without_tags()
                for name, policy in policies.items()
                if policy.tags == tags and policy.covers(part)
            }
            for name, judged in _withdraw_together(of_part, seen.take(rows)).items():
                if not judged.certified:
                    standing[name] = _without_part(standing[name], part, judged.shortfall)
    return standing


def _without_part(policy: Policy, part: str, reason: str | None) -> Policy:
    parts = {each: rule for each, rule in policy.parts.items() if each != part}
    shortfall = f"{policy.shortfall or ''} It starts held for {describe_part(part)}. {reason}"
    return policy.model_copy(update={"parts": parts, "shortfall": shortfall.strip()})


def _withdraw_together(policies: Mapping[str, Policy], seen: Observations) -> dict[str, Policy]:
    """For policies that were certified on the same images.

    One broken limit on error shows that the calibration images are unlike these. The other limits
    rest on the same images, so they then lose the benefit of the doubt, and their alternatives.
    """
    limiting = [policy for policy in policies.values() if policy.guarantee]
    limiting += [policy.moved_to(step) for policy in limiting for step in policy.alternatives]
    judged = (promise for policy in limiting for promise in judge_promises(policy, seen))
    is_unlike = any(promise.status == "broken" for promise in judged)
    standing = dict(policies)
    for name, policy in policies.items():
        is_suspect = is_unlike and policy.guarantee is not None
        if is_suspect:
            standing[name] = policy.model_copy(update={"alternatives": ()})
        for promise in judge_promises(policy, seen):
            is_exceeded = promise.failures > promise.promised * promise.trials
            if promise.status == "broken" or (is_suspect and is_exceeded):
                standing[name] = _withdrawn(standing[name], promise)
                break
    return standing


def _withdrawn(policy: Policy, promise: Promise) -> Policy:
    evidence = policy.evidence
    if evidence:
        nothing_accepted = {"referred": evidence.images, "wrongly_accepted": 0}
        evidence = evidence.model_copy(
            update=nothing_accepted | {"screening": None, "missed": None}
        )
    shortfall = (
        f"On the test images, it failed its promise that {promise.text}: {promise.failures:,} of "
        f"{promise.trials:,} ({promise.rate:.2%}) went against it. They are unlike the calibration "
        "images, so calibrate on a random sample of the images that the model will see."
    )
    changes = {"thresholds": dict.fromkeys(policy.thresholds), "screening": None}
    return policy.model_copy(update={**changes, "shortfall": shortfall, "evidence": evidence})
