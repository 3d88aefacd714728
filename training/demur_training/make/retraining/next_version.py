"""`demur retrain`: the next version of a bundle, from its original data and its verdicts.

It trains the network again, fits its last layer again, or else fits only the thresholds.
"""

from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import cast, get_args

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

from demur.bundles import EXAMPLES, HEAD, METRICS, REPORT, THRESHOLDS, TRUNK, Bundle
from demur.core.retraining import Verdicts
from demur.core.settings import Settings
from demur_training.calibration.evidence import outcome
from demur_training.calibration.requests import Succession
from demur_training.calibration.storing import mark_out_of_date
from demur_training.calibration.unfamiliar import chosen_share
from demur_training.data import DataRequest, Dataset, Source, Split, load_dataset
from demur_training.data.dealing import SplitData, deal_for_thresholds
from demur_training.data.history import History
from demur_training.extras import require_extra
from demur_training.graphs.assembly import LAYER_INPUT, Assembler
from demur_training.graphs.builder import Builder, cut_model, float_tensor
from demur_training.graphs.importer import measure_plain
from demur_training.graphs.last_layer import LastLayer, find_last_layer
from demur_training.graphs.network import LOGITS, Network
from demur_training.make.finishing import finish
from demur_training.make.importing.models import import_networks
from demur_training.make.retraining.combined_data import (
    combine,
    load_combined,
    read_original,
)
from demur_training.make.retraining.origin import Origin
from demur_training.make.retraining.verdicts import (
    VERDICT_SHARES,
    check_enough,
    classes_taught,
    deal_verdicts,
    learnable_classes,
    without_a_tiny_test,
)
from demur_training.options import FinishOptions, ImportOptions, Method
from demur_training.progress import say, warn
from demur_training.reports.files import PREDICTIONS
from demur_training.tasks import TASKS
from demur_training.writing import copy_files, staging


def retrain(old: Bundle, origin: Origin, verdicts: Verdicts, out: Path, settings: Settings) -> None:
    """Write the new bundle to `out`."""
    task, trains = TASKS[old.manifest.task], origin.training is not None
    if trains:
        require_extra("train")
    opened = None if trains else open_last_layer(old)
    learns = trains or opened is not None
    classes = learnable_classes(old, verdicts) if learns else old.manifest.classes
    dealt = deal_verdicts(verdicts.examples, task, classes, learns=learns)
    original, is_fair = _original_data(old, origin, verdicts, classes, learns)
    if original and original.sizes[Split.CALIBRATION] and not original.sizes[Split.TEST]:
        dealt = without_a_tiny_test(dealt)
    used = Counter(each.split for each in dealt)
    sizes = used + Counter(map(Split, original.splits.tolist() if original else ()))
    taught = classes_taught(dealt, task) if trains and not original else None
    check_enough(old, sizes, taught, verdicts, has_verdicts=bool(dealt))
    source = combine(
        original, dealt, classes, task, verdicts, origin.tag_names(old), old.policy(None)[1].study
    )
    say(
        f"Of {len(verdicts.examples):,} verdicts, {used[Split.TRAINING]:,} teach, "
        f"{used[Split.CALIBRATION]:,} certify, {used[Split.VALIDATION]:,} validate "
        f"and {used[Split.TEST]:,} test."
    )

    gaps = len(source.unknown) + source.lost
    if gaps:
        warn(
            f"{gaps:,} certifying cases are deleted or lack a usable verdict, and count as errors."
        )
    verdicts.attempts.record_another()
    succeeds = Succession(old, verdicts.attempts.risk_share)
    if trains:
        _train(succeeds, origin, source, out, settings)
    elif opened and sizes[Split.TRAINING]:
        refit_last_layer(succeeds, opened, source, out, settings, origin.show_images)
    else:
        say(f"Fitting only the thresholds, since {_why_nothing_learns(old, learns)}.")
        dataset = load_combined(old, source, original, dealt)
        refit_thresholds(succeeds, dataset, out, settings, origin.show_images)
    changes = {"data_is_fair": is_fair, "fair_since": verdicts.fair_since}
    origin.model_copy(update=changes).write(out)


