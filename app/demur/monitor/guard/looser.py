"""A threshold above the stored one, if the verdicts certify it for the same promise.

The guard never goes past the stored threshold, so only a person puts this one in service.
"""

from dataclasses import dataclass

import numpy as np
from sqlalchemy import Connection, select

from demur.bundles.bundle import Bundle
from demur.core.policy import Evidence, Policy
from demur.monitor.drift import DriftState
from demur.monitor.guard.checks import Checks, loosest_certified, suspicion
from demur.monitor.guard.course import HOLDING_SUSPICION, Alarms, Course, thresholds_up_to
from demur.monitor.guard.guards import course_for
from demur.monitor.guard.state import read_states
from demur.monitor.guard.steering import Guarded, find_guarded, read_checks
from demur.monitor.ledger import tables
from demur.monitor.ledger.counts import ALL_TRAFFIC
from demur.monitor.ledger.streams import read_streams

# A smaller share of the images is not worth a new version.
LEAST_SPARED = 0.01
SUFFIX = "-looser"
LONGEST_NAME = 64


@dataclass(frozen=True)
class LooserOffer:
    name: str
    policy: Policy
    # The share of all images that would no longer go to a person.
    spared: float
    verdicts: int


def find_looser_offer(connection: Connection, bundle: Bundle) -> LooserOffer | None:
    """For the default policy, while its stored threshold is in force."""
    name, policy = bundle.policy(None)
    states = read_states(connection, bundle.name)
    course = course_for(states, bundle, name, ALL_TRAFFIC)
    streams = read_streams(connection, model=bundle.name).values()
    guarded = {each.name: each for each in find_guarded(bundle, ALL_TRAFFIC, streams)}.get(name)
    if guarded is None or course.on_trial or course.is_held or not _can_be_loosened(policy):
        return None
    terms = guarded.terms
    stored = terms.thresholds[-1]
    candidates = _thresholds_above(stored, policy, bundle)
    if not candidates:
        return None

    since = max(course.since, _last_change(connection, guarded))
    # A certificate needs checks from a fixed start, as a held course reads them. A window that
    # moved would be a new try each time.
    earliest = read_checks(connection, guarded, Course(since=since, on_trial=True), Alarms())
    threshold = loosest_certified(earliest, terms.limits, candidates, terms.risk)
    if threshold is None:
        return None
    latest = read_checks(connection, guarded, Course(since=since), Alarms())
    spared = float(np.mean((earliest.score > stored) & (earliest.score <= threshold)))
    if spared < LEAST_SPARED or suspicion(latest, terms.limits, threshold) >= HOLDING_SUSPICION / 2:
        return None
    return LooserOffer(
        name=name.removesuffix(SUFFIX)[: LONGEST_NAME - len(SUFFIX)] + SUFFIX,
        policy=_moved_to(threshold, policy, earliest),
        spared=spared,
        verdicts=int(earliest.is_answered.sum()),
    )


def _can_be_loosened(policy: Policy) -> bool:
    """Checks say nothing of another mix of classes, or of where other draws would have stopped.

    And a policy that was chosen for its cost is not the better for being looser.
    """
    is_special = policy.tags or policy.prevalence or policy.stopping or policy.prices
    return policy.evidence is not None and not is_special


def _thresholds_above(stored: float, policy: Policy, bundle: Bundle) -> list[float]:
    """Calibration fixed them all, so no verdict has a say in which are tested."""
    assert policy.evidence is not None
    steps = thresholds_up_to(max(policy.evidence.score_edges, default=stored), policy.evidence)
    alike = [each for each in bundle.policies.values() if each.score == policy.score]
    steps += [step.threshold for each in alike for step in each.alternatives]
    return sorted({step for step in steps if step > stored})


def _last_change(connection: Connection, guarded: Guarded) -> float:
    """When a drift alarm was last raised or cleared, or 0. Earlier images were of another kind."""
    drift = connection.scalar(select(tables.streams.c.drift).filter_by(id=guarded.streams[-1].id))
    alarms = DriftState.model_validate(drift or {}).alarms
    return max(((each.cleared_at or each.raised_at).timestamp() for each in alarms), default=0)


def _moved_to(threshold: float, policy: Policy, checks: Checks) -> Policy:
    """Its evidence is the checks, so that the drift alarm expects the new share of referrals."""
    assert policy.evidence is not None
    failures, _ = checks.outcomes(threshold)
    evidence = Evidence(
        images=len(checks),
        referred=int((checks.score > threshold).sum()),
        wrongly_accepted=int(failures.any(axis=1).sum()),
        unit=policy.unit,
        score_edges=policy.evidence.score_edges,
        score_counts=policy.evidence.score_counts,
    )
    changes = {"thresholds": {policy.score: threshold}, "evidence": evidence, "alternatives": ()}
    return policy.model_copy(update=changes)
