"""A file that names the classes of masks: in order, by their values, or by their colours."""

import csv
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from demur.core.errors import DataError, OptionError
from demur_training.data.files import Files
from demur_training.data.names import clean_text, squashed
from demur_training.data.request import DataRequest
from demur_training.data.segmentation.legend import BACKGROUND
from demur_training.data.segmentation.mask_files import colour_value, read_value
from demur_training.data.text import decode_text

USUAL_NAMES = (
    *("classes.txt", "classes.csv", "classes.json", "_classes.csv", "class_names.txt"),
    *("class_dict.csv", "labelmap.txt", "label_colors.txt", "id2label.json", "codes.txt"),
)
HEADERS = ("name", "class", "classes", "classname", "label", "labels", "category")
FORMS = "Write one class a line, as 'road', 'road,3', 'road,128,64,128' or 'road,#804080'."


@dataclass(frozen=True)
class LegendFile:
    name: str
    classes: list[str]
    # One for each class, or none.
    values: list[int]
    colours: list[int]


def find_legend_file(files: Files, near: str, request: DataRequest) -> LegendFile | None:
    """That of --legend, or one with a usual name in a folder above the file `near`."""
    if request.legend:
        if not Path(request.legend).is_file():
            raise OptionError(f"--legend: there is no file {request.legend}.")
        return _read(request.legend, Path(request.legend).read_bytes(), request.encoding)
    parts = near.split("/")[:-1]
    for depth in range(len(parts), -1, -1):
        for usual in USUAL_NAMES:
            if name := files.locate("/".join([*parts[:depth], usual])):
                return _read(name, files.read(name), request.encoding)
    return None


def class_name(text: str) -> str:
    """Dice leaves out the background, so each tool's spelling of it becomes the same."""
    return BACKGROUND if squashed(text) == BACKGROUND else clean_text(text)


def _read(name: str, data: bytes, encoding: str | None) -> LegendFile:
    text = decode_text(name, data, encoding)[0].strip()
    if name.lower().endswith(".json"):
        try:
            lines, rows = _from_json(json.loads(text))
        except (ValueError, RecursionError) as error:
            raise DataError(f"{name} cannot be read as the classes of masks: {error}.") from error
    else:
        lines = [line for line in map(str.strip, text.splitlines()) if line.strip(",;")]
        lines = [line for line in lines if not line.startswith("# ")]
        rows = list(map(_cells, lines))
    parsed = list(map(_parse, rows))
    described = [bool(label and numbers) for label, numbers in parsed]
    if lines and (not any(described) or len({label for label, _ in parsed}) == 1):
        return LegendFile(name, _names(name, lines), [], [])
    if not any(described):
        raise DataError(f"{name} lists no classes. {FORMS}")
    # Above the first class there may be a title and a header.
    start = described.index(True)
    rows, parsed = rows[start:], parsed[start:]
    form = parsed[0][1].keys()
    for cells, (label, numbers) in zip(rows, parsed, strict=True):
        if not label or numbers.keys() != form:
            raise DataError(f"{name}: '{','.join(cells)}' is unlike the lines above it. {FORMS}")
    found = {key: [numbers[key] for _, numbers in parsed] for key in form}
    classes = [class_name(label) for label, _ in parsed]
    for values in found.values():
        if len(set(zip(values, classes, strict=True))) > len(set(values)):
            raise DataError(f"{name} gives one value or colour to two classes.")
    return LegendFile(name, classes, found.get("value", []), found.get("colour", []))


def _names(file: str, lines: list[str]) -> list[str]:
    """Of a file that holds nothing else."""
    if len(lines) == 1:
        lines = lines[0].split(",")
    elif file.lower().endswith(".csv") and all(re.search("[,;]", line) for line in lines):
        raise DataError(f"{file} has several columns, but no values or colours in them. {FORMS}")
    return list(map(class_name, lines[1:] if squashed(lines[0]) in HEADERS else lines))


def _cells(line: str) -> list[str]:
    """A number that ends a name, as in `grade 2`, stays in it. One that starts it does not."""
    cells = next(csv.reader([re.sub("[;:\t]", ",", line)], skipinitialspace=True))
    cells = [cell.strip() for cell in cells if cell.strip()]
    numbers = re.match(r"(\d+(\s+|$))*", cells[0] if cells else "")
    assert numbers is not None
    return [*numbers[0].split(), *filter(None, [c[numbers.end() :] for c in cells[:1]]), *cells[1:]]


def _parse(cells: list[str]) -> tuple[str, dict[str, int]]:
    """A row's class, and its value or its colour or both."""
    label = next((cell for cell in cells if read_value(cell) is None), "")
    hexes = [value for cell in cells if cell[:1] == "#" and (value := read_value(cell)) is not None]
    numbers = [v for cell in cells if cell[:1] != "#" and (v := read_value(cell)) is not None]
    found = {"value": numbers[0]} if len(numbers) in (1, 4) else {}
    if hexes or (len(numbers) in (3, 4) and all(0 <= level < 256 for level in numbers[-3:])):
        found["colour"] = hexes[0] if hexes else colour_value(*numbers[-3:])
    return label, found


def _from_json(content: Any) -> tuple[list[str], list[list[str]]]:
    if isinstance(content, list) and all(isinstance(name, str) for name in content):
        return content, [[name] for name in content]
    if not isinstance(content, dict):
        raise ValueError("expected a list of names, or names with their values or colours")
    pairs = content.items()
    return [], [[key, *map(str, v if isinstance(v, list) else [v])] for key, v in pairs]
