"""One folder a class, on disk or in a zip, with or without folders for the splits."""

import contextlib
import weakref
import zipfile
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path, PurePosixPath
from typing import TypeVar

from demur.errors import DataError, ImageError
from demur.images import ImageInput, ImageLimits, may_be_image, walk_images
from demur_training.datasets.source import Entry, Source, split_named
from demur_training.datasets.splits import Split

Handle = TypeVar("Handle")
UTF8_NAME_FLAG = 0x800


def read_folder(folder: Path) -> Source:
    files = {file.relative_to(folder).parts: file for file in walk_images(folder)}
    return _from_tree(folder, files, lambda file: file)


def read_zip(path: Path) -> Source:
    try:
        archive = zipfile.ZipFile(path)
    except zipfile.BadZipFile as error:
        raise DataError(f"{path} is a damaged zip file: {error}.") from error

    def read(member: zipfile.ZipInfo) -> bytes:
        ImageLimits().check_bytes(member.file_size)
        try:
            return archive.read(member)
        except (zipfile.BadZipFile, zlib.error, RuntimeError, EOFError) as error:
            raise ImageError(f"It cannot be unpacked: {error}.") from error

    weakref.finalize(read, archive.close)
    names = {_member_name(member): member for member in archive.infolist()}
    files = {
        PurePosixPath(name).parts: member
        for name, member in names.items()
        if not name.endswith("/") and may_be_image(PurePosixPath(name))
    }
    return _from_tree(path, files, read)


def _member_name(member: zipfile.ZipInfo) -> str:
    name = member.filename
    if not member.flag_bits & UTF8_NAME_FLAG:
        # macOS writes UTF-8 names without saying so.
        with contextlib.suppress(UnicodeError):
            name = name.encode("cp437").decode()
    return name.replace("\\", "/").lstrip("/")


def _from_tree(
    place: Path, files: Mapping[tuple[str, ...], Handle], read: Callable[[Handle], ImageInput]
) -> Source:
    paths = sorted(files)
    depth, has_splits = _find_layout(place, paths)
    class_depth = depth + has_splits
    labelled = [parts for parts in paths if len(parts) > class_depth + 1]
    if not labelled:
        raise DataError(
            f"{place} holds no images in class folders. Put each class in a folder of its own, "
            "or pass a CSV file with the columns 'path' and 'label'."
        )
    entries = [
        Entry("/".join(parts[depth:]), parts[class_depth], _split_of(parts[depth], has_splits))
        for parts in labelled
    ]
    loose = ["/".join(parts) for parts in paths if len(parts) <= class_depth + 1]
    return Source.of_entries(entries, lambda row: read(files[labelled[row]]), unlabelled=loose)


def _split_of(folder: str, has_splits: bool) -> Split:
    split = split_named(folder) if has_splits else None
    return Split.UNASSIGNED if split is None else split


def _find_layout(place: Path, paths: list[tuple[str, ...]]) -> tuple[int, bool]:
    """How many folders merely wrap the data, and whether those below them are splits."""
    depth = 0
    while True:
        folders = {parts[depth] for parts in paths if len(parts) > depth + 1}
        nested = {parts[depth] for parts in paths if len(parts) > depth + 2}
        # "train" is a vehicle too, so a split is a folder that holds further folders.
        splits = {name for name in nested if split_named(name) is not None}
        if splits and all(split_named(name) is not None for name in folders):
            return depth, True
        if splits:
            other = min(name for name in folders if split_named(name) is None)
            raise DataError(
                f"In {place}, '{min(splits)}' looks like a split but '{other}' does not. "
                "Name the splits train, val, calibration and test, and move other folders out."
            )
        if len(folders) > 1 and all(split_named(name) is not None for name in folders):
            return depth, True
        if len(folders) != 1 or not nested:
            return depth, False
        depth += 1
