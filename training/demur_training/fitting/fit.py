"""The training loop: seeded, checkpointed after each epoch, and resumable."""

import copy
import math
import pickle
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from demur.errors import DataError, DeviceError, OptionError
from demur.offline import read_settings, replacing
from demur_training.fitting.augment import augment
from demur_training.fitting.averaging import average_if_better
from demur_training.fitting.optimisers import Optimisation
from demur_training.fitting.temperature import best_factor, scale_logits
from demur_training.progress import progress, say

# Validation samples the noise too: with it off, `lenet-all-mc` is near useless.
VALIDATION_DRAWS = 3
# Relative to the --out folder. It is no part of the bundle.
CHECKPOINT = Path("run", "checkpoint.pt")


@dataclass(frozen=True)
class Examples:
    """Rows of an array that may live on disk: (N, H, W, C) bytes, or (N, D) cached features."""

    inputs: NDArray[Any]
    labels: NDArray[np.int64]
    rows: NDArray[np.int64]

    def take(self, rows: NDArray[np.int64], device: torch.device) -> tuple[Tensor, Tensor]:
        inputs = torch.from_numpy(np.asarray(self.inputs[rows])).to(device)
        if inputs.ndim == 4:
            inputs = inputs.permute(0, 3, 1, 2).float().div_(255)
        return inputs, torch.from_numpy(self.labels[rows]).to(device)


