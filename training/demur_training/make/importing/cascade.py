"""`demur import FIRST --then SECOND`, where each is a bundle or a network to import."""

import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from demur.bundles import FAMILIARITY, MANIFEST, MODEL_CARD, THRESHOLDS, Bundle
from demur.core.errors import OptionError
from demur.core.files import write_atomically
from demur.core.settings import Settings
from demur.images import Preprocessing
from demur.models.discovery import find_bundle, find_folders
from demur.models.version_record import has_versions
from demur.tasks import DEFAULT_TASK, TaskName
from demur_training.data import DataRequest, Dataset, Source, Split, load_dataset
from demur_training.data.cascades import as_served, deal_for_cascade
from demur_training.data.dataset import fingerprints_under, read_again
from demur_training.data.dealing import SplitData
from demur_training.data.history import History
from demur_training.data.score_tables import is_table
from demur_training.graphs.network import Network
from demur_training.make.cascade import join_cascade
from demur_training.make.finishing import add_checks, finish
from demur_training.make.importing.hub import ONNX_ONLY, is_hub_model
from demur_training.make.importing.models import (
    importers_of,
    open_networks,
    stated_task,
    write_networks,
)
from demur_training.options import FinishOptions, ImportOptions
from demur_training.progress import warn
from demur_training.reports.metrics import Metrics
from demur_training.reports.model_card import imported_card
from demur_training.tasks import TASKS
from demur_training.tasks.reading import open_source
from demur_training.writing import copy_files, refuse_to_overwrite, staging

# What a bundle has settled already.
FOR_NETWORKS = (*ONNX_ONLY, "classes", "draws", "samples", "intensity_range")
ONLY_CLASSES = "A cascade joins two models' probabilities of an image's one class"


def import_cascade(options: ImportOptions, request: DataRequest, settings: Settings) -> Metrics:
    refuse_to_overwrite(options.out)
    names = options.model, str(options.then)
    _refuse_options(options, request, names)
    bundles = [_as_bundle(name, settings) for name in names]
    given = [name for name in FOR_NETWORKS if getattr(options, name) is not None]
    if given and all(bundles):
        raise OptionError(f"--{given[0].replace('_', '-')} is for a network, and not for a bundle.")
    for name, bundle in zip(names, bundles, strict=True):
        _refuse_unsuited(name, bundle, options)
    request = replace(request, task=DEFAULT_TASK)
    source = open_source(request, next(filter(None, bundles), None))
    models = _open_models(names, bundles, source, options)
    histories = [History.of(bundle) if bundle else History.empty() for bundle in bundles]
    datasets = _read(source, models, options)
    dealt = deal_for_cascade(datasets[0], histories, options.seed)
    dealt.say_sizes()
    for name, history in zip(names, histories, strict=True):
        if len(history.used[Split.TRAINING]) == 0:
            warn(f"The promises hold only if {name} did not learn from the images that certify.")

    origin = ", then ".join(map(_origin, models))
    notes = [note for each in models if isinstance(each, Network) for note in each.notes]
    data = SplitData(as_served(dealt.dataset, *map(_form, models)), dealt.splits)
    with staging(options.out) as folder, tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        # Each is let go once it is written, since serving is about to load the weights again.
        first, second = (
            _write(
                models.pop(0), Path(scratch, place), SplitData(own, dealt.splits), options, settings
            )
            for place, own in zip(("first", "second"), datasets, strict=True)
        )
        bundle, gate = join_cascade(first, second, folder, data, settings, options.max_unfamiliar)
        metrics = finish(bundle, data, History.joined(histories), options, settings)
        card = imported_card(Bundle.open(folder), origin, [*notes, gate], metrics, data.sizes)
        write_atomically(folder / MODEL_CARD, card)
    return metrics


def _refuse_options(options: ImportOptions, request: DataRequest, names: Sequence[str]) -> None:
    if any(map(is_table, names)):
        raise OptionError("A cascade runs both models itself, so neither can be a table.")
    if not request.paths:
        raise OptionError("--then needs labelled images, given as --data, to find the easy ones.")
    if options.further_models or options.views > 1 or options.int8:
        raise OptionError(
            "--then joins two models as they are. For an ensemble, --views or --int8, import that "
            "model by itself first, and give its bundle."
        )


