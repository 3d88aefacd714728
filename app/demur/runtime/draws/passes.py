"""Draws from several views of an image, several networks, or both, on top of another source."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from demur.bundles.passes import Pass
from demur.core.arrays import Indices
from demur.images import Pixels
from demur.runtime.draws.source import Batch, DrawSource


class _Members:
    """What a source has from the several that it is made of."""

    # The first draws all come from the first of them.
    independent = False

    def __init__(self, members: Sequence[DrawSource], samples: int) -> None:
        self.members, self._samples = members, samples
        endless = all(member.count is None for member in members)
        self.count: int | None = None if endless else samples
        self.provider = members[0].provider
        self.batch_size = min(member.batch_size for member in members)
        sizes = {size for member in members for size in member.warmed_sizes}
        self.warmed_sizes = sorted({min(size, self.batch_size) for size in sizes})

    def take_less(self) -> bool:
        shrunk = [member.take_less() for member in self.members]
        self.batch_size = min(member.batch_size for member in self.members)
        return any(shrunk)


class CascadeSource(_Members):
    """Two members that take other pixels. It draws from the first, and offers the second."""

    def begin(self, pixels: Pixels) -> Batch:
        first, second = self.members
        return replace(first.begin(pixels), then=second.begin)


class PassSource(_Members):
    """Runs a pass only once one of its draws is asked for, and only on the images that need it."""

    def __init__(self, members: Sequence[DrawSource], passes: Sequence[Pass]) -> None:
        super().__init__(members, passes[-1].draws.stop)
        self._passes = passes

    def begin(self, pixels: Pixels) -> Batch:
        first = self.members[0].begin(pixels)
        # Draws are asked for in order, so only the latest of the other passes is worth its memory.
        latest: tuple[Pass, Indices, Batch] | None = None

        def draw_from(each: Pass, images: Indices, start: int, stop: int) -> NDArray[np.float32]:
            nonlocal latest
            if each is self._passes[0]:
                return first.draw(images, start, stop)
            if latest is None or latest[0] is not each or not np.isin(images, latest[1]).all():
                rows = np.unique(images)
                latest = each, rows, self.members[each.member].begin(each.view.apply(pixels[rows]))
            _, rows, batch = latest
            return batch.draw(np.searchsorted(rows, images), start, stop)

        def draw(images: Indices, start: int, stop: int) -> NDArray[np.float32]:
            runs = self._runs(start, stop)
            return np.concatenate([draw_from(each, images, *span) for each, span in runs], axis=1)

        return Batch(first.features, draw, first.plain, trunk_outputs=first.trunk_outputs)

    def _runs(self, start: int, stop: int) -> Iterator[tuple[Pass, tuple[int, int]]]:
        """Split a range of draws by pass. After T draws, the passes come round again."""
        while start < stop:
            place = start % self._samples
            each = next(each for each in self._passes if place in each.draws)
            end = min(stop, start + each.draws.stop - place)
            yield each, (start, end)
            start = end
