"""What a model learns from besides the review page: late labels, Label Studio and new classes."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import StreamingResponse
from sqlalchemy import Connection

from demur.core.errors import ConflictError, ImageError, NotFoundError, OptionError
from demur.core.text import Storable, Tag
from demur.http.bodies import SmallBodyRoute, VerdictRoute, one_image
from demur.http.dependencies import (
    ReviewDependency,
    Reviewer,
    ServiceDependency,
    caller_of,
    limit_of,
    needs,
    reservation_of,
)
from demur.http.limits import same_for_all, within_limit
from demur.http.logged_requests import log_as
from demur.http.problems import problem_responses
from demur.images import ImageLimits
from demur.models.predictor import Predictor
from demur.review import added_classes, label_files, label_studio, late_labels, new_classes
from demur.review.cases import Original, read_original
from demur.review.retraining import read_progress
from demur.review.schemas import Label, NewClass, RecordedLabel, RecordedLabels, RowFate
from demur.serving.service import Service
from demur.serving.verdicts import LabelRecorder
from demur.tasks import AnyAssessment

router = APIRouter(
    prefix="/v1",
    tags=["Learning"],
    responses=problem_responses(400, 401, 403, 404, 408, 409, 413, 422, 503),
)
small = APIRouter(route_class=SmallBodyRoute)
verdicts = APIRouter(route_class=VerdictRoute)

FILE = {"schema": {"type": "string", "format": "binary"}}
MOST_TASKS = 1_000


@verdicts.post("/labels", summary="Record truth that came later", dependencies=[needs("review")])
@within_limit
async def record_label(
    label: Label, request: Request, review: ReviewDependency, author: Reviewer
) -> RecordedLabel:
    await review.flush_traffic()
    return await LabelRecorder(reservation_of(request), review, caller_of(request)).record(
        label, late_labels.Source(author)
    )


@router.post(
    "/labels/file",
    summary="Record a table of labels, or a Label Studio export",
    dependencies=[needs("review")],
    openapi_extra={"requestBody": {"content": {"text/csv": FILE, "application/json": FILE}}},
)
@within_limit
async def record_file(
    request: Request,
    review: ReviewDependency,
    author: Reviewer,
    model: Annotated[Storable | None, Query(description="Only this model's images.")] = None,
) -> RecordedLabels:
    """Each row is recorded or refused by itself. It is safe to send a file again."""
    async with one_image(request) as form:
        if not form.uploads:
            raise OptionError(
                "Send the labels as a file in the field 'file'.", code="file_required"
            )
        rows = await asyncio.to_thread(
            lambda: label_files.read_labels(form.uploads[0].read(), author, model)
        )
    await review.flush_traffic()
    recorder = LabelRecorder(reservation_of(request), review, caller_of(request))
    return await _record_rows(rows, recorder.record)


async def _record_rows(
    rows: Sequence[label_files.Row],
    record: Callable[[Label, late_labels.Source], Awaitable[RecordedLabel]],
) -> RecordedLabels:
    for row in rows:
        if row.label is None:
            continue
        try:
            recorded = await record(row.label, row.source)
        except (NotFoundError, ConflictError, OptionError) as error:
            row.settle("refused", str(error))
            continue
        if recorded.replaced is not None:
            row.settle("replaced", f"It was '{recorded.replaced}'.")
        else:
            row.settle("recorded" if recorded.changed else "unchanged")
    return RecordedLabels.of([row.fate for row in rows])


@small.post("/models/{name}/classes", summary="Add a class", dependencies=[needs()])
async def add_class(
    name: str, new: NewClass, review: ReviewDependency, service: ServiceDependency, author: Reviewer
) -> RecordedLabels:
    """Reviewers can choose it from now on, and the next retraining learns it."""
    manifest = _classifier(service, name).bundle.manifest
    if manifest.catch_all:
        raise OptionError(
            f"'{name}' knows only good parts, so every kind of defect is '{manifest.catch_all}'.",
            code="wrong_task",
        )
    known = manifest.classes
    label = await review.write(
        lambda connection: added_classes.add(connection, name, known, new.name)
    )
    progress = await review.read(lambda connection: read_progress(connection, name, known))
    classless = new_classes.without_class(name, progress.removed)

    def relabel(label: Label, source: late_labels.Source) -> Awaitable[RecordedLabel]:
        return review.write(
            lambda connection: new_classes.relabel(
                connection, review.outbox, label, source, classless
            )
        )

    rows = [
        label_files.Row(
            RowFate(where=f"case {case}", image=case, fate="recorded"),
            late_labels.Source(author, is_truth=False),
            Label(id=case, label=label, model=name),
        )
        for case in dict.fromkeys(new.cases)
        if case
    ]
    return await _record_rows(rows, relabel)


@router.delete(
    "/models/{name}/classes",
    summary="Remove an added class",
    status_code=204,
    dependencies=[needs()],
)
async def remove_class(
    name: str, label: Tag, review: ReviewDependency, service: ServiceDependency
) -> None:
    model = service.models.get(name).name
    await review.write(lambda connection: added_classes.remove(connection, model, label))


@router.get(
    "/models/{name}/label-studio/config.xml",
    summary="The labelling interface for a Label Studio project",
    dependencies=[needs("review")],
    response_class=Response,
    responses={200: {"content": {"application/xml": FILE}}},
)
@same_for_all
async def get_config(name: str, review: ReviewDependency, service: ServiceDependency) -> Response:
    known = _classifier(service, name).classes
    added = await review.read(lambda connection: added_classes.read(connection, name))
    config = label_studio.config([*known, *added])
    return Response(config, 200, _download("config.xml"), "application/xml")


@router.get(
    "/models/{name}/label-studio/tasks.json",
    summary="The next waiting cases as Label Studio tasks",
    dependencies=[needs("review")],
)
@within_limit
async def get_tasks(
    name: str,
    request: Request,
    review: ReviewDependency,
    service: ServiceDependency,
    reviewer: Reviewer,
    limit: Annotated[int, Query(ge=1, le=MOST_TASKS)] = 200,
    predictions: Annotated[bool, Query(description="Never for a blind case.")] = True,
) -> StreamingResponse:
    model, reservation = _classifier(service, name).name, reservation_of(request)
    ids = await review.read(
        lambda connection: label_studio.next_cases(
            connection, model, limit, reviewer, limit_of(request)
        )
    )
    log_as(request, "cases.exported", cases=ids)
    shown_to = reviewer if predictions and review.settings.readers == 1 else None

    def encode(case_id: str, original: Original, opinion: AnyAssessment | None) -> str:
        with reservation.decoding(ImageLimits(float("inf"), float("inf"))) as unlimited:
            return label_studio.task(case_id, original, opinion, unlimited)

    def read(case_id: str, connection: Connection) -> tuple[Original, AnyAssessment | None]:
        original = read_original(connection, case_id)
        return original, label_studio.reveal(connection, case_id, shown_to) if shown_to else None

    async def chunks() -> AsyncIterator[str]:
        yield "["
        separator = "\n"
        for case_id in ids:
            with suppress(NotFoundError, ImageError):
                parts = await review.write(partial(read, case_id))
                yield separator + await service.workers.run(partial(encode, case_id, *parts))
                separator = ",\n"
        yield "\n]\n"

    return StreamingResponse(chunks(), 200, _download("tasks.json"), "application/json")


def _classifier(service: Service, name: str) -> Predictor:
    predictor = service.models.get(name)
    if not predictor.task.picks_one_label:
        raise OptionError(
            f"This is only for classification, and '{name}' is a {predictor.task.name} model.",
            code="wrong_task",
        )
    return predictor


def _download(name: str) -> dict[str, str]:
    return {"Content-Disposition": f'attachment; filename="{name}"'}


router.include_router(verdicts)
router.include_router(small)
