"""Which cases a challenger is tried on, and under which of its policies."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from sqlalchemy import Connection, Select, select

from demur.bundles.bundle import Bundle
from demur.bundles.manifest import short_hash
from demur.models.version_record import Record, has_versions, open_version
from demur.monitor.ledger.streams import Stream, read_streams
from demur.monitor.ledger.tables import SAMPLED, ledger, streams
from demur.review.tables import cases, shadow_answers
from demur.runtime.inputs import input_of

# A trial ends after these, which bounds the work and the time to compare.
MOST_CASES = 20_000


@dataclass(frozen=True)
class ChallengerTrial:
    in_service: Bundle
    challenger: Bundle
    # The challenger may have learned from the cases before this time.
    since: float

    @classmethod
    def of(cls, home: Path) -> "ChallengerTrial | None":
        """The trial in a name's folder, if it has a challenger."""
        record = Record.read(home) if has_versions(home) else None
        if record is None or record.challenger is None:
            return None
        return cls(
            open_version(home, record.in_service.number),
            open_version(home, record.challenger),
            record.numbered(record.challenger).added_at.timestamp(),
        )

    @cached_property
    def id(self) -> str:
        return short_hash([self.in_service.identity, self.challenger.identity, self.since])

    @property
    def obstacle(self) -> str | None:
        """Why the challenger cannot be tried on stored cases, if it cannot."""
        old, new = self.in_service.manifest, self.challenger.manifest
        if old.task != new.task:
            return f"One version is for {old.task} and the other for {new.task}."
        if not self.challenger.task.shares_truths_with(self.in_service.task):
            return (
                "The versions have different classes, so a verdict on one cannot judge the other."
            )
        if input_of(self.in_service).kind != input_of(self.challenger).kind:
            return "One version takes images and the other takes scores."
        if input_of(self.challenger).samples_in_a_case is None:
            return None
        if set(old.classes) != set(new.classes):
            return "Callers send no scores for the challenger's classes."
        if self._needs_draws(self.challenger.default_policy):
            return "The challenger's policy needs the callers' draws, and a case keeps their mean."
        return None

    def _needs_draws(self, policy: str) -> bool:
        score = self.challenger.policies[policy].score
        return self.challenger.task.scores[score].needs_draws

    def policy_for(self, stream: Stream) -> str | None:
        """The challenger's policy that these callers would get, if they are part of the trial."""
        old, new = self.in_service, self.challenger
        if (
            stream.model.name != old.name
            or stream.policy_version != old.policy_versions.get(stream.policy)
            or not (stream.calibrated or old.policies[stream.policy].rule == "none")
        ):
            return None
        name = new.default_policy if stream.policy == old.default_policy else stream.policy
        if name not in new.policies:
            return None
        lacks_draws = input_of(new).samples_in_a_case is not None
        return None if lacks_draws and self._needs_draws(name) else name

    def streams(self, connection: Connection) -> dict[str, Stream]:
        found = read_streams(connection).items()
        return {key: stream for key, stream in found if self.policy_for(stream)}

    def sample(self, stream_ids: list[str]) -> Select[Any]:
        """The trial's entries in order of arrival, with what the challenger did with them so far.

        One whose case was deleted stays among them, so that deleting cannot favour either version.
        """
        answer = (shadow_answers.c.case_id == cases.c.id) & (shadow_answers.c.trial == self.id)
        with_case = ledger.join(streams, streams.c.id == ledger.c.stream_id).outerjoin(
            cases, cases.c.id == ledger.c.case_id
        )
        return (
            select(*ledger.c["case_id", "stream_id", "at", "group_name", "referred", "result"])
            .add_columns(cases.c.revision)
            .add_columns(*shadow_answers.c["accepted", "alike", "judged_revision", "wrong"])
            .select_from(with_case.outerjoin(shadow_answers, answer))
            .where(SAMPLED, ledger.c.stream_id.in_(stream_ids), ledger.c.at >= self.since)
            .where(ledger.c.at > streams.c.purged_until)
            .order_by(ledger.c.at, ledger.c.case_id)
        )
