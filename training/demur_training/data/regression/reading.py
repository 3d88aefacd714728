"""Tables with a numeric column as a source."""

import re
from dataclasses import replace

from demur.core.errors import DataError
from demur_training.data.columns import Columns, guess_groups, is_id
from demur_training.data.discovery import Inventory
from demur_training.data.label_files import group_copies, listed_entries
from demur_training.data.names import NO_VALUE
from demur_training.data.regression.numbers import holds_numbers, parse, read_numbers
from demur_training.data.regression.source import RegressionSource
from demur_training.data.request import Findings
from demur_training.data.source import Source
from demur_training.data.tables import usual_columns

# Grades such as 0, 0.5 and 1 may be meant as classes, but no more of them than this.
MOST_GRADES = 20


def is_plainly_regression(inventory: Inventory, findings: Findings) -> bool:
    """Whether the labels are under `value`, or are more fractions than could be classes."""
    for columns in inventory.listing.tables:
        table = columns.table
        if not columns.label and not findings.request.label_column:
            named = usual_columns(table.header, "value")
            if named and holds_numbers(table.columns[named[0]]):
                return True
        elif len(columns.label) == 1:
            cells = set(table.columns[columns.label[0]])
            if not any(map(_is_fraction, cells)) or not holds_numbers(cells):
                continue
            if len(cells) > MOST_GRADES or usual_columns([table.header[columns.label[0]]], "value"):
                return True
            findings.notes.append(
                f"The labels in {table.name} are taken as classes; if they are measurements, "
                "pass --task regression."
            )
    return False


def read_regression(inventory: Inventory, findings: Findings) -> Source:
    listing = inventory.listing
    tables = [_with_values(columns, findings) for columns in listing.tables]
    if not any(columns.label for columns in tables):
        findings.check_flags()
        seen = " ".join([*(columns.table.describe() for columns in tables), *listing.reasons][:3])
        raise DataError(
            f"Regression needs a table of images with a column of numbers, and {inventory.name} "
            f"has none. {seen + ' ' if seen else ''}For classes or masks, pass "
            "--task classification or --task segmentation."
        )
    read = [(c, _cells(c, findings)) for c in guess_groups(tables, findings) if not c.says_nothing]
    entries = listed_entries(read, findings, "values")
    images = [replace(entry, label="") for entry in entries]
    group_copies(images, findings.request)
    return RegressionSource.of(Source.of_entries(images), [float(entry.label) for entry in entries])


def _is_fraction(cell: str) -> bool:
    written = parse(cell)
    return bool(written and not written.unit and re.search(r"[.,]\d*[1-9]", cell))


def _with_values(columns: Columns, findings: Findings) -> Columns:
    """With its column of numbers as the label, or with no label."""
    table = columns.table
    if findings.request.label_column:
        found = list(columns.label) if "label" in findings.flags_used else []
    else:
        free = [*columns.label, *columns.unused]
        numeric = [i for i in free if table.header[i] and holds_numbers(table.columns[i])]
        named = usual_columns(table.header, "value") or usual_columns(table.header, "label")
        found = [i for i in named if i in numeric] or [
            i for i in numeric if not is_id(table.header[i])
        ]
    if len(found) > 1:
        raise DataError(f"{table.describe()} Which holds the values? Name it with --label-column.")
    return replace(columns, label=tuple(i for i in found if holds_numbers(table.columns[i])))


def _cells(columns: Columns, findings: Findings) -> list[str | DataError]:
    table = columns.table
    if not columns.label:
        return [""] * len(table.lines)
    cells = table.columns[columns.label[0]]
    return [
        repr(value)
        if value is not None
        else DataError("the value is missing" if cell in NO_VALUE else f"'{cell}' is not a number")
        for cell, value in zip(cells, read_numbers(table, columns.label[0], findings), strict=True)
    ]
