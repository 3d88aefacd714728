"""What the watcher remembers, in SQLite. Each change is on disk before the step that it allows."""

import json
import os
import sqlite3
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from demur.core.errors import ConflictError
from demur.watch.sources import Entry

# Names are bytes, since those of files need not be text.
SCHEMA = """
CREATE TABLE IF NOT EXISTS files (
    id INTEGER PRIMARY KEY, name BLOB, stamp TEXT, origin TEXT, sha256 TEXT, answered INTEGER
);
CREATE INDEX IF NOT EXISTS files_by_name ON files (name);
CREATE INDEX IF NOT EXISTS files_by_stamp ON files (stamp);
CREATE INDEX IF NOT EXISTS files_by_content ON files (sha256, origin);
CREATE INDEX IF NOT EXISTS files_set_aside ON files (id) WHERE NOT answered;
CREATE TABLE IF NOT EXISTS results (
    id INTEGER PRIMARY KEY, title BLOB, answer TEXT, files TEXT, late INTEGER, news TEXT
);
CREATE INDEX IF NOT EXISTS results_by_title ON results (title);
CREATE INDEX IF NOT EXISTS results_by_answer ON results (answer);
CREATE TABLE IF NOT EXISTS lines (id INTEGER PRIMARY KEY, line BLOB);
CREATE TABLE IF NOT EXISTS notes (name TEXT PRIMARY KEY, value TEXT);
"""
# Each costs a look at the source.
MOST_TWINS = 20


class Hashed(NamedTuple):
    entry: Entry
    # Empty if the file could not be read.
    sha256: str


class Outcome(NamedTuple):
    """What became of an image or a study."""

    title: str
    # The reply's id, or None if it was set aside.
    answer: str | None
    # From each file's name to its hash.
    files: dict[str, str]
    late: bool = False
    # What was last written of its error or its verdict, so that nothing is written twice.
    news: str = ""


class Journal:
    def __init__(self, folder: Path) -> None:
        self._connection = sqlite3.connect(folder / "journal.sqlite3", timeout=1)
        try:
            # The lock keeps a second watcher out, and the system frees it however this one ends.
            self._connection.executescript(
                "PRAGMA locking_mode = EXCLUSIVE; PRAGMA journal_mode = WAL;"
                f"PRAGMA synchronous = FULL; BEGIN EXCLUSIVE; {SCHEMA} COMMIT;"
            )
            with self.changing():
                # What was set aside is tried again, as its cause may have been put right.
                self._run("UPDATE files SET stamp = '' WHERE NOT answered")
                if self.note("verdicts_until") is None:
                    self.set_note("verdicts_until", time.time())
        except BaseException as error:
            self.close()
            if isinstance(error, sqlite3.Error) and error.sqlite_errorname == "SQLITE_BUSY":
                raise ConflictError(f"Another watcher is writing to {folder.parent}.") from None
            raise

    def close(self) -> None:
        self._connection.close()

    @contextmanager
    def changing(self) -> Iterator[None]:
        with self._connection:
            yield

    def _run(self, statement: str, *values: object) -> list[Any]:
        return self._connection.execute(statement, values).fetchall()

    def note(self, name: str) -> Any:
        rows = self._run("SELECT value FROM notes WHERE name = ?", name)
        return json.loads(rows[0][0]) if rows else None

    def set_note(self, name: str, value: object) -> None:
        self._run("REPLACE INTO notes VALUES (?, ?)", name, json.dumps(value))

    def known(self, entries: Sequence[Entry]) -> dict[tuple[str, str], bool]:
        """By name and stamp, whether each file that has a result was answered."""
        places = ", ".join("?" * len(entries))
        query = f"SELECT name, stamp, answered FROM files WHERE stamp IN ({places})"
        rows = self._run(query, *(entry.stamp for entry in entries))
        return {(os.fsdecode(name), stamp): answered for name, stamp, answered in rows}

    def answered_as(self, file: Hashed) -> int | None:
        """The row of this file, if its content is the last that was answered under its name."""
        query = "SELECT id, sha256, answered FROM files WHERE name = ? ORDER BY id DESC LIMIT 1"
        for row, sha256, answered in self._run(query, os.fsencode(file.entry.name)):
            if answered and sha256 == file.sha256:
                return int(row)
        return None

    def twins(self, file: Hashed) -> list[tuple[int, str]]:
        """The rows and names of answered files that this one may be, renamed."""
        query = "SELECT id, name FROM files WHERE sha256 = ? AND origin = ? AND answered LIMIT ?"
        rows = self._run(query, file.sha256, file.entry.origin, MOST_TWINS)
        return [(row, os.fsdecode(name)) for row, name in rows]

    def add_file(self, file: Hashed, *, answered: bool, replacing: int | None = None) -> None:
        entry, name = file.entry, os.fsencode(file.entry.name)
        self._run("DELETE FROM files WHERE id = ?", replacing)
        self._run("DELETE FROM files WHERE name = ? AND NOT answered", name)
        row = (name, entry.stamp, entry.origin, file.sha256, answered)
        self._run("INSERT INTO files VALUES (NULL, ?, ?, ?, ?, ?)", *row)

    def latest(self, title: str) -> Outcome | None:
        return self._outcome("title = ?", os.fsencode(title))

    def was_answered(self, title: str) -> bool:
        return self._outcome("title = ? AND answer IS NOT NULL", os.fsencode(title)) is not None

    def outcome_of(self, answer: str) -> Outcome | None:
        return self._outcome("answer = ?", answer)

    def _outcome(self, condition: str, value: object) -> Outcome | None:
        query = f"SELECT * FROM results WHERE {condition} ORDER BY id DESC LIMIT 1"
        for _, title, answer, files, late, news in self._run(query, value):
            return Outcome(os.fsdecode(title), answer, json.loads(files), bool(late), news)
        return None

    def add_outcome(self, outcome: Outcome) -> None:
        title, files = os.fsencode(outcome.title), json.dumps(outcome.files)
        row = (title, outcome.answer, files, outcome.late, outcome.news)
        self._run("INSERT INTO results VALUES (NULL, ?, ?, ?, ?, ?)", *row)

    def set_news(self, outcome: Outcome) -> None:
        self._run("UPDATE results SET news = ? WHERE answer = ?", outcome.news, outcome.answer)

    def add_line(self, line: bytes) -> None:
        self._run("INSERT INTO lines VALUES (NULL, ?)", line)

    def next_line(self) -> bytes | None:
        rows = self._run("SELECT line FROM lines ORDER BY id LIMIT 1")
        return rows[0][0] if rows else None

    def drop_line(self) -> None:
        self._run("DELETE FROM lines WHERE id = (SELECT min(id) FROM lines)")
