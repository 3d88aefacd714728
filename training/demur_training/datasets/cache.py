"""Arrays of bytes of any shapes, in one temporary file."""

import math
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import overload

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]


class ArrayCache:
    """Add every array first. Then one index gives an array, and several give a list."""

    def __init__(self, folder: Path | None = None) -> None:
        # A file with no name cannot outlive the process, even after a kill.
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._starts: list[int] = []
        self.shapes: list[tuple[int, ...]] = []

    def add(self, array: Bytes) -> None:
        self._starts.append(self._file.tell())
        same = self.shapes and self.shapes[-1] == array.shape
        self.shapes.append(self.shapes[-1] if same else array.shape)
        self._file.write(array.tobytes())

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
