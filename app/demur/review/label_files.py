"""Reading a file of labels: a table, or an export from Label Studio as JSON, JSON-MIN or CSV."""

import csv
import io
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import islice

from charset_normalizer import from_bytes
from pydantic import ValidationError
from sqlalchemy import Connection

from demur.errors import (
    ConflictError,
    DemurError,
    LimitError,
    NotFoundError,
    OptionError,
)
from demur.review import label_studio, late_labels
from demur.review.label_studio import OUTCOMES, Cells
from demur.schemas.learning import Label, RecordedLabel, RecordedLabels, Refusal
from demur.spreadsheet import from_number, from_text
from demur.storage.database import Database
from demur.webhooks.outbox import Outbox

MOST_ROWS = 10_000
# The columns that can name an image, the preferred one first. Label Studio has an `id` of its own.
NAMING = {"case": "id", "id": "id", "reference": "reference"}
# The columns that can say what the image is.
SAYING = ("outcome", "label", "value", "mask")
ENCODINGS = ["utf_8", "utf_16", "cp1252"]

# One label to record. It gets a transaction of its own.
Step = Callable[[Connection], RecordedLabel]


def read_labels(
    content: bytes, outbox: Outbox, author: str
) -> tuple[list[tuple[str, Step]], RecordedLabels]:
    """The steps with their places in the file, and the outcome of the rows that need none."""
    text, result = _decode(content), RecordedLabels()
    rows = label_studio.read_export(text) if text.lstrip()[:1] in ("[", "{") else _read_table(text)
    by_image: dict[tuple[object, ...], list[tuple[str, Label, bool]]] = defaultdict(list)
    for where, cells in _limited(rows):
        if not any(map(cells.get, SAYING)):
            result.unlabelled += 1
            continue
        try:
            label = _as_label(cells)
        except ValidationError as error:
            first = error.errors()[0]
            cause = ": ".join([*map(str, first["loc"]), first["msg"].removeprefix("Value error, ")])
            result.refused.append(Refusal(where=where, detail=f"It is invalid: {cause}."))
            continue
        image = (label.id,) if label.id else (label.reference, label.model, label.group)
        by_image[image].append((where, label, cells.get("opinion_shown", "").lower() == "true"))

    steps: list[tuple[str, Step]] = []
    for (where, label, seen), *others in by_image.values():
        if any(
            (other.outcome, other.truth) != (label.outcome, label.truth) for _, other, _ in others
        ):
            detail = "The file gives this image different labels."
            result.refused.append(Refusal(where=where, detail=detail))
        else:
            step = partial(
                late_labels.record, outbox=outbox, label=label, author=author, opinion_seen=seen
            )
            steps.append((where, step))
    return steps, result


def take_step(database: Database, where: str, step: Step, result: RecordedLabels) -> None:
    """Record one label, and add what became of it to `result`."""
    try:
        with database.writing() as connection:
            changed = step(connection).changed
    except (NotFoundError, ConflictError, OptionError) as error:
        result.refused.append(Refusal(where=where, detail=str(error)))
    else:
        result.recorded += changed
        result.unchanged += not changed


def _as_label(cells: Cells) -> Label:
    fields: dict[str, object] = {name: cells[name] for name in (*SAYING, "note") if cells.get(name)}
    if "value" in fields:
        fields["value"] = from_number(cells["value"])
    if outcome := OUTCOMES.get(cells.get("label", "")):
        fields["outcome"] = outcome
        del fields["label"]
    if column := next((name for name in NAMING if cells.get(name)), None):
        fields[NAMING[column]] = cells[column]
    narrowing = {name: cells.get(name) or None for name in ("model", "group")}
    return Label.model_validate(fields | narrowing)


def _limited(rows: Iterable[tuple[str, Cells]]) -> list[tuple[str, Cells]]:
    if len(taken := list(islice(rows, MOST_ROWS + 1))) > MOST_ROWS:
        raise LimitError(f"A file may hold {MOST_ROWS:,} labels at most.", code="too_many_labels")
    return taken


def _decode(content: bytes) -> str:
    try:
        text = content.decode("utf-8-sig")
    except UnicodeError:
        text = str(from_bytes(content, cp_isolation=ENCODINGS, threshold=1).best() or "\0")
    if "\0" in text:
        raise _invalid("The file is not text. Save a workbook as CSV.")
    return text.lstrip("\ufeff")


def _read_table(text: str) -> Iterator[tuple[str, Cells]]:
    delimiter = max(",;\t", key=text.partition("\n")[0].count)
    # Label Studio's table has each image in a cell.
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    table = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, strict=True)
    try:
        header = [name.strip().lower() for name in next(table, [])]
        if not (NAMING.keys() & header and set(SAYING) & set(header)):
            raise _invalid(
                "The first line must name the columns: id or reference, and label, value or mask."
            )
        for row in table:
            cells = [from_text(cell.strip()) for cell in row]
            if "value" in header and any(cells[len(header) :]):
                raise _invalid(
                    f"Line {table.line_num} has more cells than the first. "
                    "Put quotes around a value with a decimal comma."
                )
            if any(cells):
                yield f"line {table.line_num}", dict(zip(header, cells, strict=False))
    except csv.Error as error:
        raise _invalid(f"Line {table.line_num} cannot be read: {error}.") from error


def _invalid(message: str) -> DemurError:
    return OptionError(message, code="invalid_labels")
