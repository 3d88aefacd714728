"""A model's class names, in the order of its outputs."""

import os
import shlex
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from demur.cells import clean_text, some
from demur.core.errors import OptionError
from demur.tables import decode
from demur_training.data.class_lists import read_class_list
from demur_training.graphs.network import distinct_names
from demur_training.options import ImportOptions

FILE_SUFFIXES = (".txt", ".json", ".csv", ".names")
# What a model that learned from COCO calls the numbers that COCO skips.
NO_CLASS = "N/A"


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
        if any("\0" in name for name in stored):
            raise OptionError(
                "A class's name in the model holds a NUL; rename them with --classes."
            )
        return distinct_names(stored)
    if not data_classes:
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


def choose_findings(
    count: int,
    stored: Sequence[str],
    options: ImportOptions,
    data_classes: Sequence[str] | None,
    notes: list[str],
) -> dict[int, str]:
    """The classes of a detector that the bundle is to answer, by their numbers.

    Labels that never name a class may have found none of it, or may not have looked. Leaving it
    out could pass a rare defect, and keeping it could certify what nobody checked. So it asks.
    """
    picks = options.classes if len(options.classes or stored) < len(stored) == count else None
    naming = replace(options, classes=None) if picks else options
    names = choose_classes(count, stored, naming, data_classes, notes)
    unused = {k for k, name in enumerate(stored) if name == NO_CLASS and not naming.classes}
    kept = {number: name for number, name in enumerate(names) if number not in unused}
    if picks:
        unknown = set(picks) - set(map(clean_text, kept.values()))
        if unknown:
            raise OptionError(
                f"The detector has no class '{min(unknown)}'; it knows {some(names, 30)}. "
                f"To rename its classes, give --classes all {count:,}."
            )
        kept = {number: name for number, name in kept.items() if clean_text(name) in picks}
        notes.append(f"Of its classes, only these are answered: {some([*kept.values()], 30)}.")
    if data_classes is not None and not data_classes and len(kept) < count:
        raise OptionError("Some classes are left out, so the data must name its findings.")
    unnamed = [name for name in kept.values() if clean_text(name) not in (data_classes or ())]
    # A finding that only the data has gets an error of its own, and is the likelier mistake.
    is_subset = bool(data_classes) and len(data_classes or ()) + len(unnamed) == len(kept)
    if is_subset and unnamed and not (picks or options.allow_odd_data):
        raise OptionError(
            f"The data never names {len(unnamed):,} of the detector's classes: {some(unnamed, 6)}. "
            f"If nobody looked for those, leave them out with --classes "
            f"{shlex.quote(','.join(data_classes or ()))}. If no image has one, pass "
            "--allow-odd-data."
        )
    return kept


def read_class_names(text: str) -> tuple[str, ...]:
    """The names in text with commas, or in a file that has one a line or is JSON."""
    if os.path.isfile(text):  # noqa: PTH113 (Path.is_file fails on a long list of names)
        names = _names_in_file(Path(text))
    elif Path(text).suffix.lower() in FILE_SUFFIXES:
        raise OptionError(f"There is no file {text}.")
    else:
        names = list(map(clean_text, text.split(",")))
    if not names or not all(names):
        raise OptionError("--classes holds an empty name, which would shift those after it.")
    if any("\0" in name for name in names):
        raise OptionError("--classes holds a name with a NUL character, which cannot be stored.")
    return tuple(names)


def _names_in_file(file: Path) -> list[str]:
    """Numbers give the order if they count the classes. Any others are part of the names."""
    text = decode(file.name, file.read_bytes(), None)[0]
    listed = read_class_list(file.name, text)
    by_number = {each.number: each.name for each in listed if each.number is not None}
    if not by_number:
        return [each.name for each in listed]
    first = min(by_number)
    if first in (0, 1) and sorted(by_number) == list(range(first, first + len(listed))):
        return [by_number[number] for number in sorted(by_number)]
    if file.suffix.lower() in (".json", ".csv"):
        raise OptionError(f"{file.name} does not number its classes from 0 without a gap.")
    return list(map(clean_text, text.strip().splitlines()))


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
