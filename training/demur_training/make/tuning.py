"""`demur tune`: trying rates, numbers of draws and views on a bundle that exists."""

import shutil
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from demur.bundles import EXAMPLES, MODEL_CARD, READING, Bundle, Member, View
from demur.core.errors import DataError, OptionError
from demur.core.files import write_atomically
from demur.core.policy import ScoreName
from demur.core.settings import Settings
from demur.core.stats import Estimate, Ranking
from demur.models.loading import open_predictor, with_noise_rate
from demur_training.calibration.observations import Observations, with_fewer_samples
from demur_training.calibration.rules import FEWEST_ERRORS
from demur_training.data import Dataset, Split
from demur_training.data.dataset import Rows
from demur_training.data.dealing import SplitData
from demur_training.data.history import History
from demur_training.make.finishing import finish
from demur_training.make.views import choose_views, with_views
from demur_training.options import FinishOptions
from demur_training.reports.metrics import Metrics
from demur_training.reports.model_card import tuned_card
from demur_training.reports.selection import compare_scores
from demur_training.writing import rewrite, staging

RATES = tuple(tenths / 10 for tenths in range(10))
# A smaller T is good enough while its AURC is at most this many times that of the full T.
TOLERANCE = 1.02


@dataclass(frozen=True)
class Outcome:
    """How one setting did on the validation images."""

    accuracy: float
    aurc: float
    # Less the AURC of the baseline, on the same bootstrap samples.
    change: Estimate

    @classmethod
    def of(cls, seen: Observations, baseline: Observations, score: ScoreName) -> "Outcome":
        pair = {"tried": seen, "baseline": baseline}
        rankings = {name: Ranking(o.summary.scores[score], o.wrong) for name, o in pair.items()}
        found = compare_scores(rankings, np.arange(len(seen)), baseline="baseline")["tried"]
        return cls(float((~seen.wrong).mean()), found.aurc.value or 0, found.aurc_over_baseline)


@dataclass(frozen=True)
class Advice:
    # None stands for the rates that the bundle has.
    by_rate: dict[float | None, Outcome]
    by_samples: dict[int, Outcome]
    rate: float | None
    samples: int


def advise(
    bundle: Bundle, dataset: Dataset, rows: Rows, score: ScoreName, settings: Settings
) -> Advice:
    """Try each rate and T, and say which to use.

    Another rate is advised only if it lowers the AURC beyond chance.
    """
    if not bundle.manifest.noise:
        raise OptionError("This model has no noise, so it has no rate to tune.")
    full, predictor = bundle.manifest.samples, open_predictor(bundle, settings, require_noise=False)

    def observe_at(rate: float | None) -> dict[int, Observations]:
        tried = predictor if rate is None else with_noise_rate(predictor, rate)
        by_count = with_fewer_samples(tried, dataset, rows)
        # With several passes, the first draws are not those that a smaller T would give.
        return by_count if len(bundle.manifest.passes) == 1 else {full: by_count[full]}

    observed: dict[float | None, dict[int, Observations]] = {None: observe_at(None)}
    as_it_is = observed[None][full]
    errors = int(as_it_is.wrong.sum())
    if errors < FEWEST_ERRORS:
        raise DataError(
            f"Only {errors} of these {len(rows):,} images are misclassified; telling good referral "
            f"from bad takes {FEWEST_ERRORS} or more."
        )
    observed |= {rate: observe_at(rate) for rate in RATES}

    by_rate = {rate: Outcome.of(seen[full], as_it_is, score) for rate, seen in observed.items()}
    # A rate of 0 is shown for comparison, but a model without noise cannot be served.
    better = [rate for rate, tried in by_rate.items() if rate and tried.change.below_zero]
    rate = min(better, key=lambda rate: by_rate[rate].aurc, default=None)
    by_samples = {n: Outcome.of(seen, as_it_is, score) for n, seen in observed[rate].items()}
    too_few = [n for n, tried in by_samples.items() if tried.aurc > TOLERANCE * by_rate[rate].aurc]
    enough = min(n for n in by_samples if n > max(too_few, default=0))
    return Advice(by_rate, by_samples, rate, enough)


def write_tuned(bundle: Bundle, advice: Advice, history: History, out: Path) -> None:
    """A copy that follows the advice. It has no policy, since the old ones no longer hold."""
    manifest = bundle.manifest
    change = {} if advice.rate is None else {"rate": advice.rate}
    first, *others = (
        Member(draws=each.draws, noise=tuple(site.model_copy(update=change) for site in each.noise))
        for each in manifest.members
    )
    with staging(out) as folder:
        rewrite(
            bundle, folder, {}, noise=first.noise, further_members=others, samples=advice.samples
        )
        _hand_down(bundle, history, folder)


def _hand_down(bundle: Bundle, history: History, folder: Path) -> None:
    """So that a copy is calibrated on other images, by the same groups and studies."""
    history.write(folder)
    if (bundle.folder / READING).exists():
        shutil.copyfile(bundle.folder / READING, folder / READING)


def try_views(
    bundle: Bundle, dataset: Dataset, rows: Rows, count: int, score: ScoreName, settings: Settings
) -> tuple[list[View], dict[int, Outcome]]:
    """The views that suit, and how the first one, two and so on of them do."""
    views = choose_views(bundle, dataset, rows, count, settings)
    with tempfile.TemporaryDirectory() as scratch:
        viewing = with_views(bundle, views, Path(scratch))
        predictor = open_predictor(viewing, settings, require_noise=False)
    ends = {each.view: each.draws.stop for each in viewing.manifest.passes}
    if ends[views[0]] == 1 and predictor.task.scores[score].needs_draws:
        raise OptionError(f"One view gives this model one draw, which has no {score}.")
    seen = list(with_fewer_samples(predictor, dataset, rows, list(ends.values())).values())
    return views, {n: Outcome.of(each, seen[0], score) for n, each in enumerate(seen, start=1)}


def write_changed(
    bundle: Bundle,
    change: Callable[[Path], Bundle],
    dataset: Dataset,
    history: History,
    out: Path,
    options: FinishOptions,
    settings: Settings,
    command: str,
) -> Metrics | None:
    """`change` writes the copy, which is finished if the bundle was made from `dataset`."""
    data = SplitData(dataset, history.splits_of(dataset))
    with staging(out) as folder:
        copy = change(folder)
        is_tested = len(history.used[Split.TEST]) > 0
        if not all(size for split, size in data.sizes.items() if is_tested or split != Split.TEST):
            _hand_down(bundle, history, folder)
            return None
        # The directions of the images that it keeps were those of the old check.
        options = replace(options, keep_examples=EXAMPLES in copy.manifest.files)
        training = data.rows(Split.TRAINING)
        metrics = finish(copy, data, history, options, settings, check_rows=training)
        card = bundle.folder / MODEL_CARD
        earlier_card = card.read_text(encoding="utf-8", errors="replace") if card.exists() else ""
        write_atomically(folder / MODEL_CARD, tuned_card(copy, earlier_card, command, metrics))
    return metrics