def _as_bundle(name: str, settings: Settings) -> Bundle | None:
    """None for a network. A name that is no network's file or folder is looked up in the store."""
    path = Path(name)
    is_stored = (path / MANIFEST).exists() or has_versions(path)
    is_network = is_hub_model(name) or path.exists() or path.suffix.lower() == ".onnx"
    # The data's folder often has the name of its model.
    if path.is_dir() and not (path / "config.json").exists():
        is_network = name not in find_folders(settings)
    return find_bundle(name, settings) if is_stored or not is_network else None


def _refuse_unsuited(name: str, bundle: Bundle | None, options: ImportOptions) -> None:
    if bundle is None:
        _refuse_task(name, options.task or stated_task(name) or DEFAULT_TASK)
        return
    _refuse_task(name, bundle.manifest.task)
    if not bundle.manifest.takes_images:
        raise OptionError(f"A cascade runs both models itself, and {name} runs elsewhere.")
    if bundle.manifest.normal:
        raise OptionError(f"{ONLY_CLASSES}, and {name} knows only good parts.")
    if bundle.manifest.cascade:
        raise OptionError(f"{name} is a cascade already, and a cascade has only two models.")


def _refuse_task(name: str, task: TaskName) -> None:
    if "then" in TASKS[task].refused_options:
        raise OptionError(f"{ONLY_CLASSES}, and {name} is for {task}.")


def _open_models(
    names: Sequence[str], bundles: Sequence[Bundle | None], source: Source, options: ImportOptions
) -> list[Bundle | Network]:
    models: list[Bundle | Network] = []
    # For a network that does not name its own.
    classes = next(map(_classes, filter(None, bundles)), ()) if source.numbered else source.classes
    has_onnx = any(not (b or is_hub_model(name)) for name, b in zip(names, bundles, strict=True))
    for name, bundle in zip(names, bundles, strict=True):
        if bundle:
            models.append(bundle)
            continue
        # A hub model says itself what it takes, so such flags are meant for the other one.
        unset: dict[str, Any] = dict.fromkeys(ONNX_ONLY if has_onnx and is_hub_model(name) else ())
        (network,) = open_networks(replace(options, model=name, **unset), classes)
        _refuse_task(name, network.task)
        models.append(network)
    unshared = set(_classes(models[0])) ^ set(_classes(models[1]))
    if unshared:
        raise OptionError(
            f"The models of a cascade must have the same classes, but only one of {names[0]} and "
            f"{names[1]} has '{min(unshared)}'."
        )
    first, second = (each.version if isinstance(each, Bundle) else each.graph for each in models)
    if first == second:
        raise OptionError(f"{names[1]} is the same as the first model, so it would add nothing.")
    return models


def _read(
    source: Source, models: Sequence[Bundle | Network], options: ImportOptions
) -> tuple[Dataset, Dataset]:
    """The same rows for each. The second's pixels are kept only if something is fitted to it."""
    first, second = models
    labelled = source.with_classes(_classes(first))
    dataset = load_dataset(labelled, _form(first), skip_unreadable=options.skip_unreadable)
    rows, pixels = np.arange(len(dataset)), None
    if isinstance(second, Bundle) and FAMILIARITY in second.manifest.files:
        fingerprints = fingerprints_under(dataset, rows, _form(second))
    else:
        pixels, fingerprints = read_again(dataset, rows, _form(second))
    renumbered = labelled.with_classes(_classes(second))
    labels = renumbered.labels[dataset.source_rows]
    return (
        replace(dataset, second_fingerprints=fingerprints),
        replace(dataset, source=renumbered, pixels=pixels, labels=labels),
    )


def _write(
    model: Bundle | Network,
    place: Path,
    data: SplitData,
    options: ImportOptions,
    settings: Settings,
) -> Bundle:
    """A scratch bundle of one model, without policies."""
    place.mkdir()
    if isinstance(model, Bundle):
        copy_files(model, place)
        (place / THRESHOLDS).unlink(missing_ok=True)
        # One that has no check for unfamiliar images gets it now.
        return add_checks(Bundle.open(place), data, FinishOptions(), settings)
    importers = importers_of([model], options, data.dataset.source)
    bundle, warnings = write_networks(importers, place, data, settings)
    for warning in warnings:
        warn(warning)
    return bundle


def _form(model: Bundle | Network) -> Preprocessing:
    return (model.manifest if isinstance(model, Bundle) else model).preprocessing


def _classes(model: Bundle | Network) -> tuple[str, ...]:
    return (model.manifest if isinstance(model, Bundle) else model).classes


def _origin(model: Bundle | Network) -> str:
    return f"version {model.version} of {model.name}" if isinstance(model, Bundle) else model.origin
