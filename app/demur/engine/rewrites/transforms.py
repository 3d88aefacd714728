"""Exact forms of an unpadded convolution that need fewer multiplications.

Each carries the positions of a map into another basis, multiplies there by one small matrix for
each block of basis vectors, and carries the result back.
"""

import itertools
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from demur.scores import Floats

# The transformed weights are larger than the plain ones, by much for large maps.
LARGEST_WEIGHTS = 64 * 2**20
LARGEST_MAP = 16 * 16
# The extra passes over memory eat any smaller saving.
WORTHWHILE_COST = 0.6


@dataclass(frozen=True)
class Transform:
    """With P input and Q output positions, and M basis vectors in blocks of B."""

    forward: Floats  # (M, P)
    weights: NDArray[np.float32]  # (M / B, B * outputs, B * inputs)
    backward: Floats  # (Q, M)


def cheaper_form(kernel: NDArray[np.float32], height: int, width: int) -> Transform | None:
    """For a kernel of shape (outputs, inputs, h, w), if there is one that pays."""
    outputs, inputs, kernel_height, kernel_width = kernel.shape
    positions = height * width
    results = (height - kernel_height + 1) * (width - kernel_width + 1)
    is_winograd = (height, width, kernel_height, kernel_width) == (4, 4, 3, 3)
    products = positions * outputs * inputs * (1 if is_winograd else 2)
    cost = products + positions * (positions * inputs + results * outputs)
    if cost > WORTHWHILE_COST * results * kernel.size or 4 * products > LARGEST_WEIGHTS:
        return None
    if is_winograd:
        return winograd(kernel)
    return fourier(kernel, height, width) if positions <= LARGEST_MAP else None


def winograd(kernel: NDArray[np.float32]) -> Transform:
    """F(2x2, 3x3): 16 products in place of 36, by evaluating at 0, 1, -1 and infinity."""
    data = np.array([[1, 0, -1, 0], [0, 1, 1, 0], [0, -1, 1, 0], [0, 1, 0, -1]], dtype=np.float64)
    taps = np.array([[2, 0, 0], [1, 1, 1], [1, -1, 1], [0, 0, 2]]) / 2
    back = np.array([[1, 1, 1, 0], [0, 1, -1, -1]], dtype=np.float64)
    weights = np.einsum("mk,oik->moi", np.kron(taps, taps), kernel.reshape(*kernel.shape[:2], 9))
    return Transform(
        np.asarray(np.kron(data, data), dtype=np.float64),
        weights.astype(np.float32),
        np.asarray(np.kron(back, back), dtype=np.float64),
    )


def fourier(kernel: NDArray[np.float32], height: int, width: int) -> Transform:
    """A cosine and a sine for each pair of opposite frequencies, which a shift only rotates.

    The convolution becomes circular, but no kept position wraps around.
    """
    outputs, inputs, kernel_height, kernel_width = kernel.shape
    frequencies = [
        (u, v)
        for u, v in itertools.product(range(height), range(width))
        if (u, v) <= (-u % height, -v % width)
    ]

    def waves(rows: int, columns: int) -> Floats:
        """(frequency, cosine or sine, position)"""
        places = np.array(list(itertools.product(range(rows), range(columns))))
        angles = 2 * np.pi * np.divide(frequencies, (height, width)) @ places.T
        return np.stack([np.cos(angles), np.sin(angles)], axis=1)

    weights = np.empty((len(frequencies), 2, outputs, 2, inputs), dtype=np.float32)
    taps = kernel.reshape(outputs, inputs, -1)
    for block, wave in zip(weights, waves(kernel_height, kernel_width), strict=True):
        cosine, sine = np.moveaxis(taps @ wave.T, 2, 0)
        block[0, :, 0], block[0, :, 1], block[1, :, 0], block[1, :, 1] = cosine, sine, -sine, cosine
    counted = np.array([1 if (u, v) == (-u % height, -v % width) else 2 for u, v in frequencies])
    backward = waves(height - kernel_height + 1, width - kernel_width + 1)
    backward *= counted[:, None, None] / (height * width)
    return Transform(
        waves(height, width).reshape(2 * len(frequencies), -1),
        weights.reshape(len(frequencies), 2 * outputs, 2 * inputs),
        backward.reshape(2 * len(frequencies), -1).T,
    )
