"""A model's class names, in the order of its outputs."""

import json
import os
from collections.abc import Sequence
from pathlib import Path

from charset_normalizer import from_path

from demur.core.errors import OptionError
from demur_training.data.source import clean_text
from demur_training.graphs.network import distinct_names
from demur_training.graphs.options import ImportOptions

FILE_SUFFIXES = (".txt", ".json", ".csv", ".names")


def choose_classes(
    count: int,
    stored: Sequence[str],
    options: ImportOptions,
    data_classes: Sequence[str] | None,
    notes: list[str],
) -> tuple[str, ...]:
    """Those of `--classes`, else the model's own (`stored`), else the data's, else numbers."""
    if options.classes:
        if len(options.classes) != count:
            raise OptionError(
                f"--classes names {len(options.classes):,} classes, but the model has {count:,}."
            )
        return distinct_names(options.classes)
    if len(stored) == count:
        return distinct_names(stored)
    if data_classes is None:
        notes.append(f"The classes are numbered from 0 to {count - 1:,}; name them with --classes.")
        return tuple(map(str, range(count)))
    if len(data_classes) != count:
        raise OptionError(
            f"The model has {count:,} classes and does not name them, and the data has "
            f"{len(data_classes):,}. Name the model's, in its order, with --classes."
        )
    # As torchvision, Keras and scikit-learn number them.
    in_order = tuple(sorted(data_classes))
    shown = ", ".join(in_order[:10]) + (", ..." if count > 10 else "")
    notes.append(f"Assuming the data's classes in alphabetical order: {shown}; else use --classes.")
    return in_order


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
