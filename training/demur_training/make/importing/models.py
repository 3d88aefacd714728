"""`demur import` for networks: open each, give it draws, and finish their bundle."""

import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from demur.bundles import MODEL_CARD, Bundle
from demur.core.errors import OptionError
from demur.core.files import write_atomically
from demur.core.settings import Settings
from demur.tasks import DEFAULT_TASK, TaskName
from demur_training.data import Source, Split, load_dataset
from demur_training.data.dealing import SplitData, deal_for_import
from demur_training.data.history import History
from demur_training.graphs.builder import Builder
from demur_training.graphs.importer import Importer
from demur_training.graphs.network import LOGITS, Network
from demur_training.graphs.quantising import refuse_unsuited
from demur_training.make.finishing import finish
from demur_training.make.importing.hub import is_hub_model, open_hub, task_in_config
from demur_training.make.importing.onnx_file import open_onnx, task_in_metadata
from demur_training.make.importing.other_preprocessing import check_preprocessing
from demur_training.make.views import join_members
from demur_training.options import ImportOptions
from demur_training.progress import say, warn
from demur_training.reports.metrics import Metrics
from demur_training.reports.model_card import imported_card
from demur_training.tasks import TASKS
from demur_training.writing import refuse_to_overwrite, staging


def stated_task(model: str) -> TaskName | None:
    """The task that a model's own files name, which also says how to read its data."""
    return task_in_config(model) if is_hub_model(model) else task_in_metadata(Path(model))


def import_model(
    options: ImportOptions, source: Source | None, settings: Settings
) -> Metrics | None:
    """Write the bundle, and return its figures if there was data."""
    refuse_to_overwrite(options.out)
    if source is None:
        _refuse_what_needs_data(options)
    # Any data can pass for the usual task, so only another one says what the graph is for.
    elif source.task != DEFAULT_TASK:
        options = replace(options, task=source.task)
    classes = None
    if source:
        classes = () if source.numbered else source.classes
    return import_networks(open_networks(options, classes), options, source, settings)


def import_networks(
    networks: list[Network], options: ImportOptions, source: Source | None, settings: Settings
) -> Metrics | None:
    """Make one bundle of them. The list is emptied, so that their weights can be let go."""
    importers = importers_of(networks, options, source)
    origin = " and ".join(network.origin for network in networks)
    notes = list(dict.fromkeys(note for network in networks for note in network.notes))
    data = _read_data(source, networks[0], options) if source else None
    networks.clear()

    with staging(options.out) as folder:
        bundle, warnings = write_networks(importers, folder, data, settings)
        if data is None:
            write_atomically(folder / MODEL_CARD, imported_card(bundle, origin, notes))
            return None
        # A last layer that is fitted again still holds what it learned before.
        history = History.of(options.succeeds.bundle) if options.succeeds else History.empty()
        metrics = finish(bundle, data, history, options, settings)
        if options.int8:
            notes.append("Its trunk computes in int8, which its policies were fitted on.")
        card = imported_card(Bundle.open(folder), origin, notes, metrics, data.sizes)
        write_atomically(folder / MODEL_CARD, card)
    for warning in warnings:
        warn(warning)
    return metrics


def _refuse_what_needs_data(options: ImportOptions) -> None:
    if options.views > 1:
        raise OptionError("--views needs labelled images, given as --data, to judge them on.")
    if options.keep_examples:
        raise OptionError("--keep-examples needs labelled images, given as --data.")
    if options.max_unfamiliar:
        raise OptionError("--max-unfamiliar needs labelled images, given as --data.")
    if options.int8:
        raise OptionError("--int8 needs images, given as --data, to set its ranges on.")


def importers_of(
    networks: Sequence[Network], options: ImportOptions, source: Source | None
) -> list[Importer]:
    task = TASKS[networks[0].task]
    if source and source.task != task.name:
        raise OptionError(
            f"This network is for {task.name}, and the data has {source.truth_noun}. "
            f"If it has both, pass --task {task.name}."
        )
    for name, is_given in {
        "keep_examples": options.keep_examples,
        "views": options.views > 1,
    }.items():
        if is_given and name in task.refused_options:
            raise OptionError(f"--{name.replace('_', '-')} is not for {task.name}.")
    is_several = options.views > 1 or options.further_models
    if any(network.further_outputs for network in networks) and (is_several or options.int8):
        raise OptionError("A detector is imported alone, without --views or --int8.")
    if options.int8:
        refuse_unsuited(networks[0].graph)
    limit = task.given_limit(options) or task.importer.usual_limit
    samples, has_data = options.samples or task.usual_samples, source is not None
    return [
        task.importer(replace(network, error_limit=limit), options, samples, has_data=has_data)
        for network in networks
    ]


