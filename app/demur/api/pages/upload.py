"""`/`: the upload page. Its script posts one image at a time; without it, the form posts all."""

import math
from collections.abc import Sequence

from fastapi import APIRouter, Request
from fastapi.responses import HTMLResponse, RedirectResponse, Response

from demur.api.callers import caller_of, needs
from demur.api.problems import Problem
from demur.api.routes.models import describe
from demur.api.service import Service, ServiceDependency
from demur.api.serving.backlog import Reservation
from demur.api.serving.batching import PredictionOptions
from demur.api.serving.pipeline import AssessedImage
from demur.api.serving.queueing import QueueOptions
from demur.api.serving.reply_size import reply_memory
from demur.api.serving.uploads import Form, Upload, many_images
from demur.errors import DemurError, ImageError, LimitError, OptionError
from demur.predictor import Predictor
from demur.web import render
from demur.web.result_card import FailureCard, ResultCard, preview_url, result_card
from demur.web.samples import SAMPLES

# The memory for a card's share of the page, beside that for the picture that the model saw.
CARD_BYTES = 1_500_000
BYTES_A_SEEN_VALUE = 6

router = APIRouter(include_in_schema=False)


@router.get("/")
async def show(request: Request, service: ServiceDependency, model: str | None = None) -> Response:
    if not caller_of(request).may("predict"):
        return RedirectResponse(f"{request.scope.get('root_path', '')}/review", 303)
    try:
        return _page(request, service, _predictor(service, model))
    except DemurError as error:
        return _failure(request, service, error, model, cards_only=False)


@router.post("/", dependencies=[needs("predict")])
async def submit(
    request: Request, service: ServiceDependency, model: str | None = None, cards_only: bool = False
) -> HTMLResponse:
    try:
        predictor = _predictor(service, model)
        async with many_images(request) as form:
            policy = str(form.fields.get("policy", "")) or None
            options = PredictionOptions(predictor, policy, include_draws=True)
            uploads = _chosen_images(form)
            reply_memory(options, len(uploads))  # Refuse before any preview is made.
            # These may be refused, so they come before any case is stored.
            previews = await service.workers.run(
                lambda: _previews(predictor, uploads, form.reservation)
            )
            outcomes = await service.pipeline.assess(
                options, uploads, form.reservation, QueueOptions()
            )
            cards = await service.workers.run(
                lambda: _cards(predictor, uploads, previews, outcomes)
            )
    except DemurError as error:
        return _failure(request, service, error, model, cards_only)
    if cards_only:
        return render(request, "cards.html", cards=cards)
    return _page(request, service, predictor, cards, policy)


def _predictor(service: Service, name: str | None) -> Predictor:
    """The named model, the default, or else the first: the page shows which one it uses."""
    store = service.models
    usual = store.default if store.default in store.predictors else next(iter(store.predictors))
    return store.get(name or usual)


def _chosen_images(form: Form) -> list[Upload]:
    if sample := SAMPLES.get(str(form.fields.get("sample"))):
        return [Upload(sample.file, sample.read)]
    if not form.uploads:
        raise OptionError("Choose an image first.", code="file_required")
    return form.uploads


def _previews(
    predictor: Predictor, uploads: Sequence[Upload], reservation: Reservation
) -> list[str]:
    """Empty for a file that cannot be read. The pipeline names the cause."""
    seen_values = math.prod(predictor.bundle.manifest.preprocessing.shape)
    reservation.take(size=len(uploads) * (CARD_BYTES + BYTES_A_SEEN_VALUE * seen_values))

    def preview(upload: Upload) -> str:
        try:
            with reservation.decoding(predictor.limits) as limits:
                return preview_url(upload.read(), predictor, limits)
        except (ImageError, LimitError):
            return ""

    return [preview(upload) for upload in uploads]


def _cards(
    predictor: Predictor,
    uploads: Sequence[Upload],
    previews: Sequence[str],
    outcomes: Sequence[AssessedImage | DemurError],
) -> list[ResultCard | FailureCard]:
    return [
        FailureCard(upload.name, str(outcome))
        if isinstance(outcome, DemurError)
        else result_card(upload.name, preview, outcome.pixels, outcome.assessment, predictor)
        for upload, preview, outcome in zip(uploads, previews, outcomes, strict=True)
    ]


def _failure(
    request: Request, service: Service, error: DemurError, model: str | None, cards_only: bool
) -> HTMLResponse:
    cards, status = [FailureCard(None, str(error))], Problem.from_error(error).status
    if cards_only:
        return render(request, "cards.html", status, cards=cards)
    known = model if model in service.models.predictors else None
    return _page(request, service, _predictor(service, known), cards, status=status)


def _page(
    request: Request,
    service: Service,
    predictor: Predictor,
    cards: Sequence[ResultCard | FailureCard] = (),
    policy: str | None = None,
    status: int = 200,
) -> HTMLResponse:
    return render(
        request,
        "upload.html",
        status,
        model=describe(predictor, request),
        takes_images=predictor.bundle.manifest.takes_images,
        model_names=list(service.models.predictors),
        chosen_policy=policy or predictor.bundle.default_policy,
        max_image_mb=service.settings.max_image_mb,
        samples=SAMPLES,
        cards=cards,
    )
