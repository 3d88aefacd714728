"""The files of the models that a backup needs, and putting them back."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path, PurePosixPath

from demur.core.errors import OptionError
from demur.core.files import replacing
from demur.core.settings import Settings
from demur.models.discovery import find_folders, is_shipped, versions_folder
from demur.models.version_record import RECORD, Record, has_versions, lineage_of, version_folder

# The first part of each file's name in a backup. The second is its model's.
IN_VERSIONS, IN_STORE = "versions", "store"


def files_to_back_up(settings: Settings) -> Iterator[tuple[str, bytes | Path]]:
    """Each file's name in the backup, with its content or its path. Shipped models need none."""
    for name, folder in find_folders(settings).items():
        if has_versions(folder):
            # The record is read once, since it may change. The versions that it names never do.
            record = (folder / RECORD).read_bytes()
            for version in Record.model_validate_json(record).versions:
                for file in _visible_files(version_folder(folder, version.number)):
                    yield f"{IN_VERSIONS}/{name}/{file.relative_to(folder).as_posix()}", file
            yield f"{IN_VERSIONS}/{name}/{RECORD}", record
        elif not is_shipped(settings):
            for file in _visible_files(folder):
                yield f"{IN_STORE}/{name}/{file.name}", file


def _visible_files(folder: Path) -> list[Path]:
    return sorted(file for file in folder.glob("[!.]*") if file.is_file())


def restore_files(
    names: Sequence[str], read: Callable[[str], Iterator[bytes]], settings: Settings
) -> list[str]:
    """Write the models that the store lacks, or has fewer versions of. Return their names."""
    by_model: dict[tuple[str, str], list[str]] = {}
    for name in names:
        parts = PurePosixPath(name.replace("\\", "/")).parts
        if ".." in parts or len(parts) < 3 or parts[0] not in (IN_VERSIONS, IN_STORE):
            raise OptionError(f"The backup holds a file that belongs to no model: {name[:200]}")
        by_model.setdefault((parts[0], parts[1]), []).append(name)
    places = {key: _place(*key, read, settings) for key in by_model}
    for (kind, model), folder in places.items():
        # The record comes last, so that it never names a version that is not whole.
        for name in sorted(by_model[kind, model], key=lambda name: name.endswith(RECORD)):
            if folder is not None:
                _write(folder / name.removeprefix(f"{kind}/{model}/"), read(name))
    return [model for (_, model), folder in places.items() if folder is not None]


def _place(
    kind: str, model: str, read: Callable[[str], Iterator[bytes]], settings: Settings
) -> Path | None:
    """Where a model's files go, or None if it is there already."""
    store = settings.model_store
    there = find_folders(settings).get(model) if store is None or store.is_dir() else None
    if kind == IN_STORE:
        if store is None or is_shipped(settings):
            raise OptionError(
                f"The backup holds the model '{model}'; say where it goes with --model-store DIR."
            )
        return None if there else store / model
    found = lineage_of(there) if there else None
    stored = Record.model_validate_json(b"".join(read(f"{kind}/{model}/{RECORD}"))).lineage
    if stored.is_continued_by(found):
        return None
    if found is not None and not found.is_continued_by(stored):
        raise OptionError(f"{there} holds other versions of '{model}'; move that folder away.")
    return there if found else versions_folder(settings) / model


def _write(path: Path, chunks: Iterator[bytes]) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as file:
            file.writelines(chunks)
    except OSError as error:
        raise OptionError(f"Cannot write {path}: {error.strerror}.") from error
