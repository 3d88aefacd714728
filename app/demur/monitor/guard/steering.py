"""Reading a part's checks from the ledger, and working out its guard's next state."""

import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

import numpy as np
from sqlalchemy import Connection, Row, select

from demur.bundles.bundle import Bundle
from demur.core.decision import failures_and_trials
from demur.core.policy import Policy
from demur.core.tags import tags_of
from demur.monitor.drift import DriftState
from demur.monitor.guard.checks import Checks
from demur.monitor.guard.course import Alarms, Course, Terms, steer, thresholds_up_to
from demur.monitor.guard.onset import find_onset
from demur.monitor.guard.state import DEMUR, EVERY_NETWORK, GuardState
from demur.monitor.ledger import tables
from demur.monitor.ledger.streams import Stream
from demur.monitor.ledger.tables import CHECKED, ledger
from demur.monitor.promises import broken_limits
from demur.monitor.schemas import Hold, HoldCause

NOTES: dict[HoldCause, str] = {
    "errors": "Its audits showed too many errors, and no threshold has been certified since.",
    "unanswered": "The images have changed, and the audits that would tell how have no verdicts.",
    "new_tag": "Calibration had too few images with these tags to certify a threshold.",
}
# The only reasons to refer that another threshold would take away.
BY_THRESHOLD = ("", "uncertain")


@dataclass(frozen=True)
class Guarded:
    """A policy in service that limits errors, with its streams in one part of the traffic."""

    name: str
    # As it applies to that part.
    policy: Policy
    is_certified: bool
    # Oldest first.
    streams: Sequence[Stream]

    @property
    def version(self) -> str:
        return self.streams[-1].policy_version

    @property
    def terms(self) -> Terms:
        guarantee, stored = self.policy.guarantee, self.policy.threshold
        assert guarantee is not None
        assert stored is not None
        limits = np.array([target.max for target in guarantee.targets])
        thresholds = thresholds_up_to(stored, self.policy.evidence)
        return Terms(limits, 1 - guarantee.confidence, thresholds)

    def course_in(self, state: GuardState) -> Course:
        network = self.streams[-1].model.version
        return state.course_of(network, self.version, is_certified=self.is_certified)


def find_guarded(bundle: Bundle, part: str, streams: Iterable[Stream]) -> list[Guarded]:
    by_version = defaultdict[str, list[Stream]](list)
    for stream in sorted(streams, key=lambda stream: stream.since):
        is_served = bundle.policy_versions.get(stream.policy) == stream.policy_version
        if is_served and stream.targets and (stream.model.name, stream.part) == (bundle.name, part):
            by_version[stream.policy].append(stream)
    return [
        Guarded(name, bundle.policies[name].for_part(part), bundle.policies[name].covers(part), own)
        for name, own in sorted(by_version.items())
    ]


def broken_limit(connection: Connection, streams: Sequence[Stream], network: str) -> str | None:
    """A sentence on a limit on error that the monitor shows this network to break, if any."""
    own = [stream for stream in streams if stream.model.version == network]
    for stream, sentence in broken_limits(connection, own):
        return f"Under '{stream.policy}', {sentence}"
    return None


def next_state(
    connection: Connection, bundle: Bundle, part: str, streams: Sequence[Stream], state: GuardState
) -> GuardState:
    """`bundle` is the version in service, and `streams` are all those of that part."""
    now, network = time.time(), bundle.version
    versions, current = bundle.policy_versions.values(), list(filter(state.is_current, streams))
    was_in_doubt = state.is_in_doubt(network, versions)
    trouble = None if was_in_doubt else broken_limit(connection, current, network)
    guarded = find_guarded(bundle, part, streams)
    for each in guarded:
        before = each.course_in(state)
        alarms = read_alarms(connection, each)
        checks = read_checks(connection, each, before, alarms)
        after = steer(before, checks, each.terms, alarms, now)
        state = state.model_copy(update={"courses": state.courses | {each.version: after}})
        if after.lacks_threshold and not before.lacks_threshold:
            trouble = trouble or _describe_errors(each, checks.after(before.since))
        elif before.on_trial and not after.on_trial:
            state = state.trusting(network)

    if trouble is not None:
        since = find_onset(connection, current)
        doubted = state.doubted | {network: now, EVERY_NETWORK: now}
        changes = {"doubted": doubted, "courses": {}, "changed_at": now}
        own_hold = _new_hold(bundle, part, "errors", since, trouble)
        return state.model_copy(update={**changes, "own_hold": own_hold})
    is_in_doubt = state.is_in_doubt(network, versions)
    if was_in_doubt and not is_in_doubt:
        state = state.model_copy(update={"resumed": state.resumed | {network: now}})
    courses = [each.course_in(state) for each in guarded]
    cause = "errors" if is_in_doubt else _other_cause(courses)
    if cause is None:
        return state.model_copy(update={"own_hold": None})
    if state.own_hold is not None and state.own_hold.cause == cause:
        return state
    has_answered = cause == "unanswered"
    since = find_onset(connection, current) if has_answered else datetime.fromtimestamp(now, UTC)
    return state.model_copy(update={"own_hold": _new_hold(bundle, part, cause, since)})


