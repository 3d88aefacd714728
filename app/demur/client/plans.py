"""The plan behind each method of the clients. `exchange` explains what a plan is."""

import io
import json
import math
import os
import time
import uuid
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any, TypedDict
from urllib.parse import quote

import numpy as np
from numpy.typing import ArrayLike
from PIL import ExifTags
from pydantic import BaseModel, RootModel

from demur.client.exchange import Call, Plan, Problem, exchange, fetch
from demur.core.errors import DemurError, LimitError, OptionError, ServiceError
from demur.core.tags import GivenTags, read_part, single_tags
from demur.images import ImageInput, ImageLimits, decode
from demur.images.decoded import DeepPixels
from demur.images.reader import read_file
from demur.review.schemas import (
    AnswerList,
    Case,
    CaseList,
    Erasure,
    RecordedAnswer,
    RecordedLabel,
    State,
)
from demur.tasks import AnyAssessment, TruthOptions
from demur.tasks.task import Outcome

IMAGES_PER_REQUEST = 32
BYTES_PER_REQUEST = 32_000_000
CASES_PER_PAGE = 500
FIRST_POLL_SECONDS = 0.25
LONGEST_POLL_SECONDS = 5

Outcomes = list[AnyAssessment | DemurError]
ScoresInput = Mapping[Any, float] | ArrayLike


@dataclass(frozen=True)
class File:
    name: str
    content: bytes


class Options(TypedDict, total=False):
    """The query of `/v1/predict`."""

    model: str | None
    policy: str | None
    samples: int | None
    include: str | Sequence[str]
    include_draws: bool
    group: str | None
    tags: GivenTags
    queue: bool


class LabelOptions(TruthOptions, total=False):
    """The fields of `/v1/labels` besides the label."""

    id: str
    reference: str
    model: str
    group: str
    tags: GivenTags
    outcome: Outcome
    note: str


class AnswerFilters(TypedDict, total=False):
    """The query of `/v1/answers`."""

    state: State
    audit: bool
    model: str
    reference: str
    group: str
    tags: GivenTags
    since: datetime | str
    until: datetime | str


class _Reply(RootModel[AnyAssessment]):
    pass


class _Item(BaseModel):
    result: AnyAssessment | None = None
    error: Problem | None = None


class _Batch(BaseModel):
    results: list[_Item]


class _Model(BaseModel):
    name: str
    task: str
    classes: tuple[str, ...]


class _Models(BaseModel):
    default: str | None
    models: list[_Model]


@dataclass(frozen=True)
class _Part:
    index: int
    file: File
    reference: str


