"""The report on numbers: how far off the values are, and whether the model knew."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from demur.core.arrays import Flags, Floats
from demur.core.policy import Intervals
from demur.core.stats import Estimate, exact_interval, resample
from demur.images import data_url
from demur.models.predictor import Predictor
from demur_training.calibration.observations import Observations, observe
from demur_training.data import Dataset
from demur_training.data.dataset import Rows
from demur_training.reports.metrics import (
    Columns,
    Evaluation,
    Metrics,
    TaskPage,
    common_figures,
    independent_rows,
)
from demur_training.reports.plots import (
    COLOURS,
    WORST_IMAGES,
    as_image,
    legend,
    new_panels,
    scatter_by_decision,
    small_picture,
)
from demur_training.reports.selection import COVERAGES
from demur_training.tasks.regression.intervals import deviations_off

WIDTH_BINS = 5


@dataclass(frozen=True)
class Coverage:
    """Of some images' intervals. The bounds are exact, at 95%."""

    images: int
    mean_width: float
    covered: Estimate


@dataclass(frozen=True)
class IntervalOutcome:
    level: float
    overall: Coverage
    # Equal parts of the images, from the narrowest intervals to the widest.
    by_width: list[Coverage]
    by_decision: dict[str, Coverage]


@dataclass(frozen=True)
class NumberExhibit:
    name: str
    picture: str
    truth: float
    value: float
    deviation: float
    referred: bool


@dataclass(frozen=True)
class NumberMetrics(Metrics):
    """Images without a usable answer count as wrong, and are in none of these figures."""

    rmse: Estimate
    mae: Estimate
    # The mean log density of the true value, under a Gaussian with the total deviation.
    log_likelihood: Estimate
    # Of always answering these images' mean.
    constant_rmse: float
    # For each score, the RMSE of the surest images at each of COVERAGES.
    rmse_accepted: dict[str, list[float]]
    intervals: IntervalOutcome | None

    @property
    def page(self) -> TaskPage:
        return TaskPage(
            Path(__file__).with_name("templates"),
            (
                predicted_against_true,
                coverage_by_width,
                rmse_against_referred,
            ),
        )

    @property
    def overall(self) -> dict[str, str]:
        figures = {"RMSE": self.rmse, "MAE": self.mae, "log-likelihood": self.log_likelihood}
        return {k: "n/a" if v.value is None else f"{v.value:.4g}" for k, v in figures.items()}

    @property
    def remarks(self) -> list[str]:
        if self.intervals is None:
            return []
        found = self.intervals.overall
        return [
            f"The {self.intervals.level * 100:g}% intervals held the true value for "
            f"{found.covered.value:.1%} of {found.images:,} images (95% bounds "
            f"{found.covered.low:.1%} to {found.covered.high:.1%})."
        ]


def measure_numbers(
    predictor: Predictor, dataset: Dataset, rows: Rows, show_images: bool
) -> Evaluation:
    seen, policy = observe(predictor, dataset, rows, "Evaluating"), predictor.bundle.policy(None)[1]
    values, deviations = seen.summary.predicted, seen.summary.scores["total"]
    referred, usable = seen.decide(policy).referred, deviations > 0
    errors = np.abs(values - seen.labels)
    rmse, mae, log_likelihood = _estimates(errors, deviations, usable, dataset.clusters[rows])
    kept = independent_rows(dataset, rows) & usable
    notes = {f"{(~usable).sum():,} images got no usable answer.": not usable.all()}
    metrics = NumberMetrics(
        **common_figures(predictor, dataset, rows, seen, notes=notes),
        rmse=rmse,
        mae=mae,
        log_likelihood=log_likelihood,
        constant_rmse=float(seen.labels.std()),
        rmse_accepted={
            name: _rmse_of_surest(seen.summary.scores[name][usable], errors[usable])
            for name in predictor.scores
            if usable.any()
        },
        intervals=_interval_outcome(policy.intervals, seen.take(kept), referred[kept]),
    )
    reach = deviations * (policy.intervals.deviations if policy.intervals else np.nan)
    answers: Columns = {"label": seen.labels, "prediction": values}
    ends: Columns = {"interval_low": values - reach, "interval_high": values + reach}

    def exhibit(index: int) -> NumberExhibit:
        picture = data_url(np.asarray(small_picture(dataset.pixels[rows[index]])), "JPEG")
        numbers = float(seen.labels[index]), float(values[index]), float(deviations[index])
        return NumberExhibit(dataset.name(rows[index]), picture, *numbers, bool(referred[index]))

    worst = np.argsort(-errors, kind="stable")[: min(WORST_IMAGES, usable.sum())]
    shown = {"worst": [exhibit(index) for index in worst]} if show_images else {}
    return Evaluation.of(predictor, dataset, rows, seen, metrics, (answers, ends, {}), shown)


