"""Labelled images taken by study: several of one patient or part, with one truth."""

from collections import defaultdict
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
from numpy.typing import NDArray

from demur.cells import some, squashed
from demur.core.errors import DataError, OptionError
from demur.core.policy import StudyRule
from demur.tasks import open_task
from demur.tasks.task import Task
from demur_training.data.dataset import Dataset, Rows
from demur_training.data.source import Source

# What people call the class that has no defect or finding.
NORMAL_NAMES = ("good", "ok", "pass", "normal", "negative", "healthy", "nodefect", "nofinding")


@dataclass(frozen=True)
class _Stacks:
    """In place of pixels. A study's row gives the (N, H, W, C) array of all its images."""

    pixels: Any
    members: dict[int, Rows]

    def __getitem__(self, rows: int | Rows) -> Any:
        if np.ndim(rows) == 0:
            return self.pixels[int(rows)]
        stacks = (self.pixels[self.members[row]] for row in np.asarray(rows).tolist())
        return np.fromiter(stacks, dtype=object)


@dataclass(frozen=True, kw_only=True)
class StudyDataset(Dataset):
    """The first image of each study stands for it. Use no other rows than those of `leaders`."""

    rule: StudyRule
    # By the row of that first image.
    truth_of: dict[int, Any]
    truth_type: np.dtype[Any]

    def leaders(self, rows: Rows) -> Rows:
        return rows[np.isin(rows, list(self.truth_of))]

    def truths(self, rows: Rows) -> NDArray[Any]:
        return np.fromiter(map(self.truth_of.get, rows.tolist()), self.truth_type, len(rows))


def by_study(dataset: Dataset) -> StudyDataset:
    """Raise a `DataError` that names a study whose images do not belong together."""
    source = dataset.source
    task = open_task(source.task, source.classes)
    rule, members = _rule(source, task), _members(dataset)
    truths, truth_of = dataset.truths(np.arange(len(dataset))), {}
    for leader, rows in members.items():
        try:
            if len(set(dataset.parts[rows])) > 1:
                raise ValueError("its images have different tags")
            truth_of[leader] = task.truth_of_study(truths[rows], rule)
        except ValueError as error:
            files = some([dataset.name(row) for row in rows.tolist()])
            raise DataError(f"The study of {files} has no one truth: {error}.") from None
    labels = dataset.labels.copy()
    if truths.dtype.kind == "i":
        labels[list(truth_of)] = np.maximum(list(truth_of.values()), 0)
    own = {each.name: getattr(dataset, each.name) for each in fields(Dataset)}
    own |= {"pixels": _Stacks(dataset.pixels, members), "labels": labels}
    return StudyDataset(**own, rule=rule, truth_of=truth_of, truth_type=truths.dtype)


def _members(dataset: Dataset) -> dict[int, Rows]:
    """Each study's rows, by the first. An image with no study is one by itself."""
    found = defaultdict[str | int, list[int]](list)
    for row, source_row in enumerate(dataset.source_rows.tolist()):
        found[dataset.source.studies[source_row] or row].append(row)
    return {rows[0]: np.array(rows) for rows in found.values()}


def _rule(source: Source, task: Task) -> StudyRule:
    if not task.combinations:
        raise OptionError(f"A {task.name} model answers each image by itself, and takes no study.")
    combine, _, normal = (source.combine or task.combinations[0]).partition(":")
    for way in task.combinations:
        if way == combine:
            needs_normal = way == "any" and task.draws_are_softmax
            return StudyRule(combine=way, normal=_normal(source, normal) if needs_normal else None)
    ways = " or ".join(task.combinations)
    raise OptionError(f"For {task.name}, --combine takes {ways}, and not '{combine}'.")


def _normal(source: Source, named: str) -> str:
    if named:
        found = [name for name in source.classes if name == named]
    else:
        found = [name for name in source.classes if squashed(name) in NORMAL_NAMES]
    if len(found) != 1:
        raise OptionError(
            "A study has a defect if any image has. Name the class that is no defect with "
            f"--combine any:CLASS; the classes are {some(source.classes, 10)}."
        )
    return found[0]
