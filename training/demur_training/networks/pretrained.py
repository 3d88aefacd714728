"""A pretrained backbone of transformers or timm, under a Bayesian head."""

import inspect
import json
import logging
from collections import OrderedDict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from demur.core.errors import OptionError
from demur.images import Preprocessing
from demur_training.extras import require_extra
from demur_training.networks.layers import Noise, Normalise, noise_by_layer
from demur_training.networks.processors import Colours, ModelInput, load_processor, read_processor

LAYERS = ("features", "dense1", "dense2")
HIDDEN = 512
IMAGENET = {"image_mean": (0.485, 0.456, 0.406), "image_std": (0.229, 0.224, 0.225)}


class Backbone(nn.Module):
    """From [0, 1] pixels, grey or RGB, to one vector an image."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.model, colours = _load(name), _colours(name)
        self.normalise, self._bgr = Normalise(colours.mean, colours.std), colours.bgr
        accepted = inspect.signature(self.model.forward).parameters
        self._options = {key: True for key in ("interpolate_pos_encoding",) if key in accepted}

    def run(self, pixels: Tensor, **options: bool) -> Any:
        pixels = pixels.flip(1) if self._bgr else pixels
        return self.model(pixel_values=self.normalise(pixels), **self._options, **options)

    def forward(self, pixels: Tensor) -> Tensor:
        hidden: Tensor = self.run(pixels).last_hidden_state
        # A transformer's pooler is often untrained, so its first token is taken instead.
        return (
            hidden.mean((2, 3))
            if hidden.ndim == 4
            else torch.cat([hidden[:, 0], hidden.mean(1)], 1)
        )


def own_preprocessing(net: str, side: int | None) -> Preprocessing | None:
    """The resizing of the backbone's processor, in proportion to `side` if that is given.

    None if the backbone has no processor that Demur can follow, or takes no square images.
    """
    library, _, name = net.partition(":")
    found = _timm_backbone(name).input if library == "timm" else _model_input(name)
    if found is None or found.preprocessing.width != found.preprocessing.height:
        return None
    own = found.preprocessing.model_dump()
    side = side or own["width"]
    for edge in ("width", "height"):
        own["scaling"][edge] = round(own["scaling"][edge] * side / own[edge])
        own[edge] = side
    return Preprocessing.model_validate(own)


def _timm_backbone(name: str) -> Any:
    require_extra("timm")
    from demur_training.networks.timm_models import TimmBackbone

    return TimmBackbone(name)


def _transformers() -> Any:
    require_extra("hf")
    import transformers

    # It lists the dropped classifier at length.
    logging.getLogger("transformers").setLevel(logging.ERROR)
    transformers.utils.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    return transformers


def _load(name: str) -> Any:
    auto = _transformers().AutoModel
    try:
        # The fused attention exports with a needless mask, which takes a tenth of each pass.
        model = auto.from_pretrained(
            name, dtype=torch.float32, trust_remote_code=False, attn_implementation="eager"
        )
    except (OSError, ValueError, ImportError) as error:
        cause = str(error).strip().splitlines()[0]
        raise OptionError(f"The backbone '{name}' cannot be loaded: {cause}") from error
    if model.main_input_name != "pixel_values":
        raise OptionError(f"'{name}' is not a model of images.")
    return model


def _model_input(name: str) -> ModelInput | None:
    _transformers()
    try:
        return read_processor(load_processor(name))
    except Exception:  # A backbone needs no processor, and odd ones raise nearly anything.
        return None


def _colours(name: str) -> Colours:
    found = _model_input(name)
    if found:
        return found.colours
    try:
        file = _transformers().utils.cached_file(name, "preprocessor_config.json")
    except OSError:
        file = None
    statistics = IMAGENET | (json.loads(Path(file).read_bytes()) if file else {})
    return Colours(statistics["image_mean"], statistics["image_std"])


def pretrained(net: str, side: int, classes: int, noise: Noise, noise_from: str) -> nn.Sequential:
    library, _, name = net.partition(":")
    backbone = (_timm_backbone(name) if library == "timm" else Backbone(name)).eval()
    for layer in backbone.modules():
        if isinstance(layer, nn.Dropout):
            layer.p = 0  # Or export would take it for noise, and run the backbone T times.
    try:
        with torch.no_grad():
            width = backbone(torch.zeros(1, 3, side, side)).shape[1]
    except (RuntimeError, ValueError, AttributeError, AssertionError) as error:
        raise OptionError(f"'{name}' cannot take images of --size {side}: {error}") from error
    return under_dense_head(backbone, width, classes, noise, noise_from)


def under_dense_head(
    backbone: nn.Module, width: int, classes: int, noise: Noise, noise_from: str
) -> nn.Sequential:
    noise_of = noise_by_layer(LAYERS, noise, noise_from)
    head = nn.Sequential(
        nn.BatchNorm1d(width),
        noise_of["features"].on_units(),
        noise_of["dense1"].on_weights(nn.Linear(width, HIDDEN)),
        nn.ReLU(),
        noise_of["dense1"].on_units(),
        noise_of["dense2"].on_weights(nn.Linear(HIDDEN, classes)),
    )
    return nn.Sequential(OrderedDict(backbone=backbone, head=head))
