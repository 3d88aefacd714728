"""Labelled data, read for the task that it has or that a bundle has."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from demur.bundles import READING, TABLE, Bundle
from demur.core.errors import DataError, DemurError, OptionError
from demur.tasks import DEFAULT_TASK
from demur_training.data.cascades import load_for_model
from demur_training.data.dataset import Dataset
from demur_training.data.good_parts import DEFECTIVE, GOOD, merging_defects
from demur_training.data.history import History
from demur_training.data.opening import read_data
from demur_training.data.request import DataRequest, Findings, Remembered, as_flag
from demur_training.data.score_columns import Kind
from demur_training.data.score_tables import ImportedTable, ScoreSource, is_table, open_scores
from demur_training.data.source import OtherTruthsError, Source
from demur_training.progress import say, warn
from demur_training.tasks import TASKS


def open_source(data: str | os.PathLike[str] | DataRequest, model: Bundle | None = None) -> Source:
    """Find the labelled images of a path or a request, and tell the user how they were read."""
    source = find_source(DataRequest.of(data), model)
    for note in source.notes:
        say(note)
    return source


def find_source(request: DataRequest, model: Bundle | None = None) -> Source:
    """As `open_source`, but silent. For a `model`, it is read as that model's own data was."""
    if request.source is not None:
        return request.source
    task = model.manifest.task if model else request.task
    request = _knowing_tags(request, [model] if model else [])
    for owner, each in TASKS.items():
        for flag in filter(request.flags.get, each.reader.flags):
            task = task or each.name
            if task != owner:
                raise OptionError(f"{as_flag(flag)} is for {owner}, and not for {task}.")
    readers = [each.reader for name, each in TASKS.items() if task in (None, name)]
    try:
        return read_data(Findings(replace(request, task=task), _remembered(model)), readers)
    except OtherTruthsError as error:
        fitting = [name for name, each in TASKS.items() if each.reader.holds == error.holds]
        if model:
            raise DataError(
                f"Model '{model.name}' is for {task}, and {request.name} has {error.holds}, which "
                f"are for a model made with --task {fitting[0]}."
            ) from None
        raise DataError(f"{error}, which are for --task {fitting[0]} and not for {task}.") from None


def read_scores(
    request: DataRequest,
    classes: Sequence[str] | None = None,
    kind: Kind | None = None,
    kind_if_unclear: Kind | None = None,
    remembered: Remembered | None = None,
) -> ScoreSource:
    """A table of scores. `classes` and `kind` are read from it unless they are given."""
    reader = TASKS[request.task or DEFAULT_TASK].score_reader
    if reader is None:
        raise OptionError(f"--task {request.task} is for a model that takes images, not a table.")
    return open_scores(reader, request, classes, kind, kind_if_unclear, remembered)


def _knowing_tags(request: DataRequest, bundles: Sequence[Bundle]) -> DataRequest:
    if request.known_tags is not None:
        return request
    return replace(request, known_tags=tuple(name for each in bundles for name in each.tag_names))


def _remembered(bundle: Bundle | None) -> Remembered:
    if bundle is None or not (bundle.folder / READING).exists():
        return Remembered()
    try:
        return Remembered.model_validate_json((bundle.folder / READING).read_bytes())
    except ValueError as error:
        raise bundle.damaged(READING, "it is not as Demur writes it") from error


def open_source_for(bundles: Sequence[Bundle], request: DataRequest) -> Source:
    """Find the data, and refuse it in one line if it is of the other kind."""
    bundle, request = bundles[0], _knowing_tags(request, bundles)
    if len({each.manifest.takes_images for each in bundles}) > 1:
        raise DataError(
            "A model that takes images and one that runs elsewhere cannot be measured on the same "
            "data; evaluate each by itself."
        )
    if len({each.manifest.task for each in bundles}) > 1:
        raise DataError("These models have different tasks, so no data can serve them all.")
    request = replace(request, task=bundle.manifest.task)
    if request.normal and not bundle.manifest.normal:
        raise OptionError(f"Model '{bundle.name}' was not made with --normal.")
    is_one_table = len(request.paths) == 1 and is_table(request.paths[0]) and not request.images
    if bundle.manifest.takes_images:
        try:
            return open_source(request, bundle)
        except DataError as error:
            advice = ""
            with suppress(DemurError):
                if is_one_table and read_scores(request):
                    advice = (
                        f"Model '{bundle.name}' takes images, and {request.name} is a table of "
                        "scores whose images cannot be found. `demur import` makes a model of it."
                    )
            raise DataError(advice or str(error)) from None
    if not is_one_table:
        raise DataError(
            f"Model '{bundle.name}' runs elsewhere, so it takes one table of its probabilities "
            "with labels, and no images."
        )
    if len({frozenset(each.manifest.classes) for each in bundles}) > 1:
        raise DataError("These models have different classes, so one table cannot serve them all.")
    kind = bundle.parse(TABLE, ImportedTable.model_validate_json).values
    if bundle.manifest.normal:
        request = replace(request, normal=bundle.manifest.classes[GOOD])
    source = read_scores(request, bundle.manifest.classes, None, kind, _remembered(bundle))
    for note in source.notes:
        say(note)
    return source


def load_dataset_for(bundle: Bundle, source: Source, *, skip_unreadable: bool) -> Dataset:
    """`source` is from `open_source_for`. Its labels are numbered as the bundle's classes are."""
    manifest = bundle.manifest
    if manifest.normal:
        source = merging_defects(source, manifest.classes)
        if (source.labels == DEFECTIVE).all():
            warn(f"No image is labelled '{manifest.classes[GOOD]}', so all count as defects.")
    if not isinstance(source, ScoreSource):
        labelled = source.with_classes(manifest.classes)
        return load_for_model(labelled, manifest, skip_unreadable=skip_unreadable)
    draws = source.probabilities.shape[1]
    if draws != manifest.samples:
        raise DataError(
            f"Model '{bundle.name}' was imported with {manifest.samples} rows an image, and this "
            f"table has {draws}; import it as a model of its own."
        )
    return source.load(History.of(bundle), manifest.classes, manifest.anomaly_scale)
