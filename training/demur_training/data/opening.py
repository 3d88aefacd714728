"""From DATA arguments to one source: opening each, adding an export's unknown cases, joining."""

import posixpath
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from demur.cells import loose_spelling, some
from demur.core.errors import DataError, OptionError
from demur.images import ImageInput
from demur_training.data import arrays
from demur_training.data.files import (
    DOCUMENT_ENDINGS,
    TAR_ENDINGS,
    YAML_ENDINGS,
    Files,
    Folder,
    open_files,
)
from demur_training.data.folders import splits_among
from demur_training.data.good_parts import merging_defects, two_classes
from demur_training.data.label_tables import open_tables, read_parts, tag_columns
from demur_training.data.layouts import read_samples
from demur_training.data.listings import Inventory
from demur_training.data.request import NO_COLUMN, Findings
from demur_training.data.source import Kind, OtherTruthsError, Sample, Source, if_any
from demur_training.data.splits import Split

# Where `demur cases export` lists the cases of a random sample that have no truth.
UNKNOWN = "unknown.csv"


class Reader(NamedTuple):
    """A task's own part of reading data."""

    holds: Kind
    read: Callable[[list[Sample], Inventory], Source]
    # The fields of `DataRequest` that only it uses.
    flags: tuple[str, ...] = ()


def read_data(findings: Findings, readers: Sequence[Reader]) -> Source:
    """With one reader the data must have its kind of truth. With several, the data chooses."""
    sources = {path: _open(path, findings, readers) for path in findings.request.paths}
    source = _joined(sources, findings)
    findings.check_flags()
    findings.check_tags(source.parts)
    if findings.flag("split_column") == NO_COLUMN:
        source = replace(source, given_splits=np.full(len(source), Split.UNASSIGNED, np.int8))
    source = replace(
        source,
        notes=tuple(findings.notes),
        problems=tuple(findings.problems),
        reading=findings.to_remember,
        tag_names=findings.request.tag_names,
        combine=_combine(source, findings),
    )
    if findings.request.normal:
        source = merging_defects(source, two_classes(source.classes, findings.request.normal))
    return source


def _combine(source: Source, findings: Findings) -> str | None:
    if findings.request.combine and not source.studies:
        raise OptionError("--combine goes with --study-column, and no image here has a study.")
    return findings.flag("combine", always=True) if source.studies else None


def _open(data: str, findings: Findings, readers: Sequence[Reader]) -> Source:
    path = Path(data)
    source = arrays.read_arrays(path)
    # A bundle of that name is often nearby, and is not what was meant.
    if data == "cifar10" and not source:
        path = arrays.download_cifar10()
    # YOLO's data.yaml stands for its folder.
    files = None if source else open_files(path.parent if path.suffix in YAML_ENDINGS else path)
    if files and path.is_file() and arrays.holds_cifar(files.names):
        source = arrays.read_cifar(files)
    if source:
        if all(reader.holds != "classes" for reader in readers):
            raise OtherTruthsError(data, "classes")
        return source
    if files is None and not path.is_file():
        raise DataError(f"There is no file or folder {path}.")
    if files is None and not path.name.lower().endswith(DOCUMENT_ENDINGS):
        raise DataError(f"{path} is not a folder, a zip or tar archive, an .npz, or a table.")
    # A download leaves an archive in a folder that holds nothing else.
    if files and len(files.names) == 1 and files.names[0].endswith((".zip", ".npz", *TAR_ENDINGS)):
        return _open(str(path / files.names[0]), findings, readers)
    wanted = readers[0].holds if len(readers) == 1 else None
    inventory = Inventory(
        files or Folder(path.parent), None if files else path.name, wanted, findings
    )
    unknown = _take_unknown_cases(inventory)
    reading, samples = read_samples(inventory)
    reader = next((each for each in readers if each.holds == reading.holds), None)
    if reader is None:
        raise OtherTruthsError(inventory.name, reading.holds)
    source = reader.read(samples, inventory)
    names = [name.removeprefix(reading.wrapper) for name in source.names]
    return _with_unknown_cases(replace(source, names=names), inventory.files, unknown)


