"""Turning assessed images into cases, counts and receipts, within one transaction."""

import json
import random
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime

from pydantic import TypeAdapter
from sqlalchemy import Connection, insert, select

from demur.errors import OptionError
from demur.monitor.drift import Observation
from demur.monitor.streams import Stream
from demur.monitor.tallies import Hourly
from demur.monitor.traffic import Answer, SeenImage
from demur.monitor.trials import GroupImage
from demur.review import tables
from demur.review.attachments import FOR_REVIEW, attach
from demur.review.case_state import StoredCase
from demur.review.counts import CountChanges
from demur.review.ranking import doubt_of, predicted_class, worth_of
from demur.review.teaching import is_kept_apart
from demur.schemas.replies import AnyAssessment
from demur.schemas.scores import Scores
from demur.storage.database import insert_into
from demur.storage.schema import new_id

RECENT_CASES = 256
GIVEN_DRAWS = "given_draws"
_ASSESSMENTS = TypeAdapter(list[AnyAssessment])
_INSERT_CASES, _INSERT_ORIGINALS = insert(tables.cases), insert(tables.originals)
_RECENT = (
    select(tables.cases.c.audit, tables.cases.c.doubt)
    .order_by(tables.cases.c.id.desc())
    .limit(RECENT_CASES)
)


@dataclass(frozen=True)
class Arrival:
    """One assessed image. It has a case and the file's bytes only if a person is to see it."""

    stream: Stream
    assessment: AnyAssessment
    group: str | None
    lottery: float
    audit_rate: float
    answer: Answer
    case: StoredCase | None = None
    image: bytes = b""
    # The assessment as JSON, if a reviewer needs extras of it.
    for_review: str = ""
    # What a model that runs elsewhere sent.
    scores: Scores | None = None

    @property
    def counted_group(self) -> str | None:
        """Its group, if the policy's promises are about groups."""
        return self.group if self.stream.unit == "group" else None


@dataclass(frozen=True)
class Receipt:
    """Digests of a caller's Idempotency-Key, and of the request that it came with."""

    key: str
    fingerprint: str


@dataclass(frozen=True)
class Submission:
    """The images of one request: all of them are stored, or none."""

    arrivals: Sequence[Arrival]
    receipt: Receipt | None = None
    # The extras that the caller asked for. A receipt keeps no others.
    include: frozenset[str] = frozenset()

    @property
    def observations(self) -> list[SeenImage]:
        """What the monitor needs to know of each image."""
        now, found = datetime.fromtimestamp(time.time(), UTC), []
        for arrival in self.arrivals:
            assessment, sampled = arrival.assessment, arrival.lottery < arrival.audit_rate
            seen = Observation(now, assessment.referral.refer, assessment.referral.value)
            group, answer = arrival.counted_group, arrival.answer
            found.append(SeenImage(assessment.id, arrival.stream, seen, group, sampled, answer))
        return found

    @property
    def assessments(self) -> list[AnyAssessment]:
        return [arrival.assessment for arrival in self.arrivals]


def arrive(
    stream: Stream,
    assessment: AnyAssessment,
    read_image: Callable[[], bytes],
    *,
    audit_rate: float,
    lottery: float,
    file_name: str | None = None,
    reference: str | None = None,
    group: str | None = None,
) -> Arrival:
    referral, predicted = assessment.referral, predicted_class(assessment)
    if not referral.refer and lottery >= audit_rate:
        answer = Answer(None, predicted, reference, group, json.dumps(assessment.answer))
        return Arrival(stream, assessment, group, lottery, audit_rate, answer)
    case = StoredCase(
        id=new_id(),
        stream_id=stream.id,
        model=stream.model.name,
        created_at=time.time(),
        audit=not referral.refer,
        lottery=lottery,
        audit_rate=audit_rate,
        doubt=doubt_of(assessment),
        predicted=predicted,
        reference=reference,
        group_name=group,
        file_name=file_name,
        worth=None if is_kept_apart(assessment, lottery, audit_rate) else worth_of(assessment),
    )
    queued = assessment.model_copy(
        update={"referral": referral.model_copy(update={"case": case.id})}
    )
    extras = stream.open_task().for_review
    for_review = queued.only(extras).model_dump_json() if extras else ""
    # A case has its own reference and group, which must go when it is deleted.
    answer = Answer(case.id)
    return Arrival(
        stream, queued, group, lottery, audit_rate, answer, case, read_image(), for_review
    )


