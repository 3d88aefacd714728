"""Naming a class for every pixel. Each pixel is summed up as a classifier's image is."""

import math
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from demur.core.schemas.arrays import Flags, Floats, Indices
from demur.core.schemas.assessment import Uncertainty, finite_or_none
from demur.core.schemas.cases import Answer, Verdict
from demur.core.schemas.policy import SIX_SCORES, Policy, ScoreName
from demur.core.schemas.segmentation import SegmentationAssessment, maps_named
from demur.images import Images, Pixels, Preprocessing, decode_mask, encode_mask
from demur.images.tiles import cut_tiles
from demur.runtime.class_sums import ClassSums
from demur.tasks.classification_scores import SCORES as CLASS_SCORES
from demur.tasks.classification_scores import ClassTotals
from demur.tasks.dice import MaskSums, confusion, counted_classes, dice
from demur.tasks.mosaic import Mosaic, likeliest
from demur.tasks.task import Fold, Sampled, Score, Summary, Task
from demur.tasks.true_masks import read_true_mask

PIXEL_SCORES = {name: CLASS_SCORES[name] for name in SIX_SCORES}
# Means over pixels mostly count how much outline a mask has, so they say little of its quality.
EXPECTED_LOSS: Score[MaskSums] = Score(
    "How much of its mask the model itself expects to be wrong (one minus Dice).",
    lambda sums: np.array([1 - sums.expected_dice()]),
    needs_draws=False,
)
# So that a Dice of exactly the limit is right.
ROUNDING = 1e-12


class _PixelTotals(ClassTotals):
    def count_votes(self, draws: Floats) -> Indices:
        winners = likeliest(draws.transpose(2, 1, 0))
        return np.array([(winners == number).sum(axis=0) for number in range(draws.shape[2])]).T


class TileTotals:
    """Sums over the (1, t, K, h, w) draws of one tile, whose first draws set the grid."""

    def __init__(self) -> None:
        self.counts = np.zeros(1, dtype=np.int64)

    def add(self, images: Indices, draws: Floats) -> None:
        _, added, classes, *grid = draws.shape
        self._count(added, classes, grid)
        self._pixels.add(slice(None), draws.reshape(added, classes, -1).transpose(2, 0, 1))

    def merge(self, images: Indices, sums: ClassSums) -> None:
        _, classes, *grid = sums.mean.shape
        self._count(sums.count, classes, grid)
        mean, squared_deviations, votes = (
            each.reshape(classes, -1).T for each in (sums.mean, sums.squared_deviations, sums.votes)
        )
        by_pixel = ClassSums(sums.count, mean, squared_deviations, votes, sums.entropies.ravel())
        self._pixels.merge(slice(None), by_pixel)

    def _count(self, added: int, classes: int, grid: list[int]) -> None:
        if not self.counts.any():
            self._grid, self._pixels = grid, _PixelTotals(math.prod(grid), classes, order="F")
        self.counts += added

    def summary(self) -> Summary:
        mean = self._pixels.mean.T.reshape(-1, *self._grid)
        scores = self._pixels.score(PIXEL_SCORES)
        on_grid = {name: values.reshape(1, *self._grid) for name, values in scores.items()}
        return Summary(likeliest(mean)[None], mean[None], on_grid)


