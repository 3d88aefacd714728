"""Cases as Label Studio tasks, and its exports as rows of labels."""

import json
from collections.abc import Iterator, Sequence
from typing import Any
from xml.etree import ElementTree

import numpy as np
from pydantic import BaseModel, TypeAdapter, ValidationError
from sqlalchemy import Connection

from demur.core.errors import OptionError
from demur.core.labels import in_a_cell
from demur.images import ImageLimits, data_url
from demur.monitor.ledger.streams import read_streams
from demur.review.cases import HAS_IMAGE, Original, read_assessments
from demur.review.claims import is_in_random_share, most_instructive, record_opinion_seen
from demur.review.stored_cases import read_by
from demur.review.tables import cases
from demur.tasks import AnyAssessment, task_of

PICTURE_SIDE = 1_024
LARGEST_PNG_SIDE = 256
OUTCOMES = {"(none of these)": "none_of_these", "(unusable)": "unusable"}

Cells = dict[str, str]


def config(classes: Sequence[str]) -> str:
    """The project's labelling interface."""
    view = ElementTree.Element("View")
    ElementTree.SubElement(view, "Image", name="image", value="$image", zoom="true")
    choices = ElementTree.SubElement(view, "Choices", name="label", toName="image", required="true")
    for name in (*classes, *OUTCOMES):
        ElementTree.SubElement(choices, "Choice", value=name)
    ElementTree.indent(view)
    return ElementTree.tostring(view, "unicode") + "\n"


def next_cases(
    connection: Connection, model: str, limit: int, reviewer: str, part: str = ""
) -> list[str]:
    # An earlier version of the model may have had another task.
    streams = read_streams(connection, within=part)
    with_labels = [key for key, stream in streams.items() if stream.open_task().picks_one_label]
    needs_reader = (cases.c.state == "open") | ((cases.c.readers > 1) & ~read_by(reviewer))
    waiting = (cases.c.model == model, needs_reader, HAS_IMAGE)
    return most_instructive(connection, limit, cases.c.stream_id.in_(with_labels), *waiting)


def reveal(connection: Connection, case_id: str, reviewer: str) -> AnyAssessment | None:
    """The model's opinion, unless it favoured no class or the verdict is to test a promise."""
    if is_in_random_share(connection, case_id):
        return None
    assessment = read_assessments(connection, [case_id])[case_id]
    if task_of(assessment).favoured_class(assessment) is None:
        return None
    record_opinion_seen(connection, case_id, reviewer)
    return assessment


def task(
    case_id: str, original: Original, opinion: AnyAssessment | None, limits: ImageLimits
) -> str:
    """One task as JSON. It holds its picture, so Label Studio needs no access to Demur."""
    picture = original.preview(PICTURE_SIDE, limits).image
    image = data_url(np.asarray(picture), "JPEG" if max(picture.size) > LARGEST_PNG_SIDE else "PNG")
    predictions = []
    favoured = task_of(opinion).favoured_class(opinion) if opinion else None
    if opinion and favoured:
        label, probability = favoured
        choice = {"choices": [label]}
        region = {"from_name": "label", "to_name": "image", "type": "choices", "value": choice}
        predictions.append(
            {
                "model_version": f"{opinion.model.name} {opinion.model.version}",
                "score": probability,
                "result": [region],
            }
        )
    data = {"image": image, "case": case_id, "opinion_shown": opinion is not None}
    return json.dumps({"data": data, "predictions": predictions})


class _Value(BaseModel):
    choices: list[str] = []


class _Region(BaseModel):
    from_name: str = ""
    value: _Value = _Value()


class _Annotation(BaseModel):
    was_cancelled: bool = False
    result: list[_Region] = []


class _Task(BaseModel):
    data: dict[str, Any]
    annotations: list[_Annotation] = []


_EXPORT = TypeAdapter(list[dict[str, Any]])


def read_export(text: str) -> Iterator[tuple[str, Cells]]:
    """A row for each annotation. Predictions and skipped tasks give no label."""
    try:
        for number, item in enumerate(_EXPORT.validate_json(text), start=1):
            for row in _annotated(_Task.model_validate(item)) if "data" in item else [item]:
                cells = {name: str(value) for name, value in row.items() if value is not None}
                if isinstance(row.get("labels"), list):
                    cells["label"] = in_a_cell([*map(str, row["labels"])])
                yield f"task {number}", cells
    except ValidationError as error:
        raise OptionError(
            f"The file is no list of Label Studio tasks: {error.errors()[0]['msg']}.",
            code="invalid_labels",
        ) from error


def _annotated(task: _Task) -> list[dict[str, Any]]:
    choices = [
        choice
        for annotation in task.annotations
        if not annotation.was_cancelled
        for region in annotation.result
        if region.from_name == "label"
        for choice in region.value.choices
    ]
    return [task.data | {"label": choice} for choice in choices or [""]]
