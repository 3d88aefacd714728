"""The images with the worst masks, each beside its wrong pixels and its doubt."""

from dataclasses import dataclass

import numpy as np
from PIL import Image

from demur.core.schemas import DOUBT, Floats
from demur.images import IGNORED, Pixels, data_url, decode_mask
from demur.models.predictor import Predictor
from demur.tasks.dice import counted_classes
from demur_training.calibration.observations import Observations
from demur_training.data.dataset import Dataset, Rows
from demur_training.reports.galleries import WORST_IMAGES, small_picture

# Colours, and how strongly each covers each pixel.
Layers = dict[tuple[int, int, int], Pixels]

MISSED, MISTAKEN, DOUBTFUL = (0, 160, 255), (255, 90, 0), (255, 214, 0)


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
