"""Adding, promoting and rolling back the versions of a model's name.

A bundle is copied to a draft, moved into place, and only then named in the record. So a kill or a
power cut leaves either the old state or the new.
"""

import getpass
import os
import re
import shutil
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path

from demur.bundles.bundle import Bundle
from demur.bundles.manifest import MANIFEST, PLAIN_NAME
from demur.core.errors import BundleError, ConflictError, NotFoundError, OptionError
from demur.core.files import draft_folder, locked, write_atomically
from demur.core.settings import Settings
from demur.models.discovery import (
    choose_name,
    find_folders,
    home_of,
    is_shipped,
    list_bundles,
    versions_folder,
)
from demur.models.loading import open_predictor
from demur.models.promotion_checks import objections
from demur.models.schemas import Action, Version, VersionChange
from demur.models.version_record import (
    RECORD,
    Record,
    has_versions,
    open_in_service,
    open_version,
    version_folder,
)

# Tells a command that the service runs which admin asked for it.
STARTED_BY = "DEMUR_STARTED_BY"

LOCK = ".lock"
ADVICE = "Set DEMUR_VERSIONS_DIR to a folder that can be written, and that all replicas share."


def folder_of(name: str, settings: Settings) -> Path:
    """The name's folder of versions, or else its plain bundle."""
    folders = list_bundles(settings)
    return folders[choose_name(name, list(folders))]


def in_service(name: str, settings: Settings) -> Bundle:
    return open_in_service(folder_of(name, settings))


def numbered(name: str, number: int, settings: Settings) -> Bundle:
    """One of the name's versions. A plain folder is the only one."""
    home = folder_of(name, settings)
    if not has_versions(home):
        return Bundle.open(home)
    return open_version(home, Record.read(home).find(str(number)).number)


def is_version(bundle: Bundle) -> bool:
    return has_versions(bundle.folder.resolve().parent.parent)


def check_revision(name: str, settings: Settings, revision: int | None) -> None:
    """Refuse a caller who saw another number of changes than there have been by now."""
    folder = folder_of(name, settings)
    if revision not in (None, len(Record.read(folder).history) if has_versions(folder) else 0):
        raise _changed_meanwhile(name)


def add_version(
    name: str, folder: Path, settings: Settings, *, by: str | None = None, note: str = ""
) -> Version:
    """Copy a bundle in as the challenger. The first version of a new name goes into service."""
    is_new = name not in find_folders(settings)
    if is_new and not re.fullmatch(PLAIN_NAME, name):
        raise OptionError("A model's name takes up to 64 ASCII letters, digits, '.', '_' and '-'.")
    if not os.path.isfile(folder / MANIFEST):  # noqa: PTH113 (Path's raises on a long name)
        raise NotFoundError(f"{folder} is not a bundle: it has no {MANIFEST}.", code="not_a_bundle")
    home = home_of(name, settings)
    with draft_copy(Bundle.open(folder), home, settings) as draft:
        open_predictor(draft, settings.model_copy(update={"device": "cpu"}))
        with only_writer(home, settings):
            if is_new and not has_versions(home):
                record = _first_record(draft, home, _change("add", 1, by, note))
                write_record(home, record)
                return record.in_service
            record = _with_version(_record(name, settings, by), draft, home)
            added = record.versions[-1]
            _commit(home, record, _change("add", added.number, by, note), challenger=added.number)
    return added


def promote(
    name: str,
    settings: Settings,
    version: str | None = None,
    *,
    force: bool = False,
    by: str | None = None,
    in_use: Collection[str] | None = None,
    revision: int | None = None,
) -> Version:
    """Put a version in service, by default the challenger. `in_use` is as for `objections`."""
    with _changing(name, settings, revision) as (home, record):
        wanted = record.find(version) if version else _challenger(name, record)
        if wanted == record.in_service:
            raise ConflictError(
                f"Version {wanted.number} of '{name}' is in service already.", code="in_service"
            )
        new = _intact(home, wanted)
        try:
            losses = " ".join(objections(open_in_service(home), new, in_use))
        except BundleError as error:
            losses = f"The version in service cannot be compared: {error}"
        if losses and not force:
            raise ConflictError(
                f"Version {wanted.number} of '{name}' was not promoted. {losses} "
                "Force the promotion if that is intended.",
                code="promotion_refused",
            )
        change = _change("promote", wanted.number, by, f"Forced. {losses}" if losses else "")
        challenger = None if record.challenger == wanted.number else record.challenger
        _commit(home, record, change, served=(*record.served, wanted.number), challenger=challenger)
    return wanted


