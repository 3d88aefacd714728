"""`demur tune`: the rate in prediction, and the smallest T, that refer best."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from demur.core.bundles import REFERENCE, Bundle, Member
from demur.core.errors import DataError, OptionError
from demur.core.schemas import ScoreName
from demur.core.settings import Settings
from demur.core.stats import Estimate, Ranking
from demur.models.loading import open_predictor, with_noise_rate
from demur_training.calibration.observations import Observations
from demur_training.calibration.rules import FEWEST_ERRORS
from demur_training.data import Dataset, Split
from demur_training.data.dataset import Rows
from demur_training.data.history import History
from demur_training.data.splits import one_per_cluster, shuffle_keys
from demur_training.make.references import add_reference
from demur_training.reports.selection import compare_scores
from demur_training.reports.shifts import with_fewer_samples
from demur_training.writing import staging, write_bundle

RATES = tuple(tenths / 10 for tenths in range(10))
# A smaller T is good enough while its AURC is at most this many times that of the full T.
TOLERANCE = 1.02


@dataclass(frozen=True)
class Trial:
    accuracy: float
    aurc: float
    # Less the AURC of the baseline, on the same bootstrap samples.
    change: Estimate

    @classmethod
    def of(cls, seen: Observations, baseline: Observations, score: ScoreName) -> "Trial":
        pair = {"tried": seen, "baseline": baseline}
        rankings = {name: Ranking(o.summary.scores[score], o.wrong) for name, o in pair.items()}
        found = compare_scores(rankings, np.arange(len(seen)), baseline="baseline")["tried"]
        return cls(float((~seen.wrong).mean()), found.aurc.value or 0, found.aurc_over_baseline)


@dataclass(frozen=True)
class Advice:
    # None stands for the rates that the bundle has.
    by_rate: dict[float | None, Trial]
    by_samples: dict[int, Trial]
    rate: float | None
    samples: int


def choose_validation_rows(dataset: Dataset, history: History, most: int) -> Rows:
    """The recorded validation images if there are any here, and else images not yet used."""
    allowed = ~history.touches(dataset, Split.TRAINING, Split.TEST)
    allowed &= (dataset.given_splits < Split.CALIBRATION) & ~dataset.unknown
    # Validation images that guided a calibration are recorded under both, but certified nothing.
    recorded = allowed & history.touches(dataset, Split.VALIDATION)
    unused = allowed & ~history.touches(dataset, Split.CALIBRATION)
    rows = np.flatnonzero(recorded if recorded.any() else unused)
    if len(rows) == 0:
        raise DataError("All these images are training, calibration or test images; use others.")
    rows = one_per_cluster(rows, dataset.clusters, dataset.fingerprints)
    return np.sort(rows[np.argsort(shuffle_keys(dataset.fingerprints[rows], seed=0))[:most]])


def advise(
    bundle: Bundle, dataset: Dataset, rows: Rows, score: ScoreName, settings: Settings
) -> Advice:
    """Another rate is advised only if it lowers the AURC beyond chance."""
    if not bundle.manifest.noise:
        raise OptionError("This model has no noise, so it has no rate to tune.")
    full, predictor = bundle.manifest.samples, open_predictor(bundle, settings, require_noise=False)

    def run(rate: float | None) -> dict[int, Observations]:
        tried = predictor if rate is None else with_noise_rate(predictor, rate)
        by_count = with_fewer_samples(tried, dataset, rows)
        # With several passes, the first draws are not those that a smaller T would give.
        return by_count if len(bundle.manifest.passes) == 1 else {full: by_count[full]}

    runs: dict[float | None, dict[int, Observations]] = {None: run(None)}
    as_it_is = runs[None][full]
    if (errors := int(as_it_is.wrong.sum())) < FEWEST_ERRORS:
        raise DataError(
            f"Only {errors} of these {len(rows):,} images are misclassified; telling good referral "
            f"from bad takes {FEWEST_ERRORS} or more."
        )
    runs |= {rate: run(rate) for rate in RATES}

    by_rate = {rate: Trial.of(seen[full], as_it_is, score) for rate, seen in runs.items()}
    # A rate of 0 is shown for comparison, but a model without noise cannot be served.
    better = [rate for rate, tried in by_rate.items() if rate and tried.change.below_zero]
    rate = min(better, key=lambda rate: by_rate[rate].aurc, default=None)
    by_samples = {n: Trial.of(seen, as_it_is, score) for n, seen in runs[rate].items()}
    too_few = [n for n, tried in by_samples.items() if tried.aurc > TOLERANCE * by_rate[rate].aurc]
    return Advice(
        by_rate, by_samples, rate, min(n for n in by_samples if n > max(too_few, default=0))
    )


def write_tuned(bundle: Bundle, advice: Advice, history: History, out: Path) -> None:
    """A copy that follows the advice. It has no policy, since the old ones no longer hold."""
    manifest = bundle.manifest
    change = {} if advice.rate is None else {"rate": advice.rate}
    first, *others = (
        Member(draws=each.draws, noise=tuple(site.model_copy(update=change) for site in each.noise))
        for each in manifest.members
    )
    fields = manifest.model_dump(exclude={"files"}) | {
        "noise": first.noise,
        "further_members": others,
        "samples": advice.samples,
    }
    with staging(out) as folder:
        files = {name: bundle.read(name) for name in manifest.files if name != REFERENCE}
        add_reference(write_bundle(folder, files, **fields))
        history.write(folder)