@dataclass(frozen=True)
class Plans:
    retry_seconds: float

    def predict(
        self, image: ImageInput, reference: str | None, key: str | None, options: Options
    ) -> Plan[AnyAssessment]:
        call = _upload("/v1/predict", [_Part(0, as_file(image), reference or "")], options, key)
        return (yield from exchange(call, _Reply, self.retry_seconds)).root

    def predict_study(
        self, images: Iterable[ImageInput], reference: str | None, key: str | None, options: Options
    ) -> Plan[AnyAssessment]:
        if isinstance(images, str | bytes):
            raise OptionError("predict_study takes a list of images; predict takes one.")
        parts = [_Part(index, as_file(image), "") for index, image in enumerate(images)]
        if not parts:
            raise OptionError("A study needs at least one image.", code="file_required")
        call = _upload("/v1/predict/study", parts, options, key)
        del call.options["data"]
        call.options["params"]["reference"] = reference or ""
        return (yield from exchange(call, _Reply, self.retry_seconds)).root

    def assess(
        self,
        scores: ScoresInput,
        classes: Sequence[str] | None,
        image: ImageInput | None,
        reference: str | None,
        key: str | None,
        options: Options,
    ) -> Plan[AnyAssessment]:
        parts = [] if image is None else [_Part(0, as_file(image), "")]
        call = _upload("/v1/assess", parts, options, key)
        call.options["files"].append(("scores", (None, _scores_json(scores, classes))))
        call.options["data"] = {"reference": reference or ""}
        return (yield from exchange(call, _Reply, self.retry_seconds)).root

    def predict_many(
        self, images: Iterable[ImageInput], references: Sequence[str] | None, options: Options
    ) -> Plan[Outcomes]:
        if isinstance(images, str | bytes):
            raise OptionError("predict_many takes a list of images; predict takes one.")
        images = list(images)
        if references is not None and len(references) != len(images):
            raise OptionError(f"There are {len(references)} references for {len(images)} images.")
        outcomes: dict[int, AnyAssessment | DemurError] = {}
        parts: list[_Part] = []
        try:
            for index, image in enumerate(images):
                try:
                    reference = references[index] if references else ""
                    parts.append(_Part(index, as_file(image), reference))
                except DemurError as error:
                    outcomes[index] = error.detached()
                size = sum(len(part.file.content) for part in parts)
                if len(parts) == IMAGES_PER_REQUEST or size >= BYTES_PER_REQUEST:
                    yield from self._send(parts, options, outcomes)
                    parts = []
            yield from self._send(parts, options, outcomes)
        except DemurError as error:
            # Raising now would hide the cases that earlier requests have queued.
            if all(isinstance(outcome, DemurError) for outcome in outcomes.values()):
                raise
            outcomes = dict.fromkeys(range(len(images)), error.detached()) | outcomes
        return [outcomes[index] for index in range(len(images))]

    def _send(
        self, parts: list[_Part], options: Options, outcomes: dict[int, AnyAssessment | DemurError]
    ) -> Plan[None]:
        if not parts:
            return
        try:
            call = _upload("/v1/predict/batch", parts, options, None)
            batch = yield from exchange(call, _Batch, self.retry_seconds)
        except LimitError as error:
            if len(parts) == 1:
                outcomes[parts[0].index] = error.detached()
                return
            # The service's limits are below the defaults, so send each half by itself.
            yield from self._send(parts[: len(parts) // 2], options, outcomes)
            yield from self._send(parts[len(parts) // 2 :], options, outcomes)
            return
        found = [item.error.error() if item.error else item.result for item in batch.results]
        answers = [answer for answer in found if answer is not None]
        if len(answers) != len(parts):
            raise ServiceError("The reply lacks some images.", code="unexpected_reply")
        outcomes.update(zip((part.index for part in parts), answers, strict=True))

    def model(self, model: str | None) -> Plan[_Model]:
        if not model:
            store = yield from exchange(Call("GET", "/v1/models"), _Models, self.retry_seconds)
            model = store.default
            if not model:
                names = ", ".join(each.name for each in store.models)
                raise OptionError(f"Name a model: one of {names}.", code="model_required")
        call = Call("GET", f"/v1/models/{quote(model, safe='')}")
        return (yield from exchange(call, _Model, self.retry_seconds))

    def case(self, case: str) -> Plan[Case]:
        if not case:
            raise OptionError("There is no case to look up: the image was not queued.")
        return exchange(Call("GET", f"/v1/cases/{quote(case, safe='')}"), Case, self.retry_seconds)

    def changed_cases(self, seconds: float) -> Plan[list[Case]]:
        found, started = [], time.monotonic()
        query: dict[str, Any] = {"limit": CASES_PER_PAGE}
        while True:
            query["changed_within"] = seconds + time.monotonic() - started
            call = Call("GET", "/v1/cases", {"params": query})
            page = yield from exchange(call, CaseList, self.retry_seconds)
            found += page.items
            if page.next is None:
                return found
            query["cursor"] = page.next

    def mask(self, case: str) -> Plan[bytes]:
        call = Call("GET", f"/v1/cases/{quote(case, safe='')}/mask")
        return (yield from fetch(call, self.retry_seconds)).content

    def label(self, label: str | None, options: LabelOptions) -> Plan[RecordedLabel]:
        call = Call("POST", "/v1/labels", {"json": _with_tag_list({"label": label, **options})})
        return exchange(call, RecordedLabel, self.retry_seconds)

    def answer(self, answer: str) -> Plan[RecordedAnswer]:
        call = Call("GET", f"/v1/answers/{_segment(answer)}")
        return exchange(call, RecordedAnswer, self.retry_seconds)

    def answers(self, filters: AnswerFilters, cursor: str | None) -> Plan[AnswerList]:
        query = {"cursor": cursor, "limit": CASES_PER_PAGE, **filters}
        given = {name: value for name, value in query.items() if value is not None}
        call = Call("GET", "/v1/answers", {"params": _with_tag_list(given)})
        return exchange(call, AnswerList, self.retry_seconds)

    def erase(self, group: str | None, reference: str | None, tags: GivenTags) -> Plan[Erasure]:
        if "" in (group, reference) or not (group or reference):
            raise OptionError("Give a group or a reference to erase, and no empty one.")
        query = _with_tag_list({"tags": tags})
        if reference:
            query |= {"reference": reference} | ({"group": group} if group else {})
        path = "/v1/answers" if reference else f"/v1/groups/{_segment(str(group))}"
        return exchange(Call("DELETE", path, {"params": query}), Erasure, self.retry_seconds)

    def wait_for_verdict(self, case: str, timeout: float | None) -> Plan[Case]:
        started, pause = time.monotonic(), FIRST_POLL_SECONDS
        while True:
            found = yield from self.case(case)
            if found.state == "closed":
                return found
            left = pause if timeout is None else started + timeout - time.monotonic()
            if left <= 0:
                raise ServiceError(f"Case {case} is still {found.state}.", code="no_verdict")
            yield min(pause, left)
            pause = min(1.5 * pause, LONGEST_POLL_SECONDS)


def _segment(name: str) -> str:
    """The name as one part of a path, even if it has a slash or is only dots."""
    return quote(name, safe="").replace(".", "%2E")


def _with_tag_list(options: dict[str, Any]) -> dict[str, Any]:
    """The options with `tags` as the service takes them."""
    tags = single_tags([read_part(options.pop("tags", None))])
    return options | {"tag": tags} if tags else options


def _scores_json(scores: ScoresInput, classes: Sequence[str] | None) -> bytes:
    """The body of `/v1/assess`. The service checks that the numbers are probabilities."""
    if isinstance(scores, int | float | np.number) and classes is None:
        return json.dumps({"anomaly_score": float(scores)}).encode()
    if isinstance(scores, Mapping) == (classes is not None):
        raise OptionError("Give a mapping from class to probability, or an array with classes=.")
    if isinstance(scores, Mapping):
        classes, scores = list(scores), list(scores.values())
    names = [] if classes is None else [str(name) for name in classes]
    try:
        values = np.asarray(scores, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise OptionError(f"The scores are not numbers: {error}.", code="invalid_scores") from None
    if values.ndim not in (1, 2) or values.shape[-1] != len(names):
        raise OptionError(
            f"The scores have the shape {values.shape}, not ({len(names)},) or (T, {len(names)}).",
            code="invalid_scores",
        )
    if values.ndim == 2:
        return json.dumps({"draws": {"classes": names, "values": values.tolist()}}).encode()
    return json.dumps({"probabilities": dict(zip(names, values.tolist(), strict=True))}).encode()


def _upload(path: str, parts: Sequence[_Part], options: Options, key: str | None) -> Call:
    unknown = options.keys() - Options.__optional_keys__
    if unknown:
        raise TypeError(f"unexpected keyword argument '{min(unknown)}'")
    if key and not (key.isascii() and key.isprintable() and key == key.strip()):
        raise OptionError("An idempotency key must be printable ASCII, with no space at its ends.")
    query: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
    include = query.pop("include", ())
    extras = [include] if isinstance(include, str) else [*include]
    if query.pop("include_draws", False):
        extras.append("draws")
    if extras:
        query["include"] = ",".join(extras)
    request = {
        "params": _with_tag_list(query),
        # Made once, so that every retry carries the same one.
        "headers": {"Idempotency-Key": key or uuid.uuid4().hex},
        "files": [("file", (part.file.name, part.file.content)) for part in parts],
        "data": {"reference": [part.reference for part in parts]},
    }
    return Call("POST", path, request)


def as_file(image: ImageInput) -> File:
    """Turn a path, bytes, a Pillow image or an array into a file to upload."""
    if isinstance(image, bytes):
        return File("image", image)
    if isinstance(image, str | os.PathLike):
        path = Path(image)
        name = path.name.encode(errors="backslashreplace").decode()
        # The limits are the service's to apply.
        return File(name, read_file(path, ImageLimits(megabytes=math.inf)))
    # TIFF and PNG are lossless, so the service sees the pixels that a local model would.
    decoded, buffer = decode(image), io.BytesIO()
    if isinstance(decoded.content, DeepPixels):
        import tifffile  # slow to import

        array = np.asarray(image)
        array = array[..., 0] if array.shape[2:] == (1,) else array
        channels = 1 if array.ndim == 2 else array.shape[2]
        tifffile.imwrite(
            buffer,
            array,
            photometric="rgb" if channels > 2 else "minisblack",
            planarconfig="contig" if channels > 1 else None,
            extrasamples=("unassalpha",) if channels in (2, 4) else None,
            extratags=[(ExifTags.Base.Orientation, "H", 1, decoded.orientation, True)],
        )
        return File("image.tiff", buffer.getvalue())
    picture = decoded.picture(None).image
    picture.save(buffer, "PNG", compress_level=1, icc_profile=None)
    return File("image.png", buffer.getvalue())
