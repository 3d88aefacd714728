"""The watcher's loop: noticing files, waiting until they are whole, and gathering studies.

Only the journal lasts. Whatever a failure or a kill drops from memory, the next listing finds.
"""

import heapq
import math
import sqlite3
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count, islice
from posixpath import dirname

from demur.core.errors import DemurError
from demur.watch.journal import Hashed
from demur.watch.pictures import looks_unfinished, sha256
from demur.watch.sender import STORAGE_OFF, BadFileError, Sender
from demur.watch.sources import Entry, log, warn_once

ENTRIES_AT_ONCE = 500
IDLE_SECONDS = 0.05
RETRY_SECONDS = 2
WARNING_SECONDS = 30
VERDICT_SECONDS = 5
# A file that looks cut off must stay the same for this many times as long as any other.
PATIENCE = 20
# After a listing, the watcher rests for this many times as long as it took.
LISTING_REST = 5
# A file that is too large to send is not read whole.
HEADER_BYTES = 2**24


@dataclass(frozen=True)
class Timing:
    """In seconds: between listings, for a file to stay the same, and for a study to."""

    poll: float
    settle: float
    quiet: float


@dataclass
class Waiting:
    entry: Entry
    # Files that were there before the start go after those that come.
    is_backlog: bool
    noticed_at: float
    changed_at: float
    due_at: float = math.inf
    was_put_off: bool = False


@dataclass
class Study:
    files: dict[str, Hashed] = field(default_factory=dict)
    grew_at: float = 0
    # When it was found to have been quiet for long enough.
    closed_at: float = math.inf


