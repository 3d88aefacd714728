"""A stream is the traffic of one model version under one policy version, with the same tags."""

import hashlib
from collections.abc import Collection
from functools import cached_property
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict
from sqlalchemy import Connection, Select, func, select

from demur.bundles.bundle import Bundle
from demur.core.assessment import BY_GROUP, Guarantee, ModelIdentity, Referral, Screening, Target
from demur.core.labels import as_key
from demur.core.policy import Budget, Evidence
from demur.core.tags import SEPARATOR, single_tags
from demur.monitor.ledger import tables
from demur.storage.database import insert_into
from demur.tasks import TaskName, open_task
from demur.tasks.task import Answer, Task


class Stream(BaseModel):
    """What reviewing and monitoring need from a bundle, so that they work after it is removed."""

    model_config = ConfigDict(frozen=True)

    task: TaskName
    model: ModelIdentity
    policy: str
    policy_version: str
    calibrated: bool
    classes: tuple[str, ...]
    # The class that "none of these" means, if one takes all that the others do not.
    catch_all: str | None = None
    error_limit: float | None = None
    intensity_range: tuple[float, float] | None
    guarantee: Guarantee | None
    budget: Budget | None = None
    screening: Screening | None = None
    evidence: Evidence | None
    # How often its prediction sets or intervals are to hold the truth.
    coverage: float | None = None
    # When its network was resumed after being in doubt, or else 0.
    since: float = 0
    part: str = ""

    @classmethod
    def of(cls, bundle: Bundle, referral: Referral, since: float = 0, part: str = "") -> "Stream":
        policy = bundle.policies[referral.policy].for_part(part) if referral.calibrated else None
        certified = policy if policy and policy.certified else None
        covering = policy and (policy.sets or policy.intervals)
        return cls(
            task=bundle.manifest.task,
            model=ModelIdentity(name=bundle.name, version=bundle.version),
            policy=referral.policy,
            policy_version=referral.policy_version,
            calibrated=referral.calibrated,
            classes=bundle.manifest.classes,
            catch_all=bundle.manifest.catch_all,
            error_limit=bundle.manifest.error_limit,
            intensity_range=bundle.manifest.intensity_range,
            guarantee=certified.guarantee if certified else None,
            screening=referral.screening,
            budget=certified.budget if certified else None,
            evidence=policy.evidence if policy else None,
            coverage=covering.coverage if covering else None,
            since=since,
            part=part,
        )

    @classmethod
    def stored(cls, description: dict[str, Any]) -> "Stream":
        """A newer Demur may have written fields that this one does not know."""
        return cls.model_validate(description, extra="ignore")

    @property
    def targets(self) -> tuple[Target, ...]:
        """Its limits on error."""
        return self.guarantee.targets if self.guarantee else ()

    @property
    def unit(self) -> Literal["image", "group"]:
        """What the policy's promises count. A study has one entry, and counts as an image."""
        return "group" if self.evidence and self.evidence.unit in BY_GROUP else "image"

    def open_task(self) -> Task:
        return open_task(self.task, self.classes, self.error_limit)

    @cached_property
    def labels(self) -> tuple[str, ...]:
        """The classes that a whole image can have. Other tasks have none."""
        return self.open_task().labels

    def class_of(self, truth: Answer) -> str | None:
        """The key of the classes that a truth names, if it is of that kind."""
        return as_key(truth) if self.labels and truth is not None else None

    @cached_property
    def id(self) -> str:
        parts = [self.model.name, self.model.version, self.policy, self.policy_version]
        parts.append(str(self.calibrated))
        if self.since or self.part:
            parts += [repr(float(self.since)), self.part]
        return hashlib.sha256("/".join(parts).encode()).hexdigest()[:16]


def register(connection: Connection, stream: Stream) -> None:
    """Store its description, which replaces any that said less."""
    insert = insert_into(connection.dialect.name, tables.streams)
    connection.execute(
        insert.on_conflict_do_update(
            index_elements=["id"], set_={"description": insert.excluded.description}
        ),
        {
            "id": stream.id,
            "model": stream.model.name,
            "description": stream.model_dump(mode="json"),
            "purged_until": 0,
            "part": stream.part,
        },
    )


def read_streams(
    connection: Connection,
    ids: Collection[str] | None = None,
    *,
    model: str | None = None,
    within: str = "",
) -> dict[str, Stream]:
    query = streams_within(within).add_columns(tables.streams.c.description)
    if ids is not None:
        query = query.where(tables.streams.c.id.in_(ids))
    if model is not None:
        query = query.where(tables.streams.c.model == model)
    return {row.id: Stream.stored(row.description) for row in connection.execute(query)}


def stream_ids_of(connection: Connection, model: str | None = None, within: str = "") -> list[str]:
    query = streams_within(within)
    return list(connection.scalars(query.filter_by(model=model) if model else query))


def streams_within(part: str) -> Select[str]:
    """A query for the ids of the streams that have all of that part's tags."""
    query, tags = select(tables.streams.c.id), SEPARATOR + tables.streams.c.part + SEPARATOR
    for tag in single_tags([part]):
        # SQLite's LIKE would ignore case.
        query = query.where(func.replace(tags, SEPARATOR + tag + SEPARATOR, "") != tags)
    return query


def read_stream(connection: Connection, stream_id: str) -> Stream:
    return read_streams(connection, [stream_id])[stream_id]
