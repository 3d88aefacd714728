"""What the predictor needs from a source of draws."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from demur.core.arrays import Indices
from demur.tasks.totals import ClassSums


@dataclass(frozen=True)
class Batch:
    """Some images after the work that all their draws share."""

    # (N, D), for the check for unfamiliar images.
    features: NDArray[np.float32]
    # draw(images, start, stop) gives the network's (len(images), stop - start, ...) raw outputs.
    # Draw number t of an image is the same in every batch, chunk and process.
    draw: Callable[[Indices, int, int], NDArray[np.float32]]
    # The (N, 1, ...) outputs of one plain pass: the first network, without noise or views.
    plain: Callable[[], NDArray[np.float32]]
    # Where draws are large and on a GPU: sums(stop) folds every image's first draws there, and
    # gives the images and the sums of each run.
    sums: Callable[[int], Iterator[tuple[Indices, ClassSums]]] | None = None
    # Fetches each (N, ...) output of the first pass's trunk, by name. A trunk may have further
    # ones than the draws need, such as a detector's boxes.
    trunk_outputs: Mapping[str, Callable[[], NDArray[np.float32]]] = field(default_factory=dict)
    # In a cascade: begins the second model, on its own pixels of the images that need it.
    then: "Callable[[NDArray[Any]], Batch] | None" = None


class DrawSource(Protocol):
    """It must be safe to call from several threads."""

    # How many draws exist, or None if there is no end to them.
    count: int | None
    # Whether the first few draws are a random sample of all. Stopping within a pass needs that.
    independent: bool
    # The ONNX Runtime provider that it runs on.
    provider: str
    # The most images that `begin` should be given, and the batch sizes to run at start-up.
    batch_size: int
    warmed_sizes: list[int]

    def begin(self, inputs: NDArray[Any], /) -> Batch:
        """Do the shared work for (N, H, W, C) bytes, or for (N, T, K) probabilities."""

    def take_less(self) -> bool:
        """After the device ran out of memory: make runs smaller, or return False if it cannot."""
