"""How far an image's features lie from those of the training images."""

import io
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from demur.schemas.arrays import Floats


def compress(features: NDArray[np.float32]) -> NDArray[np.float32]:
    """A signed square root, which brings skewed activations nearer to a Gaussian."""
    return np.asarray(np.copysign(np.sqrt(np.abs(features)), features))


@dataclass(frozen=True)
class FeatureGroup:
    """One layer's features as a Gaussian, and the usual log distance from it."""

    mean: NDArray[np.float32]
    whitening: NDArray[np.float32]
    centre: float = 0.0
    spread: float = 1.0

    def excess(self, features: NDArray[np.float32]) -> Floats:
        # einsum keeps BLAS and its spinning threads from competing with ONNX Runtime's.
        whitened = np.einsum("nd,de->ne", features - self.mean, self.whitening)
        squared = np.square(whitened, dtype=np.float64).sum(axis=1)
        return np.asarray((np.log(squared + 1e-12) - self.centre) / self.spread)


@dataclass(frozen=True)
class Familiarity:
    """An image is as unfamiliar as the layer whose Mahalanobis distance is most unusual."""

    groups: tuple[FeatureGroup, ...]
    threshold: float

    def unfamiliarity(self, features: NDArray[np.float32]) -> Floats:
        """Score (N, D) features, the groups side by side."""
        rest, worst = compress(features), np.full(len(features), -np.inf)
        for group in self.groups:
            worst = np.maximum(worst, group.excess(rest[:, : len(group.mean)]))
            rest = rest[:, len(group.mean) :]
        return worst

    def to_bytes(self) -> bytes:
        arrays: dict[str, NDArray[np.floating]] = {
            "threshold": np.array(self.threshold),
            "scales": np.array([(group.centre, group.spread) for group in self.groups]),
        }
        for index, group in enumerate(self.groups):
            arrays |= {f"mean_{index}": group.mean, f"whitening_{index}": group.whitening}
        buffer = io.BytesIO()
        np.savez(buffer, allow_pickle=False, **arrays)
        return buffer.getvalue()

    @classmethod
    def from_bytes(cls, data: bytes) -> "Familiarity":
        with np.load(io.BytesIO(data), allow_pickle=False) as arrays:
            groups = tuple(
                FeatureGroup(arrays[f"mean_{index}"], arrays[f"whitening_{index}"], *scale)
                for index, scale in enumerate(arrays["scales"].tolist())
            )
            return cls(groups, float(arrays["threshold"]))
