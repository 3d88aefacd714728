"""Loading an image classifier of timm, with no pickle from its files."""

from collections.abc import Mapping
from typing import Any

from demur.core.errors import NotFoundError, OptionError
from demur_training.make.importing.hub_files import WEIGHTS, ModelFiles
from demur_training.make.importing.hub_graph import HubModel
from demur_training.networks.timm_models import model_input, timm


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
    """The model in these files.

    One of timm's own models, named by `registered_name`, takes its settings from timm.
    """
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
    subset = None if classes else timm.data.infer_imagenet_subset(model)
    if subset:
        classes = tuple(timm.data.ImageNetInfo(subset).label_descriptions())
        note = f"Assuming that the classes are those of {subset}; else use --classes."
    return HubModel(model, model_input(model, files.name), model.num_classes, classes, note)


def _own_classes(settings: Mapping[str, Any], count: int) -> tuple[str, ...]:
    names = settings.get("label_names") or ()
    if isinstance(names, Mapping):
        names = [names.get(str(k), k) for k in range(count)]
    return tuple(map(str, names))
