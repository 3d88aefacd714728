"""`/monitor`: whether to carry on, and the figures behind that."""

from functools import partial

from fastapi import APIRouter, Request
from fastapi.responses import HTMLResponse

from demur.core.errors import NotFoundError
from demur.core.stats import STATUS_WORDS
from demur.core.tags import describe_tags
from demur.core.text import Storable
from demur.http.dependencies import ReviewDependency, ServiceDependency, limit_of, needs
from demur.http.limits import within_limit
from demur.http.pages.advice import advise, find_standings, having_a_say
from demur.http.pages.timeline import FEWEST_FIRM_CHECKS, lay_out
from demur.http.rendering import render
from demur.http.routes.stats import MOST_DAYS, USUAL_DAYS, get_stats
from demur.monitor.ledger.streams import read_streams
from demur.monitor.schemas import Signal

router = APIRouter(include_in_schema=False, dependencies=[needs("review")])


SIGNALS: dict[Signal, str] = {
    "more_referrals": "More images are referred than in calibration",
    "fewer_referrals": "Fewer images are referred than in calibration",
    "higher_scores": "The model is less sure than in calibration",
    "lower_scores": "The model is surer than in calibration",
}


@router.get("/monitor")
@within_limit
async def show_monitor(
    request: Request,
    review: ReviewDependency,
    service: ServiceDependency,
    days: int = USUAL_DAYS,
    model: Storable | None = None,
) -> HTMLResponse:
    limit = limit_of(request)
    streams = (await review.read(partial(read_streams, within=limit))).values()
    models, predictors = {stream.model.name for stream in streams}, service.models.predictors
    if model and model not in {*models, *predictors}:
        raise NotFoundError(f"No model named '{model}' has been served.", code="unknown_model")
    days = min(max(days, 1), MOST_DAYS)
    stats = await get_stats(request, review, service, days, model, limit)

    used = {*models, *(hold.model for hold in stats.holds)}
    if service.models.default:
        used.add(service.models.default)
    shown = {model} if model else used or set(predictors)
    served = {name: each.bundle for name, each in predictors.items() if name in shown}
    standings = find_standings(stats, served, review.guards, limit)
    limits = {each.max_error for each in having_a_say(standings)}
    max_error = limits.pop() if len(limits) == 1 else None
    return render(
        request,
        "monitor.html",
        stats=stats,
        days=days,
        model=model,
        models=sorted(models),
        standings=standings,
        advice=advise(standings, stats.backlog.open + stats.backlog.disputed),
        max_error=max_error,
        timeline=lay_out(stats.timeline, stats.step_seconds, max_error),
        fewest_firm_checks=FEWEST_FIRM_CHECKS,
        describe_tags=describe_tags,
        signals=SIGNALS,
        status_words=STATUS_WORDS,
    )
