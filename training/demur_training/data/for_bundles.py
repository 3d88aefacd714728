"""Labelled data as a bundle takes it: images, or the scores of a model that runs elsewhere."""

from collections.abc import Sequence
from dataclasses import replace

from demur.bundles import TABLE, Bundle
from demur.core.errors import DataError, DemurError
from demur_training.data.dataset import Dataset, load_dataset
from demur_training.data.history import History
from demur_training.data.recognise import find_source, open_source
from demur_training.data.request import DataRequest
from demur_training.data.scores.dataset import ImportedTable, ScoreSource
from demur_training.data.scores.table import is_table, read_scores
from demur_training.data.source import Source
from demur_training.progress import say


def open_source_for(bundles: Sequence[Bundle], request: DataRequest) -> Source:
    """Find the data, and refuse it in one line if it is of the other kind."""
    bundle = bundles[0]
    if len({each.manifest.takes_images for each in bundles}) > 1:
        raise DataError(
            "A model that takes images and one that runs elsewhere cannot be measured on the same "
            "data; evaluate each by itself."
        )
    if len({each.manifest.task for each in bundles}) > 1:
        raise DataError("These models have different tasks, so no data can serve them all.")
    is_one_table = len(request.paths) == 1 and is_table(request.paths[0]) and not request.images
    if bundle.manifest.takes_images:
        try:
            return open_source_of_task(bundle, request)
        except DataError:
            if is_one_table and _holds_scores(request):
                raise DataError(
                    f"Model '{bundle.name}' takes images, and {request.name} is a table of scores "
                    "whose images cannot be found. `demur import` makes a model of such a table."
                ) from None
            raise
    if not is_one_table:
        raise DataError(
            f"Model '{bundle.name}' runs elsewhere, so it takes one table of its probabilities "
            "with labels, and no images."
        )
    if len({frozenset(each.manifest.classes) for each in bundles}) > 1:
        raise DataError("These models have different classes, so one table cannot serve them all.")
    imported = bundle.parse(TABLE, ImportedTable.model_validate_json)
    table = read_scores(request, bundle.manifest.classes, kind_if_unclear=imported.values)
    for note in table.notes:
        say(note)
    return ScoreSource.of_table(table)


def open_source_of_task(bundle: Bundle, request: DataRequest) -> Source:
    """Read the data for the bundle's task, and say so if it is plainly for another."""
    task = bundle.manifest.task
    try:
        return open_source(replace(request, task=task))
    except DataError:
        if (found := _recognised(request)) is None or found.task == task:
            raise
        raise DataError(
            f"Model '{bundle.name}' is for {task}, and {request.name} has {found.truth_noun}, "
            f"which are for a model made with --task {found.task}."
        ) from None


def _recognised(request: DataRequest) -> Source | None:
    try:
        return find_source(replace(request, task=None))
    except DemurError:
        return None


def load_dataset_for(bundle: Bundle, source: Source, *, skip_unreadable: bool) -> Dataset:
    """`source` is from `open_source_for`. Its labels are numbered as the bundle's classes are."""
    manifest = bundle.manifest
    if not isinstance(source, ScoreSource):
        labelled = source.with_classes(manifest.classes)
        return load_dataset(labelled, manifest.preprocessing, skip_unreadable=skip_unreadable)
    if (draws := source.table.probabilities.shape[1]) != manifest.samples:
        raise DataError(
            f"Model '{bundle.name}' was imported with {manifest.samples} rows an image, and this "
            f"table has {draws}; import it as a model of its own."
        )
    return source.load(History.of(bundle), manifest.classes)


def _holds_scores(request: DataRequest) -> bool:
    try:
        read_scores(request)
    except DemurError:
        return False
    return True
