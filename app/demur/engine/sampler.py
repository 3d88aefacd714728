"""T draws for each image, with what precedes the first noise computed once."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from demur.bundle import Bundle
from demur.engine.noise_bank import NoiseBank
from demur.engine.runtime import Device, Session, open_session
from demur.errors import DemurError
from demur.images import Pixels
from demur.manifest import HEAD, TRUNK

Arrays = dict[str, NDArray[Any]]

PIXELS = "pixels"
FEATURES = "features"
# The most input that one run of the head takes; more draws than fit are run in chunks.
CHUNK_BYTES = 16 * 2**20


class Engine:
    """Safe to call from several threads. `rate` overrides every site's; 0 turns noise off."""

    def __init__(
        self,
        bundle: Bundle,
        device: Device = "auto",
        threads: int | None = None,
        rate: float | None = None,
    ) -> None:
        manifest = bundle.manifest
        self._classes = len(manifest.classes)
        self._trunk = _open(bundle, TRUNK, device, threads)
        self._head = _open(bundle, HEAD, device, threads)
        self._trunk_outputs = [output.name for output in self._trunk.get_outputs()]
        self.banks = [
            NoiseBank(site, index, manifest.seed, rate) for index, site in enumerate(manifest.noise)
        ]
        self._on_units = [bank for bank in self.banks if bank.site.target == "units"]
        self._on_weights = [bank for bank in self.banks if bank.site.target == "weights"]

    @property
    def provider(self) -> str:
        return str(self._head.get_providers()[0])

    def run_trunk(self, pixels: Pixels) -> tuple[Arrays, NDArray[np.float32]]:
        """From (N, H, W, C) bytes to the head's inputs, and the (N, D) features."""
        planes = np.ascontiguousarray(pixels.transpose(0, 3, 1, 2), dtype=np.float32) / 255
        outputs = self._trunk.run(None, {PIXELS: planes})
        activations = dict(zip(self._trunk_outputs, outputs, strict=True))
        return activations, activations.pop(FEATURES)

    def run_head(self, activations: Arrays, samples: int) -> NDArray[np.float32]:
        """The (N, T, K) logits of draws 0 to T - 1."""
        count = len(next(iter(activations.values())))
        logits = np.empty((count, samples, self._classes), dtype=np.float32)
        row_bytes = sum(array[0].nbytes for array in activations.values())
        row_bytes += sum(4 * bank.size for bank in self._on_units)
        rows = max(1, CHUNK_BYTES // row_bytes)
        if not self.banks:
            logits[:] = self._run(activations)[:, None]
        elif self._on_weights:
            self._run_draw_by_draw(activations, logits, rows)
        else:
            self._run_image_by_image(activations, logits, rows)
        return logits

    def _run_image_by_image(
        self, activations: Arrays, logits: NDArray[np.float32], rows: int
    ) -> None:
        """A batch is one image's draws."""
        count, samples, _ = logits.shape
        for start in range(0, samples, rows):
            stop = min(start + rows, samples)
            masks = {
                bank.site.input: np.ascontiguousarray(bank.masks(start, stop))
                for bank in self._on_units
            }
            for image in range(count):
                tiled = {
                    name: array[image : image + 1].repeat(stop - start, axis=0)
                    for name, array in activations.items()
                }
                logits[image, start:stop] = self._run(tiled | masks)

    def _run_draw_by_draw(
        self, activations: Arrays, logits: NDArray[np.float32], rows: int
    ) -> None:
        """Each draw has weights of its own, so a batch is one draw of several images."""
        count, samples, _ = logits.shape
        for start in range(0, count, rows):
            stop = min(start + rows, count)
            inputs = {name: array[start:stop] for name, array in activations.items()}
            for draw in range(samples):
                for bank in self._on_weights:
                    inputs[bank.site.input] = bank.masks(draw, draw + 1)[0]
                for bank in self._on_units:
                    inputs[bank.site.input] = bank.masks(draw, draw + 1).repeat(stop - start, 0)
                logits[start:stop, draw] = self._run(inputs)

    def _run(self, inputs: Arrays) -> NDArray[np.float32]:
        return np.asarray(self._head.run(None, inputs)[0])


def _open(bundle: Bundle, name: str, device: Device, threads: int | None) -> Session:
    try:
        return open_session(bundle.read(name), device, threads)
    except DemurError:
        raise
    except Exception as error:  # ONNX Runtime's errors share no base class.
        raise bundle.damaged(name, error) from error
