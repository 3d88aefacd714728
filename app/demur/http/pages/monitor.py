"""`/monitor`: audits, drift and workload, for a person."""

from fastapi import APIRouter, Request
from fastapi.responses import HTMLResponse

from demur.core.errors import NotFoundError
from demur.core.stats import STATUS_WORDS
from demur.core.text import Storable
from demur.http.dependencies import ReviewDependency, ServiceDependency, needs
from demur.http.pages import monitor_view
from demur.http.rendering import render
from demur.http.routes.stats import MOST_DAYS, USUAL_DAYS, get_stats
from demur.monitor.ledger.streams import read_streams

router = APIRouter(include_in_schema=False, dependencies=[needs("review")])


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
        policies=sorted(stats.policies, key=lambda policy: not monitor_view.in_trouble(policy)),
        summary=monitor_view.summary(stats),
        plots=monitor_view.plots(stats),
        screening_plots=monitor_view.screening_plots,
        signals=monitor_view.SIGNALS,
        status_words=STATUS_WORDS,
    )
