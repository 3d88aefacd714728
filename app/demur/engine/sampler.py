"""Draws for a batch of images, with what precedes the first noise computed once."""

import math
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from demur.bundle import Bundle
from demur.engine.noise_bank import NoiseBank
from demur.engine.residents import Residents, Values
from demur.engine.rewrites import DRAWS, IMAGES, Preparation, rewrite_head
from demur.engine.runtime import CUDA, Device, Graph
from demur.errors import DemurError
from demur.images import Pixels
from demur.manifest import HEAD, TRUNK

PIXELS = "pixels"
FEATURES = "features"


@dataclass(frozen=True)
class Tuning:
    """How much one run takes on, and in what form."""

    images: int
    pixels: int
    # A row of the head is one draw of one image.
    rows: int
    row_bytes: int
    resident_bytes: int
    cheaper_forms: bool
    # Round batches up to a power of four, so that only a few shapes ever need planning.
    pad_batches: bool


# Small runs stay in a CPU's caches, while a GPU needs large ones, and has cuDNN's own fast forms.
ON_CPU = Tuning(32, 2**17, 400, 2**27, 2**27, cheaper_forms=True, pad_batches=False)
ON_CUDA = Tuning(64, 2**22, 6_400, 2**30, 2**32, cheaper_forms=False, pad_batches=True)


@dataclass(frozen=True)
class Activations:
    """The trunk's output for some images. `values` stay on the device."""

    values: Values
    features: NDArray[np.float32]


@dataclass(frozen=True)
class _Head:
    graph: Graph
    preparations: dict[str, Preparation]


@contextmanager
def _blaming(bundle: Bundle, file: str) -> Iterator[None]:
    try:
        yield
    except DemurError:
        raise
    except Exception as error:  # ONNX Runtime's errors share no base class.
        raise bundle.damaged(file, error) from error


class Engine:
    """Safe to call from several threads. `rate` overrides every site's; 0 turns noise off."""

    def __init__(
        self,
        bundle: Bundle,
        device: Device = "auto",
        threads: int | None = None,
        rate: float | None = None,
        gpu: int = 0,
        tuning: Tuning | None = None,
    ) -> None:
        manifest = bundle.manifest
        with _blaming(bundle, TRUNK):
            self._trunk = Graph(bundle.read(TRUNK), device, threads, gpu)
            trunk_values = sum(map(math.prod, self._trunk.output_shapes().values()))
        on_cuda = self.provider == CUDA
        self.tuning = tuning or (ON_CUDA if on_cuda else ON_CPU)
        # Read now, since the folder may have changed by the first run.
        stored, cheaper_forms = bundle.read(HEAD), self.tuning.cheaper_forms

        def open_head() -> _Head:
            with _blaming(bundle, HEAD):
                head = rewrite_head(stored, manifest.noise, rate, cheaper_forms)
                graph = Graph(head.graph, "cuda" if on_cuda else "cpu", threads, gpu)
            return _Head(graph, head.preparations)

        # A head can take hundreds of megabytes, so it waits for its first run.
        self._head: _Head | Callable[[], _Head] = open_head
        self._opening = threading.Lock()
        self._classes = len(manifest.classes)
        self._image_pixels = manifest.preprocessing.width * manifest.preprocessing.height
        self.banks = [
            NoiseBank(site, index, manifest.seed, rate) for index, site in enumerate(manifest.noise)
        ]
        self._own_weights = any(site.target == "weights" for site in manifest.noise)
        self._row_bytes = 4 * sum(bank.size for bank in self.banks if bank.site.target == "units")
        self._row_bytes += 4 * trunk_values
        self.residents = Residents(self.tuning.resident_bytes)

    @property
    def provider(self) -> str:
        return self._trunk.provider

    @property
    def batch_size(self) -> int:
        """The most images that `run_trunk` should be given."""
        return self._fitting(min(self.tuning.images, self.tuning.pixels // self._image_pixels))

    @property
    def warmed_sizes(self) -> list[int]:
        padded = {self._padded(size) for size in range(1, self.batch_size + 1)}
        return sorted(padded) if self.tuning.pad_batches else [1]

    def take_less(self) -> bool:
        """After the device ran out of memory: halve every run, unless that is impossible."""
        if self._rows == 1 and self.batch_size == 1:
            return False
        self.tuning = replace(self.tuning, images=self.batch_size // 2, rows=self._rows // 2)
        self.residents.halve()
        return True

    def run_trunk(self, pixels: Pixels) -> Activations:
        """From (N, H, W, C) bytes."""
        count = len(pixels)
        planes = np.zeros((self._padded(count), pixels.shape[3], *pixels.shape[1:3]), np.float32)
        np.divide(pixels.transpose(0, 3, 1, 2), np.float32(255), out=planes[:count])
        values = self._trunk.run({PIXELS: planes}, to_host=FEATURES)
        return Activations(values, values.pop(FEATURES).numpy()[:count].copy())

    def run_head(
        self,
        activations: Activations,
        stop: int,
        start: int = 0,
        images: NDArray[np.int64] | None = None,
    ) -> NDArray[np.float32]:
        """The (images, stop - start, K) logits of those draws; by default for every image."""
        head = self._opened_head()
        images = np.arange(len(activations.features)) if images is None else images
        logits = np.empty((len(images), stop - start, self._classes), dtype=np.float32)
        # Where each draw has weights of its own, a run can hold only one.
        chunks = stop - start if self._own_weights else -(-(stop - start) // self._rows)
        draws = -(-(stop - start) // chunks)
        together = self._fitting(self._rows // draws)
        for first in range(start, stop, draws):
            last = min(first + draws, stop)
            inputs: dict[str, Any] = activations.values | self._masks(head, first, last)
            inputs[DRAWS] = np.array([last - first])
            for row in range(0, len(images), together):
                wanted = images[row : row + together]
                inputs[IMAGES] = np.resize(wanted, self._padded(len(wanted)))
                (result,) = head.graph.run(inputs, to_host="logits").values()
                grid = result.numpy().reshape(-1, last - first, self._classes)
                logits[row : row + together, first - start : last - start] = grid[: len(wanted)]
        return logits

    def _opened_head(self) -> _Head:
        with self._opening:
            if callable(self._head):
                self._head = self._head()
            return self._head

    @property
    def _rows(self) -> int:
        return max(1, min(self.tuning.rows, self.tuning.row_bytes // self._row_bytes))

    def _padded(self, count: int) -> int:
        return 1 << 2 * (((count - 1).bit_length() + 1) // 2) if self.tuning.pad_batches else count

    def _fitting(self, most: int) -> int:
        """The largest batch, of at least one, that padding does not push past `most`."""
        most = max(1, most)
        return 1 << 2 * ((most.bit_length() - 1) // 2) if self.tuning.pad_batches else most

    def _masks(self, head: _Head, start: int, stop: int) -> Values:
        def upload() -> Values:
            values = {}
            for bank in self.banks:
                masks, name = bank.masks(start, stop), bank.site.input
                if name in head.preparations:
                    masks = head.preparations[name](masks)
                values[name] = head.graph.upload(
                    masks[0] if bank.site.target == "weights" else masks
                )
            return values

        return self.residents.get((start, stop), upload)
