"""Verdicts, corrections and undos. Each appends to the history, and nothing rewrites it.

A verdict is judged against the model's answer once, when it is given. Every count then reads the
stored result.
"""

import time
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from sqlalchemy import Connection, insert, select, update

from demur.core.errors import ConflictError, ForbiddenError, OptionError
from demur.monitor.ledger.entries import entry_of_case
from demur.monitor.ledger.measures import ACCEPTED, REFERRED, Measure
from demur.monitor.ledger.posting import Posting
from demur.monitor.ledger.streams import read_stream
from demur.monitor.webhooks.outbox import Outbox
from demur.review import added_classes, tables
from demur.review.cases import describe
from demur.review.claims import refuse_if_held, refuse_if_settled, release, seconds_spent
from demur.review.schemas import Action, Change, Verdict
from demur.review.stored_cases import (
    Finding,
    StoredCase,
    StoredEntry,
    attach,
    read_case,
    read_for_review,
    read_history,
    read_truth,
    readers_agree,
    readings,
    recount_backlog,
    replay,
    result_of,
    standing,
)
from demur.tasks import AnyAssessment
from demur.tasks.task import Answer, Task


@dataclass(frozen=True)
class Judged:
    """A verdict that its task has checked, and whether it confirms the model's answer."""

    finding: Finding
    agrees: bool
    # The truth, if it is too large for the finding, which then names it.
    attachment: str | None = None
    covered: bool | None = None
    # The first reader's finding, if it agrees with that.
    confirmed: Finding | None = None


@dataclass(frozen=True)
class ModelAnswer:
    task: Task
    answer: Answer
    # None for an image with no case, of which only the answer is kept.
    reply: AnyAssessment | None = None
    # In a case with two readers: what the first one found, and that truth in full.
    first_reading: tuple[Finding, Answer] | None = None
    catch_all: str | None = None

    @property
    def pixels(self) -> int:
        """Of the pictures that judging decodes, if any."""
        return self.task.pixels_to_judge(self.answer)

    def judge(self, verdict: Verdict) -> Judged:
        task = self.task
        if verdict.outcome == "none_of_these" and self.catch_all:
            # Or a new kind of defect that passed would not count as an escape.
            verdict = Verdict(label=self.catch_all)
        if verdict.outcome != "label":
            covered = None if verdict.outcome == "unusable" else self._covers(None)
            return Judged(Finding(verdict.outcome), agrees=False, covered=covered)
        if getattr(verdict, task.truth_field) is None:
            raise OptionError(
                f"This is a {task.name} model, so a verdict gives '{task.truth_field}'.",
                code="wrong_task",
            )
        truth = task.check_truth(verdict.truth, self.answer)
        stored, attachment = task.split_truth(truth)
        finding = Finding(verdict.outcome, stored)
        agrees, covered = not self.is_wrong(truth), self._covers(truth)
        return Judged(finding, agrees, attachment, covered, self._confirmed_by(truth))

    def _confirmed_by(self, truth: Answer) -> Finding | None:
        """Two readers agree if the second's verdict would pass as an answer under the first's."""
        if self.first_reading is None:
            return None
        finding, first_truth = self.first_reading
        return None if ModelAnswer(self.task, truth).is_wrong(first_truth) else finding

    def _covers(self, truth: Answer) -> bool | None:
        return None if self.reply is None else self.task.covers(self.reply, truth)

    def is_wrong(self, truth: Answer) -> bool:
        """With no truth, no answer fits the image, so any is wrong."""
        pair = np.fromiter([self.answer, truth], dtype=object)
        return truth is None or bool(self.task.is_wrong(pair[:1], pair[1:]).all())


class _Said(NamedTuple):
    """What a request asks for, to compare with the history."""

    finding: Finding
    note: str | None
    reviewer: str
    final: bool = False

    def matches(self, entry: StoredEntry) -> bool:
        return self == (Finding.of(entry), entry.note, entry.reviewer, entry.final)

    def entry(self, connection: Connection, case: StoredCase, action: Action) -> StoredEntry:
        return StoredEntry(
            case.id,
            case.revision + 1,
            action,
            **self.finding._asdict(),
            note=self.note,
            reviewer=self.reviewer,
            at=time.time(),
            opinion_seen=_has_seen_opinion(connection, case.id, self.reviewer),
            final=self.final,
        )


def read_answer(connection: Connection, case_id: str) -> ModelAnswer:
    case = read_case(connection, case_id)
    stream = read_stream(connection, case.stream_id)
    task = added_classes.open_task(connection, stream)
    reply = read_for_review(connection, case_id)
    first_reading = None
    if case.readers > 1 and case.state != "open":
        first = readings(read_history(connection, [case_id])[case_id])[0]
        first_reading = Finding.of(first), read_truth(connection, case_id, task, first.truth)
    return ModelAnswer(task, task.answer_of(reply), reply, first_reading, stream.catch_all)


