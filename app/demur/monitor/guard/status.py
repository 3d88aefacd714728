"""What `/v1/stats` says of a guard."""

import math
from collections.abc import Mapping

from sqlalchemy import Connection

from demur.bundles.bundle import Bundle
from demur.monitor.guard.bound import most_wrong
from demur.monitor.guard.course import FEWEST_ANSWERS, Course, verdicts_to_resume
from demur.monitor.guard.guards import HELD, course_for, describe_course
from demur.monitor.guard.state import GuardKey, GuardState
from demur.monitor.guard.steering import Guarded, read_alarms, read_checks
from demur.monitor.ledger.counts import Counts, read_counts
from demur.monitor.ledger.measures import Measure
from demur.monitor.schemas import ErrorBound, GuardStats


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
    return GuardStats(
        **dict(guard),
        concern=in_force.concern if guard.state == "checking" else None,
        threshold=None if in_force is HELD else in_force.threshold,
        verdicts_needed=_verdicts_needed(connection, guarded, own) if own.is_held else None,
        bound=_bound(connection, guarded),
    )


def _verdicts_needed(connection: Connection, guarded: Guarded, course: Course) -> int | None:
    checks = read_checks(connection, guarded, course, read_alarms(connection, guarded))
    if course.awaits_answers:
        return max(1, FEWEST_ANSWERS - int(checks.is_answered.sum()))
    return verdicts_to_resume(checks, guarded.terms)


def _bound(connection: Connection, guarded: Guarded) -> ErrorBound:
    ids, measures = [each.id for each in guarded.streams], (Measure.ALONE, Measure.SUSPECT)
    counts = sum(read_counts(connection, ids, measures=measures).values(), Counts())
    answers = counts.total(Measure.ALONE)
    suspects = {float(rate): count for rate, count in counts[Measure.SUSPECT].items()}
    wrong = most_wrong(answers, min(map(float, counts[Measure.ALONE]), default=0), suspects)
    limits = [each.max for each in guarded.streams[-1].targets if each.label is None]
    beyond = max(0, math.ceil(wrong - limits[0] * answers)) if limits else None
    return ErrorBound(answers=answers, most_wrong=wrong, beyond_promise=beyond)
