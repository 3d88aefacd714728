"""What `/v1/stats` says of a guard."""

import math
from collections.abc import Mapping

from sqlalchemy import Connection

from demur.bundles.bundle import Bundle
from demur.monitor.guard.bound import most_wrong
from demur.monitor.guard.checks import SUSPECTED_ODDS, Checks, loosest_in_prospect, suspicion
from demur.monitor.guard.course import (
    ALARM_CHECKS,
    FEWEST_ANSWERS,
    NEW_CHECKS,
    Course,
    Terms,
    verdicts_to_resume,
)
from demur.monitor.guard.guards import HELD, course_for, describe_course
from demur.monitor.guard.state import GuardKey, GuardState
from demur.monitor.guard.steering import Guarded, read_alarms, read_checks
from demur.monitor.ledger.counts import Counts, read_counts
from demur.monitor.ledger.measures import Measure
from demur.monitor.schemas import ErrorBound, GuardStats

VERDICTS_TRIED = (50, 100, 200, 300, 500, 700, 1_000, 1_500, 2_000, 3_000)


def guard_stats(
    connection: Connection,
    states: Mapping[GuardKey, GuardState],
    bundle: Bundle,
    guarded: Guarded,
    usual_audit_rate: float,
) -> GuardStats:
    part = guarded.streams[-1].part
    in_force = course_for(states, bundle, guarded.name, part)
    own = guarded.course_in(states.get((bundle.name, part), GuardState()))
    guard = describe_course(in_force, usual_audit_rate)
    needs_verdicts = own.is_held or guard.state == "checking"
    return GuardStats(
        **dict(guard),
        concern=in_force.concern if guard.state == "checking" else None,
        threshold=None if in_force is HELD else in_force.threshold,
        verdicts_needed=_verdicts_needed(connection, guarded, own) if needs_verdicts else None,
        bound=_bound(connection, guarded),
    )


def _verdicts_needed(connection: Connection, guarded: Guarded, course: Course) -> int | None:
    alarms, terms = read_alarms(connection, guarded), guarded.terms
    checks = read_checks(connection, guarded, course, alarms)
    if course.awaits_answers:
        return max(1, FEWEST_ANSWERS - int(checks.is_answered.sum()))
    if course.lacks_threshold:
        return verdicts_to_resume(checks, terms)
    if course.threshold is not None:
        return _verdicts_to_loosen(checks, terms, course.threshold)
    if course.concern == "errors":
        return _verdicts_to_calm(checks, terms)
    if course.concern == "changed" and alarms.is_raised:
        wanted = math.ceil(ALARM_CHECKS / len(alarms.moments))
        missing = wanted - int(checks.after(alarms.moments[-1]).is_answered.sum())
        return missing if missing > 0 else None
    return max(1, NEW_CHECKS - len(checks)) if course.concern == "new" else None


def _verdicts_to_loosen(trial: Checks, terms: Terms, threshold: float) -> int | None:
    answered = int(trial.is_answered.sum())
    for more in VERDICTS_TRIED:
        prospect = loosest_in_prospect(
            trial, terms.limits, terms.thresholds, terms.risk, answered + more
        )
        if prospect is not None and prospect > threshold:
            return more
    return None


def _verdicts_to_calm(checks: Checks, terms: Terms) -> int:
    """So many right answers in a row would bring the audit rate back to the usual one."""
    excess = suspicion(checks, terms.limits, terms.thresholds[-1]) - math.log(2)
    return max(1, math.ceil(excess / math.log1p(terms.limits.min() * (SUSPECTED_ODDS - 1))))


def _bound(connection: Connection, guarded: Guarded) -> ErrorBound:
    ids, measures = [each.id for each in guarded.streams], (Measure.ALONE, Measure.SUSPECT)
    counts = sum(read_counts(connection, ids, measures=measures).values(), Counts())
    answers = counts.total(Measure.ALONE)
    suspects = {float(rate): count for rate, count in counts[Measure.SUSPECT].items()}
    wrong = most_wrong(answers, min(map(float, counts[Measure.ALONE]), default=0), suspects)
    limits = [each.max for each in guarded.streams[-1].targets if each.label is None]
    beyond = max(0, math.ceil(wrong - limits[0] * answers)) if limits else None
    return ErrorBound(answers=answers, most_wrong=wrong, beyond_promise=beyond)
