"""Deciding which of a table's columns hold the file, the label, the split and the group."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from demur.core.errors import DataError
from demur_training.data.matching import ENDING, Fit, plain_path
from demur_training.data.names import (
    NO_VALUE,
    split_mentioned,
    split_named,
    squashed,
    words,
    yes_or_no,
)
from demur_training.data.request import NO_COLUMN, Findings
from demur_training.data.segmentation.pairing import mask_marks
from demur_training.data.splits import Split
from demur_training.data.tables import (
    ROWS_SAMPLED,
    Table,
    column_called,
    files_named,
    usual_columns,
)

# Things of which there are usually several images.
SUBJECTS = re.compile("(lesion|case|study|series|specimen|video|person|participant|animal)(u?id)?")
MOST_SPLIT_SPELLINGS = 10
# An ID with fewer values may as well be the camera or the annotator.
FEWEST_GUESSED_GROUPS = 10


@dataclass(frozen=True)
class Columns:
    """Indices into a table's columns."""

    table: Table
    path: int
    # One column of names, several of yes and no, or none.
    label: tuple[int, ...] = ()
    split: int | None = None
    group: int | None = None
    sampling: int | None = None

    @property
    def unused(self) -> list[int]:
        used = {self.path, *self.label, self.split, self.group, self.sampling}
        table = self.table
        return [i for i, cells in enumerate(table.columns) if i not in used and any(cells)]

    @property
    def says_nothing(self) -> bool:
        """Whether it lists images with no label, group or split, as a table of checksums does."""
        roles = (*self.label, self.group, self.split, self.sampling)
        said = (*roles, *map(split_mentioned, self.table.name.split("/")[-2:]))
        return all(each is None for each in said)

    def describe(self, labels: str = "labels") -> str:
        header = self.table.header
        roles = {"files": [self.path], labels: self.label, "splits": [self.split]}
        roles |= {"groups": [self.group], "reviewed cases": [self.sampling]}
        named = {
            r: [f"'{header[i]}'" for i in found if i is not None] for r, found in roles.items()
        }
        used = "; ".join(f"{role} from {', '.join(n)}" for role, n in named.items() if n)
        ignored = ", ".join(f"'{header[index]}'" for index in self.unused)
        rows = f"{len(self.table.lines):,} rows"
        return f"{self.table.name} ({self.table.form}, {rows}): {used}." + (
            f" Ignored columns: {ignored}." if ignored else ""
        )


def path_column(table: Table, findings: Findings) -> int | None:
    """The column that names files. If none of them is found, the one with the usual name."""
    if (asked := _asked(table, "path", findings)) is not None:
        return asked
    usual = usual_columns(table.header, "path")
    if len(usual) == 1 and names_files(table, usual[0]):
        return usual[0]
    found = {index: names_files(table, index) for index, name in enumerate(table.header) if name}
    # Counting files, not rows, keeps class numbers from passing for the files 0.png and 1.png.
    scores = {
        index: (sum(files.values()), any(map(ENDING.search, table.columns[index][:ROWS_SAMPLED])))
        for index, files in found.items()
        if files and (Fit.EXACT in files.values() or 4 * len(files) >= len(_sample(table, index)))
    }
    # Of several columns of files, those with more words for a mask are not the images.
    marks = {index: _mask_marks(table, index) for index, score in scores.items() if score[1]}
    scores = {
        i: score for i, score in scores.items() if marks.get(i, 0) <= min(marks.values(), default=0)
    }
    if not scores:
        return usual[0] if usual else None
    best = [index for index in scores if scores[index] == max(scores.values())]
    if any(list(found[index]) != list(found[best[0]]) for index in best):
        raise _undecided(table, "path", best)
    return best[0]


def _mask_marks(table: Table, column: int) -> int:
    cell = next(filter(None, table.columns[column]), "")
    return mask_marks(plain_path(cell)) + ("mask" in squashed(table.header[column]))


def names_files(table: Table, column: int) -> dict[str, Fit]:
    return files_named(_sample(table, column), table.matcher, table.folder)


