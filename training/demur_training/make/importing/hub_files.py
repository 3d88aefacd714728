"""The files of a model that is on Hugging Face, or in a folder saved by transformers or timm."""

import json
import sys
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from demur.core.errors import NotFoundError, OptionError, ServiceError

CONFIG = "config.json"
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
WEIGHTS = "model.safetensors"
SHARDS = "model-*-of-*.safetensors"


@dataclass(frozen=True)
class ModelFiles:
    # For messages and the model card, so it holds no path.
    name: str
    folder: Path
    config: dict[str, Any]
    # Where the weights are still to be downloaded from. None for a user's own folder.
    repository: str | None = None

    @classmethod
    def in_folder(cls, folder: Path) -> "ModelFiles":
        name = f"the folder {folder.resolve().name}"
        return cls(name, folder, _read_config(name, folder))

    @classmethod
    def from_hub(cls, name: str, repository: str) -> "ModelFiles":
        """Download all but the weights, so that a model of another kind is refused quickly."""
        folder = _download(repository, [CONFIG, *PROCESSOR_FILES], revision=None, bars=False)
        return cls(name, folder, _read_config(name, folder), repository)

    @property
    def origin(self) -> str:
        # The cache names each folder after its commit.
        return f"{self.name} (commit {self.folder.name[:10]})" if self.repository else self.name

    def fetch_weights(self) -> list[Path]:
        """The files of weights, downloaded if need be. They are safetensors, and never a pickle."""
        from safetensors import SafetensorError, safe_open

        if self.repository:
            _download(self.repository, [WEIGHTS, SHARDS], self.folder.name, sys.stderr.isatty())
        files = [*self.folder.glob(WEIGHTS)] or sorted(self.folder.glob(SHARDS))
        if not files:
            raise OptionError(
                f"There is no {WEIGHTS} in {self.name}. Demur opens no pickle, such as "
                "pytorch_model.bin, because one can run code. If you trust the model, load it with "
                "its library and save it as safetensors."
            )
        for file in files:
            try:
                safe_open(file, "numpy")
            except (OSError, SafetensorError) as error:
                raise OptionError(f"The {file.name} in {self.name} is damaged: {error}.") from error
        return files


def _read_config(name: str, folder: Path) -> dict[str, Any]:
    if not (folder / CONFIG).is_file():
        raise OptionError(f"There is no {CONFIG} in {name}, as transformers and timm save one.")
    try:
        config = json.loads((folder / CONFIG).read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise OptionError(f"The {CONFIG} in {name} is damaged: {error}.") from error
    if not isinstance(config, dict) or not config.keys() & {"model_type", "architecture"}:
        raise OptionError(f"The {CONFIG} in {name} is not one that transformers or timm saved.")
    return config


def _download(repository: str, files: list[str], revision: str | None, bars: bool) -> Path:
    from huggingface_hub import errors, snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    try:
        with nullcontext() if bars else disable_progress_bars():
            return Path(snapshot_download(repository, revision=revision, allow_patterns=files))
    except errors.HFValidationError as error:
        raise OptionError(
            f"'{repository}' is neither a folder nor the name of a model on Hugging Face, such as "
            "microsoft/resnet-50."
        ) from error
    except Exception as error:  # Those of the HTTP library come through as they are.
        answered = error if isinstance(error, errors.HfHubHTTPError) else error.__cause__
        if isinstance(answered, errors.HfHubHTTPError) and answered.response.status_code < 405:
            raise NotFoundError(
                f"Hugging Face has no model '{repository}' that you may read. Check the name; a "
                "private or gated model needs `hf auth login` first."
            ) from error
        cause = " ".join(str(error.__cause__ or error).split()).rstrip(".")[:200]
        raise ServiceError(
            f"'{repository}' cannot be downloaded from Hugging Face ({cause}). Check the "
            "connection, or import a folder with the model's files."
        ) from error
