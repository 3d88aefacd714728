"""The surest and least sure images, right and wrong, with their draws."""

from dataclasses import dataclass

import numpy as np
from PIL import Image

from demur.images import Pixels, data_url
from demur.models.predictor import Predictor
from demur_training.calibration.observations import Observations
from demur_training.data.dataset import Dataset, Rows

IMAGES_A_GALLERY = 6
# For the tasks whose errors have a size.
WORST_IMAGES = 12
LONGEST_SIDE = 256


@dataclass(frozen=True)
class Exhibit:
    name: str
    picture: str
    truth: str
    score: float
    # The label and the draws of the two most likely classes.
    top_two: list[tuple[str, list[float]]]


def small_picture(pixels: Pixels) -> Image.Image:
    picture = Image.fromarray(np.asarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels))
    picture.thumbnail((LONGEST_SIDE, LONGEST_SIDE))
    return picture.convert("RGB")


def galleries(
    predictor: Predictor, dataset: Dataset, rows: Rows, seen: Observations
) -> dict[str, list[Exhibit]]:
    scores = seen.summary.scores[predictor.bundle.policy(None)[1].score]
    rising = np.argsort(scores, kind="stable")[: np.isfinite(scores).sum()]

    def exhibit(index: int) -> Exhibit:
        pixels = np.asarray(dataset.pixels[rows[index]])
        draws = next(predictor.sample(pixels[None], keep_draws=True)).draws[0]
        top_two = np.argsort(-seen.summary.mean[index], kind="stable")[:2]
        return Exhibit(
            dataset.name(int(rows[index])),
            data_url(pixels),
            seen.classes[seen.labels[index]],
            float(scores[index]),
            [(seen.classes[k], draws[:, k].tolist()) for k in top_two],
        )

    shown = {}
    for outcome, flags in (("wrong", seen.wrong), ("right", ~seen.wrong)):
        sure, unsure = np.array_split(rising[flags[rising]], 2)
        shown[f"Sure and {outcome}"] = [exhibit(i) for i in sure[:IMAGES_A_GALLERY]]
        shown[f"Unsure and {outcome}"] = [exhibit(i) for i in unsure[::-1][:IMAGES_A_GALLERY]]
    return shown
