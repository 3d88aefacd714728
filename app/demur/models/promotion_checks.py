"""What callers would lose if one bundle took the place of another."""

from collections.abc import Collection

from pydantic import BaseModel

from demur.bundles.bundle import Bundle, read_document
from demur.bundles.manifest import METRICS
from demur.core.assessment import Guarantee
from demur.core.policy import Policy, PredictionSets
from demur.core.tags import describe_part
from demur.runtime.inputs import input_of

CLASSES_NAMED = 5


class _Promise(BaseModel):
    status: str = ""


class _Outcome(BaseModel):
    threshold: float | None = None
    promises: list[_Promise] = []


class _Report(BaseModel):
    """The little that is read here of `metrics.json`."""

    policies: dict[str, _Outcome] = {}


def objections(old: Bundle, new: Bundle, in_use: Collection[str] | None = None) -> list[str]:
    """One sentence for each loss. `in_use` names policies; None means that any may be in use."""
    found = _input_and_classes(old, new)
    for name, policy in old.policies.items():
        used = in_use is None or name in in_use or name == old.default_policy
        if not used or policy.rule == "none":
            continue
        if name not in new.policies:
            found.append(f"The policy '{name}' would vanish.")
        elif not _keeps_promise(policy, new.policies[name]):
            found.append(f"The policy '{name}' would lose its guarantee.")
        else:
            found += _lost_parts(name, policy, new.policies[name])
    old_default, new_default = old.policy(None)[1], new.policy(None)[1]
    # A model of good parts has a budget for its default only until verdicts earn it a limit.
    has_earned = old.manifest.normal and not old_default.guarantee and new_default.guarantee
    is_as_good = (has_earned and new_default.certified) or _keeps_promise(old_default, new_default)
    if new.default_policy != old.default_policy and not is_as_good:
        found.append(
            f"The default policy would be '{new.default_policy}', which lacks the guarantee of "
            f"'{old.default_policy}'."
        )
    elif _has_no_limit(new_default) and not (
        new.default_was_asked_for or _has_no_limit(old_default)
    ):
        found.append(f"The default policy would be '{new.default_policy}', with no limit on error.")
    if new.default_policy != old.default_policy:
        found += _lost_parts(new.default_policy, old_default, new_default)
    return list(dict.fromkeys(found)) + _broken_promises(new)


def _lost_parts(name: str, old: Policy, new: Policy) -> list[str]:
    if not (old.certified and new.certified):
        return []
    if old.tags != new.tags:
        before, after = (" and ".join(each.tags) or "no tag" for each in (old, new))
        return [f"The policy '{name}' would be certified by {after}, and not by {before}."]
    lost = [describe_part(part) for part in old.parts if part not in new.parts]
    return [f"The policy '{name}' would start held for {'; '.join(lost)}."] if lost else []


def _has_no_limit(policy: Policy) -> bool:
    return policy.certified and policy.guarantee is None


def _broken_promises(bundle: Bundle) -> list[str]:
    """Release 2 stored a promise as certified even where the bundle's own report broke it."""
    if not (bundle.folder / METRICS).is_file():
        return []
    outcomes = read_document(bundle.folder / METRICS, _Report).policies
    return [
        f"Its own test images broke the promise of '{name}'."
        for name, policy in bundle.policies.items()
        if policy.guarantee and policy.certified and not policy.tags and name in outcomes
        if outcomes[name].threshold == policy.threshold
        and any(promise.status == "broken" for promise in outcomes[name].promises)
    ]


def _input_and_classes(old: Bundle, new: Bundle) -> list[str]:
    found = []
    before, after = old.manifest, new.manifest
    if before.task != after.task:
        return [f"The task would be {after.task}, not {before.task}."]
    if before.error_limit != after.error_limit:
        found.append(
            f"The limit for a wrong answer would be {after.error_limit:g}, "
            f"not {before.error_limit:g}."
        )
    if input_of(old).kind != input_of(new).kind:
        found.append("One version takes images and the other takes scores.")
    if before.classes != after.classes:
        changes = [f"'{name}' is new" for name in after.classes if name not in before.classes]
        changes += [f"'{name}' is gone" for name in before.classes if name not in after.classes]
        shown = ", ".join(changes[:CLASSES_NAMED]) or "they are in another order"
        found.append(f"The classes differ: {shown}{', ...' if changes[CLASSES_NAMED:] else ''}.")
    return found


def _keeps_promise(old: Policy, new: Policy) -> bool:
    if old.sets and not (new.sets and _covers(new.sets, old.sets)):
        return False
    if not old.certified or not (old.guarantee or old.budget):
        return True
    if not new.certified or (new.prevalence, new.unit) != (old.prevalence, old.unit):
        return False
    if old.guarantee and not (new.guarantee and _implies(new.guarantee, old.guarantee)):
        return False
    return old.budget is None or (
        new.budget is not None
        and new.budget.max_referred <= old.budget.max_referred
        and new.budget.confidence >= old.budget.confidence
    )


def _covers(new: PredictionSets, old: PredictionSets) -> bool:
    return new.coverage >= old.coverage and (new.per_class or not old.per_class)


def _implies(new: Guarantee, old: Guarantee) -> bool:
    limits = {(target.kind, target.label): target.max for target in new.targets}
    return new.confidence >= old.confidence and all(
        limits.get((target.kind, target.label), 1) <= target.max for target in old.targets
    )
