"""Telling what kind of model was named, and opening it."""

from collections.abc import Sequence
from pathlib import Path

from demur_training.importing.hub import is_hub_model, open_hub
from demur_training.importing.network import Network
from demur_training.importing.onnx_file import open_onnx
from demur_training.importing.options import ImportOptions


def open_network(options: ImportOptions, data_classes: Sequence[str] | None) -> Network:
    """`data_classes` are those of `--data`, for a model that does not name its own."""
    if is_hub_model(options.model):
        return open_hub(options, data_classes)
    return open_onnx(Path(options.model), options, data_classes)
