"""Writing a name's versions so that a kill or a power cut leaves either the old state or the new.

A bundle is copied to a draft, moved into place, and only then named in the record.
"""

import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path

from demur.core.bundles.bundle import Bundle
from demur.core.errors import ConflictError
from demur.core.files import draft_folder, locked, write_atomically
from demur.core.schemas.versions import Version
from demur.core.settings import Settings
from demur.models.discovery import is_shipped, versions_folder
from demur.models.version_record import RECORD, Record, version_folder

LOCK = ".lock"
ADVICE = "Set DEMUR_VERSIONS_DIR to a folder that can be written, and that all replicas share."


@contextmanager
def writing_to(folder: Path, settings: Settings) -> Iterator[None]:
    """Make a folder among the versions, and explain any failure to write in the block."""
    url = settings.database.get_secret_value() if settings.database else ""
    if url.startswith("postgres") and is_shipped(settings) and settings.versions_dir is None:
        # Each replica has a data folder of its own, so only this one would follow.
        raise ConflictError(
            f"Versions of a shipped model would stay on this machine. {ADVICE}",
            code="versions_not_writable",
        )
    try:
        folder.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise cannot_write(error.strerror or str(error), settings) from error


def cannot_write(cause: str, settings: Settings) -> ConflictError:
    message = f"Cannot write to {versions_folder(settings)}: {cause}. {ADVICE}"
    return ConflictError(message, code="versions_not_writable")


@contextmanager
def only_writer(home: Path, settings: Settings) -> Iterator[None]:
    with writing_to(home, settings), locked(home / LOCK):
        yield


@contextmanager
def draft_copy(bundle: Bundle, home: Path, settings: Settings) -> Iterator[Bundle]:
    """A copy under the name of `home`, which is removed afterwards unless `place` has taken it."""
    files = [file for file in bundle.folder.iterdir() if file.is_file() and file.name[0] != "."]
    with ExitStack() as stack:
        with writing_to(home, settings):
            folder = stack.enter_context(draft_folder(home)) / home.name
            folder.mkdir()
            for file in files:
                shutil.copyfile(file, folder / file.name)
        yield Bundle.open(folder)


def place(draft: Bundle, home: Path, number: int) -> Version:
    """Move a draft to where that version belongs. Hold the lock until the record names it."""
    folder = version_folder(home, number)
    # A change that was killed may have left a version that the record never named.
    shutil.rmtree(folder.parent, ignore_errors=True)
    folder.parent.mkdir()
    draft.folder.rename(folder)
    for path in (*folder.iterdir(), folder, folder.parent, home):
        _flush(path)
    return Version(number=number, model_version=draft.version, added_at=datetime.now(UTC))


def write_record(home: Path, record: Record) -> None:
    write_atomically(home / RECORD, record.model_dump_json(indent=2) + "\n")
    _flush(home)


def _flush(path: Path) -> None:
    # Windows opens no folder.
    with suppress(PermissionError):
        descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