def _sample(table: Table, column: int) -> list[str]:
    cells = table.columns[column]
    return cells[:: max(1, len(cells) // ROWS_SAMPLED)]


def choose_columns(table: Table, path: int, findings: Findings) -> Columns:
    """All that flags, usual names or the cells themselves make plain."""
    asked = {role: _asked(table, role, findings) for role in ("split", "group")}
    label = _asked_labels(table, findings)
    taken = {path, *label, *asked.values()}

    def usual(role: str) -> int | None:
        if asked.get(role) is not None or findings.request.column(role) == NO_COLUMN:
            return asked.get(role)
        found = [index for index in usual_columns(table.header, role) if index not in taken]
        if len(found) > 1:
            raise _undecided(table, role, found)
        return found[0] if found else None

    by_folder = findings.request.folder_level("label") is not None
    if not label and not by_folder and (named := usual("label")) is not None:
        label = (named,)
    columns = Columns(table, path, label, usual("split"), usual("group"), usual("sampling"))
    if columns.split is None and findings.request.split_column != NO_COLUMN:
        columns = replace(columns, split=_split_by_content(columns))
    return columns if label or by_folder else replace(columns, label=_one_hot(columns))


def label_candidates(columns: Columns) -> list[int]:
    """Unused columns whose values repeat as classes do."""
    table, unused = columns.table, [i for i in columns.unused if columns.table.header[i]]
    if len(unused) == 1 and not is_id(table.header[unused[0]]):
        most = len(table.lines) - 1 if len(table.lines) > 10 else len(table.lines)
        return unused if len(set(table.columns[unused[0]])) <= most else []
    return [
        index
        for index in unused
        if not is_id(table.header[index])
        and 2 <= len(set(table.columns[index])) <= len(table.lines) * 2 / 3
    ]


def guess_groups(chosen: Sequence[Columns], findings: Findings) -> list[Columns]:
    """Take an ID column that repeats as the group, in all the tables alike."""
    ungrouped = [columns for columns in chosen if columns.group is None]
    if not ungrouped or findings.request.group_column == NO_COLUMN:
        return list(chosen)
    values: dict[str, set[str]] = {}
    for columns in ungrouped:
        for index in columns.unused:
            if is_id(name := columns.table.header[index]) and _repeats(columns, index):
                values.setdefault(name, set()).update(columns.table.columns[index])
    if not values:
        return list(chosen)
    name = next(iter(values))
    if len(values) > 1 or len(values[name]) < FEWEST_GUESSED_GROUPS:
        found = " and ".join(f"'{name}' ({len(ids):,} values)" for name, ids in values.items())
        raise DataError(
            f"In {ungrouped[0].table.name}, images share a value of {found}. If they show the same "
            f"patient or object, they must stay in one split: pass --group-column '{name}' or "
            "another. If they are independent, pass --group-column none."
        )
    findings.notes.append(
        f"'{name}' repeats, so it is taken as the group; --group-column none undoes that."
    )
    return [
        replace(columns, group=columns.table.header.index(name))
        if columns.group is None and name in columns.table.header
        else columns
        for columns in chosen
    ]


def splits_by_cell(table: Table, column: int) -> dict[str, Split | None]:
    """What each value of a split column means: a split's name, or yes or no under `is_valid`."""
    cells, marked = set(table.columns[column]), split_mentioned(table.header[column])
    if marked is not None and _is_yes_or_no(table, column):
        other = Split.TEST if marked is Split.TRAINING else Split.TRAINING
        meanings = {True: marked, False: other, None: None}
        return {c: Split.UNASSIGNED if c in NO_VALUE else meanings[yes_or_no(c)] for c in cells}
    return {cell: Split.UNASSIGNED if cell in NO_VALUE else split_mentioned(cell) for cell in cells}


def _split_by_content(columns: Columns) -> int | None:
    table, found = columns.table, []
    for index in columns.unused:
        cells, name = table.columns[index], table.header[index]
        rest = {word for word in words(name) if split_named(word) is None}
        is_flag = split_mentioned(name) is not None and rest <= {"is", "in", "set", "image", "for"}
        if is_flag and _is_yes_or_no(table, index):
            # `valid` may as well mean that the row is in order, as most rows are.
            most_are_marked = 2 * sum(yes_or_no(cell) is True for cell in cells) > len(cells)
            if most_are_marked and split_mentioned(name) is not Split.TRAINING:
                raise DataError(
                    f"In {table.name}, '{name}' marks most rows. If it is their split, pass "
                    f"--split-column '{name}'; if not, --split-column none."
                )
            found.append(index)
        elif len(set(cells)) <= MOST_SPLIT_SPELLINGS and _nearly_all(cells, _names_a_split):
            found.append(index)
    if len(found) > 1:
        raise _undecided(table, "split", found)
    return found[0] if found else None


def _one_hot(columns: Columns) -> tuple[int, ...]:
    table = columns.table
    found = tuple(index for index in columns.unused if _is_yes_or_no(table, index))
    return found if len(found) > 1 else ()


def _is_yes_or_no(table: Table, column: int) -> bool:
    return _nearly_all(table.columns[column], lambda cell: yes_or_no(cell) is not None)


def _names_a_split(cell: str) -> bool:
    return len(words(cell)) <= 2 and split_mentioned(cell) is not None


def _nearly_all(cells: list[str], test: Callable[[str], bool]) -> bool:
    """A typo or a total must be reported on its row, and not make the whole column ignored."""
    counts = Counter(cell for cell in cells if cell not in NO_VALUE)
    passing = sum(count for cell, count in counts.items() if test(cell))
    return passing > 0 and passing >= 0.9 * counts.total()


def is_id(name: str) -> bool:
    return words(name)[-1:] in (["id"], ["uid"], ["uuid"]) or bool(
        SUBJECTS.fullmatch(squashed(name))
    )


def _repeats(columns: Columns, index: int) -> bool:
    """Whether different files share its values, other than because it numbers the classes."""
    table = columns.table
    ids, paths = table.columns[index], table.columns[columns.path]
    distinct = set(ids) - NO_VALUE
    if not 1 < len(distinct) < len({p for p, i in zip(paths, ids, strict=True) if i in distinct}):
        return False
    labels = [table.columns[column] for column in columns.label]
    labels = labels or [[path.rpartition("/")[0] for path in paths]]
    return len(set(zip(ids, *labels, strict=True))) > len(set(zip(*labels, strict=True)))


def _asked(table: Table, role: str, findings: Findings) -> int | None:
    name = findings.request.column(role)
    index = None if name == NO_COLUMN else column_called(table.header, name)
    if index is not None:
        findings.flags_used.add(role)
    return index


def _asked_labels(table: Table, findings: Findings) -> tuple[int, ...]:
    if (index := _asked(table, "label", findings)) is not None:
        return (index,)
    names = (findings.request.label_column or "").split(",")
    found = tuple(i for name in names if (i := column_called(table.header, name)) is not None)
    if len(found) < len(names):
        return ()
    findings.flags_used.add("label")
    return found


def _undecided(table: Table, role: str, found: list[int]) -> DataError:
    first, second = (table.header[index] for index in found[:2])
    return DataError(
        f"{table.name}: both '{first}' and '{second}' could be the {role} column; "
        f"choose with --{role}-column. {table.describe()}"
    )