@dataclass(frozen=True)
class Schedule:
    epochs: int
    batch_size: int
    augmentations: tuple[str, ...]
    seed: int
    optimise: Callable[[nn.Module, int], Optimisation]
    rate_scale: float = 1
    tempered: bool = False
    # Also try the mean of the trained weights and those that the run started from.
    averaged: bool = False

    def steps_for(self, examples: Examples) -> int:
        # The last, smaller batch is dropped: it would be slow, and noisy for batch norm.
        return max(1, len(examples.rows) // self.batch_size)


def choose_device(name: str) -> torch.device:
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if not torch.cuda.is_available():
        cause = "it finds no GPU or driver" if torch.version.cuda else "it is a CPU-only build"
        raise DeviceError(f"torch {torch.__version__} cannot use CUDA: {cause}.")
    index, count = read_settings().gpu, torch.cuda.device_count()
    if index >= count:
        raise DeviceError(f"DEMUR_GPU is {index}, but torch sees {count} GPU(s), numbered from 0.")
    torch.cuda.set_device(index)  # Questions such as that about bfloat16 go to the current one.
    return torch.device("cuda", index)


def _half_precision(device: torch.device) -> torch.autocast:
    """bfloat16 where the hardware has it; emulated, it is slower than float32."""
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = bool(torch.cpu.get_capabilities().get("avx512_bf16"))
    return torch.autocast(device.type, torch.bfloat16, enabled=native)


def read_checkpoint(path: Path) -> dict[str, Any]:
    try:
        state: dict[str, Any] = torch.load(path, map_location="cpu", weights_only=True)
    except (RuntimeError, EOFError, OSError, pickle.UnpicklingError) as error:
        raise DataError(f"{path} is not a readable checkpoint; delete it to start anew.") from error
    return state


def fit(
    network: nn.Module,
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
    network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    first_weights = copy.deepcopy(network.state_dict()) if schedule.averaged else None
    optimisation = schedule.optimise(network, schedule.epochs * schedule.steps_for(training))
    for optimiser in optimisation.optimisers:
        for group in optimiser.param_groups:
            group["first_lr"] = group["lr"] * schedule.rate_scale
    state: dict[str, Any] = {"run": run, "epoch": 0, "best_brier": math.inf}
    if checkpoint.exists():
        state = _resume(checkpoint, run, network, optimisation)
        say(f"Resuming after epoch {state['epoch']} of {schedule.epochs}.")

    validation_draws = partial(_draw_logits, network, validation, schedule.batch_size, device)
    for epoch in range(state["epoch"], schedule.epochs):
        started = time.monotonic()
        loss = _train_epoch(network, training, schedule, optimisation, epoch, device)
        accuracy, brier = _validate(validation_draws())
        if not math.isfinite(loss + brier):
            raise DataError(f"Training diverged in epoch {epoch + 1}; try a lower --rate.")
        if brier < state["best_brier"]:
            state |= {"best_brier": brier, "best": copy.deepcopy(network.state_dict())}
        state |= {
            "epoch": epoch + 1,
            "weights": network.state_dict(),
            "optimisers": [optimiser.state_dict() for optimiser in optimisation.optimisers],
        }
        with replacing(checkpoint) as file:
            torch.save(state, file)
        say(
            f"Epoch {epoch + 1}/{schedule.epochs}: loss {loss:.3f}, validation accuracy "
            f"{accuracy:.1%}, Brier {brier:.4f} ({time.monotonic() - started:.0f} s)"
        )
    network.load_state_dict(state["best"])
    if first_weights:
        torch.manual_seed(schedule.seed)
        average_if_better(network, first_weights, lambda: _validate(validation_draws())[1])
        # "best" stays as it was, so that a resumed run does not average twice.
        with replacing(checkpoint) as file:
            torch.save(state | {"kept": network.state_dict()}, file)
    if schedule.tempered:
        torch.manual_seed(schedule.seed)  # A run resumed after its last epoch gets the same draws.
        logits, labels = zip(*validation_draws(), strict=True)
        factor = best_factor(torch.cat(logits, 1), torch.cat(labels))
        scale_logits(network, factor)
        say(f"Temperature {1 / factor:.2f}, fitted on the validation images.")
    network.to("cpu", memory_format=torch.contiguous_format).eval()  # type: ignore[call-overload]


def _resume(
    checkpoint: Path, run: dict[str, Any], network: nn.Module, optimisation: Optimisation
) -> dict[str, Any]:
    state = read_checkpoint(checkpoint)
    if changed := [key for key in run if state["run"].get(key) != run[key]]:
        raise OptionError(
            f"{checkpoint} belongs to a run with other settings ({', '.join(changed)}). "
            "Repeat that run's command to resume it, or choose another --out."
        )
    network.load_state_dict(state["weights"])
    for optimiser, saved in zip(optimisation.optimisers, state["optimisers"], strict=True):
        optimiser.load_state_dict(saved)
    return state


def _train_epoch(
    network: nn.Module,
    examples: Examples,
    schedule: Schedule,
    optimisation: Optimisation,
    epoch: int,
    device: torch.device,
) -> float:
    # Seeding each epoch makes a resumed run equal to an unbroken one.
    torch.manual_seed(schedule.seed * 100_003 + epoch)
    rows = examples.rows[torch.randperm(len(examples.rows)).numpy()]
    steps = schedule.steps_for(examples)
    total_loss = torch.zeros((), device=device)
    network.train()
    for step in progress(range(steps), f"Epoch {epoch + 1}/{schedule.epochs}"):
        batch = rows[step * schedule.batch_size : (step + 1) * schedule.batch_size]
        inputs, labels = examples.take(batch, device)
        if inputs.ndim == 4:
            inputs = augment(inputs, schedule.augmentations)
            inputs = inputs.contiguous(memory_format=torch.channels_last)
        with _half_precision(device):
            loss = functional.cross_entropy(network(inputs), labels)
        network.zero_grad()
        loss.backward()  # type: ignore[no-untyped-call]
        share = optimisation.schedule(epoch * steps + step, schedule.epochs * steps)
        for optimiser in optimisation.optimisers:
            for group in optimiser.param_groups:
                group["lr"] = group["first_lr"] * share
            optimiser.step()
        total_loss += loss.detach()
    return float(total_loss) / steps


@torch.no_grad()
def _draw_logits(
    network: nn.Module, examples: Examples, batch_size: int, device: torch.device
) -> Iterator[tuple[Tensor, Tensor]]:
    """For each batch, a few draws of shape (draws, images, classes), and the labels."""
    network.eval()
    for start in range(0, len(examples.rows), batch_size):
        inputs, labels = examples.take(examples.rows[start : start + batch_size], device)
        with _half_precision(device):
            logits = torch.stack([network(inputs) for _ in range(VALIDATION_DRAWS)])
        yield logits.float(), labels


def _validate(batches: Iterator[tuple[Tensor, Tensor]]) -> tuple[float, float]:
    """Accuracy and Brier score of the mean over the draws."""
    right = brier = count = 0.0
    for logits, labels in batches:
        mean = logits.softmax(2).mean(0)
        right += float((mean.argmax(1) == labels).sum())
        brier += float((mean - functional.one_hot(labels, mean.shape[1])).square().sum())
        count += len(labels)
    return right / count, brier / count
