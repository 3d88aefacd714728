"""What a model takes: an image's pixels, or the scores that a model elsewhere gave the image.

Everything that depends on which it is stands here, so that callers need not ask.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, ClassVar, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, Field

from demur.bundles.bundle import Bundle
from demur.core.anomaly_scale import AnomalyScale
from demur.core.arrays import Floats
from demur.core.assessment import HEATMAP
from demur.core.errors import ImageError, LimitError, OptionError
from demur.core.given_scores import Scores
from demur.images import (
    ImageInput,
    ImageLimits,
    Pixels,
    Preprocessing,
    cut_tiles,
    placement_of,
    read_for_two,
    read_pixels,
    second_of,
)
from demur.images.reader import identify
from demur.runtime.draws.given import LEAST_TOLERANCE, are_probabilities, describe_fault, normalise
from demur.tasks import AnyAssessment

# One image as a model takes it: (H, W, C) bytes, or (T, K) probabilities.
InputArray = NDArray[Any]

TINY_PIXELS = 128**2
# A lone row of 0.5 and 0.4 is more likely a mistake than rounded to one decimal.
FEWEST_DECIMALS_SENT = 2


class ScoresInput(BaseModel):
    """The input of a model that runs elsewhere."""

    scores: Literal["probabilities", "draws", "anomaly_score"] = Field(
        description="What it was calibrated on, and so what to send to `/v1/assess`."
    )


class Input(ABC):
    kind: ClassVar[Literal["images", "scores"]]
    # The fewest draws that a caller may ask of a model that has draws.
    least_samples: ClassVar[int]
    # How many draws a stored case can give. None means as many as the model makes.
    samples_in_a_case: ClassVar[int | None] = None

    @abstractmethod
    def describe(self) -> Preprocessing | ScoresInput:
        """Return what `/v1/models` shows of the input."""

    @abstractmethod
    def check_kind(self, *, has_scores: bool) -> None:
        """Raise an `OptionError` that says what to send, if the model takes the other kind."""

    @abstractmethod
    def read(
        self, image: ImageInput, limits: ImageLimits, scores: Scores | None = None
    ) -> InputArray:
        """Return the model's input for an image and the scores that came with it, if any."""

    def check_extras(self, include: Collection[str]) -> None:
        """Raise an `OptionError` if this kind of input cannot give one of them."""
        return

    def check_size(self, read: InputArray, include: Collection[str], limits: ImageLimits) -> None:
        """A JPEG counts as it is decoded, but its heatmap has the file's full size."""
        if HEATMAP in include:
            placement = placement_of(read)
            limits.check_size(placement.width, placement.height)

    def read_case(self, image: bytes, served: AnyAssessment, limits: ImageLimits) -> InputArray:
        """Return the model's input for a stored case, which may be another version's."""
        return self.read(image, limits)

    def read_if_tiny(self, file: bytes, limits: ImageLimits) -> InputArray | None:
        """Return the input only if reading it costs less than handing it to another thread."""
        return None

    def batch_size(self, usual: int) -> int:
        """Return how many to hold in memory at once, where `usual` would do for small images."""
        return usual

    def memory_before_reading(self) -> int:
        """Return the bytes of one input, as far as they are known before it is read."""
        return 0

    def memory_after_reading(self, read: Sequence[InputArray], limits: ImageLimits) -> int:
        """Return the further bytes for the last of a request's inputs. Raises past a limit."""
        return 0

    def first_part(self, whole: InputArray) -> InputArray:
        """Return as much of an input as one run of the network takes."""
        return whole


class ResizedImages(Input):
    """Images that are all brought to the model's size."""

    kind = "images"
    least_samples = 2

    def __init__(self, model: str, preprocessing: Preprocessing) -> None:
        self._model, self._preprocessing = model, preprocessing

    def describe(self) -> Preprocessing:
        return self._preprocessing

    def check_kind(self, *, has_scores: bool) -> None:
        if has_scores:
            raise OptionError(
                f"Model '{self._model}' takes images, not probabilities: send one to /v1/predict.",
                code="model_takes_images",
            )

    def read(self, image: ImageInput, limits: ImageLimits, scores: Scores | None = None) -> Pixels:
        self.check_kind(has_scores=scores is not None)
        return read_pixels(image, self._preprocessing, limits)

    def read_if_tiny(self, file: bytes, limits: ImageLimits) -> Pixels | None:
        if self._preprocessing.width * self._preprocessing.height > TINY_PIXELS:
            return None
        only_tiny = replace(limits, megapixels=min(limits.megapixels, TINY_PIXELS / 1e6))
        with suppress(ImageError, LimitError):
            if identify(file) in ("PNG", "JPEG"):
                return self.read(file, only_tiny)
        return None

    def memory_before_reading(self) -> int:
        return math.prod(self._preprocessing.shape)


class TwiceResizedImages(ResizedImages):
    """Images for a cascade, which are kept until it is known if its second model needs them."""

    def __init__(self, model: str, first: Preprocessing, second: Preprocessing) -> None:
        super().__init__(model, first)
        self._second = second

    def read(self, image: ImageInput, limits: ImageLimits, scores: Scores | None = None) -> Pixels:
        self.check_kind(has_scores=scores is not None)
        return read_for_two(image, self._preprocessing, self._second, limits)

    def memory_after_reading(self, read: Sequence[Pixels], limits: ImageLimits) -> int:
        later = second_of(read[-1])
        return later.held_bytes if later else 0


