"""What the monitor page says and plots."""

from dataclasses import dataclass
from functools import partial
from typing import Literal

from demur.monitor.tallies import DAY, HOUR
from demur.schemas.monitoring import Signal, Stats
from demur.web import count, percent
from demur.web.plots import Plot, plot

SIGNALS: dict[Signal, str] = {
    "more_referrals": "More images are referred than in calibration",
    "fewer_referrals": "Fewer images are referred than in calibration",
    "higher_scores": "The model is less sure than in calibration",
    "lower_scores": "The model is surer than in calibration",
}


@dataclass(frozen=True)
class Summary:
    tone: Literal["good", "bad", "plain"]
    headline: str
    advice: str


def summary(stats: Stats) -> Summary:
    """The page's headline. Only the versions that are in use count."""
    policies = [policy for policy in stats.policies if policy.served]
    statuses = {promise.status for policy in policies for promise in policy.promises}
    if not policies:
        return Summary(
            "plain", "The models in use have had no images", "Figures appear as images come in."
        )
    if "broken" in statuses:
        return Summary(
            "bad",
            "Audits find more errors than were promised",
            "Have accepted images checked, and calibrate again on a random sample of recent ones.",
        )
    if any(policy.drift and policy.drift.alarm for policy in policies):
        return Summary(
            "bad",
            "The images have changed since calibration",
            "The promise may no longer hold. Look at the source of the images, and audit more.",
        )
    if statuses == {"kept"}:
        return Summary("good", "Audits confirm the promise", "No drift alarm is raised.")
    if not statuses:
        return Summary("plain", "No alarm", "The policies in use promise no error rate.")
    return Summary(
        "plain",
        "No alarm, and audits have not settled the promise yet",
        "Answering more audits narrows the interval."
        if stats.audit_rate
        else "Audits are off: DEMUR_AUDIT_RATE is 0.",
    )


def plots(stats: Stats) -> list[Plot]:
    periods = stats.timeline
    over_time = partial(
        plot, starts=[period.start for period in periods], step_seconds=stats.step_seconds
    )
    each = "a day" if stats.step_seconds == DAY else "an hour"
    waits = [period.mean_wait_seconds for period in periods]
    longest = max((wait or 0 for wait in waits), default=0)
    units = (("d", DAY), ("h", HOUR), ("min", 60))
    unit, size = next((pair for pair in units if longest >= 4 * pair[1]), ("s", 1))
    return [
        over_time(f"Images {each}", "bars", values=[p.images for p in periods], show=count),
        over_time(
            "Referral rate",
            "line",
            values=[p.referred / p.images if p.images else None for p in periods],
            show=lambda rate: f"{100 * rate:.3g}%",
            least_step=0.01,
            reference=_expected_referral_rate(stats),
        ),
        over_time("Backlog", "line", values=[p.backlog for p in periods], show=count),
        over_time(
            "Mean wait for a verdict",
            "bars",
            values=[None if wait is None else wait / size for wait in waits],
            show=lambda wait: f"{wait:.3g} {unit}",
        ),
    ]


def _expected_referral_rate(stats: Stats) -> tuple[float, str] | None:
    """Drawn only when there is one figure to expect."""
    drift = stats.policies[0].drift if len(stats.policies) == 1 else None
    if drift is None or (rate := drift.expected_referral_rate) is None:
        return None
    return rate, f"{percent(rate)} in calibration"
