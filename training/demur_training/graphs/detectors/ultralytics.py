"""Reading a detector that Ultralytics exported, as its own `predict` reads that file."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
from onnx import TensorProto

from demur.core.errors import ExportError
from demur.images import Preprocessing, Resize
from demur.images.scaling import FreeShape, Scaling
from demur.runtime.session import Session
from demur.runtime.trunk import PIXELS
from demur.tasks.multilabel.boxes import BOXES
from demur_training.graphs.builder import Builder
from demur_training.graphs.class_names import choose_findings
from demur_training.graphs.detectors.boxes import (
    OLDEST_OPSET,
    TO_EDGES,
    Candidates,
    add_findings,
    finding_probability,
    part,
)
from demur_training.graphs.onnx_output import Answer, Probed
from demur_training.options import ImportOptions

# The defaults of its `predict`.
SHOWN_ABOVE, MOST_OVERLAP, GREY = 0.25, 0.7, 114
USUAL_STRIDE = 32
REFUSED_TASKS = {"segment": "outlines", "pose": "key points", "obb": "turned boxes"}
# This head takes a stretched picture, and gives centres and sizes in shares of it.
TRANSFORMER_HEAD = "RTDETRDecoder"


def is_detector(metadata: Mapping[str, str]) -> bool:
    """Raises for the tasks whose outputs could be mistaken for a detector's, or for a mask."""
    task = metadata.get("task", "") if metadata.get("author") == "Ultralytics" else ""
    if task in REFUSED_TASKS:
        raise ExportError(
            f"This is a '{task}' model of Ultralytics, which gives {REFUSED_TASKS[task]}. Demur "
            "takes its 'detect' and 'classify' models."
        )
    return task == "detect"


def letterboxed(
    form: Preprocessing, metadata: Mapping[str, str], resize: Resize | None, any_size: bool
) -> Preprocessing:
    """It pads a picture to the graph's size, or only to its stride if the graph takes any."""
    resize = resize or ("stretch" if metadata.get("head") == TRANSFORMER_HEAD else "pad")
    stride = int(metadata["stride"]) if metadata.get("stride", "").isdecimal() else USUAL_STRIDE
    scaling = Scaling(
        library="ultralytics",
        width=form.width,
        height=form.height,
        interpolation="bilinear",
        fill=(GREY,),
        free_shape=FreeShape(step=stride, least=stride) if any_size and resize == "pad" else None,
    )
    return form.model_copy(update={"resize": resize, "scaling": scaling})


def with_least_side(form: Preprocessing, session: Session) -> Preprocessing:
    """A head that picks its best 300 places fails on a picture that has fewer."""
    if not (form.scaling and form.free_shape):
        return form
    step, (_, _, channels), side = form.free_shape.step, form.shape, min(form.shape[:2])
    free_shape = None
    for least in range(step, side, step):
        with suppress(Exception):  # ONNX Runtime's errors share no base class.
            session.run(None, {PIXELS: np.zeros((1, channels, least, side), np.float32)})
            free_shape = FreeShape(step=step, least=least)
            break
    scaling = form.scaling.model_copy(update={"free_shape": free_shape})
    return form.model_copy(update={"scaling": scaling})


def read_detections(
    probed: Probed,
    builder: Builder,
    options: ImportOptions,
    data_classes: Sequence[str] | None,
    notes: list[str],
) -> Answer:
    """Add the nodes that give the findings' `LOGITS` and `BOXES`."""
    opsets = [each.version for each in probed.model.opset_import if each.domain in ("", "ai.onnx")]
    if opsets[0] < OLDEST_OPSET:
        raise ExportError(f"Export the detector with opset={OLDEST_OPSET} or a later one.")
    count = len(probed.classes or options.classes or ())
    (name, values), *others = probed.floats.items()
    if others or values.ndim != 3 or not count:
        raise _unknown_form(probed)
    rows = builder.add("Cast", name, to=TensorProto.FLOAT)
    if values.shape[2] == 6:
        found, overlap = _listed(probed, builder, rows, count), None
        notes.append(
            "It lists only its strongest boxes, so Demur cannot see what it nearly found. An "
            "export with all its candidates tells more."
        )
    elif values.shape[1] == 4 + count:
        found, overlap = Candidates.in_rows(builder, rows), MOST_OVERLAP
        found = replace(found, edges=_in_shares(builder, found.edges))
    else:
        raise _unknown_form(probed)
    kept = choose_findings(count, probed.classes, options, data_classes, notes)
    add_findings(builder, found, list(kept), SHOWN_ABOVE, overlap)
    further, cut = {BOXES: ("boxes", 6)}, finding_probability(SHOWN_ABOVE)
    return Answer((name,), tuple(kept.values()), (len(kept),), further, cut)


def _listed(probed: Probed, builder: Builder, rows: str, count: int) -> Candidates:
    """From (N, A, 6) rows of a box, its score and its class."""
    (values,) = probed.floats.values()
    heads = [entry.value for entry in probed.model.metadata_props if entry.key == "head"]
    is_in_shares = heads == [TRANSFORMER_HEAD]
    # Older exports of that head do not name it, and have a score for each class.
    seems_in_shares = 0 < np.abs(values[..., :4]).max() <= 1
    if not np.isin(values[..., 5], range(count)).all() or (seems_in_shares and not is_in_shares):
        raise _unknown_form(probed)
    edges = part(builder, rows, 2, 0, 4)
    if is_in_shares:
        edges = builder.add("MatMul", edges, builder.constant(TO_EDGES))
    else:
        edges = _in_shares(builder, edges)
    columns = builder.add("Transpose", rows, perm=[0, 2, 1])
    return Candidates(edges, part(builder, columns, 1, 4, 5), part(builder, columns, 1, 5))


def _in_shares(builder: Builder, edges: str) -> str:
    axes = builder.constant([3, 2, 3, 2], np.int64)
    sides = builder.add("Gather", builder.add("Shape", PIXELS), axes)
    return builder.add("Div", edges, builder.add("Cast", sides, to=TensorProto.FLOAT))


def _unknown_form(probed: Probed) -> ExportError:
    return ExportError(
        f"This detector gives {probed.listed} and names {len(probed.classes)} classes, which is no "
        "form that Demur knows. Export it again with a current version of Ultralytics."
    )
