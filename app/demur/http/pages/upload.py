"""`/`: the upload page. Its script posts one image at a time; without it, the form posts all."""

import base64
import math
import secrets
from collections.abc import Container, Sequence
from dataclasses import dataclass, replace

from fastapi import APIRouter, Request
from fastapi.responses import HTMLResponse, RedirectResponse, Response

from demur.core.errors import DemurError, ImageError, LimitError, OptionError
from demur.core.tags import enclosing, single_tags, tags_of
from demur.http.bodies import Form, many_images
from demur.http.dependencies import ServiceDependency, caller_of, limit_of, needs, part_for
from demur.http.limits import within_limit
from demur.http.pages.result_card import (
    CSV_COLUMNS,
    FailureCard,
    Preview,
    ResultCard,
    make_preview,
    result_card,
)
from demur.http.problems import Problem
from demur.http.rendering import STATIC, render
from demur.http.routes.models import describe
from demur.images.heatmaps import colour_heatmaps
from demur.models.predictor import Predictor
from demur.serving.capacity import Reservation
from demur.serving.reply_size import ReplySize
from demur.serving.request import Answered, Outcomes, PredictionRequest, Upload, digest
from demur.serving.service import Service

# The memory for a card's share of the page, beside that for the picture that the model saw.
CARD_BYTES = 1_500_000
BYTES_A_SEEN_VALUE = 6

router = APIRouter(include_in_schema=False)


@dataclass(frozen=True)
class Sample:
    """A picture to try."""

    file: str
    title: str
    credit: str
    # The shipped model that it is meant for, whichever model's page shows it.
    model: str | None = None

    def read(self) -> bytes:
        return (STATIC / "samples" / self.file).read_bytes()


# The photographs are reduced copies of those in scikit-image's data folder.
SAMPLES = {
    "cat": Sample("cat.jpg", "Cat", "Stefan van der Walt, CC0"),
    "horse": Sample("horse.jpg", "Horse", "Andreas Preuss, CC0"),
    "rocket": Sample("rocket.jpg", "Rocket", "SpaceX, public domain"),
    "coffee": Sample("coffee.jpg", "Coffee", "Rachel Michetti, CC0"),
    "nuclei": Sample("nuclei.jpg", "Nuclei", "Caicedo et al., 2019 (BBBC038), CC0", model="nuclei"),
}


def samples_for(model: str, served: Container[str]) -> dict[str, Sample]:
    """A model's own samples, or else all those that some served model can take."""
    own = {key: sample for key, sample in SAMPLES.items() if sample.model == model}
    return own or {
        key: sample for key, sample in SAMPLES.items() if not sample.model or sample.model in served
    }


@router.get("/")
@within_limit
async def show(
    request: Request,
    service: ServiceDependency,
    model: str | None = None,
    policy: str | None = None,
) -> Response:
    if not caller_of(request).may("predict"):
        return RedirectResponse(f"{request.scope.get('root_path', '')}/review", 303)
    try:
        return _page(request, service, _predictor(service, model), policy=policy)
    except DemurError as error:
        return _failure(request, service, error, model, policy, cards_only=False)


@router.post("/", dependencies=[needs("predict")])
@within_limit
async def submit(
    request: Request, service: ServiceDependency, model: str | None = None, cards_only: bool = False
) -> HTMLResponse:
    policy, part = None, ""
    try:
        shown = _predictor(service, model)
        async with many_images(request) as form:
            policy = str(form.fields.get("policy", "")) or None
            part = part_for(request, [str(tag).strip() for tag in form.fields.getlist("tag")])
            sample = SAMPLES.get(str(form.fields.get("sample")))
            # A sample may be meant for another model, which then decides by its own default.
            predictor = service.models.get(sample.model) if sample and sample.model else shown
            include = frozenset(predictor.task.for_page)
            rule, _ = predictor.bundle.policy(policy if predictor is shown else None)
            uploads = [Upload(sample.file, sample.read)] if sample else form.uploads
            if not uploads:
                raise OptionError("Choose an image first.", code="file_required")
            asked = PredictionRequest(
                uploads=uploads,
                model=predictor.name,
                version=predictor.bundle.version,
                policy=rule,
                include=include,
                part=part,
                # A sample is no part of the user's traffic: it is neither queued nor counted.
                queue=not sample,
                return_inputs=True,
            )
            ReplySize(predictor, asked).memory(len(uploads))  # Refuse before any preview is made.
            # These may be refused, so they come before any case is stored.
            previews = await service.workers.run(
                lambda: _previews(predictor, uploads, form.reservation)
            )
            ids = await service.workers.run(
                lambda: [_result_id(predictor, rule, part, upload) for upload in uploads]
            )
            if sample:
                outcomes = await service.pipeline.answer(asked, form.reservation)
            else:
                # An answer from before a hold must not be shown again as accepted.
                sent = [*ids, service.review.guards.course(predictor.bundle, rule, part).is_held]
                outcomes = await _queue_once(service, caller_of(request).name, asked, form, sent)
            if form.fields.get("heatmap"):
                # Apart from the request, so that a file sent again for its map is still a retry.
                previews = [
                    await _with_heatmap(service, predictor, preview, outcome, form.reservation)
                    for preview, outcome in zip(previews, outcomes, strict=True)
                ]
            cards = await service.workers.run(
                lambda: _cards(predictor, ids, uploads, previews, outcomes)
            )
    except DemurError as error:
        return _failure(request, service, error, model, policy, cards_only)
    if cards_only:
        return render(request, "results.html", cards=cards, is_sample=bool(sample))
    return _page(request, service, shown, cards, policy, is_sample=bool(sample), part=part)


