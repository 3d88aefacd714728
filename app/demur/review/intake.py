"""Turning assessed images into cases, counts and receipts, within one transaction."""

import hashlib
import json
import random
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import repeat

from pydantic import TypeAdapter
from sqlalchemy import Connection, insert, select

from demur.core.assessment import Guard
from demur.core.errors import OptionError
from demur.core.given_scores import Scores
from demur.core.settings import Settings
from demur.images.studies import files_in
from demur.monitor.ledger.entries import LedgerEntry
from demur.monitor.ledger.fair_sample import MOST_KEPT_APART
from demur.monitor.ledger.posting import Posting
from demur.monitor.ledger.streams import Stream
from demur.monitor.traffic import SeenImage
from demur.review import tables
from demur.review.stored_cases import FOR_REVIEW, StoredCase, attach, recount_backlog
from demur.storage.database import insert_into
from demur.storage.schema import new_id
from demur.tasks import AnyAssessment, task_of

RECENT_CASES = 256
GIVEN_DRAWS = "given_draws"
# The key stays, so that a late retry cannot bring an erased image back.
ERASED_RECEIPT = {"fingerprint": "erased", "assessments": "[]"}
_ASSESSMENTS = TypeAdapter(list[AnyAssessment])
_INSERT_CASES, _INSERT_ORIGINALS = insert(tables.cases), insert(tables.originals)
_RECENT = (
    select(tables.cases.c.audit, tables.cases.c.doubt)
    .order_by(tables.cases.c.id.desc())
    .limit(RECENT_CASES)
)


@dataclass(frozen=True)
class ForReview:
    """What a reviewer would need of an image."""

    file_name: str | None
    # As JSON: without its extras, and with those that a reviewer needs, if there are any.
    assessment: str
    for_review: str
    image: bytes


@dataclass(frozen=True)
class AnsweredImage:
    """One assessed image."""

    stream: Stream
    assessment: AnyAssessment
    entry: LedgerEntry
    # Whether the ledger is to keep the entry, and not only count it.
    keep: bool
    case: StoredCase | None = None
    # Set for a case, and for an accepted image that is kept in case of a hold.
    original: ForReview | None = None

    @property
    def size(self) -> int:
        size = len(self.original.image) + len(self.original.for_review) if self.original else 0
        return size + len(str(self.entry.answer))


@dataclass(frozen=True)
class Receipt:
    """Digests of a caller's Idempotency-Key, and of the request that it came with."""

    key: str
    fingerprint: str


@dataclass(frozen=True)
class Submission:
    """The images of one request: all of them are stored, or none."""

    images: Sequence[AnsweredImage]
    receipt: Receipt | None = None
    # The extras that the caller asked for. A receipt keeps no others.
    include: frozenset[str] = frozenset()

    @property
    def observations(self) -> list[SeenImage]:
        """What the monitor needs to know of each image."""
        return [SeenImage(each.stream, replace(each.entry, answer=None)) for each in self.images]

    @property
    def assessments(self) -> list[AnyAssessment]:
        return [image.assessment for image in self.images]


def prepare(
    stream: Stream,
    assessment: AnyAssessment,
    read_image: Callable[[], bytes],
    settings: Settings,
    *,
    lottery: float,
    file_name: str | None = None,
    reference: str | None = None,
    group: str | None = None,
    scores: Scores | None = None,
) -> AnsweredImage:
    """Return what is to be stored of an image, which is a case if it is referred or audited.

    `scores` are what a model that runs elsewhere sent.
    """
    referral, task = assessment.referral, stream.open_task()
    guard = referral.guard or Guard(state="normal", audit_rate=settings.audit_rate)
    reasons = [reason for reason in referral.reasons if reason != "held"]
    # While people see every image, half of them are set aside to certify the next version.
    refers_all = guard.state == "held" or "uncertified" in reasons
    audit_rate = 1 if refers_all else guard.audit_rate
    case_id = new_id() if referral.refer or lottery < audit_rate else None
    image, answer = read_image(), assessment.answer
    files = files_in(image, len(assessment.images or ())) if image else []
    keep = bool(case_id or settings.label_days or settings.keep_image_hours)
    entry = LedgerEntry(
        id=assessment.id,
        stream_id=stream.id,
        model=stream.model.name,
        at=time.time(),
        referred=bool(reasons),
        held="held" in referral.reasons,
        lottery=lottery,
        audit_rate=audit_rate,
        sample_rate=settings.audit_rate,
        kept_apart=lottery < min(1 if refers_all else settings.audit_rate, MOST_KEPT_APART),
        score=referral.value,
        probability=task.second_probability(assessment),
        predicted=task.predicted_class(assessment),
        reference=reference,
        group_name=group,
        case_id=case_id,
        state="open" if case_id else "unseen",
        reasons=",".join(reasons),
        guard=guard.state,
        threshold=referral.threshold,
        said=None if answer is None else task.split_truth(answer)[0],
        image_hashes=",".join(hashlib.sha256(file).hexdigest() for file in files) or None,
        answer=answer if keep and not case_id else None,
    )
    if case_id:
        queued = referral.model_copy(update={"case": case_id})
        assessment = assessment.model_copy(update={"referral": queued})
    elif not settings.keep_image_hours:
        return AnsweredImage(stream, assessment, entry, keep)
    original = _for_review(stream, assessment, file_name, image, scores)
    case = new_case(case_id, entry, assessment, file_name) if case_id else None
    return AnsweredImage(stream, assessment, entry, True, case, original)


