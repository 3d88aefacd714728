"""Reading a request's body within the limits on its size and speed, and the images in it."""

import asyncio
import sys
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Coroutine, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, field, replace
from tempfile import SpooledTemporaryFile
from typing import Any, BinaryIO, cast

from fastapi import Request, Response
from fastapi.routing import APIRoute
from starlette.datastructures import FormData, UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import ClientDisconnect
from starlette.types import Message

from demur.core.errors import DemurError, LimitError, OptionError
from demur.core.text import checked_tag, file_name
from demur.http.dependencies import refuse_unknown, reservation_of, service_of
from demur.images import ImageLimits
from demur.serving.capacity import Reservation
from demur.serving.request import Upload

# Room for the boundaries and headers around one image of the largest size.
FORM_OVERHEAD = 64 * 1024
SMALL_BODY = 128 * 1024
# Room for the mask of the largest image, as a browser writes it.
LARGEST_VERDICT = 32_000_000
# Room for 100 draws of 1,000 classes.
LARGEST_SCORES = 4_000_000
# An upload that falls too far behind this rate is refused, or it could hold memory for ever.
SLOWEST_BYTES_A_SECOND = 8_000


@dataclass(frozen=True)
class Form:
    uploads: list[Upload]
    reservation: Reservation
    fields: FormData = field(default_factory=FormData)


class _WholeFormParser(MultiPartParser):
    """Starlette takes a form that lacks its end for a shorter one, which would lose images."""

    ended = False

    def on_end(self) -> None:
        self.ended = True

    async def parse(self) -> FormData:
        fields = await super().parse()
        if not self.ended:
            for file in self._files_to_close_on_error:
                file.close()
            raise MultiPartException("It is cut short.")
        return fields


@asynccontextmanager
async def one_image(request: Request) -> AsyncIterator[Form]:
    """The multipart field `file`, or else the body itself, whatever its content type claims."""
    limits, multipart = (
        ImageLimits.from_settings(service_of(request).settings),
        _is_multipart(request),
    )

    def check(size: int) -> None:
        limits.check_bytes(size - FORM_OVERHEAD if multipart else size)

    reservation = reservation_of(request)
    body = _body(request, reservation, check)
    if multipart:
        message = "Send one file here, or many to /v1/predict/batch."
        async with _form(request, body, 1, OptionError(message, code="too_many_images")) as form:
            yield form
        return
    # Kept in a file like a form's parts, since large uploads in chunks fragment the heap.
    with SpooledTemporaryFile(MultiPartParser.spool_max_size) as spool:
        file = UploadFile(cast(BinaryIO, spool), size=0)
        with _naming_disk_errors():
            async for chunk in body:
                await file.write(chunk)
        yield Form([_upload(file, limits)], reservation)


@asynccontextmanager
async def many_images(request: Request) -> AsyncIterator[Form]:
    if not _is_multipart(request):
        raise OptionError("Send multipart/form-data with 'file' parts.", code="file_required")
    most = service_of(request).settings.max_batch_images
    too_many = LimitError(f"A request may hold {most} images at most.", code="too_many_images")
    async with _form(request, _body(request, reservation_of(request)), most, too_many) as form:
        yield form


@asynccontextmanager
async def scores_and_image(request: Request) -> AsyncIterator[tuple[bytes, Form]]:
    """The multipart field `scores` and a form with at most one image, or else the body itself."""
    limits, reservation = (
        ImageLimits.from_settings(service_of(request).settings),
        reservation_of(request),
    )
    message = f"The scores are larger than the limit of {LARGEST_SCORES / 1e6:g} MB."

    def check_scores(size: int) -> None:
        if size > LARGEST_SCORES:
            raise LimitError(message, code="request_too_large")

    if not _is_multipart(request):
        chunks = [chunk async for chunk in _body(request, reservation, check_scores)]
        yield b"".join(chunks), Form([], reservation)
        return
    spare = LARGEST_SCORES + FORM_OVERHEAD
    body = _body(request, reservation, lambda size: limits.check_bytes(size - spare))
    too_many = OptionError("Send one file, beside its scores.", code="too_many_images")
    # The scores may come as a file too. Their size is checked here, for the clearer error.
    async with _form(request, body, 2, too_many, sys.maxsize) as form:
        parts = form.fields.getlist("scores")
        if len(form.uploads) > 1:
            raise too_many
        if len(parts) != 1:
            raise OptionError("Send the JSON in one field named 'scores'.", code="scores_required")
        refuse_unknown("form field", form.fields, ("file", "reference", "scores"))
        (part,) = parts
        text = part.encode() if isinstance(part, str) else await part.read(LARGEST_SCORES + 1)
        check_scores(len(text))
        yield text, form


async def whole_body(request: Request) -> bytes:
    return b"".join([chunk async for chunk in _body(request, reservation_of(request))])


async def small_body(request: Request) -> bytes:
    """For the routes that take no image."""

    def check(size: int) -> None:
        if size > SMALL_BODY:
            raise LimitError(
                f"The request is larger than {SMALL_BODY // 1024} KB.", code="request_too_large"
            )

    return b"".join([chunk async for chunk in _body(request, None, check)])


