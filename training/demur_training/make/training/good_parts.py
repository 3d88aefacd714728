"""`demur train --normal`: a classifier of good parts and all else, from the good parts alone."""

import math
import shlex
import time
from collections.abc import Iterator
from dataclasses import fields, replace

import numpy as np
import onnx

from demur.bundles import MODEL_CARD, TRUNK, Bundle
from demur.core.errors import OptionError
from demur.core.files import write_atomically
from demur.core.settings import read_settings
from demur.images import Preprocessing
from demur.runtime.trunk import FEATURES, PIXELS
from demur_training.calibration.good_parts import fit_scale
from demur_training.data import DataRequest, Dataset, Source, Split, load_dataset
from demur_training.data.dataset import Rows
from demur_training.data.dealing import SplitData, some_rows
from demur_training.data.good_parts import (
    DEFECTIVE,
    GOOD,
    checked,
    deal_good_parts,
    without_defects_in_training,
)
from demur_training.data.history import History
from demur_training.data.request import as_flag
from demur_training.data.survey import choose_preprocessing, usual_side
from demur_training.graphs import memory
from demur_training.graphs.network import LOGITS
from demur_training.graphs.probing import open_part
from demur_training.make.finishing import finish
from demur_training.make.training.choice import FROZEN_BACKBONE, USUAL_MINUTES
from demur_training.networks.exporting import as_planes
from demur_training.networks.patches import Patches
from demur_training.networks.recipes import without_path
from demur_training.options import TrainOptions
from demur_training.progress import progress, say, warn
from demur_training.reports.metrics import Metrics
from demur_training.reports.model_card import trained_card
from demur_training.tasks.reading import open_source
from demur_training.writing import add_reference, staging, write_bundle

# Any other option is about weights that learn, or about a check that the score itself makes.
ON_THE_CARD = ("minutes", "training_images", "samples", "seed", "colour", "resize")
TAKEN = (
    *ON_THE_CARD,
    *("data", "out", "normal", "net", "size", "intensity_range", "task", "device"),
    *("skip_unreadable", "show_images", "sweep_images", "succeeds"),
)
SMALL_SIDE, LARGE_SIDE = 224, 336
FEWEST_LEARNED, MOST_LEARNED = 50, 1_000
# The rest of the time is for the held-out images, which all have to be seen.
LEARNING_SHARE = 0.4
PATCHES_KEPT = 40_000
SCALING_IMAGES_A_CLASS = 300
# Each is run once more for each level of noise in the report.
SWEPT_IMAGES = 10
USUAL_SAMPLES = 100


def train_on_good_parts(options: TrainOptions) -> Metrics:
    for field in fields(options):
        if field.name not in TAKEN and getattr(options, field.name) != field.default:
            flag = as_flag("from" if field.name == "earlier_run" else field.name)
            raise OptionError(f"{flag} does not go with --normal.")
    source, net = open_source(options.data), options.net or FROZEN_BACKBONE
    backbone = Patches(net)
    form = _preprocessing(source, options, backbone.patch_side)
    say(f"Input: {form.width} by {form.height}, {form.colour}, resized by {form.resize}.")
    across, generator = form.width // backbone.patch_side, np.random.default_rng(options.seed)

    with staging(options.out) as folder:
        skip = options.skip_unreadable
        dataset = load_dataset(source, form, skip_unreadable=skip, cache_folder=folder.parent)
        data = _deal(dataset, options)
        graph, difference = backbone.export(dataset.pixels[:2])
        del backbone
        graph = memory.with_search(graph, _learn(graph, data, options, generator), across)
        samples = options.samples or USUAL_SAMPLES
        graph = _with_draws(graph, data, samples, generator)
        bundle = write_bundle(
            folder,
            {TRUNK: graph.SerializeToString()},
            classes=source.classes,
            normal=True,
            preprocessing=form,
            draws="stored",
            noise=(),
            samples=samples,
            seed=options.seed,
            feature_groups=(),
        )
        del graph
        if options.sweep_images == TrainOptions.sweep_images:
            options = replace(options, sweep_images=SWEPT_IMAGES)
        settings = read_settings(device="cpu" if options.device == "cpu" else "auto")
        metrics = finish(add_reference(bundle), data, History.empty(), options, settings)
        card = trained_card(
            Bundle.open(folder),
            metrics,
            source.credit or DataRequest.of(options.data).name,
            data.sizes,
            _command(options, net, form),
            difference,
            trained_on_noise=False,
            origin=f"`{without_path(net)}`, and remembers patches of good parts",
        )
        write_atomically(folder / MODEL_CARD, card)
    return metrics