def _predictor(service: Service, name: str | None) -> Predictor:
    """The named model, the default, or else the first: the page shows which one it uses."""
    store = service.models
    usual = store.default if store.default in store.predictors else next(iter(store.predictors))
    return store.get(name or usual)


def _result_id(predictor: Predictor, policy: str, part: str, upload: Upload) -> str:
    """The same for the same file, model, policy and tags, so that the page gives them one row."""
    rule = [predictor.name, policy, predictor.bundle.policy_versions[policy], part]
    return digest([rule, upload.name, upload.content_hash()])


async def _queue_once(
    service: Service, caller: str, asked: PredictionRequest, form: Form, sent: object
) -> Outcomes:
    """The same files from the same visit to the page are a retry, as after a reload.

    A retry gets its first cases back. If one has been deleted, the files are queued again.
    """
    visit, key = str(form.fields.get("visit", "")), sent
    while True:
        retry_key = (caller, digest([visit, key])) if visit else None
        with_key = replace(asked, uploads=form.uploads, retry_key=retry_key)
        try:
            return await service.pipeline.answer(with_key, form.reservation)
        except OptionError as error:
            if error.code != "answer_erased":
                raise
        key = digest(key)


def _previews(
    predictor: Predictor, uploads: Sequence[Upload], reservation: Reservation
) -> list[Preview]:
    """Empty for a file that cannot be read. The pipeline names the cause."""
    seen_values = math.prod(predictor.bundle.manifest.preprocessing.shape)
    reservation.take(size=len(uploads) * (CARD_BYTES + BYTES_A_SEEN_VALUE * seen_values))

    def preview(upload: Upload) -> Preview:
        try:
            with reservation.decoding(predictor.limits) as limits:
                return make_preview(upload.read(), predictor, limits)
        except (ImageError, LimitError):
            return Preview()

    return [preview(upload) for upload in uploads]


async def _with_heatmap(
    service: Service,
    predictor: Predictor,
    preview: Preview,
    outcome: Answered | DemurError,
    reservation: Reservation,
) -> Preview:
    if isinstance(outcome, DemurError) or outcome.input is None:
        return preview
    reply, side = outcome.assessment, predictor.task.preview_side
    heatmap = await service.pipeline.heatmap(predictor, reply, outcome.input, side, reservation)
    file = await service.workers.run(lambda: colour_heatmaps([heatmap], side))
    return replace(preview, heatmap=f"data:image/png;base64,{base64.b64encode(file).decode()}")


def _cards(
    predictor: Predictor,
    ids: Sequence[str],
    uploads: Sequence[Upload],
    previews: Sequence[Preview],
    outcomes: Outcomes,
) -> list[ResultCard | FailureCard]:
    cards: list[ResultCard | FailureCard] = []
    for id, upload, preview, outcome in zip(ids, uploads, previews, outcomes, strict=True):
        if isinstance(outcome, DemurError):
            cards.append(FailureCard(upload.name, str(outcome), id))
        else:
            seen, assessment = outcome.input, outcome.assessment
            assert seen is not None
            cards.append(result_card(id, upload.name, preview, seen, assessment, predictor))
    return cards


def _failure(
    request: Request,
    service: Service,
    error: DemurError,
    model: str | None,
    policy: str | None,
    cards_only: bool,
) -> HTMLResponse:
    cards, status = [FailureCard(None, str(error))], Problem.from_error(error).status
    if cards_only:
        return render(request, "results.html", status, cards=cards, is_sample=False)
    known = model if model in service.models.predictors else None
    return _page(request, service, _predictor(service, known), cards, policy, status)


def _page(
    request: Request,
    service: Service,
    predictor: Predictor,
    cards: Sequence[ResultCard | FailureCard] = (),
    policy: str | None = None,
    status: int = 200,
    is_sample: bool = False,
    part: str = "",
) -> HTMLResponse:
    known, policies = policy in predictor.bundle.policies, predictor.bundle.policies.values()
    parts = service.review.guards.parts_of(predictor.name).union(*(each.parts for each in policies))
    limit = limit_of(request)
    parts = {each for each in parts if limit in enclosing(each)}
    # The tags that the caller is limited to are added to every upload, and so need no field.
    names = set(predictor.bundle.tag_names).union(*map(tags_of, parts)) - tags_of(limit).keys()
    return render(
        request,
        "upload.html",
        status,
        model=describe(predictor, request),
        takes_images=predictor.input.kind == "images",
        model_names=list(service.models.predictors),
        chosen_policy=policy if known else None,
        missing_policy=None if known else policy,
        tag_names=sorted(names),
        known_tags=single_tags(parts),
        chosen_tags=tags_of(part),
        visit=secrets.token_hex(16),
        max_image_mb=service.settings.max_image_mb,
        samples=samples_for(predictor.name, service.models.predictors),
        cards=cards,
        is_sample=is_sample,
        csv_columns=CSV_COLUMNS,
    )