def _estimates(errors: Floats, deviations: Floats, usable: Flags, clusters: Rows) -> list[Estimate]:
    if not usable.any():
        return [Estimate(None)] * 3
    errors, deviations = errors[usable], deviations[usable]
    densities = -np.log(2 * np.pi * deviations**2) / 2 - (errors / deviations) ** 2 / 2
    terms = np.array([errors**2, errors, densities])
    means = resample(clusters[usable], lambda copies: np.average(terms, 1, copies)).T
    return [Estimate.of(np.sqrt(means[0])), Estimate.of(means[1]), Estimate.of(means[2])]


def _rmse_of_surest(scores: Floats, errors: Floats) -> list[float]:
    squares = np.cumsum(errors[np.argsort(scores, kind="stable")] ** 2)
    counts = np.maximum(np.rint(COVERAGES * len(errors)).astype(int), 1)
    return list(np.sqrt(squares[counts - 1] / counts).tolist())


def _interval_outcome(
    intervals: Intervals | None, seen: Observations, referred: Flags
) -> IntervalOutcome | None:
    if intervals is None or len(seen) == 0:
        return None
    covered = deviations_off(seen) <= intervals.deviations
    widths = 2 * intervals.deviations * seen.summary.scores["total"]

    def coverage(part: Rows | Flags) -> Coverage:
        hits, images = int(covered[part].sum()), len(covered[part])
        estimate = Estimate(hits / images, *exact_interval(hits, images))
        return Coverage(images, float(widths[part].mean()), estimate)

    rising = np.argsort(widths, kind="stable")
    decisions = {"accepted": ~referred, "referred": referred}
    return IntervalOutcome(
        intervals.coverage,
        coverage(rising),
        [coverage(part) for part in np.array_split(rising, min(WIDTH_BINS, len(seen)))],
        {name: coverage(part) for name, part in decisions.items() if part.any()},
    )


@as_image
def predicted_against_true(evaluation: Evaluation) -> Figure:
    seen = evaluation.seen
    figure, axes = scatter_by_decision(evaluation, seen.labels, seen.summary.predicted)
    middle, tolerance = float(np.median(seen.labels)), seen.task.error_limit or 0
    axes.axline((middle, middle), slope=1, color="#8a979f", linestyle=":")
    for shift in (-tolerance, tolerance):
        axes.axline((middle, middle + shift), slope=1, color=COLOURS[4], linestyle="--", lw=1)
    axes.set(xlabel="True value", ylabel="Predicted value")
    return figure


@as_image
def coverage_by_width(outcome: IntervalOutcome) -> Figure:
    figure, (axes,) = new_panels(1, 1, 3.2)
    parts = [
        (p.mean_width, p.covered.value, p.covered.low, p.covered.high) for p in outcome.by_width
    ]
    widths, covered, low, high = np.array(parts, dtype=np.float64).T
    axes.errorbar(widths, covered, [covered - low, high - covered], fmt="o", capsize=3)
    axes.axhline(outcome.level, color="#8a979f", linestyle=":")
    axes.set(xlabel="Mean width of the intervals", ylabel="Hold the true value", xlim=(0, None))
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    return figure


@as_image
def rmse_against_referred(curves: Mapping[str, list[float]]) -> Figure:
    figure, (axes,) = new_panels(1, 1, 3.6)
    for values in curves.values():
        axes.plot(1 - COVERAGES, values)
    axes.set(xlabel="Images referred", ylabel="RMSE of the rest", xlim=(0, 1), ylim=(0, None))
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    legend(figure, axes.lines, list(curves))
    return figure
