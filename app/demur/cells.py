"""What people type into a table's cells: names to compare, and numbers."""

import math
import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from demur.core.errors import DataError

# What R, pandas and spreadsheets write into a cell that has no value.
NO_VALUE = frozenset(("", "NA", "N/A", "#N/A", "NaN", "nan", "NULL", "null"))
PICTURE_NAME = re.compile(r"\.(png|jpe?g|tiff?|bmp|gif|webp|avif|heic|p[bgp]m|dcm)\b", re.I)
NUMBER = re.compile(
    r"(?P<before>[-+$€£¥\u2212\u2013\s]{0,4})(?P<digits>[.,]?[0-9][0-9.,]{0,40})"
    r"(?P<exponent>[eE][-+]?[0-9]+)?\s*(?P<unit>(?:[^\W\d_]|[%°$€£¥])(?:[^\W\d_]|[/^23])*)?"
)
THOUSANDS_GAP = re.compile(r"(?<=[0-9])[\s'\u2019](?=[0-9]{3}(?![0-9]))")
MARKS = {"point": ".", "comma": ","}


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


def loose_spelling(name: str) -> str:
    """Without what a typist or a spreadsheet may change: case, width, a full stop, zeros."""
    plain = unicodedata.normalize("NFKC", clean_text(name)).casefold().removesuffix(".")
    return re.sub(r"^0*(\d+?)([.,]0+)?$", r"\1", plain)


def some(names: Sequence[str], most: int = 3) -> str:
    """The first few of a list, for a message."""
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


class Number(NamedTuple):
    # Its value under each decimal mark with which it makes sense.
    values: dict[str, float]
    unit: str


def parse_number(cell: str) -> Number | None:
    """None if the cell is no finite number."""
    match = NUMBER.fullmatch(THOUSANDS_GAP.sub("", cell))
    if match is None:
        return None
    sign = "-" if re.search("[-\u2212\u2013]", match["before"]) else ""
    values = {}
    for mark, other in (".,", ",."):
        whole, _, fraction = match["digits"].partition(mark)
        has_thousands = re.fullmatch(rf"[1-9][0-9]{{0,2}}(\{other}[0-9]{{3}})+", whole)
        if (other not in whole or has_thousands) and (fraction.isdigit() or not fraction):
            digits = f"{whole.replace(other, '')}.{fraction}"
            values[mark] = float(sign + digits + (match["exponent"] or ""))
    if not values or not all(map(math.isfinite, values.values())):
        return None
    return Number(values, re.sub("[^$€£¥]", "", match["before"]) + (match["unit"] or ""))


def read_numbers(
    cells: Iterable[str], where: Callable[[str], str], mark: str | None, usual_mark: str | None
) -> dict[str, float]:
    """The value of each cell of a column that is a number. `where` names a cell in an error.

    `mark` is the decimal mark if the user gave it. Otherwise a cell such as `2,5`, which makes
    sense under one mark only, tells it. If none does, `usual_mark` settles cells that hold it.
    """
    parsed = {cell: parse_number(cell) for cell in cells}
    readings = {cell: number.values for cell, number in parsed.items() if number}
    telling = {min(values): cell for cell, values in readings.items() if len(values) == 1}
    unclear = [cell for cell, values in readings.items() if len(set(values.values())) > 1]
    if mark is not None:
        for told, cell in telling.items():
            if told != mark:
                raise DataError(f"{where(cell)} does not have '{mark}' as its decimal mark.")
    elif len(telling) == 1:
        mark = min(telling)
    elif not unclear or (usual_mark and not telling and all(usual_mark in c for c in unclear)):
        mark = usual_mark or "."
    else:
        by_point, by_comma = (readings[unclear[0]][each] for each in ".,")
        raise DataError(f"{where(unclear[0])} may be {by_point:.10g} or {by_comma:.10g}.")
    return {cell: values.get(mark, min(values.values())) for cell, values in readings.items()}
