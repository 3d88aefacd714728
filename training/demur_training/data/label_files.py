"""The rows of a table as entries: each with its file, label, split and group."""

import re
from collections.abc import Iterator, Sequence
from functools import lru_cache

from demur.core.errors import DataError
from demur.images import is_clutter
from demur_training.data.columns import Columns, splits_by_cell
from demur_training.data.matching import Fit, plain_path
from demur_training.data.named_splits import take_splits_from_names
from demur_training.data.names import (
    NO_VALUE,
    clean_text,
    loose_spelling,
    split_mentioned,
    yes_or_no,
)
from demur_training.data.request import NO_COLUMN, DataRequest, Findings, by_folder, some
from demur_training.data.source import COPIES, Entry, check_labels
from demur_training.data.splits import Split

# Roboflow names each augmented copy after its original, and then adds this.
COPY_SUFFIX = re.compile(r"\.rf\.[0-9a-f]{32}\.\w+$")

# What each row says of its image, or why that cannot be used.
Labels = Sequence[str | DataError]


def read_entries(columns: Columns, findings: Findings, labels: Labels | None = None) -> list[Entry]:
    """Rows whose file or label is missing become problems. Without a label column, it is ''.

    `labels` are for a column that holds something other than classes.
    """
    table, matcher = columns.table, columns.table.matcher
    _check_quotes(columns)
    labels = _labels(columns, findings) if labels is None else labels
    folder, tables_split = table.folder, split_mentioned(table.name.rpartition("/")[2])
    entries: list[Entry] = []
    fits: list[Fit] = []
    details = zip(labels, _splits(columns), _groups(columns), _reviewed(columns), strict=True)
    for line, cell, (label, split, group, reviewed) in zip(
        table.lines, table.columns[columns.path], details, strict=True
    ):
        if is_clutter(cell.replace("\\", "/").rpartition("/")[2]):
            continue
        if isinstance(label, DataError):
            findings.problems.append(f"{table.name}, line {line}: {label} ({cell}).")
            continue
        expected = tables_split if split is Split.UNASSIGNED else split
        fit, names = matcher.find(cell, folder, label, expected)
        if len(names) > 1:
            raise DataError(
                f"{table.name}, line {line}: '{cell}' could be {some(list(names))}. "
                "Name the folder of the images with --images, or write more of each path."
            )
        if cell in NO_VALUE and not names:
            findings.problems.append(f"{table.name}, line {line}: the path is missing.")
        elif columns.label and not label:
            findings.problems.append(f"{table.name}, line {line}: the label is missing ({cell}).")
        elif not names:
            findings.problems.append(f"{table.name}, line {line}: there is no file {cell}.")
        else:
            entries.append(Entry(matcher.files, names[0], label, split, group, reviewed, line))
            fits.append(fit)
    _note_searches(columns, entries, fits, findings)
    return _without_false_matches(columns, entries, fits, findings)


def listed_entries(
    tables: Sequence[tuple[Columns, Labels]], findings: Findings, noun: str
) -> list[Entry]:
    """The images of tables whose labels are `noun`. One without them adds splits and groups."""
    read = [(columns, read_entries(columns, findings, labels)) for columns, labels in tables]
    findings.notes += [columns.describe(noun) for columns, _ in read]
    take_splits_from_names(read)
    entries = merge_repeats([(columns.table.name, own) for columns, own in read])
    if any(columns.label for columns, _ in read):
        findings.note_unlabelled([entry.name for entry in entries if not entry.label])
        entries = [entry for entry in entries if entry.label]
    if not entries:
        raise DataError(
            f"No row of {read[0][0].table.name} can be used. {' '.join(findings.problems[:3])} "
            f"{findings.request.where_to_look}"
        )
    if all(columns.split is None for columns, _ in read):
        forget_sole_split(entries)
    return entries


def forget_sole_split(entries: Sequence[Entry]) -> None:
    """One name for everything says what the user has, not how to split it."""
    if len({entry.split for entry in entries}) == 1:
        for entry in entries:
            entry.split = Split.UNASSIGNED


def group_copies(entries: Sequence[Entry], request: DataRequest) -> None:
    for entry in entries:
        if not entry.group and ".rf." in entry.name and request.group_column != NO_COLUMN:
            original = COPY_SUFFIX.sub("", entry.name.rpartition("/")[2])
            entry.group = f"{COPIES}{entry.label}/{original}"


def merge_repeats(tables: Sequence[tuple[str, list[Entry]]]) -> list[Entry]:
    """One entry for each file, in order of name. Rows may add to each other, but not disagree."""
    merged: dict[str, Entry] = {}
    for table_name, entries in tables:
        for entry in entries:
            first = merged.setdefault(entry.name, entry)
            if first is entry:
                continue
            said = (
                {first.label, entry.label} - {""},
                {first.split, entry.split} - {Split.UNASSIGNED},
                {first.group, entry.group} - {""},
            )
            if any(len(values) > 1 for values in said):
                advice = " Pass the tables that you want as DATA." if len(tables) > 1 else ""
                raise DataError(
                    f"{table_name}, line {entry.line}: '{entry.name}' is listed before with "
                    f"another label, split or group.{advice}"
                )
            first.label, first.group = first.label or entry.label, first.group or entry.group
            first.split = max(first.split, entry.split)
            first.reviewed &= entry.reviewed
    return [merged[name] for name in sorted(merged)]


