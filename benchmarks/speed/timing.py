"""Timing contenders in turns, so that a machine whose speed drifts treats them alike."""

import statistics
import time
from dataclasses import dataclass


@dataclass
class Row:
    measure: str
    ours: str
    against: str
    theirs: str
    ratio: str


def take_turns(contenders, rounds, seconds=0.25):
    """The seconds that one call of each takes, in each round. Calls get the round's number on."""
    times = {name: [] for name in contenders}
    calls = 0
    for round_number in range(rounds + 1):
        for name, call in contenders.items():
            time.sleep(0.05)  # The last contender's threads spin for a while.
            started, count = time.perf_counter(), 0
            while count == 0 or time.perf_counter() - started < seconds:
                call(calls + count)
                count += 1
            calls += count
            if round_number:
                times[name].append((time.perf_counter() - started) / count)
    return times


def best_of(contenders):
    """The name and the call of the fastest, after a short trial. A tool has several settings."""
    name = fastest(take_turns(contenders, 1, seconds=0.3), contenders)
    return {name: contenders[name]}


def compared(measure, times, ours, theirs, form="{:.1f}x"):
    figures = milliseconds(times[ours]), theirs, milliseconds(times[theirs])
    return Row(measure, *figures, ratio(times[theirs], times[ours], form))


def cost(measure, times, ours, theirs):
    """As `compared`, for a row whose ratio is a price: the lower the better."""
    figures = milliseconds(times[ours]), theirs, milliseconds(times[theirs])
    return Row(measure, *figures, f"costs {ratio(times[ours], times[theirs], '{:.2f}')}")


def ratio(above, below, form="{:.1f}x"):
    """The median of the rounds' own ratios, and their range."""
    ratios = [a / b for a, b in zip(above, below, strict=True)]
    middle, low, high = (form.format(f(ratios)) for f in (statistics.median, min, max))
    return f"**{middle}** ({low} to {high})"


def milliseconds(times):
    middle = 1000 * statistics.median(times)
    return f"{middle:.3g} ms" if middle < 100 else f"{middle:,.0f} ms"


def fastest(times, names):
    return min(names, key=lambda name: statistics.median(times[name]))


def table(rows):
    lines = ["| Measure | Demur | Compared with | Its figure | Ratio |", "|---" * 5 + "|"]
    return "\n".join(lines + [f"| {' | '.join(vars(row).values())} |" for row in rows])
