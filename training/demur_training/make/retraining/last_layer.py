"""Fitting an imported network's last layer again, and importing the result."""

from dataclasses import replace
from pathlib import Path
from typing import cast, get_args

import onnx
from onnx import TensorProto, numpy_helper

from demur.bundles import EXAMPLES, HEAD, TRUNK, Bundle
from demur.core.settings import Settings
from demur_training.calibration.requests import Succession
from demur_training.calibration.unfamiliar import chosen_share
from demur_training.data import Source, load_dataset
from demur_training.data.dealing import SplitData
from demur_training.graphs.assembly import LAYER_INPUT, Assembler
from demur_training.graphs.builder import Builder, cut_model, float_tensor
from demur_training.graphs.importer import measure_plain
from demur_training.graphs.last_layer import LastLayer, find_last_layer
from demur_training.graphs.network import LOGITS, Network
from demur_training.make.importing.models import import_networks
from demur_training.options import ImportOptions, Method
from demur_training.progress import say
from demur_training.tasks import TASKS


def open_last_layer(bundle: Bundle) -> tuple[Network, LastLayer] | None:
    """The plain network in an imported bundle. None if that has no one last layer to fit."""
    manifest = bundle.manifest
    if TASKS[manifest.task].importer.layer_fitter() is None:
        return None
    if manifest.method not in get_args(Method) or manifest.further_members:
        return None
    trunk = bundle.parse(TRUNK, onnx.load_from_string)
    makers = {name: node for node in trunk.graph.node for name in node.output}
    if LAYER_INPUT not in makers:
        return None
    network = Network(trunk, manifest.classes, manifest.preprocessing, "", manifest.task)
    if manifest.method == "dropout":
        # There the layer is in the head, and the trunk ends with its input, cast and flattened.
        head = bundle.parse(HEAD, onnx.load_from_string)
        weights, bias = map(numpy_helper.to_array, head.graph.initializer)
        layer = LastLayer(makers[makers[LAYER_INPUT].input[0]].input[0], weights, bias)
        network = _with_last_layer(network, layer, bundle.version)
    else:
        logits = float_tensor(LOGITS, "batch", len(manifest.classes))
        plain = cut_model(trunk, trunk.graph.node, trunk.graph.input, [logits])
        network = replace(network, graph=plain)
    found = find_last_layer(network)
    return (network, found) if found else None


def refit_last_layer(
    succeeds: Succession,
    opened: tuple[Network, LastLayer],
    source: Source,
    out: Path,
    settings: Settings,
    show_images: bool,
) -> None:
    old, (network, layer) = succeeds.bundle, opened
    dataset = load_dataset(source, network.preprocessing, skip_unreadable=True)
    data = SplitData(dataset, dataset.given_splits)
    measured = measure_plain(Assembler(network, layer), data, settings)
    training, validation = ((each.layer_inputs, each.labels) for each in measured)
    say(f"Fitting the last layer to {len(training[1]):,} images.")
    fit_layer = TASKS[network.task].importer.layer_fitter()
    assert fit_layer is not None
    fitted = fit_layer(layer, len(source.classes), training, validation)
    origin = f"version {old.version} of {old.name}, with its last layer fitted again"
    network = replace(network, classes=source.classes, origin=origin)
    options = ImportOptions(
        model=old.name,
        out=out,
        draws=cast(Method, old.manifest.method),
        samples=old.manifest.samples,
        seed=old.manifest.seed,
        views=len(old.manifest.views),
        skip_unreadable=True,
        show_images=show_images,
        max_unfamiliar=chosen_share(old),
        keep_examples=EXAMPLES in old.manifest.files,
        succeeds=succeeds,
    )
    say(f"Importing {origin}.")
    import_networks(
        [_with_last_layer(network, fitted, f"after_{old.version}")], options, source, settings
    )


def _with_last_layer(network: Network, layer: LastLayer, prefix: str) -> Network:
    graph, builder = network.graph.graph, Builder(f"layer_{prefix}")
    inputs = builder.add("Flatten", builder.add("Cast", layer.tensor, to=TensorProto.FLOAT))
    builder.add(
        "Gemm", inputs, builder.constant(layer.weights), builder.constant(layer.bias), output=LOGITS
    )
    body = [node for node in graph.node if LOGITS not in node.output]
    logits = float_tensor(LOGITS, "batch", len(layer.bias))
    whole = cut_model(
        network.graph, [*body, *builder.nodes], graph.input, [logits], builder.weights
    )
    return replace(network, graph=whole)
