"""One class for each pixel."""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

from demur.core.retraining import Example, Verdicts
from demur.images import IGNORED, decode_mask
from demur.models.predictor import Predictor
from demur_training.data import Dataset, Source
from demur_training.data.source import Frame, Rows
from demur_training.reports.metrics import Evaluation
from demur_training.tasks.segmentation.data import READER
from demur_training.tasks.segmentation.importing import Segmenter
from demur_training.tasks.segmentation.legend import Legend
from demur_training.tasks.segmentation.mask_pixels import Drawn, values_in
from demur_training.tasks.segmentation.source import Annotation, SegmentationSource
from demur_training.tasks.task import OfflineTask

if TYPE_CHECKING:
    from demur_training.tasks.fitting import Fitting


class Segmentation(OfflineTask):
    name = "segmentation"
    reader = READER
    importer = Segmenter
    usual_samples = 16
    own_options = ("min_dice",)
    limit_option = "min_dice"
    refused_options = ("views", "resize", "keep_examples", "further_models", "then")

    def fitting(self, classes: tuple[str, ...]) -> "Fitting":
        from demur_training.tasks.segmentation.fitting import MaskFitting

        return MaskFitting(classes)

    def measure(
        self,
        predictor: Predictor,
        dataset: Dataset,
        rows: Rows,
        sweep_images: int,
        show_images: bool,
    ) -> Evaluation:
        from demur_training.tasks.segmentation.report import measure_masks

        return measure_masks(predictor, dataset, rows, show_images)

    def with_verdicts(
        self,
        images: Source,
        original: Source | None,
        rows: Sequence[int],
        examples: Sequence[Example],
        verdicts: Verdicts,
    ) -> Source:
        known = [original.annotations[row] for row in rows] if original else []
        held = [values_in(_drawn(verdicts, example).values) for example in examples]
        legend = Legend.of(held, {IGNORED}).declaring(dict(enumerate(images.classes)))
        reviewed = [
            Annotation("from review", partial(_drawn, verdicts, example), values, legend, "upright")
            for example, values in zip(examples, held, strict=True)
        ]
        return SegmentationSource.of(images, [*known, *reviewed])


def _drawn(verdicts: Verdicts, example: Example, _: Frame | None = None) -> Drawn:
    return Drawn(decode_mask(verdicts.read_attachment(example)))
