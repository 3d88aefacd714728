"""Draws kept in a bundle, which any device must reproduce before it may serve."""

import io
import math

import numpy as np
from numpy.typing import NDArray

from demur.bundles.bundle import Bundle
from demur.bundles.manifest import REFERENCE, TRUNK, Manifest
from demur.core.errors import BundleError, DeviceError
from demur.images import Pixels
from demur.runtime.session import CPU

DRAWS_KEPT = 4
TOLERANCE = 1e-4
INT8_ADVICE = (
    " It computes in int8, which this device rounds in another way. Serve the float32 model here,"
    " or make the int8 one on a CPU like the one that is to serve it."
)
# The probe of a network that takes any size, which keeps its reference small.
SMALL_TILE = (64, 96)
# Of a mask's logits, the reference holds a grid of at most this many a side.
LONGEST_GRID = 96


def probe(bundle: Bundle, count: int = 1) -> Pixels:
    """`count` copies of a fixed pattern, as the model's input."""
    form = bundle.manifest.preprocessing
    shape = (*SMALL_TILE, form.shape[2]) if form.takes_any_size else form.shape
    if form.free_shape:
        shape = (form.free_shape.least, min(form.width, form.height), form.shape[2])
    pattern = (np.arange(math.prod(shape)) * 37 % 251).astype(np.uint8)
    return np.tile(pattern.reshape(shape), (count, 1, 1, 1))


def reference_draws(manifest: Manifest) -> list[int]:
    """The draws that are kept: the first few, and the first of each pass."""
    firsts = {each.draws.start for each in manifest.passes}
    return sorted(firsts.union(range(min(DRAWS_KEPT, manifest.samples))))


def _thinned(logits: NDArray[np.float32]) -> NDArray[np.float32]:
    """Of (rows, K, ...) logits, evenly spaced places along each further axis."""
    return logits[:, :, *(slice(0, None, math.ceil(n / LONGEST_GRID)) for n in logits.shape[2:])]


def reference_file(logits: NDArray[np.float32]) -> bytes:
    buffer = io.BytesIO()
    np.save(buffer, _thinned(logits), allow_pickle=False)
    return buffer.getvalue()


def relative_difference(found: NDArray[np.floating], expected: NDArray[np.floating]) -> float:
    """Compare logits. Probabilities near 0 or 1 would hide nearly any fault."""
    return float(np.abs(found - expected).max() / max(1, np.abs(expected).max()))


def check_reference(bundle: Bundle, provider: str, logits: NDArray[np.float32]) -> None:
    """`logits` are (images, draws, ...), for copies of the probe. Each copy must match."""
    if REFERENCE not in bundle.manifest.files:
        return

    def compare(content: bytes) -> float:
        expected = np.load(io.BytesIO(content), allow_pickle=False)
        kept = [_thinned(image[reference_draws(bundle.manifest)]) for image in logits]
        return relative_difference(np.array(kept), expected)

    difference = bundle.parse(REFERENCE, compare)
    if not difference <= TOLERANCE:
        # One rounding that falls the other way changes an integer, and all that follows it.
        advice = INT8_ADVICE if b"QuantizeLinear" in bundle.read(TRUNK) else ""
        raise (BundleError if provider == CPU else DeviceError)(
            f"On {provider}, the draws of model '{bundle.name}' differ from "
            f"{bundle.name}/{REFERENCE} by {difference:.2g} in a batch of {len(logits)}, "
            f"so its thresholds would not hold.{advice}",
            code="reference_mismatch",
        )
