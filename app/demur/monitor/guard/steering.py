"""Reading a part's checks from the ledger, and working out its guard's next state."""

import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

import numpy as np
from sqlalchemy import Connection, Row, Select, Subquery, and_, func, select

from demur.bundles.bundle import Bundle
from demur.core.decision import failures_and_trials
from demur.core.labels import from_key
from demur.core.policy import Policy
from demur.core.tags import tags_of
from demur.monitor.drift import DriftState
from demur.monitor.guard.checks import Checks
from demur.monitor.guard.course import (
    FEWEST_ANSWERS,
    WATCHED_CHECKS,
    Alarms,
    Course,
    Terms,
    steer,
    thresholds_up_to,
)
from demur.monitor.guard.onset import find_onset
from demur.monitor.guard.state import EVERY_NETWORK, GuardState
from demur.monitor.ledger import tables
from demur.monitor.ledger.streams import Stream
from demur.monitor.ledger.tables import CHECKED, ledger
from demur.monitor.promises import broken_limits
from demur.monitor.schemas import Hold, HoldCause
from demur.storage.events import DEMUR

NOTES: dict[HoldCause, str] = {
    "errors": "Its audits showed too many errors, and no threshold has been certified since.",
    "unanswered": "The images have changed, and the audits that would tell how have no verdicts.",
    "new_tag": "Calibration had too few images with these tags to certify a threshold.",
}
# The only reasons to refer that another threshold would take away.
BY_THRESHOLD = ("", "uncertain")
# Outside a trial, the latest groups are sought among so many checks.
MOST_CHECKS_OF_GROUPS = 20_000

Rows = list[Row[*tuple[Any, ...]]]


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
            state = _trusting(state, bundle, part)

    if trouble is not None:
        since = find_onset(connection, current)
        doubted = state.doubted | {network: now, EVERY_NETWORK: now}
        changes = {"doubted": doubted, "courses": {}, "changed_at": now}
        own_hold = _new_hold(bundle, part, "errors", since, trouble)
        return state.model_copy(update={**changes, "own_hold": own_hold})
    is_in_doubt = state.is_in_doubt(network, versions)
    if was_in_doubt and not is_in_doubt:
        state = state.model_copy(update={"resumed": state.resumed | {network: now}})
    state = _ending_answered_waits(connection, state, streams, guarded)
    cause = "errors" if is_in_doubt else _other_cause(state, guarded)
    if cause is None:
        return state.model_copy(update={"own_hold": None})
    if state.own_hold is not None and state.own_hold.cause == cause:
        return state
    has_answered = cause == "unanswered"
    since = find_onset(connection, current) if has_answered else datetime.fromtimestamp(now, UTC)
    return state.model_copy(update={"own_hold": _new_hold(bundle, part, cause, since)})


def _trusting(state: GuardState, bundle: Bundle, part: str) -> GuardState:
    """A trial says nothing of another policy's promise, so the others stay on trial."""
    courses = {}
    for name, policy in bundle.policies.items():
        if policy.guarantee and policy.certified:
            version, is_certified = bundle.policy_versions[name], policy.covers(part)
            courses[version] = state.course_of(bundle.version, version, is_certified=is_certified)
    return state.trusting(bundle.version).model_copy(update={"courses": state.courses | courses})


def _ending_answered_waits(
    connection: Connection, state: GuardState, streams: Sequence[Stream], guarded: Sequence[Guarded]
) -> GuardState:
    """A policy that left service while it awaited answers takes those to any other instead."""
    in_service = {each.version for each in guarded}
    ended = {
        version: course.model_copy(update={"awaits_answers": False})
        for version, course in state.courses.items()
        if course.awaits_answers and version not in in_service
    }
    if ended and state.own_hold is not None:
        column = ledger.c
        answered = select(column.id).where(CHECKED, column.result != "unusable")
        answered = answered.where(column.stream_id.in_([each.id for each in streams]))
        answered = answered.where(column.at > state.own_hold.at.timestamp())
        if len(connection.scalars(answered.limit(FEWEST_ANSWERS)).all()) < FEWEST_ANSWERS:
            return state
    return state.model_copy(update={"courses": state.courses | ended})


