"""Small copies of training images, which the owner chose to keep for reviewers."""

import io
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from demur.core.schemas.arrays import Indices


@dataclass(frozen=True)
class Examples:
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