class FullSizeImages(ResizedImages):
    """Images that keep their own size, which may be huge, and go through the network in tiles."""

    def batch_size(self, usual: int) -> int:
        return 1

    def memory_before_reading(self) -> int:
        return 0

    def memory_after_reading(self, read: Sequence[Pixels], limits: ImageLimits) -> int:
        areas = [math.prod(pixels.shape[:2]) for pixels in read]
        # They share one limit, since a small file can hold a huge image.
        if sum(areas) > limits.megapixels * 1e6:
            raise LimitError(
                f"The images together have more than the limit of {limits.megapixels:g} "
                "megapixels; send fewer at once.",
                code="too_many_pixels",
            )
        # Its answer, of a byte a pixel, grows while other requests run.
        return read[-1].nbytes + areas[-1]

    def first_part(self, whole: Pixels) -> Pixels:
        return next(cut_tiles(whole, self._preprocessing)).pixels


class GivenScores(Input):
    """The probabilities of a model that runs elsewhere. An image is only for the reviewer."""

    kind = "scores"
    least_samples = 1
    # A case keeps the mean of the caller's draws.
    samples_in_a_case = 1

    def __init__(self, bundle: Bundle) -> None:
        self._model, self._manifest = bundle.name, bundle.manifest
        self._sum_to_one = bundle.task.draws_are_softmax

    def describe(self) -> ScoresInput:
        return ScoresInput(scores="draws" if self._manifest.samples > 1 else "probabilities")

    def check_kind(self, *, has_scores: bool) -> None:
        if not has_scores:
            raise self._manifest.no_images_error()

    def check_extras(self, include: Collection[str]) -> None:
        if HEATMAP in include:
            raise OptionError(
                f"Model '{self._model}' runs elsewhere, so Demur cannot try it on parts of the "
                "image, which a heatmap needs.",
                code="model_takes_scores",
            )

    def read(self, image: ImageInput, limits: ImageLimits, scores: Scores | None = None) -> Floats:
        if scores is None:
            raise self._manifest.no_images_error()
        if scores.anomaly_score is not None:
            raise _invalid_scores(f"Model '{self._model}' takes probabilities, not anomaly_score.")
        rows = self._in_order_of_classes(scores)
        if self._sum_to_one:
            faulty = np.flatnonzero(~are_probabilities(rows, FEWEST_DECIMALS_SENT))
        else:
            faulty = np.flatnonzero(((rows < 0) | (rows > 1 + LEAST_TOLERANCE)).any(axis=1))
        if len(faulty):
            which = f"The values of draw {faulty[0] + 1}" if scores.draws else "These"
            fault = describe_fault(rows[faulty[0]], self._manifest.classes)
            raise _invalid_scores(f"{which} are no probabilities: {fault}.")
        return normalise(rows, self._sum_to_one)

    def read_case(self, image: bytes, served: AnyAssessment, limits: ImageLimits) -> Floats:
        return self.read(image, limits, _scores_of(served))

    def _in_order_of_classes(self, scores: Scores) -> Floats:
        classes = self._manifest.classes
        columns = {name: column for column, name in enumerate(scores.classes)}
        unknown = columns.keys() - classes
        if unknown:
            raise _invalid_scores(f"Model '{self._model}' has no class '{min(unknown)[:80]}'.")
        for name in classes:
            if name not in columns:
                raise _invalid_scores(
                    f"There is no probability for the class '{name}'; send all classes."
                )
        return np.array(scores.rows, dtype=np.float64)[:, [columns[name] for name in classes]]


class GivenAnomalyScore(GivenScores):
    """The raw score of an anomaly detector that runs elsewhere."""

    def __init__(self, bundle: Bundle, scale: AnomalyScale) -> None:
        super().__init__(bundle)
        self._scale = scale

    def describe(self) -> ScoresInput:
        return ScoresInput(scores="anomaly_score")

    def read(self, image: ImageInput, limits: ImageLimits, scores: Scores | None = None) -> Floats:
        if scores is None or scores.anomaly_score is None:
            raise _invalid_scores(
                f"Model '{self._model}' takes the raw score of its table, as anomaly_score."
            )
        return normalise(self._scale.probabilities(np.array([scores.anomaly_score])))

    def read_case(self, image: bytes, served: AnyAssessment, limits: ImageLimits) -> Floats:
        """A case keeps the probabilities that its score was turned into."""
        return GivenScores.read(self, image, limits, _scores_of(served))


def _scores_of(served: AnyAssessment) -> Scores:
    return Scores.model_validate(served.model_dump(include={"probabilities"}))


def _invalid_scores(message: str) -> OptionError:
    return OptionError(message, code="invalid_scores")


def input_of(bundle: Bundle) -> Input:
    preprocessing, scale = bundle.manifest.image_input, bundle.manifest.anomaly_scale
    if preprocessing is None:
        return GivenAnomalyScore(bundle, scale) if scale else GivenScores(bundle)
    if bundle.manifest.cascade:
        return TwiceResizedImages(bundle.name, preprocessing, bundle.second.manifest.preprocessing)
    kind = FullSizeImages if preprocessing.tiled else ResizedImages
    return kind(bundle.name, preprocessing)
