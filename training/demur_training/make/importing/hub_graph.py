"""From a library's torch model to an ONNX graph that is checked against it."""

from dataclasses import dataclass
from typing import Any

import onnx
import torch
from torch import Tensor, nn

from demur.core.errors import ExportError
from demur.runtime.draws.reference import relative_difference
from demur.runtime.session import open_session
from demur.runtime.trunk import PIXELS
from demur_training.graphs.network import probe_planes
from demur_training.networks.layers import Normalise
from demur_training.networks.processors import ModelInput
from demur_training.networks.tracing import MaskedNetwork, trace

# Of the largest logit.
TOLERANCE = 1e-4
# A graph is one protobuf message, which ends at 2 GiB. This leaves room for a posterior.
MOST_WEIGHTS = 450_000_000


@dataclass(frozen=True)
class HubModel:
    # From normalised pixels to logits, or to an object that has them as `logits`.
    module: nn.Module
    input: ModelInput
    outputs: int
    # Empty if the model does not name them.
    classes: tuple[str, ...]
    # Said to the user if the names had to be assumed.
    classes_note: str | None = None
    # For a detector: its image processor, which also knows how to read its boxes.
    box_reader: Any = None


class _FromPixels(MaskedNetwork):
    """From RGB or grey pixels in [0, 1] to logits. Dropout stays off, so there are no masks."""

    def __init__(self, model: HubModel, classes: int) -> None:
        super().__init__(model.module)
        colours = model.input.colours
        self.normalise, self._bgr = Normalise(colours.mean, colours.std), colours.bgr
        self._needs_other_class = classes > model.outputs

    def forward(self, pixels: Tensor, masks: list[Tensor]) -> Tensor:
        output = self.network(self.normalise(pixels.flip(1) if self._bgr else pixels))
        logits: Tensor = getattr(output, "logits", output)
        # The softmax of 0 and z is the sigmoid of z.
        return nn.functional.pad(logits, (1, 0)) if self._needs_other_class else logits


def check_size(module: nn.Module) -> None:
    weights = sum(part.numel() for part in module.parameters())
    if weights > MOST_WEIGHTS:
        raise ExportError(f"The model has {weights:,} weights; a bundle holds {MOST_WEIGHTS:,}.")


@torch.no_grad()
def export_graph(model: HubModel, classes: int) -> onnx.ModelProto:
    check_size(model.module)
    network = _FromPixels(model, classes).eval()
    planes = probe_planes(model.input.preprocessing, 3)
    expected = network(torch.from_numpy(planes), [])
    if not expected.isfinite().all():
        raise ExportError("The model gives NaN or infinity, so its weights are damaged.")
    # Traced with two images and checked with three, in case the batch's size got fixed.
    graph = trace(network, torch.from_numpy(planes[:2]), [])
    found = open_session(graph.SerializeToString(), "cpu", None).run(None, {PIXELS: planes})[0]
    difference = relative_difference(found, expected.numpy())
    if not difference <= TOLERANCE:
        raise ExportError(
            f"The exported model differs from torch by {difference:.2g}, more than {TOLERANCE:g}."
        )
    return graph
