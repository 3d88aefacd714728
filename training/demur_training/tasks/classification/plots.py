"""The plots of a classifier's report."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from demur.core.policy import ScoreName
from demur_training.calibration.observations import Observations
from demur_training.reports.plots import (
    COLOURS,
    SCATTERED_IMAGES,
    as_image,
    legend,
    new_panels,
    shortened,
)
from demur_training.tasks.classification.figures import Reliability, ScreeningFigures, SweepPoint

LABELLED_CLASSES = 25


def _panel_a_score(names: Sequence[str]) -> tuple[Figure, list[Axes]]:
    """A figure with a panel for each of six scores, or of the two of a model without draws."""
    return new_panels(2, 3, 5) if len(names) == 6 else new_panels(1, len(names), 3)


@as_image
def score_distributions(seen: Observations, names: Sequence[ScoreName]) -> Figure:
    figure, panels = _panel_a_score(names)
    for axes, name in zip(panels, names, strict=True):
        values = np.nan_to_num(seen.summary.scores[name])
        edges = np.linspace(0, max(values.max(), 1e-9), 25)
        for flags, colour in ((~seen.wrong, COLOURS[0]), (seen.wrong, COLOURS[4])):
            shares = np.histogram(values[flags], edges)[0] / max(flags.sum(), 1)
            axes.stairs(shares, edges, fill=True, alpha=0.55, color=colour)
        axes.set_title(name)
        axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    legend(figure, panels[0].patches, ["right", "wrong"])
    return figure


@as_image
def confusion_and_scores(seen: Observations, counts: list[list[int]], score: ScoreName) -> Figure:
    classes = len(seen.classes)
    figure = Figure((10, 5), layout="constrained")
    matrix, bars = figure.subplots(1, 2, sharey=True, width_ratios=(3, 2))
    table = np.array(counts)
    shares = table / np.maximum(table.sum(axis=1, keepdims=True), 1)
    matrix.imshow(np.sqrt(shares), cmap="Blues", vmin=0, vmax=1, aspect="auto")
    matrix.set(xlabel="Predicted", ylabel="True class")
    matrix.grid(False)
    if classes <= LABELLED_CLASSES:
        names = [shortened(name) for name in seen.classes]
        matrix.set_xticks(range(classes), names, rotation=45, ha="right")
        matrix.set_yticks(range(classes), names)
        for row, column in np.argwhere(table).tolist():
            colour = "white" if shares[row, column] > 0.35 else "black"
            size = 8 if classes <= 12 else 5
            matrix.text(
                column, row, table[row, column], ha="center", va="center", c=colour, size=size
            )
    values = np.nan_to_num(seen.summary.scores[score])
    for flags, colour in ((~seen.wrong, COLOURS[0]), (seen.wrong, COLOURS[4])):
        images = np.bincount(seen.labels[flags], minlength=classes)
        sums = np.bincount(seen.labels[flags], values[flags], classes)
        present = np.flatnonzero(images)
        bars.plot(sums[present] / images[present], present, "o", color=colour)
    bars.set(xlabel=f"Mean {score}", xlim=(0, None))
    legend(figure, bars.lines, ["right", "wrong"])
    return figure


@as_image
def scores_against_probability(seen: Observations, names: Sequence[ScoreName]) -> Figure:
    shown = seen.take(np.arange(0, len(seen), math.ceil(len(seen) / SCATTERED_IMAGES)))
    second, first = np.sort(np.nan_to_num(shown.summary.mean), axis=1)[:, -2:].T
    figure, panels = _panel_a_score(names)
    for axes, name in zip(panels, names, strict=True):
        values = shown.summary.scores[name]
        dots = axes.scatter(first, values, 5, second, vmin=0, vmax=0.5, lw=0, rasterized=True)
        axes.set_title(name)
    figure.supxlabel("Probability of the predicted class", size=9)
    figure.colorbar(dots, ax=panels, label="Probability of the runner-up", aspect=40)
    return figure


@as_image
def reliability_diagram(curves: Mapping[str, Reliability]) -> Figure:
    figure, (diagram, counts) = new_panels(1, 2, 3.8)
    for curve in curves.values():
        diagram.plot(curve.confidence, curve.accuracy, "o-", markersize=4)
        counts.plot(
            curve.confidence, np.divide(curve.images, sum(curve.images)), "o-", markersize=4
        )
    diagram.axline((0, 0), slope=1, color="#8a979f", linestyle=":")
    diagram.set(xlabel="Top probability", ylabel="Accuracy", xlim=(0, 1.02), ylim=(-0.02, 1.02))
    counts.set(xlabel="Top probability", ylabel="Share of images", xlim=(0, 1.02))
    legend(figure, counts.lines, list(curves))
    return figure


@as_image
def sweep(series: Mapping[str, Sequence[SweepPoint]], label: str) -> Figure:
    figure, panels = new_panels(1, 3, 3.1)
    titles = {"accuracy": "Accuracy", "referred": "Referred", "calibration_mse": "Calibration MSE"}
    for axes, (field, title) in zip(panels, titles.items(), strict=True):
        for points in series.values():
            levels = [point.level for point in points]
            axes.plot(levels, [getattr(point, field) for point in points], "o-", markersize=4)
        axes.set_xscale("symlog", linthresh=0.05)
        axes.set_xticks([level for level in levels if level not in (0.01, 0.03, 0.04)])
        axes.xaxis.set_major_formatter(lambda level, _: f"{level:g}")
        axes.set(title=title, xlabel=label, ylim=(0, None if field == "calibration_mse" else 1.03))
        if field != "calibration_mse":
            axes.yaxis.set_major_formatter(PercentFormatter(1))
    if len(series) > 1:
        legend(figure, panels[0].lines, list(series))
    return figure


@as_image
def screening(found: ScreeningFigures) -> Figure:
    figure, (curves, accuracy, area) = new_panels(1, 3, 3.4)
    for label, way in (
        ("nothing referred", found.without_referral),
        ("accepted", found.with_referral),
    ):
        curves.plot(way.roc.false_positive_rate, way.roc.sensitivity, label=label)
    curves.axline((0, 0), slope=1, color="#8a979f", linestyle=":")
    curves.set(title="ROC curve", xlabel="1 - specificity", ylabel="Sensitivity")
    curves.set(xlim=(-0.02, 1), ylim=(0, 1.02))
    curves.legend(loc="lower right")
    rest = found.by_share_referred
    for axes, title, values in ((accuracy, "Accuracy", rest.accuracy), (area, "AUC", rest.auc)):
        series = np.array(values, dtype=np.float64)
        axes.plot(
            rest.referred, series, "o-", markersize=3, color=COLOURS[2], label="most doubtful"
        )
        axes.plot(
            [0, 0.5],
            series[:1].repeat(2) if values else [np.nan] * 2,
            ":",
            color="#8a979f",
            label="at random",
        )
        axes.set(title=f"{title} of the rest", xlabel="Images referred")
        axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    accuracy.yaxis.set_major_formatter(PercentFormatter(1))
    area.legend(loc="best")
    return figure
