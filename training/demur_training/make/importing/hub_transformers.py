"""Loading a classifier or detector of transformers, with no code and no pickle from its files."""

from typing import Any

import torch
import transformers
from safetensors.torch import load_file
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES,
    MODEL_FOR_OBJECT_DETECTION_MAPPING_NAMES,
)

from demur.core.errors import OptionError
from demur_training.extras import require_extra
from demur_training.make.importing.hub_files import PROCESSOR_FILES, ModelFiles
from demur_training.make.importing.hub_graph import HubModel
from demur_training.make.importing.hub_resnets import own_resnet, renamed
from demur_training.networks.processors import ModelInput, load_processor, read_processor

# The `problem_type` of a model that measures.
GIVES_NUMBERS = "regression"


def load_transformers(files: ModelFiles) -> HubModel:
    kind = _model_class(files)
    if files.config.get("problem_type") == GIVES_NUMBERS:
        raise OptionError(f"The model in {files.name} predicts numbers; export it to ONNX.")
    if files.config.get("quantization_config"):
        raise OptionError(f"The model in {files.name} is quantised; import the original.")
    detects = kind.__name__ in MODEL_FOR_OBJECT_DETECTION_MAPPING_NAMES.values()
    model_input, processor = _model_input(files, any_shape=detects)
    config = kind.config_class.from_dict(files.config)

    # Given the weights, transformers opens none of the files that the folder's JSON may name.
    weights = {name: w for file in files.fetch_weights() for name, w in load_file(file).items()}
    if getattr(getattr(config, "backbone_config", None), "model_type", "") == "timm_backbone":
        resnet = own_resnet(config.backbone_config)
        if resnet:
            config.backbone_config, weights = resnet, renamed(weights)
        else:
            require_extra("timm")
    transformers.utils.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    model, loading = kind.from_pretrained(
        None,
        config=config,
        state_dict=weights,
        dtype=torch.float32,
        # A config may otherwise ask for attention code from the hub.
        attn_implementation="eager",
        ignore_mismatched_sizes=True,
        output_loading_info=True,
    )
    unset = {*loading["missing_keys"], *(name for name, *_ in loading["mismatched_keys"])}
    if unset:
        raise OptionError(
            f"The weights in {files.name} do not fit its config.json: {min(unset)} is missing, or "
            "has another shape."
        )
    names = tuple(str(config.id2label[k]) for k in range(config.num_labels))
    unnamed = names == tuple(f"LABEL_{k}" for k in range(len(names)))
    box_reader = processor if detects else None
    return HubModel(model, model_input, len(names), () if unnamed else names, box_reader=box_reader)


def _model_class(files: ModelFiles) -> Any:
    family = files.config["model_type"]
    if family not in transformers.CONFIG_MAPPING:
        raise OptionError(
            f"transformers {transformers.__version__} does not know the '{family}' model in "
            f"{files.name}, and Demur runs no code that comes with a model."
        )
    listed = MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES.get(family, ())
    classifiers = (listed,) if isinstance(listed, str) else listed
    saved_as = (files.config.get("architectures") or [*classifiers, family])[0]
    if saved_as in (*classifiers, MODEL_FOR_OBJECT_DETECTION_MAPPING_NAMES.get(family)):
        return getattr(transformers, saved_as)
    if classifiers and saved_as.endswith("Model"):
        raise OptionError(
            f"The model in {files.name} is a backbone with no classes ({saved_as}). Train a head "
            "on it with `demur train --net hf:NAME`."
        )
    raise OptionError(f"The model in {files.name} is no classifier of images, but a {saved_as}.")


def _model_input(files: ModelFiles, any_shape: bool) -> tuple[ModelInput, Any]:
    if not any((files.folder / name).is_file() for name in PROCESSOR_FILES):
        raise OptionError(
            f"There is no {PROCESSOR_FILES[0]} in {files.name} to say how images are prepared. "
            "Save the model's image processor beside it, with save_pretrained."
        )
    processor = load_processor(str(files.folder))
    found = read_processor(processor, any_shape)
    if found:
        return found, processor
    raise OptionError(
        f"Demur cannot prepare images as the {type(processor).__name__} in {files.name} does. It "
        "can scale a picture and cut a fixed size from its centre."
    )
