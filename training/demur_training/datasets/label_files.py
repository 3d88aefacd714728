"""A table of paths and labels, with optional groups and splits."""

import functools
import os
from pathlib import Path, PurePosixPath

from demur.errors import DataError
from demur.images import is_clutter
from demur_training.datasets.source import Entry, Source, clean_text, loose_spelling, split_named
from demur_training.datasets.splits import Split
from demur_training.datasets.tables import Row, read_table

# What R, pandas and spreadsheets write into a cell that has no value.
NO_VALUE = {"", "NA", "N/A", "#N/A", "NaN", "nan", "NULL", "null"}


def read_label_file(path: Path) -> Source:
    locate = _Locator(path.parent)
    rows = read_table(path, lambda cell: os.path.isfile(locate(cell)))  # noqa: PTH113
    entries: dict[str, Entry] = {}
    for row in rows:
        entry = _entry(path, row)
        if is_clutter(PurePosixPath(entry.name).name):
            continue
        earlier = entries.setdefault(entry.name, entry)
        if earlier != entry:
            raise DataError(
                f"{path}, line {row.line}: '{entry.name}' is listed before with another label, "
                "split or group."
            )
    if not entries:
        raise DataError(f"{path} lists no images.")
    names = sorted(entries)
    return Source.of_entries([entries[name] for name in names], lambda row: locate(names[row]))


def _entry(path: Path, row: Row) -> Entry:
    for column in ("path", "label"):
        if row.cells[column] in NO_VALUE:
            found = f" ('{row.cells[column]}' means no value)" if row.cells[column] else ""
            raise DataError(f"{path}, line {row.line}: the {column} is missing{found}.")
    spelling = row.cells.get("split", "")
    split = Split.UNASSIGNED if spelling in NO_VALUE else split_named(spelling)
    if split is None:
        raise DataError(
            f"{path}, line {row.line}: the split '{spelling}' is none of "
            "train, val, calibration and test."
        )
    # Joining two groups by mistake is harmless, and parting one is a leak.
    group = row.cells.get("group", "")
    group = "" if group in NO_VALUE else loose_spelling(group)
    name = PurePosixPath(row.cells["path"].replace("\\", "/")).as_posix()
    reviewed = row.cells.get("sampling", "").casefold() == "reviewed"
    return Entry(name, clean_text(row.cells["label"]), split, group, reviewed)


class _Locator:
    """Finds a listed file as Windows or macOS would, whatever its case or form of accents."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._listing = functools.cache(_listing)

    def __call__(self, name: str) -> Path:
        relative = Path(name.replace("\\", "/"))
        if os.path.exists(self._folder / relative):  # noqa: PTH110
            return self._folder / relative
        place = self._folder
        for part in relative.parts:
            matches = self._listing(place).get(clean_text(part).casefold(), [])
            place /= matches[0] if len(matches) == 1 else part
        return place


def _listing(folder: Path) -> dict[str, list[str]]:
    names: dict[str, list[str]] = {}
    try:
        for entry in folder.iterdir():
            names.setdefault(clean_text(entry.name).casefold(), []).append(entry.name)
    except (OSError, ValueError):
        pass  # The file is then reported as missing.
    return names
