"""A file that names classes: in order, by their numbers, or by their colours."""

import json
import re
from typing import Any, NamedTuple

from demur.cells import clean_text, squashed
from demur.core.errors import DataError
from demur.tables import split_rows

USUAL_NAMES = (
    *("classes.txt", "classes.csv", "classes.json", "_classes.csv", "class_names.txt"),
    *("class_dict.csv", "labelmap.txt", "label_colors.txt", "id2label.json", "codes.txt"),
)
NAME_HEADINGS = ("name", "class", "classes", "classname", "label", "labels", "category")
NUMBER_HEADINGS = ("id", "value", "index", "pixelvalue", "classid", "labelid", "number")
CHANNEL_HEADINGS = (("r", "red"), ("g", "green"), ("b", "blue"))
FORMS = "Write one class a line, as 'road', 'road,3', 'road,128,64,128' or 'road,#804080'."
WHOLE_NUMBER = re.compile(r"-?[0-9]{1,9}(\.0+)?")
HEX_COLOUR = re.compile("#[0-9a-fA-F]{6}")

NUMBER_OR_COLOUR = re.compile(f"{WHOLE_NUMBER.pattern}|{HEX_COLOUR.pattern}")


class Listed(NamedTuple):
    name: str
    number: int | None = None
    colour: tuple[int, ...] = ()

    @property
    def form(self) -> tuple[bool, bool]:
        return self.number is not None, bool(self.colour)


def read_class_list(name: str, text: str) -> list[Listed]:
    """Its classes in the file's order. Either all of them have a number or a colour, or none."""
    if text.lstrip().startswith(("[", "{")):
        return _from_json(name, text)
    lines = [line.strip() for line in text.strip().splitlines()]
    if len(lines) == 1:
        lines = lines[0].split(",")
    # A number that ends a name, as in `grade 2`, stays in it. One that starts a line does not.
    marked = [re.sub(r"^(\d+ +)+", lambda found: found[0].replace(" ", ","), x) for x in lines]
    content = re.sub("[;:\t]", ",", "\n".join(marked) + "\n").encode(errors="replace")
    rows = [cells for _, cells in split_rows(name, content, ",") if not cells[0].startswith("# ")]
    if rows and squashed(rows[-1][0]) == "total" and len(rows[-1]) > 1:
        del rows[-1], lines[-1]
    described = [row for row in rows if any(map(NUMBER_OR_COLOUR.fullmatch, row))]
    if 2 * len(described) < len(rows) or len({_listed(row, []).name for row in described}) < 2:
        lines = lines[1:] if lines and squashed(lines[0]) in NAME_HEADINGS else lines
        if name.lower().endswith(".csv") and len(rows) > 1 and all(len(row) > 1 for row in rows):
            raise DataError(f"{name} has several columns, but no values or colours. {FORMS}")
        return [Listed(clean_text(line.rstrip(",;"))) for line in lines]
    # Above the first class there may be a title and a header.
    start = rows.index(described[0])
    header = list(map(squashed, rows[start - 1])) if start else []
    listed = [_listed(row, header) for row in rows[start:]]
    if not any(listed[0].form):
        raise DataError(f"{name}: head the column of the classes' own numbers 'id'. {FORMS}")
    for row, each in zip(rows[start:], listed, strict=True):
        if not each.name or each.form != listed[0].form:
            raise DataError(f"{name}: '{','.join(row)}' is unlike the lines above it. {FORMS}")
    return listed


def _listed(cells: list[str], header: list[str]) -> Listed:
    """The header, if there is one, says which number is which."""
    numbers = {i: int(float(cell)) for i, cell in enumerate(cells) if WHOLE_NUMBER.fullmatch(cell)}
    hexes = [cell for cell in cells if HEX_COLOUR.fullmatch(cell)]
    names = [cell for i, cell in enumerate(cells) if cell and i not in numbers]
    name = clean_text(next((cell for cell in names if cell not in hexes), ""))
    headed = {header[i]: number for i, number in numbers.items() if i < len(header)}
    own = [headed[heading] for heading in NUMBER_HEADINGS if heading in headed]
    channels = [headed[word] for both in CHANNEL_HEADINGS for word in both if word in headed]
    if not own and not channels:
        own = list(numbers.values())[:1] if len(numbers) in (1, 4) else []
        channels = list(numbers.values())[-3:]
        channels = channels[::-1] if any("bgr" in heading for heading in header) else channels
    is_colour = len(channels) == 3 and all(0 <= level < 256 for level in channels)
    colour = bytes.fromhex(hexes[0][1:]) if hexes else channels if is_colour else ()
    return Listed(name, own[0] if own else None, tuple(colour))


def _from_json(name: str, text: str) -> list[Listed]:
    """A list of names, or names with their numbers or colours, as in a model's `config.json`."""
    try:
        found: Any = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise DataError(f"{name} is not valid JSON: {error}.") from error
    if isinstance(found, list) and all(isinstance(each, str | int) for each in found):
        return [Listed(clean_text(str(each))) for each in found]
    pairs = found.get("id2label", found) if isinstance(found, dict) else None
    listed = []
    for key, value in pairs.items() if isinstance(pairs, dict) else ():
        if WHOLE_NUMBER.fullmatch(key) and isinstance(value, str):
            listed.append(Listed(clean_text(value), int(float(key))))
        else:
            others = value if isinstance(value, list) else [value]
            listed.append(_listed([key, *map(str, others)], []))
    if not listed or not all(any(each.form) and each.form == listed[0].form for each in listed):
        raise DataError(f"{name} is no list of names, nor names with their numbers or colours.")
    return listed
