"""What a reader finds, before any image is decoded."""

import re
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from demur.errors import DataError
from demur.images import ImageInput
from demur_training.datasets.splits import Split

SPLIT_SPELLINGS = {
    Split.TRAINING: "train|training",
    Split.VALIDATION: "val|valid|validate|validation|dev",
    Split.CALIBRATION: "cal|calib|calibration",
    Split.TEST: "test|testing|holdout",
}


@dataclass(frozen=True)
class Entry:
    name: str
    label: str
    split: Split = Split.UNASSIGNED
    group: str = ""
    reviewed: bool = False


@dataclass(frozen=True)
class Source:
    classes: tuple[str, ...]
    names: Sequence[str]
    labels: NDArray[np.int64]
    given_splits: NDArray[np.int8]
    groups: Sequence[str]
    # Cases from the review desk: picked for being hard, so no random sample.
    reviewed: NDArray[np.bool_]
    fetch: Callable[[int], ImageInput]
    in_arrays: bool = False
    # The format holds class numbers, but no names.
    numbered: bool = False
    # Mirrored digits are other digits, or none.
    can_flip: bool = True
    credit: str | None = None
    # Images that the layout gives no label, to be listed with the unreadable ones.
    unlabelled: Sequence[str] = ()

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def biased(self) -> bool:
        """Whether every row is a reviewed case, so that no promise can rest on any."""
        return bool(self.reviewed.all())

    @classmethod
    def of_entries(
        cls, entries: Sequence[Entry], fetch: Callable[[int], ImageInput], **details: Any
    ) -> "Source":
        labels = [clean_text(entry.label) for entry in entries]
        classes = tuple(sorted(set(labels), key=natural_order))
        check_distinct(classes)
        index = {name: number for number, name in enumerate(classes)}
        return cls(
            classes,
            [entry.name for entry in entries],
            np.array([index[label] for label in labels], dtype=np.int64),
            np.array([entry.split for entry in entries], dtype=np.int8),
            [entry.group for entry in entries],
            np.array([entry.reviewed for entry in entries], dtype=bool),
            fetch,
            **details,
        )

    @classmethod
    def of_arrays(
        cls,
        parts: Sequence[tuple[str, Split, NDArray[Any], NDArray[Any]]],
        classes: Sequence[str] | None = None,
        **details: Any,
    ) -> "Source":
        """From (name, split, images, labels) parts."""
        for name, _, images, numbers in parts:
            if len(images) != len(numbers):
                raise DataError(f"{name} has {len(images):,} images but {len(numbers):,} labels.")
        labels = np.concatenate([part[3] for part in parts]).astype(np.int64)
        most = len(classes) if classes else 100_000
        if len(labels) == 0 or labels.min() < 0 or labels.max() >= most:
            raise DataError(f"{parts[0][0]} has no labels, or some outside 0 to {most - 1}.")
        sizes = [len(part[3]) for part in parts]
        starts = np.cumsum([0, *sizes])

        def fetch(row: int) -> ImageInput:
            part = int(np.searchsorted(starts, row, side="right")) - 1
            return np.asarray(parts[part][2][row - starts[part]])

        return cls(
            tuple(classes or map(str, range(labels.max() + 1))),
            [f"{part[0]}[{row}]" for part in parts for row in range(len(part[3]))],
            labels,
            np.repeat([part[1] for part in parts], sizes).astype(np.int8),
            [""] * len(labels),
            np.zeros(len(labels), dtype=bool),
            fetch,
            in_arrays=True,
            numbered=classes is None,
            **details,
        )

    def with_classes(self, classes: Sequence[str]) -> "Source":
        """Number the labels as a model with these classes does."""
        if self.numbered and not set(self.classes) <= set(classes):
            if len(self.classes) > len(classes):
                raise DataError(
                    f"The data has {len(self.classes)} classes, but only {len(classes)} are named."
                )
            return replace(self, classes=tuple(classes), numbered=False)
        index = {clean_text(name): number for number, name in enumerate(classes)}
        if unknown := [name for name in self.classes if name not in index]:
            raise DataError(
                f"The data has the class '{unknown[0]}', which the model lacks; "
                f"it knows {', '.join(classes[:30])}{', ...' if len(classes) > 30 else ''}."
            )
        renumbered = np.array([index[name] for name in self.classes], dtype=np.int64)
        return replace(self, classes=tuple(classes), labels=renumbered[self.labels])


def clean_text(text: str) -> str:
    """One spelling for text that looks the same: composed accents, single plain spaces."""
    text = re.sub("[\u200b\ufeff]", "", text.encode(errors="replace").decode())
    return " ".join(unicodedata.normalize("NFC", text).split())


def natural_order(name: str) -> tuple[list[str | int], str]:
    pieces = re.split(r"(\d{1,18})", name.casefold())
    return [int(piece) if index % 2 else piece for index, piece in enumerate(pieces)], name


def loose_spelling(name: str) -> str:
    """Without what a typist or a spreadsheet may change: case, width, a full stop, zeros."""
    plain = unicodedata.normalize("NFKC", clean_text(name)).casefold().removesuffix(".")
    return re.sub(r"^0*(\d+?)([.,]0+)?$", r"\1", plain)


def check_distinct(classes: Sequence[str]) -> None:
    seen: dict[str, str] = {}
    for name in classes:
        key = loose_spelling(name)
        if key in seen:
            raise DataError(
                f"The labels '{seen[key]}' and '{name}' may or may not be one class. "
                "Spell them alike, or make them differ more."
            )
        seen[key] = name


def split_named(name: str) -> Split | None:
    for split, spellings in SPLIT_SPELLINGS.items():
        if re.fullmatch(rf"({spellings})[ _-]?(set|data|images)?", clean_text(name).lower()):
            return split
    return None
