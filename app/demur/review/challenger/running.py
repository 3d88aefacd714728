"""Running challengers on sampled cases, which are stored anyway, well after their replies.

The work waits while the service is busy and then goes on in order of arrival. So load decides only
when a case is compared, and never which. Whether an answer was wrong is stored as verdicts come and
change, since comparing thousands of masks would take too long for a page.
"""

import json
import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from sqlalchemy import Connection, Row, func, select, update

from demur.core.errors import DemurError, ImageError, LimitError, StorageError
from demur.core.settings import Settings
from demur.images.studies import files_in
from demur.models.discovery import find_folders
from demur.models.loading import open_predictor
from demur.models.predictor import Predictor
from demur.models.studies import assess_study
from demur.monitor.ledger.streams import read_stream
from demur.monitor.ledger.tables import ledger
from demur.review.challenger.comparison import first_opinions
from demur.review.challenger.trial import MOST_CASES, ChallengerTrial
from demur.review.stored_cases import read_for_review, read_truth
from demur.review.tables import cases, originals, shadow_answers
from demur.review.verdicts import ModelAnswer
from demur.storage.database import Database, insert_into
from demur.storage.deadlines import within
from demur.tasks import AnyAssessment

CASES_AT_ONCE = 32
QUIET_SECONDS = 1
PAUSE_SECONDS = 60
# How long after it came a case may still be committed, by any replica's clock.
LATEST_COMMIT_SECONDS = 300

log = logging.getLogger("demur")
# Of a row of `shadow_answers`.
Columns = dict[str, object]
# The case's revision, and whether the answer was wrong by it. None if that is not known.
Judgement = tuple[int, bool | None]


class Challengers:
    """Every challenger of a store. `is_busy` says whether callers are waiting."""

    def __init__(self, settings: Settings, database: Database, is_busy: Callable[[], bool]) -> None:
        self._settings, self._database, self._is_busy = settings, database, is_busy
        self._runners: dict[str, _Runner] = {}
        self._paused_until: dict[str, float] = {}
        self.stopping = threading.Event()

    def run(self) -> None:
        progressed = False
        while not self.stopping.wait(0 if progressed else self._settings.reload_seconds or 2):
            try:
                folders = find_folders(self._settings)
            except (DemurError, OSError):
                folders = {}  # The store's volume has dropped out.
            self._runners = {name: each for name, each in self._runners.items() if name in folders}
            progressed = sum(self._step(name, folder) for name, folder in folders.items()) > 0

    def _step(self, name: str, folder: Path) -> bool:
        """Answer a few cases for the name's challenger, and return whether there were any."""
        runner = self._runners.pop(name, None)
        if time.monotonic() < self._paused_until.get(name, 0):
            return False
        try:
            trial = ChallengerTrial.of(folder)
            if trial is None or trial.obstacle:
                return False
            if runner is None or runner.trial.id != trial.id:
                runner = _Runner(trial, self._settings, self._database)
            self._runners[name] = runner
            return runner.step(self._wait_for_quiet)
        except StorageError:
            return False  # The service reports an outage of its own accord.
        except Exception as error:
            unexpected = not isinstance(error, DemurError)
            log.error("The challenger of '%s' cannot run: %s", name, error, exc_info=unexpected)
            self._paused_until[name] = time.monotonic() + PAUSE_SECONDS
            return False

    def _wait_for_quiet(self) -> bool:
        """Whether a moment without requests came soon."""
        deadline = time.monotonic() + QUIET_SECONDS
        while self._is_busy():
            if self.stopping.wait(0.01) or time.monotonic() > deadline:
                return False
        return not self.stopping.is_set()


