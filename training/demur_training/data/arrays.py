"""Sets that come as arrays: MedMNIST's `.npz`, MNIST's IDX files, and CIFAR-10."""

import gzip
import io
import math
import os
import pickle
import re
import shutil
import struct
import tempfile
import zipfile
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import IO, Any, Literal

import numpy as np
import pooch
from numpy.lib import format as npy
from numpy.typing import NDArray

from demur.core.errors import DataError
from demur_training.data.files import Files, Folder
from demur_training.data.folders import split_named
from demur_training.data.source import Source
from demur_training.data.splits import Split

IDX_IMAGES = re.compile(r"(.*?)(train|t10k|test)-images([-.])idx3-ubyte(\.gz)?")
DAMAGE = (zipfile.BadZipFile, gzip.BadGzipFile, zlib.error, EOFError, ValueError, struct.error)
CLASSES = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")
CREDIT = "CIFAR-10, by Alex Krizhevsky, Vinod Nair and Geoffrey Hinton (2009)"
BATCH_NAME = re.compile(r"(data_batch_[1-5]|test_batch)(\.bin)?")
RECORD_BYTES = 1 + 3 * 32 * 32
CIFAR10_URL = "https://www.cs.toronto.edu/~kriz/cifar-10-binary.tar.gz"
CIFAR10_MD5 = "c32a1d4ab5d03f1284b67883e8d87530"
# Where archives and torchvision put these sets, below the folder that a user would name.
USUAL_PLACES = (".", "cifar-10-batches-bin", "cifar-10-batches-py", "raw", "MNIST/raw")


def read_arrays(path: Path) -> Source | None:
    """None unless it is such a file, or a folder of them."""
    if path.is_file() and path.suffix.lower() == ".npz":
        return read_medmnist(path)
    if path.is_file() and IDX_IMAGES.fullmatch(path.name):
        return read_idx_folder(path.parent)
    for place in (path / place for place in USUAL_PLACES if (path / place).is_dir()):
        names = os.listdir(place)  # noqa: PTH208
        if holds_cifar(names):
            return read_cifar(Folder(place))
        if any(map(IDX_IMAGES.fullmatch, names)):
            return read_idx_folder(place)
    return None


def read_medmnist(path: Path) -> Source:
    parts = []
    try:
        with zipfile.ZipFile(path) as archive:
            for member in archive.namelist():
                prefix = member.removesuffix("_images.npy")
                split, labels_member = split_named(prefix), f"{prefix}_labels.npy"
                if split is None or labels_member not in archive.namelist():
                    continue
                images, labels = _npy(archive, member), _npy(archive, labels_member)
                if labels.size != len(labels) or (labels != np.rint(labels)).any():
                    raise DataError(f"{path} does not give each image one class number.")
                if images.ndim != 3 and images.shape[3:] not in ((1,), (3,)):
                    raise DataError(f"{path} holds arrays of shape {images.shape}, not 2D images.")
                parts.append((prefix, split, images, labels.ravel()))
    except DAMAGE as error:
        raise DataError(f"{path} is not a readable .npz file: {error}.") from error
    if not parts:
        raise DataError(f"{path} lacks MedMNIST's arrays, such as train_images and train_labels.")
    return Source.of_arrays(sorted(parts, key=lambda part: part[1]))


def read_idx_folder(folder: Path) -> Source:
    # torchvision leaves each file both packed and unpacked; one of the two is enough.
    matches = filter(None, (IDX_IMAGES.fullmatch(file.name) for file in sorted(folder.iterdir())))
    found = {match[1] + match[2]: match for match in matches}
    parts = []
    for prefix, match in found.items():
        stem = f"{prefix}-labels{match[3]}idx1-ubyte"
        labels = [path for path in (folder / stem, folder / f"{stem}.gz") if path.is_file()]
        if not labels:
            raise DataError(f"{folder} has {match[0]} but no {stem}.")
        split = Split.TRAINING if match[2] == "train" else Split.TEST
        parts.append((prefix, split, _idx(folder / match[0], 3), _idx(labels[0], 1)))
    return Source.of_arrays(sorted(parts, key=lambda part: part[1]), can_flip=False, published=True)


def _idx(path: Path, dimensions: int) -> NDArray[Any]:
    try:
        with path.open("rb") as raw:
            # Browsers unpack these files and keep the ending, so the bytes decide.
            stream: Any = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
            magic, *shape = struct.unpack(f">{dimensions + 1}I", stream.read(4 * dimensions + 4))
            if magic != 0x800 + dimensions:
                raise ValueError("its header is not that of unsigned bytes")
            return _mapped(stream, np.dtype(np.uint8), tuple(shape), "C")
    except DAMAGE as error:
        raise DataError(f"{path} is not a readable IDX file: {error}.") from error


def _npy(archive: zipfile.ZipFile, member: str) -> NDArray[Any]:
    with archive.open(member) as stream:
        first = npy.read_magic(stream) == (1, 0)
        read_header = npy.read_array_header_1_0 if first else npy.read_array_header_2_0
        shape, fortran_order, dtype = read_header(stream)
        if dtype.kind not in "uif" or not shape:
            raise ValueError(f"{member} is not an array of numbers")
        return _mapped(stream, dtype, shape, "F" if fortran_order else "C")


def _mapped(
    stream: IO[bytes], dtype: np.dtype[Any], shape: tuple[int, ...], order: Literal["C", "F"]
) -> NDArray[Any]:
    with tempfile.TemporaryFile() as file:
        shutil.copyfileobj(stream, file)
        if file.tell() != math.prod(shape) * dtype.itemsize:
            raise ValueError("its length is not what its header says")
        file.flush()
        return np.memmap(file, dtype, "r", 0, shape, order) if file.tell() else np.empty(shape)


def holds_cifar(names: Iterable[str]) -> bool:
    return any(BATCH_NAME.fullmatch(name.rpartition("/")[2]) for name in names)


def read_cifar(files: Files) -> Source:
    # The outermost copy wins, should there be another in a folder below it.
    batches = sorted(filter(lambda name: holds_cifar([name]), files.names), key=len, reverse=True)
    found = {name.rpartition("/")[2]: name for name in batches}
    present = {name.removesuffix(".bin") for name in found}
    expected = {"test_batch", *(f"data_batch_{number}" for number in range(1, 6))}
    if present not in ({"test_batch"}, expected):
        raise DataError(f"{files.place} lacks {min(expected - present)} of CIFAR-10.")
    parts = []
    for stem in sorted(present):
        if f"{stem}.bin" in found:
            planes, labels = _binary_batch(f"{stem}.bin", files.read(found[f"{stem}.bin"]))
        else:
            planes, labels = _python_batch(stem, files.read(found[stem]))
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


def download_cifar10() -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "demur"
    url = os.environ.get("DEMUR_CIFAR10_URL") or CIFAR10_URL
    try:
        return Path(pooch.retrieve(url, f"md5:{CIFAR10_MD5}", "cifar-10-binary.tar.gz", cache))
    except (OSError, ValueError) as error:
        advice = "You can pass a copy's path instead."
        raise DataError(f"Downloading {url} failed ({error}). {advice}") from error