def _other_cause(courses: Sequence[Course]) -> HoldCause | None:
    if any(course.awaits_answers for course in courses):
        return "unanswered"
    if courses and all(course.lacks_threshold for course in courses):
        return "new_tag"
    return None


def _new_hold(
    bundle: Bundle, part: str, cause: HoldCause, since: datetime, note: str | None = None
) -> Hold:
    return Hold(
        model=bundle.name,
        tags=tags_of(part),
        cause=cause,
        by=DEMUR,
        note=note or NOTES[cause],
        at=time.time(),
        since=since,
    )


def _describe_errors(guarded: Guarded, checks: Checks) -> str:
    latest = checks.take(checks.is_answered & (checks.score <= guarded.terms.thresholds[-1]))
    wrong = latest.fails_if_accepted[-50:].max(axis=1)
    return (
        f"Under '{guarded.name}', {wrong.sum()} of the latest {len(wrong)} checked answers were "
        "wrong, which is too many for its promise."
    )


def read_checks(connection: Connection, guarded: Guarded, course: Course, alarms: Alarms) -> Checks:
    """Those that the course asks for. Under a promise about groups, one stands for each group."""
    stream, column = guarded.streams[-1], ledger.c
    query = select(*column["at", "audit_rate", "score", "reasons", "result", "predicted"])
    query = query.add_columns(column.truth, column.group_name, column.lottery)
    # Entries from before revision 0003 have no reasons, and few have a score.
    query = query.where(
        CHECKED, column.at > course.reads_after(alarms), column.reasons.is_not(None)
    )
    query = query.order_by(column.at if course.is_held else column.at.desc())
    rows: list[Row[*tuple[Any, ...]]] = []
    # A query for each stream can follow the index, and need not sort.
    for each in guarded.streams if course.is_held else reversed(guarded.streams):
        own = query.where(column.stream_id == each.id).limit(course.checks_needed - len(rows))
        rows += connection.execute(own)
    if stream.unit == "group":
        by_luck = sorted(rows, key=lambda row: -row.lottery)
        rows = list({row.group_name or id(row): row for row in by_luck}.values())
    return _as_checks(stream, sorted(rows, key=lambda row: row.at))


def _as_checks(stream: Stream, rows: Sequence[Row[*tuple[Any, ...]]]) -> Checks:
    numbers = {name: number for number, name in enumerate(stream.classes)}
    results = np.array([row.result or "" for row in rows], dtype=str)
    answers = np.array([numbers.get(row.predicted, -1) for row in rows])
    truths = np.array([numbers.get(stream.class_of(row.truth) or "", -1) for row in rows])

    def judged(is_accepted: bool) -> tuple[Any, Any]:
        accepted, wrong = np.full(len(rows), is_accepted), results == "wrong"
        by_target = [
            failures_and_trials(target, stream.classes, accepted, wrong, answers, truths)
            for target in stream.targets
        ]
        failures, trials = np.array(by_target, dtype=bool).swapaxes(0, 1)
        return failures.T, trials.T

    fails_if_accepted, counts_if_accepted = judged(is_accepted=True)
    scores = [row.score if row.reasons in BY_THRESHOLD else None for row in rows]
    return Checks(
        at=np.array([row.at for row in rows]),
        chance=np.array([row.audit_rate for row in rows]),
        score=np.array([np.inf if score is None else score for score in scores]),
        is_answered=~np.isin(results, ["", "unusable"]),
        can_confirm=np.isin(results, ["right", "wrong"]),
        fails_if_accepted=fails_if_accepted,
        counts_if_accepted=counts_if_accepted,
        counts_if_referred=judged(is_accepted=False)[1],
    )


def read_alarms(connection: Connection, guarded: Guarded) -> Alarms:
    drift = connection.scalar(select(tables.streams.c.drift).filter_by(id=guarded.streams[-1].id))
    state = DriftState.model_validate(drift or {})
    return Alarms([alarm.raised_at.timestamp() for alarm in state.alarms], bool(state.tripped))
