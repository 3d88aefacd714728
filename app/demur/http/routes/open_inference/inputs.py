"""From the body of an inference request to image files."""

import base64
import io
import json
import math
from contextlib import suppress
from functools import partial

import numpy as np
from PIL import Image
from pydantic import ValidationError

from demur.core.errors import DemurError, LimitError
from demur.core.settings import Settings
from demur.http.routes.open_inference.wire import HEADER_LENGTH, InferenceRequest, Input
from demur.images import ImageLimits, Pixels
from demur.serving.capacity import Reservation
from demur.serving.request import Upload

# Parsed, a value takes up to forty times the memory of its text, and holds up other requests.
MOST_JSON_VALUES = 1_000_000
JSON_VALUE_BYTES = 100


def malformed(message: str) -> DemurError:
    return DemurError(message, code="malformed_request")


def read_request(
    body: bytes, header_length: str | None, settings: Settings, reservation: Reservation
) -> tuple[InferenceRequest, list[Upload]]:
    split = len(body) if header_length is None else _header_length(header_length, len(body))
    request, binary = _parse(body[:split], reservation), memoryview(body)[split:]
    (tensor,) = request.inputs
    size = tensor.parameters.binary_data_size
    if (size is None) == (tensor.data is None):
        raise malformed("The input needs either 'data' or the parameter 'binary_data_size'.")
    if (size or 0) != len(binary):
        raise malformed(f"{len(binary):,} bytes follow the JSON, which declares {size or 0:,}.")
    if tensor.datatype == "BYTES":
        reservation.take(size=len(binary))  # The files are copied out of the body.
        files = _files(tensor, binary, settings)
    else:
        files = _pictures(tensor, binary, settings, reservation)
    return request, [Upload(None, partial(bytes, file), len(file)) for file in files]


def _header_length(text: str, most: int) -> int:
    if not (text.isascii() and text.isdecimal() and len(text) < 20 and 0 < int(text) <= most):
        raise malformed(f"{HEADER_LENGTH} must be the length of the JSON that starts the body.")
    return int(text)


def _parse(text: bytes, reservation: Reservation) -> InferenceRequest:
    values = sum(text.count(mark) for mark in (b",", b"[", b"{"))
    if values > MOST_JSON_VALUES:
        raise LimitError(
            f"The JSON holds over {MOST_JSON_VALUES:,} values; send the tensor as binary data.",
            code="request_too_large",
        )
    # Beside the body: its text, the strings in that, and the files that those decode to.
    reservation.take(size=3 * len(text) + values * JSON_VALUE_BYTES)
    try:
        return InferenceRequest.model_validate(json.loads(text))
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        place = ".".join(map(str, first["loc"])) or "body"
        raise malformed(f"{place}: {first['msg']}.") from None
    except (ValueError, RecursionError) as error:
        raise malformed(f"The body is not JSON: {error}.") from None


def _check_count(count: int, settings: Settings) -> None:
    if count == 0:
        raise malformed("The input holds no image.")
    most = settings.max_batch_images
    if count > most:
        raise LimitError(f"A request may hold {most} images at most.", code="too_many_images")


def _flat(data: list[object], depth: int) -> list[object]:
    """The protocol allows a tensor's data to be flat, or nested like its shape."""
    for _ in range(depth - 1):
        if not (data and isinstance(data[0], list)):
            break
        data = [value for row in data for value in (row if isinstance(row, list) else [None])]
    return data


def _files(tensor: Input, binary: memoryview, settings: Settings) -> list[bytes]:
    if not tensor.shape or tensor.shape[1:] not in ([], [1]):
        raise malformed(f"BYTES must have the shape [N] or [N, 1], not {tensor.shape}.")
    count = tensor.shape[0]
    _check_count(count, settings)
    if tensor.data is None:
        return _length_prefixed(binary, count)
    texts = _flat(tensor.data, len(tensor.shape))
    if len(texts) != count:
        raise malformed(f"The shape says {count:,} images, and the data holds {len(texts):,}.")
    return [_from_base64(text, index) for index, text in enumerate(texts)]


def _from_base64(text: object, index: int) -> bytes:
    if isinstance(text, str):
        with suppress(ValueError):
            # The base64 command and MIME encoders break their lines.
            return base64.b64decode(text.replace("\n", "").replace("\r", ""), validate=True)
    raise malformed(f"Image {index} is not a string of base64.")


def _length_prefixed(binary: memoryview, count: int) -> list[bytes]:
    files, end = [], 0
    for _ in range(count):
        start = end + 4
        end = start + int.from_bytes(binary[end:start], "little")
        files.append(bytes(binary[start:end]))
    if end != len(binary):
        raise malformed(f"The binary data is not {count:,} files, each after its 4-byte length.")
    return files


def _pictures(
    tensor: Input, binary: memoryview, settings: Settings, reservation: Reservation
) -> list[bytes]:
    """As PNG, which loses nothing and gives a referred image a file for its reviewer to see."""
    shape = [1, *tensor.shape] if len(tensor.shape) == 3 else tensor.shape
    if len(shape) != 4 or not 1 <= shape[3] <= 4 or 0 in shape[1:]:
        raise malformed(
            f"UINT8 must be [N, H, W, C] or [H, W, C] with 1 to 4 channels, not {tensor.shape}."
        )
    _check_count(shape[0], settings)
    values = binary if tensor.data is None else _as_bytes(_flat(tensor.data, len(tensor.shape)))
    if len(values) != math.prod(shape):
        raise malformed(f"The shape {tensor.shape} does not fit {len(values):,} values.")
    reservation.take(size=len(values))
    with reservation.decoding(ImageLimits.from_settings(settings)) as limits:
        return [_png(pixels, limits) for pixels in np.frombuffer(values, np.uint8).reshape(shape)]


def _as_bytes(values: list[object]) -> bytes:
    try:
        return bytes(values)  # type: ignore[arg-type]
    except (TypeError, ValueError):
        raise malformed("UINT8 data must be whole numbers from 0 to 255.") from None


def _png(pixels: Pixels, limits: ImageLimits) -> bytes:
    height, width, channels = pixels.shape
    limits.check_pixels(width, height)
    buffer = io.BytesIO()
    Image.fromarray(pixels[..., 0] if channels == 1 else pixels).save(
        buffer, "PNG", compress_level=1
    )
    return buffer.getvalue()
