"""Each task's reader of folders and tables, and telling which task some data is for."""

from collections.abc import Callable
from typing import NamedTuple

from demur.core.errors import DataError, OptionError
from demur_training.data.discovery import Inventory
from demur_training.data.labelling import read_classes
from demur_training.data.regression.reading import is_plainly_regression, read_regression
from demur_training.data.request import DataRequest, Findings
from demur_training.data.segmentation.reading import is_plainly_segmentation, read_segmentation
from demur_training.data.source import Source, TaskName


class Reader(NamedTuple):
    read: Callable[[Inventory, Findings], Source]
    recognises: Callable[[Inventory, Findings], bool]
    # The fields of `DataRequest` that only it uses.
    flags: tuple[str, ...] = ()
    # What it recognises.
    truths: str = ""


READERS: dict[TaskName, Reader] = {
    "segmentation": Reader(
        read_segmentation,
        is_plainly_segmentation,
        ("masks", "ignore_value", "legend", "mask_orientation"),
        "masks",
    ),
    "regression": Reader(read_regression, is_plainly_regression, ("decimal",), "values"),
    "classification": Reader(read_classes, lambda inventory, findings: True),
}


def task_asked(request: DataRequest) -> TaskName | None:
    """The task that was named, or that a flag implies. Another task's flag is refused."""
    task = request.task
    for owner, reader in READERS.items():
        for flag in reader.flags:
            if getattr(request, flag) and (task := task or owner) != owner:
                raise OptionError(f"--{flag.replace('_', '-')} is for {owner}, and not for {task}.")
    return task


def read_files(inventory: Inventory, findings: Findings) -> Source:
    request = findings.request
    if (asked := task_asked(request)) is None:
        return READERS[_plain_task(inventory, findings)].read(inventory, findings)
    try:
        source = READERS[asked].read(inventory, findings)
    except DataError:
        _refuse_other_task(inventory, asked)
        raise
    if len(source.classes) == 1:
        _refuse_other_task(inventory, asked)
    return source


def _plain_task(inventory: Inventory, findings: Findings) -> TaskName:
    return next(task for task, reader in READERS.items() if reader.recognises(inventory, findings))


def _refuse_other_task(inventory: Inventory, asked: TaskName) -> None:
    """Any data passes for classes, so only the other tasks are evidence of a mistake."""
    plain = _plain_task(inventory, Findings(inventory.findings.request))
    if plain != asked and (truths := READERS[plain].truths):
        raise DataError(
            f"{inventory.name} has {truths}, which are for --task {plain} and not for {asked}."
        ) from None
