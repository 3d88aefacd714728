"""How well two masks agree, and how well a mask may be expected to agree with the truth."""

from collections.abc import Sequence

import numpy as np

from demur.core.arrays import Flags, Floats, Indices
from demur.images import IGNORED, Pixels

# It fills most of an image, so counting it would flatter every mask.
BACKGROUND = "background"
PIXELS_AT_ONCE = 2**20


def counted_classes(classes: Sequence[str]) -> Flags:
    return np.array([name.casefold() != BACKGROUND for name in classes])


def confusion(answer: Pixels, truth: Pixels, classes: int) -> Indices:
    """(K, K) counts of pixels, by true class and then by answer. Ignored ones are left out."""
    if answer.shape != truth.shape:
        raise ValueError(f"Masks of {answer.shape} and {truth.shape} cannot be compared.")
    answer, truth = answer.ravel(), truth.ravel()
    # A reader's mask, compared with another's, can have ignored pixels too.
    columns = classes + 1
    counts = np.zeros((IGNORED + 1) * columns, dtype=np.int64)
    for start in range(0, len(truth), PIXELS_AT_ONCE):
        part = slice(start, start + PIXELS_AT_ONCE)
        pairs = truth[part].astype(np.intp) * columns + np.minimum(answer[part], classes)
        counts += np.bincount(pairs, minlength=len(counts))
    return counts.reshape(-1, columns)[:classes, :classes]


def dice(counts: Indices, counted: Flags) -> float:
    """From a `confusion`: the mean over the counted classes in either mask, or 1 with none."""
    sizes = counts.sum(axis=0) + counts.sum(axis=1)
    present = counted & (sizes > 0)
    return float(np.mean(2 * counts.diagonal()[present] / sizes[present])) if present.any() else 1.0


class MaskSums:
    """Sums over an image's pixels, for each class, of the mean probabilities and the mask."""

    def __init__(self, counted: Flags) -> None:
        self._counted = counted
        self.areas, self._overlaps, self._masses, self._peaks = np.zeros((4, len(counted)))

    def add(self, probabilities: Floats, mask: Pixels) -> None:
        """From (K, H, W) and (H, W)."""
        for number, plane in enumerate(probabilities):
            inside = mask == number
            self.areas[number] += np.count_nonzero(inside)
            self._overlaps[number] += (plane * inside).sum()
        self._masses += probabilities.sum(axis=(1, 2))
        self._peaks = np.maximum(self._peaks, probabilities.max(axis=(1, 2)))

    def expected_dice(self) -> float:
        """The mask's Dice if the truth followed the probabilities."""
        dices = 2 * self._overlaps / np.maximum(self.areas + self._masses, 1e-12)
        # A class that the mask lacks counts, with a Dice of 0, only if it is there after all.
        # Neighbouring pixels are far from independent, so its likeliest one stands for that chance.
        chances = np.where(self.areas > 0, 1, self._peaks) * self._counted
        nothing = np.prod(1 - chances)
        return float(nothing + (1 - nothing) * (chances @ dices) / max(chances.sum(), 1e-12))
