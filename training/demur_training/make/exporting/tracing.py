"""The whole network as one ONNX graph whose masks are inputs."""

import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import onnx
import torch
from torch import Tensor

from demur.core.bundles import NoiseSite
from demur.core.errors import ExportError
from demur.images import TILE_STEP
from demur.runtime.trunk import PIXELS
from demur_training.make.exporting.masks import MaskedNetwork

OPSET = 18
RANDOM_OPS = {"Dropout", "Bernoulli", "Multinomial"} | {
    f"Random{kind}{like}" for kind in ("Normal", "Uniform") for like in ("", "Like")
}
SUBGRAPH_OPS = {"If", "Loop", "Scan"}


def trace(
    masked: MaskedNetwork, pixels: Tensor, sites: Sequence[NoiseSite], any_size: bool = False
) -> onnx.ModelProto:
    by_image = [site.target == "units" for site in sites]
    masks = [
        torch.ones((len(pixels), *site.shape) if batched else site.shape)
        for site, batched in zip(sites, by_image, strict=True)
    ]
    batch = {0: torch.export.Dim("batch")}
    sides = {}
    if any_size:
        sides = {axis: TILE_STEP * torch.export.Dim(f"steps_{axis}", min=2) for axis in (2, 3)}
        pixels = pixels.new_zeros(*pixels.shape[:2], 2 * TILE_STEP, 3 * TILE_STEP)
    try:
        with _quiet():
            program = torch.onnx.export(
                masked,
                (pixels, masks),
                input_names=[PIXELS, *(site.input for site in sites)],
                output_names=["logits"],
                dynamic_shapes=(
                    batch | sides,
                    [batch if batched else None for batched in by_image],
                ),
                opset_version=OPSET,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().splitlines()[0]
        raise ExportError(f"torch cannot export this network to ONNX: {cause}") from error
    assert program is not None
    model: onnx.ModelProto = program.model_proto

    operators = {node.op_type for node in model.graph.node}
    if found := operators & RANDOM_OPS:
        raise ExportError(
            f"The network draws random numbers other than through dropout ({min(found)}), so the "
            "same image would not get the same answer twice."
        )
    if found := operators & SUBGRAPH_OPS:
        raise ExportError(f"The network's path depends on its data ({min(found)}).")
    _drop_notes(model.graph)
    return model


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporter's remarks are about its own internals; the parity check is what counts."""
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(logging.NOTSET)


def _drop_notes(graph: onnx.GraphProto) -> None:
    """They hold stack traces, whose paths would leak, and would change the model's version."""
    parts: list[Any] = [*graph.node, *graph.input, *graph.output, *graph.value_info]
    for part in (*parts, *graph.initializer):
        part.ClearField("metadata_props")
        part.ClearField("doc_string")
