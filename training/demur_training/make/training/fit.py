"""The training loop: seeded, checkpointed after each epoch, and resumable."""

import copy
import math
import pickle
import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from demur.bundles import member_file
from demur.core.errors import DataError, OptionError
from demur.core.files import replacing
from demur_training.make.training.epochs import Schedule, draw_logits, start_training, train_epoch
from demur_training.make.training.optimisers import Optimisation
from demur_training.networks.batches import Examples
from demur_training.progress import say
from demur_training.tasks.fitting import Validation

# Relative to the --out folder. It is no part of the bundle.
CHECKPOINT = Path("run", "checkpoint.pt")


def checkpoint_of(folder: Path, member: int) -> Path:
    return (folder / CHECKPOINT).with_name(member_file(CHECKPOINT.name, member))


def read_checkpoint(path: Path) -> dict[str, Any]:
    try:
        state: dict[str, Any] = torch.load(path, map_location="cpu", weights_only=True)
    except (RuntimeError, EOFError, OSError, pickle.UnpicklingError) as error:
        raise DataError(f"{path} is not a readable checkpoint; delete it to start anew.") from error
    return state


def fit(
    network: nn.Sequential,
    training: Examples,
    validation: Examples,
    schedule: Schedule,
    device: torch.device,
    checkpoint: Path,
    run: dict[str, Any],
) -> None:
    """Train, and leave `network` on the CPU with the weights that validated best.

    `run` describes the data and options; a checkpoint is resumed only if it has the same.
    """
    optimisation = start_training(network, training, schedule, device)
    first_weights = copy.deepcopy(network.state_dict()) if schedule.averaged else None
    # "best_brier" is the least validation loss of any task; checkpoints keep the name.
    state: dict[str, Any] = {"run": run, "epoch": 0, "best_brier": math.inf}
    if checkpoint.exists():
        state = _resume(checkpoint, run, network, optimisation)
        say(f"Resuming after epoch {state['epoch']} of {schedule.epochs}.")

    validation_draws = partial(draw_logits, network, validation, schedule.batch_size, device)
    task = schedule.task
    for epoch in range(state["epoch"], schedule.epochs):
        started = time.monotonic()
        loss = train_epoch(network, training, schedule, optimisation, epoch, device)
        judged = task.validate(validation_draws())
        if not math.isfinite(loss + judged.loss):
            raise DataError(f"Training diverged in epoch {epoch + 1}; try a lower --rate.")
        if judged.loss < state["best_brier"]:
            state |= {"best_brier": judged.loss, "best": copy.deepcopy(network.state_dict())}
        state |= {
            "epoch": epoch + 1,
            "weights": network.state_dict(),
            "optimisers": [optimiser.state_dict() for optimiser in optimisation.optimisers],
        }
        with replacing(checkpoint) as file:
            torch.save(state, file)
        say(
            f"Epoch {epoch + 1}/{schedule.epochs}: loss {loss:.3f}, validation "
            f"{judged.words} ({time.monotonic() - started:.0f} s)"
        )
    network.load_state_dict(state["best"])
    if first_weights:
        torch.manual_seed(schedule.seed)
        average_if_better(network, first_weights, lambda: task.validate(validation_draws()))
        # "best" stays as it was, so that a resumed run does not average twice.
        with replacing(checkpoint) as file:
            torch.save(state | {"kept": network.state_dict()}, file)
    if schedule.tempered:
        torch.manual_seed(schedule.seed)  # A run resumed after its last epoch gets the same draws.
        task.temper(network, validation_draws())
    network.to("cpu", memory_format=torch.contiguous_format).eval()  # type: ignore[call-overload]


def _resume(
    checkpoint: Path, run: dict[str, Any], network: nn.Module, optimisation: Optimisation
) -> dict[str, Any]:
    state = read_checkpoint(checkpoint)
    if changed := [key for key in run if state["run"].get(key, run[key]) != run[key]]:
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
    if (averaged := validate()).loss < trained.loss:
        say(f"Averaged with the earlier run: validation {averaged.words}, from {trained.words}.")
    else:
        network.load_state_dict(trained_weights)
