"""How large a reply will be, known before any of it is computed."""

import math
from collections.abc import Collection, Iterable, Sequence

from demur.core.assessment import HEATMAP
from demur.core.errors import LimitError
from demur.core.policy import SIX_SCORES
from demur.images import placement_of
from demur.models.predictor import Predictor
from demur.runtime.inputs import InputArray
from demur.serving.capacity import Reservation
from demur.serving.request import PredictionRequest

# As JSON: a number with its comma, and the fields of an assessment that do not grow with classes.
NUMBER_BYTES = 24
FIXED_BYTES = 2_000
# For each byte of JSON: Python's objects, the text of the reply, and the copies for a receipt.
MEMORY_PER_BYTE = 8
# How many pictures of the image's own size each extra adds.
PICTURES = {"mask": 1, "doubt": 1, "maps": len(SIX_SCORES), HEATMAP: 1}
# As a PNG in base64. Masks and maps usually take less; pure noise would take 1.34.
PICTURE_BYTES_A_PIXEL = 0.5
# A heatmap is enlarged to the upload's size, and what that adds is smooth.
ENLARGED_BYTES_A_PIXEL = 0.1
# While one is drawn: the enlarged part, the whole, and the copy that is encoded.
DRAWING_BYTES_A_PIXEL = 4


class ReplySize:
    def __init__(self, predictor: Predictor, request: PredictionRequest) -> None:
        self._extras = request.extras(predictor.task.name)
        self._most_mb = predictor.settings.max_reply_mb
        names = len('"":'.join(predictor.classes).encode())
        row = NUMBER_BYTES * len(predictor.classes)
        # Of one image's assessment as JSON, without its pictures.
        self.bytes_an_image = FIXED_BYTES + names + row
        if predictor.bundle.policy(request.policy)[1].sets:
            self.bytes_an_image += names
        if "draws" in self._extras:
            samples = request.samples or predictor.bundle.manifest.samples
            self.bytes_an_image += names + row * samples

    def fitting(self, images: int) -> int:
        """Return how many of that many assessments fit in one reply, without their pictures."""
        return int(min(images, self._most_mb * 1e6 / self.bytes_an_image))

    def json_bytes(self, inputs: Sequence[InputArray]) -> int:
        return self.bytes_an_image * len(inputs) + _picture_bytes(self._extras, inputs)

    def memory(self, images: int) -> int:
        """Return the memory to reserve before images are read. Raises past the limit."""
        fitting = self.fitting(images)
        advice = f"send at most {fitting:,} images at once" if fitting else "ask for fewer draws"
        self._check(self.bytes_an_image * images, advice)
        return self.bytes_an_image * images * MEMORY_PER_BYTE

    def picture_memory(self, computed: Collection[str], inputs: Sequence[InputArray]) -> int:
        """Return the memory for the extras that are computed. Raises past the limit."""
        advice = "send fewer images at once" if len(inputs) > 1 else "ask for fewer pictures"
        self._check(self.json_bytes(inputs), advice)
        drawing = DRAWING_BYTES_A_PIXEL * max(_heatmap_pixels(computed, inputs), default=0)
        return _picture_bytes(computed, inputs) * MEMORY_PER_BYTE + drawing

    def _check(self, size: int, advice: str) -> None:
        if size > self._most_mb * 1e6:
            raise LimitError(
                f"The reply would take about {size / 1e6:,.1f} MB, more than the limit of "
                f"{self._most_mb:g} MB; {advice}.",
                code="reply_too_large",
            )


def _heatmap_pixels(extras: Collection[str], inputs: Sequence[InputArray]) -> list[int]:
    placements = map(placement_of, inputs if HEATMAP in extras else ())
    return [each.width * each.height for each in placements]


def _picture_bytes(extras: Collection[str], inputs: Sequence[InputArray]) -> int:
    pictures = sum(PICTURES.get(extra, 0) for extra in extras)
    pixels = sum(math.prod(image.shape[:2]) for image in inputs)
    enlarged = ENLARGED_BYTES_A_PIXEL * sum(_heatmap_pixels(extras, inputs))
    return math.ceil(PICTURE_BYTES_A_PIXEL * pictures * pixels + enlarged)


def reserve_page(reservation: Reservation, models: Iterable[Predictor], cases: int) -> int:
    """Reserve the memory for a page of cases, and return how many of them fit in one reply."""
    sizes = [ReplySize(predictor, PredictionRequest()) for predictor in models]
    largest = max(sizes, key=lambda size: size.bytes_an_image)
    fitting = max(1, largest.fitting(cases))
    reservation.take(size=largest.bytes_an_image * fitting * MEMORY_PER_BYTE)
    return fitting
