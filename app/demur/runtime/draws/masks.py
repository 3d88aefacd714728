"""Draws from random masks on a network's units or weights: dropout and its relatives."""

import math
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from demur.bundles.bundle import Bundle
from demur.bundles.manifest import HEAD
from demur.core.arrays import Indices
from demur.core.settings import Settings
from demur.images import Pixels
from demur.runtime.class_sums import SUMS, summing_graph
from demur.runtime.draws.noise_bank import NoiseBank
from demur.runtime.draws.source import Batch
from demur.runtime.replays import open_graph
from demur.runtime.rewrites import DRAWS, IMAGES, Preparation, rewrite_head
from demur.runtime.session import DeviceCache, Graph, Values
from demur.runtime.trunk import Activations, Trunk
from demur.runtime.tuning import Tuning
from demur.tasks.totals import ClassSums

LOGITS = "logits"
# The numbers in all draws of an image, from which summing them on the host takes too long.
LARGE_DRAWS = 10_000


@dataclass(eq=False)
class _Head:
    """The head at one rate of noise.

    Open, it can take hundreds of megabytes, so it is opened by its first run.
    """

    rate: float | None
    banks: list[NoiseBank]
    # The open graph, its file, or None if that is yet to be read.
    graph: Graph | bytes | None
    preparations: dict[str, Preparation] = field(default_factory=dict)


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
        self._bundle = bundle
        self.trunk = trunk = Trunk(bundle, settings, tuning)
        self.provider, self.batch_size = trunk.provider, trunk.batch_size
        self.warmed_sizes = trunk.warmed_sizes
        sites, seed = bundle.manifest.noise, bundle.manifest.seed
        self.banks = [NoiseBank(site, index, seed, rate) for index, site in enumerate(sites)]
        self.cache = DeviceCache(trunk.tuning.cache_bytes)
        self._masks_weights = any(site.target == "weights" for site in sites)
        unit_masks = sum(bank.size for bank in self.banks if bank.site.target == "units")
        self._mask_values = unit_masks
        # The file is read now, since a server's folder may have changed by its first image.
        self._head = _Head(rate, self.banks, bundle.read(HEAD))
        self._plain_head = _Head(0, [NoiseBank(site, 0, seed, 0) for site in sites], None)
        self._opening = threading.Lock()
        self._summing = self._open_summing() if trunk.tuning.few_transfers else None

    def _open_summing(self) -> Graph | None:
        """Return a graph that sums up draws on the device, if they are too many to send back."""
        manifest = self._bundle.manifest
        rank = self._bundle.task.output_rank
        is_small = rank == 2 and len(manifest.classes) * manifest.samples < LARGE_DRAWS
        if is_small or not self._bundle.task.draws_are_softmax:
            return None
        return open_graph(summing_graph(rank), self.trunk.settings, self.trunk.tuning)

    def begin(self, pixels: Pixels) -> Batch:
        activations = self.trunk.run(pixels)
        plain = partial(self._draw, self._plain_head, activations, np.arange(len(pixels)), 0, 1)
        draw = partial(self._draw, self._head, activations)
        sums = partial(self._sums, activations) if self._summing else None
        return Batch(activations.features, draw, plain, sums, self.trunk.outputs(activations))

    def take_less(self) -> bool:
        tuning, values = self.trunk.tuning, self.trunk.values_an_image
        images, rows = self.batch_size, self._rows(values)
        self.trunk.tuning = replace(tuning, images=images // 2, rows=rows // 2)
        self.batch_size = self.trunk.batch_size
        self.cache.halve()
        return (self.batch_size, self._rows(values)) != (images, rows)

    def _draw(
        self, head: _Head, activations: Activations, images: Indices, start: int, stop: int
    ) -> NDArray[np.float32]:
        chunks: dict[range, list[NDArray[np.float32]]] = {}
        for wanted, draws, inputs in self._runs(head, activations, images, start, stop):
            rows = self._open(head).run(inputs, to_host=LOGITS)[LOGITS].numpy()
            grid = rows.reshape(-1, len(draws), *rows.shape[1:])
            chunks.setdefault(draws, []).append(grid[: len(wanted)])
        return _joined([_joined(parts, axis=0) for parts in chunks.values()], axis=1)

    def _sums(self, activations: Activations, stop: int) -> Iterator[tuple[Indices, ClassSums]]:
        assert self._summing is not None
        images = np.arange(len(activations.features))
        for wanted, draws, inputs in self._runs(self._head, activations, images, 0, stop):
            on_device = self._open(self._head).run(inputs, to_host=None)
            sums = self._summing.run(on_device | {DRAWS: inputs[DRAWS]}, to_host=SUMS)[SUMS]
            grid = on_device[LOGITS].shape()[2:]
            yield wanted, ClassSums.unpack(len(draws), sums.numpy()[: len(wanted)], grid)

    def _runs(
        self, head: _Head, activations: Activations, images: Indices, start: int, stop: int
    ) -> Iterator[tuple[Indices, range, dict[str, Any]]]:
        """The images, the draws and the inputs of each run of the head."""
        graph, tuning, count = self._open(head), self.trunk.tuning, stop - start
        most_rows = self._rows(activations.values_an_image)
        # Where each draw has weights of its own, a run can hold only one draw.
        runs = count if self._masks_weights else math.ceil(count / most_rows)
        draws_a_run = math.ceil(count / runs)
        images_a_run = tuning.largest_batch(most_rows // draws_a_run)
        shared = {name: v for name, v in activations.values.items() if name in graph.input_names}
        for first in range(start, stop, draws_a_run):
            last = min(first + draws_a_run, stop)
            upload = partial(_upload_masks, head, graph, first, last)
            masks = self.cache.get((head, first, last), upload)
            inputs: dict[str, Any] = shared | masks | {DRAWS: np.array([last - first])}
            for row in range(0, len(images), images_a_run):
                wanted = images[row : row + images_a_run]
                padded = np.resize(wanted, tuning.padded(len(wanted)))
                yield wanted, range(first, last), inputs | {IMAGES: padded}

    def _rows(self, values_an_image: int) -> int:
        tuning = self.trunk.tuning
        return max(
            1, min(tuning.rows, tuning.row_bytes // (4 * (self._mask_values + values_an_image)))
        )

    def _open(self, head: _Head) -> Graph:
        with self._opening, self._bundle.blaming(HEAD):
            if not isinstance(head.graph, Graph):
                sites, cheaper_forms = self._bundle.manifest.noise, self.trunk.tuning.cheaper_forms
                graph, head.preparations = rewrite_head(
                    head.graph or self._bundle.read(HEAD), sites, head.rate, cheaper_forms
                )
                head.graph = open_graph(graph, self.trunk.settings, self.trunk.tuning)
            return head.graph


def _upload_masks(head: _Head, graph: Graph, start: int, stop: int) -> Values:
    values = {}
    for bank in head.banks:
        masks, name = bank.masks(start, stop), bank.site.input
        if name in head.preparations:
            masks = head.preparations[name](masks)
        values[name] = graph.upload(masks[0] if bank.site.target == "weights" else masks)
    return values


def _joined(parts: list[NDArray[np.float32]], axis: int) -> NDArray[np.float32]:
    return parts[0] if len(parts) == 1 else np.concatenate(parts, axis)
