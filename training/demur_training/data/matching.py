"""Finding the file that a table's cell means: by its path, else the end of its path or its stem."""

import re
from collections.abc import Callable, Sequence
from enum import IntEnum
from functools import cached_property, lru_cache
from typing import NamedTuple
from urllib.parse import unquote

from demur_training.data.files import Files
from demur_training.data.masks import without_masks
from demur_training.data.names import folded, split_mentioned
from demur_training.data.splits import Split

ENDING = re.compile(r"\.[a-zA-Z][a-zA-Z0-9]{1,4}$")
# What annotation tools put around the name of an upload.
WRAPPING = re.compile(r"^.*\?d=|\?.*$|(?:^|(?<=/))[0-9a-f]{8}-(?=[^/]*$)")
# Past this many files of one name, sorting them by folder is worth remembering.
CROWD = 16


class Fit(IntEnum):
    NONE = 0
    # The written path starts in other folders than the file's, or has another ending.
    END = 1
    # All that was written agrees; the file has further folders before it, or an ending.
    WHOLE = 2
    EXACT = 3


class Match(NamedTuple):
    fit: Fit
    # More than one if the cell is ambiguous.
    names: Sequence[str]


NO_MATCH = Match(Fit.NONE, ())


class Matcher:
    """Searches the files whose names start with `within`."""

    def __init__(self, files: Files, within: str = "") -> None:
        self.files, self._within = files, within
        self._by_folder: dict[tuple[str, ...], dict[str, list[str]]] = {}

    def find(self, cell: str, beside: str, label: str = "", split: Split | None = None) -> Match:
        """`beside` is the table's folder. It, the label and the split choose among namesakes."""
        written = plain_path(cell)
        if not written:
            return NO_MATCH
        folder = "" if written.startswith("/") else self._within or beside
        if name := self.files.locate(folder + written):
            return Match(Fit.EXACT, (name,))
        match = self._search(written, beside, label, split)
        if not match.fit and (bare := plain_path(unquote(WRAPPING.sub("", written)))) != written:
            return self._search(bare, beside, label, split)
        return match

    @cached_property
    def images(self) -> list[str]:
        return without_masks([name for name in self.files.images if name.startswith(self._within)])

    @cached_property
    def _by_stem(self) -> dict[str, str | list[str]]:
        """Most stems have one file, and a list around each would double the memory."""
        index: dict[str, str | list[str]] = {}
        for name in self.images:
            found = index.setdefault(stem := _stem(name.rpartition("/")[2]), name)
            if isinstance(found, list):
                found.append(name)
            elif found is not name:
                index[stem] = [found, name]
        return index

    @cached_property
    def _folder_names(self) -> set[str]:
        folders = {name.rpartition("/")[0] for name in self.files.names}
        return {part for folder in folders for part in _outwards(folder)}

    def _search(self, written: str, beside: str, label: str, split: Split | None) -> Match:
        folder, _, file_name = written.rpartition("/")
        stem = _stem(file_name)
        # An ID may itself end in what looks like a file's ending.
        namesakes = self._by_stem.get(stem) or self._by_stem.get(stem := folded(file_name))
        if namesakes is None:
            return NO_MATCH
        if isinstance(namesakes, str):
            fit = self._fit(folder, file_name, namesakes)
            return Match(fit, (namesakes,)) if fit else NO_MATCH
        names = self._narrow(stem, namesakes, _outwards(folder) or (folded(label),))
        fits = {name: self._fit(folder, file_name, name) for name in names}
        best = max(fits.values())
        if not best:
            return NO_MATCH
        names = [name for name in names if fits[name] == best]
        preferences: tuple[Callable[[str], bool], ...] = (
            lambda name: ENDING.sub("", name.rpartition("/")[2]) == ENDING.sub("", file_name),
            lambda name: name.startswith(beside),
            lambda name: split is not None and split in map(split_mentioned, name.split("/")[:-1]),
        )
        for prefers in preferences:
            if len(names) > 1:
                names = list(filter(prefers, names)) or names
        return Match(best, names)

    def _narrow(self, stem: str, names: list[str], folders: tuple[str, ...]) -> list[str]:
        """The files of that stem which share the most of these folders, innermost first."""
        for depth, folder in enumerate(folders):
            if len(names) == 1:
                break
            key = (stem, *folders[:depth])
            if (groups := self._by_folder.get(key)) is None:
                groups = {}
                for name in names:
                    for part in _outwards(name.rpartition("/")[0])[depth : depth + 1]:
                        groups.setdefault(part, []).append(name)
                if len(names) > CROWD:
                    self._by_folder[key] = groups
            if folder not in groups:
                break
            names = groups[folder]
        return names

    def _fit(self, folder: str, file_name: str, name: str) -> Fit:
        found_folder, _, found_name = name.rpartition("/")
        written, found = (_outwards(folder), _outwards(found_folder)) if folder else ((), ())
        fit = Fit.WHOLE if len(written) <= len(found) else Fit.END
        for written_part, found_part in zip(written, found, strict=False):
            if written_part != found_part:
                # cats/1.png is missing, and is not dogs/1.png, if there is a folder cats.
                if written_part in self._folder_names:
                    return Fit.NONE
                fit = Fit.END
                break
        if file_name != found_name and ENDING.search(file_name):
            found_stem = folded(ENDING.sub("", found_name))
            if folded(file_name) not in (folded(found_name), found_stem):
                return Fit.END if folded(ENDING.sub("", file_name)) == found_stem else Fit.NONE
        return fit


def plain_path(cell: str) -> str:
    """With forward slashes, and without empty parts or `./`."""
    path = cell.replace("\\", "/")
    if "./" not in path and "//" not in path:
        return path
    parts = [part for part in path.split("/") if part not in ("", ".")]
    return "/" * path.startswith("/") + "/".join(parts)


def _stem(file_name: str) -> str:
    stem = folded(ENDING.sub("", file_name))
    # A spreadsheet turns the ID 007 into 7, and pandas turns it into 7.0.
    number = stem.removesuffix(".0")
    return number.lstrip("0") or "0" if number.isdigit() else stem


@lru_cache(4096)
def _outwards(folder: str) -> tuple[str, ...]:
    return tuple(folded(part) for part in reversed(folder.split("/")) if part)
