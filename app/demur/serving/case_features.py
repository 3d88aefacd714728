"""Where a stored case's image lies among a model's features, to find images that are like it."""

from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray
from sqlalchemy import Connection

from demur.core.errors import ImageError, LimitError, NotFoundError
from demur.models.predictor import Predictor
from demur.review.cases import read_original
from demur.serving.capacity import Reservation
from demur.serving.service import Service

Direction = NDArray[np.float32]

MOST_REMEMBERED = 1_000
# By case, the oldest first. A model's entries go when it is replaced.
_remembered = WeakKeyDictionary[Predictor, dict[str, Direction | None]]()


async def direction_of(
    case_id: str, predictor: Predictor, service: Service, reservation: Reservation
) -> Direction | None:
    """None if the model has no check for unfamiliar images, or the case no image that it reads."""
    known = _remembered.setdefault(predictor, {})
    if case_id not in known:
        known[case_id] = await _measure(case_id, predictor, service, reservation)
        if len(known) > MOST_REMEMBERED:
            del known[next(iter(known))]
    return known[case_id]


async def _measure(
    case_id: str, predictor: Predictor, service: Service, reservation: Reservation
) -> Direction | None:
    familiarity = predictor.familiarity
    if familiarity is None:
        return None

    def read(connection: Connection) -> bytes:
        content = read_original(connection, case_id).files[0]
        reservation.take(size=len(content))
        return content

    def measure(content: bytes) -> Direction:
        try:
            with reservation.decoding(predictor.limits) as limits:
                # An image may be huge, so its first part stands for it.
                pixels = predictor.input.first_part(predictor.input.read(content, limits))
        finally:
            reservation.take(size=-len(content))
        features = predictor.source.begin(pixels[None]).features
        return np.asarray(familiarity.directions(features)[0])

    try:
        content = await service.review.read(read)
        direction = await service.workers.run(lambda: measure(content), reservation.has_left)
    except (ImageError, LimitError, NotFoundError):
        return None
    return direction if np.isfinite(direction).all() and direction.any() else None
