"""A stream is the traffic of one model version under one policy version."""

import hashlib
from collections.abc import Collection
from functools import cached_property
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict
from sqlalchemy import Connection, select

from demur.bundles.bundle import Bundle
from demur.monitor import tables
from demur.schemas.assessment import Guarantee, ModelIdentity, Referral, Screening
from demur.schemas.policy import Budget, Evidence
from demur.schemas.tasks import TaskName
from demur.storage.database import insert_into
from demur.tasks import open_task
from demur.tasks.task import Task


class Stream(BaseModel):
    """What reviewing and monitoring need from a bundle, so that they work after it is removed."""

    model_config = ConfigDict(frozen=True)

    task: TaskName
    model: ModelIdentity
    policy: str
    policy_version: str
    calibrated: bool
    classes: tuple[str, ...]
    error_limit: float | None = None
    intensity_range: tuple[float, float] | None
    guarantee: Guarantee | None
    budget: Budget | None = None
    screening: Screening | None = None
    evidence: Evidence | None

    @classmethod
    def of(cls, bundle: Bundle, referral: Referral) -> "Stream":
        policy = bundle.policies[referral.policy] if referral.calibrated else None
        return cls(
            task=bundle.manifest.task,
            model=ModelIdentity(name=bundle.name, version=bundle.version),
            policy=referral.policy,
            policy_version=referral.policy_version,
            calibrated=referral.calibrated,
            classes=bundle.manifest.classes,
            error_limit=bundle.manifest.error_limit,
            intensity_range=bundle.manifest.intensity_range,
            guarantee=referral.guarantee,
            screening=referral.screening,
            budget=policy.budget if policy and policy.certified else None,
            evidence=policy.evidence if policy else None,
        )

    @classmethod
    def stored(cls, description: dict[str, Any]) -> "Stream":
        """A newer Demur may have written fields that this one does not know."""
        return cls.model_validate(description, extra="ignore")

    @property
    def unit(self) -> Literal["image", "group"]:
        """What the policy's promises are about."""
        return self.evidence.unit if self.evidence else "image"

    def open_task(self) -> Task:
        return open_task(self.task, self.classes, self.error_limit)

    @cached_property
    def labels(self) -> tuple[str, ...]:
        """The classes that a whole image can have. Other tasks have none."""
        return self.classes if self.open_task().form.answers_a_class else ()

    def shares_truths_with(self, task: str, classes: tuple[str, ...]) -> bool:
        """Whether its verdicts mean the same to such a model. A mask holds numbers, not names."""
        return task == self.task and (bool(self.labels) or classes == self.classes)

    @cached_property
    def id(self) -> str:
        parts = (self.model.name, self.model.version, self.policy, self.policy_version)
        return hashlib.sha256("/".join([*parts, str(self.calibrated)]).encode()).hexdigest()[:16]


def register(connection: Connection, stream: Stream) -> None:
    statement = insert_into(connection.dialect.name, tables.streams)
    connection.execute(
        # A description from schema 0001 lacks the budget.
        statement.on_conflict_do_update(
            index_elements=["id"],
            set_={"description": statement.excluded.description},
            where=tables.streams.c.description["budget"].as_string().is_(None),
        )
        if stream.budget
        else statement.on_conflict_do_nothing(),
        {
            "id": stream.id,
            "model": stream.model.name,
            "description": stream.model_dump(mode="json"),
            "purged_until": 0,
        },
    )


def read_streams(connection: Connection, ids: Collection[str] | None = None) -> dict[str, Stream]:
    query = select(tables.streams.c.id, tables.streams.c.description)
    if ids is not None:
        query = query.where(tables.streams.c.id.in_(ids))
    return {row.id: Stream.stored(row.description) for row in connection.execute(query)}


def read_stream(connection: Connection, stream_id: str) -> Stream:
    return read_streams(connection, [stream_id])[stream_id]