def outlook(old: Bundle, new: Bundle) -> list[str]:
    """What the new version's default policy does, and what to do next."""
    name, policy = new.policy(None)
    lost = [
        each
        for each, before in old.policies.items()
        if before.certified and not (each in new.policies and new.policies[each].certified)
    ]
    lines = [outcome(name, policy)]
    if lost:
        lines.append(f"These policies could not be certified again: {', '.join(lost)}.")
    if lost or not policy.certified:
        share = VERDICT_SHARES[Split.CALIBRATION]
        lines.append(
            f"Answer more cases and retrain. {share:.0%} of the verdicts on the random share "
            "certify, and those outside it teach. Each attempt needs more of them than the last."
        )
    else:
        lines.append(f"Put it in service at /models, or with: demur models promote {new.name}")
    return lines


def _original_data(
    old: Bundle, origin: Origin, verdicts: Verdicts, classes: tuple[str, ...], learns: bool
) -> tuple[SplitData | None, bool]:
    """The original data, and whether its held-out images are still a fair sample of the traffic."""
    original = None
    if origin.request:
        original = read_original(old, replace(origin.request, known_tags=origin.tag_names(old)))
    lacks_studies = original and old.policy(None)[1].study and not original.dataset.source.studies
    objections = {
        "the traffic has changed since": not origin.data_is_fair,
        "a policy was since calibrated on other images": origin.was_calibrated_since(old),
        "it lacks a new class": classes != old.manifest.classes,
        "it was not read by study": lacks_studies,
        verdicts.shift: verdicts.shift is not None,
    }
    objection = next((words for words, holds in objections.items() if holds), None)
    if original is None:
        return None, objection is None
    if objection:
        warn(f"The original data will certify nothing: {objection}.")
        # A run that continues another would put its held-out images back where they were.
        continues = "earlier_run" in (origin.training or {})
        held_out = original.splits > Split.TRAINING
        original = original.moving(held_out, Split.LEFT_OUT if continues else Split.TRAINING)
    if not learns:
        original = original.moving(np.equal(original.splits, Split.TRAINING), Split.LEFT_OUT)
    return original, objection is None


def _train(
    succeeds: Succession, origin: Origin, source: Source, out: Path, settings: Settings
) -> None:
    from demur_training.make.training.train import train

    names = origin.request.paths if origin.request else ()
    options = origin.train_options(
        data=DataRequest((*names, "verdicts"), source=source),
        out=out,
        skip_unreadable=True,
        device=settings.device,
        succeeds=succeeds,
    )
    train(options)


def _why_nothing_learns(old: Bundle, could_learn: bool) -> str:
    if could_learn:
        return "every verdict is in the random share"
    if not old.manifest.takes_images:
        return "the model runs elsewhere"
    if old.manifest.cascade:
        return "the model is a cascade (retrain either of its models, and join them again)"
    if old.manifest.method and TASKS[old.manifest.task].importer.layer_fitter() is None:
        return f"Demur cannot train an imported network for {old.manifest.task}"
    if old.manifest.method:
        return "the model has no one last layer to fit"
    return "it is not known what the model was trained on (--data would say)"


def refit_thresholds(
    succeeds: Succession, dataset: Dataset, out: Path, settings: Settings, show_images: bool
) -> None:
    """Write a version that differs from the old one only in its thresholds."""
    history = History.of(succeeds.bundle)
    data = deal_for_thresholds(dataset, history)
    options = FinishOptions(sweep_images=0, show_images=show_images, succeeds=succeeds)
    with staging(out) as folder:
        copy_files(succeeds.bundle, folder)
        for name in (THRESHOLDS, REPORT, METRICS, PREDICTIONS):
            (folder / name).unlink(missing_ok=True)
        finish(Bundle.open(folder), data, history, options, settings)
        mark_out_of_date(Bundle.open(folder), report=False)


def open_last_layer(bundle: Bundle) -> tuple[Network, LastLayer] | None:
    """The plain network in an imported bundle. None if that has no one last layer to fit."""
    manifest = bundle.manifest
    if TASKS[manifest.task].importer.layer_fitter() is None:
        return None
    if manifest.method not in get_args(Method) or manifest.further_members or manifest.cascade:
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
    fitted = fit_layer(layer, source.classes, training, validation)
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
