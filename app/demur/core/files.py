"""Writing files whole or not at all, and removing the drafts that a killed process left."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock

# A draft is a folder named `.demur-` and eight characters. Its maker holds a lock on a file of the
# same name plus `.lock`, and the system frees that lock however the process ends.
DRAFT = ".demur-????????"


@contextmanager
def draft_folder(parent: Path) -> Iterator[Path]:
    """Yield a hidden, empty folder in `parent`, and remove it afterwards with what it holds.

    Drafts in `parent` that no running process owns are removed first.
    """
    # The lock would create a missing parent, and so hide a mistyped path.
    parent.stat()
    remove_abandoned_drafts(parent)
    folder = parent / f".demur-{secrets.token_hex(4)}"
    with _owning(folder):
        folder.mkdir(mode=0o700)
        yield folder


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Yield a file that takes the place of `path` only once it is whole and on disk."""
    with draft_folder(path.parent) as folder:
        draft = folder / path.name
        with draft.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)


def write_atomically(path: Path, content: bytes | str) -> None:
    with replacing(path) as file:
        file.write(content.encode() if isinstance(content, str) else content)


def write_durably(path: Path, content: bytes) -> None:
    """For a draft at a fixed path. Unlike `replacing`, it costs no listing of a large folder."""
    with path.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def move_durably(draft: Path, path: Path) -> None:
    draft.replace(path)
    # Windows cannot open a folder.
    if os.name == "posix":
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


@contextmanager
def locked(lock_file: Path, wait: bool = True) -> Iterator[None]:
    """Exclude other threads and processes that lock the same path. The file is removed after."""
    with FileLock(lock_file, blocking=wait):
        try:
            yield
        finally:
            # Windows refuses, and there the lock removes its own file.
            with suppress(OSError):
                lock_file.unlink()


@contextmanager
def _owning(folder: Path, wait: bool = True) -> Iterator[None]:
    """Hold a draft's lock, and remove the draft at the end."""
    with locked(folder.with_name(f"{folder.name}.lock"), wait):
        try:
            yield
        finally:
            shutil.rmtree(folder, ignore_errors=True)


def remove_abandoned_drafts(parent: Path) -> None:
    with_lock = {file.with_suffix("") for file in parent.glob(f"{DRAFT}.lock")}
    for folder in with_lock.union(parent.glob(DRAFT)):
        # The lock of a live draft times out, and that of another user may be out of reach.
        with suppress(OSError), _owning(folder, wait=False):
            pass
