"""Fitting an imported network's last layer again, and importing the result."""

from dataclasses import replace
from pathlib import Path
from typing import cast, get_args

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, numpy_helper
from scipy.optimize import minimize
from scipy.special import log_softmax

from demur.bundles import EXAMPLES, HEAD, TRUNK, Bundle
from demur.core.arrays import Floats, Indices
from demur.core.settings import Settings
from demur_training.calibration.inheriting import Succession
from demur_training.calibration.unfamiliar import chosen_share
from demur_training.data import Source, load_dataset
from demur_training.data.splits import SPLITS
from demur_training.graphs.assembly import LAYER_INPUT, Assembler
from demur_training.graphs.builder import Builder, cut_model, float_tensor
from demur_training.graphs.importer import measure_plain
from demur_training.graphs.last_layer import LastLayer, find_last_layer
from demur_training.graphs.network import LOGITS, Network
from demur_training.graphs.options import ImportOptions, Method
from demur_training.make.importing.models import import_model
from demur_training.progress import say

# How strongly the weights are held to the old ones, from strong to weak.
PULLS = (1e4, 1e3, 100, 10, 1, 0.1, 0.01)
MOST_STEPS = 100

Labelled = tuple[NDArray[np.floating], Indices]


def open_last_layer(bundle: Bundle) -> tuple[Network, LastLayer] | None:
    """The plain network in an imported bundle. None if that has no one last layer."""
    manifest = bundle.manifest
    if manifest.method not in get_args(Method) or manifest.further_members:
        return None
    trunk = bundle.parse(TRUNK, onnx.load_from_string)
    makers = {name: node for node in trunk.graph.node for name in node.output}
    if LAYER_INPUT not in makers:
        return None
    network = Network(trunk, manifest.classes, manifest.preprocessing, origin="")
    if manifest.method == "dropout":
        # There the layer is in the head, and the trunk ends with its input, cast and flattened.
        head = bundle.parse(HEAD, onnx.load_from_string)
        weights, bias = map(numpy_helper.to_array, head.graph.initializer)
        layer = LastLayer(makers[makers[LAYER_INPUT].input[0]].input[0], weights, bias)
        network = _ending_in(network, layer, bundle.version)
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
    rows = {split: np.flatnonzero(dataset.given_splits == split) for split in SPLITS}
    measured = measure_plain(Assembler(network, layer), dataset, rows, settings)
    training, validation = ((each.layer_inputs, each.labels) for each in measured)
    say(f"Fitting the last layer to {len(training[1]):,} images.")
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
        network=_ending_in(network, fitted, f"after_{old.version}"),
        succeeds=succeeds,
    )
    import_model(options, source, settings)


def fit_layer(old: LastLayer, classes: int, training: Labelled, validation: Labelled) -> LastLayer:
    """Logistic regression that is pulled towards the old layer, as strongly as validation likes.

    A new class starts as the mean of the others.
    """
    before = np.vstack([old.weights, old.bias]).astype(np.float64)
    added = np.repeat(before.mean(axis=1, keepdims=True), classes - before.shape[1], axis=1)
    before = np.hstack([before, added])
    centre = training[0].mean(axis=0)
    spread = max(float((training[0] - centre).std()), 1e-9)

    def loss_of(data: Labelled) -> "_Loss":
        inputs, labels = data
        scaled = np.hstack([(inputs - centre) / spread, np.ones((len(inputs), 1))])
        return _Loss(scaled.astype(np.float32), inputs @ before[:-1] + before[-1], labels)

    fit, check = loss_of(training), loss_of(validation)
    changes = [np.zeros(before.size)]
    for pull in PULLS:
        limit = {"maxiter": MOST_STEPS}
        changes.append(minimize(fit, changes[-1], (pull,), "L-BFGS-B", True, options=limit).x)
    # Without a change, a new class would never be the answer.
    candidates = changes[1:] if added.size else changes
    change = min(candidates, key=lambda each: check(each, 0)[0]).reshape(before.shape)
    weights = before[:-1] + change[:-1] / spread
    bias = before[-1] + change[-1] - centre @ change[:-1] / spread
    return LastLayer(old.tensor, weights.astype(np.float32), bias.astype(np.float32))


class _Loss:
    """The cross-entropy after a change to the layer, plus the pull; and its gradient."""

    def __init__(self, inputs: NDArray[np.float32], logits: Floats, labels: Indices) -> None:
        self._inputs, self._logits, self._truth = inputs, logits, (np.arange(len(labels)), labels)

    def __call__(self, change: Floats, pull: float) -> tuple[float, Floats]:
        matrix = change.reshape(self._inputs.shape[1], -1).astype(np.float32)
        logs = log_softmax(self._logits + self._inputs @ matrix, axis=1)
        slopes = np.exp(logs).astype(np.float32)
        slopes[self._truth] -= 1
        loss = pull / 2 * change @ change - logs[self._truth].sum()
        return float(loss), (self._inputs.T @ slopes).ravel() + pull * change


def _ending_in(network: Network, layer: LastLayer, prefix: str) -> Network:
    graph, ending = network.graph.graph, Builder(f"layer_{prefix}")
    inputs = ending.add("Flatten", ending.add("Cast", layer.tensor, to=TensorProto.FLOAT))
    ending.add(
        "Gemm", inputs, ending.constant(layer.weights), ending.constant(layer.bias), output=LOGITS
    )
    body = [node for node in graph.node if LOGITS not in node.output]
    logits = float_tensor(LOGITS, "batch", len(layer.bias))
    whole = cut_model(network.graph, [*body, *ending.nodes], graph.input, [logits], ending.weights)
    return replace(network, graph=whole)