def _preprocessing(source: Source, options: TrainOptions, patch_side: int) -> Preprocessing:
    """The whole picture is stretched, since a crop could lose a defect and bars waste patches."""
    side = options.size or (LARGE_SIDE if usual_side(source) > SMALL_SIDE else SMALL_SIDE)
    side = max(2, round(side / patch_side)) * patch_side
    resize = options.resize or "stretch"
    return choose_preprocessing(source, side, options.colour, resize, options.intensity_range)


def _deal(dataset: Dataset, options: TrainOptions) -> SplitData:
    if options.succeeds:
        # Retraining has given every image its job, and one that was to teach may not certify.
        data = checked(without_defects_in_training(SplitData(dataset, dataset.given_splits)))
    else:
        data = deal_good_parts(dataset, options.seed)
    data.say_sizes()
    choosing, certifying, testing = (
        int((dataset.truths(data.rows(split)) == DEFECTIVE).sum())
        for split in (Split.VALIDATION, Split.CALIBRATION, Split.TEST)
    )
    say(f"Defects: {choosing:,} choose, {certifying:,} certify and {testing:,} test. None trains.")
    if testing and not certifying:
        warn("The data holds its defects for testing. With --split-column none, they certify.")
    return data


def _learn(
    backbone: onnx.ModelProto,
    data: SplitData,
    options: TrainOptions,
    generator: np.random.Generator,
) -> memory.Vectors:
    """The memories, from a random few patches of each training image that there is time for."""
    dataset, training = data.dataset, data.rows(Split.TRAINING)
    # Good parts that a person had to look at have the most to teach, so they go first.
    order = generator.permutation(some_rows(dataset, training, len(training)))
    rows = order[np.argsort(~dataset.cases[order], kind="stable")]
    rows = rows[: options.training_images or MOST_LEARNED]
    deadline = time.monotonic() + 60 * LEARNING_SHARE * (options.minutes or USUAL_MINUTES)
    has_deadline = options.minutes or not options.training_images
    kept = []
    for patches in _run(backbone, LOGITS, dataset, rows, "Remembering"):
        kept.append(generator.permutation(patches)[: math.ceil(PATCHES_KEPT / len(rows))].copy())
        if has_deadline and len(kept) >= FEWEST_LEARNED and time.monotonic() > deadline:
            break
    say(f"Remembering patches of {len(kept):,} '{dataset.source.classes[GOOD]}' images.")
    groups = np.repeat(dataset.clusters[rows[: len(kept)]], len(kept[0]))
    return memory.remember(np.concatenate(kept), groups, generator)


def _with_draws(
    search: onnx.ModelProto, data: SplitData, samples: int, generator: np.random.Generator
) -> onnx.ModelProto:
    """A draw is one of the memories, under a scale that is drawn from its posterior."""
    dataset, validation = data.dataset, data.rows(Split.VALIDATION)
    classes = (validation[dataset.labels[validation] == label] for label in (GOOD, DEFECTIVE))
    rows = np.concatenate([some_rows(dataset, own, SCALING_IMAGES_A_CLASS) for own in classes])
    by_memory = np.array(list(_run(search, FEATURES, dataset, rows, "Scaling the scores")))
    plain, *drawn = (by_memory @ memory.shares_of_memories(samples)).T
    scales = [fit_scale(scores, dataset, rows, generator) for scores in drawn]
    return memory.with_draws(search, [fit_scale(plain, dataset, rows), *scales])


def _run(
    graph: onnx.ModelProto, output: str, dataset: Dataset, rows: Rows, description: str
) -> Iterator[memory.Vectors]:
    session = open_part(graph, {PIXELS: as_planes(dataset.pixels[:1]).numpy()}, [output])
    for number in progress(range(len(rows)), description):
        planes = as_planes(dataset.pixels[rows[[number]]]).numpy()
        yield session.run(None, {PIXELS: planes})[0][0]


def _command(options: TrainOptions, net: str, form: Preprocessing) -> str:
    """For the model card, which is passed on and so holds no paths."""
    words = ["--net", without_path(net), "--size", str(form.width)]
    for name in ON_THE_CARD:
        words += [as_flag(name), str(getattr(options, name))] if getattr(options, name) else []
    if form.intensity_range:
        words += ["--intensity-range", *(f"{end:g}" for end in form.intensity_range)]
    if options.succeeds:
        return f"demur retrain {options.out.name}  # with {shlex.join(words)}"
    data = DataRequest.of(options.data).arguments
    return shlex.join(["demur", "train", *data, "--out", options.out.name, *words])
