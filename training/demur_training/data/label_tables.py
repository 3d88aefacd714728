"""Opening a table of any kind, and deciding which of its columns hold what.

A column gets its role from a flag or from its name. What its cells hold can stop the reading, but
never chooses between two columns.
"""

import io
import json
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from demur.cells import NO_VALUE, clean_text, loose_spelling, some, squashed, words
from demur.core.errors import DataError, OptionError
from demur.core.tags import read_part
from demur.tables import (
    JSON_ENDINGS,
    WORKBOOK_ENDINGS,
    Table,
    json_rows,
    table_of_rows,
    text_table,
    workbook_tables,
)
from demur_training.data.files import Files, Spool
from demur_training.data.folders import split_mentioned, split_named
from demur_training.data.request import NO_COLUMN, Findings
from demur_training.data.splits import Split
from demur_training.extras import require_extra

# Things of which there are usually several images.
SUBJECTS = re.compile("(lesion|case|study|series|specimen|video|person|participant|animal)(u?id)?")
# An ID with fewer values may as well be the camera or the annotator.
FEWEST_GUESSED_GROUPS = 10
YES, NO = ("true", "t", "yes", "y", "x"), ("false", "f", "no", "n", "")
LABEL_STUDIO = "Label Studio"
# What Label Studio adds to every row.
BOOKKEEPING = ("lead_time", "annotation_id", "id", "annotator", "created_at", "updated_at")
# The column that gets an image's outlines and boxes from Label Studio, as JSON.
REGIONS = "regions"


def open_tables(files: Files, name: str, findings: Findings) -> tuple[list[Table], Spool | None]:
    """A file's tables, and any pictures that it holds itself. Its cells then name those."""
    if name.lower().endswith(".parquet"):
        return _parquet(files, name)
    if name.lower().endswith(WORKBOOK_ENDINGS):
        return [table for table in workbook_tables(name, files.read(name)) if table.header], None
    text, encoding = findings.decode(name, files.read(name))
    if name.lower().endswith(JSON_ENDINGS):
        parts = json_rows(name, text).items()
        return [
            _label_studio_table(n, rows) or table_of_rows(n, encoding, rows) for n, rows in parts
        ], None
    table = text_table(name, text, encoding)
    rows = (dict(zip(table.header, cells, strict=True)) for _, cells in table.rows())
    return [_label_studio_table(name, rows) or table], None


def _label_studio_table(name: str, rows: Iterable[dict[str, Any]]) -> Table | None:
    """None unless the first row is a task of Label Studio's."""
    tasks = iter(rows)
    first = next(tasks, {})
    if not _is_from_label_studio(first):
        return None
    try:
        annotations = [each for task in (first, *tasks) for each in _label_studio_rows(task)]
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise DataError(f"{name} is not as Label Studio exports it: {error!r}.") from error
    return table_of_rows(name, LABEL_STUDIO, annotations)


def _is_from_label_studio(row: dict[str, Any]) -> bool:
    has_results = any(str(cell).startswith("[{") for cell in row.values())
    is_short_form = "lead_time" in row and ("annotation_id" in row or has_results)
    return is_short_form or ("data" in row and "annotations" in row)


