"""One pass over the training images, and one over the validation images."""

import tempfile
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from demur_training.make.training.optimisers import OPTIMISERS, Optimisation
from demur_training.make.training.plan import Plan
from demur_training.networks.batches import Batches
from demur_training.networks.devices import half_precision
from demur_training.networks.layers import split_at_noise
from demur_training.progress import progress

# Validation samples the noise too: with it off, `lenet-all-mc` is near useless.
VALIDATION_DRAWS = 3
FEATURE_BATCH = 16
FORGETTING_STEPS = 4


def _steps(batches: Batches, plan: Plan) -> int:
    # The last, smaller batch is dropped: it would be slow, and noisy for batch norm.
    return max(1, len(batches.visits) // plan.batch_size)


def start_training(
    network: nn.Module, batches: Batches, plan: Plan, device: torch.device
) -> Optimisation:
    network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    optimisation = OPTIMISERS[plan.recipe.optimiser](network, plan.epochs * _steps(batches, plan))
    decay = plan.images.fitting.frozen_decay if plan.options.freeze else None
    for optimiser in optimisation.optimisers:
        for group in optimiser.param_groups:
            group["first_lr"] = group["lr"] * plan.rate_scale
            if decay and plan.recipe.optimiser == "adamw":
                group["weight_decay"] = decay
    return optimisation


def train_epoch(
    network: nn.Module,
    batches: Batches,
    plan: Plan,
    optimisation: Optimisation,
    epoch: int,
    device: torch.device,
) -> float:
    """Return the mean loss."""
    # Seeding each epoch makes a resumed run equal to an unbroken one.
    torch.manual_seed(plan.options.seed * 100_003 + epoch)
    visits = batches.visits
    rows = visits[torch.randperm(len(visits)).numpy()]
    steps = _steps(batches, plan)
    fitting = plan.images.fitting
    loss_of = fitting.frozen_loss if plan.options.freeze else fitting.loss
    total_loss = torch.zeros((), device=device)
    network.train()
    for step in progress(range(steps), f"Epoch {epoch + 1}/{plan.epochs}"):
        batch = rows[step * plan.batch_size : (step + 1) * plan.batch_size]
        inputs, labels = batches.take_changed(batch, plan.augmentations, device)
        if inputs.ndim == 4:
            inputs = inputs.contiguous(memory_format=torch.channels_last)
        first = epoch * steps + step < FORGETTING_STEPS
        with half_precision(device), _forgetting(network) if first else nullcontext():
            outputs = network(inputs)
        loss = loss_of(outputs.float(), labels)
        network.zero_grad()
        loss.backward()  # type: ignore[no-untyped-call]
        share = optimisation.schedule(epoch * steps + step, plan.epochs * steps)
        for optimiser in optimisation.optimisers:
            for group in optimiser.param_groups:
                group["lr"] = group["first_lr"] * share
            optimiser.step()
        total_loss += loss.detach()
    return float(total_loss) / steps


@contextmanager
def _forgetting(network: nn.Module) -> Iterator[None]:
    """Batch norm takes its statistics from this batch alone.

    The first steps can rescale pretrained weights so far that a running mean would take dozens
    more to catch up, and until then the network would validate at chance.
    """
    kinds = nn.BatchNorm1d | nn.BatchNorm2d
    momenta = {layer: layer.momentum for layer in network.modules() if isinstance(layer, kinds)}
    for layer in momenta:
        layer.momentum = 1.0
    yield
    for layer, momentum in momenta.items():
        layer.momentum = momentum


@torch.no_grad()
def draw_logits(
    network: nn.Sequential, batches: Batches, batch_size: int, device: torch.device
) -> Iterator[tuple[Tensor, Tensor]]:
    """For each batch, a few draws of shape (draws, images, ...), and the labels."""
    trunk, head = split_at_noise(network.eval())
    for inputs, labels in batches.in_order(batch_size, device):
        with half_precision(device):
            shared = trunk(inputs)
            logits = torch.stack([head(shared) for _ in range(VALIDATION_DRAWS)])
        yield logits.float(), labels


@torch.no_grad()
def on_features(
    network: nn.Sequential,
    training: Batches,
    validation: Batches,
    device: torch.device,
    folder: Path,
) -> tuple[nn.Sequential, Batches, Batches]:
    """For a frozen backbone: the head alone, and the images as features cached in `folder`."""
    backbone = network.get_submodule("backbone").to(device).eval()
    width = backbone(training.take(training.rows[:1], device)[0]).shape[1]

    def cached(images: Batches) -> Batches:
        with tempfile.TemporaryFile(dir=folder) as file:
            features = np.memmap(file, np.float32, "w+", shape=(len(images.rows), width))
        for start in progress(range(0, len(features), FEATURE_BATCH), "Caching features"):
            batch = slice(start, start + FEATURE_BATCH)
            with half_precision(device):
                found = backbone(images.take(images.rows[batch], device)[0])
            features[batch] = found.float().cpu().numpy()
        return Batches(features, images.labels[images.rows], np.arange(len(features)))

    training, validation = cached(training), cached(validation)
    backbone.cpu()
    return nn.Sequential(OrderedDict(head=network.get_submodule("head"))), training, validation
