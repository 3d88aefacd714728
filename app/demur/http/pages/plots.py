"""Laying out plots. The template draws them as SVG, in shares of the plot's size."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Literal

from demur.monitor.ledger.counts import DAY

TIME_LABELS = 4


@dataclass(frozen=True)
class Mark:
    x: float
    y: float
    title: str


@dataclass(frozen=True)
class Plot:
    title: str
    kind: Literal["bars", "line"]
    # The width of one period, as a share of the plot's.
    width: float
    marks: list[Mark]
    levels: list[tuple[float, str]]
    times: list[tuple[float, str]]
    reference: tuple[float, str] | None


def round_step(largest: float, least: float) -> float:
    """The smallest of 1, 2 or 5 times a power of ten that covers `largest` in four steps."""
    wanted = max(largest / 4, least)
    power = 10.0 ** math.floor(math.log10(wanted))
    return next(power * factor for factor in (1, 2, 5, 10) if power * factor >= wanted * 0.999999)


def plot(
    title: str,
    kind: Literal["bars", "line"],
    starts: Sequence[datetime],
    step_seconds: int,
    values: Sequence[float | None],
    show: Callable[[float], str],
    *,
    least_step: float = 1,
    reference: tuple[float, str] | None = None,
) -> Plot:
    def when(start: datetime) -> str:
        return f"{start.day} {start:%b}" if step_seconds >= DAY else f"{start:%a %H:%M}"

    known = [value for value in values if value is not None]
    largest = max([0, *known, *([reference[0]] if reference else [])])
    step = round_step(largest, least_step)
    steps = max(1, math.ceil(largest / step))
    top, width = steps * step, 1 / len(starts)
    every = math.ceil(len(starts) / TIME_LABELS)
    return Plot(
        title,
        kind,
        width,
        marks=[
            Mark((index + 0.5) * width, value / top, f"{when(start)}: {show(value)}")
            for index, (start, value) in enumerate(zip(starts, values, strict=True))
            if value is not None
        ],
        levels=[(index / steps, show(index * step)) for index in range(steps + 1)],
        times=[
            ((index + 0.5) * width, when(starts[index]))
            for index in range(every // 2, len(starts), every)
        ],
        reference=reference and (reference[0] / top, reference[1]),
    )


@dataclass(frozen=True)
class Curve:
    name: str
    # SVG points in a square from 0 to 1, with y running down.
    points: str


@dataclass(frozen=True)
class CurvePlot:
    title: str
    x_title: str
    curves: list[Curve]
    levels: list[tuple[float, str]]
    ticks: list[tuple[float, str]]


def curve_plot(
    title: str, x_title: str, series: Mapping[str, Sequence[tuple[float, float]]], widest: float
) -> CurvePlot:
    """Curves of one share against another. The y axis ends at 1 and starts below the lowest."""
    lowest = min((y for points in series.values() for _, y in points), default=0)
    step = round_step(1 - lowest, 0.005)
    steps = max(1, math.ceil((1 - lowest) / step))
    curves = [
        Curve(name, " ".join(f"{x / widest:.4f},{(1 - y) / (steps * step):.4f}" for x, y in points))
        for name, points in series.items()
    ]
    return CurvePlot(
        title,
        x_title,
        curves,
        levels=[
            (1 - index / steps, f"{100 * (1 - index * step):.3g}%") for index in range(steps + 1)
        ],
        ticks=[(index / 5, f"{widest * index / 5:.0%}") for index in range(6)],
    )
