"""`demur tune --views`: giving views to a bundle that exists, without training it again."""

import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np

from demur.core.bundles import EXAMPLES, MODEL_CARD, Bundle, View
from demur.core.errors import OptionError
from demur.core.files import write_atomically
from demur.core.schemas import ScoreName
from demur.core.settings import Settings
from demur.models.loading import open_predictor
from demur_training.calibration.examples import add_examples
from demur_training.calibration.unfamiliar import add_familiarity
from demur_training.data import Dataset, Split
from demur_training.data.dataset import Rows
from demur_training.data.history import History
from demur_training.data.splits import SPLITS
from demur_training.make.finishing import calibrate_and_report
from demur_training.make.passes.joining import with_views
from demur_training.make.passes.views import choose_views
from demur_training.make.tuning import Trial
from demur_training.reports.measure import Metrics
from demur_training.reports.model_card import tuned_card
from demur_training.reports.shifts import with_fewer_samples
from demur_training.writing import staging


def try_views(
    bundle: Bundle, dataset: Dataset, rows: Rows, count: int, score: ScoreName, settings: Settings
) -> tuple[list[View], dict[int, Trial]]:
    """The views that suit, and how the first one, two and so on of them do."""
    views = choose_views(bundle, dataset, rows, count, settings)
    with tempfile.TemporaryDirectory() as scratch:
        viewing = with_views(bundle, views, Path(scratch))
        predictor = open_predictor(viewing, settings, require_noise=False)
    ends = {each.view: each.draws.stop for each in viewing.manifest.passes}
    if ends[views[0]] == 1 and predictor.task.scores[score].needs_draws:
        raise OptionError(f"One view gives this model one draw, which has no {score}.")
    seen = list(with_fewer_samples(predictor, dataset, rows, list(ends.values())).values())
    return views, {n: Trial.of(each, seen[0], score) for n, each in enumerate(seen, start=1)}


def write_changed(
    bundle: Bundle,
    change: Callable[[Path], Bundle],
    dataset: Dataset,
    history: History,
    out: Path,
    settings: Settings,
    *,
    command: str,
    max_unfamiliar: float | None,
    sweep_images: int,
    show_images: bool,
) -> Metrics | None:
    """`change` writes the copy. If the bundle was made from `dataset`, end as training does."""
    splits = history.splits_of(dataset)
    with staging(out) as folder:
        copy = change(folder)
        history.write(folder)
        if not np.isin(SPLITS, splits).all():
            return None
        training, validation = (
            np.flatnonzero(splits == split) for split in (Split.TRAINING, Split.VALIDATION)
        )
        copy = add_familiarity(copy, dataset, training, validation, settings, max_unfamiliar)
        if EXAMPLES in copy.manifest.files:  # Their directions were those of the old check.
            copy = add_examples(copy, dataset, training, settings)
        metrics = calibrate_and_report(
            copy,
            dataset,
            splits,
            settings,
            sweep_images=sweep_images,
            show_images=show_images,
        )
        card = bundle.folder / MODEL_CARD
        earlier_card = card.read_text(encoding="utf-8", errors="replace") if card.exists() else ""
        write_atomically(folder / MODEL_CARD, tuned_card(copy, earlier_card, command, metrics))
    return metrics
