"""A column of numbers, written with decimal points or with decimal commas."""

import math
import re
from collections.abc import Iterable
from typing import NamedTuple

from demur.core.errors import DataError
from demur_training.data.names import NO_VALUE
from demur_training.data.request import Findings
from demur_training.data.tables import Table

NUMBER = re.compile(
    r"(?P<currency>[$€£¥]?)\s*(?P<sign>[-+\u2212\u2013]?)(?P<digits>[0-9.,]*[0-9][0-9.,]*)"
    r"(?P<exponent>[eE][-+]?[0-9]+)?\s*(?P<unit>(?:[^\W\d_]|[%°$€£¥])(?:[^\W\d_]|[/²³])*)?"
)
THOUSANDS_GAP = re.compile(r"(?<=[0-9])[\s'\u2019](?=[0-9]{3}(?![0-9]))")
GROUPED = r"[1-9][0-9]{{0,2}}(\{0}[0-9]{{3}})+"
MARKS = {"point": ".", "comma": ","}


class Written(NamedTuple):
    # Its value under each decimal mark with which it makes sense.
    values: dict[str, float]
    unit: str


def parse(cell: str) -> Written | None:
    """None if the cell is no finite number."""
    if not (match := NUMBER.fullmatch(THOUSANDS_GAP.sub("", cell))):
        return None
    values = {}
    for mark, other in (".,", ",."):
        whole, _, fraction = match["digits"].partition(mark)
        is_whole = other not in whole or re.fullmatch(GROUPED.format(other), whole)
        if is_whole and (fraction.isdigit() or not fraction):
            size = float(f"{whole.replace(other, '')}.{fraction}{match['exponent'] or ''}")
            values[mark] = size if match["sign"] in ("", "+") else -size
    if not values or not all(map(math.isfinite, values.values())):
        return None
    return Written(values, match["currency"] + (match["unit"] or ""))


def holds_numbers(cells: Iterable[str]) -> bool:
    """Whether most cells that hold anything do. The others are reported on their lines."""
    found = [parse(cell) is not None for cell in cells if cell not in NO_VALUE]
    return 2 * sum(found) > len(found)


def read_numbers(table: Table, column: int, findings: Findings) -> list[float | None]:
    """None where a cell is no number."""
    cells = table.columns[column]
    written = {cell: found for cell in dict.fromkeys(cells) if (found := parse(cell))}

    def where(cell: str) -> str:
        return f"'{cell}' on line {table.lines[cells.index(cell)]}"

    units = {found.unit: cell for cell, found in reversed(written.items())}
    if len(units) > 1:
        first, second = sorted(units.values(), key=cells.index)[:2]
        raise DataError(
            f"{table.name}: {where(first)} and {where(second)} may be in different units. "
            "Write all the values in one unit."
        )
    if unit := next(iter(units), ""):
        findings.notes.append(f"{table.name}: the values are read without their '{unit}'.")

    # A cell that makes sense under one mark only tells which mark the column uses.
    telling = {next(iter(w.values)): cell for cell, w in written.items() if len(w.values) == 1}
    unclear = [cell for cell, found in written.items() if len(set(found.values.values())) > 1]
    if asked := findings.request.decimal:
        mark = MARKS[asked]
        if other := next((cell for told, cell in telling.items() if told != mark), None):
            raise DataError(f"{table.name}: {where(other)} has no decimal {asked}.")
    elif len(telling) == 1:
        mark = next(iter(telling))
    elif not unclear or (not telling and _writes_points(table) and "," not in "".join(unclear)):
        mark = "."
    else:
        by_point, by_comma = (written[unclear[0]].values[each] for each in ".,")
        raise DataError(
            f"{table.name}: {where(unclear[0])} may be {by_point:.10g} or {by_comma:.10g}. "
            "Say which mark is the decimal one with --decimal point or --decimal comma."
        )
    values = {c: w.values.get(mark, next(iter(w.values.values()))) for c, w in written.items()}
    return [values.get(cell) for cell in cells]


def _writes_points(table: Table) -> bool:
    """Semicolons and tabs are what programs use where the comma is the decimal mark."""
    return table.delimiter not in (";", "\t")