def _other_cause(state: GuardState, guarded: Sequence[Guarded]) -> HoldCause | None:
    if state.awaits_answers:
        return "unanswered"
    if guarded and all(each.course_in(state).lacks_threshold for each in guarded):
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
    # Entries from before revision 0003 have no reasons, and few have a score.
    wanted = and_(CHECKED, column.at > course.reads_after(alarms), column.reasons.is_not(None))
    query = select(*column["id", "at", "audit_rate", "score", "reasons", "result", "predicted"])
    query = query.add_columns(column.truth, column.state, column.case_id).where(wanted)
    if stream.unit == "group":
        checks = select(column.id, column.group_name, column.lottery).where(wanted)
        checks = checks.where(column.stream_id.in_([each.id for each in guarded.streams]))
        if not course.on_trial:
            checks = checks.order_by(column.at.desc()).limit(MOST_CHECKS_OF_GROUPS)
        query = query.where(column.id.in_(_one_of_each_group(checks.subquery())))

    def read(query: Select[*tuple[Any, ...]], count: int, *, earliest: bool = False) -> Rows:
        in_order = query.order_by(column.at if earliest else column.at.desc())
        rows: Rows = []
        # A query for each stream can follow the index, and need not sort.
        for each in guarded.streams if earliest else reversed(guarded.streams):
            own = in_order.where(column.stream_id == each.id).limit(count - len(rows))
            rows += connection.execute(own)
        return rows

    rows = read(query, course.checks_needed, earliest=course.on_trial)
    if len(rows) == course.checks_needed and not course.lacks_threshold:
        # Answers are going out alone, so no queue may hide the latest checks or verdicts.
        if course.on_trial:
            rows += read(query, WATCHED_CHECKS)
        if course.on_trial or sum(row.result is None for row in rows) > len(rows) / 2:
            rows += read(query.where(column.result != "unusable"), WATCHED_CHECKS)
    distinct = {row.id: row for row in rows}.values()
    return _as_checks(stream, sorted(distinct, key=lambda row: row.at))


def _one_of_each_group(checks: Subquery) -> Select[str]:
    """A query for the ids of those with the lowest lottery number in their group."""
    group = func.coalesce(checks.c.group_name, checks.c.id)
    place = func.row_number().over(partition_by=group, order_by=checks.c.lottery)
    ranked = select(checks.c.id, place.label("place")).subquery()
    return select(ranked.c.id).where(ranked.c.place == 1)


def _as_checks(stream: Stream, rows: Rows) -> Checks:
    task = stream.open_task()
    results = np.array([row.result or "" for row in rows], dtype=str)
    answers = np.fromiter((from_key(row.predicted) for row in rows), dtype=object)
    # "None of these" has no class.
    truths = np.fromiter((row.truth or () for row in rows), dtype=object)

    def judged(is_accepted: bool) -> tuple[Any, Any]:
        accepted, wrong = np.full(len(rows), is_accepted), results == "wrong"
        by_target = [
            failures_and_trials(target, task, accepted, wrong, answers, truths)
            for target in stream.targets
        ]
        failures, trials = np.array(by_target, dtype=bool).swapaxes(0, 1)
        return failures.T, trials.T

    fails_if_accepted, counts_if_accepted = judged(is_accepted=True)
    can_confirm = np.isin(results, ["right", "wrong"])
    if stream.unit == "group":
        # Deleting a group's last case parts its images from any that come later under its name.
        can_confirm &= np.array([row.case_id is not None for row in rows], dtype=bool)
    scores = [row.score if row.reasons in BY_THRESHOLD else None for row in rows]
    return Checks(
        at=np.array([row.at for row in rows]),
        chance=np.array([row.audit_rate for row in rows]),
        score=np.array([np.inf if score is None else score for score in scores]),
        is_answered=~np.isin(results, ["", "unusable"]),
        is_open=np.array([row.state == "open" for row in rows], dtype=bool),
        can_confirm=can_confirm,
        fails_if_accepted=fails_if_accepted,
        counts_if_accepted=counts_if_accepted,
        counts_if_referred=judged(is_accepted=False)[1],
    )


def read_alarms(connection: Connection, guarded: Guarded) -> Alarms:
    drift = connection.scalar(select(tables.streams.c.drift).filter_by(id=guarded.streams[-1].id))
    state = DriftState.model_validate(drift or {})
    return Alarms([alarm.raised_at.timestamp() for alarm in state.alarms], bool(state.tripped))
