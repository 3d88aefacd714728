"""Comparing what people typed: classes, groups, columns, and the names of splits."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from functools import lru_cache

from demur.core.errors import DataError
from demur_training.data.splits import Split

# What R, pandas and spreadsheets write into a cell that has no value.
NO_VALUE = frozenset(("", "NA", "N/A", "#N/A", "NaN", "nan", "NULL", "null"))
YES, NO = ("true", "t", "yes", "y", "x"), ("false", "f", "no", "n", "")
SPLIT_SPELLINGS = {
    Split.TRAINING: "train|training",
    Split.VALIDATION: "val|valid|validate|validation|dev",
    Split.CALIBRATION: "cal|calib|calibration",
    Split.TEST: "test|testing|holdout",
}


def clean_text(text: str) -> str:
    """One spelling for text that looks the same: composed accents, single plain spaces."""
    if not text.isascii():
        text = re.sub("[\u200b\ufeff]", "", text.encode(errors="replace").decode())
        text = unicodedata.normalize("NFC", text)
    return " ".join(text.split())


def folded(name: str) -> str:
    """A file's name as Windows and macOS compare it."""
    return clean_text(name).casefold()


def squashed(name: str) -> str:
    """A column's name without case, spaces or punctuation."""
    return re.sub(r"[\W_]", "", folded(name))


def words(name: str) -> list[str]:
    """The words of `PublicTest_2` are public and test."""
    return re.findall(r"[^\W\d_]+", folded(re.sub("(?<=[a-z])(?=[A-Z])", " ", name)))


def natural_order(name: str) -> tuple[list[str | int], str]:
    pieces = re.split(r"(\d{1,18})", name.casefold())
    return [int(piece) if index % 2 else piece for index, piece in enumerate(pieces)], name


def loose_spelling(name: str) -> str:
    """Without what a typist or a spreadsheet may change: case, width, a full stop, zeros."""
    plain = unicodedata.normalize("NFKC", clean_text(name)).casefold().removesuffix(".")
    return re.sub(r"^0*(\d+?)([.,]0+)?$", r"\1", plain)


def check_distinct(classes: Sequence[str]) -> None:
    seen: dict[str, str] = {}
    for name in classes:
        key = loose_spelling(name)
        if key in seen:
            raise DataError(
                f"The labels '{seen[key]}' and '{name}' may or may not be one class. "
                "Spell them alike, or make them differ more."
            )
        seen[key] = name


@lru_cache(1024)
def yes_or_no(cell: str) -> bool | None:
    """None if it is neither. An empty cell is a no."""
    try:
        return {1.0: True, 0.0: False}.get(float(cell.replace(",", ".")))
    except ValueError:
        word = cell.casefold()
        return True if word in YES else False if word in NO else None


def split_named(name: str) -> Split | None:
    """The split that is the whole of this name, such as `Test_Set`."""
    for split, spellings in SPLIT_SPELLINGS.items():
        if re.fullmatch(rf"({spellings})[ _-]?(set|data|images)?", loose_spelling(name)):
            return split
    return None


def split_mentioned(name: str) -> Split | None:
    """The one split that is a word of this name, such as `parts_test`."""
    found = {split_named(word) for word in words(name)} - {None}
    return found.pop() if len(found) == 1 else None


def splits_among(names: Iterable[str]) -> dict[str, Split]:
    """Which of these sibling folders or files are splits.

    `test_tube` may be a class, so a longer name counts only beside its like for another split, or
    where every sibling mentions a split.
    """
    mentions = {name: split_mentioned(name) for name in set(names)}
    splits = {name: split for name, split in mentions.items() if split is not None}
    if len(splits) == len(mentions) and len(set(splits.values())) > 1:
        return splits
    rest = {name: " ".join(w for w in words(name) if split_named(w) is None) for name in splits}
    alike: dict[str, set[Split]] = {}
    for name, split in splits.items():
        alike.setdefault(rest[name], set()).add(split)
    return {
        name: split
        for name, split in splits.items()
        if len(alike[rest[name]]) > 1 or split_named(name) is not None
    }


def some(names: list[str], most: int = 3) -> str:
    """The first few of a list, for a message."""
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest
