"""MedMNIST's `.npz` and MNIST's IDX files. Both are unpacked to disk, not into memory."""

import gzip
import math
import re
import shutil
import struct
import tempfile
import zipfile
import zlib
from pathlib import Path
from typing import IO, Any, Literal

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from demur.core.errors import DataError
from demur_training.data.names import split_named
from demur_training.data.source import Source
from demur_training.data.splits import Split

IDX_IMAGES = re.compile(r"(.*?)(train|t10k|test)-images([-.])idx3-ubyte(\.gz)?")
DAMAGE = (zipfile.BadZipFile, gzip.BadGzipFile, zlib.error, EOFError, ValueError, struct.error)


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
