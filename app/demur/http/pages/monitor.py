"""`/monitor`: audits, drift and workload, for a person."""

from dataclasses import dataclass
from functools import partial
from typing import Literal

from fastapi import APIRouter, Request
from fastapi.responses import HTMLResponse

from demur.core.errors import NotFoundError
from demur.core.stats import STATUS_WORDS
from demur.core.text import Storable
from demur.http.dependencies import ReviewDependency, ServiceDependency, needs
from demur.http.pages.plots import CurvePlot, Plot, curve_plot, plot
from demur.http.rendering import count, counted, percent, render
from demur.http.routes.stats import MOST_DAYS, USUAL_DAYS, get_stats
from demur.monitor.ledger.counts import DAY, HOUR
from demur.monitor.ledger.streams import read_streams
from demur.monitor.schemas import PolicyStats, ScreeningStats, Signal, Stats

router = APIRouter(include_in_schema=False, dependencies=[needs("review")])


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


@router.get("/monitor")
async def show_monitor(
    request: Request,
    review: ReviewDependency,
    service: ServiceDependency,
    days: int = USUAL_DAYS,
    model: Storable | None = None,
) -> HTMLResponse:
    streams = (await review.read(read_streams)).values()
    models = sorted({stream.model.name for stream in streams})
    if model and model not in {*models, *service.models.predictors}:
        raise NotFoundError(f"No model named '{model}' has been served.", code="unknown_model")
    days = min(max(days, 1), MOST_DAYS)
    stats = await get_stats(review, service, days, model)
    return render(
        request,
        "monitor.html",
        stats=stats,
        days=days,
        model=model,
        models=models,
        policies=sorted(stats.policies, key=lambda policy: not in_trouble(policy)),
        summary=summary(stats),
        plots=timeline_plots(stats),
        screening_plots=screening_plots,
        signals=SIGNALS,
        status_words=STATUS_WORDS,
    )


def summary(stats: Stats) -> Summary:
    """The page's headline. A policy that no caller uses any more has no say in it."""
    if stats.holds:
        names = ", ".join(hold.model for hold in stats.holds)
        advice = "Mend the cause or retrain, and then resume it on the Models page."
        return Summary("bad", f"On hold: {names}", advice)
    policies = [each for each in stats.policies if each.is_default or (each.served and each.images)]
    if not policies:
        return Summary(
            "plain", "The versions in use have had no images yet", "Figures appear as they come."
        )
    broken = [policy for policy in policies if _has_broken_promise(policy)]
    if broken:
        advice = "Calibrate again on a random sample of recent images, or retrain."
        return Summary("bad", f"A promise is broken: {_names(broken)}", advice)
    alarmed = [policy for policy in policies if policy.drift and policy.drift.alarm]
    if alarmed:
        return Summary(
            "bad",
            f"The images have changed since calibration: {_names(alarmed)}",
            "The promise may no longer hold. Look at the source of the images, and audit more.",
        )
    statuses = {promise.status for policy in policies for promise in policy.promises}
    if statuses == {"kept"}:
        return Summary("good", "Every promise is confirmed", "No drift alarm is raised.")
    if not statuses:
        return Summary("plain", "No alarm", "The policies in use promise nothing.")
    waiting = sum(policy.audits.open for policy in policies)
    if waiting:
        advice = f"Answering the {counted(waiting, 'open audit')} narrows the bounds."
    elif stats.audit_rate:
        advice = "No audit is waiting. The bounds narrow as more images come."
    else:
        advice = "Audits are off: DEMUR_AUDIT_RATE is 0."
    return Summary("plain", "No alarm, but a promise is not settled yet", advice)


def _has_broken_promise(policy: PolicyStats) -> bool:
    return any(each and each.status == "broken" for each in (*policy.promises, policy.coverage))


def _names(policies: list[PolicyStats]) -> str:
    return ", ".join(f"{policy.model.name} under {policy.policy}" for policy in policies)


def in_trouble(policy: PolicyStats) -> bool:
    alarm = policy.drift is not None and policy.drift.alarm
    return policy.served and (alarm or _has_broken_promise(policy))


def timeline_plots(stats: Stats) -> list[Plot]:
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
    rate = drift.expected_referral_rate if drift else None
    if rate is None:
        return None
    return rate, f"{percent(rate)} in calibration"


def screening_plots(screening: ScreeningStats) -> list[CurvePlot]:
    """The ROC curves, and Leibig's plot. Each needs images of both classes."""
    rocs = {
        f"{name} (AUC {roc.auc:.3f})": list(
            zip(roc.false_positive_rate, roc.sensitivity, strict=True)
        )
        for name, roc in (
            ("Without referral", screening.without_referral.roc),
            ("With referral", screening.with_referral.roc),
        )
        if roc.auc is not None
    }
    if not rocs:
        return []
    rest = screening.by_share_referred
    by_share = {
        name: [(x, y) for x, y in zip(rest.referred, values, strict=True) if y is not None]
        for name, values in (("Accuracy", rest.accuracy), ("AUC", rest.auc))
    }
    return [
        curve_plot("Sensitivity (ROC curve)", "False positive rate", rocs, widest=1),
        curve_plot("The rest, as the most doubtful are referred", "Share referred", by_share, 0.5),
    ]
