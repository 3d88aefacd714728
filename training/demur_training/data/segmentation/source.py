"""Images with a mask each."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from demur.core.errors import DataError
from demur.images import IGNORED, encode_mask
from demur_training.data.names import natural_order
from demur_training.data.request import some
from demur_training.data.segmentation.legend import BINARY, Legend, unknown_value
from demur_training.data.segmentation.mask_files import Drawn, upright
from demur_training.data.source import Frame, Mask, Overview, Rows, Source, TaskName
from demur_training.progress import say


@dataclass(frozen=True, slots=True)
class Annotation:
    """One image's mask, not yet read."""

    name: str
    read: Callable[[], Drawn]
    values: tuple[int, ...]
    legend: Legend
    # For an image that EXIF turns: whether it was drawn "upright" or as "stored", if that is known.
    orientation: str | None = None


@dataclass(frozen=True)
class SegmentationSource(Source):
    """Its `labels` are the rarest class of each mask, so that every split gets some of each."""

    task: ClassVar[TaskName] = "segmentation"
    truth_noun: ClassVar[str] = "masks"
    tiled: ClassVar[bool] = True
    # Masks are dear, so sets are small. With this many, a promise of 10% survives seven bad masks.
    fewest_calibrating: ClassVar[int] = 130

    annotations: Sequence[Annotation] = field(kw_only=True)
    # Rows whose mask fits its image both upright and as stored. Reading the masks fills it.
    unsure_of_turn: set[int] = field(kw_only=True)

    @classmethod
    def of(cls, images: Source, annotations: Sequence[Annotation], classes: Sequence[str]) -> Self:
        """`images` with these masks in place of its classes."""
        if len(classes) > IGNORED:
            raise DataError(
                f"The masks hold {len(classes):,} different values, and there can be at most "
                f"{IGNORED} classes. They may number objects, or have been smoothed."
            )
        held = classes_held(annotations, classes)
        rarity = np.where(held, held.sum(axis=0), len(held) + 1)
        own = {
            "classes": tuple(classes),
            "labels": rarity.argmin(axis=1).astype(np.int64),
            "numbered": all(annotation.legend.numbered for annotation in annotations),
            "classes_fixed": True,
            "annotations": annotations,
            "unsure_of_turn": set(),
        }
        return cls(**images.common_fields() | own)

    def shared_classes(self, parts: Sequence[Self]) -> tuple[str, ...]:
        """Those that some part names. The values of the others stand for them in that order."""
        named = [part for part in parts if not part.numbered]
        leading = named or [part for part in parts if part.classes != BINARY] or parts
        classes = tuple(dict.fromkeys(name for part in leading for name in part.classes))
        return tuple(sorted(classes, key=natural_order)) if "".join(classes).isdigit() else classes

    def joining(self, images: Source, parts: Sequence[Self]) -> Self:
        return self.of(images, [a for part in parts for a in part.annotations], images.classes)

    def with_classes(self, classes: Sequence[str]) -> Self:
        legends = {old: old.named(classes) for old in {a.legend: None for a in self.annotations}}
        for old, new in legends.items():
            if new.names != old.names:
                say(new.describe())
        annotations = [replace(each, legend=legends[each.legend]) for each in self.annotations]
        return self.of(self, annotations, classes)

    def _stand_in_truths(self, count: int) -> dict[str, Any]:
        return {"annotations": [*self.annotations, *list(self.annotations[:1]) * count]}

    def mask(self, row: int, frame: Frame) -> Mask:
        if row in self.unknown:
            return np.zeros((frame.height, frame.width), dtype=np.uint8)
        annotation = self.annotations[row]
        names = annotation.legend.names
        if unknown := [value for value in annotation.values if value not in names]:
            raise DataError(f"Its mask {annotation.name} {unknown_value(unknown[0])}")
        if not any(names[value] for value in annotation.values):
            raise DataError(f"Every pixel of its mask {annotation.name} is ignored.")
        values = self._placed(row, annotation.read(), frame)
        held = sorted(annotation.values)
        numbers = [self.classes.index(n) if (n := names[value]) else IGNORED for value in held]
        if values.dtype != np.uint8:
            return np.take(np.array(numbers, dtype=np.uint8), np.searchsorted(held, values))
        table = np.zeros(256, dtype=np.uint8)
        table[held] = numbers
        return np.asarray(table[values])

    def _placed(self, row: int, drawn: Drawn, frame: Frame) -> NDArray[Any]:
        """Some tools show a photograph as its EXIF tag turns it, and others as it is stored."""
        annotation = self.annotations[row]
        ways = {"upright": drawn.values}
        if frame.orientation != 1 and not drawn.says_orientation:
            ways["stored"] = upright(drawn.values, frame.orientation)
        fitting = [way for way, each in ways.items() if each.shape == (frame.height, frame.width)]
        if not fitting:
            height, width = drawn.values.shape
            raise DataError(
                f"Its mask {annotation.name} has {width} by {height} pixels, and the image "
                f"{frame.width} by {frame.height}."
            )
        if len(fitting) > 1 and annotation.orientation is None:
            self.unsure_of_turn.add(row)
        return ways[annotation.orientation if annotation.orientation in fitting else fitting[0]]

    def truths(self, rows: Rows, masks: Iterable[Mask]) -> NDArray[Any]:
        return np.array([encode_mask(mask) for mask in masks], dtype=object)

    def overview(self, rows: Rows, masks: Iterable[Mask]) -> Overview:
        held = classes_held(self.annotations, self.classes)[rows]
        pixels = np.zeros(256, dtype=np.int64)
        for mask in masks:
            pixels += Image.fromarray(mask).histogram()
        names = {**dict(enumerate(self.classes)), IGNORED: "ignored"}
        shares = [
            f"{names[n]} {pixels[n] / pixels.sum():.1%}" for n in np.flatnonzero(pixels).tolist()
        ]
        findings = [f"Pixels: {some(shares, 20)}."] if shares else []
        return Overview("class", self.classes, lambda chosen: held[chosen].sum(axis=0), findings)

    def warnings(self, rows: Rows, originals: Rows) -> list[str]:
        if not self.unsure_of_turn:
            return []
        return [
            f"EXIF turns {some([self.names[row] for row in sorted(self.unsure_of_turn)])}, and the "
            "masks fit either way. They are taken as drawn on the upright image; if they were "
            "not, pass --mask-orientation stored."
        ]


def classes_held(annotations: Sequence[Annotation], classes: Sequence[str]) -> NDArray[np.bool_]:
    """(N, K): which classes each mask holds."""
    numbers: dict[str | None, int] = {name: number for number, name in enumerate(classes)}
    held = np.zeros((len(annotations), max(len(classes), 1)), dtype=bool)
    for row, annotation in enumerate(annotations):
        names = map(annotation.legend.names.get, annotation.values)
        held[row, [numbers[name] for name in names if name in numbers]] = True
    return held
