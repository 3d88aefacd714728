"""Reading a file of labels: a table, or an export from Label Studio as JSON, JSON-MIN or CSV."""

import csv
import io
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice

from charset_normalizer import from_bytes
from pydantic import ValidationError

from demur.core.errors import DemurError, LimitError, OptionError
from demur.core.text import TAG_LENGTH, repaired
from demur.review import label_studio
from demur.review.label_studio import OUTCOMES, Cells
from demur.review.late_labels import Source
from demur.review.schemas import Fate, Label, RowFate
from demur.tables import from_number, from_text
from demur.tasks import TRUTH_FIELDS

MOST_ROWS = 10_000
# The columns that can name an image, the preferred one first. Label Studio has an `id` of its own.
NAMING = {"case": "id", "id": "id", "reference": "reference"}
# The columns that can say what the image is.
SAYING = ("outcome", *TRUTH_FIELDS)
ENCODINGS = ["utf_8", "utf_16", "cp1252"]


@dataclass
class Row:
    # It says "recorded" until the label has been tried.
    fate: RowFate
    source: Source
    # None once the row's fate is settled.
    label: Label | None = None

    def settle(self, fate: Fate, detail: str = "") -> None:
        self.fate.fate, self.fate.detail, self.label = fate, detail, None


def read_labels(content: bytes, author: str, model: str | None) -> list[Row]:
    """Every row, in order. With `model`, no label can reach another model's images."""
    text = _decode(content)
    table = label_studio.read_export(text) if text.lstrip()[:1] in ("[", "{") else _read_table(text)
    rows = [_read_row(where, cells, author, model) for where, cells in _limited(table)]
    by_image: dict[tuple[object, ...], list[Row]] = defaultdict(list)
    for row in rows:
        if label := row.label:
            image = (label.id,) if label.id else (label.reference, label.model, label.group)
            by_image[image].append(row)
    for same in by_image.values():
        if len({(row.label.outcome, row.label.truth) for row in same if row.label}) > 1:
            for row in same:
                row.settle("refused", "The file gives this image different labels.")
        else:
            for row in same[1:]:
                row.settle("repeated", f"It says the same as {same[0].fate.where}.")
    return rows


def _read_row(where: str, cells: Cells, author: str, model: str | None) -> Row:
    name = next(filter(None, map(cells.get, NAMING)), "")
    # Only Label Studio's tasks have this field, and its annotations are reviewers' verdicts.
    shown = cells.get("opinion_shown", "").lower()
    source = Source(author, is_truth=not shown, opinion_seen=shown == "true")
    row = Row(RowFate(where=where, image=repaired(name[:TAG_LENGTH]), fate="recorded"), source)
    if not any(map(cells.get, SAYING)):
        row.settle("unlabelled")
    elif model and cells.get("model") not in (None, "", model):
        row.settle("refused", f"It is for another model than '{model}'.")
    else:
        try:
            row.label = _as_label(cells | {"model": model} if model else cells)
        except ValidationError as error:
            first = error.errors()[0]
            cause = ": ".join([*map(str, first["loc"]), first["msg"].removeprefix("Value error, ")])
            row.settle("refused", f"It is invalid: {cause}.")
    return row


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
