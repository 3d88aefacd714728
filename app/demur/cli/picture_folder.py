"""The folder in which `demur predict --out` writes masks and maps."""

import base64
import os
from collections.abc import Mapping, Sequence
from itertools import count
from pathlib import Path

from demur.core.errors import OptionError
from demur.core.schemas.replies import AnyAssessment
from demur.tasks.outputs.layout import Output


class PictureFolder:
    """Mirrors the images' own folders: `a/b.jpg` gets `a/b_mask.png`. It overwrites nothing."""

    def __init__(self, folder: Path, paths: Sequence[Path], outputs: Mapping[str, Output]) -> None:
        self._folder = folder
        self._pictures = {name: output for name, output in outputs.items() if output.is_picture}
        self.include = tuple(sorted({each.extra for each in self._pictures.values() if each.extra}))
        if not self._pictures:
            raise OptionError("--out writes masks and maps, which only a segmentation model gives.")
        # A user's own masks are often named just as these are.
        if folder.exists() and not (folder.is_dir() and next(folder.iterdir(), None) is None):
            raise OptionError(f"--out must be a new or empty folder, and {folder} is not.")
        if any(path.is_dir() and folder.resolve().is_relative_to(path.resolve()) for path in paths):
            raise OptionError("--out is inside a folder of images, where it would be read in turn.")
        self._root = Path(
            os.path.commonpath(_absolute(path if path.is_dir() else path.parent) for path in paths)
        )
        folder.mkdir(parents=True, exist_ok=True)

    def write(self, image: Path, reply: AnyAssessment) -> dict[str, Path]:
        """Return each picture's file, by the picture's name."""
        place = self._folder / _absolute(image).relative_to(self._root)
        place.parent.mkdir(parents=True, exist_ok=True)
        texts = {name: output.read(reply)[0] for name, output in self._pictures.items()}
        # Images that differ only in their ending would share a name.
        for number in count(1):
            stem = place.stem if number == 1 else f"{place.stem}-{number}"
            files = {name: place.with_name(f"{stem}_{name}.png") for name in texts if texts[name]}
            if not any(file.exists() for file in files.values()):
                break
        for name, file in files.items():
            file.write_bytes(base64.b64decode(texts[name]))
        return files


def _absolute(path: Path) -> Path:
    """Without `..`, which could lead out of the folder, and without following links."""
    return Path(os.path.abspath(path))  # noqa: PTH100
