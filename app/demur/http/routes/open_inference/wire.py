"""The protocol's messages."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, StrictBool, StrictInt, model_validator

from demur.core.text import Storable, Tag
from demur.http.dependencies import refuse_unknown

HEADER_LENGTH = "Inference-Header-Content-Length"
IMAGE = "image"
# The protocol's usual clients add these by themselves. None would change an answer.
PASSED_OVER = {
    *("content_type", "headers", "model_name", "priority", "timeout"),
    *("sequence_id", "sequence_start", "sequence_end"),
}

Size = Annotated[StrictInt, Field(ge=0, lt=2**63)]


class _Given(BaseModel):
    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown(cls, given: object) -> object:
        if isinstance(given, dict):
            refuse_unknown("key", given.keys() - PASSED_OVER, cls.model_fields)
        return given


class InputParameters(_Given):
    binary_data_size: Size | None = None


class Input(_Given):
    name: Literal["image"]
    datatype: Literal["BYTES", "UINT8"]
    shape: list[Size] = Field(max_length=4)
    parameters: InputParameters = InputParameters()
    data: list[Any] | None = Field(None, description="Files in base64, or pixels row by row.")


class OutputParameters(_Given):
    binary_data: StrictBool | None = None
    classification: StrictInt = 0


class WantedOutput(_Given):
    name: Storable
    parameters: OutputParameters = OutputParameters()


class Parameters(_Given):
    """Those of `/v1/predict`."""

    policy: Storable | None = None
    samples: StrictInt | None = None
    reference: Tag | None = None
    group: Tag | None = None
    tag: list[str] | str = Field([], description="NAME:VALUE: one, a list, or one on each line.")
    queue: StrictBool = True
    binary_data_output: StrictBool = False


class InferenceRequest(_Given):
    id: Storable | None = None
    parameters: Parameters = Parameters()
    inputs: list[Input] = Field(min_length=1, max_length=1)
    outputs: list[WantedOutput] | None = Field(None, max_length=32)


class Tensor(BaseModel):
    name: str
    datatype: str
    shape: list[int]


class Output(Tensor):
    parameters: dict[str, int] | None = None
    data: list[float | bool | str | None] | None = None


class InferenceResponse(BaseModel):
    model_name: str
    model_version: str
    id: str | None = None
    parameters: dict[str, str | bool]
    outputs: list[Output]


class ServerMetadata(BaseModel):
    name: str
    version: str
    extensions: list[str]


class ModelMetadata(BaseModel):
    name: str
    versions: list[str]
    platform: str
    inputs: list[Tensor]
    outputs: list[Tensor]


class ModelReadiness(BaseModel):
    name: str
    ready: bool


class Failure(BaseModel):
    error: str
    code: str = Field(description="As under `/v1`.")
