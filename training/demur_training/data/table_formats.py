"""A table file of any format as rows of text cells, before it is known which row is the header."""

import csv
import io
import json
import posixpath
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from demur.core.errors import DataError
from demur.tables import from_text
from demur_training.data.files import Files, Spool
from demur_training.data.text import decode_text
from demur_training.extras import require_extra

# A line's number and its cells.
Record = tuple[int, list[str]]

DELIMITERS = ",;\t| "
# For a list of paths and labels whose paths hold spaces too.
LAST_SPACE = "  "


@dataclass(frozen=True)
class Sheet:
    name: str
    form: str
    # The ways to cut it into cells, by delimiter. Formats other than text have one, under "".
    readings: dict[str, Callable[[], Iterator[Record]]]
    # The format itself names the columns, in the first record.
    headed: bool = False
    # Images that the table holds in its cells; those cells are names of these files.
    embedded: Files | None = None


def read_sheets(files: Files, name: str, encoding: str | None) -> list[Sheet]:
    ending = posixpath.splitext(name)[1].lower()
    if ending == ".parquet":
        return [_parquet(files, name)]
    if ending in (".xlsx", ".xlsm", ".xls", ".ods"):
        return _workbook(files, name)
    text, encoding = decode_text(name, files.read(name), encoding)
    if text.startswith("```"):  # Pasted from a chat or a README.
        text = "\n" + text.partition("\n")[2].rstrip().removesuffix("```")
    if "json" in ending:
        return [Sheet(name, encoding, {"": partial(_named, _json(name, text))}, headed=True)]
    content = text.encode(errors="replace")
    readings = {mark: partial(_delimited, name, content, mark) for mark in DELIMITERS}
    return [Sheet(name, encoding, {**readings, LAST_SPACE: partial(_at_last_space, content)})]


def _tidy(rows: Iterable[tuple[int, Iterable[str]]]) -> Iterator[Record]:
    """Rows that hold something, without their trailing empty cells."""
    for line, row in rows:
        cells = [cell.strip().strip("\0\u200b\ufeff") for cell in row]
        if "'" in "".join(cells):
            cells = list(map(from_text, cells))
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            yield line, cells


def _text(value: object) -> str:
    if isinstance(value, list):
        return "|".join(map(_text, value))
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return "" if value is None else str(value)


def _delimited(name: str, content: bytes, delimiter: str) -> Iterator[Record]:
    lines = io.TextIOWrapper(io.BytesIO(content), "utf-8", newline="")
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    try:
        yield from _tidy((reader.line_num, row) for row in reader)
    except csv.Error as error:
        raise DataError(f"{name}, line {reader.line_num}: {error}.") from error


def _at_last_space(content: bytes) -> Iterator[Record]:
    lines = enumerate(io.TextIOWrapper(io.BytesIO(content), "utf-8"), start=1)
    return _tidy((number, line.rsplit(maxsplit=1)) for number, line in lines)


def _workbook(files: Files, name: str) -> list[Sheet]:
    from python_calamine import CalamineError, CalamineWorkbook

    try:
        with files.open(name) as file:
            book = CalamineWorkbook.from_filelike(file)
            tabs = {
                title: book.get_sheet_by_name(title).to_python(skip_empty_area=False)
                for title in book.sheet_names
            }
    except CalamineError as error:
        raise DataError(f"{name} is not a readable workbook: {error}.") from error

    def records(title: str) -> Iterator[Record]:
        return _tidy((line, map(_text, row)) for line, row in enumerate(tabs[title], start=1))

    return [
        Sheet(
            f"{name}:{title}" if len(tabs) > 1 else name, "workbook", {"": partial(records, title)}
        )
        for title in tabs
    ]


def _json(name: str, text: str) -> list[dict[str, str]]:
    """The rows of one object a line, a list of objects, or an object of files and their labels."""
    values, decoder, end = [], json.JSONDecoder(), 0
    try:
        while (start := _after_blanks(text, end)) < len(text):
            value, end = decoder.raw_decode(text, start)
            values.append(value)
        if len(values) == 1 and isinstance(values[0], list):
            values = values[0]
        elif len(values) == 1 and isinstance(values[0], dict) and not name.lower().endswith("l"):
            lists = [v for v in values[0].values() if isinstance(v, list) and _are_objects(v)]
            values = (
                lists[0]
                if lists
                else [
                    {"path": key, **(value if isinstance(value, dict) else {"label": value})}
                    for key, value in values[0].items()
                ]
            )
        return [dict(_flattened("", value)) for value in values]
    except (ValueError, RecursionError) as error:
        raise DataError(f"{name} is not valid JSON: {error}.") from error


def _are_objects(values: list[Any]) -> bool:
    return bool(values) and all(isinstance(value, dict) for value in values)


def _after_blanks(text: str, position: int) -> int:
    while position < len(text) and text[position].isspace():
        position += 1
    return position


def _flattened(key: str, value: Any) -> Iterator[tuple[str, str]]:
    """`{"data": {"image": 1}}` has the column `data.image`."""
    if isinstance(value, dict):
        for inner, content in value.items():
            yield from _flattened(f"{key}.{inner}" if key else inner, content)
    elif isinstance(value, list) and _are_objects(value):
        cells: dict[str, dict[str, None]] = {}
        for item in value:
            for column, cell in _flattened(key, item):
                cells.setdefault(column, {})[cell] = None
        yield from ((column, "|".join(distinct)) for column, distinct in cells.items())
    else:
        yield key or "path", _text(value)


def _named(rows: list[dict[str, str]]) -> Iterator[Record]:
    header = list(dict.fromkeys(column for row in rows for column in row))
    yield 0, header
    yield from _tidy(enumerate(([row.get(c, "") for c in header] for row in rows), start=1))


def _parquet(files: Files, name: str) -> Sheet:
    require_extra("parquet")
    import pyarrow
    from pyarrow.parquet import ParquetFile

    spool = Spool(files.place / name)

    def cell(column: str, line: int, value: Any) -> str:
        if isinstance(value, dict) and "bytes" in value:
            value = value["bytes"] or value.get("path")
        if isinstance(value, bytes):
            spool.add(key := f"{name}/{column}/{line:07}", io.BytesIO(value))
            return key[name.rfind("/") + 1 :]  # Relative to the table, as any path in it is.
        if column in class_names and isinstance(value, int):
            return class_names[column].get(value, "")
        return _text(value)

    try:
        with files.open(name) as file:
            table = ParquetFile(file)
            header, class_names = table.schema_arrow.names, _class_names(table.schema_arrow)
            rows = (row for batch in table.iter_batches(256) for row in batch.to_pylist())
            records = [
                (line, [cell(column, line, row[column]) for column in header])
                for line, row in enumerate(rows, start=1)
            ]
    except (pyarrow.ArrowException, ValueError, OSError) as error:
        raise DataError(f"{name} is not a readable Parquet file: {error}.") from error
    readings = {"": partial(_tidy, [(0, header), *records])}
    return Sheet(name, "Parquet", dict(readings), True, spool if spool.sizes else None)


def _class_names(schema: Any) -> dict[str, dict[int, str]]:
    """What Hugging Face records of each column of class numbers. It writes -1 for no label."""
    recorded = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    return {
        column: dict(enumerate(feature["names"]))
        for column, feature in recorded.get("info", {}).get("features", {}).items()
        if isinstance(feature, dict) and "names" in feature
    }
