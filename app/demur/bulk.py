"""Assessing a stream of files in bounded memory, decoding the next while the model runs."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path

from demur.classifier import Classifier
from demur.engine.threads import usable_cores
from demur.errors import DemurError
from demur.results import Assessment

FILES_A_BATCH = 64
MOST_DECODERS = 8


def assess_files(
    classifier: Classifier, files: Iterable[Path], policy: str | None, samples: int | None
) -> Iterator[tuple[Path, Assessment | DemurError]]:
    remaining = iter(files)
    pool = ThreadPoolExecutor(min(usable_cores(), MOST_DECODERS))
    try:
        batch = list(islice(remaining, FILES_A_BATCH))
        decoding = pool.map(classifier.try_read, batch)
        while batch:
            current, readings = batch, list(decoding)
            batch = list(islice(remaining, FILES_A_BATCH))
            decoding = pool.map(classifier.try_read, batch)
            yield from zip(
                current, classifier.assess_readings(readings, policy, samples), strict=True
            )
    finally:
        pool.shutdown(cancel_futures=True)
