"""Draws from random masks on a network's units or weights: dropout and its relatives."""

import math
import threading
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from demur.bundles.bundle import Bundle
from demur.bundles.manifest import HEAD
from demur.draws.noise_bank import NoiseBank
from demur.draws.source import Batch
from demur.images import Pixels
from demur.runtime.device_cache import DeviceCache, Values
from demur.runtime.rewrites import DRAWS, IMAGES, Preparation, rewrite_head
from demur.runtime.session import CUDA, Graph
from demur.runtime.trunk import Activations, Trunk
from demur.runtime.tuning import Tuning
from demur.schemas.arrays import Indices
from demur.settings import Device, Settings


class MaskSource:
    """Runs the head once a draw. `rate` overrides that of every mask; 0 turns the noise off."""

    count: int | None = None
    independent = True

    def __init__(
        self,
        bundle: Bundle,
        settings: Settings,
        rate: float | None = None,
        tuning: Tuning | None = None,
    ) -> None:
        self._bundle, self._settings, self._rate = bundle, settings, rate
        self.trunk = trunk = Trunk(bundle, settings, tuning)
        self.provider, self.batch_size = trunk.provider, trunk.batch_size
        self.warmed_sizes = trunk.warmed_sizes
        sites, seed = bundle.manifest.noise, bundle.manifest.seed
        self.banks = [NoiseBank(site, index, seed, rate) for index, site in enumerate(sites)]
        self.cache = DeviceCache(trunk.tuning.cache_bytes)
        self._masks_weights = any(site.target == "weights" for site in sites)
        unit_masks = sum(bank.size for bank in self.banks if bank.site.target == "units")
        self._row_bytes = 4 * (unit_masks + trunk.values_an_image)
        # An open head can take hundreds of megabytes, so it is opened by its first run. Its file
        # is read now, since the folder may have changed by then.
        self._head: Graph | bytes = bundle.read(HEAD)
        self._preparations: dict[str, Preparation] = {}
        self._opening = threading.Lock()

    def begin(self, pixels: Pixels) -> Batch:
        activations = self.trunk.run(pixels)
        return Batch(activations.features, partial(self._draw, activations))

    def take_less(self) -> bool:
        tuning, before = self.trunk.tuning, (self.batch_size, self._rows)
        self.trunk.tuning = replace(tuning, images=self.batch_size // 2, rows=self._rows // 2)
        self.batch_size = self.trunk.batch_size
        self.cache.halve()
        return (self.batch_size, self._rows) != before

    def _draw(
        self, activations: Activations, images: Indices, start: int, stop: int
    ) -> NDArray[np.float32]:
        head, tuning, count = self._open_head(), self.trunk.tuning, stop - start
        # Where each draw has weights of its own, a run can hold only one draw.
        runs = count if self._masks_weights else math.ceil(count / self._rows)
        draws_a_run = math.ceil(count / runs)
        images_a_run = tuning.largest_batch(self._rows // draws_a_run)
        chunks = []
        for first in range(start, stop, draws_a_run):
            last = min(first + draws_a_run, stop)
            masks = self.cache.get((first, last), partial(self._upload_masks, head, first, last))
            inputs: dict[str, Any] = activations.values | masks | {DRAWS: np.array([last - first])}
            parts = []
            for row in range(0, len(images), images_a_run):
                wanted = images[row : row + images_a_run]
                inputs[IMAGES] = np.resize(wanted, tuning.padded(len(wanted)))
                rows = head.run(inputs, to_host="logits")["logits"].numpy()
                parts.append(rows.reshape(-1, last - first, *rows.shape[1:])[: len(wanted)])
            chunks.append(np.concatenate(parts))
        return np.concatenate(chunks, axis=1)

    @property
    def _rows(self) -> int:
        tuning = self.trunk.tuning
        return max(1, min(tuning.rows, tuning.row_bytes // self._row_bytes))

    def _open_head(self) -> Graph:
        with self._opening, self._bundle.blaming(HEAD):
            if isinstance(self._head, bytes):
                sites, cheaper_forms = self._bundle.manifest.noise, self.trunk.tuning.cheaper_forms
                graph, self._preparations = rewrite_head(
                    self._head, sites, self._rate, cheaper_forms
                )
                device: Device = "cuda" if self.provider == CUDA else "cpu"
                self._head = Graph(graph, device, self._settings.threads, self._settings.gpu)
            return self._head

    def _upload_masks(self, head: Graph, start: int, stop: int) -> Values:
        values = {}
        for bank in self.banks:
            masks, name = bank.masks(start, stop), bank.site.input
            if name in self._preparations:
                masks = self._preparations[name](masks)
            values[name] = head.upload(masks[0] if bank.site.target == "weights" else masks)
        return values