def _label_studio_rows(task: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """A row for each annotation, from JSON, JSON-MIN or CSV. Predictions give no label."""
    if "annotations" in task:
        done = [each for each in task["annotations"] if not each.get("was_cancelled")]
        # What was uploaded with the image is not what the annotator said.
        data = {name: cell for name, cell in task["data"].items() if name not in ("label", "value")}
        for annotation in done or [{"result": []}]:
            yield data | _label_studio_cells([r.get("value", {}) for r in annotation["result"]])
        return
    row: dict[str, Any] = {}
    for name, cell in task.items():
        value = json.loads(cell) if str(cell).startswith(('[{"', '{"')) else cell
        results = value if isinstance(value, list) else [value]
        if results and isinstance(results[0], dict):
            cells = _label_studio_cells(results)
            row |= cells | ({name: cells["value"]} if "value" in cells else {})
        elif name not in BOOKKEEPING:
            row[name] = cell
    yield row


def _label_studio_cells(results: list[dict[str, Any]]) -> dict[str, Any]:
    regions = [result for result in results if result.keys() & {"points", "rle", "x"}]
    cells = {
        "label": [choice for result in results for choice in result.get("choices", ())],
        "value": [result["number"] for result in results if "number" in result],
        REGIONS: json.dumps(regions) if regions else None,
    }
    return {name: cell for name, cell in cells.items() if cell}


def _parquet(files: Files, name: str) -> tuple[list[Table], Spool | None]:
    require_extra("parquet")
    import pyarrow
    from pyarrow.parquet import ParquetFile

    spool = Spool(files.place / name)

    def cell(column: str, value: Any) -> Any:
        if isinstance(value, dict) and "bytes" in value:
            value = value["bytes"] or value.get("path")
        if isinstance(value, bytes):
            inside = f"{name}/{column}/{len(spool.sizes):07}.png"
            spool.add(inside, io.BytesIO(value))
            return inside[name.rfind("/") + 1 :]  # Relative to the table, as any path in it is.
        # Hugging Face records the names of a column's class numbers, and writes -1 for none.
        feature = features.get(column)
        if isinstance(feature, dict) and "names" in feature and isinstance(value, int):
            return feature["names"][value] if 0 <= value < len(feature["names"]) else None
        return value

    try:
        with files.open(name) as file:
            table = ParquetFile(file)
            recorded = json.loads((table.schema_arrow.metadata or {}).get(b"huggingface", "{}"))
            features = recorded.get("info", {}).get("features", {})
            stored = (row for batch in table.iter_batches(256) for row in batch.to_pylist())
            rows = [{column: cell(column, row[column]) for column in row} for row in stored]
    except (pyarrow.ArrowException, ValueError, OSError) as error:
        raise DataError(f"{name} is not a readable Parquet file: {error}.") from error
    return [table_of_rows(name, "Parquet", rows)], spool if spool.sizes else None


def asked_column(table: Table, role: str, findings: Findings) -> int | None:
    name = findings.flag(f"{role}_column", table.header)
    index = table.called(name) if name and name != NO_COLUMN else None
    if index is not None:
        findings.flags_used.add(f"{role}_column")
    return index


def find_column(
    table: Table, role: str, findings: Findings, taken: Collection[int | None] = ()
) -> int | None:
    """The column that a flag names for this role, or else the one with a usual name."""
    asked = asked_column(table, role, findings)
    if asked is not None or findings.flag(f"{role}_column") == NO_COLUMN:
        return asked
    return only_one(table, role, table.usual(role, taken))


def tag_columns(table: Table, findings: Findings) -> dict[str, int]:
    """By the tag's name. An export heads one `tag:NAME` where the name alone means another role."""
    columns = {}
    for name in findings.request.tag_names:
        marked = f"tag:{name}"
        columns[name] = table.called(marked if marked in table.header else name)
    return {name: index for name, index in columns.items() if index is not None}


def study_column(table: Table, findings: Findings) -> int | None:
    """Only a flag says that images are answered together, or else Demur's own export."""
    is_export = {"sampling", "case", "study"} <= set(table.header)
    if is_export and not findings.request.study_column:
        return table.called("study")
    return asked_column(table, "study", findings)


def read_parts(table: Table, columns: dict[str, int]) -> list[str]:
    """Each row's tags. An empty cell is no tag, but `NA` may well be a site."""
    if not columns:
        return [""] * len(table.lines)
    rows, parts = list(zip(*map(table.cells, columns.values()), strict=True)), {}
    for row in dict.fromkeys(rows):
        values = zip(columns, map(clean_text, row), strict=True)
        try:
            parts[row] = read_part({name: value for name, value in values if value})
        except OptionError as error:
            raise DataError(f"{table.name}, line {table.lines[rows.index(row)]}: {error}") from None
    return [parts[row] for row in rows]


def only_one(table: Table, role: str, found: Sequence[int]) -> int | None:
    if len(found) > 1:
        first, second = (table.header[index] for index in found[:2])
        flag = "label" if role in ("value", "mask") else role
        raise DataError(
            f"{table.name}: both '{first}' and '{second}' could be the {role} column; "
            f"choose with --{flag}-column. {table.describe()}"
        )
    return found[0] if found else None


@lru_cache(1024)
def yes_or_no(cell: str) -> bool | None:
    """None if it is neither. An empty cell is a no."""
    try:
        return {1.0: True, 0.0: False}.get(float(cell.replace(",", ".")))
    except ValueError:
        return cell.casefold() in YES if cell.casefold() in (*YES, *NO) else None


def is_id(name: str) -> bool:
    return words(name)[-1:] in (["id"], ["uid"], ["uuid"]) or bool(
        SUBJECTS.fullmatch(squashed(name))
    )


@dataclass(frozen=True)
class Roles:
    """The columns that a table of labels and a table of scores have alike."""

    table: Table
    split: int | None
    group: int | None
    sampling: int | None
    tags: dict[str, int]
    study: int | None

    @staticmethod
    def columns(
        table: Table, findings: Findings, taken: Collection[int | None]
    ) -> tuple[int | None, int | None, int | None]:
        """The split, the group and the sampling, as far as flags and names tell."""
        taken = [*taken, *tag_columns(table, findings).values(), study_column(table, findings)]
        split, group, sampling = (
            find_column(table, role, findings, taken) for role in ("split", "group", "sampling")
        )
        if split is None and findings.flag("split_column") != NO_COLUMN:
            free = [i for i in range(len(table.header)) if i not in (*taken, group, sampling)]
            split = only_one(table, "split", [i for i in free if _holds_splits(table, i)])
        return split, group, sampling

    @classmethod
    def of_all(
        cls, findings: Findings, tables: Sequence[tuple[Table, int | None, Sequence[int]]]
    ) -> list["Roles"]:
        """From each table with its column of images, and those of their truths, the label first.

        An ID that repeats in one table is the group in all that have it and no other.
        """
        roles = [
            cls(
                table,
                *cls.columns(table, findings, [image, *truths]),
                tag_columns(table, findings),
                study_column(table, findings),
            )
            for table, image, truths in tables
        ]
        ids: dict[str, set[str]] = {}
        for own, (table, image, truths) in zip(roles, tables, strict=True):
            if own.group is None and findings.flag("group_column") != NO_COLUMN:
                for column in set(_repeating_ids(table, image, truths)) - {
                    *own.tags.values(),
                    own.study,
                }:
                    ids.setdefault(table.header[column], set()).update(table.cells(column))
        if not ids:
            return roles
        name = min(ids)
        if len(ids) > 1 or len(ids[name]) < FEWEST_GUESSED_GROUPS:
            found = " and ".join(
                f"'{name}' ({len(values):,} values)" for name, values in ids.items()
            )
            raise DataError(
                f"In {roles[0].table.name}, images share a value of {found}. If they show the same "
                f"patient or object, they must stay in one split: pass --group-column '{name}' or "
                "another. If they are independent, pass --group-column none."
            )
        findings.notes.append(
            f"'{name}' repeats, so it is the group, unless --group-column is none."
        )
        return [replace(r, group=r.table.called(name)) if r.group is None else r for r in roles]

    def rows(self) -> Iterator[tuple[int, Split, str, bool, str, str]]:
        """Each row's line, split and group, whether it is a reviewed case, its tags and study."""
        table = self.table
        splits, groups, samplings, studies = (
            [""] * len(table.lines) if column is None else table.cells(column)
            for column in (self.split, self.group, self.sampling, self.study)
        )
        heading = "" if self.split is None else table.header[self.split]
        meanings = {cell: _split_in(cell, heading) for cell in set(splits)}
        # Joining two groups by mistake is harmless, and parting one is a leak.
        spellings = {cell: "" if cell in NO_VALUE else loose_spelling(cell) for cell in set(groups)}
        rows = zip(
            table.lines,
            splits,
            groups,
            samplings,
            read_parts(table, self.tags),
            studies,
            strict=True,
        )
        for line, cell, group, sampling, part, study in rows:
            split = meanings[cell]
            if split is None:
                raise DataError(
                    f"{table.name}, line {line}: the split {cell[:40]!r} is none of train, val, "
                    "calibration and test. Name another column, or none, with --split-column."
                )
            group, study = spellings[group], "" if study in NO_VALUE else study
            if study:
                # Each patient may number their studies afresh. A study stays in one split.
                group, study = group or loose_spelling(study), repr((group, study))
            yield line, split, group, sampling.casefold() == "reviewed", part, study

    def describe(self, own: dict[str, Sequence[int | None]]) -> list[str]:
        """Which columns are used for what, starting with the caller's `own`."""
        table = self.table
        roles = {**own, "splits": [self.split], "groups": [self.group], "reviews": [self.sampling]}
        roles |= {"tags": list(self.tags.values()), "studies": [self.study]}
        used = []
        for role, columns in roles.items():
            names = [f"'{table.header[index]}'" for index in columns if index is not None]
            used += [f"{role} from {some(names, 6)}"] if names else []
        taken = {index for columns in roles.values() for index in columns}
        rest = [f"'{name}'" for i, name in enumerate(table.header) if name and i not in taken]
        ignored = f" Ignored columns: {some(rest, 20)}." if rest else ""
        notes = [
            f"{table.name} ({table.form}, {len(table.lines):,} rows): {'; '.join(used)}.{ignored}"
        ]
        if table.form.startswith("windows"):
            odd = sorted({cell[:40] for row in table.sample for cell in row if not cell.isascii()})
            notes += [f"It holds {some(odd)}; if that is garbled, pass --encoding."] if odd else []
        return notes


def _split_in(cell: str, heading: str) -> Split | None:
    """A split's name, or yes or no under a heading such as `is_valid`."""
    marked = split_mentioned(heading)
    if cell in NO_VALUE:
        return Split.UNASSIGNED
    if marked is None or yes_or_no(cell) is None:
        return split_mentioned(cell)
    other = Split.TEST if marked is Split.TRAINING else Split.TRAINING
    return marked if yes_or_no(cell) else other


def _holds_splits(table: Table, column: int) -> bool:
    """Whether it is headed as `is_valid` is, or starts with nothing but the names of splits."""
    name, first = table.header[column], {cells[column] for cells in table.sample} - NO_VALUE
    rest = {word for word in words(name) if split_named(word) is None}
    if split_mentioned(name) is None or not rest <= {"is", "in", "set", "image", "for"}:
        return bool(first) and all(
            len(words(c)) < 3 and _split_in(c, "") is not None for c in first
        )
    marks = list(map(yes_or_no, table.cells(column)))
    # `valid` may as well mean that the row is in order, as most rows are.
    if 2 * marks.count(True) > len(marks) and split_mentioned(name) is not Split.TRAINING:
        raise DataError(
            f"In {table.name}, '{name}' marks most rows. If it is their split, pass "
            f"--split-column '{name}'; if not, --split-column none."
        )
    return 2 * marks.count(None) < len(marks)


def _repeating_ids(table: Table, image: int | None, truths: Sequence[int]) -> Iterator[int]:
    """The IDs that several images share, other than because they number the classes."""
    for column, name in enumerate(table.header):
        if column in (image, *truths) or not is_id(name):
            continue
        images = list(map(str, table.lines)) if image is None else table.cells(image)
        ids = [own for own, _ in set(zip(table.cells(column), images, strict=True))]
        ids = [own for own in ids if own not in NO_VALUE]
        classes = table.cells(truths[0]) if truths else [path.rpartition("/")[0] for path in images]
        # Each patient may have a value of their own, but not a class.
        pairs = set(zip(table.cells(column), classes, strict=True))
        is_class = len(pairs) == len(set(ids)) == len(set(classes))
        numbers_classes = is_class and not SUBJECTS.match(squashed(name))
        if 1 < len(set(ids)) < len(ids) and not numbers_classes:
            yield column
