"""Sending each image or study once, and writing what comes of it.

One request at a time is noted in the journal, with its Idempotency-Key, before it leaves. Until
it has its result, nothing else is sent.
"""

import json
import time
import uuid
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from typing import Any

from demur.client import Client
from demur.client.plans import Options
from demur.core.errors import DemurError, ImageError, LimitError, ServiceError
from demur.watch.journal import Hashed, Journal, Outcome
from demur.watch.pictures import Picture, Reading, sha256
from demur.watch.results import Result, Results, of_case, of_error, of_record, of_reply
from demur.watch.sources import Entry, Source, log

# The service keeps a reply for 7 days.
REPEATABLE_SECONDS = 6 * 86_400
# A verdict is stamped before it is committed, and replicas' clocks differ.
VERDICT_MARGIN_SECONDS = 120
# By how much the service's clock may be behind the watcher's.
CLOCK_MARGIN_SECONDS = 3_600
STORAGE_OFF = "storage_off"
# With errors of images and limits, these are the only refusals that blame a file.
FILE_CODES = ("too_many_tags", "too_many_images", "invalid_tag", "beyond_limit")


class BadFileError(DemurError):
    """The files cannot be answered as they are."""

    @classmethod
    def of(cls, error: DemurError, name: str = "") -> "BadFileError":
        return cls(f"{name}: {error}" if name else str(error), code=error.code)


@dataclass(frozen=True)
class Attempt:
    title: str
    files: Sequence[Hashed]
    late: bool
    reference: str
    # A digest of all that a repeat must share with the first try, and the hashes of the uploads.
    terms: str
    uploads: Sequence[str]
    key: str
    at: float

    def outcome(self, answer: str) -> Outcome:
        return Outcome(self.title, answer, _hashes(self.files), self.late)


