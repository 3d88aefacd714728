"""The files of a folder or an archive, listed once and named by their relative paths."""

import contextlib
import gzip
import io
import lzma
import os
import posixpath
import shutil
import tarfile
import tempfile
import threading
import weakref
import zipfile
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from functools import cache, cached_property, lru_cache
from pathlib import Path, PurePosixPath
from typing import IO

from demur.cells import folded
from demur.core.errors import DataError, ImageError
from demur.images import ImageLimits, is_clutter, may_be_image
from demur.tables import JSON_ENDINGS, WORKBOOK_ENDINGS

TABLE_ENDINGS = (".csv", ".tsv", ".tab", ".txt", ".parquet", *JSON_ENDINGS, *WORKBOOK_ENDINGS)
YAML_ENDINGS = (".yaml", ".yml")
DOCUMENT_ENDINGS = (*TABLE_ENDINGS, *YAML_ENDINGS, ".xml", ".names")
TAR_ENDINGS = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
LARGEST_PACKED_TABLE = 2**30
UTF8_NAME_FLAG = 0x800
IMAGE_LIMITS = ImageLimits()


class Files(ABC):
    def __init__(self, place: Path) -> None:
        self.place = place

    @abstractmethod
    def _list(self) -> Iterable[str]: ...

    @abstractmethod
    def locate(self, name: str) -> str | None:
        """The name of the file at exactly this path, if there is one."""

    @abstractmethod
    def image(self, name: str) -> Path | bytes:
        """What the image reader takes. Safe to call from several threads."""

    @abstractmethod
    def open(self, name: str) -> IO[bytes]: ...

    @cached_property
    def names(self) -> list[str]:
        """Every file but clutter, folder by folder in order of name."""
        listed = (name for name in self._list() if not _is_litter(name))
        return sorted(listed, key=lambda name: name.replace("/", "\0"))

    @cached_property
    def images(self) -> list[str]:
        return [name for name in self.names if _may_be_image(name.rpartition("/")[2])]

    @cached_property
    def documents(self) -> list[str]:
        """The files that may say something of the images."""
        return [name for name in self.names if name.lower().endswith(DOCUMENT_ENDINGS)]

    def read(self, name: str) -> bytes:
        with self.open(name) as file:
            return file.read()

    def has_marks(self, name: str, *marks: bytes) -> bool:
        content = self.read(name)
        return all(mark in content for mark in marks)


class Folder(Files):
    def __init__(self, place: Path) -> None:
        super().__init__(place)
        self._spellings = cache(_spellings)

    def _list(self) -> Iterator[str]:
        return _walk(str(self.place), "", frozenset())

    @cached_property
    def _name_set(self) -> set[str]:
        return set(self.names)

    def locate(self, name: str) -> str | None:
        is_outside = name.startswith(("/", "../"))
        # Once the files are listed, asking the disk for each of a million would be slower.
        if "names" in vars(self) and not (is_outside or name.startswith(".") or "/." in name):
            return name if name in self._name_set else None
        if os.path.isfile(f"{self.place}/{name}" if name[0] != "/" else name):  # noqa: PTH113
            return name
        if not is_outside:
            return None
        # Outside the listing, find the file as Windows or macOS would, whatever its case.
        found = "/" if name.startswith("/") else ""
        for part in name.lstrip("/").split("/"):
            spellings = self._spellings(self.place, found).get(folded(part), [])
            if part not in (*spellings, "..") and len(spellings) != 1:
                return None
            found = posixpath.join(found, spellings[0] if len(spellings) == 1 else part)
        return found if (self.place / found).is_file() else None

    def image(self, name: str) -> Path:
        return self.place / name

    def open(self, name: str) -> IO[bytes]:
        return (self.place / name).open("rb")


class Packed(Files):
    """Files inside another file. `sizes` has their unpacked lengths."""

    def __init__(self, place: Path) -> None:
        super().__init__(place)
        self.sizes: dict[str, int] = {}

    @abstractmethod
    def _unpack(self, name: str) -> bytes: ...

    def _list(self) -> Iterator[str]:
        return (name for name in self.sizes if not any(map(is_clutter, name.split("/"))))

    def locate(self, name: str) -> str | None:
        name = posixpath.normpath(name)
        return name if name in self.sizes else None

    def image(self, name: str) -> bytes:
        IMAGE_LIMITS.check_bytes(self.sizes[name])
        return self._unpack(name)

    def open(self, name: str) -> IO[bytes]:
        if self.sizes[name] > LARGEST_PACKED_TABLE:
            raise DataError(f"{name} is over 1 GB; unpack {self.place} first.")
        try:
            return io.BytesIO(self._unpack(name))
        except ImageError as error:
            raise DataError(f"{name} in {self.place}: {error}") from error