def _check_quotes(columns: Columns) -> None:
    table = columns.table
    for index in {columns.path, *columns.label, columns.split, columns.group, columns.sampling}:
        cells = _cells(columns, index)
        if "\n" in (text := "".join(cells)) or "\r" in text:
            row = next(row for row, cell in enumerate(cells) if "\n" in cell or "\r" in cell)
            raise DataError(
                f"{table.name}, line {table.lines[row]}: a cell spans lines; is a quote left open?"
            )


def _cells(columns: Columns, index: int | None) -> list[str]:
    return [""] * len(columns.table.lines) if index is None else columns.table.columns[index]


def _labels(columns: Columns, findings: Findings) -> list[str]:
    """'' where a row has none."""
    if len(columns.label) > 1:
        return list(_marked_classes(columns))
    cells = _cells(columns, columns.label[0] if columns.label else None)
    cleaned = {cell: "" if cell in NO_VALUE else clean_text(cell) for cell in dict.fromkeys(cells)}
    classes = set(cleaned.values()) - {""}
    check_labels(classes)
    if several := next((c for c in cleaned if _holds_several(cleaned[c], classes)), None):
        table = columns.table
        doubt = (
            f"{table.name}, line {table.lines[cells.index(several)]}: '{several}' looks like "
            "several labels for one image, and Demur gives each image one class."
        )
        if findings.request.label_column is None:
            raise DataError(
                f"{doubt} To take each such cell as a class of its own, pass "
                f"--label-column '{table.header[columns.label[0]]}'."
            )
        findings.notes.append(f"{doubt} It is taken as a class of its own.")
    return [cleaned[cell] for cell in cells]


def _holds_several(label: str, classes: set[str]) -> bool:
    parts = [part.strip(" '\"[]{}") for part in re.split("[|;,+/]", label)]
    if len(parts) > 1 and ("|" in label or label.startswith(("[", "{"))):
        return True
    return any(len(set(cut)) > 1 and classes.issuperset(cut) for cut in (parts, label.split()))


def _marked_classes(columns: Columns) -> Iterator[str]:
    table = columns.table
    names = [clean_text(table.header[index]) for index in columns.label]
    for line, *cells in zip(table.lines, *(table.columns[i] for i in columns.label), strict=True):
        marked = [name for name, cell in zip(names, cells, strict=True) if yes_or_no(cell)]
        if len(marked) > 1:
            raise DataError(
                f"{table.name}, line {line}: {some(marked)} are all marked, which looks like "
                "several labels for one image, and Demur gives each image one class. Name one "
                f"column, or those of the classes with commas, with --label-column. "
                f"{table.describe()}"
            )
        yield marked[0] if marked else ""


def _splits(columns: Columns) -> Iterator[Split]:
    table = columns.table
    meanings = {} if columns.split is None else splits_by_cell(table, columns.split)
    for line, cell in zip(table.lines, _cells(columns, columns.split), strict=True):
        if (split := meanings.get(cell, Split.UNASSIGNED)) is None:
            raise DataError(
                f"{table.name}, line {line}: the split '{cell}' is none of train, val, "
                "calibration and test. Name another column, or none, with --split-column."
            )
        yield split


def _groups(columns: Columns) -> Iterator[str]:
    # Joining two groups by mistake is harmless, and parting one is a leak.
    spelling = lru_cache(10_000)(lambda cell: "" if cell in NO_VALUE else loose_spelling(cell))
    return map(spelling, _cells(columns, columns.group))


def _reviewed(columns: Columns) -> Iterator[bool]:
    return (cell.casefold() == "reviewed" for cell in _cells(columns, columns.sampling))


def _note_searches(
    columns: Columns, entries: list[Entry], fits: list[Fit], findings: Findings
) -> None:
    searched = [entry for entry, fit in zip(entries, fits, strict=True) if fit is not Fit.EXACT]
    if searched:
        table = columns.table
        folders = by_folder(entry.name for entry in searched)
        cell = table.columns[columns.path][table.lines.index(searched[0].line)]
        findings.notes.append(
            f"{table.name}: files were found by name in {folders}; "
            f"'{plain_path(cell)}' is {searched[0].name}."
        )


def _without_false_matches(
    columns: Columns, entries: list[Entry], fits: list[Fit], findings: Findings
) -> list[Entry]:
    """A row cannot borrow, by the end of its path, a file that another row names in full."""
    if Fit.END not in fits:
        return entries
    claimed = {entry.name for entry, fit in zip(entries, fits, strict=True) if fit > Fit.END}
    table, kept = columns.table, []
    cells = dict(zip(table.lines, table.columns[columns.path], strict=True)) if claimed else {}
    for entry, fit in zip(entries, fits, strict=True):
        if fit is Fit.END and entry.name in claimed:
            problem = f"{table.name}, line {entry.line}: there is no file {cells[entry.line]}."
            findings.problems.append(problem)
        else:
            kept.append(entry)
    return kept
