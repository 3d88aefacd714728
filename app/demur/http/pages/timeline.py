"""Laying out the monitor's plot. The template draws it as SVG, in shares of the plot's size."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

from demur.http.rendering import counted, percent
from demur.monitor.ledger.counts import DAY
from demur.monitor.schemas import Period

TIME_LABELS = 4
# With fewer checks than this, one wrong answer moves a point by more than a usual promise.
FEWEST_FIRM_CHECKS = 50


@dataclass(frozen=True)
class Mark:
    x: float
    y: float
    title: str
    is_rough: bool = False


@dataclass(frozen=True)
class Band:
    """One of the two scales, which lie above each other and share their times."""

    marks: list[Mark]
    levels: list[tuple[float, str]]
    limit: float | None = None


@dataclass(frozen=True)
class Timeline:
    # The width of one period.
    width: float
    alone: Band
    error: Band
    holds: list[Mark]
    times: list[tuple[float, str]]


def lay_out(periods: Sequence[Period], step_seconds: int, max_error: float | None) -> Timeline:
    def when(start: datetime) -> str:
        return f"{start.day} {start:%b}" if step_seconds >= DAY else f"{start:%a %H:%M}"

    width = 1 / len(periods)
    step, steps = _scale(max([max_error or 0, *(each.error.rate or 0 for each in periods)]))
    top = step * steps
    alone, errors, holds, times = [], [], [], []
    for index, period in enumerate(periods):
        x, time, error = (index + 0.5) * width, when(period.start), period.error
        times.append((x, time))
        if period.images:
            share = 1 - period.referred / period.images
            title = f"{time}: {percent(share)} of {counted(period.images, 'image')} handled alone"
            alone.append(Mark(x, share, title))
        if error.rate is not None:
            title = (
                f"{time}: about {percent(error.rate)} wrong, by {counted(error.checked, 'check')}"
            )
            errors.append(Mark(x, error.rate / top, title, error.checked < FEWEST_FIRM_CHECKS))
        if period.held:
            holds.append(Mark(x, 1, f"{time}: {counted(period.held, 'image')} came during a hold"))
    error_levels = [(index / steps, f"{100 * index * step:.3g}%") for index in range(steps + 1)]
    every = math.ceil(len(periods) / TIME_LABELS)
    return Timeline(
        width,
        Band(alone, [(level, f"{level:.0%}") for level in (0, 0.5, 1)]),
        Band(errors, error_levels, max_error / top if max_error else None),
        holds,
        times[every // 2 :: every],
    )


def _scale(largest: float) -> tuple[float, int]:
    """A round step, and how many of them, up to four, cover that share."""
    round_steps = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.25)
    step = next(each for each in round_steps if 4 * each >= largest)
    return step, max(2, math.ceil(largest / step))