class Zip(Packed):
    def __init__(self, place: Path) -> None:
        super().__init__(place)
        try:
            self._archive = zipfile.ZipFile(place)
        except zipfile.BadZipFile as error:
            raise DataError(f"{place} is a damaged zip file: {error}.") from error
        weakref.finalize(self, self._archive.close)
        members = (m for m in self._archive.infolist() if not m.filename.endswith(("/", "\\")))
        self._members = {_member_name(member): member for member in members}
        self.sizes = {name: member.file_size for name, member in self._members.items()}

    def _unpack(self, name: str) -> bytes:
        try:
            return self._archive.read(self._members[name])
        except (zipfile.BadZipFile, zlib.error, RuntimeError, EOFError) as error:
            raise ImageError(f"It cannot be unpacked: {error}.") from error


class Spool(Packed):
    """Files that can only be read in order, copied into one temporary file that has no name."""

    def __init__(self, place: Path) -> None:
        super().__init__(place)
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._starts: dict[str, int] = {}
        self._lock = threading.Lock()

    def add(self, name: str, content: IO[bytes]) -> None:
        self._starts[name] = self._file.seek(0, os.SEEK_END)
        shutil.copyfileobj(content, self._file)
        self.sizes[name] = self._file.tell() - self._starts[name]

    def add_alias(self, name: str, target: str) -> None:
        self._starts[name], self.sizes[name] = self._starts[target], self.sizes[target]

    def _unpack(self, name: str) -> bytes:
        with self._lock:
            self._file.seek(self._starts[name])
            return self._file.read(self.sizes[name])


def open_files(place: Path) -> Files | None:
    """None if `place` is neither a folder nor an archive."""
    if place.is_dir():
        return Folder(place)
    if place.is_file() and place.name.lower().endswith(".zip"):
        return Zip(place)
    if place.is_file() and place.name.lower().endswith(TAR_ENDINGS):
        return _read_tar(place)
    return None


def _read_tar(place: Path) -> Spool:
    spool = Spool(place)
    try:
        with tarfile.open(place) as archive:
            for member in archive:
                name = _plain_path(member.name)
                if member.isfile() and (content := archive.extractfile(member)):
                    spool.add(name, content)
                elif member.islnk() or member.issym():
                    folder = posixpath.dirname(name) if member.issym() else ""
                    target = _plain_path(posixpath.join(folder, member.linkname))
                    if target in spool.sizes:
                        spool.add_alias(name, target)
    except (tarfile.TarError, EOFError, zlib.error, lzma.LZMAError, gzip.BadGzipFile) as error:
        raise DataError(f"{place} is damaged or truncated: {error}.") from error
    return spool


def _member_name(member: zipfile.ZipInfo) -> str:
    name = member.filename
    if not member.flag_bits & UTF8_NAME_FLAG:
        # macOS writes UTF-8 names without saying so.
        with contextlib.suppress(UnicodeError):
            name = name.encode("cp437").decode()
    return _plain_path(name)


def _plain_path(name: str) -> str:
    return posixpath.normpath(name.replace("\\", "/")).lstrip("/")


def _walk(folder: str, prefix: str, above: frozenset[str]) -> Iterator[str]:
    """Follows links but not their loops. An unreadable folder is yielded, to be reported."""
    real = os.path.realpath(folder)
    if real in above:
        return
    try:
        entries = os.scandir(folder)
    except OSError:
        yield prefix.rstrip("/")
        return
    with entries:
        for entry in entries:
            if is_clutter(entry.name):
                continue
            if os.path.isdir(entry) if entry.is_symlink() else entry.is_dir():  # noqa: PTH112
                yield from _walk(entry.path, f"{prefix}{entry.name}/", above | {real})
            else:
                yield prefix + entry.name


def _spellings(place: Path, folder: str) -> dict[str, list[str]]:
    names: dict[str, list[str]] = {}
    with contextlib.suppress(OSError, ValueError):  # The file is then reported as missing.
        for entry in (place / folder).iterdir():
            names.setdefault(folded(entry.name), []).append(entry.name)
    return names


def _is_litter(name: str) -> bool:
    """Windows's mark on a download, copied out as a file, and Office's lock files."""
    return name.endswith("Zone.Identifier") or name.startswith("~$") or "/~$" in name


def _may_be_image(file_name: str) -> bool:
    _, dot, ending = file_name.rpartition(".")
    return _image_ending(dot + ending) if dot else may_be_image(PurePosixPath(file_name))


@lru_cache(256)
def _image_ending(ending: str) -> bool:
    return ending.lower() not in DOCUMENT_ENDINGS and may_be_image(PurePosixPath(f"a{ending}"))
