"""From assessments to the body of an inference response."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from fastapi import Response

from demur.api.routes.open_inference.inputs import malformed
from demur.api.routes.open_inference.wire import (
    HEADER_LENGTH,
    InferenceRequest,
    InferenceResponse,
    Output,
    Tensor,
)
from demur.schemas.assessment import Assessment
from demur.schemas.policy import SIX_SCORES

DATATYPES: dict[str, str] = {
    "probabilities": "FP64",
    "label": "BYTES",
    **{str(score): "FP64" for score in SIX_SCORES},
    "novelty": "FP64",
    "refer": "BOOL",
    "case": "BYTES",
    "prediction_set": "BOOL",
}
BY_CLASS = ("probabilities", "prediction_set")


def usual_names(with_sets: bool) -> list[str]:
    return [name for name in DATATYPES if with_sets or name != "prediction_set"]


def describe(name: str, images: int, classes: int) -> Tensor:
    shape = [images, classes] if name in BY_CLASS else [images]
    return Tensor(name=name, datatype=DATATYPES[name], shape=shape)


def choose(request: InferenceRequest) -> dict[str, bool]:
    """The outputs asked for by name, each with whether it is to be binary."""
    usually = request.parameters.binary_data_output
    chosen = {}
    for output in request.outputs or ():
        if output.name not in DATATYPES:
            raise malformed(
                f"There is no output '{output.name[:100]}'; there are {', '.join(DATATYPES)}."
            )
        if output.parameters.classification:
            raise malformed("The classification extension is not served; ask for 'label'.")
        binary = output.parameters.binary_data
        chosen[output.name] = usually if binary is None else binary
    return chosen


def respond(
    request: InferenceRequest, chosen: dict[str, bool], assessments: Sequence[Assessment]
) -> Response:
    first, outputs, blobs = assessments[0], [], []
    if not chosen:
        names = usual_names(with_sets=first.prediction_set is not None)
        chosen = dict.fromkeys(names, request.parameters.binary_data_output)
    for name, binary in chosen.items():
        tensor = describe(name, len(assessments), len(first.probabilities))
        values = [value for assessment in assessments for value in _values(name, assessment)]
        if binary:
            blobs.append(_packed(values, tensor.datatype))
            outputs.append(Output(**vars(tensor), parameters={"binary_data_size": len(blobs[-1])}))
        else:
            outputs.append(Output(**vars(tensor), data=values))
    message = InferenceResponse(
        model_name=first.model.name,
        model_version=first.model.version,
        id=request.id,
        parameters=first.referral.model_dump(include={"policy", "policy_version", "calibrated"}),
        outputs=outputs,
    )
    text = message.model_dump_json(exclude_none=True).encode()
    if not blobs:
        return Response(text, media_type="application/json")
    headers = {HEADER_LENGTH: str(len(text))}
    return Response(b"".join([text, *blobs]), 200, headers, "application/octet-stream")


def _values(name: str, assessment: Assessment) -> list[Any]:
    match name:
        case "probabilities":
            return list(assessment.probabilities.values())
        case "prediction_set":
            held = set(assessment.prediction_set or ())
            return [label in held for label in assessment.probabilities]
        case "label":
            return [assessment.prediction.label]
        case "novelty":
            return [assessment.novelty.value if assessment.novelty else None]
        case "refer":
            return [assessment.referral.refer]
        case "case":
            return [assessment.referral.case or ""]
    return [getattr(assessment.uncertainty, name)]


def _packed(values: list[Any], datatype: str) -> bytes:
    if datatype == "BYTES":
        return b"".join(len(text).to_bytes(4, "little") + text for text in map(str.encode, values))
    # NumPy turns None back into NaN.
    return np.array(values, "?" if datatype == "BOOL" else "<f8").tobytes()
