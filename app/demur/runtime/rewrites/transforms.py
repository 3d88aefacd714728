"""Exact forms of an unpadded convolution that need fewer multiplications.

Each carries the positions of a map into another basis, multiplies there by one matrix of channels
for each basis vector, and carries the result back.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from demur.core.arrays import Floats

# The transformed weights are larger than the plain ones, by much for large maps.
LARGEST_WEIGHTS = 64 * 2**20
# A form that needs more than this share of the multiplications is no faster in practice.
WORTHWHILE_COST = 0.6

# Matrix products that take (y, x, channel, ...) to the convolution's (y, x, channel, ...).
# A stage of shape (blocks, out, in) multiplies a tensor seen as (blocks, in, -1).
Transform = tuple[NDArray[np.floating], ...]


def cheaper_form(kernel: NDArray[np.float32], height: int, width: int) -> Transform | None:
    """A faster form for a kernel of shape (outputs, inputs, h, w), or None if there is none."""
    outputs, inputs, kernel_height, kernel_width = kernel.shape
    plain = (height - kernel_height + 1) * (width - kernel_width + 1) * kernel.size
    if (height, width, kernel_height, kernel_width) == (4, 4, 3, 3):
        cost = 16 * (outputs * inputs + 16 * inputs + 4 * outputs)
        return winograd(kernel) if cost <= WORTHWHILE_COST * plain else None
    vectors = 3 * width * ((height + 1) // 2)
    cost = vectors * (outputs * inputs + (2 * width + height) * (inputs + outputs))
    fits = height % 2 == width % 2 == 0 and 4 * vectors * outputs * inputs <= LARGEST_WEIGHTS
    return fourier(kernel, height, width) if fits and cost <= WORTHWHILE_COST * plain else None


def winograd(kernel: NDArray[np.float32]) -> Transform:
    """F(2x2, 3x3): 16 products in place of 36, by evaluating at 0, 1, -1 and infinity."""
    data = np.array([[1, 0, -1, 0], [0, 1, 1, 0], [0, -1, 1, 0], [0, 1, 0, -1]])
    taps = np.array([[2, 0, 0], [1, 1, 1], [1, -1, 1], [0, 0, 2]]) / 2
    back = np.array([[1, 1, 1, 0], [0, 1, -1, -1]])
    forward, backward = (np.kron(side, side).astype(np.float64)[None] for side in (data, back))
    return forward, _weights(np.kron(taps, taps), kernel), backward


def fourier(kernel: NDArray[np.float32], height: int, width: int) -> Transform:
    forward, taps, backward = fourier_basis(kernel.shape[2], kernel.shape[3], height, width)
    return *forward, _weights(taps, kernel), *backward


def fourier_basis(
    kernel_height: int, kernel_width: int, height: int, width: int
) -> tuple[tuple[Floats, Floats], Floats, tuple[Floats, Floats]]:
    """A Fourier transform down the columns and then along the rows, for even sides.

    The convolution becomes circular, but no kept position wraps around. The columns are real, so
    half of their frequencies are enough: each is a pair of rows, which the two real ones share.
    """
    pairs = height // 2
    kept_height, kept_width = height - kernel_height + 1, width - kernel_width + 1
    down, along = _waves(height), _waves(width)

    columns = np.stack([down[:pairs].real, down[:pairs].imag], axis=1)
    columns[0, 1] = down[pairs].real
    columns = columns.reshape(height, height)

    # Each product is a row of these: (pair, product, ...).
    data = np.zeros((pairs, 3 * width, 2 * width))
    taps = np.zeros((pairs, 3 * width, kernel_height * kernel_width))
    back = np.zeros((pairs, 3 * width, 2, kept_width))
    undo = along[:, :kept_width].conj() / width

    def kernel_waves(u: int) -> NDArray[np.complex128]:
        waves = np.kron(down[u, :kernel_height], along[:, :kernel_width])
        return np.asarray(waves.conj(), np.complex128)

    for u in range(1, pairs):
        data[u], taps[u], result = _three_products(
            np.hstack([along, 1j * along]), kernel_waves(u), undo
        )
        back[u] = np.stack([result.real, result.imag], axis=1)
    # A real row's frequencies come in conjugate pairs, so it needs half of the products.
    half = width // 2
    for row, u in enumerate((0, pairs)):
        twice = np.where(np.arange(half + 1) % half, 2, 1)[:, None]
        parts = _three_products(
            along[: half + 1], kernel_waves(u)[: half + 1], twice * undo[: half + 1]
        )
        # At its two real frequencies, the first of the three products is the whole result.
        needed = np.delete(np.arange(3 * (half + 1)), [1, 2, -2, -1])
        products = slice(row * len(needed), (row + 1) * len(needed))
        data[0, products, row * width : (row + 1) * width] = parts[0][needed]
        taps[0, products], back[0, products, row] = parts[1][needed], parts[2][needed].real

    columns_back = np.linalg.inv(columns).astype(np.float64)[None, :kept_height]
    return (
        (columns[None], data),
        taps.reshape(-1, taps.shape[2]),
        (back.reshape(pairs, 3 * width, -1).mT, columns_back),
    )


def _waves(length: int) -> NDArray[np.complex128]:
    return np.asarray(np.fft.fft(np.eye(length)), dtype=np.complex128)


def _three_products(
    data: NDArray[np.complex128], taps: NDArray[np.complex128], undo: NDArray[np.complex128]
) -> tuple[Floats, Floats, NDArray[np.complex128]]:
    """Gauss's trick: (a + ib)(c + id) = (1 + i)(a + b)c - b(c + d) + ia(d - c)."""

    def interleaved(*parts: NDArray[Any]) -> NDArray[Any]:
        return np.stack(parts, axis=1).reshape(3 * len(data), -1)

    return (
        interleaved(data.real + data.imag, data.imag, data.real),
        interleaved(taps.real, taps.real + taps.imag, taps.imag - taps.real),
        interleaved((1 + 1j) * undo, -undo, 1j * undo),
    )


def _weights(taps: Floats, kernel: NDArray[np.float32]) -> NDArray[np.float32]:
    weights = np.empty((len(taps), *kernel.shape[:2]), dtype=np.float32)
    exact = kernel.reshape(*kernel.shape[:2], -1).astype(np.float64)
    for matrix, combination in zip(weights, taps, strict=True):
        matrix[:] = exact @ combination
    return weights
