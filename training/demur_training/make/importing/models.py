"""`demur import`: open the model, fit its draws, and then end as training does."""

import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from demur.bundles import MODEL_CARD, Bundle
from demur.core.errors import OptionError
from demur.core.files import write_atomically
from demur.core.settings import Settings
from demur.tasks import TASKS, TaskName
from demur_training.calibration.similar_images import add_examples
from demur_training.calibration.unfamiliar import add_familiarity
from demur_training.data import Source, Split, load_dataset
from demur_training.data.dealing import AS_GIVEN, SHARES, deal_roles
from demur_training.data.history import History
from demur_training.graphs.builder import Builder
from demur_training.graphs.importer import Labelled, Member
from demur_training.graphs.network import LOGITS, Network
from demur_training.graphs.options import ImportOptions
from demur_training.graphs.quantising import refuse_unsuited
from demur_training.make.finishing import calibrate_and_report
from demur_training.make.importing.hub import is_hub_model, open_hub
from demur_training.make.importing.onnx_file import open_onnx
from demur_training.make.int8 import to_int8
from demur_training.make.views import choose_views, join_members, with_views
from demur_training.progress import say, warn
from demur_training.reports.metrics import Metrics
from demur_training.reports.model_card import imported_card
from demur_training.tasks.classification.importing import Classifier
from demur_training.tasks.regression.importing import Regressor
from demur_training.tasks.segmentation.importing import Segmenter
from demur_training.writing import refuse_to_overwrite, staging

MEMBERS: dict[TaskName, type[Member]] = {
    "classification": Classifier,
    "segmentation": Segmenter,
    "regression": Regressor,
}


def import_model(
    options: ImportOptions, source: Source | None, settings: Settings
) -> Metrics | None:
    """Write the bundle, and return its evaluation if there was data."""
    refuse_to_overwrite(options.out)
    if options.views > 1 and source is None:
        raise OptionError("--views needs labelled images, given as --data, to judge them on.")
    if options.keep_examples and source is None:
        raise OptionError("--keep-examples needs labelled images, given as --data.")
    if options.max_unfamiliar and source is None:
        raise OptionError("--max-unfamiliar needs labelled images, given as --data.")
    if options.int8 and source is None:
        raise OptionError("--int8 needs images, given as --data, to set its ranges on.")
    members = _open(options, source)
    if options.int8:
        refuse_unsuited(members[0].network.graph)
    origin = " and ".join(member.network.origin for member in members)
    notes = list(dict.fromkeys(note for member in members for note in member.network.notes))
    data = _load(source, members[0].network, options) if source else None
    warnings: list[str] = []
    with staging(options.out) as folder:
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            places = [folder, *(Path(scratch, str(n)) for n in range(1, len(members)))]
            # Each is let go once it is written, since serving is about to load the weights again.
            first, *others = [
                _write(members.pop(0), place, data, settings, warnings) for place in places
            ]
            bundle = join_members(first, others)
        if data is None:
            write_atomically(folder / MODEL_CARD, imported_card(bundle, origin, notes))
            return None

        dataset, rows = data.dataset, data.rows
        if options.int8:
            bundle = to_int8(bundle, folder, dataset, rows[Split.VALIDATION], settings)
            bundle = add_familiarity(
                bundle, dataset, rows[Split.TRAINING], rows[Split.VALIDATION], settings
            )
            notes.append("Its trunk computes in int8, which its policies were fitted on.")
        if options.views > 1:
            views = choose_views(bundle, dataset, rows[Split.VALIDATION], options.views, settings)
            bundle = with_views(bundle, views, folder)
        if options.keep_examples:
            bundle = add_examples(bundle, dataset, rows[Split.TRAINING], settings)
        # A last layer that is fitted again still holds what it learned before.
        history = History.of(options.succeeds.bundle) if options.succeeds else History.empty()
        history.adding_splits(dataset, data.roles).write(folder)
        metrics = calibrate_and_report(
            bundle,
            dataset,
            data.roles,
            settings,
            sweep_images=options.sweep_images,
            show_images=options.show_images,
            succeeds=options.succeeds,
        )
        card = imported_card(bundle, origin, notes, metrics, data.sizes)
        write_atomically(folder / MODEL_CARD, card)
    for warning in warnings:
        warn(warning)
    return metrics


def _open(options: ImportOptions, source: Source | None) -> list[Member]:
    networks = open_members(options, source.classes if source and not source.numbered else None)
    task = networks[0].task
    kind, limit = MEMBERS[task], options.error_limit or MEMBERS[task].usual_limit
    if source and source.task != task:
        raise OptionError(
            f"This network is for {task}, and the data has {source.truth_noun}. "
            f"If it has both, pass --task {task}."
        )
    if TASKS[task].largest_limit and not limit:
        raise OptionError("Say with --tolerance how far off a value may be before it is wrong.")
    if options.keep_examples and task != "classification":
        raise OptionError(f"--keep-examples is not for {task}.")
    has_data = source is not None
    return [kind(replace(each, error_limit=limit), options, has_data=has_data) for each in networks]


def _write(
    member: Member, folder: Path, data: Labelled | None, settings: Settings, warnings: list[str]
) -> Bundle:
    folder.mkdir(exist_ok=True)
    bundle = member.write(folder, data, settings)
    warnings += member.warnings
    return bundle


def _load(source: Source, network: Network, options: ImportOptions) -> Labelled:
    labelled = source.with_classes(network.classes)
    dataset = load_dataset(labelled, network.preprocessing, skip_unreadable=options.skip_unreadable)
    data = Labelled(
        dataset, deal_roles(dataset, options.seed, AS_GIVEN if options.succeeds else SHARES)
    )
    say(f"Splits: {', '.join(f'{name} {count:,}' for name, count in data.sizes.items())}.")
    if (dataset.given_splits == Split.UNASSIGNED).any():
        say("The promises hold only if the model did not learn from these images.")
    return data


def open_network(options: ImportOptions, data_classes: Sequence[str] | None) -> Network:
    """`data_classes` are those of `--data`, for a model that does not name its own."""
    if options.network:
        return options.network
    if is_hub_model(options.model):
        if options.task and options.task != "classification":
            raise OptionError(f"For {options.task}, export the model to ONNX and import that file.")
        return open_hub(options, data_classes)
    return open_onnx(Path(options.model), options, data_classes)


def open_members(options: ImportOptions, data_classes: Sequence[str] | None) -> list[Network]:
    """Every model that was named, each taking the first one's pixels and giving its classes."""
    networks: list[Network] = []
    for model in (options.model, *options.further_models):
        network = open_network(replace(options, model=model), data_classes)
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
    if first.preprocessing.tiled or network.preprocessing.tiled:
        raise OptionError("A segmentation network is imported alone, and not in an ensemble.")
    if network.preprocessing.shape != first.preprocessing.shape:
        ours, theirs = (" by ".join(map(str, n.preprocessing.shape)) for n in (network, first))
        raise OptionError(
            f"The models of an ensemble must take the same pixels, but {first.origin} takes "
            f"{theirs} and {network.origin} takes {ours}."
        )
    if unshared := set(network.classes) ^ set(first.classes):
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