def rollback(
    name: str, settings: Settings, *, by: str | None = None, revision: int | None = None
) -> Version:
    """Go back to the version that served before."""
    with _changing(name, settings, revision) as (home, record):
        if len(record.served) < 2:
            raise ConflictError(
                f"No version of '{name}' served before this one.", code="nothing_earlier"
            )
        earlier = record.numbered(record.served[-2])
        _intact(home, earlier)
        _commit(home, record, _change("rollback", earlier.number, by), served=record.served[:-1])
    return earlier


def dismiss(
    name: str, settings: Settings, *, by: str | None = None, revision: int | None = None
) -> Version:
    """End the challenger's trial. It stays among the versions, and can still be promoted."""
    with _changing(name, settings, revision) as (home, record):
        challenger = _challenger(name, record)
        _commit(home, record, _change("dismiss", challenger.number, by), challenger=None)
    return challenger


@contextmanager
def recalibrating(
    bundle: Bundle, settings: Settings, *, by: str | None = None, note: str = ""
) -> Iterator[Bundle]:
    """Yield a copy of the bundle in service. After the block, it serves as a new version."""
    home = home_of(bundle.name, settings)
    if in_service(bundle.name, settings).identity != bundle.identity:
        raise ConflictError(
            f"That version of '{bundle.name}' is not in service; calibrate a copy, with --out DIR.",
            code="changed_meanwhile",
        )
    with draft_copy(bundle, home, settings) as draft:
        yield draft
        with only_writer(home, settings):
            record = _record(bundle.name, settings, by)
            current = open_version(home, record.in_service.number)
            if current.identity != bundle.identity:
                raise _changed_meanwhile(bundle.name)
            record = _with_version(record, draft, home)
            number = len(record.versions)
            change = _change("recalibrate", number, by, note)
            _commit(home, record, change, served=(*record.served, number))


@contextmanager
def _changing(name: str, settings: Settings, revision: int | None) -> Iterator[tuple[Path, Record]]:
    home = folder_of(name, settings)
    if not has_versions(home):
        raise ConflictError(
            f"'{name}' has only one version; add another with `demur models add`.",
            code="no_versions",
        )
    with only_writer(home, settings):
        check_revision(name, settings, revision)
        yield home, Record.read(home)


def _record(name: str, settings: Settings, by: str | None) -> Record:
    """The name's record. If it has none yet, a copy of its plain folder becomes version 1."""
    home, folder = home_of(name, settings), folder_of(name, settings)
    if has_versions(folder):
        return Record.read(folder)
    with draft_copy(Bundle.open(folder), home, settings) as draft:
        _check_hashes(draft)
        return _first_record(draft, home, _change("keep", 1, by))


def _first_record(draft: Bundle, home: Path, change: VersionChange) -> Record:
    return Record(versions=(place(draft, home, 1),), served=(1,), history=(change,))


def _with_version(record: Record, draft: Bundle, home: Path) -> Record:
    added = place(draft, home, len(record.versions) + 1)
    return record.model_copy(update={"versions": (*record.versions, added)})


def _commit(home: Path, record: Record, change: VersionChange, **fields: object) -> None:
    write_record(home, record.model_copy(update={"history": (*record.history, change), **fields}))


def _change(action: Action, version: int, by: str | None, note: str = "") -> VersionChange:
    now = datetime.now(UTC)
    return VersionChange(at=now, by=by or user(), action=action, version=version, note=note)


def user() -> str:
    try:
        return os.environ.get(STARTED_BY) or f"{getpass.getuser()} (terminal)"
    except (KeyError, OSError):  # A container's user may have no name.
        return "(terminal)"


def _challenger(name: str, record: Record) -> Version:
    if record.challenger is None:
        raise ConflictError(f"'{name}' has no challenger.", code="no_challenger")
    return record.numbered(record.challenger)


def _intact(home: Path, version: Version) -> Bundle:
    bundle = open_version(home, version.number)
    _check_hashes(bundle)
    return bundle


def _check_hashes(bundle: Bundle) -> None:
    for file in bundle.manifest.files:
        bundle.read(file)


def _changed_meanwhile(name: str) -> ConflictError:
    return ConflictError(
        f"Someone has changed '{name}' meanwhile, so nothing was done. Look again.",
        code="changed_meanwhile",
    )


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
