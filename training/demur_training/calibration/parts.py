"""Certifying a policy's limits for each part of the traffic, all at one joint confidence.

The parts share the risk of a false promise equally, so the chance that any of their promises is
false is at most that risk. Which parts are tried depends on their sizes, and on no label.

A group's one image counts for the part that it is in, and a deleted case counts against every part.
"""

from collections.abc import Mapping
from dataclasses import replace

from demur.core.assessment import Guarantee
from demur.core.errors import DataError
from demur.core.policy import PartRule, Policy
from demur.core.stats import fewest_trials
from demur.core.tags import describe_part
from demur_training.calibration.evidence import gather_evidence
from demur_training.calibration.observations import Observations
from demur_training.calibration.requests import Request
from demur_training.calibration.risk import MAIN_SHARE
from demur_training.calibration.rules import fit_policy

# A part with fewer guide images of its own is guided by those of all parts.
FEWEST_GUIDING = 100


def with_parts(pooled: Policy, request: Request, guide: Observations, seen: Observations) -> Policy:
    """`pooled`, which was fitted to all the images, with a rule for each part that is certified.

    Its own threshold then promises nothing, and so needs no share of the risk. It is the loosest
    that verdicts can earn for any other part.
    """
    assert request.guarantee is not None
    rows, guide_rows = seen.rows_by_part(request.tags), guide.rows_by_part(request.tags)
    tried = parts_to_try({part: len(own) for part, own in rows.items()}, request.guarantee)
    certified = {}
    for part in tried:
        shared = replace(request.spending(1 / len(tried)), score=pooled.score, set_coverage=None)
        has_guide = len(guide_rows.get(part, ())) >= FEWEST_GUIDING
        own_guide = guide.take(guide_rows[part]) if has_guide else guide
        # Nothing says which part a lost image was of, so it counts against each.
        images = replace(seen.take(rows[part]), lost=seen.lost)
        try:
            fitted = fit_policy(shared, own_guide, images, pooled.unfamiliar_above, pooled.unit)
        except DataError:
            continue  # It has no image of a class that --prevalence needs.
        if fitted.certified:
            certified[part] = PartRule(
                thresholds=fitted.thresholds, screening=fitted.screening, evidence=fitted.evidence
            )
    if not (pooled.certified or certified):
        return pooled.model_copy(update={"tags": request.tags})
    if not pooled.certified:
        pooled = _as_loose_as_any(pooled, certified, seen)
    held = [
        f"{describe_part(part)} ({len(own):,} images, "
        f"{'which did not certify it' if part in tried else 'too few to try'})"
        for part, own in rows.items()
        if part not in certified
    ]
    shortfall = f"These start held: {'; '.join(held)}." if held else None
    changes = {"tags": request.tags, "parts": certified, "shortfall": shortfall}
    return pooled.model_copy(update=changes)


def parts_to_try(sizes: Mapping[str, int], guarantee: Guarantee) -> list[str]:
    """As many of the largest parts as could be certified if they had no error at all."""
    strictest = min(target.max for target in guarantee.targets)
    risk = MAIN_SHARE * (1 - guarantee.confidence)
    tried = sorted(sizes, key=sizes.__getitem__, reverse=True)
    while tried and sizes[tried[-1]] < fewest_trials(strictest, 1 - risk / len(tried)):
        tried.pop()
    return sorted(tried)


def _as_loose_as_any(pooled: Policy, rules: Mapping[str, PartRule], seen: Observations) -> Policy:
    """For when bad parts keep all the images together from being certified, but not the rest."""
    loosest = max(rules.values(), key=lambda rule: rule.thresholds[pooled.score] or 0)
    changes = {"thresholds": loosest.thresholds, "screening": loosest.screening}
    ceiling = pooled.model_copy(update=changes)
    return ceiling.model_copy(update={"evidence": gather_evidence(ceiling, seen, pooled.unit)})
