"""The training loop: seeded, checkpointed after each epoch, and resumable."""

import copy
import math
import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from demur.core.errors import DataError, OptionError
from demur.core.files import replacing
from demur_training.make.training.checkpoints import read_checkpoint
from demur_training.make.training.epochs import draw_logits, start_training, train_epoch
from demur_training.make.training.optimisers import Optimisation
from demur_training.make.training.plan import Plan
from demur_training.networks.batches import Batches
from demur_training.progress import say
from demur_training.tasks.fitting import Validation


def fit(
    network: nn.Sequential,
    training: Batches,
    validation: Batches,
    plan: Plan,
    device: torch.device,
    checkpoint: Path,
) -> None:
    """Train, and leave `network` on the CPU with the weights that validated best.

    A checkpoint is resumed only if it is of the same data and settings.
    """
    run = {"data": plan.data_hash, **plan.settings}
    optimisation = start_training(network, training, plan, device)
    first_weights = copy.deepcopy(network.state_dict()) if _may_average(plan) else None
    state: dict[str, Any] = {"run": run, "epoch": 0}
    if checkpoint.exists():
        state = _resume(checkpoint, run, network, optimisation)
        say(f"Resuming after epoch {state['epoch']} of {plan.epochs}.")

    validation_draws = partial(draw_logits, network, validation, plan.batch_size, device)
    fitting = plan.images.fitting

    def validate() -> Validation:
        return fitting.validate(validation_draws(), plan.error_limit)

    for epoch in range(state["epoch"], plan.epochs):
        started = time.monotonic()
        loss = train_epoch(network, training, plan, optimisation, epoch, device)
        judged = validate()
        if not math.isfinite(loss + judged.error):
            raise DataError(f"Training diverged in epoch {epoch + 1}; try a lower --rate.")
        if judged.loss <= state.get("least_risk", math.inf):
            state |= {"least_risk": judged.loss, "best": copy.deepcopy(network.state_dict())}
        state |= {
            "epoch": epoch + 1,
            "weights": network.state_dict(),
            "optimisers": [optimiser.state_dict() for optimiser in optimisation.optimisers],
        }
        with replacing(checkpoint) as file:
            torch.save(state, file)
        say(
            f"Epoch {epoch + 1}/{plan.epochs}: loss {loss:.3f}, validation "
            f"{judged.words} ({time.monotonic() - started:.0f} s)"
        )
    network.load_state_dict(state["best"])
    if first_weights:
        torch.manual_seed(plan.options.seed)
        average_if_better(network, first_weights, validate)
        # "best" stays as it was, so that a resumed run does not average twice.
        with replacing(checkpoint) as file:
            torch.save(state | {"kept": network.state_dict()}, file)
    if plan.recipe.tempered:
        torch.manual_seed(
            plan.options.seed
        )  # A run resumed after its last epoch gets the same draws.
        fitting.temper(network, validation_draws())
    network.to("cpu", memory_format=torch.contiguous_format).eval()  # type: ignore[call-overload]


def _may_average(plan: Plan) -> bool:
    """Whether to try the mean of a continued run's first and last weights, which often wins."""
    if plan.earlier is None:
        return False
    # A new class has only random weights to be averaged with.
    return set(plan.earlier.bundle.manifest.classes).issuperset(plan.images.dataset.source.classes)


def _resume(
    checkpoint: Path, run: dict[str, Any], network: nn.Module, optimisation: Optimisation
) -> dict[str, Any]:
    state = read_checkpoint(checkpoint)
    changed = [key for key in run if state["run"].get(key, run[key]) != run[key]]
    if changed:
        raise OptionError(
            f"{checkpoint} belongs to a run with other settings ({', '.join(changed)}). "
            "Repeat that run's command to resume it, or choose another --out."
        )
    network.load_state_dict(state["weights"])
    for optimiser, saved in zip(optimisation.optimisers, state["optimisers"], strict=True):
        optimiser.load_state_dict(saved)
    return state


def average_if_better(
    network: nn.Module, first_weights: Mapping[str, Tensor], validate: Callable[[], Validation]
) -> None:
    """Move `network` halfway back to `first_weights`, unless that validates worse."""
    trained_weights, trained = copy.deepcopy(network.state_dict()), validate()
    for name, tensor in network.state_dict().items():
        if tensor.is_floating_point():
            tensor.lerp_(first_weights[name], 0.5)
    averaged = validate()
    if averaged.loss < trained.loss:
        say(f"Averaged with the earlier run: validation {averaged.words}, from {trained.words}.")
    else:
        network.load_state_dict(trained_weights)
