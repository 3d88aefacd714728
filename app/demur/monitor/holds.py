"""Holding a model, so that it answers nothing alone, and resuming it.

A hold belongs to a model's name. No change of its policies or versions ends one.
"""

import time
from datetime import datetime

from pydantic import BaseModel
from sqlalchemy import Connection, select, update

from demur.core.errors import ConflictError
from demur.monitor.ledger.counts import ALL_TRAFFIC
from demur.monitor.ledger.events import record_event
from demur.monitor.ledger.streams import Stream, read_streams
from demur.monitor.onset import find_onset
from demur.monitor.promises import broken_limits
from demur.monitor.schemas import Hold, Resumed
from demur.monitor.tables import guards
from demur.storage.database import insert_into

HELD, RESUMED = "promise.held", "promise.resumed"
# The author of a hold that nobody asked for.
DEMUR = "Demur"


class GuardState(BaseModel):
    hold: Hold | None = None
    # By network: when it was last resumed after a broken promise. Its evidence starts anew then.
    resumed: dict[str, float] = {}
    # When a promise was last found broken, or resumed after that. Earlier images certify nothing.
    changed_at: float = 0

    def is_current(self, stream: Stream) -> bool:
        return stream.since == self.resumed.get(stream.model.version, 0)


def read_states(connection: Connection) -> dict[str, GuardState]:
    rows = connection.execute(select(guards).where(guards.c.part == ALL_TRAFFIC))
    return {row.model: GuardState.model_validate(row.state) for row in rows}


def read_state(connection: Connection, model: str) -> GuardState:
    return read_states(connection).get(model, GuardState())


def hold(
    connection: Connection,
    model: str,
    by: str,
    note: str | None = None,
    since: datetime | None = None,
) -> Hold:
    """Hold a model on request. If it is held already, that hold stands, with any new `since`."""
    state = _lock(connection, model)
    if state.hold is None:
        streams = _current_streams(connection, model, state)
        since = since or find_onset(connection, streams)
        placed = Hold(model=model, cause="request", by=by, note=note, at=time.time(), since=since)
    elif since is not None:
        placed = state.hold.model_copy(update={"since": since})
    else:
        return state.hold
    _place(connection, state, placed, by)
    return placed


def hold_if_broken(connection: Connection, model: str, network: str) -> None:
    """Hold a model if its audits show that this network breaks a limit on error."""
    state = _lock(connection, model)
    if state.hold is not None and state.hold.cause == "broken":
        return
    broken = _broken_streams(connection, model, network, state)
    if not broken:
        return
    (stream, sentence), *_ = broken
    since = find_onset(connection, [stream for stream, _ in broken])
    placed = Hold(
        model=model,
        cause="broken",
        by=DEMUR,
        note=f"Under '{stream.policy}', {sentence}",
        at=time.time(),
        since=min(since, state.hold.since) if state.hold else since,
    )
    _place(connection, state.model_copy(update={"changed_at": time.time()}), placed, DEMUR)


def resume(connection: Connection, model: str, network: str, by: str) -> None:
    """`network` is the one in service. Any other that broke its promise is held if it returns."""
    state = _lock(connection, model)
    is_broken = bool(_broken_streams(connection, model, network, state))
    if state.hold is None and not is_broken:
        raise ConflictError(f"'{model}' is not held.", code="not_held")
    if is_broken:
        now = time.time()
        state = GuardState(resumed=state.resumed | {network: now}, changed_at=now)
    _save(connection, model, state.model_copy(update={"hold": None}))
    details = Resumed(model=model, by=by, at=time.time()).model_dump(mode="json")
    record_event(connection, by, RESUMED, model, details, announce=True)


def _current_streams(connection: Connection, model: str, state: GuardState) -> list[Stream]:
    return list(filter(state.is_current, read_streams(connection, model=model).values()))


def _broken_streams(
    connection: Connection, model: str, network: str, state: GuardState
) -> list[tuple[Stream, str]]:
    streams = _current_streams(connection, model, state)
    return broken_limits(connection, [each for each in streams if each.model.version == network])


def _place(connection: Connection, state: GuardState, placed: Hold, by: str) -> None:
    _save(connection, placed.model, state.model_copy(update={"hold": placed}))
    record_event(connection, by, HELD, placed.model, placed.model_dump(mode="json"), announce=True)


def _lock(connection: Connection, model: str) -> GuardState:
    key = {"model": model, "part": ALL_TRAFFIC}
    create = insert_into(connection.dialect.name, guards).on_conflict_do_nothing()
    connection.execute(create, key | {"state": {}})
    query = select(guards.c.state).filter_by(**key).with_for_update()
    return GuardState.model_validate(connection.scalar(query))


def _save(connection: Connection, model: str, state: GuardState) -> None:
    this = update(guards).filter_by(model=model, part=ALL_TRAFFIC)
    connection.execute(this.values(state=state.model_dump(mode="json")))