class _Runner:
    def __init__(self, trial: ChallengerTrial, settings: Settings, database: Database) -> None:
        self.trial, self._database = trial, database
        self._settings = settings.model_copy(update={"threads": 1})
        self._predictor: Predictor | None = None
        self._done_until = trial.since
        self._ended = False

    def step(self, wait_for_quiet: Callable[[], bool]) -> bool:
        answered, judged = self._answer_some(wait_for_quiet), self._judge_some(wait_for_quiet)
        return answered or judged

    def _judge_some(self, wait_for_quiet: Callable[[], bool]) -> bool:
        seconds, judgements = self._settings.database_seconds, {}
        with within(seconds), self._database.reading() as connection:
            due = _due_for_judging(connection, self.trial.id, CASES_AT_ONCE)
        for case_id in due:
            if not wait_for_quiet():
                break
            with within(seconds), self._database.reading() as connection:
                judgement = _judge(connection, self.trial.id, case_id)
                if judgement:
                    judgements[case_id] = judgement
        if judgements:
            with within(seconds), self._database.writing() as connection:
                _store_judgements(connection, self.trial.id, judgements)
        return bool(judgements)

    def _answer_some(self, wait_for_quiet: Callable[[], bool]) -> bool:
        if self._ended or not wait_for_quiet():
            return False
        seconds, answers = self._settings.database_seconds, {}
        with within(seconds), self._database.reading() as connection:
            waiting = self._waiting(connection)
        for case_id, (policy, part) in waiting.items():
            if not wait_for_quiet():
                break
            if self._predictor is None:
                self._predictor = open_predictor(self.trial.challenger, self._settings)
            with within(seconds), self._database.reading() as connection:
                image = connection.scalar(select(originals.c.image).filter_by(case_id=case_id))
                if image is None:
                    continue
                served = read_for_review(connection, case_id)
            answers[case_id] = _answer(self._predictor, policy, part, image, served)
        if answers:
            with within(seconds), self._database.writing() as connection:
                self._store(connection, answers)
        return bool(answers)

    def _waiting(self, connection: Connection) -> dict[str, tuple[str, str]]:
        """The oldest cases without an answer, each with the challenger's policy, and its part."""
        trial, streams = self.trial, self.trial.streams(connection)
        query = trial.sample(list(streams)).where(
            ledger.c.at >= self._done_until,
            cases.c.id.is_not(None),
            shadow_answers.c.case_id.is_(None),
        )
        rows = connection.execute(query.limit(CASES_AT_ONCE)).all()
        self._done_until = (rows[0].at if rows else time.time()) - LATEST_COMMIT_SECONDS
        if rows:
            answered = select(func.count()).where(shadow_answers.c.trial == trial.id)
            self._ended = connection.execute(answered).scalar_one() >= MOST_CASES
        waiting = {}
        for row in rows:
            stream = streams[row.stream_id]
            policy = trial.policy_for(stream)
            if policy:
                waiting[row.case_id] = policy, stream.part
        return waiting

    def _store(self, connection: Connection, answers: dict[str, Columns]) -> None:
        """Another replica may have answered a case meanwhile, or an admin deleted it."""
        present = select(cases.c.id).where(cases.c.id.in_(answers)).order_by(cases.c.id)
        rows = [
            {"case_id": case_id, "trial": self.trial.id, "judged_revision": 0} | answers[case_id]
            for case_id in connection.scalars(present.with_for_update(read=True, key_share=True))
        ]
        if rows:
            statement = insert_into(connection.dialect.name, shadow_answers)
            connection.execute(statement.on_conflict_do_nothing(), rows)


def _answer(
    predictor: Predictor, policy: str, part: str, image: bytes, served: AnyAssessment
) -> Columns:
    """An image that it cannot read would need a person too."""
    answer = None
    with suppress(ImageError, LimitError):
        files = files_in(image, len(served.images or ()))
        stored = [predictor.input.read_case(file, served, predictor.limits) for file in files]
        samples, extras = predictor.input.samples_in_a_case, predictor.task.for_review
        if served.images:
            (reply,) = filter(None, assess_study(predictor, stored, policy, samples, extras, part))
        else:
            (reply,) = predictor.assess(stored, policy, samples, include=extras, tags=part)
        answer = None if _policy_refers(reply) else reply.answer
    return {
        "accepted": answer is not None,
        "alike": answer == (None if _policy_refers(served) else served.answer),
        "answer": None if answer is None else json.dumps(answer),
    }


def _policy_refers(reply: AnyAssessment) -> bool:
    """Versions are compared by what their policies decide, as if neither were held."""
    return any(reason != "held" for reason in reply.referral.reasons)


def _due_for_judging(connection: Connection, trial_id: str, limit: int) -> list[str]:
    """The cases that the challenger accepted, and whose verdict has changed since it was judged."""
    query = (
        select(cases.c.id)
        .join_from(shadow_answers, cases)
        .where(
            shadow_answers.c.trial == trial_id,
            shadow_answers.c.accepted,
            shadow_answers.c.judged_revision != cases.c.revision,
        )
    )
    return list(connection.scalars(query.limit(limit)))


def _judge(connection: Connection, trial_id: str, case_id: str) -> Judgement | None:
    """None if the case has been deleted."""
    query = select(cases, shadow_answers.c.answer).join_from(shadow_answers, cases)
    query = query.where(shadow_answers.c.trial == trial_id, cases.c.id == case_id)
    case = connection.execute(query).first()
    return None if case is None else (case.revision, _was_wrong(connection, case))


def _was_wrong(connection: Connection, case: Row[Any]) -> bool | None:
    if case.state == "open":
        return None
    stream, answer = read_stream(connection, case.stream_id), json.loads(case.answer)
    answer = tuple(answer) if isinstance(answer, list) else answer
    verdict = first_opinions(connection, [case.id]).get(case.id, case)
    truth = read_truth(connection, case.id, stream.open_task(), verdict.truth)
    if truth is None and stream.open_task().picks_one_label and answer not in stream.labels:
        return None  # The reviewer was not offered this class.
    return ModelAnswer(stream.open_task(), answer).is_wrong(truth)


def _store_judgements(
    connection: Connection, trial_id: str, judgements: dict[str, Judgement]
) -> None:
    for case_id, (revision, wrong) in sorted(judgements.items()):
        this = update(shadow_answers).filter_by(case_id=case_id, trial=trial_id)
        connection.execute(this.values(judged_revision=revision, wrong=wrong))
