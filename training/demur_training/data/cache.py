"""Arrays of bytes of any shapes, in one temporary file."""

import math
import shutil
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import overload

import numpy as np
from numpy.typing import NDArray

from demur.core.errors import DataError

Bytes = NDArray[np.uint8]

# The disk may be the database's too, which must go on taking cases.
SPARE_BYTES = 256 * 2**20
CHECKED_EVERY = 256


class ArrayCache:
    """Add every array first. Then one index gives an array, and several give a list."""

    def __init__(self, expected: int, folder: Path | None = None) -> None:
        self._expected, self._folder = expected, folder or tempfile.gettempdir()
        # A file with no name cannot outlive the process, even after a kill.
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._starts: list[int] = []
        self.shapes: list[tuple[int, ...]] = []

    def add(self, array: Bytes) -> None:
        if len(self) % CHECKED_EVERY == 0:
            self._check_room(array)
        self._starts.append(self._file.tell())
        same = self.shapes and self.shapes[-1] == array.shape
        self.shapes.append(self.shapes[-1] if same else array.shape)
        self._file.write(array.tobytes())

    def _check_room(self, array: Bytes) -> None:
        mean = (self._file.tell() + array.nbytes) / (len(self) + 1)
        needed = mean * (self._expected - len(self)) + SPARE_BYTES
        free = shutil.disk_usage(self._folder).free
        if needed > free:
            raise DataError(
                f"The decoded images need about {needed / 1e6:,.0f} MB in {self._folder}, which "
                f"has {free / 1e6:,.0f} MB free. Make room on that disk."
            )

    @cached_property
    def _content(self) -> Bytes:
        self._file.flush()
        return np.memmap(self._file, np.uint8, "r")

    def stacked(self) -> Bytes:
        """All as one array, which needs them to be of one shape."""
        return self._content.reshape(len(self), *self.shapes[0])

    def __len__(self) -> int:
        return len(self.shapes)

    def __iter__(self) -> Iterator[Bytes]:
        return (self[row] for row in range(len(self)))

    @overload
    def __getitem__(self, rows: int) -> Bytes: ...
    @overload
    def __getitem__(self, rows: slice | Iterable[int]) -> list[Bytes]: ...
    def __getitem__(self, rows: int | slice | Iterable[int]) -> Bytes | list[Bytes]:
        if not isinstance(rows, int | np.integer):
            chosen = rows if isinstance(rows, slice) else np.asarray(rows).tolist()
            return [self[row] for row in np.arange(len(self))[chosen].tolist()]
        start, shape = self._starts[rows], self.shapes[rows]
        return np.asarray(self._content[start : start + math.prod(shape)]).reshape(shape)
