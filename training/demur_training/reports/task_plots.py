"""The figures that only a report on masks or on numbers has."""

import math
from collections.abc import Mapping

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from demur.core.arrays import Floats
from demur_training.reports.metrics import Evaluation
from demur_training.reports.plots import COLOURS, SCATTERED_IMAGES, as_image, legend, new_panels
from demur_training.reports.selection import COVERAGES
from demur_training.tasks.regression.report import IntervalOutcome


def _scatter_by_decision(evaluation: Evaluation, x: Floats, y: Floats) -> tuple[Figure, Axes]:
    figure, (axes,) = new_panels(1, 1, 4.2)
    referred = evaluation.seen.decide(evaluation.bundle.policy(None)[1]).referred
    shown = np.arange(len(x)) % math.ceil(len(x) / SCATTERED_IMAGES) == 0
    for flags, colour in ((referred, COLOURS[1]), (~referred, COLOURS[0])):
        axes.plot(x[flags & shown], y[flags & shown], "o", color=colour, markersize=4, alpha=0.5)
    legend(figure, axes.lines, ["referred", "accepted"])
    return figure, axes


@as_image
def dice_against_expected(evaluation: Evaluation) -> Figure:
    expected = 1 - evaluation.seen.summary.scores["expected_loss"]
    figure, axes = _scatter_by_decision(evaluation, expected, evaluation.columns[0]["dice"])
    axes.axhline(evaluation.seen.task.error_limit or 0, color=COLOURS[4], linestyle="--", lw=1)
    axes.axline((1, 1), slope=1, color="#8a979f", linestyle=":")
    axes.set(xlabel="The Dice that the model expected", ylabel="Dice")
    return figure


@as_image
def predicted_against_true(evaluation: Evaluation) -> Figure:
    seen = evaluation.seen
    figure, axes = _scatter_by_decision(evaluation, seen.labels, seen.summary.predicted)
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
