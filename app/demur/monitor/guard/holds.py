"""Holding a model on request, and resuming it on request whatever held it.

A hold belongs to a model's name. No change of its policies or versions ends one.
"""

import time
from datetime import datetime

from sqlalchemy import Connection

from demur.bundles.bundle import Bundle
from demur.core.errors import ConflictError
from demur.core.tags import enclosing, tags_of
from demur.monitor.guard.guards import requested_hold
from demur.monitor.guard.onset import find_onset
from demur.monitor.guard.state import GuardState, change_state, lock_state, read_states
from demur.monitor.guard.steering import broken_limit
from demur.monitor.ledger.counts import ALL_TRAFFIC
from demur.monitor.ledger.streams import read_streams
from demur.monitor.schemas import Hold


def hold(
    connection: Connection,
    model: str,
    by: str,
    note: str | None = None,
    since: datetime | None = None,
    part: str = ALL_TRAFFIC,
) -> Hold:
    """Hold it until someone resumes it. An earlier request stands, with any new `since`."""
    state = lock_state(connection, model, part)
    if state.requested_hold is not None:
        placed = state.requested_hold.model_copy(update={"since": since} if since else {})
    else:
        streams = read_streams(connection, model=model).values()
        covered = [each for each in streams if part in enclosing(each.part)]
        since = since or find_onset(connection, list(filter(state.is_current, covered)))
        placed = Hold(
            model=model,
            tags=tags_of(part),
            cause="request",
            by=by,
            note=note,
            at=time.time(),
            since=since,
        )
    held = state.model_copy(update={"requested_hold": placed})
    change_state(connection, (model, part), state, held, by)
    return placed


def resume(connection: Connection, bundle: Bundle, by: str, part: str = ALL_TRAFFIC) -> None:
    """Go back to the stored thresholds of the version in service, for images with these tags.

    Another network that was doubted stays so. A part that calibration never saw has no stored
    threshold, and must still earn one.
    """
    streams = list(read_streams(connection, model=bundle.name).values())
    states = read_states(connection, bundle.name)
    others = {key: state for key, state in states.items() if key[1] != part}
    wider = requested_hold(others, bundle.name, part)
    if wider is not None:
        raise ConflictError(f"All of {wider.what()} is held, so resume that.", code="held_whole")
    known = {each.part for each in streams} | {key[1] for key in states}
    has_changed = False
    for each in sorted(each for each in known if part in enclosing(each)):
        before = lock_state(connection, bundle.name, each)
        after = before.model_copy(update={"requested_hold": None})
        own = [stream for stream in streams if stream.part == each and before.is_current(stream)]
        if _is_distrusted(before, bundle, each) or broken_limit(connection, own, bundle.version):
            after = _starting_anew(after, bundle)
        if after != before:
            change_state(connection, (bundle.name, each), before, after, by)
            has_changed = True
    if not has_changed:
        raise ConflictError(
            f"'{bundle.name}' is not held{' for these tags' if part else ''}, "
            "but for any tags that must earn a threshold first.",
            code="not_held",
        )


def _is_distrusted(state: GuardState, bundle: Bundle, part: str) -> bool:
    """A policy may still be on trial after another has cleared the network."""
    covering = [name for name, policy in bundle.policies.items() if policy.covers(part)]
    courses = [state.courses.get(bundle.policy_versions[name]) for name in covering]
    is_on_trial = any(course.on_trial for course in courses if course)
    return is_on_trial or state.awaits_answers or state.doubted_since(bundle.version) is not None


def _starting_anew(state: GuardState, bundle: Bundle) -> GuardState:
    now = time.time()
    changes: dict[str, object] = {"own_hold": None, "courses": {}, "changed_at": now}
    resumed = state.resumed | {bundle.version: now}
    return state.trusting(bundle.version).model_copy(update={**changes, "resumed": resumed})
