"""One class for each pixel."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING

from demur.core.retraining import Example, Verdicts
from demur.images import IGNORED, decode_mask
from demur.models.predictor import Predictor
from demur.tasks import TaskName
from demur_training.data import Dataset, Source
from demur_training.data.regression.source import RegressionSource
from demur_training.data.segmentation.legend import Census, Legend
from demur_training.data.segmentation.mask_files import Contents, Drawn, values_in
from demur_training.data.segmentation.source import Annotation, SegmentationSource
from demur_training.data.source import Rows
from demur_training.reports.metrics import Evaluation
from demur_training.tasks.segmentation.importing import Segmenter
from demur_training.tasks.task import OfflineTask

if TYPE_CHECKING:
    from demur_training.tasks.fitting import Fitting


class Segmentation(OfflineTask):
    name = "segmentation"
    importer = Segmenter
    usual_samples = 16
    own_options = ("min_dice",)
    limit_option = "min_dice"
    refused_options = ("views", "resize", "keep_examples", "further_models")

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
        known = original.annotations if isinstance(original, SegmentationSource) else []
        contents = [
            Contents(values_in(_drawn(verdicts, each).values)[0], None, 0) for each in examples
        ]
        legend = Legend.declared(Census.of(contents, {IGNORED}), dict(enumerate(images.classes)))
        reviewed = [
            Annotation(
                "from review", partial(_drawn, verdicts, example), held.values, legend, "upright"
            )
            for example, held in zip(examples, contents, strict=True)
        ]
        return SegmentationSource.of(
            images, [*(known[row] for row in rows), *reviewed], images.classes
        )


def _drawn(verdicts: Verdicts, example: Example) -> Drawn:
    return Drawn(decode_mask(verdicts.read_attachment(example)))
