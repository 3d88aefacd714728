"""How each network is optimised, and how its learning rate falls."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from demur_training.networks.devices import half_precision
from demur_training.networks.layers import Pointwise

# A weight that gets no gradient has a velocity that fades for ever. Products of such numbers are
# subnormal, and a CPU takes thirty times as long over those.
NEGLIGIBLE_VELOCITY = 1e-12


@dataclass(frozen=True)
class Optimisation:
    optimisers: list[torch.optim.Optimizer]
    # (step, total steps) -> the share of each group's first learning rate
    schedule: Callable[[int, int], float]


class ConvMuon(torch.optim.Optimizer):
    """Muon for convolutions; `torch.optim.Muon` takes matrices only.

    The weights' norm is held fixed, with no weight decay: later layers make up for their scale.
    """

    def __init__(self, weights: Iterable[Tensor], lr: float) -> None:
        super().__init__(weights, {"lr": lr, "momentum": 0.85})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for weight in group["params"]:
                velocity = self.state[weight].setdefault("velocity", torch.zeros_like(weight))
                velocity.mul_(group["momentum"]).add_(weight.grad)
                velocity.copy_(torch.hardshrink(velocity, NEGLIGIBLE_VELOCITY))
                ahead = weight.grad.add(velocity, alpha=group["momentum"])
                # The order of the columns makes no difference, and this one takes no copy.
                ahead = ahead.permute(0, 2, 3, 1)
                update = _orthogonalise(ahead.reshape(len(weight), -1)).view(ahead.shape)
                weight.mul_(len(weight) ** 0.5 / weight.norm())
                weight.sub_(update.permute(0, 3, 1, 2), alpha=group["lr"])


def _orthogonalise(matrix: Tensor) -> Tensor:
    """Push the singular values towards 1 with Muon's quintic Newton-Schulz iteration."""
    matrix = matrix / (matrix.norm() + 1e-7)
    # The iteration is rough anyway, and in float32 it can cost more than the batch did.
    with half_precision(matrix.device):
        for _ in range(3):
            gram = matrix @ matrix.T
            blend = torch.addmm(gram, gram, gram, beta=-4.7750, alpha=2.0315)
            matrix = torch.addmm(matrix, blend, matrix, beta=3.4445)
    return matrix


def _warm_up_then_fall(step: int, steps: int) -> float:
    return min((step + 1) / (0.03 * steps), 1 - step / steps)


def _has_batch_norm(network: nn.Module) -> bool:
    return any(isinstance(layer, nn.BatchNorm2d) for layer in network.modules())


def muon(network: nn.Module, steps: int) -> Optimisation:
    """Muon for the convolutions, and AdamW for the other weights."""
    dense = {layer.weight for layer in network.modules() if isinstance(layer, Pointwise)}
    filters = [p for p in network.parameters() if p.ndim == 4 and p not in dense]
    filters = [p for p in filters if p.requires_grad]
    others = [p for p in network.parameters() if p.ndim != 4 or p in dense]
    # Without batch norm a dense layer sees large inputs, and big steps would kill its units.
    adam_rate = 0.004 if _has_batch_norm(network) else 0.0002
    adam = torch.optim.AdamW(others, lr=adam_rate, weight_decay=0.05, fused=True)
    # The rate is a share of the weights' norm, so a longer run wanders as far with smaller steps.
    rate = min(0.05, 1.1 / steps**0.5)
    return Optimisation([ConvMuon(filters, lr=rate), adam], _warm_up_then_fall)


def plain_sgd(network: nn.Module, steps: int) -> Optimisation:
    """The settings of Murray's thesis."""
    sgd = torch.optim.SGD(network.parameters(), lr=0.01, momentum=0.9, weight_decay=0.0005)
    return Optimisation([sgd], lambda step, _: float((1 + 0.0001 * step) ** -0.75))


def fine_tuning(network: nn.Module, steps: int) -> Optimisation:
    """AdamW, gentler on the pretrained `backbone` than on the new layers."""
    named = list(network.named_parameters())
    # Batch norm lets a convolutional backbone take steps that would wreck a transformer.
    rate = 5e-4 if _has_batch_norm(network) else 3e-5
    groups = [
        {"params": [p for name, p in named if name.startswith("backbone.")], "lr": rate},
        {"params": [p for name, p in named if not name.startswith("backbone.")], "lr": 2e-3},
    ]
    adam = torch.optim.AdamW(groups, weight_decay=0.05, fused=True)
    return Optimisation([adam], _warm_up_then_fall)


OPTIMISERS = {"muon": muon, "sgd": plain_sgd, "adamw": fine_tuning}
