"""Exporting a PyTorch network that was trained elsewhere as a bundle."""

import copy
import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, TypeVar

import numpy as np
import torch
from pydantic import ValidationError
from torch import Tensor, nn

from demur.bundles import MODEL_CARD
from demur.core.errors import ExportError, OptionError
from demur.core.files import write_atomically
from demur.core.settings import read_settings
from demur.images import Pixels, Preprocessing
from demur_training.data import Split, load_dataset
from demur_training.data.dealing import SplitData
from demur_training.data.history import History
from demur_training.data.splits import guide_flags
from demur_training.make.finishing import add_checks
from demur_training.networks.exporting import as_planes, export_network
from demur_training.networks.layers import Normalise
from demur_training.networks.tracing import find_sites
from demur_training.options import FinishOptions
from demur_training.reports.model_card import exported_card
from demur_training.tasks.reading import open_source
from demur_training.writing import staging

Network = TypeVar("Network", bound=nn.Module)


def export(
    module: nn.Module,
    out: str | os.PathLike[str],
    *,
    classes: Sequence[str],
    size: int | tuple[int, int],
    mean: float | Sequence[float] = 0.0,
    std: float | Sequence[float] = 1.0,
    colour: Literal["rgb", "grey"] = "rgb",
    resize: Literal["crop", "pad", "stretch"] = "crop",
    intensity_range: tuple[float, float] | None = None,
    training_data: str | os.PathLike[str] | None = None,
    samples: int = 100,
    seed: int = 0,
) -> Path:
    """Turn a network that has dropout into a bundle in the folder `out`. It is left unchanged.

    The network takes `(pixels / 255 - mean) / std` of shape (N, C, H, W), where `size` is a side
    or (H, W), and returns (N, K) logits, log probabilities or probabilities. With
    `training_data`, the bundle can tell unfamiliar images, and never calibrates on those it saw.
    The bundle refers every image until `demur calibrate` gives it a policy.
    """
    if not isinstance(module, nn.Module):
        raise OptionError(
            f"export takes a torch.nn.Module, not a {type(module).__name__}. "
            "For a saved model, such as an ONNX file, use `demur import`."
        )
    height, width = (size, size) if isinstance(size, int) else size
    if isinstance(classes, str):
        raise OptionError("classes must be a list of names, not one string.")
    classes = [str(name) for name in classes]
    repeated = [name for name, count in Counter(classes).items() if count > 1]
    if repeated:
        raise OptionError(f"classes must hold different names, but '{repeated[0]}' is repeated.")
    if len(classes) < 2:
        raise OptionError("classes must hold two or more different names.")
    if samples < 2 or seed < 0:
        raise OptionError("samples must be 2 or more, and seed must not be negative.")
    try:
        preprocessing = Preprocessing(
            width=width,
            height=height,
            colour=colour,
            resize=resize,
            intensity_range=intensity_range,
        )
    except ValidationError as error:
        first = error.errors()[0]
        raise OptionError(f"Invalid {'.'.join(map(str, first['loc']))}: {first['msg']}.") from error

    probes = np.random.default_rng(0).integers(256, size=(2, *preprocessing.shape), dtype=np.uint8)
    normalise = Normalise(np.ravel(mean).tolist(), np.ravel(std).tolist())
    network = _with_logits(copy.deepcopy(module).cpu().float(), normalise, probes, len(classes))
    dataset = load_dataset(open_source(training_data), preprocessing) if training_data else None
    with staging(Path(out)) as folder:
        bundle, difference = export_network(
            network, folder, classes, preprocessing, probes, samples, seed
        )
        if dataset is not None:
            # Where the data has splits, the network is taken not to have seen the later two.
            seen = np.flatnonzero(dataset.given_splits <= Split.VALIDATION)
            History.empty().adding(Split.TRAINING, dataset, seen).write(folder)
            held = guide_flags(seen, dataset.clusters, dataset.fingerprints)
            splits = np.full(len(dataset), Split.LEFT_OUT, dtype=np.int8)
            splits[seen] = np.where(held, Split.VALIDATION, Split.TRAINING)
            bundle = add_checks(
                bundle, SplitData(dataset, splits), FinishOptions(), read_settings()
            )
        card = exported_card(bundle, type(module).__name__, difference)
        write_atomically(folder / MODEL_CARD, card)
    return Path(out)


def add_dropout(module: Network, rate: float = 0.2, *, before: Sequence[str] = ()) -> Network:
    """Put dropout before the named layers, or else before the last dense layer or convolution.

    `module` is changed in place and its saved weights still load. Fine-tune it before export.
    """
    if not isinstance(module, nn.Module):
        raise OptionError(f"add_dropout takes a torch.nn.Module, not a {type(module).__name__}.")
    if not 0 < rate < 1:
        raise OptionError(f"The rate must lie between 0 and 1, not {rate}.")
    layers = {
        name: layer
        for name, layer in module.named_modules()
        if isinstance(layer, nn.Linear | nn.Conv2d)
    }
    if not layers:
        raise OptionError("The network has no dense layer or convolution to put dropout before.")
    if not before:
        before = list(layers)[-1:]
    elif isinstance(before, str):
        before = [before]
    for name in before:
        if name not in layers:
            raise OptionError(f"'{name}' is not among {', '.join(layers)}.")
        layer = layers[name]
        if not hasattr(layer, "input_dropout"):
            layer.register_forward_pre_hook(_drop_input)
        layer.add_module("input_dropout", nn.Dropout(rate).train(layer.training))
    return module


def _drop_input(layer: nn.Module, inputs: tuple[Tensor, ...]) -> Any:
    return layer.get_submodule("input_dropout")(*inputs)


class _Logits(nn.Module):
    def __init__(self, module: nn.Module, normalise: Normalise) -> None:
        super().__init__()
        self.module, self.normalise = module, normalise
        self.gives_probabilities = False

    def forward(self, pixels: Tensor) -> Tensor:
        output = self.module(self.normalise(pixels))
        values = getattr(output, "logits", output)
        if not isinstance(values, Tensor):
            raise ExportError(f"The network returns a {type(output).__name__}, not one tensor.")
        return values.clamp_min(1e-30).log() if self.gives_probabilities else values


@torch.no_grad()
def _with_logits(module: nn.Module, normalise: Normalise, probes: Pixels, classes: int) -> _Logits:
    network, planes = _Logits(module, normalise).eval(), as_planes(probes)
    try:
        output = network(planes)
    except (RuntimeError, ValueError, TypeError) as error:
        raise ExportError(
            f"The network fails on input of shape {tuple(planes.shape)}; check size and colour. "
            f"{error}"
        ) from error
    if output.shape != (len(probes), classes):
        raise ExportError(
            f"For {len(probes)} images the network returns shape {tuple(output.shape)}, "
            f"not one value for each of the {classes} classes."
        )
    if not find_sites(network, planes):
        raise ExportError(
            "The network has no dropout that runs, so its draws would all be the same. Call "
            "demur_training.add_dropout(module), fine-tune it for a few epochs, and export again."
        )
    sums_to_one = torch.allclose(output.sum(1), torch.ones(len(probes)), atol=1e-4)
    network.gives_probabilities = sums_to_one and bool((output >= 0).all())
    return network
