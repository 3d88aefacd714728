"""`/learning`: what a model could learn from, new classes, and labels from elsewhere."""

from typing import Annotated, Any
from urllib.parse import urlencode

from fastapi import APIRouter, Form, Query, Request
from fastapi.responses import RedirectResponse, Response
from sqlalchemy import Connection, select

from demur.core.errors import LimitError, OptionError
from demur.core.text import Storable, Tag
from demur.http.bodies import SmallBodyRoute
from demur.http.dependencies import (
    ReviewDependency,
    Reviewer,
    ServiceDependency,
    blind_for,
    limit_of,
    needs,
)
from demur.http.limits import same_for_all, within_limit
from demur.http.pages.downloads import fates_address
from demur.http.rendering import render
from demur.http.routes import learning
from demur.models.predictor import Predictor
from demur.monitor.ledger.fair_sample import kept_apart_sample
from demur.monitor.retraining import find_shift
from demur.review.cases import HAS_IMAGE
from demur.review.new_classes import without_class
from demur.review.retraining import read_progress
from demur.review.schemas import MOST_RELABELLED, NewClass
from demur.review.stored_cases import within
from demur.review.tables import cases
from demur.serving.service import Service

CASES_SHOWN = 120
ROWS_SHOWN = 50
IS_PAST_ITS_READERS = (cases.c.state == "closed") | (cases.c.readers == 1)

# Finding those that would certify reads them all, so with more the page leaves that to retraining.
MOST_COUNTED = 1_000

router = APIRouter(include_in_schema=False, dependencies=[needs("review")])
small = APIRouter(route_class=SmallBodyRoute)


@router.get("/learning")
@within_limit
async def show_learning(
    request: Request,
    review: ReviewDependency,
    service: ServiceDependency,
    model: Storable | None = None,
    case: Annotated[list[Tag] | None, Query(max_length=MOST_RELABELLED)] = None,
    before: Tag = "",
) -> Response:
    return await _page(request, review, service, model, ticked=case or [], before=before)


@router.get("/learning/labels")
@router.get("/learning/classes")
@same_for_all
async def return_to_learning(request: Request, model: Storable = "") -> Response:
    """A browser asks for these when the page that a form led to is opened again."""
    root = request.scope.get("root_path", "")
    return RedirectResponse(f"{root}/learning?{urlencode({'model': model})}", 303)


@router.post("/learning/labels")
@within_limit
async def upload_labels(
    request: Request,
    review: ReviewDependency,
    service: ServiceDependency,
    author: Reviewer,
    model: Storable | None = None,
) -> Response:
    try:
        result = await learning.record_file(request, review, author, _model(service, model).name)
    except (OptionError, LimitError) as error:
        return await _page(request, review, service, model, error=str(error))
    return await _page(request, review, service, model, result=result)


@small.post("/learning/classes", dependencies=[needs()])
async def change_classes(
    request: Request,
    review: ReviewDependency,
    service: ServiceDependency,
    author: Reviewer,
    model: Storable,
    name: Annotated[Tag, Form()] = "",
    case: Annotated[list[Tag] | None, Form(max_length=MOST_RELABELLED)] = None,
    remove: Annotated[Tag, Form()] = "",
) -> Response:
    if remove:
        await learning.remove_class(model, remove, review, service)
    else:
        try:
            new = NewClass(name=name, cases=case or [])
            result = await learning.add_class(model, new, review, service, author)
        except OptionError as error:
            return await _page(request, review, service, model, ticked=case or [], error=str(error))
        if result.refused:
            return await _page(request, review, service, model, result=result)
    return await return_to_learning(request, model)


def _model(service: Service, name: str | None) -> Predictor:
    return service.models.get(name or service.models.default or min(service.models.predictors))


async def _page(
    request: Request,
    review: ReviewDependency,
    service: ServiceDependency,
    model: str | None,
    ticked: list[str] | None = None,
    before: str = "",
    **outcome: Any,
) -> Response:
    predictor = _model(service, model)
    name, known, limit = predictor.name, predictor.task.labels, limit_of(request)

    def read(connection: Connection) -> dict[str, Any]:
        progress = read_progress(connection, name, known, limit)
        classless = without_class(name, progress.removed)
        certifying, held_back = None, 0
        # The sample that certifies is drawn from all sites.
        if not limit and progress.kept_apart.total() <= MOST_COUNTED:
            _, changed_at = find_shift(connection, predictor.bundle)
            sample = kept_apart_sample(connection, name, changed_at)
            certifying = sum(each.is_known and not each.is_scout for each in sample.inside)
            held_back = sum(each.is_known for each in sample.outside)
        shown = select(cases.c.id, cases.c.reference, cases.c.file_name, HAS_IMAGE.label("image"))
        shown = shown.where(classless, *within(limit)).order_by(cases.c.id.desc())
        # A further reader must not see the verdict. An admin may be the only one to read an audit.
        is_shown = cases.c.state == "closed" if blind_for(request) else IS_PAST_ITS_READERS
        shown = shown.where(is_shown)
        if ticked:
            shown = shown.where(cases.c.id.in_(ticked))
        else:
            shown = shown.where(cases.c.id < (before or "g")).limit(CASES_SHOWN)
        rows = connection.execute(shown).all()
        return {
            "progress": progress,
            "certifying": certifying,
            "held_back": held_back,
            "classless": rows,
            "older": rows[-1].id if not ticked and len(rows) == CASES_SHOWN else None,
        }

    return render(
        request,
        "learning.html",
        422 if "error" in outcome else 200,
        models=sorted(service.models.predictors),
        model=name,
        known=known,
        task=predictor.task,
        catch_all=predictor.bundle.manifest.catch_all,
        ticked=bool(ticked),
        rows_shown=ROWS_SHOWN,
        fates_address=fates_address,
        **await review.read(read),
        **outcome,
    )


router.include_router(small)