def new_case(
    case_id: str, entry: LedgerEntry, assessment: AnyAssessment, file_name: str | None
) -> StoredCase:
    task = task_of(assessment)
    return StoredCase(
        id=case_id,
        stream_id=entry.stream_id,
        model=entry.model,
        created_at=entry.at,
        audit=entry.went_out_alone,
        lottery=entry.lottery,
        doubt=task.doubt(assessment),
        predicted=entry.predicted,
        reference=entry.reference,
        group_name=entry.group_name,
        file_name=file_name,
        study_size=len(assessment.images or ()),
        worth=None if entry.kept_apart else task.worth(assessment),
    )


def _for_review(
    stream: Stream,
    assessment: AnyAssessment,
    file_name: str | None,
    image: bytes,
    scores: Scores | None,
) -> ForReview:
    text, extras = assessment.only(()).model_dump_json(), stream.open_task().for_review
    if scores and scores.draws:
        # Demur cannot make these draws again, and retraining needs them.
        text = json.dumps(json.loads(text) | {GIVEN_DRAWS: scores.draws.model_dump()})
    for_review = assessment.only(extras).model_dump_json() if extras else ""
    return ForReview(file_name, text, for_review, image)


def store(
    connection: Connection, submissions: Sequence[Submission]
) -> list[list[AnyAssessment] | OptionError | None]:
    """For each submission: None if it was stored now; for a retry, the first reply or an error."""
    earlier = _take_receipts(connection, submissions)
    posting, cases, originals, kept = Posting(), [], [], []
    for submission, reply in zip(submissions, earlier, strict=True):
        for image in submission.images if reply is None else ():
            entry = image.entry
            if submission.receipt:
                entry = replace(entry, receipt=submission.receipt.key)
            posting.add(image.stream, entry, keep=image.keep)
            if image.case and image.original:
                cases.append(image.case)
                originals.append(image.original)
            elif image.original and image.original.image:
                place = {"entry_id": entry.id, "model": entry.model, "at": entry.at}
                kept.append(place | vars(image.original))
    if kept:
        connection.execute(insert(tables.kept_images), kept)
    open_cases(connection, _disguise_audits(connection, cases), originals, posting)
    return earlier


def open_cases(
    connection: Connection,
    cases: Sequence[StoredCase],
    originals: Sequence[ForReview],
    posting: Posting,
) -> None:
    """Store cases together with their changes to the ledger."""
    rows = [
        {"case_id": case.id, "assessment": original.assessment, "image": original.image}
        for case, original in zip(cases, originals, strict=True)
    ]
    if cases:
        connection.execute(_INSERT_CASES, [vars(case) for case in cases])
        connection.execute(_INSERT_ORIGINALS, rows)
    for case, original in zip(cases, originals, strict=True):
        if original.for_review:
            attach(connection, case.id, FOR_REVIEW, original.for_review)
    posting.write(connection)
    recount_backlog(connection, [], cases)


def _disguise_audits(connection: Connection, cases: list[StoredCase]) -> list[StoredCase]:
    """Give each audit the doubt of a random recent referral, so that it has a place among them.

    With its own low score, "most doubtful first" would never reach it.
    """
    if not any(case.audit for case in cases):
        return cases
    doubts = [row.doubt for row in connection.execute(_RECENT) if not row.audit]
    doubts += [case.doubt for case in cases if not case.audit]

    def disguised(audit: StoredCase) -> StoredCase:
        return replace(audit, doubt=random.choice(doubts) if doubts else random.uniform(0.5, 1))

    return [disguised(case) if case.audit else case for case in cases]


def _take_receipts(
    connection: Connection, submissions: Sequence[Submission]
) -> list[list[AnyAssessment] | OptionError | None]:
    """Store the new receipts, and return what `store` does."""
    receipts = tables.receipts
    first: dict[str, Submission] = {}
    rows = {}
    for submission in submissions:
        receipt = submission.receipt
        if receipt and receipt.key not in first:
            first[receipt.key] = submission
            # A receipt may outlive the entry by which erasing finds it, so it holds no name.
            sent = [
                reply.only(submission.include).with_file_names(repeat(None))
                for reply in submission.assessments
            ]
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
        if kept.fingerprint == receipt.fingerprint:
            replies.append(_ASSESSMENTS.validate_json(kept.assessments))
        elif kept.fingerprint == ERASED_RECEIPT["fingerprint"]:
            message = "This request was answered before, and an answer of it has been erased."
            replies.append(OptionError(message, code="answer_erased"))
        else:
            message = (
                "This Idempotency-Key came with other images or options before; use a new one."
            )
            replies.append(OptionError(message, code="idempotency_key_reused"))
    return replies