@dataclass
class Sender:
    client: Client
    # A key's holder cannot get the replies that another was given.
    api_key: str | None
    options: Options
    source: Source
    reading: Reading
    journal: Journal
    results: Results
    answered: int = 0
    refused: int = 0

    def read(self, entry: Entry) -> bytes | None:
        """The file's bytes, or None if it is no longer as the entry says."""
        try:
            self.reading.limits.check_bytes(entry.size)
            content = self.source.read(entry.name)
        except DemurError as error:
            raise BadFileError.of(error) from None
        except OSError:
            if self.source.find(entry.name) is None:
                return None
            raise
        return content if self.source.find(entry.name) == entry else None

    def picture(self, name: str, content: bytes) -> Picture:
        try:
            return self.reading.picture(name, content)
        except DemurError as error:
            raise BadFileError.of(error) from None

    def pictures(self, files: Sequence[Hashed]) -> list[Picture] | None:
        """Read the files again. Return None if any has changed or gone."""
        most = self.reading.study_megabytes
        if sum(file.entry.size for file in files) > most * 1e6:
            raise BadFileError(f"It is larger than {most:g} MB.", code="request_too_large")
        pictures = []
        for entry, hashed in files:
            try:
                current = self.source.find(entry.name)
                content = self.read(current) if current else None
                if content is None or sha256(content) != hashed:
                    return None
                pictures.append(self.picture(entry.name, content))
            except BadFileError as error:
                raise BadFileError.of(error, entry.name) from None
        return pictures

    def send(self, title: str, files: Sequence[Hashed], pictures: Sequence[Picture]) -> None:
        if len({picture.names for picture in pictures}) > 1:
            raise BadFileError("Its images differ in their group or tags.", code="mixed_study")
        attempt = Attempt(
            title=title,
            files=files,
            late=self.reading.studies and self.journal.was_answered(title),
            reference=pictures[0].names.reference,
            terms=self._terms(pictures),
            uploads=[sha256(picture.content) for picture in pictures],
            key=uuid.uuid4().hex,
            at=time.time(),
        )
        self._note(attempt)
        self._deliver(attempt, pictures)

    def resume(self) -> None:
        """Bring the request that got no reply, if there is one, to an end."""
        noted = self.journal.note("attempt")
        if noted is None:
            return
        files = [Hashed(Entry(*entry), hashed) for entry, hashed in noted["files"]]
        attempt, pictures = Attempt(**noted | {"files": files}), None
        with suppress(BadFileError):
            pictures = self.pictures(files)
        is_recent = abs(time.time() - attempt.at) < REPEATABLE_SECONDS
        if pictures and is_recent and self._terms(pictures) == attempt.terms:
            # The next listing finds a file that is refused.
            with suppress(BadFileError):
                self._deliver(attempt, pictures)
        else:
            self._look_up(attempt)

    def _terms(self, pictures: Sequence[Picture]) -> str:
        uploads = [(sha256(each.content), asdict(each.names)) for each in pictures]
        terms = [self.api_key, self.options, self.reading.studies, uploads]
        return sha256(json.dumps(terms).encode())

    def _note(self, attempt: Attempt | None) -> None:
        with self.journal.changing():
            self.journal.set_note("attempt", attempt and vars(attempt))

    def _deliver(self, attempt: Attempt, pictures: Sequence[Picture]) -> None:
        names, contents = pictures[0].names, [picture.content for picture in pictures]
        given: dict[str, Any] = {"reference": names.reference, "idempotency_key": attempt.key}
        given |= {**self.options, "group": names.group, "tags": names.part}
        try:
            if self.reading.studies:
                reply = self.client.predict_study(contents, **given)
            else:
                reply = self.client.predict(contents[0], **given)
        except DemurError as error:
            if error.code == "answer_erased":
                # It counts as answered, or the next start would bring the image back.
                self._finish(attempt.outcome(attempt.key), attempt.files, of_error(error))
                return
            if not isinstance(error, ImageError | LimitError) and error.code not in FILE_CODES:
                raise ServiceError(f"{attempt.title!r} waits. {error}", code=error.code) from None
            self._note(None)
            raise BadFileError.of(error) from None
        result = of_reply(reply, names.reference, names.group)
        self._finish(attempt.outcome(reply.id), attempt.files, result)

    def _look_up(self, attempt: Attempt) -> None:
        """Ask the service's record whether a request arrived, where a repeat might double it."""
        since = datetime.fromtimestamp(attempt.at - CLOCK_MARGIN_SECONDS, UTC)
        try:
            recorded = list(self.client.answers(reference=attempt.reference, since=since))
        except DemurError as error:
            if error.code != STORAGE_OFF:
                raise
            recorded = []
        for answer in recorded:
            is_same = sorted(answer.image_sha256) == sorted(attempt.uploads)
            if is_same and self.journal.outcome_of(answer.id) is None:
                self._finish(attempt.outcome(answer.id), attempt.files, of_record(answer))
                return
        self._note(None)

    def set_aside(self, title: str, files: Sequence[Hashed], error: BadFileError) -> None:
        outcome = Outcome(title, None, _hashes(files), news=error.code)
        log.warning("Set aside %r: %s", title, error)
        self.refused += 1
        if outcome == self.journal.latest(title):
            with self.journal.changing():
                for file in files:
                    self.journal.add_file(file, answered=False)
        else:
            self._finish(outcome, files, of_error(error))

    def _finish(self, outcome: Outcome, files: Sequence[Hashed], result: Result) -> None:
        answered = outcome.answer is not None
        with self.results.writing(outcome, result):
            self.journal.set_note("attempt", None)
            self.journal.add_outcome(outcome)
            for file in files:
                self.journal.add_file(file, answered=answered)
        self.answered += answered
        for file in files:
            self.source.release(file.entry.name, answered=answered)

    def fetch_verdicts(self) -> None:
        """Write every verdict that was given, changed or taken back since the last call."""
        now = time.time()
        # A span of time means the same to the service, whatever its clock says.
        span = abs(now - self.journal.note("verdicts_until")) + VERDICT_MARGIN_SECONDS
        for case in self.client.changed_cases(span):
            reply = case.assessment
            before = self.journal.outcome_of(reply.id) if reply else None
            if reply is None or before is None:
                continue
            result = of_case(case, reply)
            after = before._replace(news=str(result.verdict["revision"]) if result.verdict else "")
            if after != before:
                is_latest = self.journal.latest(before.title) == before
                if self.reading.studies and not is_latest:
                    after = after._replace(late=True)
                with self.results.writing(after, result, latest=is_latest):
                    self.journal.set_news(after)
        with self.journal.changing():
            self.journal.set_note("verdicts_until", now)


def _hashes(files: Sequence[Hashed]) -> dict[str, str]:
    return {file.entry.name: file.sha256 for file in files}
