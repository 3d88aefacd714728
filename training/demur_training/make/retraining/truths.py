"""Giving the joined images what their task takes as the truth."""

from collections.abc import Callable, Sequence
from functools import partial

from demur.core.retraining import Example, Verdicts
from demur.images import IGNORED, decode_mask
from demur.tasks import TaskName
from demur_training.data import Source
from demur_training.data.regression.source import RegressionSource
from demur_training.data.segmentation.legend import Census, Legend
from demur_training.data.segmentation.mask_files import Contents, Drawn, values_in
from demur_training.data.segmentation.source import Annotation, SegmentationSource

# From all the images, the original data with its rows that come first in them, and the verdicts.
WithTruths = Callable[[Source, Source | None, Sequence[int], Sequence[Example], Verdicts], Source]


def _with_classes(
    images: Source,
    original: Source | None,
    rows: Sequence[int],
    examples: Sequence[Example],
    verdicts: Verdicts,
) -> Source:
    return images


def _with_values(
    images: Source,
    original: Source | None,
    rows: Sequence[int],
    examples: Sequence[Example],
    verdicts: Verdicts,
) -> Source:
    known = original.values[list(rows)].tolist() if isinstance(original, RegressionSource) else []
    return RegressionSource.of(images, [*known, *(example.truth for example in examples)])


def _with_masks(
    images: Source,
    original: Source | None,
    rows: Sequence[int],
    examples: Sequence[Example],
    verdicts: Verdicts,
) -> Source:
    known = original.annotations if isinstance(original, SegmentationSource) else []
    contents = [Contents(values_in(_drawn(verdicts, each).values)[0], None, 0) for each in examples]
    legend = Legend.declared(Census.of(contents, {IGNORED}), dict(enumerate(images.classes)))
    reviewed = [
        Annotation(
            "from review", partial(_drawn, verdicts, example), held.values, legend, "upright"
        )
        for example, held in zip(examples, contents, strict=True)
    ]
    return SegmentationSource.of(images, [*(known[row] for row in rows), *reviewed], images.classes)


def _drawn(verdicts: Verdicts, example: Example) -> Drawn:
    return Drawn(decode_mask(verdicts.read_mask(example)))


WITH_TRUTHS: dict[TaskName, WithTruths] = {
    "classification": _with_classes,
    "segmentation": _with_masks,
    "regression": _with_values,
}
