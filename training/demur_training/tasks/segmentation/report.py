"""The report on masks: figures over images, classes and pixels, and the worst masks."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from PIL import Image

from demur.core.arrays import Flags, Floats, Indices
from demur.core.policy import SIX_SCORES, ScoreName
from demur.core.stats import Estimate, RiskCurve, resample
from demur.images import IGNORED, Pixels, data_url, decode_mask
from demur.models.predictor import Predictor
from demur.tasks.segmentation.dice import confusion, counted_classes, dice
from demur.tasks.segmentation.schemas import DOUBT
from demur.tasks.task import Sampled
from demur_training.calibration.observations import Collector, Observations
from demur_training.calibration.promises import share
from demur_training.data import Dataset
from demur_training.data.dataset import Rows
from demur_training.progress import progress
from demur_training.reports.metrics import Evaluation, Metrics, TaskPage, common_figures
from demur_training.reports.plots import (
    COLOURS,
    WORST_IMAGES,
    as_image,
    scatter_by_decision,
    small_picture,
)
from demur_training.reports.selection import MobinyCurves, mobiny_curves

GREYS = 256
# Colours, and how strongly each covers each pixel.
Layers = dict[tuple[int, int, int], Pixels]
MISSED, MISTAKEN, DOUBTFUL = (0, 160, 255), (255, 90, 0), (255, 214, 0)


@dataclass(frozen=True)
class ClassOverlap:
    """Over the pixels of all images together."""

    true_share: float | None
    iou: float | None
    dice: float | None
    recall: float | None


@dataclass(frozen=True)
class PixelScore:
    """How well a score's map finds the wrong pixels."""

    auroc: float | None
    # The means of Mobiny's curves, which are the areas under them.
    r_cc: float
    r_iu: float | None
    ua: float
    curves: MobinyCurves


@dataclass(frozen=True)
class MaskMetrics(Metrics):
    mean_dice: Estimate
    mean_iou: float | None
    pixel_accuracy: float | None
    mean_recall: float | None
    by_class: dict[str, ClassOverlap]
    pixel_scores: dict[str, PixelScore]

    @property
    def page(self) -> TaskPage:
        return TaskPage(Path(__file__).with_name("templates"), (dice_against_expected,))

    @property
    def overall(self) -> dict[str, str]:
        figures = {"mean Dice": f"{self.mean_dice.value:.3f}"}
        shares = {"mean IoU": self.mean_iou, "pixel accuracy": self.pixel_accuracy}
        return figures | {name: f"{x:.1%}" for name, x in shares.items() if x is not None}


def measure_masks(
    predictor: Predictor, dataset: Dataset, rows: Rows, show_images: bool
) -> Evaluation:
    classes, collector = predictor.classes, Collector(predictor.task)
    counts, dices = np.zeros((len(classes), len(classes)), dtype=np.int64), np.empty(len(rows))
    # For each score, how many right and how many wrong pixels have each grey in its map.
    greys = {name: np.zeros((2, GREYS)) for name in SIX_SCORES if name in predictor.scores}
    for index in progress(range(len(rows)), "Evaluating"):
        (step,) = predictor.sample([dataset.pixels[rows[index]]], include=["maps"])
        collector.add(step)
        mask, truth = decode_mask(step.summary.predicted[0]), dataset.mask(rows[index])
        of_image = confusion(mask, truth, len(classes))
        counts += of_image
        dices[index] = dice(of_image, counted_classes(classes))
        _count_greys(greys, step, mask != truth, truth != IGNORED)

    seen = collector.observations(dataset.truths(rows), dataset.parts[rows])
    by_class = _overlaps(classes, counts)
    absent = [name for name, found in by_class.items() if not found.true_share]
    notes = {f"{len(absent)} of the classes have no pixel here.": absent}
    mean_dice = resample(dataset.clusters[rows], lambda copies: np.average(dices, weights=copies))
    metrics = MaskMetrics(
        **common_figures(predictor, dataset, rows, seen, notes=notes),
        mean_dice=Estimate.of(mean_dice),
        mean_iou=_mean([found.iou for found in by_class.values()]),
        pixel_accuracy=share(counts.trace(), counts.sum()),
        mean_recall=_mean([found.recall for found in by_class.values()]),
        by_class=by_class,
        pixel_scores={name: _pixel_score(each) for name, each in greys.items() if each.any()},
    )
    areas = {f"area_{name}": seen.summary.mean[:, k] for k, name in enumerate(classes)}
    shown = {"worst": worst_masks(predictor, dataset, rows, seen, dices)} if show_images else {}
    return Evaluation.of(
        predictor, dataset, rows, seen, metrics, ({"dice": dices}, {}, areas), shown
    )


