"""Where images come from. A source is only read, and a folder is the plainest one."""

import logging
import os
import stat
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import watchfiles

from demur.core.errors import ImageError
from demur.images import is_clutter

log = logging.getLogger("demur.watch")


class Entry(NamedTuple):
    """A file as it was at one moment."""

    # Its path within the source, with slashes.
    name: str
    size: int
    # Changes whenever the file may have changed.
    stamp: str
    # Stays the same when the file is renamed.
    origin: str


class Source(ABC):
    """Its methods raise an `OSError` while it is out of reach."""

    # Whether a file can be seen only once all of it is there.
    shows_whole_files = False

    @abstractmethod
    def list(self) -> Iterator[Entry]: ...

    @abstractmethod
    def find(self, name: str) -> Entry | None: ...

    @abstractmethod
    def read(self, name: str) -> bytes: ...

    @abstractmethod
    def read_start(self, name: str, size: int) -> bytes: ...

    def changes(self) -> Iterator[Entry]:
        """Return at once what is known to have changed. It may miss files that `list` has."""
        return iter(())

    def title(self, name: str) -> str:
        """The name of a file's result."""
        return name

    def release(self, name: str, *, answered: bool) -> None:
        """Take note that a file has its result."""
        return

    def close(self) -> None:
        return


@lru_cache(maxsize=1_024)
def warn_once(message: str) -> None:
    log.warning(message)


class Folder(Source):
    """Links are passed over, but for those to files elsewhere: `latest` would double an image."""

    def __init__(self, root: Path) -> None:
        self.root = root.resolve()
        self._ask_for_events()

    def _ask_for_events(self) -> None:
        self._has_events = True
        self._events = watchfiles.watch(
            self.root,
            watch_filter=None,
            debounce=1,
            step=1,
            rust_timeout=1,
            yield_on_timeout=True,
            force_polling=False,
            ignore_permission_denied=True,
        )
        # The events begin with the first look at them.
        self._next_events()

    def list(self) -> Iterator[Entry]:
        if not self._has_events:
            self._ask_for_events()
        return self._walk("")

    def _walk(self, folder: str) -> Iterator[Entry]:
        with os.scandir(self.root / folder) as children:
            for child in children:
                if is_clutter(child.name):
                    continue
                name = folder + child.name
                try:
                    if child.is_dir(follow_symlinks=False):
                        yield from self._walk(f"{name}/")
                    elif child.is_symlink():
                        yield from filter(None, [self.find(name)])
                    elif child.is_file():
                        yield _entry(name, child.stat())
                except FileNotFoundError:
                    pass
                except OSError as error:
                    warn_once(f"{name} cannot be looked at: {error.strerror}.")

    def find(self, name: str) -> Entry | None:
        path = self.root / name
        try:
            status = path.stat()
        except (FileNotFoundError, NotADirectoryError):
            return None
        is_alias = path.is_symlink() and path.resolve().is_relative_to(self.root)
        return _entry(name, status) if stat.S_ISREG(status.st_mode) and not is_alias else None

    def read(self, name: str) -> bytes:
        try:
            return (self.root / name).read_bytes()
        except PermissionError:
            raise ImageError("The watcher may not read it.", code="unreadable_file") from None

    def read_start(self, name: str, size: int) -> bytes:
        with (self.root / name).open("rb") as file:
            return file.read(size)

    def changes(self) -> Iterator[Entry]:
        for change, changed in sorted(self._next_events(), key=lambda event: event[1]):
            # The next listing finds whatever fails here, or lies outside.
            with suppress(OSError, ValueError):
                path = Path(changed).parent.resolve() / Path(changed).name
                name = path.relative_to(self.root).as_posix()
                if change == watchfiles.Change.added and path.is_dir() and not path.is_symlink():
                    yield from self._walk(f"{name}/")
                else:
                    yield from filter(None, [self.find(name)])

    def _next_events(self) -> set[tuple[watchfiles.Change, str]]:
        try:
            return next(self._events, set())
        except (OSError, RuntimeError) as error:
            # One name that is not UTF-8 ends them, as does the system's limit on folders.
            warn_once(f"The folder's changes are not reported until its next listing: {error}")
            self._has_events = False
            return set()

    def close(self) -> None:
        self._events.close()


def _entry(name: str, status: os.stat_result) -> Entry:
    # A copying tool can set the time of modification, but not that of the last change.
    origin = f"{status.st_size}:{status.st_mtime_ns}"
    return Entry(name, status.st_size, f"{origin}:{status.st_ctime_ns}", origin)