def _take_unknown_cases(inventory: Inventory) -> list[tuple[str, str, str, str]]:
    """Each one's file, or empty text if it was deleted; its group, tags and id. Hides the files."""
    files, cases, hidden = inventory.files, [], set()
    # Beside a table that was named, the files are not listed unless that is needed.
    names = [files.locate(UNKNOWN) or ""] if inventory.named else files.names
    for name in (name for name in names if posixpath.basename(name) == UNKNOWN):
        (table,), _ = open_tables(files, name, inventory.findings)
        if table.header[:3] == ["path", "group", "case"]:
            hidden.add(name)
            parts = read_parts(table, tag_columns(table, inventory.findings))
            for (_, (path, group, case, *_)), part in zip(table.rows(), parts, strict=True):
                file = path and posixpath.join(posixpath.dirname(name), path)
                cases.append((file, group, part, case))
    if hidden:
        hidden.update(path for path, *_ in cases)
        files.names = [name for name in files.names if name not in hidden]
    return cases


def _with_unknown_cases(
    source: Source, files: Files, cases: list[tuple[str, str, str, str]]
) -> Source:
    if not cases:
        return source
    paths = [path for path, *_ in cases if path]
    groups = [loose_spelling(group) for path, group, *_ in cases if path]
    parts = [part for path, _, part, _ in cases if path]
    ids = [case for path, *_, case in cases if path]
    source = replace(source, lost=len(cases) - len(paths))
    return source.with_unknown(
        paths, groups, parts, lambda row: files.image(paths[row]), Split.UNASSIGNED, ids
    )


def _joined(sources: Mapping[str, Source], findings: Findings) -> Source:
    """Classes and groups are matched by name. An argument named as a split is that split."""
    parts = list(sources.values())
    if len(parts) == 1:
        return parts[0]
    if len({part.task for part in parts}) > 1:
        kinds = " and ".join(f"{path} has {part.truth_noun}" for path, part in sources.items())
        raise DataError(f"{kinds}, so they cannot be joined. Say which task is meant with --task.")
    classes = parts[0].shared_classes(parts)
    if len({part.classes for part in parts}) > 1:
        findings.notes += [
            f"{path} has {len(part.classes)} of {len(classes)} classes: {some(part.classes, 10)}."
            for path, part in sources.items()
        ]
    alike = [part.with_classes(classes) for part in parts]
    stems = [Path(path).resolve().name.partition(".")[0] for path in sources]
    named = splits_among(stems)
    splits = [
        np.where(part.given_splits < 0, named.get(stem, Split.UNASSIGNED), part.given_splits)
        for stem, part in zip(stems, parts, strict=True)
    ]
    starts = np.cumsum([0, *map(len, parts)]).tolist()
    unknown = [
        start + row for start, part in zip(starts, parts, strict=False) for row in part.unknown
    ]
    credits = [part.credit or Path(path).name for path, part in sources.items()]

    def fetch(row: int) -> ImageInput:
        part = int(np.searchsorted(starts, row, side="right")) - 1
        return parts[part].fetch(row - starts[part])

    images = Source(
        classes,
        [f"{Path(path).name}/{name}" for path, part in sources.items() for name in part.names],
        np.concatenate([part.labels for part in alike]),
        np.concatenate(splits).astype(np.int8),
        [group for part in parts for group in part.groups],
        np.concatenate([part.reviewed for part in parts]),
        fetch,
        in_arrays=all(part.in_arrays for part in parts),
        numbered=all(part.numbered for part in parts),
        parts=[tags for part in parts for tags in part.part_of_each],
        studies=if_any([study for part in parts for study in part.study_of_each]),
        unknown=unknown,
        cases=unknown,
        lost=sum(part.lost for part in parts),
        classes_fixed=any(part.classes_fixed for part in parts),
        can_flip=all(part.can_flip for part in parts),
        credit="; ".join(credits) if any(part.credit for part in parts) else None,
    )
    return parts[0].of(images, [each for part in alike for each in part.annotations])
