"""A table's ticks, or the shapes that were drawn on each image, as its findings."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from demur.cells import clean_text, some, words
from demur.core.errors import DataError
from demur.core.labels import NO_FINDING
from demur.tasks import TaskName
from demur.tasks.multilabel import ABSENT, PRESENT, UNKNOWN, Marks, Multilabel
from demur_training.data.listings import Inventory
from demur_training.data.opening import Reader
from demur_training.data.outlines import Drawing
from demur_training.data.request import Findings
from demur_training.data.source import Mask, Overview, Rows, Sample, Source, check_labels
from demur_training.data.splits import SPLITS
from demur_training.data.ticks import Ticks, looks_like_several

# A mirror or a turn would make a finding with such a word in its name another finding.
SIDES = frozenset(("left", "right", "upper", "lower", "top", "bottom"))


@dataclass(frozen=True)
class FindingSource(Source):
    """Its `labels` are each image's rarest finding, so that every split gets some of each.

    An image without findings has the number after the last finding's.
    """

    task: ClassVar[TaskName] = "multilabel"
    truth_noun: ClassVar[str] = "sets of findings"
    # With this many, a promise of 2% survives one wrong answer.
    fewest_calibrating: ClassVar[int] = 300

    annotations: Sequence[Ticks] = ()

    @classmethod
    def of(cls, images: Source, annotations: Sequence[Ticks]) -> Self:
        """`images` already has the classes of these ticks."""
        source = super().of(images, annotations)
        return replace(source, labels=rarest_findings(source.marks), classes_fixed=True)

    @cached_property
    def marks(self) -> Marks:
        """(N, K): whether each finding is present, absent or unknown."""
        rows = {
            ticks: [_mark(ticks, name) for name in self.classes] for ticks in set(self.annotations)
        }
        marks = np.array([rows[ticks] for ticks in self.annotations], dtype=np.int8)
        marks[list(self.unknown)] = UNKNOWN
        return marks

    def truths(self, rows: Rows, masks: Iterable[Mask]) -> NDArray[Any]:
        return Multilabel(self.classes).truths_of(self.marks[rows])

    def with_classes(self, classes: Sequence[str]) -> Self:
        """A finding that only the model has is absent from a list, and unknown without a column."""
        names = {clean_text(name): name for name in classes}
        if self.numbered and not names.keys() >= set(self.classes):
            names = {str(number): name for number, name in enumerate(classes)}
        for name in self.classes:
            if name not in names:
                raise DataError(
                    f"The data has the finding '{name}', which the model lacks; "
                    f"it knows {some(classes, 30)}."
                )
        renamed = {ticks: _renamed(ticks, names) for ticks in set(self.annotations)}
        annotations = [renamed[ticks] for ticks in self.annotations]
        source = replace(self, classes=tuple(classes), annotations=annotations, numbered=False)
        return replace(source, labels=rarest_findings(source.marks))

    def overview(self, rows: Rows, masks: Iterable[Mask]) -> Overview:
        marks = self.marks[rows]
        counted = np.column_stack([marks == PRESENT, (marks == ABSENT).all(axis=1)])
        names = (*self.classes, NO_FINDING)
        return Overview("finding", names, lambda chosen: counted[chosen].sum(axis=0))

    def label_texts(self, rows: Rows) -> list[str]:
        return ["|".join(sorted(self.annotations[row].present)) or NO_FINDING for row in rows]

    def warnings(self, rows: Rows, originals: Rows) -> list[str]:
        warnings = super().warnings(rows, originals)
        unknown = self.marks[np.setdiff1d(rows, self.unknown)] == UNKNOWN
        if unknown.any():
            counts = zip(self.classes, unknown.sum(axis=0).tolist(), strict=True)
            listed = [f"{name} ({count:,})" for name, count in counts if count]
            warnings.append(
                f"{unknown.any(axis=1).sum():,} images have unknown findings: {some(listed, 6)}. "
                "Training skips those, but a promise counts each as an error."
            )
        return warnings


def _mark(ticks: Ticks, name: str) -> int:
    if name in ticks.present:
        return PRESENT
    return ABSENT if ticks.judged is None or name in ticks.judged else UNKNOWN


def _renamed(ticks: Ticks, names: dict[str, str]) -> Ticks:
    present = frozenset(names[name] for name in ticks.present)
    return Ticks(present, ticks.judged and frozenset(names[name] for name in ticks.judged))


def rarest_findings(marks: Marks) -> NDArray[np.int64]:
    present = marks == PRESENT
    counts = np.where(present, present.sum(axis=0), len(marks) + 2)
    without = np.full(len(marks), len(marks) + 1)
    return np.asarray(np.column_stack([counts, without]).argmin(axis=1))


def findings_in(ticks: Iterable[Ticks], findings: Findings) -> tuple[str, ...]:
    """All that these name, in order."""
    distinct = set(ticks)
    listed = {name for each in distinct if each.judged is None for name in each.present}
    for name in sorted(listed):
        if looks_like_several(name, listed):
            findings.stop_unless_meant(
                "joined findings", f"'{name}' looks like several findings; join them with |."
            )
    return check_labels(listed.union(*(each.judged or () for each in distinct)))


def read_findings(samples: list[Sample], inventory: Inventory) -> Source:
    findings = inventory.findings
    shapes = [s for each in samples if isinstance(each.truth, Drawing) for s in each.truth.shapes]
    if shapes:
        ticks = [Ticks(frozenset(clean_text(s.label) for s in x.truth.shapes)) for x in samples]
        classes = check_labels(name for each in ticks for name in each.present)
        if "" in classes:
            raise DataError(f"A shape in {inventory.name} has no name.")
        findings.notes.append("The names of an image's shapes are its findings.")
    else:
        ticks = [each.truth for each in samples]
        classes = findings_in(ticks, findings)
    # A competition's table leaves the cells of its test images empty.
    for split in SPLITS:
        own = [t for t, sample in zip(ticks, samples, strict=True) if sample.split == split]
        if own and not any(each.present for each in own):
            findings.stop_unless_meant(
                "a split without findings",
                f"None of the {len(own):,} {split.name.lower()} images has a finding, so they may "
                "be unlabelled.",
            )
    numbered = bool(shapes) and all(shape.label == str(shape.number) for shape in shapes)
    can_flip = not any(SIDES.intersection(words(name)) for name in classes)
    images = Source.of_samples(samples)
    images = replace(images, classes=classes, numbered=numbered, can_flip=can_flip)
    return FindingSource.of(images, ticks)


READER = Reader("findings", read_findings)
