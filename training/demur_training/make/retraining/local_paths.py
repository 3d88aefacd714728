"""Keeping paths out of a bundle. It holds their hashes, which only this machine can look up."""

import hashlib
import os
import re
from pathlib import Path
from typing import Any

from demur.core.files import write_atomically
from demur.core.settings import read_settings
from demur_training.progress import warn

HIDDEN = re.compile(r"local:([0-9a-f]{32})")
FOLDER = "paths"


def hide(value: Any) -> Any:
    """A JSON value, with a hash in place of each absolute path, also that of a backbone."""
    if isinstance(value, dict):
        return {name: hide(each) for name, each in value.items()}
    if isinstance(value, list):
        return [hide(each) for each in value]
    if not (isinstance(value, str) and Path(re.sub("^(hf|timm):", "", value)).is_absolute()):
        return value
    digest, folder = hashlib.sha256(os.fsencode(value)).hexdigest()[:32], _folders()[0]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        write_atomically(folder / digest, os.fsencode(value))
    except OSError as error:
        warn(f"Cannot write to {folder}: {error.strerror}. `demur retrain` will need --data.")
    return f"local:{digest}"


def look_up(value: Any) -> Any:
    """The reverse of `hide`. A hash that this machine does not know stays as it is."""
    if isinstance(value, dict):
        return {name: look_up(each) for name, each in value.items()}
    if isinstance(value, list):
        return [look_up(each) for each in value]
    hidden = HIDDEN.fullmatch(value) if isinstance(value, str) else None
    for file in (folder / hidden[1] for folder in _folders()) if hidden else ():
        if file.is_file():
            return os.fsdecode(file.read_bytes())
    return value


def _folders() -> list[Path]:
    """A service may have a data folder of its own, which `demur train` did not know of."""
    settings = read_settings()
    usual = settings.model_copy(update={"data_dir": None})
    return [settings.data_folder / FOLDER, usual.data_folder / FOLDER]
