"""From assessments to the body of an inference response."""

import base64
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from fastapi import Response

from demur.http.routes.open_inference.inputs import malformed
from demur.http.routes.open_inference.wire import (
    HEADER_LENGTH,
    InferenceRequest,
    InferenceResponse,
    Output,
    Tensor,
)
from demur.tasks import TASKS, AnyAssessment, showing

Offered = Mapping[str, showing.Output]
# For a retry whose model has been removed, so that its task is not known.
OF_ANY_TASK = {name: each for kind in TASKS.values() for name, each in kind.outputs.items()}


def usual(task: str, with_sets: bool) -> Offered:
    """The outputs that are sent when none is asked for by name."""
    offered = TASKS[task].outputs
    return {name: offered[name] for name in offered if with_sets or name != "prediction_set"}


def describe(name: str, output: showing.Output, classes: int) -> Tensor:
    row = [] if output.width is None else [classes if output.width == "classes" else output.width]
    return Tensor(name=name, datatype=output.datatype, shape=[-1, *row])


def choose(request: InferenceRequest, task: str | None) -> dict[str, bool]:
    """The outputs asked for by name, each with whether it is to be binary."""
    offered = TASKS[task].outputs if task else OF_ANY_TASK
    usually = request.parameters.binary_data_output
    chosen = {}
    for output in request.outputs or ():
        if output.name not in offered:
            raise malformed(
                f"There is no output '{output.name[:100]}'; there are {', '.join(offered)}."
            )
        if output.parameters.classification:
            raise malformed("The classification extension is not served; ask for 'label'.")
        binary = output.parameters.binary_data
        chosen[output.name] = usually if binary is None else binary
    return chosen


def extras_for(names: Iterable[str]) -> frozenset[str]:
    return frozenset(filter(None, (OF_ANY_TASK[name].extra for name in names)))


def respond(request: InferenceRequest, assessments: Sequence[AnyAssessment]) -> Response:
    first, outputs, blobs = assessments[0], [], []
    chosen = choose(request, first.task) or dict.fromkeys(
        usual(first.task, with_sets=getattr(first, "prediction_set", None) is not None),
        request.parameters.binary_data_output,
    )
    for name, binary in chosen.items():
        output = TASKS[first.task].outputs[name]
        rows = [output.read(assessment) for assessment in assessments]
        values = [value for row in rows for value in row]
        shape = [len(rows), len(rows[0])] if output.width else [len(rows)]
        tensor = Tensor(name=name, datatype=output.datatype, shape=shape)
        if binary:
            blobs.append(_packed(values, output))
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


def _packed(values: list[Any], output: showing.Output) -> bytes:
    if output.datatype == "BYTES":
        # As with the input, a file is in base64 only inside JSON.
        items = [base64.b64decode(text) if output.is_picture else text.encode() for text in values]
        return b"".join(len(item).to_bytes(4, "little") + item for item in items)
    # NumPy turns None back into NaN.
    return np.array(values, "?" if output.datatype == "BOOL" else "<f8").tobytes()
