"""Draws from weights that are stored in the graph: SGLD's samples, or one plain network."""

import numpy as np
from numpy.typing import NDArray

from demur.bundles.bundle import Bundle
from demur.core.arrays import Indices
from demur.core.settings import Settings
from demur.images import Pixels
from demur.runtime.draws.source import Batch
from demur.runtime.trunk import Trunk

# The trunk's outputs: (N, T, K) with the stored samples, and (N, 1, K) with the trained weights.
ALL_DRAWS = "all_draws"
PLAIN_DRAW = "plain_draw"


class StoredSource:
    """The trunk gives every draw at once, so there is no head."""

    # Each of SGLD's samples is a few steps from the one before.
    independent = False

    def __init__(self, bundle: Bundle, settings: Settings, rate: float | None = None) -> None:
        self._trunk = trunk = Trunk(bundle, settings)
        self._output = PLAIN_DRAW if rate == 0 else ALL_DRAWS
        self.count: int | None = 1 if rate == 0 else bundle.manifest.samples
        self.provider, self.batch_size = trunk.provider, trunk.batch_size
        self.warmed_sizes = trunk.warmed_sizes

    def begin(self, pixels: Pixels) -> Batch:
        activations = self._trunk.run(pixels)
        outputs = self._trunk.download(activations, self._output)

        def draw(images: Indices, start: int, stop: int) -> NDArray[np.float32]:
            # A network without noise gives its one answer for every draw of its pass.
            return outputs[images].take(np.arange(start, stop), axis=1, mode="wrap")

        fetch = self._trunk.outputs(activations)
        return Batch(activations.features, draw, fetch[PLAIN_DRAW], trunk_outputs=fetch)

    def take_less(self) -> bool:
        before = self.batch_size
        self.batch_size = self._trunk.tuning.largest_batch(before // 2)
        return self.batch_size < before
