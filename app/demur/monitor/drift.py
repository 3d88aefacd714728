"""Noticing, without labels, that traffic has become unlike the calibration images.

Four shares are watched: of images referred, and of scores above three of calibration's deciles.
Each has two charts (Bernoulli CUSUMs), which add up the evidence for a rise and for a fall. A chart
measures from the far end of the confidence interval around calibration's share, so a small
calibration set makes the alarm slower and not noisier. While the true shares are within those
intervals, false alarms are on average at least exp(LIMIT) / MOST_CHARTS independent images apart
(the Shiryaev-Roberts bound).
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime
from itertools import accumulate
from typing import NamedTuple

from pydantic import BaseModel, Field

from demur.core.policy import Evidence
from demur.core.stats.binomial import exact_interval
from demur.monitor.schemas import Alarm, Signal

QUANTILES = (0.1, 0.5, 0.9)
MOST_CHARTS = 2 * (1 + len(QUANTILES))
IMAGES_BETWEEN_FALSE_ALARMS = 100_000
LIMIT = math.log(MOST_CHARTS * IMAGES_BETWEEN_FALSE_ALARMS)
# The chance that any of calibration's four intervals misses its true share.
CALIBRATION_RISK = 0.01
# The change in odds that a chart is quickest to see.
ODDS_RATIO = 2
ALARMS_KEPT = 10
LATEST_KEPT = 200


class Observation(NamedTuple):
    at: datetime
    referred: bool
    score: float | None


@dataclass(frozen=True)
class Chart:
    signal: Signal
    # Its event is a score above this edge, or with no edge, a referral.
    edge: float | None
    on_event: float
    otherwise: float


class DriftState(BaseModel):
    images: int = 0
    sums: list[float] = Field(default_factory=list)
    # The charts that reached the limit and have not been back to zero since.
    tripped: set[int] = Field(default_factory=set)
    alarms: list[Alarm] = Field(default_factory=list)
    # For each of the latest images, "1" if it was referred and "0" if not. Only shown.
    latest: str = ""


class Detector:
    def __init__(self, evidence: Evidence) -> None:
        self.charts = _rise_and_fall(None, evidence.referred, evidence.images)
        total = sum(evidence.score_counts)
        up_to = dict(zip(evidence.score_edges, accumulate(evidence.score_counts), strict=False))
        edges = {_nearest(up_to, share * total) for share in QUANTILES if up_to}
        for edge in sorted(edges):
            self.charts += _rise_and_fall(edge, total - up_to[edge], total)

    def observe(self, state: DriftState, observations: Iterable[Observation]) -> list[Alarm]:
        """Advance `state`, and return a copy of an alarm each time one is raised or cleared."""
        if len(state.sums) != len(self.charts):
            state.sums = [0.0] * len(self.charts)
        sums, tripped, changes = state.sums, state.tripped, []
        for at, referred, score in observations:
            state.images += 1
            state.latest = (state.latest + ("1" if referred else "0"))[-LATEST_KEPT:]
            was_raised = bool(tripped)
            for index, chart in enumerate(self.charts):
                event = referred if chart.edge is None else score is None or score > chart.edge
                total = sums[index] + (chart.on_event if event else chart.otherwise)
                # Capped, so that the time to clear does not depend on how long the drift lasted.
                if total >= LIMIT:
                    total = LIMIT
                    tripped.add(index)
                elif total <= 0:
                    total = 0
                    tripped.discard(index)
                sums[index] = total
            if tripped and not was_raised:
                signal = self.charts[min(tripped)].signal
                alarm = Alarm(signal=signal, image=state.images, raised_at=at, cleared_at=None)
                state.alarms = [*state.alarms, alarm][-ALARMS_KEPT:]
                changes.append(alarm.model_copy())
            elif was_raised and not tripped:
                state.alarms[-1].cleared_at = at
                changes.append(state.alarms[-1].model_copy())
        return changes


def _nearest(up_to: dict[float, int], count: float) -> float:
    return min(up_to, key=lambda edge: abs(up_to[edge] - count))


def _rise_and_fall(edge: float | None, events: int, images: int) -> list[Chart]:
    low, high = exact_interval(events, images, 1 - CALIBRATION_RISK / (MOST_CHARTS / 2))
    rise: Signal = "more_referrals" if edge is None else "higher_scores"
    fall: Signal = "fewer_referrals" if edge is None else "lower_scores"
    charts = []
    for signal, null, odds in ((rise, high, ODDS_RATIO), (fall, low, 1 / ODDS_RATIO)):
        if 0 < null < 1:
            otherwise = -math.log1p(null * (odds - 1))
            charts.append(Chart(signal, edge, math.log(odds) + otherwise, otherwise))
    return charts
