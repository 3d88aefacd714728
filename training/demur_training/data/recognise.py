"""Telling which layout DATA is in."""

import os
from dataclasses import replace
from pathlib import Path

import numpy as np

from demur.core.errors import DataError
from demur_training.data import arrays, cifar
from demur_training.data.discovery import Inventory
from demur_training.data.download import download_cifar10
from demur_training.data.exports import UNKNOWN, with_unknown_cases
from demur_training.data.files import TABLE_ENDINGS, TAR_ENDINGS, Files, Folder, open_files
from demur_training.data.joining import join
from demur_training.data.matching import Matcher
from demur_training.data.request import NO_COLUMN, DataRequest, Findings
from demur_training.data.source import Source
from demur_training.data.splits import Split
from demur_training.data.tasks import read_files, task_asked
from demur_training.progress import say

# Where archives and torchvision put these sets, below the folder that a user would name.
USUAL_PLACES = (".", "cifar-10-batches-bin", "cifar-10-batches-py", "raw", "MNIST/raw")


def open_source(data: str | os.PathLike[str] | DataRequest) -> Source:
    """Find the labelled images of a path or a request, and tell the user how they were read."""
    source = find_source(DataRequest.of(data))
    for note in source.notes:
        say(note)
    return source


def find_source(request: DataRequest) -> Source:
    """As `open_source`, but silent: what it would say is in `Source.notes`."""
    if request.source is not None:
        return request.source
    findings = Findings(request)
    source = join({path: _open(path, findings) for path in request.paths}, findings)
    if (task := task_asked(request)) not in (None, source.task):
        raise DataError(
            f"{request.name} has {source.truth_noun}, which are for --task {source.task} and not "
            f"for {task}."
        )
    findings.check_flags()
    if request.split_column == NO_COLUMN:
        source = replace(source, given_splits=np.full(len(source), Split.UNASSIGNED, np.int8))
    return replace(source, notes=tuple(findings.notes), problems=tuple(findings.problems))


def _open(data: str, findings: Findings) -> Source:
    path = Path(data)
    standard = _standard_set_in(path)
    # A bundle of that name is often nearby, and is not what was meant.
    if data == "cifar10" and not standard:
        path = download_cifar10()
    if standard and not cifar.holds_cifar(os.listdir(standard)):  # noqa: PTH208
        return arrays.read_idx_folder(standard)
    if files := open_files(standard or path):
        if path.is_dir() and not standard and (packed := _sole_packed_set(files)):
            return _open(str(path / packed), findings)
        is_cifar = standard or (path.is_file() and cifar.holds_cifar(files.names))
        if is_cifar:
            return cifar.read_cifar(files)
        return _read(files, None, findings)
    if not path.is_file():
        raise DataError(f"There is no file or folder {path}.")
    if path.name.lower().endswith(".npz"):
        return arrays.read_medmnist(path)
    if path.name.lower().endswith(TABLE_ENDINGS):
        return _read(Folder(path.parent), path.name, findings)
    if arrays.IDX_IMAGES.fullmatch(path.name):
        return arrays.read_idx_folder(path.parent)
    raise DataError(
        f"{path} is not a folder, a zip or tar archive, an .npz, or a table "
        f"({', '.join(TABLE_ENDINGS)})."
    )


def _read(files: Files, table: str | None, findings: Findings) -> Source:
    def read(labelled: Files) -> Source:
        return read_files(Inventory(Matcher(labelled), table, findings), findings)

    # Beside a table that was named, the files are not listed unless that is needed.
    if table and files.locate(UNKNOWN) is None:
        return read(files)
    return with_unknown_cases(files, read)


def _sole_packed_set(files: Files) -> str | None:
    """The archive in a folder that holds nothing else, as a download leaves it."""
    is_packed = len(files.names) == 1 and files.names[0].endswith((".zip", ".npz", *TAR_ENDINGS))
    return files.names[0] if is_packed else None


def _standard_set_in(folder: Path) -> Path | None:
    for place in (folder / place for place in USUAL_PLACES if (folder / place).is_dir()):
        names = os.listdir(place)  # noqa: PTH208
        if cifar.holds_cifar(names) or any(map(arrays.IDX_IMAGES.fullmatch, names)):
            return place
    return None
