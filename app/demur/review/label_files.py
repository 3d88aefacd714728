"""Reading a file of labels: a table, or an export from Label Studio as JSON, JSON-MIN or CSV."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice

from pydantic import ValidationError

from demur.cells import NO_VALUE, parse_number, read_numbers
from demur.core.errors import DataError, LimitError, OptionError
from demur.core.text import TAG_LENGTH, repaired
from demur.review import label_studio
from demur.review.label_studio import OUTCOMES, Cells
from demur.review.late_labels import Source
from demur.review.schemas import Fate, Label, RowFate
from demur.tables import SPELLINGS, Table, decode, text_table
from demur.tasks import TRUTH_FIELDS

MOST_ROWS = 10_000
# The columns that can name an image, the preferred one first. Label Studio has an `id` of its own.
NAMING = {"case": "id", "id": "id", "reference": "reference"}
# The columns that can say what the image is. Classes come as text under `label`, however many there
# are and whatever usual name the table has for them.
LABEL_NAMES = " ".join(SPELLINGS["label"]).split()
SAYING = ("outcome", "label", *(field for field in TRUTH_FIELDS if field not in LABEL_NAMES))
# The ids of replies and of cases.
DEMUR_ID = re.compile("[0-9a-f-]{32,36}")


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
    try:
        text, encoding = decode("The file", content, None)
        if text.lstrip()[:1] in ("[", "{"):
            found, usual_mark = _limited(label_studio.read_export(text)), "."
        else:
            table = text_table("The file", text, encoding)
            found, usual_mark = _limited(_named_cells(table)), "." * (table.delimiter == ",")
        values = _read_values(found, usual_mark)
    except DataError as error:
        raise OptionError(str(error), code="invalid_labels") from error
    rows = [_read_row(where, cells, values, author, model) for where, cells in found]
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


def _read_row(
    where: str, cells: Cells, values: dict[str, float], author: str, model: str | None
) -> Row:
    if cells.get("reference"):
        # A table may number its own rows or cases.
        own = [name for name in ("case", "id") if not DEMUR_ID.fullmatch(cells.get(name, ""))]
        cells = cells | dict.fromkeys(own, "")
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
            row.label = _as_label(cells | {"model": model} if model else cells, values)
        except ValidationError as error:
            first = error.errors()[0]
            cause = ": ".join([*map(str, first["loc"]), first["msg"].removeprefix("Value error, ")])
            row.settle("refused", f"It is invalid: {cause}.")
    return row


def _as_label(cells: Cells, values: dict[str, float]) -> Label:
    fields: dict[str, object] = {name: cells[name] for name in (*SAYING, "note") if cells.get(name)}
    if "value" in fields:
        fields["value"] = values.get(cells["value"], cells["value"])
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


def _named_cells(table: Table) -> Iterator[tuple[str, Cells]]:
    """Each row's cells, with the label and the group found as in any other table."""
    names = [name.lower() for name in table.header]
    # A table of values or masks may well have a `category` too.
    has_other_truth = "label" not in names and any(name in names for name in SAYING)
    for role in ("group",) if has_other_truth else ("label", "group"):
        found = table.usual(role)
        if len(found) > 1:
            raise DataError(f"Several columns could be the {role}. {table.describe()}")
        if found:
            names[found[0]] = role
    if not (NAMING.keys() & names and set(SAYING) & set(names)):
        raise DataError("A header must name the columns id or reference, and label, value or mask.")
    for line, cells in table.rows():
        row = dict(zip(names, cells, strict=True))
        yield f"line {line}", row | ({"value": ""} if row.get("value") in NO_VALUE else {})


def _read_values(rows: list[tuple[str, Cells]], usual_mark: str) -> dict[str, float]:
    """The number in each cell of values. One with a unit is left out, since the model has none."""
    places: dict[str, str] = {}
    for where, cells in rows:
        number = parse_number(cells.get("value", ""))
        if number and not number.unit:
            places.setdefault(cells["value"], where)
    try:
        return read_numbers(places, lambda cell: f"'{cell}' on {places[cell]}", None, usual_mark)
    except DataError as error:
        raise DataError(f"{error} Write it without a mark, or with another decimal.") from error
