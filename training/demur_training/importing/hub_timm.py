"""Loading an image classifier of timm, with no pickle from its files."""

import math
from collections.abc import Mapping
from typing import Any

from demur.errors import DemurError, NotFoundError, OptionError
from demur.images import Preprocessing
from demur_training.importing.hub_files import WEIGHTS, ModelFiles
from demur_training.importing.hub_graph import HubModel
from demur_training.nets.processors import Colours, ModelInput

try:
    import timm.data
except (ImportError, RuntimeError) as error:
    raise DemurError(
        f"timm cannot be imported ({error}). It needs a torchvision that was built for your torch.",
        code="missing_extra",
    ) from error

RESIZE_BY_CROP_MODE = {"squash": "stretch", "border": "pad"}


def repository_of(name: str) -> str:
    """Where the weights of one of timm's own models are. Without a tag, its default ones."""
    try:
        repository = getattr(timm.models.get_pretrained_cfg(name), "hf_hub_id", None)
    except RuntimeError:  # The architecture is known, and the tag is not.
        repository = None
    if not repository:
        raise NotFoundError(
            f"timm {timm.__version__} has no trained model '{name}' on Hugging Face; "
            "timm.list_pretrained() lists its names."
        )
    return str(repository)


def load_timm(files: ModelFiles, registered_name: str | None) -> HubModel:
    """One of timm's own models, named by `registered_name`, takes its settings from timm."""
    outputs = files.config.get("num_classes")
    if outputs == 0:
        raise OptionError(f"The model in {files.name} is a backbone with no classes.")
    # With this file in the folder, timm looks at no other.
    if [file.name for file in files.fetch_weights()] != [WEIGHTS]:
        raise OptionError(f"timm needs the weights in {files.name} as one file, {WEIGHTS}.")
    model: Any = timm.create_model(
        registered_name or f"local-dir:{files.folder}",
        pretrained=True,
        pretrained_cfg_overlay={"source": "local-dir", "file": str(files.folder)},
        exportable=True,
    )
    # timm would have put a random head in place of the saved one.
    if outputs not in (None, model.num_classes) and not registered_name:
        raise OptionError(f"The config.json in {files.name} gives two numbers of classes.")

    classes, note = _own_classes(model.pretrained_cfg, model.num_classes), None
    if not classes and (subset := timm.data.infer_imagenet_subset(model)):
        classes = tuple(timm.data.ImageNetInfo(subset).label_descriptions())
        note = f"Assuming that the classes are those of {subset}; else use --classes."
    return HubModel(model, _model_input(files, model), model.num_classes, classes, note)


def _own_classes(settings: Mapping[str, Any], count: int) -> tuple[str, ...]:
    names = settings.get("label_names") or ()
    if isinstance(names, Mapping):
        names = [names.get(str(k), k) for k in range(count)]
    return tuple(map(str, names))


def _model_input(files: ModelFiles, model: Any) -> ModelInput:
    settings = timm.data.resolve_model_data_config(model)
    channels, height, width = settings["input_size"]
    mean, std, crop_pct = tuple(settings["mean"]), tuple(settings["std"]), settings["crop_pct"]
    if channels not in (1, 3) or not len(mean) == len(std) == channels:
        raise OptionError(
            f"The model in {files.name} takes {channels} channels, and has a mean for {len(mean)}; "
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
        raise OptionError(f"Demur cannot prepare images as timm does for {files.name}.")
    return found
