"""What a replica knows of the guards, kept in memory so that a request costs no query."""

import logging
import threading
import time
from collections import defaultdict
from collections.abc import Mapping

from sqlalchemy import Connection

from demur.bundles.bundle import Bundle
from demur.core.assessment import Guard, held_back
from demur.core.errors import OptionError, StorageError
from demur.core.tags import MOST_PARTS, describe_part, enclosing, narrowed
from demur.monitor.guard.course import Course
from demur.monitor.guard.state import (
    NO_STATE,
    GuardKey,
    GuardState,
    change_state,
    find_lost_states,
    lock_state,
    read_states,
    restore_states,
)
from demur.monitor.guard.steering import next_state
from demur.monitor.ledger.counts import ALL_TRAFFIC, DAY, read_counts
from demur.monitor.ledger.measures import Measure
from demur.monitor.ledger.streams import Stream, read_streams, stream_ids_of
from demur.monitor.schemas import EVENTS, Hold
from demur.monitor.webhooks.outbox import Outbox
from demur.storage import events
from demur.storage.database import SCHEMA_CHANGED, Database
from demur.tasks import AnyAssessment

# A guard can only change its mind when one of these changes, or a day passes.
EVIDENCE = (
    Measure.CHECKED,
    Measure.AUDIT_WRONG,
    Measure.LATE_WRONG,
    Measure.LATE_RIGHT,
    Measure.TRUE,
)
# Guards that one refresh does not reach go first in the next, so that holds are still read in time.
STEERING_SECONDS = 0.3
UNGUARDED = Course(concern=None, least_audit_rate=0)
HELD = Course(on_trial=True)
ON_HOLD = "The model is on hold, so every image goes to a person."
TIGHTENED = "Until more verdicts have come, the model answers only images that it is surer of."

log = logging.getLogger("demur")


def describe_course(course: Course, usual_audit_rate: float | None) -> Guard:
    """`usual_audit_rate` is None if answers are not stored. At 0, the operator wants no audits."""
    if course.is_held:
        return Guard(state="held", audit_rate=1)
    if usual_audit_rate is None:
        return Guard(state="unwatched", audit_rate=0)
    rate = max(usual_audit_rate, course.least_audit_rate) if usual_audit_rate else 0
    is_checking = course.on_trial or rate > usual_audit_rate
    return Guard(state="checking" if is_checking else "normal", audit_rate=rate)


def requested_hold(states: Mapping[GuardKey, GuardState], model: str, part: str) -> Hold | None:
    """A request holds every image that has its tags, whatever others it has."""
    holds = (states.get((model, each), NO_STATE).requested_hold for each in enclosing(part))
    return next(filter(None, holds), None)


def state_of(states: Mapping[GuardKey, GuardState], bundle: Bundle, part: str) -> GuardState:
    """A new part starts with the doubts about a wider one that rests on the same certificate.

    Otherwise, adding a tag to the same images would end their hold.
    """
    if (bundle.name, part) in states:
        return states[bundle.name, part]
    certified_by = {policy.tags for policy in bundle.policies.values() if policy.guarantee}
    doubted: dict[str, float] = {}
    for wider in enclosing(part)[1:]:
        if any(narrowed(wider, names) == narrowed(part, names) for names in certified_by):
            doubted |= states.get((bundle.name, wider), NO_STATE).doubted
    return GuardState(doubted=doubted) if doubted else NO_STATE


def course_for(
    states: Mapping[GuardKey, GuardState], bundle: Bundle, policy_name: str, part: str
) -> Course:
    """A network in doubt is held from the moment that it returns to service."""
    state, policy = state_of(states, bundle, part), bundle.policies[policy_name]
    if requested_hold(states, bundle.name, part) or state.is_in_doubt(
        bundle.version, bundle.policy_versions.values()
    ):
        return HELD
    if policy.guarantee is None or not policy.certified:
        return HELD if state.own_hold and state.own_hold.cause != "new_tag" else UNGUARDED
    version = bundle.policy_versions[policy_name]
    course = state.course_of(bundle.version, version, is_certified=policy.covers(part))
    return course.model_copy(update={"awaits_answers": True}) if state.awaits_answers else course