def _read_data(source: Source, network: Network, options: ImportOptions) -> SplitData:
    labelled = source.with_classes(network.classes)
    dataset = load_dataset(labelled, network.preprocessing, skip_unreadable=options.skip_unreadable)
    data = deal_for_import(dataset, options.seed, as_given=options.succeeds is not None)
    data.say_sizes()
    if (dataset.given_splits == Split.UNASSIGNED).any():
        say("The promises hold only if the model did not learn from these images.")
    return data


def write_networks(
    importers: list[Importer], folder: Path, data: SplitData | None, settings: Settings
) -> tuple[Bundle, list[str]]:
    """Return the bundle of them all, and the warnings that the user must not miss."""
    bundles: list[Bundle] = []
    warnings: list[str] = []
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        # Each is let go once it is written, since serving is about to load the weights again.
        while importers:
            place = Path(scratch, str(len(bundles))) if bundles else folder
            place.mkdir(exist_ok=True)
            bundles.append(importers[0].write(place, data, settings))
            if data:
                check_preprocessing(importers[0], data, settings)
            warnings += importers.pop(0).warnings
        return join_members(bundles[0], bundles[1:]), warnings


def _open_network(options: ImportOptions, data_classes: Sequence[str] | None) -> Network:
    """The network that `options.model` names.

    `data_classes` are those of `--data`, for a model that does not name its own. They are empty
    if the data only numbers its classes.
    """
    if not is_hub_model(options.model):
        return open_onnx(Path(options.model), options, data_classes)
    if options.task and "hub" not in TASKS[options.task].importer.model_kinds:
        raise OptionError(f"For {options.task}, export the model to ONNX and import that file.")
    return open_hub(options, data_classes)


def open_networks(options: ImportOptions, data_classes: Sequence[str] | None) -> list[Network]:
    """Every model that was named, each taking the first one's pixels and giving its classes."""
    networks: list[Network] = []
    for model in (options.model, *options.further_models):
        network = _open_network(replace(options, model=model), data_classes)
        if networks:
            network = _like(network, networks[0])
        if any(network.graph == other.graph for other in networks):
            raise OptionError(f"{model} is the same as an earlier model, so it would add nothing.")
        say(f"Importing {network.origin}.")
        for note in network.notes:
            say(f"  {note}")
        networks.append(network)
    return networks


def _like(network: Network, first: Network) -> Network:
    for task in (first.task, network.task):
        if "further_models" in TASKS[task].refused_options:
            raise OptionError(f"A {task} network is imported alone, and not in an ensemble.")
    if network.preprocessing.shape != first.preprocessing.shape:
        ours, theirs = (" by ".join(map(str, n.preprocessing.shape)) for n in (network, first))
        raise OptionError(
            f"The models of an ensemble must take the same pixels, but {first.origin} takes "
            f"{theirs} and {network.origin} takes {ours}."
        )
    unshared = set(network.classes) ^ set(first.classes)
    if unshared:
        raise OptionError(
            f"The models of an ensemble must have the same classes, but only one of {first.origin} "
            f"and {network.origin} has '{min(unshared)}'."
        )
    if network.classes != first.classes:
        _reorder_logits(network, first.classes)
    notes = network.notes
    if network.preprocessing != first.preprocessing:
        notes += ("Its images are resized and cropped as the first model's are.",)
    return replace(network, classes=first.classes, preprocessing=first.preprocessing, notes=notes)


def _reorder_logits(network: Network, classes: Sequence[str]) -> None:
    graph, builder, own_order = network.graph.graph, Builder("reordered"), "logits_in_own_order"
    for node in graph.node:
        node.output[:] = [own_order if name == LOGITS else name for name in node.output]
    columns = builder.constant([network.classes.index(name) for name in classes], np.int64)
    builder.add("Gather", own_order, columns, output=LOGITS, axis=1)
    graph.node.extend(builder.nodes)
    graph.initializer.extend(builder.weights)
