"""Opening an ONNX network as people export it, and giving it Demur's input and output."""

import ast
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import version_converter

from demur.core.errors import DemurError, ExportError, OptionError
from demur.images import TILE_STEP, Preprocessing
from demur.runtime.session import Session, open_session
from demur.runtime.trunk import PIXELS
from demur.tasks import DEFAULT_TASK, TaskName
from demur_training.graphs.builder import Builder, cut_model, float_tensor
from demur_training.graphs.class_names import names_in
from demur_training.graphs.detectors import ultralytics
from demur_training.graphs.network import LOGITS, Network, probe_planes
from demur_training.graphs.onnx_input import FLOATS, read_input
from demur_training.graphs.onnx_output import Answer, Probed
from demur_training.graphs.probing import ending_of
from demur_training.options import ImportOptions
from demur_training.tasks import TASKS, task_of_detectors

# The oldest that ONNX Runtime runs.
OLDEST_OPSET = 7
# A graph is one protobuf message, which ends at 2 GiB. This leaves room for a posterior.
MOST_BYTES = 1_800_000_000
CLASS_KEYS = ("names", "classes", "class_names", "labels")
RESHAPING = ("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose")
WRAPPING = ("QuantizeLinear", "Cast", "ZipMap")
# Put before the name of each of the file's tensors, so that none clashes with Demur's.
THEIRS = "model/"


def task_in_metadata(path: Path) -> TaskName | None:
    return task_of_detectors(None) if ultralytics.is_detector(_metadata(_load(path))) else None


def _metadata(model: onnx.ModelProto) -> dict[str, str]:
    return {entry.key.lower(): entry.value for entry in model.metadata_props}


def open_onnx(path: Path, options: ImportOptions, data_classes: Sequence[str] | None) -> Network:
    model = _load(path)
    metadata = _metadata(model)
    detects = ultralytics.is_detector(metadata)
    recognised = (each.name for each in TASKS.values() if each.importer.recognises(model))
    task = task_of_detectors(options.task) if detects else options.task
    task = task or next(recognised, DEFAULT_TASK)
    importer = TASKS[task].importer
    read_output = ultralytics.read_detections if detects else importer.read_output
    with _blaming(f"ONNX Runtime cannot run {path.name}"):
        onnx.compose.add_prefix(model, THEIRS, rename_functions=False, inplace=True)
        builder, notes = Builder("imported"), list[str]()
        form, feed, batch = read_input(model, metadata, options, importer.in_tiles, builder, notes)
        outputs = {info.name: _unwrapped(model.graph, info) for info in model.graph.output}
        starts, _ = ending_of(model.graph, list(outputs.values()))
        named = [onnx.ValueInfoProto(name=name) for name in {*outputs.values(), *starts}]
        nodes = [*builder.nodes, *model.graph.node]
        whole = cut_model(model, nodes, [_pixels(form, batch)], named, builder.weights)
        session = open_session(whole.SerializeToString(), "cpu", None)
        del whole
        planes = probe_planes(form, batch or 2)
        probed = _probe(model, session, planes[: batch or 1], outputs, options)
        ending = Builder("to_logits")
        answer = read_output(probed, ending, options, data_classes, notes)
        first = probed.floats[answer.outputs[0]]
        if not all(np.isfinite(probed.floats[name]).all() for name in answer.outputs):
            raise ExportError("The model gives NaN or infinity for a plain pattern of stripes.")
        if batch is None:
            # Many graphs say that they take any batch, and then reshape it to one image.
            batch = 1
            with suppress(Exception):
                together = session.run(answer.outputs, {PIXELS: planes})[0].reshape(2, first.size)
                batch = None if np.allclose(together[0], first.ravel(), 1e-2, 1e-3) else 1
        if (
            form.tiled
            and not form.fixed_tiles
            and not _follows_size(session, planes[: batch or 1], answer, first)
        ):
            notes.append("It fails on other sizes of tile, so every tile is padded to this one.")
            form = form.model_copy(update={"fixed_tiles": True})
        form = ultralytics.with_least_side(form, session)
        del session

    if len(probed.floats) > len(answer.outputs):
        taken = next(name for name, tensor in outputs.items() if tensor in answer.outputs)
        notes.append(f"Of its outputs, '{taken.removeprefix(THEIRS)}' is taken (--output).")
    if batch:
        notes.append(f"The graph takes batches of exactly {batch}.")
    if probed.classes and len(probed.classes) == len(answer.classes) and not options.classes:
        notes.append("The class names are those in the file.")
    shapes = {LOGITS: answer.shape, **answer.further}
    graph = cut_model(
        model,
        [*builder.nodes, *model.graph.node, *ending.nodes],
        [_pixels(form, batch)],
        [float_tensor(name, batch or "batch", *shape) for name, shape in shapes.items()],
        builder.weights + ending.weights,
    )
    origin = f"the ONNX file {path.name}"
    # Its library says how a detector's images are prepared, so no other way is tried.
    tried = None if detects else feed
    return Network(graph, answer.classes, form, origin, task, tuple(notes), tried, cut=answer.cut)


