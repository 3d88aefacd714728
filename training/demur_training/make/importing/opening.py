"""Telling what kind of model was named, and opening it with the other members of its ensemble."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from demur.core.errors import OptionError
from demur.core.schemas import TASK_FORMS
from demur_training.make.graphs.builder import Builder
from demur_training.make.importing.hub import is_hub_model, open_hub
from demur_training.make.importing.network import LOGITS, Network
from demur_training.make.importing.onnx_file import open_onnx
from demur_training.make.importing.options import ImportOptions
from demur_training.progress import say


def open_network(options: ImportOptions, data_classes: Sequence[str] | None) -> Network:
    """`data_classes` are those of `--data`, for a model that does not name its own."""
    if options.network:
        return options.network
    if is_hub_model(options.model):
        if options.task and not TASK_FORMS[options.task].answers_a_class:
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
