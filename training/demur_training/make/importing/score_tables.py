"""`demur import` for a table of scores: a bundle that holds policies, but no network."""

from dataclasses import replace

import numpy as np

from demur.bundles import MODEL_CARD, TABLE, Bundle
from demur.core.anomaly_scale import AnomalyScale
from demur.core.errors import OptionError
from demur.core.files import write_atomically
from demur.core.settings import Settings
from demur.tasks import DEFAULT_TASK
from demur_training.calibration.good_parts import fit_scale
from demur_training.data import DataRequest, Split
from demur_training.data.dealing import SplitData, deal_for_import
from demur_training.data.good_parts import DEFECTIVE, deal_good_parts
from demur_training.data.history import History
from demur_training.data.score_columns import usual_decimals
from demur_training.data.score_tables import ImportedTable, ScoreSource
from demur_training.make.finishing import finish
from demur_training.options import ImportOptions
from demur_training.progress import say, warn
from demur_training.reports.metrics import Metrics
from demur_training.reports.model_card import imported_card
from demur_training.tasks import TASKS
from demur_training.tasks.reading import read_scores
from demur_training.writing import refuse_to_overwrite, staging, write_bundle

COARSE_DECIMALS = 3
FOR_IMAGES = (
    "size",
    "mean",
    "std",
    "bgr",
    "resize",
    "intensity_range",
    "output",
    "max_unfamiliar",
    "keep_examples",
    "int8",
)


def import_table(request: DataRequest, options: ImportOptions, settings: Settings) -> Metrics:
    """Write the bundle, and return its figures."""
    _refuse_what_needs_images(options, request)
    request = replace(request, paths=(options.model,))
    refuse_to_overwrite(options.out)
    table = read_scores(request, options.classes, options.values)
    if request.normal:
        data, scale = _scale_and_deal(table, options.seed)
    else:
        dataset, scale = table.load(History.empty(), table.classes), None
        data = deal_for_import(dataset, options.seed, fits=False)
    notes = [*table.notes, *_what_to_send(table)]
    say(f"Importing {request.name}.")
    for note in notes:
        say(f"  {note}")
    data.say_sizes()
    say("The promises hold only if the model did not learn from these images.")
    imported = ImportedTable(values=table.kind, sha256=table.digest())
    with staging(options.out) as folder:
        bundle = write_bundle(
            folder,
            {TABLE: imported.model_dump_json().encode()},
            task=table.task,
            classes=table.classes,
            normal=scale is not None,
            anomaly_scale=scale,
            preprocessing=None,
            draws="given",
            noise=(),
            samples=table.probabilities.shape[1],
            seed=options.seed,
            feature_groups=(),
        )
        metrics = finish(bundle, data, History.empty(), options, settings)
        card = imported_card(Bundle.open(folder), request.name, notes, metrics, data.sizes)
        write_atomically(folder / MODEL_CARD, card)
    advice = None if scale else table.advice
    if advice:
        warn(advice)
    return metrics


def _scale_and_deal(table: ScoreSource, seed: int) -> tuple[SplitData, AnomalyScale]:
    """Only the validation rows have a say in how anomaly scores become probabilities."""
    scores = table.probabilities[:, 0, 0]
    any_scale = AnomalyScale(centre=0, spread=1, slope=1, cut=0)
    dataset = table.load(History.empty(), table.classes, any_scale)
    data = deal_good_parts(dataset, seed, learns=False)
    rows = data.rows(Split.VALIDATION)
    scale = fit_scale(scores[rows], dataset, rows)
    of_defects = scores[table.labels == DEFECTIVE]
    if len(of_defects) and np.median(of_defects) < scale.centre:
        warn(
            "Most defects score lower than good parts. Higher must be stranger; negate the scores."
        )
    return replace(data, dataset=table.load(History.empty(), table.classes, scale)), scale


def _refuse_what_needs_images(options: ImportOptions, request: DataRequest) -> None:
    task = options.task or DEFAULT_TASK
    given = {
        f"task {task}": TASKS[task].score_reader is None,
        "data": request.paths,
        "images": request.images,
        "draws": options.draws not in (None, "none"),
        "views": options.views > 1,
        **{name.replace("_", "-"): getattr(options, name) for name in FOR_IMAGES},
    }
    for flag, value in given.items():
        if value:
            raise OptionError(f"--{flag} is for a model that takes images, not for a table.")
    if request.normal and (options.classes or options.values):
        raise OptionError("--normal takes raw scores and labels, so no --classes or --values.")


def _what_to_send(table: ScoreSource) -> list[str]:
    if table.kind == "anomaly scores":
        return ['Send /v1/assess the raw score, as {"anomaly_score": SCORE}.']
    draws, decimals = table.probabilities.shape[1], usual_decimals(table.probabilities[:, 0])
    conditions = {
        f"Send /v1/assess {table.from_logits}.": table.kind == "logits",
        "Send /v1/assess shares between 0 and 1, not percentages.": table.kind == "percentages",
        f"Each image has {draws} draws; the promises hold when as many are sent.": draws > 1,
        f"The probabilities have only {decimals} decimals; the promises hold when those sent are "
        "rounded alike.": 0 < decimals <= COARSE_DECIMALS,
    }
    return [note for note, holds in conditions.items() if holds]
