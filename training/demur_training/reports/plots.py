"""Plots as SVG images that a page can embed, and those that several tasks' reports have."""

import base64
import io
import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import wraps
from typing import Any, ParamSpec

import matplotlib
import numpy as np
from cycler import cycler
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter
from PIL import Image

from demur.core.arrays import Floats
from demur.images import Pixels
from demur_training.reports.metrics import Evaluation
from demur_training.reports.selection import COVERAGES, SOFTMAX, MobinyCurves, Selection

Arguments = ParamSpec("Arguments")

# Okabe and Ito's palette, which colour-blind readers can tell apart, and three more.
COLOURS = [
    *("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#d55e00", "#56b4e9", "#6b4c9a"),
    *("#8c6d31", "#b5b82b", "#444444"),
]
STYLE: dict[Any, Any] = {
    "axes.prop_cycle": cycler(color=COLOURS),
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#8a979f",
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.titlesize": 10,
    "grid.color": "#e8ecee",
    "legend.frameon": False,
    "font.size": 9,
    "font.sans-serif": ["Inter", "Arial", "DejaVu Sans"],
    "svg.fonttype": "none",
    "svg.hashsalt": "demur",
    "text.parse_math": False,  # A class may be called "$5".
}
SCATTERED_IMAGES = 2_000
# For the tasks whose errors have a size.
WORST_IMAGES = 12
LONGEST_SIDE = 256


@contextmanager
def _style() -> Iterator[None]:
    # The browser draws the text, so glyphs that Matplotlib's own font lacks do no harm.
    with (
        matplotlib.rc_context(STYLE),
        warnings.catch_warnings(action="ignore", category=UserWarning),
    ):
        yield


def as_image(draw: Callable[Arguments, Figure]) -> Callable[Arguments, str]:
    @wraps(draw)
    def image(*args: Arguments.args, **kwargs: Arguments.kwargs) -> str:
        buffer = io.BytesIO()
        with _style():
            metadata = dict.fromkeys(("Date", "Creator", "Format", "Type"))
            draw(*args, **kwargs).savefig(buffer, format="svg", dpi=130, metadata=metadata)
        return f"data:image/svg+xml;base64,{base64.b64encode(buffer.getvalue()).decode()}"

    return image


def new_panels(
    rows: int, columns: int, height: float, width: float = 10
) -> tuple[Figure, list[Axes]]:
    figure = Figure((width, height), layout="constrained")
    return figure, list(figure.subplots(rows, columns, squeeze=False).ravel())


def legend(figure: Figure, handles: Sequence[Any], labels: Sequence[str]) -> None:
    figure.legend(handles, [shortened(label) for label in labels], loc="outside right upper")


def shortened(label: str) -> str:
    return label if len(label) <= 24 else label[:23] + "…"


@as_image
def risk_against_coverage(selections: Mapping[str, Selection], random: float | None) -> Figure:
    figure, (axes,) = new_panels(1, 1, 4.2)
    for name, selection in selections.items():
        style: dict[str, Any] = {"color": "black", "linestyle": "--"} if name == SOFTMAX else {}
        axes.plot(COVERAGES, selection.risk, **style)
    labels = list(selections)
    if random is not None:
        axes.axhline(random, color="#8a979f", linestyle=":")
        labels.append("random referral")
    axes.set(xlabel="Images accepted", ylabel="Error among them", xlim=(0, 1), ylim=(0, None))
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    legend(figure, axes.lines, labels)
    return figure


@as_image
def mobiny(curves: Mapping[str, MobinyCurves]) -> Figure:
    figure, panels = new_panels(1, 3, 3.3)
    titles = ("R_cc: right, if certain", "R_iu: uncertain, if wrong", "UA: either")
    for curve in curves.values():
        for axes, values in zip(panels, (curve.r_cc, curve.r_iu, curve.ua), strict=True):
            axes.plot(np.linspace(0, 1, len(values)), values)
    for axes, title in zip(panels, titles, strict=True):
        axes.set_title(title)
    figure.supxlabel("Threshold, from the lowest score seen (0) to the highest (1)", size=9)
    legend(figure, panels[0].lines, list(curves))
    return figure


def scatter_by_decision(evaluation: Evaluation, x: Floats, y: Floats) -> tuple[Figure, Axes]:
    figure, (axes,) = new_panels(1, 1, 4.2)
    referred = evaluation.seen.decide(evaluation.bundle.policy(None)[1]).referred
    shown = np.arange(len(x)) % math.ceil(len(x) / SCATTERED_IMAGES) == 0
    for flags, colour in ((referred, COLOURS[1]), (~referred, COLOURS[0])):
        axes.plot(x[flags & shown], y[flags & shown], "o", color=colour, markersize=4, alpha=0.5)
    legend(figure, axes.lines, ["referred", "accepted"])
    return figure, axes


def small_picture(pixels: Pixels) -> Image.Image:
    picture = Image.fromarray(np.asarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels))
    picture.thumbnail((LONGEST_SIDE, LONGEST_SIDE))
    return picture.convert("RGB")