class Watcher:
    def __init__(self, sender: Sender, timing: Timing) -> None:
        self._sender, self._timing = sender, timing
        self._source, self._journal, self._reading = sender.source, sender.journal, sender.reading
        self._settle = 0 if self._source.shows_whole_files else timing.settle
        self._waiting: dict[str, Waiting] = {}
        # Two heaps, of the backlog and of the rest, that hold when to look at which file.
        self._due: dict[bool, list[tuple[float, int, str]]] = {False: [], True: []}
        self._order = count()
        self._studies: dict[str, Study] = {}
        self._gathered: dict[str, Entry] = {}
        self._listing: Iterator[Entry] | None = None
        self._listing_began = self._listing_took = 0.0
        # When the last complete listing began.
        self._listed_at = self._list_at = self._verdicts_at = -math.inf

    def run(self) -> None:
        """Go on for ever, whatever is out of reach."""
        warned_at = -math.inf
        while True:
            try:
                if not self.step():
                    time.sleep(IDLE_SECONDS)
            except (DemurError, OSError, sqlite3.OperationalError) as error:
                if time.monotonic() > warned_at + WARNING_SECONDS:
                    log.warning("Trying again until it works: %s", error)
                    warned_at = time.monotonic()
                time.sleep(RETRY_SECONDS)

    def run_once(self) -> None:
        """Send what is there, and fetch the verdicts. Raises if anything is out of reach."""
        while self._listed_at < 0 or self._waiting or self._studies:
            if not self.step(once=True):
                time.sleep(IDLE_SECONDS)
        self._fetch_verdicts()
        self._sender.results.catch_up(insist=True)

    def step(self, *, once: bool = False) -> bool:
        """Do a little of each kind of work. Return whether more is to be done at once."""
        self._sender.results.catch_up()
        self._sender.resume()
        if not once:
            self._notice_changes()
        if not once or self._listed_at < 0 or self._listing or self._studies:
            self._list_some()
        waiting = self._next_due()
        if waiting:
            self._look_at(waiting, once)
        is_busy = bool(waiting or self._send_a_study() or self._listing)
        if time.monotonic() >= self._verdicts_at:
            self._verdicts_at = time.monotonic() + VERDICT_SECONDS
            self._fetch_verdicts()
        return is_busy

    def _fetch_verdicts(self) -> None:
        try:
            self._sender.fetch_verdicts()
        except DemurError as error:
            if error.code != STORAGE_OFF:
                raise
            warn_once("The service stores nothing, so it may answer an image twice after a kill.")

    def _notice_changes(self) -> None:
        changed = list(self._source.changes())
        for entry in changed:
            # The first listing may have come upon it before its event did.
            if entry.name in self._waiting and self._waiting[entry.name].is_backlog:
                del self._waiting[entry.name]
        self._notice(changed, is_backlog=False)

    def _list_some(self) -> None:
        started = time.monotonic()
        if self._listing is None:
            if started < self._list_at:
                return
            self._listing_began, self._listing_took = started, 0
        # A listing that fails is dropped.
        listing, self._listing = self._listing or self._source.list(), None
        entries = list(islice(listing, ENTRIES_AT_ONCE))
        self._notice(entries, is_backlog=self._listed_at < 0)
        self._listing_took += time.monotonic() - started
        if len(entries) == ENTRIES_AT_ONCE:
            self._listing = listing
            return
        self._listed_at = self._listing_began
        rest = max(self._timing.poll, LISTING_REST * self._listing_took)
        self._list_at = time.monotonic() + rest

    def _notice(self, entries: Iterable[Entry], *, is_backlog: bool) -> None:
        remaining = iter(entries)
        for some in iter(lambda: list(islice(remaining, ENTRIES_AT_ONCE)), []):
            known = self._journal.known(some)
            for entry in some:
                answered = known.get((entry.name, entry.stamp))
                if answered is not None:
                    self._source.release(entry.name, answered=answered)
                elif self._gathered.get(entry.name) != entry and self._reading.wants(entry.name):
                    self._wait_for(entry, is_backlog=is_backlog)

    def _wait_for(self, entry: Entry, *, is_backlog: bool = False) -> None:
        now, before = time.monotonic(), self._waiting.get(entry.name)
        if before and before.entry == entry:
            return
        noticed_at = before.noticed_at if before else now
        waiting = Waiting(entry, is_backlog, noticed_at, now, was_put_off=before is not None)
        self._schedule(waiting, now + self._settle)

    def _schedule(self, waiting: Waiting, due_at: float) -> None:
        name = waiting.entry.name
        waiting.due_at, self._waiting[name] = due_at, waiting
        heapq.heappush(self._due[waiting.is_backlog], (due_at, next(self._order), name))

    def _next_due(self) -> Waiting | None:
        for heap in self._due.values():
            while heap and heap[0][0] <= time.monotonic():
                due_at, _, name = heapq.heappop(heap)
                if name in self._waiting and self._waiting[name].due_at == due_at:
                    return self._waiting[name]
        return None

    def _look_at(self, waiting: Waiting, once: bool) -> None:
        entry, now = waiting.entry, time.monotonic()
        patient_until = waiting.changed_at + PATIENCE * self._settle
        # Its next turn, unless it gets a result now.
        self._schedule(waiting, patient_until if now < patient_until else now + RETRY_SECONDS)
        waiting.was_put_off = True
        file = Hashed(entry, "")
        try:
            content = self._sender.read(entry)
            if content is None:
                self._follow_change(entry.name)
                return
            file = Hashed(entry, sha256(content))
            if not self._was_sent(file):
                if now < patient_until and looks_unfinished(content):
                    return
                self._take(file, content)
        except BadFileError as error:
            if now < patient_until:
                return
            self._refuse(file, error)
        except OSError as error:
            # One file that cannot be read must not hold up the others.
            if once or file.sha256:
                raise
            warn_once(f"{entry.name!r} waits, as it cannot be read now: {error}")
            return
        del self._waiting[entry.name]

    def _follow_change(self, name: str) -> None:
        current = self._source.find(name)
        if current is None:
            del self._waiting[name]
        else:
            self._wait_for(current)

    def _was_sent(self, file: Hashed) -> bool:
        """Whether it was only touched or renamed since it was answered. A copy is a new image."""
        row, name = self._journal.answered_as(file), file.entry.name
        for twin_row, twin_name in self._journal.twins(file) if row is None else ():
            twin = self._source.find(twin_name)
            if twin is None or twin.origin != file.entry.origin:
                log.info("%r was already sent as %r.", name, twin_name)
                row = twin_row
                break
        if row is None:
            return False
        with self._journal.changing():
            self._journal.add_file(file, answered=True, replacing=row)
        self._source.release(name, answered=True)
        return True

    def _take(self, file: Hashed, content: bytes) -> None:
        picture = self._sender.picture(file.entry.name, content)
        if self._reading.studies:
            self._gather(picture.names.reference, file)
        else:
            self._sender.send(self._source.title(file.entry.name), [file], [picture])

    def _refuse(self, file: Hashed, error: BadFileError) -> None:
        name = file.entry.name
        if self._reading.studies:
            start = b""
            with suppress(PermissionError, FileNotFoundError):
                start = self._source.read_start(name, HEADER_BYTES)
            # If its path or its headers tell its study, that must not be answered without it.
            with suppress(DemurError):
                self._gather(self._reading.study_of(name, start), file)
                return
        self._sender.set_aside(self._source.title(name), [file], error)

    def _gather(self, title: str, file: Hashed) -> None:
        if title not in self._studies:
            before = self._journal.latest(title)
            if before and before.answer is None:
                # A study that was set aside is tried again with all of its files.
                self._wait_again(before.files.keys() - {file.entry.name})
        # So the studies stay in the order in which they last grew.
        study = self._studies[title] = self._studies.pop(title, Study())
        study.files[file.entry.name], self._gathered[file.entry.name] = file, file.entry
        study.grew_at, study.closed_at = time.monotonic(), math.inf

    def _next_complete(self) -> str | None:
        for title, study in self._studies.items():
            # Only a listing shows that nothing came while it was quiet.
            if self._listed_at < study.grew_at + self._timing.quiet:
                break
            if self._has_every_file(study):
                return title
        return None

    def _has_every_file(self, study: Study) -> bool:
        """Whether each file that came before the study was found quiet has joined one."""
        study.closed_at = min(study.closed_at, time.monotonic())
        folders = {dirname(name) for name in study.files}
        # A file that never stops changing holds up only its neighbours.
        return not any(
            waiting.noticed_at <= study.closed_at
            and (not waiting.was_put_off or dirname(name) in folders)
            for name, waiting in self._waiting.items()
        )

    def _send_a_study(self) -> bool:
        title = self._next_complete()
        if title is None:
            return False
        files = sorted(self._studies.pop(title).files.values())
        for file in files:
            self._gathered.pop(file.entry.name, None)
        try:
            pictures = self._sender.pictures(files)
            if pictures:
                self._sender.send(title, files, pictures)
                return True
        except BadFileError as error:
            self._sender.set_aside(title, files, error)
            return True
        # It has changed, and is gathered anew.
        self._wait_again(file.entry.name for file in files)
        return True

    def _wait_again(self, names: Iterable[str]) -> None:
        for entry in filter(None, map(self._source.find, names)):
            self._wait_for(entry)
