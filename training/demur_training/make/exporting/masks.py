"""Replacing a network's random masks with masks that are passed in."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from demur.core.bundles import NoiseSite
from demur.core.errors import ExportError
from demur_training.make.nets.noise import Distribution, Target, multiply_by_noise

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
        of_one_draw = shape[1:] if by_image else shape if target == "weights" else pixels.shape[:1]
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
