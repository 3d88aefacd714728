"""A pretrained backbone from Hugging Face or a local folder, under a Bayesian head."""

import inspect
import json
import logging
from collections import OrderedDict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from demur.errors import OptionError
from demur_training.extras import require_extra
from demur_training.nets.noise import Noise
from demur_training.nets.parts import Normalise, noise_by_layer

LAYERS = ("features", "dense1", "dense2")
HIDDEN = 512
IMAGENET = {"image_mean": (0.485, 0.456, 0.406), "image_std": (0.229, 0.224, 0.225)}


class Backbone(nn.Module):
    """From [0, 1] pixels, grey or RGB, to one vector an image."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.model, statistics = _load(name)
        self.normalise = Normalise(statistics["image_mean"], statistics["image_std"])
        accepted = inspect.signature(self.model.forward).parameters
        self._options = {key: True for key in ("interpolate_pos_encoding",) if key in accepted}
        for layer in self.model.modules():
            if isinstance(layer, nn.Dropout):
                layer.p = 0  # Or export would take it for noise, and run the backbone T times.

    def forward(self, pixels: Tensor) -> Tensor:
        output = self.model(pixel_values=self.normalise(pixels), **self._options)
        hidden: Tensor = output.last_hidden_state
        # A transformer's pooler is often untrained, so its first token is taken instead.
        return (
            hidden.mean((2, 3))
            if hidden.ndim == 4
            else torch.cat([hidden[:, 0], hidden.mean(1)], 1)
        )


def _load(name: str) -> tuple[Any, dict[str, Any]]:
    require_extra("hf")
    import transformers
    from transformers.utils.hub import cached_file

    # It lists the dropped classifier at length.
    logging.getLogger("transformers").setLevel(logging.ERROR)
    try:
        model = transformers.AutoModel.from_pretrained(
            name, dtype=torch.float32, trust_remote_code=False
        )
    except (OSError, ValueError, ImportError) as error:
        cause = str(error).strip().splitlines()[0]
        raise OptionError(f"The backbone '{name}' cannot be loaded: {cause}") from error
    if model.main_input_name != "pixel_values":
        raise OptionError(f"'{name}' is not a model of images.")
    try:
        found = cached_file(name, "preprocessor_config.json")
    except OSError:
        found = None
    return model, IMAGENET | (json.loads(Path(found).read_bytes()) if found else {})


def pretrained(name: str, side: int, classes: int, noise: Noise, noise_from: str) -> nn.Sequential:
    noise_of = noise_by_layer(LAYERS, noise, noise_from)
    backbone = Backbone(name).eval()
    try:
        with torch.no_grad():
            width = backbone(torch.zeros(1, 3, side, side)).shape[1]
    except (RuntimeError, ValueError, AttributeError) as error:
        raise OptionError(f"'{name}' cannot take images of --size {side}: {error}") from error
    head = nn.Sequential(
        nn.BatchNorm1d(width),
        noise_of["features"].on_units(),
        noise_of["dense1"].on_weights(nn.Linear(width, HIDDEN)),
        nn.ReLU(),
        noise_of["dense1"].on_units(),
        noise_of["dense2"].on_weights(nn.Linear(HIDDEN, classes)),
    )
    return nn.Sequential(OrderedDict(backbone=backbone, head=head))
