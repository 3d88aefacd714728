"""CIFAR-10 in its binary or its Python layout, unpacked or as the archive."""

import io
import pickle
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from demur.core.errors import DataError
from demur_training.data.files import Files
from demur_training.data.source import Source
from demur_training.data.splits import Split

CLASSES = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")
CREDIT = "CIFAR-10, by Alex Krizhevsky, Vinod Nair and Geoffrey Hinton (2009)"
BATCH_NAME = re.compile(r"(data_batch_[1-5]|test_batch)(\.bin)?")
RECORD_BYTES = 1 + 3 * 32 * 32


def holds_cifar(names: Iterable[str]) -> bool:
    return any(BATCH_NAME.fullmatch(name.rpartition("/")[2]) for name in names)


def read_cifar(files: Files) -> Source:
    # The outermost copy wins, should there be another in a folder below it.
    batches = sorted(filter(lambda name: holds_cifar([name]), files.names), key=len, reverse=True)
    found = {name.rpartition("/")[2]: name for name in batches}
    return _from_batches(files.place, {batch: files.read(name) for batch, name in found.items()})


def _from_batches(place: Path, batches: Mapping[str, bytes]) -> Source:
    present = {name.removesuffix(".bin") for name in batches}
    expected = {"test_batch", *(f"data_batch_{number}" for number in range(1, 6))}
    if present != {"test_batch"} and (missing := expected - present):
        raise DataError(f"{place} lacks {min(missing)}, so this copy of CIFAR-10 is incomplete.")
    parts = []
    for stem in sorted(present):
        if f"{stem}.bin" in batches:
            planes, labels = _binary_batch(f"{stem}.bin", batches[f"{stem}.bin"])
        else:
            planes, labels = _python_batch(stem, batches[stem])
        split = Split.TEST if stem == "test_batch" else Split.TRAINING
        parts.append((stem, split, planes.reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1), labels))
    return Source.of_arrays(parts, CLASSES, credit=CREDIT, published=True)


def _binary_batch(name: str, data: bytes) -> tuple[NDArray[np.uint8], NDArray[Any]]:
    if not data or len(data) % RECORD_BYTES:
        raise DataError(f"{name} is truncated: it does not hold whole CIFAR-10 records.")
    records = np.frombuffer(data, dtype=np.uint8).reshape(-1, RECORD_BYTES)
    return records[:, 1:], records[:, 0]


class _ArraysOnly(pickle.Unpickler):
    """A pickle can run any code, so allow only what rebuilds a NumPy array."""

    def find_class(self, module: str, name: str) -> Any:
        module = module.replace("numpy.core", "numpy._core")
        allowed = {
            ("numpy._core.multiarray", "_reconstruct"),
            ("numpy._core.numeric", "_frombuffer"),
            ("numpy", "ndarray"),
            ("_codecs", "encode"),
        }
        if (module, name) == ("numpy", "dtype"):
            return _byte_type
        if (module, name) not in allowed:
            raise pickle.UnpicklingError(f"it asks for {module}.{name}, which is not allowed")
        return super().find_class(module, name)


def _byte_type(code: object, *_: object) -> np.dtype[np.uint8]:
    if code not in ("u1", b"u1"):
        raise pickle.UnpicklingError("it holds an array that is not of bytes")
    return np.dtype("u1", copy=True)


def _python_batch(name: str, data: bytes) -> tuple[NDArray[np.uint8], NDArray[Any]]:
    try:
        batch = _ArraysOnly(io.BytesIO(data), encoding="latin1").load()
        batch = {key.decode() if isinstance(key, bytes) else key: batch[key] for key in batch}
        planes = np.asarray(batch["data"], dtype=np.uint8).reshape(-1, RECORD_BYTES - 1)
        return planes, np.asarray(batch["labels"], dtype=np.int64).ravel()
    except Exception as error:  # A damaged pickle raises nearly anything.
        raise DataError(f"{name} is not a CIFAR-10 batch: {error}.") from error
