"""Samples as one table of input, truth, group and split, before any image is decoded."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, ClassVar, Literal, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from demur.cells import clean_text, loose_spelling, some
from demur.core.errors import DataError
from demur.images import ImageInput
from demur.tasks import TASKS, TaskName
from demur_training.data.files import Files
from demur_training.data.request import Remembered
from demur_training.data.splits import Split

# What data can say of its images.
Kind = Literal["classes", "values", "masks", "findings"]
Rows = NDArray[np.int64]
Mask = NDArray[np.uint8]

NO_CLASS = -1
# Starts the name of a group that only ties copies of one picture together. No user named it.
COPIES = "\0copies/"
CONFLICTS_LISTED = 20
MOST_CLASSES_TRAINED = 1_000


class OtherTruthsError(DataError):
    """The data is for another task."""

    def __init__(self, name: str, holds: Kind) -> None:
        super().__init__(f"{name} has {holds}")
        self.holds = holds


class Frame(NamedTuple):
    """The size of an upright image, and the EXIF orientation that made it upright."""

    width: int
    height: int
    orientation: int = 1


class Overview(NamedTuple):
    """What `demur inspect` shows of the truths of some rows."""

    heading: str
    names: Sequence[str]
    # From flags on those rows to the number of images for each name.
    tally: Callable[[NDArray[np.bool_]], NDArray[np.int64]]
    findings: Sequence[str] = ()


@dataclass(slots=True)
class Sample:
    """One of `files`, with what its folder or the `line` of the file `origin` says of it."""

    files: Files
    name: str
    # A cell or a folder's name, `Ticks`, `MaskFiles` or a `Drawing`. The task says what it means.
    truth: Any
    split: Split = Split.UNASSIGNED
    group: str = ""
    reviewed: bool = False
    origin: str = ""
    line: int = 0
    # Its tags, as `demur/core/tags.py` writes them.
    part: str = ""
    study: str = ""


@dataclass(frozen=True)
class Source:
    """Images with a class each. The other tasks have subclasses."""

    task: ClassVar[TaskName] = "classification"
    truth_noun: ClassVar[str] = "classes"
    # Whether its images keep their own sizes.
    keeps_sizes: ClassVar[bool] = False
    # A small set gives up to a quarter of its images to calibrate on this many independent ones.
    fewest_calibrating: ClassVar[int] = 0

    classes: tuple[str, ...]
    names: Sequence[str]
    labels: NDArray[np.int64]
    given_splits: NDArray[np.int8]
    groups: Sequence[str]
    # Cases from the review queue: picked for being hard, so no random sample.
    reviewed: NDArray[np.bool_]
    fetch: Callable[[int], ImageInput]
    in_arrays: bool = False
    # The format holds class numbers, but no names.
    numbered: bool = False
    # Mirrored digits are other digits, or none.
    can_flip: bool = True
    credit: str | None = None
    # The classes are the format's or a model's, and stay even if they have no image.
    classes_fixed: bool = False
    # A benchmark whose figures are compared with others', so its splits are kept as published.
    published: bool = False
    # How the data was read, and what was ignored, in sentences for the user.
    notes: Sequence[str] = ()
    # Rows and files that lack a file or a label, to be listed with the unreadable ones.
    problems: Sequence[str] = ()
    # Calibration rows that are of none of the classes, whatever their label. Any answer is wrong.
    classless: Sequence[int] = ()
    # Calibration rows whose truth is not known, whatever stands in for it. They only count against.
    unknown: Sequence[int] = ()
    # How many more belong to the sample, but were deleted. Each counts as accepted and wrong.
    lost: int = 0
    # Rows that are cases of the service. They may be deleted there, so no bundle may show them.
    cases: Sequence[int] = ()
    # Each row's truth, where that is more than its label.
    annotations: Sequence[Any] = ()
    # Each row's tags, or nothing if no row has any; and the names to certify by.
    parts: Sequence[str] = ()
    tag_names: tuple[str, ...] = ()
    # Each row's study, or nothing if no row has one; and what `--combine` says of them.
    studies: Sequence[str] = ()
    combine: str | None = None
    # What a bundle is to remember of how the data was read.
    reading: Remembered = field(default_factory=Remembered)

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def biased(self) -> bool:
        """Whether every row is a reviewed case, so that no promise can rest on any."""
        return bool(self.reviewed.all())

    @property
    def objection_to_training(self) -> str | None:
        fewest, count = TASKS[self.task].class_counts.start, len(self.classes)
        if fewest <= count <= MOST_CLASSES_TRAINED:
            return None
        return f"Training takes {fewest} to {MOST_CLASSES_TRAINED:,} classes, not {count:,}."

    @property
    def part_of_each(self) -> Sequence[str]:
        return self.parts or [""] * len(self)

    @property
    def study_of_each(self) -> Sequence[str]:
        return self.studies or [""] * len(self)

    @classmethod
    def of_samples(cls, samples: Sequence[Sample], labels: Sequence[str] | None = None) -> "Source":
        """With a class for each, or else all in one, for another task to give them truths."""
        cleaned = {label: clean_text(label) for label in set(labels or [""])}
        classes = check_labels(cleaned.values())
        index = {name: number for number, name in enumerate(classes)}
        numbers = {label: index[name] for label, name in cleaned.items()}
        homes, paths = [sample.files for sample in samples], [sample.name for sample in samples]
        return cls(
            classes,
            paths,
            np.array([numbers[label] for label in labels or [""] * len(paths)], dtype=np.int64),
            np.array([sample.split for sample in samples], dtype=np.int8),
            [sample.group for sample in samples],
            np.array([sample.reviewed for sample in samples], dtype=bool),
            lambda row: homes[row].image(paths[row]),
            parts=[sample.part for sample in samples],
            studies=if_any([sample.study for sample in samples]),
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
            classes_fixed=True,
            **details,
        )

    @classmethod
    def of(cls, images: "Source", annotations: Sequence[Any]) -> Self:
        """`images` as a source of this task, with these truths."""
        common = {each.name: getattr(images, each.name) for each in fields(Source)}
        return replace(cls(**common), annotations=annotations)

    def with_unknown(
        self,
        names: Sequence[str],
        groups: Sequence[str],
        parts: Sequence[str],
        fetch: Callable[[int], ImageInput],
        split: Split,
        cases: Sequence[str],
    ) -> Self:
        """With more cases at its end, whose truths are not known. `fetch` counts them from 0.

        `cases` has the id of each image's case, which those of a study share.
        """
        known, added = len(self), range(len(self), len(self) + len(names))
        return replace(
            self,
            names=[*self.names, *names],
            labels=np.append(self.labels, np.zeros(len(added), dtype=np.int64)),
            given_splits=np.append(self.given_splits, np.full(len(added), split, dtype=np.int8)),
            groups=[*self.groups, *groups],
            parts=[*self.part_of_each, *parts],
            studies=[*self.studies, *cases] if self.studies else (),
            reviewed=np.append(self.reviewed, np.zeros(len(added), dtype=bool)),
            fetch=lambda row: self.fetch(row) if row < known else fetch(row - known),
            unknown=[*self.unknown, *added],
            cases=[*self.cases, *added],
            annotations=[*self.annotations, *list(self.annotations[:1]) * len(added)],
        )

    def without_names(self) -> Self:
        """With each image called by its place in the data."""
        return replace(self, names=[f"image {row + 1}" for row in range(len(self))])

    def truths(self, rows: Rows, masks: Iterable[Mask]) -> NDArray[Any]:
        """The labels of those rows, with `NO_CLASS` for an image that is of none of the classes.

        `masks` are those rows' masks, if the task has any.
        """
        return np.where(
            np.isin(rows, [*self.classless, *self.unknown]), NO_CLASS, self.labels[rows]
        )

    def mask(self, row: int, frame: Frame) -> Mask | None:
        """The class numbers of that row's pixels, if the task has any."""
        return None

    def overview(self, rows: Rows, masks: Iterable[Mask]) -> Overview:
        labels, size = self.labels[rows], len(self.classes)
        return Overview("class", self.classes, lambda some: np.bincount(labels[some], None, size))

    def label_texts(self, rows: Rows) -> list[str]:
        return [self.classes[label] for label in self.labels[rows].tolist()]

    def warnings(self, rows: Rows, originals: Rows) -> list[str]:
        """What is doubtful once those rows are read. Each shows the picture of its original."""
        differ = self.truths(rows, ()) != self.truths(originals, ())
        differ &= ~np.isin(rows, self.unknown) & ~np.isin(originals, self.unknown)
        if not differ.any():
            return []
        lines = [f"The same picture has two {self.truth_noun}:"]
        for pair in np.column_stack([originals, rows])[differ][:CONFLICTS_LISTED]:
            named = zip(pair.tolist(), self.label_texts(pair), strict=True)
            lines.append("  " + " and ".join(f"{self.names[row]} ({text})" for row, text in named))
        if differ.sum() > CONFLICTS_LISTED:
            lines.append(f"  and {differ.sum() - CONFLICTS_LISTED:,} more")
        return ["\n".join(lines)]

    def shared_classes(self, parts: Sequence[Self]) -> tuple[str, ...]:
        """The classes of several sources that are to be joined, of which this is one."""
        classes = check_labels({name for part in parts for name in part.classes})
        if any(part.numbered for part in parts) and not all(map(str.isdigit, classes)):
            raise DataError(
                "Some of the data numbers its classes and some names them, so they cannot be "
                f"joined: {some(list(classes), 10)}."
            )
        return classes

    def with_classes(self, classes: Sequence[str]) -> "Source":
        """Number the labels as a model with these classes does."""
        if self.numbered and not set(self.classes) <= set(classes):
            if len(self.classes) > len(classes):
                raise DataError(
                    f"The data has {len(self.classes)} classes, but only {len(classes)} are named."
                )
            return replace(self, classes=tuple(classes), numbered=False)
        index = {clean_text(name): number for number, name in enumerate(classes)}
        unknown = [name for name in self.classes if name not in index]
        if unknown:
            raise DataError(
                f"The data has the class '{unknown[0]}', which the model lacks; "
                f"it knows {some(classes, 30)}."
            )
        renumbered = np.array([index[name] for name in self.classes], dtype=np.int64)
        labels = renumbered[self.labels]
        return replace(self, classes=tuple(classes), labels=labels, classes_fixed=True)


def if_any(names: list[str]) -> Sequence[str]:
    return names if any(names) else ()


def check_labels(labels: Iterable[str]) -> tuple[str, ...]:
    """The classes in order, unless two of them may be one."""
    classes = tuple(sorted(set(labels), key=natural_order))
    check_distinct(classes)
    return classes


def check_distinct(classes: Sequence[str]) -> None:
    seen: dict[str, str] = {}
    for name in classes:
        key = loose_spelling(name)
        if "\0" in name:
            raise DataError(f"The class {name!r} holds a NUL character, which cannot be stored.")
        if key in seen:
            raise DataError(
                f"The labels '{seen[key]}' and '{name}' may or may not be one class. "
                "Spell them alike, or make them differ more."
            )
        seen[key] = name


def natural_order(name: str) -> tuple[list[str | int], str]:
    pieces = re.split(r"(\d{1,18})", name.casefold())
    return [int(piece) if index % 2 else piece for index, piece in enumerate(pieces)], name
