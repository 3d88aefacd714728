"""What a replica knows of the holds, kept in memory so that a request costs no query."""

import logging
import threading
import time
from collections.abc import Mapping

from sqlalchemy import Connection

from demur.bundles.bundle import Bundle
from demur.core.assessment import Guard
from demur.core.errors import StorageError
from demur.monitor import holds
from demur.monitor.holds import GuardState
from demur.monitor.ledger import events
from demur.monitor.ledger.counts import DAY, read_counts
from demur.monitor.ledger.measures import Measure
from demur.monitor.ledger.streams import read_streams
from demur.monitor.promises import broken_limits
from demur.monitor.schemas import EVENTS, Hold
from demur.monitor.webhooks.outbox import Outbox
from demur.storage.database import SCHEMA_CHANGED, Database
from demur.tasks import AnyAssessment

EXPLANATION = "The model is on hold, so every image goes to a person."
# A limit on error can only become broken when one of these changes, or a day passes.
EVIDENCE = (Measure.AUDIT_WRONG, Measure.LATE_WRONG, Measure.LATE_RIGHT, Measure.TRUE)
NO_STATE = GuardState()

log = logging.getLogger("demur")


class Guards:
    def __init__(self, database: Database, outbox: Outbox) -> None:
        self._database, self._outbox = database, outbox
        self._refreshing = threading.Lock()
        self._states: dict[str, GuardState] = {}
        # By stream: its evidence when it was last judged.
        self._judged: dict[str, object] = {}
        # By broken stream: its model, its network and its `since`.
        self._broken: dict[str, tuple[str, str, float]] = {}
        # Set when a newer Demur has migrated the database, so that no hold can be read any more.
        self._is_outdated = False

    @property
    def holds(self) -> dict[str, Hold]:
        return {model: state.hold for model, state in self._states.items() if state.hold}

    def state_of(self, model: str) -> GuardState:
        return self._states.get(model, NO_STATE)

    def is_held(self, bundle: Bundle) -> bool:
        """A network that broke its promise is held from the moment that it returns to service."""
        state = self.state_of(bundle.name)
        this = (bundle.name, bundle.version, state.resumed.get(bundle.version, 0))
        return self._is_outdated or state.hold is not None or this in self._broken.values()

    def apply(
        self, bundle: Bundle, replies: list[AnyAssessment], audit_rate: float
    ) -> list[AnyAssessment]:
        """The replies as they may go out now."""
        if self.is_held(bundle):
            return [_held(reply) for reply in replies]
        guard = Guard(state="normal", audit_rate=audit_rate)
        return [_with_referral(reply, guard=guard) for reply in replies]

    def refresh(self, networks: Mapping[str, str]) -> None:
        """Read the holds, and hold what is broken. `networks` has each served model's version."""
        with self._refreshing:
            with self._database.reading() as connection:
                self._check_schema(connection)
                self._remember(holds.read_states(connection))
                self._judge_changed(connection)
                must_announce = events.has_unannounced(connection)
            due = [name for name, network in networks.items() if self._is_due(name, network)]
            if due or must_announce:
                with self._database.writing() as connection:
                    for name in sorted(due):
                        holds.hold_if_broken(connection, name, networks[name])
                    for event in events.take_unannounced(connection):
                        details = EVENTS[event.action].model_validate(event.details)
                        self._outbox.add(connection, event.action, details)
                    states = holds.read_states(connection)
                self._remember(states)

    def _check_schema(self, connection: Connection) -> None:
        try:
            self._database.require_own_schema(connection)
        except StorageError as error:
            self._is_outdated = error.code == SCHEMA_CHANGED
            raise

    def _is_due(self, model: str, network: str) -> bool:
        state = self.state_of(model)
        if state.hold is not None and state.hold.cause == "broken":
            return False
        return (model, network, state.resumed.get(network, 0)) in self._broken.values()

    def _judge_changed(self, connection: Connection) -> None:
        today = time.time() // DAY
        evidence = {
            stream_id: (today, counts)
            for stream_id, counts in read_counts(connection, measures=EVIDENCE).items()
        }
        changed = [key for key, found in evidence.items() if self._judged.get(key) != found]
        if not changed:
            return
        broken = {key: each for key, each in self._broken.items() if key not in changed}
        streams = list(read_streams(connection, changed).values())
        for stream, _ in broken_limits(connection, streams):
            broken[stream.id] = (stream.model.name, stream.model.version, stream.since)
        self._judged, self._broken = dict(evidence), broken

    def _remember(self, states: dict[str, GuardState]) -> None:
        before, self._states = self.holds, states
        for model, hold in self.holds.items():
            if hold != before.get(model):
                log.warning("Model %s is held, and refers every image. %s", model, hold.why())
        for model in before.keys() - self.holds.keys():
            log.info("Model %s is resumed.", model)


def _held(reply: AnyAssessment) -> AnyAssessment:
    return _with_referral(
        reply,
        refer=True,
        reasons=("held", *reply.referral.reasons),
        explanation=EXPLANATION,
        guarantee=None,
        guard=Guard(state="held", audit_rate=1),
    )


def _with_referral(reply: AnyAssessment, **changes: object) -> AnyAssessment:
    return reply.model_copy(update={"referral": reply.referral.model_copy(update=changes)})
