"""What the guard has decided for each part of a model's traffic, as it is stored.

Every decision is also an event in the log, from which a lost row is rebuilt.
"""

import time
from collections.abc import Collection, Mapping

from pydantic import BaseModel, ConfigDict
from sqlalchemy import JSON, Column, Connection, Table, select, update

from demur.monitor.guard.course import Course
from demur.monitor.ledger.counts import ALL_TRAFFIC
from demur.monitor.ledger.streams import Stream
from demur.monitor.schemas import Hold, Resumed
from demur.storage.database import insert_into
from demur.storage.events import events, record_event
from demur.storage.schema import Id, metadata

HELD, RESUMED, DECIDED = "promise.held", "promise.resumed", "guard"
EVERY_NETWORK = "*"

# A model's name, and a part of its traffic.
GuardKey = tuple[str, str]

guards = Table(
    "guards",
    metadata,
    Column("model", Id, primary_key=True),
    Column("part", Id, primary_key=True),
    Column("state", JSON, nullable=False),
)


class GuardState(BaseModel):
    model_config = ConfigDict(frozen=True)

    # Only a person ends this one. That of all traffic holds every part.
    requested_hold: Hold | None = None
    own_hold: Hold | None = None
    # By network: since when its stored thresholds are in doubt.
    doubted: dict[str, float] = {}
    # By policy version.
    courses: dict[str, Course] = {}
    # By network: when it last came out of doubt. Its promises are judged anew from then.
    resumed: dict[str, float] = {}
    # When errors last showed the images to have changed. Earlier ones certify no new version.
    changed_at: float = 0

    @property
    def hold(self) -> Hold | None:
        return self.requested_hold or self.own_hold

    @property
    def awaits_answers(self) -> bool:
        """Under any policy, in service or not. That holds them all."""
        return any(course.awaits_answers for course in self.courses.values())

    def is_current(self, stream: Stream) -> bool:
        return stream.since >= self.resumed.get(stream.model.version, 0)

    def doubted_since(self, network: str) -> float | None:
        return self.doubted.get(network, self.doubted.get(EVERY_NETWORK))

    def course_of(self, network: str, policy_version: str, *, is_certified: bool) -> Course:
        """`is_certified` is whether calibration covered this part of the traffic."""
        if policy_version in self.courses:
            return self.courses[policy_version]
        doubted = self.doubted_since(network)
        since = self.resumed.get(network, 0) if doubted is None else doubted
        return Course(since=since, on_trial=doubted is not None or not is_certified)

    def is_in_doubt(self, network: str, policy_versions: Collection[str]) -> bool:
        """Whether the network is doubted, and none of its policies has earned a threshold since."""
        courses = [self.courses[each] for each in policy_versions if each in self.courses]
        is_doubted = self.doubted_since(network) is not None
        return is_doubted and all(course.lacks_threshold for course in courses)

    def trusting(self, network: str) -> "GuardState":
        others = {
            name: since
            for name, since in self.doubted.items()
            if name not in (network, EVERY_NETWORK)
        }
        return self.model_copy(update={"doubted": others})


NO_STATE = GuardState()


def read_states(connection: Connection, model: str | None = None) -> dict[GuardKey, GuardState]:
    query = select(guards).filter_by(model=model) if model else select(guards)
    rows = connection.execute(query.order_by(guards.c.model, guards.c.part))
    return {(row.model, row.part): GuardState.model_validate(row.state) for row in rows}


def lock_state(connection: Connection, model: str, part: str = ALL_TRAFFIC) -> GuardState:
    create = insert_into(connection.dialect.name, guards).on_conflict_do_nothing()
    connection.execute(create, {"model": model, "part": part, "state": {}})
    query = select(guards.c.state).filter_by(model=model, part=part).with_for_update()
    return GuardState.model_validate(connection.scalar(query))


def change_state(
    connection: Connection, key: GuardKey, before: GuardState, after: GuardState, by: str
) -> None:
    """Store `after` in the row that `lock_state` gave, and log and announce what it changes."""
    model, part = key
    stored = after.model_dump(mode="json")
    connection.execute(update(guards).filter_by(model=model, part=part).values(state=stored))
    if _decisions(after) != _decisions(before):
        record_event(connection, by, DECIDED, model, {"part": part, "state": stored})
    if after.hold is not None and after.hold != before.hold:
        record_event(connection, by, HELD, model, after.hold.model_dump(mode="json"), announce=True)
    elif after.hold is None and before.hold is not None:
        resumed = Resumed(model=model, tags=before.hold.tags, by=by, at=time.time())
        record_event(connection, by, RESUMED, model, resumed.model_dump(mode="json"), announce=True)


def _decisions(state: GuardState) -> dict[str, object]:
    """All but the audit rates, which follow from the checks."""
    return state.model_dump(exclude={"courses": {"__all__": {"concern", "least_audit_rate"}}})


def find_lost_states(connection: Connection) -> dict[GuardKey, GuardState]:
    """The last logged state of each guard that has no row."""
    query = select(events.c.model, events.c.details).filter_by(action=DECIDED)
    logged = {
        (model, details["part"]): details["state"]
        for model, details in connection.execute(query.order_by(events.c.at, events.c.id))
    }
    lost = logged.keys() - read_states(connection).keys()
    return {key: GuardState.model_validate(logged[key]) for key in lost}


def restore_states(connection: Connection, states: Mapping[GuardKey, GuardState]) -> None:
    insert = insert_into(connection.dialect.name, guards).on_conflict_do_nothing()
    for (model, part), state in sorted(states.items()):
        row = {"model": model, "part": part, "state": state.model_dump(mode="json")}
        connection.execute(insert, row)