def _count_greys(
    greys: dict[ScoreName, Floats], step: Sampled, wrong: Flags, counted: Flags
) -> None:
    offsets = wrong[counted] * np.uint16(GREYS)
    for name, tally in greys.items():
        cells = offsets + step.maps[name][0][counted]
        tally += np.bincount(cells, minlength=2 * GREYS).reshape(2, GREYS)


def _overlaps(classes: tuple[str, ...], counts: Indices) -> dict[str, ClassOverlap]:
    sums = zip(classes, counts.diagonal(), counts.sum(axis=1), counts.sum(axis=0), strict=True)
    return {
        name: ClassOverlap(
            true_share=share(true, counts.sum()),
            iou=share(both, true + answered - both),
            dice=share(2 * both, true + answered),
            recall=share(both, true),
        )
        for name, both, true, answered in sums
    }


def _pixel_score(greys: Floats) -> PixelScore:
    """A score's merit, from how many right and wrong pixels have each grey in its map.

    Thresholds are shares of the score's largest possible value.
    """
    seen = np.flatnonzero(greys.sum(axis=0))
    curve = RiskCurve(seen / (GREYS - 1), greys.sum(axis=0)[seen].cumsum(), greys[1, seen].cumsum())
    curves = mobiny_curves(curve)
    r_cc, ua = float(np.mean(curves.r_cc)), float(np.mean(curves.ua))
    return PixelScore(curve.auroc(), r_cc, _mean([*curves.r_iu]), ua, curves)


def _mean(values: list[float | None]) -> float | None:
    defined = [value for value in values if value is not None]
    return share(sum(defined), len(defined))


@dataclass(frozen=True)
class MaskExhibit:
    name: str
    dice: float
    score: float
    referred: bool
    # The image, then with its wrong pixels, then with its doubtful ones.
    pictures: list[str]


def worst_masks(
    predictor: Predictor, dataset: Dataset, rows: Rows, seen: Observations, dices: Floats
) -> list[MaskExhibit]:
    served = seen.decide(predictor.bundle.policy(None)[1])

    def exhibit(index: int) -> MaskExhibit:
        pixels, truth = np.asarray(dataset.pixels[rows[index]]), dataset.mask(rows[index])
        (step,) = predictor.sample([pixels], include=["doubt"])
        mask = decode_mask(step.summary.predicted[0])
        wrong = (mask != truth) & (truth != IGNORED)
        missed = wrong & ~counted_classes(predictor.classes)[mask]
        errors = {MISSED: missed * np.uint8(200), MISTAKEN: (wrong & ~missed) * np.uint8(200)}
        layers: tuple[Layers, ...] = ({}, errors, {DOUBTFUL: step.maps[DOUBT][0]})
        return MaskExhibit(
            dataset.name(int(rows[index])),
            float(dices[index]),
            float(served.values[index]),
            bool(served.referred[index]),
            [_painted(pixels, each) for each in layers],
        )

    return [exhibit(index) for index in np.argsort(dices, kind="stable")[:WORST_IMAGES]]


def _painted(pixels: Pixels, layers: Layers) -> str:
    picture = small_picture(pixels)
    for colour, strength in layers.items():
        picture.paste(colour, mask=Image.fromarray(strength).resize(picture.size))
    return data_url(np.asarray(picture), "JPEG")


@as_image
def dice_against_expected(evaluation: Evaluation) -> Figure:
    expected = 1 - evaluation.seen.summary.scores["expected_loss"]
    figure, axes = scatter_by_decision(evaluation, expected, evaluation.columns[0]["dice"])
    axes.axhline(evaluation.seen.task.error_limit or 0, color=COLOURS[4], linestyle="--", lw=1)
    axes.axline((1, 1), slope=1, color="#8a979f", linestyle=":")
    axes.set(xlabel="The Dice that the model expected", ylabel="Dice")
    return figure
