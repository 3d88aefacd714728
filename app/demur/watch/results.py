"""What `--out` shows: a JSON file for each image or study, and a CSV line for each change."""

import codecs
import csv
import io
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal

from demur.core.errors import DemurError
from demur.core.files import move_durably, write_durably
from demur.core.labels import in_a_cell
from demur.review.schemas import Case, RecordedAnswer
from demur.tables import as_cell
from demur.tasks import TRUTH_FIELDS, AnyAssessment
from demur.tasks.task import Answer
from demur.watch.journal import Journal, Outcome
from demur.watch.pictures import sha256
from demur.watch.sources import warn_once

# The watcher's own files, within `--out`.
OWN_FOLDER = ".watch"
COLUMNS = (
    *("time", "name", "decision", "answer", "reasons", "detail"),
    *("reference", "group", "id", "case", "model", "version"),
)
HEADER = codecs.BOM_UTF8 + f"{','.join(COLUMNS)}\r\n".encode()
LONGEST_NAME = 250


@dataclass(frozen=True, kw_only=True)
class Result:
    decision: Literal["accept", "refer", "reviewed", "late", "error"]
    # Only one that stands: the model's if it was accepted, or a person's.
    answer: Answer = None
    # Why it was referred, an error's code, or the outcome of a verdict that gives no answer.
    reasons: tuple[str, ...] = ()
    detail: str | None = None
    reference: str | None = None
    group: str | None = None
    id: str | None = None
    case: str | None = None
    model: str | None = None
    version: str | None = None
    reply: dict[str, Any] | None = None
    verdict: dict[str, Any] | None = None


def of_reply(reply: AnyAssessment, reference: str | None, group: str | None) -> Result:
    referral, answer = reply.referral, None
    if not referral.refer:
        # An answer that is an extra, such as a mask, fits in no cell.
        with suppress(ValueError):
            answer = reply.only(()).answer
    return Result(
        decision="refer" if referral.refer else "accept",
        answer=answer,
        reasons=referral.reasons,
        reference=reference,
        group=group,
        id=reply.id,
        case=referral.case,
        model=reply.model.name,
        version=reply.model.version,
        reply=reply.model_dump(mode="json"),
    )


def of_error(error: DemurError) -> Result:
    return Result(decision="error", reasons=(error.code,), detail=str(error))


def of_record(recorded: RecordedAnswer) -> Result:
    return Result(
        decision="refer" if recorded.refer else "accept",
        answer=None if recorded.refer else _truth_among(recorded.answer),
        reasons=tuple(recorded.reasons or ()),
        detail="The reply was lost, so this is from the service's record.",
        reference=recorded.reference,
        group=recorded.group,
        id=recorded.id,
        case=recorded.case,
        model=recorded.model.name,
        version=recorded.model.version,
    )


def _truth_among(fields: Mapping[str, Any]) -> Answer:
    return next((fields[name] for name in TRUTH_FIELDS if fields.get(name) is not None), None)


def of_case(case: Case, reply: AnyAssessment) -> Result:
    result, verdict = of_reply(reply, case.reference, case.group), case.verdict
    if case.state != "closed" or verdict is None:
        return result
    return replace(
        result,
        decision="reviewed",
        answer=_truth_among(dict(verdict)),
        reasons=() if verdict.outcome == "label" else (str(verdict.outcome),),
        verdict=verdict.model_dump(mode="json"),
    )


class Results:
    def __init__(self, out: Path, journal: Journal) -> None:
        self._out, self._journal = out, journal
        self._draft = out / OWN_FOLDER / "result"

    @contextmanager
    def writing(self, outcome: Outcome, result: Result, *, latest: bool = True) -> Iterator[None]:
        """Write the result if, and only if, the block's changes to the journal are committed.

        Only the `latest` result of a name goes to its JSON file.
        """
        self.catch_up()
        if outcome.late and result.decision != "error":
            said = result.decision + ("" if result.answer is None else f", {result.answer}")
            detail = f"Images came after the study was answered. This part of it: {said}."
            result = replace(result, decision="late", answer=None, detail=detail)
        now = datetime.now(UTC).isoformat(timespec="milliseconds")
        fields = {"time": now, "name": outcome.title, **asdict(result), "files": outcome.files}
        if latest:
            write_durably(self._draft, f"{json.dumps(fields)}\n".encode())
        with self._journal.changing():
            yield
            self._journal.set_note("draft", outcome.title if latest else None)
            self._journal.add_line(_line(fields))
        self.catch_up()

    def catch_up(self, *, insist: bool = False) -> None:
        """Finish what the journal says is to be written. Any step may have been done already."""
        title = self._journal.note("draft")
        if title is not None:
            if self._draft.exists():
                path = self._out / "results" / _file_for(title)
                path.parent.mkdir(parents=True, exist_ok=True)
                move_durably(self._draft, path)
            with self._journal.changing():
                self._journal.set_note("draft", None)
        for line in iter(self._journal.next_line, None):
            try:
                _append(self._out / "results.csv", line)
            except OSError as error:
                if insist:
                    raise
                # A spreadsheet locks the file that it shows, which must not stop the images.
                warn_once(f"Lines for results.csv are kept until it can be written: {error}.")
                return
            with self._journal.changing():
                self._journal.drop_line()


def _file_for(title: str) -> Path:
    """Its path within `results`. A part that cannot be a plain name there becomes its hash."""

    def usable(part: str) -> str:
        encoded = os.fsencode(part)
        is_odd = part.startswith(".") or part.endswith(".json") or set(part) & set("\0\\")
        return part if 0 < len(encoded) <= LONGEST_NAME and not is_odd else sha256(encoded)

    return Path("/".join(map(usable, title.split("/"))) + ".json")


def _line(fields: dict[str, Any]) -> bytes:
    def cell(value: Any) -> Any:
        value = "; ".join(value) if isinstance(value, tuple | list) else value
        if isinstance(value, str):
            value = "".join(letter if letter.isprintable() else "?" for letter in value)
        return as_cell(value)

    if isinstance(fields["answer"], tuple | list):
        # An empty cell would read as no answer.
        fields = fields | {"answer": in_a_cell(fields["answer"])}
    text = io.StringIO()
    csv.writer(text).writerow(cell(fields[column]) for column in COLUMNS)
    return text.getvalue().encode()


def _append(path: Path, line: bytes) -> None:
    """Make the file end with the line, of which an earlier try may have written some or all."""
    with path.open("a+b", buffering=0) as file:
        size = file.seek(0, os.SEEK_END)
        if size <= len(HEADER):
            line = HEADER + line
        file.seek(max(0, size - len(line)))
        end = file.read()
        begun = end if line.startswith(end) else end.rpartition(b"\n")[2]
        rest = line.removeprefix(begun) if line.startswith(begun) else b"\r\n" + line
        if file.write(rest) < len(rest):
            file.truncate(size)
            raise OSError("the disk is full")
        os.fsync(file.fileno())
