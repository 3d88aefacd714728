"""A detector of transformers as a network of findings.

Its family's processor is shown made-up outputs, to see how it reads them.
"""

from collections.abc import Sequence
from types import SimpleNamespace

import numpy as np
import onnx
import torch
from numpy.typing import NDArray
from torch import Tensor

from demur.core.errors import ExportError, OptionError
from demur.runtime.session import open_session
from demur.runtime.trunk import PIXELS
from demur.tasks import TaskName
from demur.tasks.multilabel.boxes import BOXES
from demur_training.graphs.builder import Builder, cut_model, float_tensor
from demur_training.graphs.class_names import choose_findings
from demur_training.graphs.detectors.boxes import TO_EDGES, Candidates, add_findings
from demur_training.graphs.network import LOGITS, Network, probe_planes
from demur_training.make.importing.hub_graph import HubModel, check_size
from demur_training.networks.layers import Normalise
from demur_training.networks.tracing import MaskedNetwork, trace
from demur_training.options import ImportOptions

# The default of its pipeline.
SHOWN_ABOVE = 0.5
# Of a probability, and of a box in shares of the image.
TOLERANCE = 1e-3
ROWS = "candidates"


class _AsRows(MaskedNetwork):
    """From pixels in [0, 1] to (N, 4 + C, A): each box's centre and size, and its scores."""

    def __init__(self, model: HubModel, chooses_one: bool) -> None:
        super().__init__(model.module)
        colours = model.input.colours
        self.normalise, self._bgr = Normalise(colours.mean, colours.std), colours.bgr
        self._chooses_one = chooses_one

    def forward(self, pixels: Tensor, masks: list[Tensor]) -> Tensor:
        output = self.network(self.normalise(pixels.flip(1) if self._bgr else pixels))
        scores = _scores(output.logits, self._chooses_one)
        return torch.cat([output.pred_boxes, scores], dim=2).transpose(1, 2)


def _scores(logits: Tensor, chooses_one: bool) -> Tensor:
    """A softmax has one more class, for a box with nothing in it."""
    return logits.softmax(dim=2)[..., :-1] if chooses_one else logits.sigmoid()


@torch.no_grad()
def open_detector(
    model: HubModel,
    origin: str,
    task: TaskName,
    options: ImportOptions,
    data_classes: Sequence[str] | None,
) -> Network:
    check_size(model.module)
    form, notes = model.input.preprocessing, [model.input.describe()]
    kept = choose_findings(model.outputs, model.classes, options, data_classes, notes)
    planes = probe_planes(form, 2)
    # Traced at one shape and checked at another, in case the shape got fixed.
    traced, checked = planes[:1], planes[1:]
    if form.free_shape:
        least = form.free_shape.least
        traced = np.resize(traced, (1, len(planes[0]), least + 45, 2 * least + 19))
        checked = np.resize(checked, (1, len(planes[0]), 3 * least + 7, least))
    chooses_one = _chooses_one(model, torch.from_numpy(traced))
    network = _AsRows(model, chooses_one).eval()
    whole = trace(network, torch.from_numpy(traced), [], free_shape=bool(form.free_shape))
    _check(whole, checked, network(torch.from_numpy(checked), []).numpy())

    for node in whole.graph.node:
        node.output[:] = [ROWS if name == LOGITS else name for name in node.output]
    builder = Builder("findings")
    found = Candidates.in_rows(builder, ROWS, every_class=None if chooses_one else model.outputs)
    add_findings(builder, found, list(kept), SHOWN_ABOVE)
    outputs = [float_tensor(LOGITS, 1, len(kept)), float_tensor(BOXES, 1, "boxes", 6)]
    nodes = [*whole.graph.node, *builder.nodes]
    graph = cut_model(whole, nodes, whole.graph.input, outputs, builder.weights)
    form = form.model_copy(update={"intensity_range": options.intensity_range})
    return Network(graph, tuple(kept.values()), form, origin, task, tuple(notes))


def _chooses_one(model: HubModel, pixels: Tensor) -> bool:
    """Whether its scores are a softmax, and not sigmoids. Raises if its processor reads neither."""
    real = model.module(pixels)
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(real.logits.shape, generator=generator)
    boxes = (1 + torch.rand(real.pred_boxes.shape, generator=generator)) / 4
    processor = model.box_reader
    (read,) = processor.post_process_object_detection(
        SimpleNamespace(logits=logits, pred_boxes=boxes), threshold=0, target_sizes=[(1, 1)]
    )
    first = read["scores"].argmax()
    for chooses_one in (True, False):
        scores = _scores(logits, chooses_one)[0]
        place, number = divmod(int(scores.argmax()), model.outputs)
        if (
            scores.shape[1] == model.outputs
            and number == read["labels"][first]
            and torch.isclose(scores.max(), read["scores"][first])
            and np.allclose(boxes[0, place].numpy() @ TO_EDGES, read["boxes"][first], atol=1e-5)
        ):
            return chooses_one
    raise OptionError(f"Demur cannot read boxes as the {type(processor).__name__} does.")


def _check(
    graph: onnx.ModelProto, planes: NDArray[np.float32], expected: NDArray[np.float32]
) -> None:
    """Candidates may come in any order, since some families sort theirs by a near tie."""
    if not np.isfinite(expected).all():
        raise ExportError("The model gives NaN or infinity, so its weights are damaged.")
    found = open_session(graph.SerializeToString(), "cpu", None).run(None, {PIXELS: planes})[0]
    apart = np.abs(found[0][:, :, None] - expected[0][:, None]).max(axis=0)
    difference = apart.min(axis=0).max()
    if not difference <= TOLERANCE:
        raise ExportError(
            f"The exported model differs from torch by {difference:.2g}, more than {TOLERANCE:g}."
        )
