"""How large a reply will be, known before any of it is computed."""

import math
from collections.abc import Iterable

from demur.api.serving.backlog import Reservation
from demur.api.serving.batching import PredictionOptions
from demur.errors import LimitError
from demur.predictor import Predictor

# As JSON: a number with its comma, and the fields of an assessment that do not grow with classes.
NUMBER_BYTES = 24
FIXED_BYTES = 2_000
# For each byte of JSON: Python's objects, the text of the reply, and the copies for a receipt.
MEMORY_PER_BYTE = 8


def assessment_bytes(options: PredictionOptions) -> int:
    """The size of one image's assessment, as JSON."""
    predictor = options.predictor
    names = len('"":'.join(predictor.classes).encode())
    row = NUMBER_BYTES * math.prod(predictor.task.draw_shape)
    size = FIXED_BYTES + names + row
    if predictor.bundle.policy(options.policy)[1].sets:
        size += names
    if options.include_draws:
        size += names + row * (options.samples or predictor.bundle.manifest.samples)
    return size


def reply_memory(options: PredictionOptions, images: int) -> int:
    """The memory to reserve for a reply. Raises if the reply would be past the limit."""
    each, most_mb = assessment_bytes(options), options.predictor.settings.max_reply_mb
    if each * images > most_mb * 1e6:
        fitting = int(most_mb * 1e6 // each)
        advice = f"send at most {fitting:,} images at once" if fitting else "ask for fewer draws"
        raise LimitError(
            f"The reply would take about {each * images / 1e6:,.1f} MB, more than the limit of "
            f"{most_mb:g} MB; {advice}.",
            code="reply_too_large",
        )
    return each * images * MEMORY_PER_BYTE


def reserve_page(reservation: Reservation, models: Iterable[Predictor], cases: int) -> int:
    """Reserve the memory for a page of cases, and return how many of them fit in one reply."""
    largest = max(map(PredictionOptions, models), key=assessment_bytes)
    each, most = assessment_bytes(largest), largest.predictor.settings.max_reply_mb * 1e6
    fitting = max(1, min(cases, int(most // each)))
    reservation.take(size=each * fitting * MEMORY_PER_BYTE)
    return fitting