def _pixels(form: Preprocessing, batch: int | None) -> onnx.ValueInfoProto:
    height, width, channels = form.shape
    size = ("height", "width") if form.takes_any_size else (height, width)
    return float_tensor(PIXELS, batch or "batch", channels, *size)


def _unwrapped(graph: onnx.GraphProto, output: onnx.ValueInfoProto) -> str:
    """The tensor that an output of integers or a ZipMap was made from, or else the output."""
    makers = {name: node for node in graph.node for name in node.output}
    node = makers.get(output.name)
    while node and node.op_type in RESHAPING:
        node = makers.get(node.input[0])
    is_wrapped = output.type.tensor_type.elem_type not in FLOATS
    return str(node.input[0] if node and is_wrapped and node.op_type in WRAPPING else output.name)


def _probe(
    model: onnx.ModelProto,
    session: Session,
    planes: NDArray[np.float32],
    outputs: Mapping[str, str],
    options: ImportOptions,
) -> Probed:
    """`outputs` maps each of the graph's outputs to the tensor with its numbers."""
    names = [each.name for each in session.get_outputs()]
    seen = dict(zip(names, session.run(names, {PIXELS: planes}), strict=True))
    arrays = {
        name.removeprefix(THEIRS): tensor
        for name, tensor in outputs.items()
        if isinstance(seen[tensor], np.ndarray)
    }
    listed = ", ".join(f"{name} {list(seen[tensor].shape)}" for name, tensor in arrays.items())
    of_floats = {name: tensor for name, tensor in arrays.items() if seen[tensor].dtype.kind == "f"}
    if not of_floats:
        types = ", ".join(str(seen[tensor].dtype) for tensor in arrays.values()) or "no array"
        raise ExportError(
            f"The graph gives {types}, and Demur needs scores. Export it with an output of floats, "
            "and without any ArgMax."
        )
    if options.output and options.output not in of_floats:
        raise OptionError(f"--output must name numbers among the graph's outputs: {listed}.")
    chosen = [of_floats[options.output]] if options.output else of_floats.values()
    floats = {tensor: seen[tensor] for tensor in chosen}
    images, _, height, width = planes.shape
    return Probed(model, images, (height, width), floats, seen, listed, _stored_classes(model))


def _follows_size(
    session: Session, planes: NDArray[np.float32], answer: Answer, whole: NDArray[Any]
) -> bool:
    """Whether a graph that declares no size answers in proportion for the smallest tiles."""
    for size in ((TILE_STEP, TILE_STEP), (2 * TILE_STEP, 3 * TILE_STEP)):
        small = np.resize(planes, (*planes.shape[:2], *size))
        try:
            values = session.run(answer.outputs, {PIXELS: small})[0]
        except Exception:  # ONNX Runtime's errors share no base class.
            return False
        if values.size * planes.size != whole.size * small.size:
            return False
    return True


@contextmanager
def _blaming(failure: str) -> Iterator[None]:
    try:
        yield
    except DemurError:
        raise
    except Exception as error:  # protobuf, onnx and ONNX Runtime share no base class.
        cause = " ".join(str(error).replace(THEIRS, "").split()).rstrip(".")[:300]
        raise ExportError(f"{failure}: {cause}.") from error


def _load(path: Path) -> onnx.ModelProto:
    if not path.is_file():
        raise OptionError(f"There is no file {path}.")
    with path.open("rb") as file:
        if file.read(2) in (b"PK", b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05"):
            raise ExportError(
                f"{path.name} is a pickle or an archive, which Demur never opens, since that can "
                "run code; export the model to ONNX."
            )
    with _blaming(f"{path.name} is damaged, or is no ONNX file"):
        model = onnx.load(path, format="protobuf", load_external_data=False)
        opsets = [each.version for each in model.opset_import if each.domain in ("", "ai.onnx")]
        if not model.graph.node or not opsets:
            raise ValueError("it holds no graph")
    sizes = (
        int(np.prod(tensor.dims)) * onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize
        for tensor in model.graph.initializer
    )
    if sum(sizes) > MOST_BYTES:
        raise ExportError(f"{path.name} has over {MOST_BYTES / 1e9:g} GB of weights, the limit.")
    with _blaming(f"The file of weights that belongs beside {path.name} cannot be read"):
        onnx.load_external_data_for_model(model, str(path.absolute().parent))
    if opsets[0] < OLDEST_OPSET:
        with _blaming(f"{path.name} has opset {opsets[0]}, and cannot be brought up to date"):
            model = version_converter.convert_version(model, OLDEST_OPSET)
    return model


def _stored_classes(model: onnx.ModelProto) -> list[str]:
    """Exporters write a list of names, or a mapping from numbers to names, as Python or JSON."""
    for node in model.graph.node:
        if node.op_type == "ZipMap" and node.attribute[0].strings:
            return [name.decode() for name in node.attribute[0].strings]
    for entry in model.metadata_props:
        if entry.key in CLASS_KEYS:
            with suppress(ValueError, SyntaxError, TypeError, RecursionError):
                return names_in(ast.literal_eval(entry.value))
    return []
