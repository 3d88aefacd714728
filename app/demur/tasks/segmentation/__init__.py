"""Naming a class for every pixel. Each pixel is summed up as a classifier's image is."""

import base64
import hashlib
import math
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from demur.core.arrays import Flags, Floats
from demur.core.assessment import HEATMAP, Uncertainty, finite_or_none
from demur.core.decision import Summary
from demur.core.policy import SIX_SCORES, Policy, ScoreName
from demur.images import Images, Pixels, Preprocessing, decode_mask, encode_mask
from demur.images.preprocessing import cut_tiles
from demur.tables import Cell
from demur.tasks.segmentation.dice import MaskSums, confusion, counted_classes, dice
from demur.tasks.segmentation.evidence import PREVIEW_SIDE, Layers, found_classes, mask_layers
from demur.tasks.segmentation.mosaic import PIXEL_SCORES, Mosaic, TileTotals
from demur.tasks.segmentation.schemas import (
    DOUBT,
    SegmentationAssessment,
    SegmentationOpinion,
    maps_named,
)
from demur.tasks.segmentation.true_masks import mask_size, read_true_mask
from demur.tasks.showing import REFERRAL_OUTPUTS, Output, score_outputs
from demur.tasks.task import Answer, Fold, Sampled, Task
from demur.tasks.totals import Score

# Means over pixels mostly count how much outline a mask has, so they say little of its quality.
EXPECTED_LOSS: Score[MaskSums] = Score(
    "How much of its mask the model itself expects to be wrong (one minus Dice).",
    lambda sums: np.array([1 - sums.expected_dice()]),
    needs_draws=False,
)
SCORES: dict[ScoreName, Score[Any]] = {**PIXEL_SCORES, "expected_loss": EXPECTED_LOSS}
# So that a Dice of exactly the limit is right.
ROUNDING = 1e-12


def _map_output(score: str) -> Output:
    def read(reply: SegmentationAssessment) -> list[str]:
        """Empty for a score that the model does not have."""
        return [(reply.maps or {}).get(score, "")]

    return Output("BYTES", read, extra="maps", is_picture=True)


def _map_ranges(reply: SegmentationAssessment) -> list[float | None]:
    return [(reply.map_ranges or {}).get(score) for score in SIX_SCORES]


OUTPUTS = {
    "areas": Output("FP64", lambda reply: [*reply.areas.values()], "classes"),
    "score": Output("FP64", lambda reply: [reply.referral.value]),
    **score_outputs(SIX_SCORES),
    **REFERRAL_OUTPUTS,
    "mask": Output("BYTES", lambda reply: [reply.mask], extra="mask", is_picture=True),
    **{f"{score}_map": _map_output(score) for score in SIX_SCORES},
    "map_ranges": Output("FP64", _map_ranges, len(SIX_SCORES), "maps"),
}


class Segmentation(Task):
    """In an image's summary, the answer is the mask as text, and the mean is the classes' areas."""

    name = "segmentation"
    class_counts = range(2, 256)
    largest_limit = 1
    scores = SCORES
    usual_score = "expected_loss"
    shown_scores = SIX_SCORES
    extras = ("mask", "maps", "doubt")
    for_review = for_page = ("mask", "doubt")
    opinion = SegmentationOpinion
    truth_field = "mask"
    outputs = OUTPUTS
    draws_are_softmax = True
    page_columns = ("areas",)
    preview_side = PREVIEW_SIDE
    output_rank = 4
    error_limit: float

    def _check_input(self, preprocessing: Preprocessing | None, views: int) -> None:
        if preprocessing is None or preprocessing.tile_margin is None:
            raise ValueError(f"{self.name} needs a tile_margin")
        if views > 1:
            raise ValueError(f"{self.name} cannot have views")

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
        names = (*maps_named(include), DOUBT) if HEATMAP in include else maps_named(include)
        whites = {name: self.map_ranges[name] for name in names}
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
            heatmap=encode_mask(step.maps[DOUBT][row]) if HEATMAP in include else None,
            **common,
        )

    def describe_doubt(self, opinion: SegmentationOpinion) -> str:
        return f"The model's mask is least sure in the yellow regions. {self.wrong_means}"

    @property
    def wrong_means(self) -> str:
        return f"A mask is wrong if its Dice is under {self.error_limit:g}."

    def dice(self, answer: Pixels, truth: Pixels) -> float:
        return dice(confusion(answer, truth, len(self.classes)), counted_classes(self.classes))

    def is_wrong(self, answers: ArrayLike, truths: ArrayLike) -> Flags:
        """Masks are given as text."""
        pairs = np.broadcast(np.asarray(answers, object), np.asarray(truths, object))
        dices = [self.dice(decode_mask(answer), decode_mask(truth)) for answer, truth in pairs]
        return np.asarray(np.reshape(dices, pairs.shape) < self.error_limit - ROUNDING)

    def check_truth(self, truth: Answer, answer: Answer) -> str:
        return encode_mask(read_true_mask(str(truth), str(answer), len(self.classes)))

    def pixels_to_judge(self, answer: Answer) -> int:
        return math.prod(mask_size(str(answer)))

    def split_truth(self, truth: Answer) -> tuple[str, str]:
        """A mask is an attachment, named by the SHA-256 of its file."""
        return hashlib.sha256(base64.b64decode(str(truth))).hexdigest(), str(truth)

    def join_truth(self, stored: Answer, read_attachment: Callable[[str], str | None]) -> Answer:
        return None if stored is None else read_attachment(str(stored))

    def show_truth(self, stored: Answer) -> dict[str, Answer]:
        return {"mask_sha256": stored}

    def shares_truths_with(self, other: Task) -> bool:
        """A mask holds the numbers of classes, and not their names."""
        return super().shares_truths_with(other) and self.classes == other.classes

    def blank_picture(self, reply: SegmentationAssessment) -> str:
        """All background, or else all of the first class."""
        background = counted_classes(self.classes).argmin()
        return encode_mask(np.full((reply.height, reply.width), background, dtype=np.uint8))

    def heading(self) -> str:
        return f"{'class':{self.name_width}}    area"

    def answer_text(self, reply: SegmentationAssessment) -> str:
        name, area = next(iter(found_classes(reply)), ("none", 0))
        return f"{name:{self.name_width}}  {area:6.1%}"

    def columns(self) -> list[str]:
        return [
            *("file", *(f"area_{name}" for name in self.classes), "refer", "reasons", "policy"),
            *("score", "value", "threshold", *SIX_SCORES, "novelty", "novelty_threshold"),
            *("mask", "error"),
        ]

    def cells(self, reply: SegmentationAssessment) -> dict[str, Cell]:
        return {
            **super().cells(reply),
            "areas": "; ".join(f"{name} {area:.6g}" for name, area in found_classes(reply)),
            **{f"area_{name}": area for name, area in reply.areas.items()},
        }

    def export_cells(
        self, reply: SegmentationAssessment, truth: str, folder: Path, case: str
    ) -> tuple[Cell, Cell]:
        path = f"masks/{case}.png"
        (folder / "masks").mkdir(exist_ok=True)
        (folder / path).write_bytes(base64.b64decode(truth))
        return path, None

    def evidence(self, pixels: Pixels, reply: SegmentationAssessment, policy: Policy) -> Layers:
        return mask_layers(reply)
