"""Images with a mask each."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from demur.cells import some
from demur.core.errors import DataError
from demur.images import IGNORED, encode_mask
from demur.tasks import TaskName
from demur_training.data.source import Frame, Mask, Overview, Rows, Source, natural_order
from demur_training.progress import say
from demur_training.tasks.segmentation.legend import BINARY, Legend, advice
from demur_training.tasks.segmentation.mask_pixels import Drawn, upright, value_text


class Annotation(NamedTuple):
    """One image's mask, not yet read."""

    name: str
    read: Callable[[Frame], Drawn]
    values: tuple[int, ...]
    legend: Legend
    # For an image that EXIF turns: whether it was drawn "upright" or as "stored", if that is known.
    orientation: str | None = None


@dataclass(frozen=True)
class SegmentationSource(Source):
    """Its `labels` are the rarest class of each mask, so that every split gets some of each."""

    task: ClassVar[TaskName] = "segmentation"
    truth_noun: ClassVar[str] = "masks"
    keeps_sizes: ClassVar[bool] = True
    # Masks are dear, so sets are small. With this many, a promise of 10% survives seven bad masks.
    fewest_calibrating: ClassVar[int] = 130

    annotations: Sequence[Annotation] = ()
    # Rows whose mask fits its image both upright and as stored. Reading the masks fills it.
    unsure_of_turn: set[int] = field(default_factory=set)

    @classmethod
    def of(cls, images: Source, annotations: Sequence[Annotation]) -> Self:
        """`images` already has the classes of these masks."""
        if len(images.classes) > IGNORED:
            raise DataError(f"Masks can have {IGNORED} classes, and not {len(images.classes):,}.")
        source = super().of(images, annotations)
        held = source.classes_held()
        rarity = np.where(held, held.sum(axis=0), len(held) + 1)
        numbered = all(annotation.legend.numbered for annotation in annotations)
        return replace(source, labels=rarity.argmin(axis=1), numbered=numbered, classes_fixed=True)

    def classes_held(self) -> NDArray[np.bool_]:
        """(N, K): which classes each mask holds."""
        numbers: dict[str | None, int] = {name: number for number, name in enumerate(self.classes)}
        held = np.zeros((len(self.annotations), max(len(numbers), 1)), dtype=bool)
        for row, annotation in enumerate(self.annotations):
            names = map(annotation.legend.names.get, annotation.values)
            held[row, [numbers[name] for name in names if name in numbers]] = True
        return held

    def shared_classes(self, parts: Sequence[Self]) -> tuple[str, ...]:
        """Those that some part names. The values of the others stand for them in that order."""
        named = [part for part in parts if not part.numbered]
        leading = named or [part for part in parts if part.classes != BINARY] or parts
        classes = tuple(dict.fromkeys(name for part in leading for name in part.classes))
        return tuple(sorted(classes, key=natural_order)) if "".join(classes).isdigit() else classes

    def with_classes(self, classes: Sequence[str]) -> Self:
        legends = {old: old.named(classes) for old in {a.legend: None for a in self.annotations}}
        reading = self.reading
        for old, new in legends.items():
            if new.names != old.names:
                say(new.describe())
                reading = reading.model_copy(update={"mask_values": dict(new.names)})
        annotations = [each._replace(legend=legends[each.legend]) for each in self.annotations]
        return self.of(replace(self, classes=tuple(classes), reading=reading), annotations)

    def mask(self, row: int, frame: Frame) -> Mask:
        if row in self.unknown:
            return np.zeros((frame.height, frame.width), dtype=np.uint8)
        name, _, held, legend, _ = self.annotations[row]
        for value in held:
            if not legend.knows(value):
                raise DataError(
                    f"Its mask {name} holds {value_text(value)}, which is no class. {advice(value)}"
                )
        if not any(map(legend.names.get, held)):
            raise DataError(f"Every pixel of its mask {name} is ignored.")
        values = self._placed(row, frame)
        names = map(legend.names.get, held)
        numbers = np.array([self.classes.index(n) if n else IGNORED for n in names], dtype=np.uint8)
        if values.dtype != np.uint8:
            return numbers[np.searchsorted(held, values)]
        table = np.zeros(256, dtype=np.uint8)
        table[list(held)] = numbers
        return np.asarray(table[values])

    def _placed(self, row: int, frame: Frame) -> NDArray[Any]:
        """Some tools show a photograph as its EXIF tag turns it, and others as it is stored."""
        annotation = self.annotations[row]
        drawn = annotation.read(frame)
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
        held = self.classes_held()[rows]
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
