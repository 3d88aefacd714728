"""Finding the file that a table's cell means: by its path, else the end of its path or its stem."""

import re
from collections.abc import Callable
from functools import cached_property, lru_cache
from urllib.parse import unquote

from demur.cells import folded
from demur_training.data.files import Files
from demur_training.data.folders import split_mentioned
from demur_training.data.splits import Split

ENDING = re.compile(r"\.[a-zA-Z][a-zA-Z0-9]{1,4}$")
# What annotation tools put around the name of an upload.
WRAPPING = re.compile(r"^.*\?d=|\?.*$|(?:^|(?<=/))[0-9a-f]{8}-(?=[^/]*$)")


class Matcher:
    """Takes an exact path from the folder `within`, and searches for any other in `candidates`."""

    def __init__(self, files: Files, candidates: Callable[[], list[str]], within: str = "") -> None:
        self.files, self._candidates, self._within = files, candidates, within
        self._by_folder: dict[tuple[str, ...], dict[str, list[str]]] = {}

    def find(self, cell: str, beside: str, split: Split | None = None) -> list[str]:
        """Several files if the cell is ambiguous even in the table's folder and split."""
        written = plain_path(cell)
        if not written:
            return []
        exact = self.files.locate(("" if written[0] == "/" else self._within or beside) + written)
        return [exact] if exact else self.search(written, beside, split)

    def search(self, written: str, beside: str, split: Split | None = None) -> list[str]:
        names = self._namesakes(written)
        if not names:
            written = plain_path(unquote(WRAPPING.sub("", written)))
            names = self._namesakes(written)
        if len(names) < 2:
            return names
        file_name = written.rpartition("/")[2]
        preferences: tuple[Callable[[str], bool], ...] = (
            lambda name: file_name in (name.rpartition("/")[2], stem_of(name)),
            lambda name: name.startswith(beside),
            lambda name: split is not None and split in map(split_mentioned, name.split("/")[:-1]),
        )
        for prefers in preferences:
            names = list(filter(prefers, names)) or names
        return names

    @cached_property
    def images(self) -> list[str]:
        return self._candidates()

    @cached_property
    def _by_stem(self) -> dict[str, str | list[str]]:
        """Most stems have one file, and a list around each would double the memory."""
        index: dict[str, str | list[str]] = {}
        for name in self.images:
            key = _key(stem_of(name))
            found = index.setdefault(key, name)
            if isinstance(found, list):
                found.append(name)
            elif found is not name:
                index[key] = [found, name]
        return index

    @cached_property
    def _folder_names(self) -> set[str]:
        folders = {name.rpartition("/")[0] for name in self.files.names}
        return {part for folder in folders for part in _outwards(folder)}

    def _namesakes(self, written: str) -> list[str]:
        """The files of that stem which share the most of its folders, innermost first."""
        folder, _, file_name = written.rpartition("/")
        stem = _key(stem_of(file_name))
        if stem not in self._by_stem:
            # An ID may itself end in what looks like a file's ending.
            stem = _key(file_name)
        found = self._by_stem.get(stem, [])
        names, folders = [found] if isinstance(found, str) else found, _outwards(folder)
        for depth, part in enumerate(folders):
            key = (stem, *folders[:depth])
            by_folder = self._by_folder.get(key) or _by_folder(names, depth)
            if len(names) > 16:
                self._by_folder[key] = by_folder
            if part not in by_folder:
                # cats/1.png is missing, and is not dogs/1.png, if there is a folder cats.
                return [] if by_folder and part in self._folder_names else names
            names = by_folder[part]
        return names


def _by_folder(names: list[str], depth: int) -> dict[str, list[str]]:
    by_folder: dict[str, list[str]] = {}
    for name in names:
        for part in _outwards(name.rpartition("/")[0])[depth : depth + 1]:
            by_folder.setdefault(part, []).append(name)
    return by_folder


def plain_path(cell: str) -> str:
    """With forward slashes, and without empty parts or `./`."""
    path = cell.replace("\\", "/")
    if "./" not in path and "//" not in path:
        return path
    parts = [part for part in path.split("/") if part not in ("", ".")]
    return "/" * path.startswith("/") + "/".join(parts)


def folder_of(name: str) -> str:
    """With its final slash, or empty text for a file at the top."""
    return name[: name.rfind("/") + 1]


def stem_of(name: str) -> str:
    return ENDING.sub("", name.rpartition("/")[2])


def _key(stem: str) -> str:
    # A spreadsheet turns the ID 007 into 7, and pandas turns it into 7.0.
    number = stem.removesuffix(".0")
    return number.lstrip("0") or "0" if number.isdigit() else folded(stem)


@lru_cache(4096)
def _outwards(folder: str) -> tuple[str, ...]:
    return tuple(folded(part) for part in reversed(folder.split("/")) if part)
