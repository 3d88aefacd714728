"""How large a reply will be, known before any of it is computed."""

import math
from collections.abc import Iterable, Sequence

from demur.core.errors import LimitError
from demur.core.policy import SIX_SCORES
from demur.images import Pixels
from demur.models.predictor import Predictor
from demur.serving.batching import PredictionOptions
from demur.serving.capacity import Reservation

# As JSON: a number with its comma, and the fields of an assessment that do not grow with classes.
NUMBER_BYTES = 24
FIXED_BYTES = 2_000
# For each byte of JSON: Python's objects, the text of the reply, and the copies for a receipt.
MEMORY_PER_BYTE = 8
# How many pictures of the image's own size each extra adds.
PICTURES = {"mask": 1, "doubt": 1, "maps": len(SIX_SCORES)}
# As a PNG in base64. Masks and maps usually take less; pure noise would take 1.34.
PICTURE_BYTES_A_PIXEL = 0.5


def assessment_bytes(options: PredictionOptions) -> int:
    """The size of one image's assessment as JSON, without its pictures."""
    predictor = options.predictor
    names = len('"":'.join(predictor.classes).encode())
    row = NUMBER_BYTES * len(predictor.classes)
    size = FIXED_BYTES + names + row
    if predictor.bundle.policy(options.policy)[1].sets:
        size += names
    if "draws" in options.include:
        size += names + row * (options.samples or predictor.bundle.manifest.samples)
    return size


def reply_memory(options: PredictionOptions, images: int) -> int:
    """The memory to reserve for a reply. Raises if the reply would be past the limit."""
    each, most_mb = assessment_bytes(options), options.predictor.settings.max_reply_mb
    if each * images > most_mb * 1e6:
        fitting = int(most_mb * 1e6 // each)
        advice = f"send at most {fitting:,} images at once" if fitting else "ask for fewer draws"
        raise _too_large(each * images, most_mb, advice)
    return each * images * MEMORY_PER_BYTE


def picture_bytes(include: Iterable[str], images: Sequence[Pixels]) -> int:
    """The size of the masks and maps of these images, as JSON."""
    if not (pictures := sum(PICTURES.get(extra, 0) for extra in include)):
        return 0
    pixels = sum(math.prod(image.shape[:2]) for image in images)
    return math.ceil(PICTURE_BYTES_A_PIXEL * pictures * pixels)


def picture_memory(
    options: PredictionOptions, computed: Iterable[str], images: Sequence[Pixels]
) -> int:
    """The memory for the pictures that are computed. Raises if those to send are past the limit."""
    size = assessment_bytes(options) * len(images) + picture_bytes(options.include, images)
    if size > (most_mb := options.predictor.settings.max_reply_mb) * 1e6:
        advice = "send fewer images at once" if len(images) > 1 else "ask for fewer pictures"
        raise _too_large(size, most_mb, advice)
    return picture_bytes(computed, images) * MEMORY_PER_BYTE


def _too_large(size: int, most_mb: float, advice: str) -> LimitError:
    return LimitError(
        f"The reply would take about {size / 1e6:,.1f} MB, more than the limit of "
        f"{most_mb:g} MB; {advice}.",
        code="reply_too_large",
    )


def reserve_page(reservation: Reservation, models: Iterable[Predictor], cases: int) -> int:
    """Reserve the memory for a page of cases, and return how many of them fit in one reply."""
    largest = max(map(PredictionOptions, models), key=assessment_bytes)
    each, most = assessment_bytes(largest), largest.predictor.settings.max_reply_mb * 1e6
    fitting = max(1, int(min(cases, most / each)))
    reservation.take(size=each * fitting * MEMORY_PER_BYTE)
    return fitting
