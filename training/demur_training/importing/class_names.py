"""`--classes`: a model's class names, in the order of its outputs."""

import json
import os
from pathlib import Path

from charset_normalizer import from_path

from demur.errors import OptionError
from demur_training.datasets.source import clean_text

FILE_SUFFIXES = (".txt", ".json", ".csv", ".names")


def read_class_names(text: str) -> tuple[str, ...]:
    """From names with commas, or from a file with one a line or with JSON."""
    if os.path.isfile(text):  # noqa: PTH113 (Path.is_file fails on a long list of names)
        content = str(from_path(text).best() or "").strip()
        names = _from_json(text, content) if content[:1] in ("[", "{") else content.splitlines()
    elif Path(text).suffix.lower() in FILE_SUFFIXES:
        raise OptionError(f"There is no file {text}.")
    else:
        names = [text]
    if len(names) == 1:
        names = names[0].split(",")
    cleaned = tuple(map(clean_text, names))
    if not cleaned or not all(cleaned):
        raise OptionError("--classes holds an empty name, which would shift those after it.")
    return cleaned


def names_in(value: object) -> list[str]:
    """The names in a list, or in a mapping from numbers to names or from names to numbers."""
    if isinstance(value, dict):
        if all(isinstance(number, int) for number in value.values()):
            value = {number: name for name, number in value.items()}
        by_number = {int(number): name for number, name in value.items()}
        value = [by_number.get(number) for number in range(len(by_number))]
    if not isinstance(value, list) or not all(isinstance(name, str | int) for name in value):
        raise ValueError("expected a list of names, or names numbered from 0")
    return [str(name) for name in value]


def _from_json(file: str, content: str) -> list[str]:
    try:
        return names_in(json.loads(content))
    except (ValueError, RecursionError) as error:
        raise OptionError(f"{file} cannot be read as class names: {error}.") from error
