"""`/v1/models`: what is served, on which device, under which policies."""

import asyncio
import html
import re
from urllib.parse import quote

from fastapi import APIRouter, Request
from fastapi.responses import HTMLResponse, Response
from pydantic import BaseModel, Field

from demur.bundles.bundle import Bundle
from demur.bundles.manifest import REPORT
from demur.core.assessment import Guarantee
from demur.core.errors import NotFoundError
from demur.core.policy import Policy
from demur.core.tags import narrowed, tags_of
from demur.http.dependencies import ServiceDependency, caller_of, limit_of
from demur.http.limits import within_limit
from demur.http.problems import Problem, problem_responses
from demur.images import Preprocessing
from demur.models.predictor import Predictor
from demur.runtime.inputs import ScoresInput
from demur.tasks import TaskName

router = APIRouter(
    prefix="/v1/models", tags=["Models"], responses=problem_responses(401, 404, 422, 503)
)

# Anyone may have written a bundle's report, so its scripts get no access to the service's origin.
REPORT_POLICY = (
    "sandbox allow-scripts; default-src 'none'; img-src data:; "
    "style-src 'unsafe-inline'; script-src 'unsafe-inline'"
)
FIGURE = re.compile(rb"<figure\b.*?</figure>", re.DOTALL)
# A report's plots are all SVG.
PICTURE_OF_DATA = re.compile(rb'src="data:image/(?!svg)')
CASE_NAME = re.compile(rb"case [0-9a-f]{32}")


class PartDescription(BaseModel):
    tags: dict[str, str] = Field(examples=[{"site": "north"}])
    threshold: float | None = Field(examples=[0.31])


class PolicyDescription(BaseModel):
    version: str = Field(examples=["b81d02c4"])
    rule: str = Field(examples=["risk"])
    description: str = Field(examples=["With 95% confidence, at most 2% of accepted images ..."])
    score: str = Field(examples=["predictive_entropy"])
    threshold: float | None = Field(description="Null if it refers everything.", examples=[0.38])
    checks_unfamiliar: bool
    always_refer: tuple[str, ...] = Field(examples=[[]])
    guarantee: Guarantee | None
    tags: tuple[str, ...] = Field(description="The names that it is certified by.", examples=[[]])
    parts: list[PartDescription] = Field(
        description="The tags that are certified. Others start held, and can earn `threshold`."
    )


class ModelDescription(BaseModel):
    name: str = Field(examples=["cifar10"])
    version: str = Field(examples=["3f9c1a7e"])
    task: TaskName
    classes: tuple[str, ...] = Field(
        description="Empty for regression.", examples=[["airplane", "automobile", "bird"]]
    )
    error_limit: float | None = Field(
        description="What makes an answer wrong: a mask's Dice below it, or a value off by more. "
        "Null for classification.",
        examples=[None],
    )
    input: Preprocessing | ScoresInput
    samples: int = Field(examples=[100])
    provider: str = Field(description="What runs the model.", examples=["CPUExecutionProvider"])
    default_policy: str = Field(examples=["risk-2"])
    policies: dict[str, PolicyDescription]
    held: bool = Field(description="While it is, no policy's guarantee is given.")
    report: str | None = Field(description="Its path.", examples=["/v1/models/cifar10/report"])


class ModelList(BaseModel):
    default: str | None = Field(examples=["cifar10"])
    models: list[ModelDescription]
    unavailable: dict[str, Problem] = Field(
        description="Damaged bundles. If the name is also in `models`, the older version serves.",
        examples=[{}],
    )


def _seen_within(policy: Policy, limit: str) -> Policy:
    """Without the parts that no image with the limit's tags can be in."""
    names, own = tags_of(limit), narrowed(limit, policy.tags)
    parts = {part: rule for part, rule in policy.parts.items() if narrowed(part, names) == own}
    return policy.model_copy(update={"parts": parts})


def describe(predictor: Predictor, request: Request) -> ModelDescription:
    bundle, manifest = predictor.bundle, predictor.bundle.manifest
    report = f"{request.scope.get('root_path', '')}/v1/models/{quote(bundle.name)}/report"
    limit = limit_of(request)
    policies = {name: _seen_within(policy, limit) for name, policy in bundle.policies.items()}
    return ModelDescription(
        name=bundle.name,
        version=bundle.version,
        task=manifest.task,
        classes=manifest.classes,
        error_limit=manifest.error_limit,
        input=predictor.input.describe(),
        samples=manifest.samples,
        provider=predictor.source.provider,
        default_policy=bundle.default_policy,
        policies={
            name: PolicyDescription(
                version=bundle.policy_versions[name],
                rule=policy.rule,
                description=policy.describe(),
                score=policy.score,
                threshold=policy.threshold,
                checks_unfamiliar=policy.unfamiliar_above is not None,
                always_refer=policy.always_refer,
                guarantee=policy.guarantee if policy.certified else None,
                tags=policy.tags,
                parts=[
                    PartDescription(tags=tags_of(part), threshold=own.thresholds[policy.score])
                    for part, own in policy.parts.items()
                ],
            )
            for name, policy in policies.items()
        },
        held=request.app.state.service.review.guards.is_held(bundle, limit),
        # It has the images and the figures of every site.
        report=report if not limit and (bundle.folder / REPORT).is_file() else None,
    )


@router.get("", summary="List the models")
@within_limit
async def list_models(request: Request, service: ServiceDependency) -> ModelList:
    store = service.models
    return ModelList(
        default=store.default,
        models=[describe(predictor, request) for predictor in store.predictors.values()],
        unavailable={name: Problem.from_error(error) for name, error in store.failures.items()},
    )


@router.get("/{name}", summary="Describe one model")
@within_limit
async def get_model(name: str, request: Request, service: ServiceDependency) -> ModelDescription:
    return describe(service.models.get(name), request)


@router.get("/{name}/report", summary="Read a model's evaluation", response_class=HTMLResponse)
async def get_report(name: str, request: Request, service: ServiceDependency) -> Response:
    return await report_of(service.models.get(name).bundle, request, f"/?model={quote(name)}")


async def report_of(bundle: Bundle, request: Request, way_back: str) -> Response:
    path = bundle.folder / REPORT
    if not path.is_file():
        raise NotFoundError(f"Model '{bundle.name}' has no report.", code="no_report")
    headers = {"Content-Security-Policy": REPORT_POLICY}
    page = await asyncio.to_thread(path.read_bytes)
    page = _without_pictures(page, may_see_images=caller_of(request).may("review"))
    # The file also stands alone, so only a browser that came from the service gets a way back.
    if "text/html" in request.headers.get("accept", ""):
        home = html.escape(request.scope.get("root_path", "") + way_back)
        link = f'<p><a href="{home}">&larr; Back to Demur</a></p>'.encode()
        page = re.sub(rb"<main[^>]*>", lambda main: main[0] + link, page, count=1)
    return HTMLResponse(page, headers=headers)


def _without_pictures(report: bytes, *, may_see_images: bool) -> bytes:
    """Nobody sees a case in a report, since it may have been deleted. Release 2 put them there."""

    def shown(figure: re.Match[bytes]) -> bytes:
        is_hidden = not may_see_images or CASE_NAME.search(figure[0])
        return b"" if is_hidden and PICTURE_OF_DATA.search(figure[0]) else figure[0]

    return FIGURE.sub(shown, report)
