"""A run's checkpoints, and `--from`: continuing from those of a finished run."""

import pickle
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from demur.bundles import Bundle, member_file
from demur.core.errors import DataError, OptionError
from demur_training.options import TrainOptions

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


@dataclass(frozen=True)
class EarlierRun:
    bundle: Bundle
    settings: dict[str, Any]
    weights: dict[str, Tensor]

    @classmethod
    def open(cls, folder: Path, member: int = 0) -> "EarlierRun":
        """The finished run in a folder, with one member's weights.

        A member that the run did not have starts from its first.
        """
        if not (folder / CHECKPOINT).is_file():
            raise OptionError(f"--from needs a folder of `demur train`, with its {CHECKPOINT}.")
        own = checkpoint_of(folder, member)
        state = read_checkpoint(own if own.is_file() else folder / CHECKPOINT)
        return cls(Bundle.open(folder), state["run"], state.get("kept", state["best"]))

    def complete(self, options: TrainOptions) -> TrainOptions:
        """Fill in `options` from this run. Refuse another network or preprocessing."""
        form, task = self.bundle.manifest.preprocessing, self.bundle.manifest.task
        if options.task != task:
            raise OptionError(f"--from names a {task} model, but this data is for {options.task}.")
        fixed: dict[str, Any] = {
            "net": self.settings["net"],
            "noise_from": self.settings["noise-from"],
            "size": self.settings.get("size", form.width),
            "colour": form.colour,
            "resize": form.resize,
            "intensity_range": form.intensity_range,
        }
        for name, value in fixed.items():
            if getattr(options, name) not in (None, value):
                flag = name.replace("_", "-")
                raise OptionError(f"--{flag} cannot change with --from; that run had {value}.")
        return replace(
            options,
            noise=options.noise or self.settings["noise"],
            rate=self.settings["rate"] if options.rate is None else options.rate,
            augment=options.augment or self.settings["augment"],
            **fixed,
        )

    def load_into(self, network: nn.Module, classes: tuple[str, ...]) -> None:
        """Copy the weights. In the output layer, copy only those of classes that both runs have."""
        before = self.bundle.manifest.classes
        kept = [(row, before.index(name)) for row, name in enumerate(classes) if name in before]
        # DropConnect wraps its layers, and the noise may differ between the runs.
        state, weights = (
            {name.replace(".layer.", "."): tensor for name, tensor in each.items()}
            for each in (network.state_dict(), self.weights)
        )
        output_layer = list(state)[-1].rpartition(".")[0]
        for name, tensor in weights.items():
            if classes == before or name.rpartition(".")[0] != output_layer:
                state[name].copy_(tensor)
                continue
            # In a segmentation network, each class has several rows.
            rows, earlier_rows = state[name].chunk(len(classes)), tensor.chunk(len(before))
            for row, earlier_row in kept:
                rows[row].copy_(earlier_rows[earlier_row])