def store(
    connection: Connection, submissions: Sequence[Submission]
) -> list[list[AnyAssessment] | OptionError | None]:
    """For each submission: None if it was stored now; for a retry, the first reply or an error."""
    earlier = _take_receipts(connection, submissions)
    arrivals = [
        arrival
        for submission, reply in zip(submissions, earlier, strict=True)
        if reply is None
        for arrival in submission.arrivals
    ]
    changes, now = CountChanges(), time.time()
    cases = _disguise_audits(connection, [arrival.case for arrival in arrivals if arrival.case])
    if cases:
        connection.execute(_INSERT_CASES, [vars(case) for case in cases])
        connection.execute(_INSERT_ORIGINALS, [_original(a) for a in arrivals if a.case])
    for case in cases:
        changes.opened(case)
    for arrival in arrivals:
        if arrival.case and arrival.for_review:
            attach(connection, arrival.case.id, FOR_REVIEW, arrival.for_review)
        if (group := arrival.counted_group) is not None:
            changes.trials.image_joined(arrival.stream.id, group, _group_image(arrival, now))
        if arrival.case is None:
            changes.tallies.hourly(arrival.stream.id, Hourly.ACCEPTED, now)
            if arrival.group is not None:
                label = predicted_class(arrival.assessment)
                changes.accepted_in_group(arrival.group, arrival.stream.model.name, label)
    changes.write(connection)
    return earlier


def _group_image(arrival: Arrival, now: float) -> GroupImage:
    referral = arrival.assessment.referral
    return GroupImage(
        id=arrival.assessment.id,
        at=now,
        lottery=arrival.lottery,
        audit_rate=arrival.audit_rate,
        referred=referral.refer,
        case_id=referral.case,
    )


def _original(arrival: Arrival) -> dict[str, object]:
    text = arrival.assessment.only(()).model_dump_json()
    if arrival.scores and arrival.scores.draws:
        # Demur cannot make these draws again, and retraining needs them.
        text = json.dumps(json.loads(text) | {GIVEN_DRAWS: arrival.scores.draws.model_dump()})
    return {"case_id": arrival.assessment.referral.case, "assessment": text, "image": arrival.image}


def _disguise_audits(connection: Connection, cases: list[StoredCase]) -> list[StoredCase]:
    """Give each audit the doubt of a random recent referral, so that it has a place among them.

    With its own low score, "most doubtful first" would never reach it.
    """
    if not any(case.audit for case in cases):
        return cases
    doubts = [row.doubt for row in connection.execute(_RECENT) if not row.audit]
    doubts += [case.doubt for case in cases if not case.audit]
    return [
        replace(case, doubt=random.choice(doubts) if doubts else random.uniform(0.5, 1))
        if case.audit
        else case
        for case in cases
    ]


def _take_receipts(
    connection: Connection, submissions: Sequence[Submission]
) -> list[list[AnyAssessment] | OptionError | None]:
    receipts = tables.receipts
    first: dict[str, Submission] = {}
    rows = {}
    for submission in submissions:
        if (receipt := submission.receipt) and receipt.key not in first:
            first[receipt.key] = submission
            sent = [reply.only(submission.include) for reply in submission.assessments]
            rows[receipt.key] = vars(receipt) | {
                "created_at": time.time(),
                "assessments": _ASSESSMENTS.dump_json(sent).decode(),
            }
    if not rows:
        return [None] * len(submissions)
    # A replica that is storing the same key makes this wait for it, and then do nothing.
    statement = insert_into(connection.dialect.name, receipts).on_conflict_do_nothing()
    in_order = [rows[key] for key in sorted(rows)]
    taken = set(connection.scalars(statement.returning(receipts.c.key), in_order))
    replies: list[list[AnyAssessment] | OptionError | None] = []
    for submission in submissions:
        receipt = submission.receipt
        if receipt is None or (receipt.key in taken and first[receipt.key] is submission):
            replies.append(None)
            continue
        kept = connection.execute(select(receipts).where(receipts.c.key == receipt.key)).one()
        replies.append(
            _ASSESSMENTS.validate_json(kept.assessments)
            if kept.fingerprint == receipt.fingerprint
            else OptionError(
                "This Idempotency-Key came with other images or options before; use a new one.",
                code="idempotency_key_reused",
            )
        )
    return replies
