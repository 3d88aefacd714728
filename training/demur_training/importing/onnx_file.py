"""Opening an ONNX classifier as people export it, and giving it Demur's input and output."""

import ast
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import onnx
from onnx import version_converter

from demur.errors import DemurError, ExportError, OptionError
from demur.offline import PIXELS, open_session
from demur_training.graphs.builder import Builder, cut_model, float_tensor
from demur_training.importing.class_names import choose_classes, names_in
from demur_training.importing.network import LOGITS, Network, probe_planes
from demur_training.importing.onnx_input import read_input
from demur_training.importing.onnx_output import add_logits, choose_output
from demur_training.importing.options import ImportOptions

# The oldest that ONNX Runtime runs.
OLDEST_OPSET = 7
# A graph is one protobuf message, which ends at 2 GiB. This leaves room for a posterior.
MOST_BYTES = 1_800_000_000
CLASS_KEYS = ("names", "classes", "class_names", "labels")
# Put before the name of each of the file's tensors, so that none clashes with Demur's.
THEIRS = "model/"


def open_onnx(path: Path, options: ImportOptions, data_classes: Sequence[str] | None) -> Network:
    model = _load(path)
    with _blaming(f"ONNX Runtime cannot run {path.name}"):
        onnx.compose.add_prefix(model, THEIRS, rename_functions=False, inplace=True)
        builder, notes = Builder("imported"), list[str]()
        preprocessing, batch = read_input(model, options, builder, notes)
        nodes = [*builder.nodes, *model.graph.node]
        height, width, channels = preprocessing.shape
        planes = probe_planes(preprocessing, batch or 2)

        pixels = float_tensor(PIXELS, batch or "batch", channels, height, width)
        named = [onnx.ValueInfoProto(name=output.name) for output in model.graph.output]
        whole = cut_model(model, nodes, [pixels], named, builder.weights)
        session = open_session(whole.SerializeToString(), "cpu", None)
        del whole
        first = planes[: batch or 1]
        names = [output.name for output in named]
        outputs = dict(zip(names, session.run(None, {PIXELS: first}), strict=True))
        name = choose_output(outputs, len(first), options, THEIRS)
        values = outputs[name].reshape(len(first), -1)
        if batch is None:
            # Many graphs say that they take any batch, and then reshape it to one image.
            batch = 1
            with suppress(Exception):
                together = session.run([name], {PIXELS: planes})[0].reshape(2, values.shape[1])
                batch = None if np.allclose(together[:1], values, 1e-2, 1e-3) else 1
        del session

    ending = Builder("to_logits")
    count = add_logits(ending, model.graph, name, values, notes)
    if batch:
        notes.append(f"The graph takes batches of exactly {batch}.")
    graph = cut_model(
        model,
        nodes + ending.nodes,
        [float_tensor(PIXELS, batch or "batch", channels, height, width)],
        [float_tensor(LOGITS, batch or "batch", count)],
        builder.weights + ending.weights,
    )
    stored = _stored_classes(model)
    if len(stored) == count and not options.classes:
        notes.append("The class names are those in the file's metadata.")
    classes = choose_classes(count, stored, options, data_classes, notes)
    return Network(graph, classes, preprocessing, f"the ONNX file {path.name}", tuple(notes))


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
    for entry in model.metadata_props:
        if entry.key in CLASS_KEYS:
            with suppress(ValueError, SyntaxError, TypeError, RecursionError):
                return names_in(ast.literal_eval(entry.value))
    return []