async def verdict_body(request: Request) -> bytes:
    """Only a mask is large enough to count in the backlog, so other verdicts outlast overload."""
    reservation = reservation_of(request)

    def check(size: int) -> None:
        if size > LARGEST_VERDICT:
            message = f"The request is larger than {LARGEST_VERDICT / 1e6:g} MB."
            raise LimitError(message, code="request_too_large")
        if size > max(SMALL_BODY, reservation.size):
            reservation.take(size=size - reservation.size)

    return b"".join([chunk async for chunk in _body(request, None, check)])


def require_images(form: Form) -> list[Upload]:
    """Return a form's images with their references. It may hold nothing else."""
    if not form.uploads:
        raise OptionError(
            "The request holds no image: send it as a file in the field 'file'.",
            code="file_required",
        )
    refuse_unknown("form field", form.fields, ("file", "reference"))
    parts = form.fields.getlist("reference")
    if not parts:
        return form.uploads
    if len(parts) != len(form.uploads):
        raise OptionError(
            "Send one 'reference' part for each file, or none: "
            f"got {len(parts)} for {len(form.uploads)}.",
            code="references_do_not_match",
        )
    return [
        replace(upload, reference=checked_tag(part, "reference"))
        for upload, part in zip(form.uploads, parts, strict=True)
    ]


def _is_multipart(request: Request) -> bool:
    return request.headers.get("content-type", "").lower().startswith("multipart/form-data")


async def _body(
    request: Request, reservation: Reservation | None, check: Callable[[int], None] | None = None
) -> AsyncGenerator[bytes]:
    """The body's chunks. Its declared length is checked first, and its real one as it comes."""
    settings, chunks = service_of(request).settings, request.stream()

    def check_size(size: int) -> None:
        if check:
            check(size)
        if reservation and size > settings.max_request_mb * 1e6:
            message = f"The request is larger than the limit of {settings.max_request_mb:g} MB."
            raise LimitError(message, code="request_too_large")

    if reservation:
        service_of(request).backlog.refuse_if_full()
    declared = request.headers.get("content-length", "")
    if declared.isdecimal():
        check_size(int(declared))
    patience, received, started = settings.max_stall_seconds, 0, time.perf_counter()
    try:
        while True:
            asked = time.perf_counter()
            async with asyncio.timeout(patience):
                chunk = await anext(chunks)
            if not chunk:
                break
            earned = len(chunk) / SLOWEST_BYTES_A_SECOND - (time.perf_counter() - asked)
            patience = min(settings.max_stall_seconds, patience + earned)
            received += len(chunk)
            check_size(received)
            if reservation:
                reservation.take(size=len(chunk))
            yield chunk
    except ClientDisconnect:
        raise DemurError("The upload was cut off.", code="malformed_request") from None
    except TimeoutError:
        raise DemurError("The upload stalled or was too slow.", code="upload_too_slow") from None
    finally:
        await chunks.aclose()
    if reservation:
        service_of(request).metrics.stage("upload", started)


@asynccontextmanager
async def _form(
    request: Request,
    body: AsyncGenerator[bytes],
    most_files: int,
    too_many: DemurError,
    largest_field: int = FORM_OVERHEAD,
) -> AsyncIterator[Form]:
    parser = _WholeFormParser(
        request.headers,
        body,
        max_files=most_files,
        max_fields=most_files + 16,
        max_part_size=largest_field,
    )
    try:
        with _naming_disk_errors():
            fields = await parser.parse()
    except MultiPartException as error:
        if error.message.startswith("Too many files"):
            raise too_many from None
        raise DemurError(
            f"The form cannot be read: {error.message}", code="malformed_request"
        ) from None
    try:
        parts = fields.getlist("file")
        files = [part for part in parts if isinstance(part, UploadFile)]
        if any(isinstance(part, str) and part for part in parts):
            # Skipping it would shift every later result of a batch.
            raise OptionError(
                "A 'file' part is text, not a file: give it a file name (in curl, file=@PATH).",
                code="file_required",
            )
        # A browser sends one empty, nameless part when nothing was picked.
        picked = [file for file in files if file.filename or file.size or len(files) > 1]
        limits = ImageLimits.from_settings(service_of(request).settings)
        yield Form([_upload(file, limits) for file in picked], reservation_of(request), fields)
    finally:
        await fields.close()


@contextmanager
def _naming_disk_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DemurError(
            f"The upload cannot be held on disk: {error.strerror}.", code="storage_unavailable"
        ) from error


def _upload(file: UploadFile, limits: ImageLimits) -> Upload:
    def read() -> bytes:
        limits.check_bytes(file.size or 0)
        file.file.seek(0)
        return file.file.read()

    # Browsers, curl and httpx all write a quotation mark in a file's name as %22.
    name = (file.filename or "").replace("%22", '"')
    return Upload(file_name(name), read, file.size or 0)


class SmallBodyRoute(APIRoute):
    """A route whose request carries no image.

    FastAPI's own `max_body_size` would refuse in plain text, with no code, and would wait for ever
    on a body that stalls.
    """

    read_body = staticmethod(small_body)

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def bounded(request: Request) -> Response:
            body = await self.read_body(request)

            async def replay() -> Message:
                return {"type": "http.request", "body": body}

            return await handle(Request(request.scope, replay))

        return bounded


class VerdictRoute(SmallBodyRoute):
    """The body may hold a mask."""

    read_body = staticmethod(verdict_body)
