"""The protocol's messages."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, StrictBool, StrictInt

from demur.schemas.text import Storable, Tag

HEADER_LENGTH = "Inference-Header-Content-Length"
IMAGE = "image"

Size = Annotated[StrictInt, Field(ge=0, lt=2**63)]


class InputParameters(BaseModel):
    binary_data_size: Size | None = None


class Input(BaseModel):
    name: Literal["image"]
    datatype: Literal["BYTES", "UINT8"]
    shape: list[Size] = Field(max_length=4)
    parameters: InputParameters = InputParameters()
    data: list[Any] | None = Field(None, description="Files in base64, or pixels row by row.")


class OutputParameters(BaseModel):
    binary_data: StrictBool | None = None
    classification: StrictInt = 0


class WantedOutput(BaseModel):
    name: Storable
    parameters: OutputParameters = OutputParameters()


class Parameters(BaseModel):
    """Those of `/v1/predict`. Clients add others of their own, which are passed over."""

    policy: Storable | None = None
    samples: StrictInt | None = None
    reference: Tag | None = None
    group: Tag | None = None
    queue: StrictBool = True
    binary_data_output: StrictBool = False


class InferenceRequest(BaseModel):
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
