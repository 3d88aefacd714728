"""The models of timm: what input one takes, and one as a backbone."""

import math
from typing import Any

from torch import Tensor, nn

from demur.core.errors import DemurError, OptionError
from demur.images import Preprocessing
from demur_training.networks.layers import Normalise
from demur_training.networks.processors import Colours, ModelInput

try:
    import timm.data
except (ImportError, RuntimeError) as error:
    raise DemurError(
        f"timm cannot be imported ({error}). It needs a torchvision that was built for your torch.",
        code="missing_extra",
    ) from error

__all__ = ["TimmBackbone", "model_input", "timm"]

RESIZE_BY_CROP_MODE = {"squash": "stretch", "border": "pad"}


class TimmBackbone(nn.Module):
    """From [0, 1] pixels, grey or RGB, to the vector that the model's classifier would see."""

    def __init__(self, name: str) -> None:
        super().__init__()
        try:
            self.model = timm.create_model(name, pretrained=True, num_classes=0, exportable=True)
        except (RuntimeError, OSError, ValueError) as error:
            cause = str(error).strip().splitlines()[0]
            raise OptionError(f"The backbone '{name}' cannot be loaded: {cause}") from error
        self.input = model_input(self.model, name)
        self.normalise = Normalise(self.input.colours.mean, self.input.colours.std)

    def forward(self, pixels: Tensor) -> Tensor:
        features: Tensor = self.model(self.normalise(pixels))
        return features


def model_input(model: Any, name: str) -> ModelInput:
    settings = timm.data.resolve_model_data_config(model)
    channels, height, width = settings["input_size"]
    mean, std, crop_pct = tuple(settings["mean"]), tuple(settings["std"]), settings["crop_pct"]
    if channels not in (1, 3) or not len(mean) == len(std) == channels:
        raise OptionError(
            f"The model in {name} takes {channels} channels, and has a mean for {len(mean)}; "
            "Demur needs both to be 1 or 3."
        )
    resize = RESIZE_BY_CROP_MODE.get(settings["crop_mode"], "crop")
    scaling = {
        "library": "timm",
        "width": math.floor(width / crop_pct),
        "height": math.floor(height / crop_pct),
        "interpolation": settings["interpolation"],
        "fill": [round(255 * value) for value in mean] if resize == "pad" else [0],
    }
    colour = "rgb" if channels == 3 else "grey"
    preprocessing = Preprocessing.model_validate(
        {"width": width, "height": height, "colour": colour, "resize": resize, "scaling": scaling}
    )
    found = ModelInput(preprocessing, Colours(mean, std))
    transform, mode = timm.data.create_transform(**settings), "RGB" if channels == 3 else "L"
    if not found.reproduces(lambda image: transform(image.convert(mode)).numpy()):
        raise OptionError(f"Demur cannot prepare images as timm does for {name}.")
    return found
