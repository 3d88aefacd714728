"""`demur import`: open the model, fit its draws, and then end as training does."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy.optimize import linear_sum_assignment

from demur.bundles import FAMILIARITY, MODEL_CARD
from demur.errors import DataError, OptionError
from demur.offline import Settings, open_predictor, write_atomically
from demur.schemas import Indices
from demur_training.calibration.unfamiliar import fit_familiarity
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
from demur_training.importing.network import Network
from demur_training.importing.opening import open_network
from demur_training.importing.options import ImportOptions, Method
from demur_training.importing.roles import deal_roles
from demur_training.importing.sgld import sample_last_layer
from demur_training.progress import progress, say, warn
from demur_training.writing import refuse_to_overwrite, staging

# More images than these would hardly change a posterior, and each costs a pass.
MOST_FITTING_IMAGES = 5_000
# SGLD stores fewer than T samples if they would hold more weights than this.
MOST_STORED_WEIGHTS = 2**25
# Cohen's kappa, which is 0 for guessing and 1 for no errors.
NEAR_CHANCE = 0.25


@dataclass(frozen=True)
class _Measured:
    """What the plain network makes of some labelled images."""

    features: Matrix
    layer_inputs: Matrix
    logits: Matrix
    labels: Indices


def import_model(
    options: ImportOptions, source: Source | None, settings: Settings
) -> Metrics | None:
    """Write the bundle, and return its evaluation if there was data."""
    refuse_to_overwrite(options.out)
    network = open_network(options, source.classes if source and not source.numbered else None)
    say(f"Importing {network.origin}.")
    for note in network.notes:
        say(f"  {note}")
    layer = find_last_layer(network)
    method = _choose_method(options.draws, layer, has_data=source is not None)
    assembler = assembly.Assembler(network, layer)
    if source is None:
        with staging(options.out) as folder:
            bundle = assembler.write(
                folder, _ending(method, options, network, layer), {}, options.seed
            )
            write_atomically(
                folder / MODEL_CARD, imported_card(bundle, network.origin, network.notes)
            )
        return None

    labelled = source.with_classes(network.classes)
    dataset = load_dataset(labelled, network.preprocessing, skip_unreadable=options.skip_unreadable)
    roles = deal_roles(dataset, options.seed)
    rows = {split: np.flatnonzero(roles == split) for split in SPLITS}
    say(f"Splits: {', '.join(f'{split.name.lower()} {len(rows[split]):,}' for split in SPLITS)}.")
    if (dataset.given_splits == Split.UNASSIGNED).any():
        say("The promises hold only if the model did not learn from these images.")
    fitting, validation = _measure_plain(assembler, dataset, rows, settings)
    advice = _near_chance_advice(network, fitting, validation)
    if advice:
        warn(advice)
    ending = _ending(method, options, network, layer, fitting, validation)
    familiarity = fit_familiarity(fitting.features, validation.features, assembler.feature_groups)
    with staging(options.out) as folder:
        bundle = assembler.write(
            folder, ending, {FAMILIARITY: familiarity.to_bytes()}, options.seed
        )
        origin, notes = network.origin, network.notes
        del assembler, network, ending  # Serving is about to load the weights again.
        History({split: np.unique(dataset.fingerprints[rows[split]]) for split in SPLITS}).write(
            folder
        )
        metrics = calibrate_and_report(
            bundle,
            dataset,
            roles,
            settings,
            sweep_images=options.sweep_images,
            show_images=options.show_images,
        )
        sizes = {split.name.lower(): len(rows[split]) for split in SPLITS}
        write_atomically(folder / MODEL_CARD, imported_card(bundle, origin, notes, metrics, sizes))
    if advice:
        warn(advice)
    return metrics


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


def _measure_plain(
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


def _near_chance_advice(network: Network, *parts: _Measured) -> str | None:
    classes = network.classes
    labels = np.concatenate([part.labels for part in parts])
    predicted = np.concatenate([part.logits.argmax(axis=1) for part in parts])
    shares = np.zeros((len(classes), len(classes)))
    np.add.at(shares, (predicted, labels), 1 / len(labels))
    accuracy, chance = shares.trace(), shares.sum(axis=0) @ shares.sum(axis=1)
    if accuracy - chance >= NEAR_CHANCE * (1 - chance):
        return None
    cause = "the preprocessing (--mean, --std, --bgr, --size, --resize)"
    if network.preprocessing.scaling:  # A hub model brings its own preprocessing.
        cause = "that the model learned from other kinds of image,"
    advice = (
        f"Only {accuracy:.0%} of these images are classified rightly, and guessing would give "
        f"{chance:.0%}. The likely cause is {cause} or the order of the classes (--classes)."
    )
    order = linear_sum_assignment(shares, maximize=True)[1]
    best = shares[np.arange(len(classes)), order].sum()
    # With few images a class, some order would fit by luck.
    if len(labels) >= 10 * len(classes) and best - chance >= 2 * NEAR_CHANCE * (1 - chance):
        advice += f" --classes {','.join(classes[k] for k in order)} would give {best:.0%}."
    return advice
