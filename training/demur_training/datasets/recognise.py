"""Telling which layout DATA is in."""

import os
from pathlib import Path

from demur.errors import DataError
from demur.images import is_clutter
from demur_training.datasets import arrays, cifar
from demur_training.datasets.class_folders import read_folder, read_zip
from demur_training.datasets.download import download_cifar10
from demur_training.datasets.label_files import read_label_file
from demur_training.datasets.source import Source

TABLE_ENDINGS = (".csv", ".tsv", ".tab", ".txt")
# Where archives and torchvision put these sets, below the folder that a user would name.
USUAL_PLACES = (".", "cifar-10-batches-bin", "cifar-10-batches-py", "raw", "MNIST/raw")


def open_source(data: str | os.PathLike[str]) -> Source:
    path = Path(data)
    # A bundle of that name is often nearby, and is not what was meant.
    if data == "cifar10" and not (path.is_dir() and _standard_set_in(path)):
        return cifar.read_cifar_archive(download_cifar10())
    if path.is_dir():
        return _open_folder(path)
    if not path.is_file():
        raise DataError(f"There is no file or folder {path}.")
    name = path.name.lower()
    if name.endswith(".npz"):
        return arrays.read_medmnist(path)
    if name.endswith(".zip"):
        return read_zip(path)
    if name.endswith((".tar", ".tar.gz", ".tgz")):
        return cifar.read_cifar_archive(path)
    if name.endswith(TABLE_ENDINGS):
        return read_label_file(path)
    if arrays.IDX_IMAGES.fullmatch(path.name):
        return arrays.read_idx_folder(path.parent)
    hint = " Save the sheet as CSV." if name.endswith((".xlsx", ".xls", ".ods")) else ""
    raise DataError(
        f"{path} is not a folder, a zip, a CSV or TSV, an .npz or CIFAR-10's archive.{hint}"
    )


def _standard_set_in(folder: Path) -> Path | None:
    places = (folder / place for place in USUAL_PLACES if (folder / place).is_dir())
    return next((p for p in places if cifar.holds_cifar(p) or arrays.holds_idx(p)), None)


def _open_folder(folder: Path) -> Source:
    if place := _standard_set_in(folder):
        is_cifar = cifar.holds_cifar(place)
        return cifar.read_cifar_folder(place) if is_cifar else arrays.read_idx_folder(place)
    entries = [entry for entry in folder.iterdir() if not is_clutter(entry.name)]
    tables = [entry for entry in entries if entry.suffix.lower() in (".csv", ".tsv")]
    named = [table for table in tables if table.stem.lower() == "labels"]
    if len(named) == 1:
        return read_label_file(named[0])
    if len(tables) == 1 and sum(entry.is_dir() for entry in entries) < 2:
        return read_label_file(tables[0])
    return read_folder(folder)