def give(
    connection: Connection,
    outbox: Outbox,
    case_id: str,
    verdict: Verdict,
    reviewer: str,
    judged: Judged | None = None,
    *,
    final: bool = False,
    readers: int = 1,
) -> StoredCase:
    """`judged` is given if the verdict was judged before the transaction began.

    `readers` is how many must answer the case, if this is the first.
    """
    case = read_case(connection, case_id, lock=True)
    history = read_history(connection, [case_id])[case_id]
    judged = judged or read_answer(connection, case_id).judge(verdict)
    said = _Said(judged.finding, verdict.note or None, reviewer, final)
    verdicts = standing(history)
    waiting = readings(history) if case.state == "disputed" else []
    if any(map(said.matches, [*verdicts[-1:], *waiting])):
        # This verdict already stands, as when a request is sent again.
        release(connection, case_id, reviewer)
        return case
    refuse_if_held(case, reviewer)
    _refuse_if_stale(case, history, verdict, said)
    if not final:
        refuse_if_settled(history, reviewer)
    action: Action = "verdict" if case.state == "open" else "correction"
    if case.state == "disputed" and not case.was_read_by(reviewer):
        action = "second_opinion"
    confirms = None
    if case.readers > 1 and verdicts and reviewer != case.first_reviewer and not final:
        confirms = Finding.of(readings(history)[0]) in (judged.finding, judged.confirmed)
    entry = said.entry(connection, case, action)
    history.append(replace(entry, agrees=judged.agrees, covered=judged.covered, confirms=confirms))
    if judged.attachment:
        attach(connection, case_id, str(entry.truth), judged.attachment)
    after = replay(case if verdicts else replace(case, readers=readers), history)
    return _append(connection, outbox, case, after, history)


def undo(
    connection: Connection,
    outbox: Outbox,
    case_id: str,
    change: Change,
    reviewer: str,
    *,
    lease_seconds: float,
    is_admin: bool,
) -> StoredCase:
    """Take back the verdict that holds.

    The case is then leased to whoever undid it, unless someone else's verdict now closes it.
    """
    case = read_case(connection, case_id, lock=True)
    history = read_history(connection, [case_id])[case_id]
    said = _Said(Finding(), None, reviewer)
    _refuse_if_stale(case, history, change, said)
    verdicts = standing(history)
    if not verdicts:
        raise ConflictError("This case has no verdict to undo.", code="nothing_to_undo")
    if verdicts[-1].reviewer != reviewer and not is_admin:
        raise ForbiddenError("Only its author or an admin can undo a verdict.")
    refuse_if_held(case, reviewer)
    entry = said.entry(connection, case, "undo")
    history.append(entry)
    undone = replay(case, history)
    if undone.state != "closed" or verdicts[-2].reviewer == reviewer:
        undone = replace(undone, held_by=reviewer, held_until=entry.at + lease_seconds)
    return _append(connection, outbox, case, undone, history)


def _append(
    connection: Connection,
    outbox: Outbox,
    before: StoredCase,
    after: StoredCase,
    history: list[StoredEntry],
) -> StoredCase:
    """Store the last entry of the history, and all that follows from it."""
    changed = {name: value for name, value in vars(after).items() if value != vars(before)[name]}
    connection.execute(insert(tables.history), vars(history[-1]))
    connection.execute(update(tables.cases).where(tables.cases.c.id == after.id), changed)
    if outbox.enabled and (before.shows_verdict or after.shows_verdict):
        kind = "case.decided" if after.shows_verdict else "case.reopened"
        outbox.add(connection, kind, describe(connection, [after])[0], after.id)
    _post_to_ledger(connection, after, history, seconds_spent(connection, before, history))
    recount_backlog(connection, [before], [after])
    return after


def _post_to_ledger(
    connection: Connection, case: StoredCase, history: list[StoredEntry], seconds: float | None
) -> None:
    stream, verdicts = read_stream(connection, case.stream_id), standing(history)
    before = entry_of_case(connection, case.id)
    after = replace(
        before,
        state=case.state,
        outcome=case.outcome,
        truth=case.truth,
        result=result_of(case, verdicts),
        covered=verdicts[-1].covered if verdicts else None,
    )
    posting = Posting()
    posting.change(stream, before, after)
    if seconds is not None:
        posting.time_verdict(stream, history[-1].at, seconds)
    if len(history) == 1:
        at = history[0].at
        posting.flow(stream, Measure.ANSWERED, at)
        posting.flow(stream, Measure.WAITED_MS, at, max(0, round(1_000 * (at - case.created_at))))
    for sign, entries in ((-1, history[:-1]), (1, history)):
        agree = readers_agree(entries)
        if agree is not None:
            measure = Measure.READERS_AGREE if agree else Measure.READERS_DIFFER
            posting.flow(
                stream, measure, before.at, sign, REFERRED if before.referred else ACCEPTED
            )
    posting.write(connection)


def _refuse_if_stale(
    case: StoredCase, history: list[StoredEntry], change: Change, said: _Said
) -> None:
    """Refuse a request whose sender has not seen the latest change to the case.

    Without a revision that cannot be known in general. But a request that is already in the
    history may be a late retry, and so must not reverse what someone else has done since.
    """
    last = history[-1] if history else None
    if change.revision is not None:
        stale = change.revision != case.revision
    else:
        stale = bool(last and last.reviewer != said.reviewer and any(map(said.matches, history)))
    if stale:
        done = "changed" if last and last.action == "undo" else "answered"
        by = f"Already {done} by {last.reviewer}. " if last else ""
        raise ConflictError(f"{by}This case is at revision {case.revision}.", code="stale_revision")


def _has_seen_opinion(connection: Connection, case_id: str, reviewer: str) -> bool:
    seen = tables.opinions_seen
    query = select(seen).where(seen.c.case_id == case_id, seen.c.reviewer == reviewer)
    return connection.execute(query).first() is not None
