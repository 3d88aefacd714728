"""How unlike the training images an image is, going by its features at several depths.

Two things make it unfamiliar: lying far from all of them, as a blank or noisy image does, and
pointing towards none of their classes, as an image of a new class does.

The features' square roots are whitened with the training images' covariance.
"""

import io
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from demur.bundles.upgrade import upgraded_familiarity
from demur.core.arrays import Floats, Indices

Features = NDArray[np.float32]


def compress(features: Features) -> Features:
    """A signed square root, which brings skewed activations nearer to a Gaussian."""
    return np.asarray(np.copysign(np.sqrt(np.abs(features)), features))


def _lengths(rows: Features) -> Floats:
    return np.asarray(np.sqrt(np.square(rows, dtype=np.float64).sum(axis=1)) + 1e-12)


@dataclass(frozen=True)
class FeatureGroup:
    """One layer's features as a Gaussian, or as one for each class with a shared covariance."""

    mean: Features
    whitening: Features
    # The usual log distance, and how far above it a rare one lies.
    centre: float = 0.0
    spread: float = 1.0
    # (K, E): each class's mean, whitened.
    classes: Features | None = None

    def whiten(self, compressed: Features) -> Features:
        # einsum keeps BLAS and its spinning threads from competing with ONNX Runtime's.
        return np.asarray(np.einsum("nd,de->ne", compressed - self.mean, self.whitening))

    def measure(self, compressed: Features) -> tuple[Floats, Floats | None]:
        """The scaled log distance to the nearest mean, and (N, K) cosines with the classes."""
        whitened = self.whiten(compressed)
        squared, cosines = np.square(whitened, dtype=np.float64).sum(axis=1), None
        if self.classes is not None:
            products = np.einsum("ne,ke->nk", whitened, self.classes)
            cosines = products / self._class_lengths / np.sqrt(squared + 1e-12)[:, None]
            squared = np.maximum(squared + (self._class_lengths**2 - 2 * products).min(axis=1), 0)
        return (np.log(squared + 1e-12) - self.centre) / self.spread, cosines

    @cached_property
    def _class_lengths(self) -> Floats:
        assert self.classes is not None
        return _lengths(self.classes)


@dataclass(frozen=True)
class Familiarity:
    groups: tuple[FeatureGroup, ...]
    # The limit that a policy gets unless it asks for another.
    threshold: float
    # (centre, spread), which put the angle to the classes on the distances' scale.
    angle_scale: tuple[float, float] = (0.0, 1.0)
    # The scores of some validation images, from which other limits are read.
    ordinary: Floats = field(default_factory=lambda: np.empty(0))
    # The share of ordinary images that the owner chose for `threshold`, if any.
    share: float | None = None

    def unfamiliarity(self, features: Features) -> Floats:
        """Score (N, D) features, the groups side by side."""
        distance, angle = self.distance_and_angle(features)
        return distance if angle is None else np.maximum(distance, angle)

    def distance_and_angle(self, features: Features) -> tuple[Floats, Floats | None]:
        """The most unusual layer's distance; and the angle to the nearest class, over layers."""
        # Features that are not finite give a score that is not, which refers the image.
        with np.errstate(invalid="ignore"):
            measured = [group.measure(part) for group, part in self._parts(features)]
        distance = np.max([distance for distance, _ in measured], axis=0)
        nearest = [cosines.max(axis=1) for _, cosines in measured if cosines is not None]
        if not nearest:
            return distance, None
        centre, spread = self.angle_scale
        return distance, (1 - np.mean(nearest, axis=0) - centre) / spread

    def directions(self, features: Features) -> Features:
        """(N, E) unit vectors, whose products say how alike two images look to the model."""
        parts = self._parts(features)
        telling = [(group, part) for group, part in parts if group.classes is not None]
        layers = [group.whiten(part) for group, part in telling or parts[-1:]]
        units = np.hstack([layer / _lengths(layer)[:, None] for layer in layers])
        return np.asarray(units / np.sqrt(len(layers)), np.float32)

    def _parts(self, features: Features) -> Sequence[tuple[FeatureGroup, Features]]:
        rest, parts = compress(features), []
        for group in self.groups:
            parts.append((group, rest[:, : len(group.mean)]))
            rest = rest[:, len(group.mean) :]
        return parts

    def to_bytes(self) -> bytes:
        arrays: dict[str, NDArray[np.floating]] = {
            "threshold": np.array(self.threshold),
            "scales": np.array([(group.centre, group.spread) for group in self.groups]),
            "angle_scale": np.array(self.angle_scale),
            "ordinary": self.ordinary,
        }
        if self.share is not None:
            arrays["share"] = np.array(self.share)
        for index, group in enumerate(self.groups):
            arrays |= {f"mean_{index}": group.mean, f"whitening_{index}": group.whitening}
            if group.classes is not None:
                arrays[f"classes_{index}"] = group.classes
        buffer = io.BytesIO()
        np.savez(buffer, allow_pickle=False, **arrays)
        return buffer.getvalue()

    @classmethod
    def from_bytes(cls, data: bytes) -> "Familiarity":
        with np.load(io.BytesIO(data), allow_pickle=False) as stored:
            arrays = upgraded_familiarity(stored)
        groups = tuple(
            FeatureGroup(
                arrays[f"mean_{index}"],
                arrays[f"whitening_{index}"],
                centre,
                spread,
                arrays.get(f"classes_{index}"),
            )
            for index, (centre, spread) in enumerate(arrays["scales"].tolist())
        )
        centre, spread = arrays["angle_scale"].tolist()
        share = float(arrays["share"]) if "share" in arrays else None
        return cls(groups, float(arrays["threshold"]), (centre, spread), arrays["ordinary"], share)


@dataclass(frozen=True)
class Examples:
    """Small copies of training images, which the owner chose to keep for reviewers."""

    # (M, E), from `Familiarity.directions`.
    directions: NDArray[np.float32]
    labels: Indices
    # JPEG files.
    pictures: tuple[bytes, ...]

    def nearest(self, direction: NDArray[np.float32], count: int) -> list[int]:
        """The numbers of the examples that are most like an image, the closest first."""
        similarity = np.einsum("me,e->m", self.directions, direction)
        return [int(row) for row in np.argsort(-similarity, kind="stable")[:count]]

    def to_bytes(self) -> bytes:
        buffer = io.BytesIO()
        np.savez_compressed(
            buffer,
            allow_pickle=False,
            directions=self.directions.astype(np.float16),
            labels=self.labels,
            pictures=np.frombuffer(b"".join(self.pictures), np.uint8),
            ends=np.cumsum([len(picture) for picture in self.pictures]),
        )
        return buffer.getvalue()

    @classmethod
    def from_bytes(cls, data: bytes) -> "Examples":
        with np.load(io.BytesIO(data), allow_pickle=False) as arrays:
            pictures = np.split(arrays["pictures"], arrays["ends"][:-1])
            return cls(
                arrays["directions"].astype(np.float32),
                arrays["labels"],
                tuple(picture.tobytes() for picture in pictures),
            )
