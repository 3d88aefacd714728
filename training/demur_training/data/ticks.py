"""Several findings for each row of a table: joined in one cell, or a column for each."""

import re
from collections.abc import Collection, Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

from demur.cells import NO_VALUE, clean_text, squashed
from demur.core.errors import DataError
from demur.tables import Table
from demur_training.data.label_tables import LABEL_STUDIO, yes_or_no
from demur_training.data.score_columns import number

# In order of preference, since names that are joined by the first may hold the later ones.
SEPARATORS = "|;,"
NO_FINDING = ("nofinding", "nofindings", "none")


class Ticks(NamedTuple):
    """What is known of one image's findings."""

    present: frozenset[str]
    # The findings that are known to be there or not. None if that is all of them.
    judged: frozenset[str] | None = None


def mark_columns(table: Table, free: Iterable[int]) -> list[int]:
    """Those that mostly say yes or no. A column with a stray cell is among them, to be reported."""
    columns = []
    for index in free:
        filled = [cell for cell in table.cells(index) if cell not in NO_VALUE]
        marks = sum(_is_unknown(cell) or yes_or_no(cell) is not None for cell in filled)
        if 2 * marks > len(filled) and squashed(table.header[index]) not in ("", *NO_FINDING):
            columns.append(index)
    return columns


def read_ticks(table: Table, columns: Sequence[int]) -> list[Ticks | None]:
    """Each row's findings, or None where it says nothing of any."""
    has_usual_name = columns[0] in (*table.usual("findings"), *table.usual("label"))
    if len(columns) > 1 or (mark_columns(table, columns) and not has_usual_name):
        return _read_marks(table, columns)
    return _read_joined(table, columns[0])


@lru_cache(1024)
def _is_unknown(cell: str) -> bool:
    return cell in NO_VALUE or number(cell) == -1


def _read_marks(table: Table, columns: Sequence[int]) -> list[Ticks | None]:
    names = [clean_text(table.header[index]) for index in columns]
    if len(set(names)) < len(names):
        raise DataError(f"{table.name} has two columns for one finding. {table.describe()}")
    rows = list(zip(*map(table.cells, columns), strict=True))
    meanings: dict[tuple[str, ...], Ticks] = {}
    for line, row in zip(table.lines, rows, strict=True):
        if row in meanings:
            continue
        judged = {n: cell for n, cell in zip(names, row, strict=True) if not _is_unknown(cell)}
        for name, cell in judged.items():
            if yes_or_no(cell) is None:
                raise DataError(
                    f"{table.name}, line {line}: '{name}' holds {cell[:40]!r}, and not 1, 0, or -1 "
                    "for unknown. If it is no finding, name those that are with --label-column A,B."
                )
        present = frozenset(name for name, cell in judged.items() if yes_or_no(cell))
        meanings[row] = Ticks(present, frozenset(judged))
    if all(ticks.present == ticks.judged for ticks in meanings.values()):
        raise DataError(
            f"{table.name} never says that a finding is absent, since an empty cell means unknown. "
            "Write 0 where it is absent."
        )
    return [meanings[row] if meanings[row].judged else None for row in rows]


def _read_joined(table: Table, column: int) -> list[Ticks | None]:
    """An empty cell is an image without findings, unless the table has a word for those."""
    cells = table.cells(column)
    distinct = set(cells) - NO_VALUE
    separator = next((mark for mark in SEPARATORS if any(mark in c for c in distinct)), "|")
    meanings: dict[str, Ticks] = {}
    for cell in distinct:
        names = _names_in(cell, separator)
        present = frozenset(name for name in names if squashed(name) not in NO_FINDING)
        if present and present != names:
            line = table.lines[cells.index(cell)]
            raise DataError(f"{table.name}, line {line}: '{cell[:80]}' contradicts itself.")
        meanings[cell] = Ticks(present)
    has_word = any(not ticks.present for ticks in meanings.values())
    # Label Studio leaves the cell of a skipped task empty too.
    if not has_word and table.form != LABEL_STUDIO:
        meanings[""] = Ticks(frozenset())
    return [meanings.get(cell) for cell in cells]


def _names_in(cell: str, separator: str) -> set[str]:
    """Also from a list as Python or JSON writes it."""
    if cell[0] + cell[-1] in ("[]", "{}"):
        parts = [part.strip(" '\"") for part in cell[1:-1].split(separator)]
    else:
        parts = cell.split(separator)
    return set(map(clean_text, parts)) - {""}


def looks_like_several(label: str, labels: Collection[str]) -> bool:
    """Whether a label is a list, or is made of others."""
    parts = [part.strip(" '\"[]{}") for part in re.split("[|;,+/]", label)]
    if len(parts) > 1 and ("|" in label or label.startswith(("[", "{"))):
        return True
    cuts = map(set, (parts, label.split()))
    return any(len(cut) > 1 and all(part in labels for part in cut) for cut in cuts)