class Segmentation(Task):
    """In an image's summary, the answer is the mask as text, and the mean is the classes' areas."""

    name = "segmentation"
    truth_field = "mask"
    scores: Mapping[ScoreName, Score[Any]] = {**PIXEL_SCORES, "expected_loss": EXPECTED_LOSS}
    shown_scores = SIX_SCORES
    extras = ("mask", "maps", "doubt")
    for_review = ("mask", "doubt")
    error_limit: float

    @property
    def wrong_means(self) -> str:
        return f"A mask is wrong if its Dice is under {self.error_limit:g}."

    @property
    def map_ranges(self) -> dict[ScoreName, float]:
        """The largest value that each score can take, which is white in its map."""
        classes = len(self.classes)
        # Draws differ most when each is sure, and every class wins equally often.
        variance = (classes - 1) / classes**2
        return {
            "sigma_pred": 0.5,
            "sigma_squared": variance,
            "sigma_model": math.sqrt(variance),
            "variation_ratio": 1 - 1 / classes,
            "predictive_entropy": math.log(classes),
            "mutual_information": math.log(classes),
        }

    def draw_size(self, batch_shape: tuple[int, ...]) -> int:
        # Most networks answer on a grid of half the tile's side, or less.
        return len(self.classes) * math.prod(batch_shape[1:3]) // 4

    def sample(
        self, images: Images, form: Preprocessing | None, fold: Fold, include: Collection[str]
    ) -> Iterator[Sampled | None]:
        """One image, a tile at a time. It is as unfamiliar as its strangest tile."""
        (image,) = images
        assert form is not None
        whites = {name: self.map_ranges[name] for name in maps_named(include)}
        mosaic = Mosaic(image.shape[0], image.shape[1], counted_classes(self.classes), whites)
        strangeness = []
        for number, tile in enumerate(cut_tiles(image, form)):
            if number:
                yield None
            step = fold(tile.pixels[None])
            on_grid = {name: values[0] for name, values in step.summary.scores.items()}
            mosaic.add(tile, step.summary.mean[0], on_grid)
            if step.unfamiliarity is not None:
                strangeness.append(step.unfamiliarity)
        scores = {name: np.array([mean]) for name, mean in mosaic.means.items()}
        scores["expected_loss"] = EXPECTED_LOSS.compute(mosaic.sums)
        mask = np.array([encode_mask(mosaic.mask)], dtype=object)
        yield Sampled(
            Summary(mask, mosaic.sums.areas[None] / mosaic.mask.size, scores),
            step.counts,
            step.draws,
            np.max(strangeness, axis=0) if strangeness else None,
            maps={name: grey[None] for name, grey in mosaic.maps.items()},
            size=mosaic.mask.shape,
        )

    def to_draws(self, outputs: NDArray[np.floating]) -> Floats:
        """In the network's own precision, which is ample for a map of 256 greys."""
        with np.errstate(invalid="ignore"):
            powers = np.exp(outputs - outputs.max(axis=2, keepdims=True))
        powers /= powers.sum(axis=2, keepdims=True)
        return np.asarray(powers)

    def totals(self, images: int) -> TileTotals:
        return TileTotals()

    def reply(
        self,
        step: Sampled,
        row: int,
        fitted: Policy | None,
        include: Collection[str],
        **common: Any,
    ) -> SegmentationAssessment:
        summary, (height, width) = step.summary, step.size
        scores = {name: finite_or_none(summary.scores[name][row]) for name in SIX_SCORES}
        # A model without draws has no value for most scores, and so no map.
        names = [name for name in maps_named(include) if scores[name] is not None]
        return SegmentationAssessment(
            width=width,
            height=height,
            areas=dict(zip(self.classes, summary.mean[row].tolist(), strict=True)),
            min_dice=self.error_limit,
            uncertainty=Uncertainty(**scores),
            mask=summary.predicted[row] if "mask" in include else None,
            maps={name: encode_mask(step.maps[name][row]) for name in names} or None,
            map_ranges={name: self.map_ranges[name] for name in names} or None,
            **common,
        )

    def check_verdict(self, verdict: Verdict, answer: Answer) -> Verdict:
        mask = read_true_mask(verdict.mask or "", str(answer), len(self.classes))
        return verdict.model_copy(update={"mask": encode_mask(mask)})

    def dice(self, answer: Pixels, truth: Pixels) -> float:
        return dice(confusion(answer, truth, len(self.classes)), counted_classes(self.classes))

    def is_wrong(self, answers: ArrayLike, truths: ArrayLike) -> Flags:
        """Masks are given as text."""
        pairs = np.broadcast(np.asarray(answers, object), np.asarray(truths, object))
        dices = [self.dice(decode_mask(answer), decode_mask(truth)) for answer, truth in pairs]
        return np.asarray(np.reshape(dices, pairs.shape) < self.error_limit - ROUNDING)