class Guards:
    def __init__(self, database: Database, outbox: Outbox) -> None:
        self._database, self._outbox = database, outbox
        self._refreshing = threading.Lock()
        self._states: dict[GuardKey, GuardState] = {}
        self._streams: dict[str, Stream] = {}
        # For each guard: all that its last decision rested on. The longest unsteered come first.
        self._grounds: dict[GuardKey, object] = {}
        # By model: the parts that this replica has let in, which may have no state yet.
        self._admitted = defaultdict[str, set[str]](set)
        self._has_rebuilt = False
        # Set when a newer Demur has migrated the database, so that no hold can be read any more.
        self._is_outdated = False

    @property
    def holds(self) -> dict[GuardKey, Hold]:
        return {key: state.hold for key, state in self._states.items() if state.hold}

    def parts_of(self, model: str) -> set[str]:
        return {part for name, part in self._states if name == model}

    def hold_on(self, model: str, part: str) -> Hold | None:
        own = self._states.get((model, part), NO_STATE).hold
        return own or requested_hold(self._states, model, part)

    def admit(self, bundle: Bundle, part: str) -> None:
        """Refuse a part that would be one too many. Certified ones always have their places."""
        admitted = self._admitted[bundle.name]
        if part == ALL_TRAFFIC or part in admitted:
            return
        certified = {each for policy in bundle.policies.values() for each in policy.parts}
        known = (self.parts_of(bundle.name) | admitted | certified) - {ALL_TRAFFIC}
        if part not in known and len(known) >= MOST_PARTS:
            raise OptionError(
                f"A model takes at most {MOST_PARTS} combinations of tags, and "
                f"'{describe_part(part)}' would be one more for '{bundle.name}'. Tags are for "
                "sites or lines; send a patient or a lot as `group`.",
                code="too_many_tags",
            )
        admitted.add(part)

    def resumed_at(self, bundle: Bundle, part: str) -> float:
        return self._states.get((bundle.name, part), NO_STATE).resumed.get(bundle.version, 0)

    def course(self, bundle: Bundle, policy: str | None = None, part: str = ALL_TRAFFIC) -> Course:
        if self._is_outdated:
            return HELD
        return course_for(self._states, bundle, policy or bundle.default_policy, part)

    def is_held(self, bundle: Bundle, part: str = ALL_TRAFFIC) -> bool:
        """For images with just these tags. That they must earn a threshold first is no hold."""
        state, hold = state_of(self._states, bundle, part), self.hold_on(bundle.name, part)
        is_in_doubt = state.is_in_doubt(bundle.version, bundle.policy_versions.values())
        has_hold = hold is not None and hold.cause != "new_tag"
        return self._is_outdated or is_in_doubt or has_hold

    def apply(
        self,
        bundle: Bundle,
        replies: list[AnyAssessment],
        usual_audit_rate: float | None,
        part: str = ALL_TRAFFIC,
    ) -> list[AnyAssessment]:
        """Replies under one policy, as they may go out now."""
        if not replies:
            return replies
        course = self.course(bundle, replies[0].referral.policy, part)
        guard = describe_course(course, usual_audit_rate)
        return [_guarded(reply, course, guard) for reply in replies]

    def refresh(self, served: Mapping[str, Bundle]) -> None:
        """Read the states, and steer each guard of these models that has new evidence."""
        with self._refreshing:
            if not self._has_rebuilt:
                self._rebuild()
            with self._database.reading() as connection:
                self._check_schema(connection)
                self._remember(read_states(connection))
                changes, grounds = self._steer(connection, served)
                must_announce = events.has_unannounced(connection)
            if changes or must_announce:
                with self._database.writing() as connection:
                    self._store(connection, changes)
                    states = read_states(connection)
                self._remember(states)
            self._grounds = grounds

    def _rebuild(self) -> None:
        with self._database.reading() as connection:
            self._check_schema(connection)
            lost = find_lost_states(connection)
        if lost:
            with self._database.writing() as connection:
                restore_states(connection, lost)
        self._has_rebuilt = True

    def _check_schema(self, connection: Connection) -> None:
        try:
            self._database.require_own_schema(connection)
        except StorageError as error:
            self._is_outdated = error.code == SCHEMA_CHANGED
            raise

    def _steer(
        self, connection: Connection, served: Mapping[str, Bundle]
    ) -> tuple[dict[GuardKey, GuardState], dict[GuardKey, object]]:
        """The states that should change, and the grounds of all."""
        ids = stream_ids_of(connection)
        if not self._streams.keys() >= set(ids):
            self._streams = read_streams(connection)
        by_guard = defaultdict[GuardKey, list[Stream]](list, {key: [] for key in self._states})
        for stream in map(self._streams.__getitem__, sorted(ids)):
            by_guard[stream.model.name, stream.part].append(stream)
        networks = {(name, bundle.version) for name, bundle in served.items()}
        in_service = [
            stream.id
            for stream in self._streams.values()
            if (stream.model.name, stream.model.version) in networks
        ]
        counts = read_counts(connection, in_service, measures=EVIDENCE)
        changes, grounds = {}, dict(self._grounds)
        turns = {key: turn for turn, key in enumerate(grounds)}
        deadline = time.thread_time() + STEERING_SECONDS
        for model, part in sorted(by_guard, key=lambda key: turns.get(key, -1)):
            if model not in served:
                continue
            bundle, state = served[model], state_of(self._states, served[model], part)
            streams = by_guard[model, part]
            evidence = [counts[stream.id] for stream in streams]
            latest = (bundle.identity, state, evidence, time.time() // DAY)
            if latest == grounds.get((model, part)):
                continue
            after = next_state(connection, bundle, part, streams, state)
            if after != state or (model, part) not in self._states:
                changes[model, part] = after
            grounds.pop((model, part), None)
            grounds[model, part] = latest
            if time.thread_time() >= deadline:
                break
        return changes, grounds

    def _store(self, connection: Connection, changes: Mapping[GuardKey, GuardState]) -> None:
        for key, after in sorted(changes.items()):
            before = lock_state(connection, *key)
            # Otherwise another replica, or a person, was first. The next refresh starts from that.
            if before == self._states.get(key, NO_STATE):
                change_state(connection, key, before, after, events.DEMUR)
        for event in events.take_unannounced(connection):
            details = EVENTS[event.action].model_validate(event.details)
            self._outbox.add(connection, event.action, details)

    def _remember(self, states: dict[GuardKey, GuardState]) -> None:
        before, self._states = self.holds, states
        for key, hold in self.holds.items():
            if hold != before.get(key):
                log.warning("Model %s is held, and refers every image. %s", hold.what(), hold.why())
        for key in before.keys() - self.holds.keys():
            log.info("Model %s is resumed.", before[key].what())


def _guarded(reply: AnyAssessment, course: Course, guard: Guard) -> AnyAssessment:
    referral = reply.referral.model_copy(update={"guard": guard})
    if course.is_held:
        referral = held_back(referral, ON_HOLD)
    elif course.threshold is not None:
        referral = referral.model_copy(update={"threshold": course.threshold})
        if not referral.refer and (referral.value or 0) > course.threshold:
            referral = held_back(referral, TIGHTENED)
    return reply.model_copy(update={"referral": referral})
