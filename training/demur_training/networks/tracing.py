"""A torch network as one ONNX graph, whose random masks are inputs."""

import logging
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import onnx
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from demur.bundles import NoiseSite
from demur.core.errors import ExportError
from demur.images import TILE_STEP
from demur.runtime.trunk import PIXELS
from demur_training.networks.layers import Distribution, Target, multiply_by_noise

# (shape of the mask, target, distribution, rate) -> mask
MaskSource = Callable[[Sequence[int], Target, Distribution, float], Tensor]

UNIT_DROPOUTS = (functional.dropout, torch.dropout, torch.dropout_)
CHANNEL_DROPOUTS = (
    functional.dropout1d,
    functional.dropout2d,
    functional.dropout3d,
    torch.feature_dropout,
)
ALPHA_DROPOUTS = (functional.alpha_dropout, functional.feature_alpha_dropout, torch.alpha_dropout)
OPSET = 18
RANDOM_OPS = {"Dropout", "Bernoulli", "Multinomial"} | {
    f"Random{kind}{like}" for kind in ("Normal", "Uniform") for like in ("", "Like")
}
SUBGRAPH_OPS = {"If", "Loop", "Scan"}


class _MasksFrom(TorchFunctionMode):
    """Catches every dropout call, whatever its `training` flag, as modules end in one too."""

    def __init__(self, source: MaskSource) -> None:
        super().__init__()
        self._source = source

    def __torch_function__(
        self,
        func: Any,
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if func is multiply_by_noise:
            values, target, distribution, rate, by_channel = args
            shape = (*values.shape[:2], 1, 1) if by_channel else values.shape
            return values * self._source(shape, target, distribution, rate)
        if func in ALPHA_DROPOUTS:
            raise ExportError("Alpha dropout is not a plain mask; use Dropout in its place.")
        if func not in UNIT_DROPOUTS and func not in CHANNEL_DROPOUTS:
            return func(*args, **kwargs)

        given = dict(zip(("input", "p"), args, strict=False)) | dict(kwargs)
        units, rate = given["input"], float(given["p"])
        if rate == 0:
            return units
        if rate >= 1:
            raise ExportError("A dropout with p=1 lets nothing through.")
        shape = units.shape
        if func in CHANNEL_DROPOUTS:
            shape = (*shape[:2], *[1] * (units.ndim - 2))
        mask = self._source(shape, "units", "bernoulli", rate)
        in_place = given.get("inplace") or func is torch.dropout_
        return units.mul_(mask) if in_place else units * mask


class MaskedNetwork(nn.Module):
    """The unsplit network as a plain function of its pixels and masks."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, pixels: Tensor, masks: list[Tensor]) -> Tensor:
        remaining = list(masks)
        with _MasksFrom(lambda *_: remaining.pop(0)):
            logits: Tensor = self.network(pixels)
        return logits


def find_sites(network: nn.Module, pixels: Tensor) -> list[NoiseSite]:
    """The masks that one pass asks for, in order."""
    sites = _sites_for(network, pixels)
    if sites != _sites_for(network, torch.cat([pixels, pixels[:1]])):
        raise ExportError(
            "A dropout acts on a tensor whose first axis is not the batch. Make that layer "
            "batch-first, or set its p to 0."
        )
    return sites


def _sites_for(network: nn.Module, pixels: Tensor) -> list[NoiseSite]:
    sites: list[NoiseSite] = []

    def record(
        shape: Sequence[int], target: Target, distribution: Distribution, rate: float
    ) -> Tensor:
        by_image = target == "units" and shape[0] == len(pixels)
        # A unit mask that does not follow the batch gets a shape that gives it away.
        of_one_draw = shape[1:] if by_image else pixels.shape[:1]
        if target == "weights":
            of_one_draw = shape
        sites.append(
            NoiseSite(
                input=f"mask_{len(sites)}",
                target=target,
                distribution=distribution,
                rate=rate,
                shape=tuple(of_one_draw),
            )
        )
        return torch.ones(tuple(shape))

    with _MasksFrom(record):
        network(pixels)
    return sites


def trace(
    masked: MaskedNetwork,
    pixels: Tensor,
    sites: Sequence[NoiseSite],
    any_size: bool = False,
    free_shape: bool = False,
) -> onnx.ModelProto:
    """The graph takes any batch, unless `pixels` is one image.

    It takes sides of any multiple of `TILE_STEP` with `any_size`, and of any length with
    `free_shape`.
    """
    by_image = [site.target == "units" for site in sites]
    masks = [
        torch.ones((len(pixels), *site.shape) if batched else site.shape)
        for site, batched in zip(sites, by_image, strict=True)
    ]
    batch = {0: torch.export.Dim("batch")} if len(pixels) > 1 else {}
    sides: dict[int, Any] = dict.fromkeys((2, 3), torch.export.Dim.DYNAMIC) if free_shape else {}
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
    found = operators & RANDOM_OPS
    if found:
        raise ExportError(
            f"The network draws random numbers other than through dropout ({min(found)}), so the "
            "same image would not get the same answer twice."
        )
    found = operators & SUBGRAPH_OPS
    if found:
        raise ExportError(f"The network's path depends on its data ({min(found)}).")
    _drop_notes(model.graph)
    return model


@contextmanager
def _quiet() -> Iterator[None]:
    """Silence torch's exporter.

    The exporter's remarks are about its own internals; the parity check is what counts.
    """
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(logging.NOTSET)


def _drop_notes(graph: onnx.GraphProto) -> None:
    """Remove the exporter's notes from the graph.

    They hold stack traces, whose paths would leak, and would change the model's version.
    """
    parts: list[Any] = [*graph.node, *graph.input, *graph.output, *graph.value_info]
    for part in (*parts, *graph.initializer):
        part.ClearField("metadata_props")
        part.ClearField("doc_string")
