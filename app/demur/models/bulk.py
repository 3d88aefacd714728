"""Assessing a stream of files in bounded memory, decoding the next while the model runs."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path

from demur.core.errors import DemurError
from demur.images import Pixels
from demur.models.predictor import Predictor
from demur.runtime.threads import usable_cores
from demur.tasks import AnyAssessment

FILES_A_BATCH = 64
MOST_DECODERS = 8

Outcomes = Iterator[tuple[Path, AnyAssessment | DemurError]]


def assess_files(
    predictor: Predictor,
    files: Iterable[Path],
    policy: str | None,
    samples: int | None,
    include: tuple[str, ...] = (),
    part: str = "",
) -> Outcomes:
    """Yield each file with its assessment, or with the reason why it cannot be read."""

    def read(file: Path) -> Pixels | DemurError:
        try:
            return predictor.read(file, include)
        except DemurError as error:
            return error.detached()

    size = predictor.input.batch_size(FILES_A_BATCH)
    remaining = iter(files)
    pool = ThreadPoolExecutor(min(usable_cores(), MOST_DECODERS))
    try:
        batch = list(islice(remaining, size))
        decoding = pool.map(read, batch)
        while batch:
            current, readings = batch, list(decoding)
            batch = list(islice(remaining, size))
            decoding = pool.map(read, batch)
            good = [pixels for pixels in readings if not isinstance(pixels, DemurError)]
            assessments = iter(predictor.assess(good, policy, samples, include=include, tags=part))
            for file, reading in zip(current, readings, strict=True):
                yield file, reading if isinstance(reading, DemurError) else next(assessments)
    finally:
        pool.shutdown(cancel_futures=True)
