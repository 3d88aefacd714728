"""The masks of every draw, fixed by the bundle's seed.

This is part of the bundle format: stored thresholds hold only while these numbers stay the same.
Block b of site i is SHAKE-256 of `demur noise SEED i b`, read as 65,536 little-endian 32-bit
numbers n, with u = (n + 0.5) / 2**32. Bernoulli noise keeps u >= rate, and Gaussian noise applies
Box-Muller to pairs.
"""

import hashlib
import math

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from demur.bundles.manifest import NoiseSite
from demur.runtime.rewrites.grid import Mask

# Draw t is the window of a site's stream that starts at t times the stride. Windows of large masks
# overlap, so T draws take the memory of one, yet each weight or unit still gets a value of its own
# in each draw. A prime keeps the shift from lining up with rows or channels.
LONGEST_STRIDE = 4_099
BLOCK = 2**16


class NoiseBank:
    def __init__(self, site: NoiseSite, index: int, seed: int, rate: float | None = None) -> None:
        self.site = site
        self.size = math.prod(site.shape)
        self._rate = site.rate if rate is None else rate
        self._key = f"demur noise {seed} {index}"
        self._stride = min(self.size, LONGEST_STRIDE)
        self._stream: Mask = np.empty(0, dtype=np.float32)

    def masks(self, start: int, stop: int) -> Mask:
        """A read-only (stop - start, *shape) view of those draws' masks."""
        stream = self._stream_of((stop - 1) * self._stride + self.size)
        windows = sliding_window_view(stream, self.size)[:: self._stride][start:stop]
        return windows.reshape(stop - start, *self.site.shape)

    def _stream_of(self, length: int) -> Mask:
        stream = self._stream
        if len(stream) < length:
            numbers = range(len(stream) // BLOCK, math.ceil(length / BLOCK))
            self._stream = stream = np.concatenate([stream, *map(self._block, numbers)])
        return stream

    def _block(self, number: int) -> Mask:
        # SHAKE-256 is a standard, so no NumPy release can change the stream.
        data = hashlib.shake_256(f"{self._key} {number}".encode()).digest(4 * BLOCK)
        uniform = (np.frombuffer(data, dtype="<u4") + 0.5) / 2**32
        if self.site.distribution == "bernoulli":
            return np.asarray((uniform >= self._rate) / (1 - self._rate), dtype=np.float32)
        radius, angle = np.sqrt(-2 * np.log(uniform[::2])), 2 * np.pi * uniform[1::2]
        normal = np.stack([radius * np.cos(angle), radius * np.sin(angle)], axis=1).ravel()
        return np.asarray(1 + normal * math.sqrt(self._rate / (1 - self._rate)), dtype=np.float32)
