"""`demur import`: open the model, fit its draws, and then end as training does."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from demur.bundles import FAMILIARITY, MODEL_CARD, Bundle
from demur.errors import DataError, OptionError
from demur.offline import Settings, open_predictor, write_atomically
from demur.schemas import Indices
from demur_training.calibration.examples import add_examples
from demur_training.calibration.unfamiliar import LabelledFeatures, add_familiarity, fit_familiarity
from demur_training.datasets import Dataset, Source, Split, load_dataset
from demur_training.datasets.dataset import Rows
from demur_training.datasets.history import History
from demur_training.datasets.splits import SPLITS, shuffle_keys
from demur_training.evaluation.finishing import calibrate_and_report
from demur_training.evaluation.measure import Metrics
from demur_training.evaluation.model_card import imported_card
from demur_training.importing import assembly, laplace
from demur_training.importing.laplace import Curvature, Matrix, fit_prior
from demur_training.importing.last_layer import LastLayer, find_last_layer
from demur_training.importing.near_chance import near_chance_advice
from demur_training.importing.network import Network
from demur_training.importing.opening import open_members
from demur_training.importing.options import ImportOptions, Method
from demur_training.importing.roles import deal_roles
from demur_training.importing.sgld import sample_last_layer
from demur_training.passes.joining import join_members, with_views
from demur_training.passes.views import choose_views
from demur_training.progress import progress, say, warn
from demur_training.quantising.bundle import to_int8
from demur_training.quantising.graph import refuse_unsuited
from demur_training.writing import refuse_to_overwrite, staging

# More images than these would hardly change a posterior, and each costs a pass.
MOST_FITTING_IMAGES = 5_000
# SGLD stores fewer than T samples if they would hold more weights than this.
MOST_STORED_WEIGHTS = 2**25


@dataclass(frozen=True)
class _Measured:
    """What the plain network makes of some labelled images."""

    features: Matrix
    layer_inputs: Matrix
    logits: Matrix
    labels: Indices


@dataclass(frozen=True)
class _Labelled:
    dataset: Dataset
    roles: NDArray[np.int8]

    @property
    def rows(self) -> dict[Split, Rows]:
        return {split: np.flatnonzero(self.roles == split) for split in SPLITS}

    @property
    def sizes(self) -> dict[str, int]:
        return {split.name.lower(): len(rows) for split, rows in self.rows.items()}


@dataclass(frozen=True)
class _Member:
    network: Network
    layer: LastLayer | None
    method: Method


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
                _write(members.pop(0), place, data, options, settings, warnings) for place in places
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
        used = {split: np.unique(dataset.fingerprints[rows[split]]) for split in SPLITS}
        History(used).write(folder)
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


def _open(options: ImportOptions, source: Source | None) -> list[_Member]:
    networks = open_members(options, source.classes if source and not source.numbered else None)
    return [
        _Member(network, layer, _choose_method(options.draws, layer, has_data=source is not None))
        for network, layer in zip(networks, map(find_last_layer, networks), strict=True)
    ]


def _load(source: Source, network: Network, options: ImportOptions) -> _Labelled:
    labelled = source.with_classes(network.classes)
    dataset = load_dataset(labelled, network.preprocessing, skip_unreadable=options.skip_unreadable)
    data = _Labelled(dataset, deal_roles(dataset, options.seed))
    say(f"Splits: {', '.join(f'{name} {count:,}' for name, count in data.sizes.items())}.")
    if (dataset.given_splits == Split.UNASSIGNED).any():
        say("The promises hold only if the model did not learn from these images.")
    return data


def _write(
    member: _Member,
    folder: Path,
    data: _Labelled | None,
    options: ImportOptions,
    settings: Settings,
    warnings: list[str],
) -> Bundle:
    """A bundle of one network. What the user must not miss is also added to `warnings`."""
    network, layer, method = member.network, member.layer, member.method
    assembler = assembly.Assembler(network, layer)
    folder.mkdir(exist_ok=True)
    if data is None:
        return assembler.write(folder, _ending(method, options, network, layer), {}, options.seed)
    fitting, validation = measure_plain(assembler, data.dataset, data.rows, settings)
    labels = np.concatenate([fitting.labels, validation.labels])
    predicted = np.concatenate([fitting.logits, validation.logits]).argmax(axis=1)
    if advice := near_chance_advice(network, labels, predicted):
        warnings.append(f"For {network.origin}: {advice}" if options.further_models else advice)
        warn(warnings[-1])
    ending = _ending(method, options, network, layer, fitting, validation)
    familiarity = fit_familiarity(
        LabelledFeatures(fitting.features, fitting.labels),
        LabelledFeatures(validation.features, validation.labels),
        assembler.feature_groups,
        options.max_unfamiliar,
    )
    return assembler.write(folder, ending, {FAMILIARITY: familiarity.to_bytes()}, options.seed)


def _choose_method(asked: Method | None, layer: LastLayer | None, *, has_data: bool) -> Method:
    obstacle, instead = None, asked or "laplace"
    if instead != "none" and layer is None:
        say(
            "The graph does not end in a linear layer that Demur can find, so there are no draws, "
            "and the scores that need them will be null."
        )
        return "none"
    if layer and instead in ("laplace", "sgld"):
        if not has_data:
            obstacle, instead = "labelled images, given as --data", "none"
        elif len(layer.weights) > laplace.MOST_INPUTS:
            obstacle, instead = f"a last layer of at most {laplace.MOST_INPUTS:,} inputs", "dropout"
    if obstacle and asked:
        raise OptionError(f"--draws {asked} needs {obstacle}.")
    if obstacle:
        say(f"Laplace draws need {obstacle}, so this is --draws {instead}.")
    return instead


def measure_plain(
    assembler: assembly.Assembler, dataset: Dataset, rows: dict[Split, Rows], settings: Settings
) -> tuple[_Measured, _Measured]:
    """One pass of the plain network over the images that fit, and over those that validate."""
    with tempfile.TemporaryDirectory() as scratch:
        source = open_predictor(assembler.write_for_measuring(Path(scratch)), settings).source

    def run(split: Split) -> _Measured:
        order = np.argsort(shuffle_keys(dataset.fingerprints[rows[split]], seed=0))
        chosen, features, logits = np.sort(rows[split][order[:MOST_FITTING_IMAGES]]), [], []
        for start in progress(range(0, len(chosen), source.batch_size), "Measuring features"):
            batch = source.begin(dataset.pixels[chosen[start : start + source.batch_size]])
            features.append(batch.features)
            logits.append(batch.draw(np.arange(len(batch.features)), 0, 1)[:, 0])
        parts = np.split(np.concatenate(features), [sum(assembler.feature_groups)], axis=1)
        measured = _Measured(parts[0], parts[1], np.concatenate(logits), dataset.labels[chosen])
        if not all(np.isfinite(values).all() for values in (*parts, measured.logits)):
            raise DataError(
                "The model gives NaN or infinity for some images; check its preprocessing."
            )
        return measured

    return run(Split.TRAINING), run(Split.VALIDATION)


def _ending(
    method: Method,
    options: ImportOptions,
    network: Network,
    layer: LastLayer | None,
    fitting: _Measured | None = None,
    validation: _Measured | None = None,
) -> assembly.Ending:
    if layer and method == "dropout":
        return assembly.dropout_draws(layer, options.samples)
    if method == "none" or not (layer and fitting and validation):
        return assembly.no_draws(len(network.classes))
    curvature = Curvature.measure(fitting.layer_inputs, fitting.logits)
    prior = fit_prior(curvature, validation.layer_inputs, validation.logits, validation.labels)
    say(f"The last layer has {len(layer.weights):,} inputs; its prior precision is {prior:.3g}.")
    if method == "laplace":
        return assembly.laplace_draws(curvature, prior, options.samples)
    count = max(2, min(options.samples, MOST_STORED_WEIGHTS // layer.weights.size))
    if count < options.samples:
        say(f"Storing {count} samples, since the layer is large.")
    inputs, logits, labels = fitting.layer_inputs, fitting.logits, fitting.labels
    return assembly.sgld_draws(
        sample_last_layer(inputs, logits, labels, prior, count, options.seed)
    )
