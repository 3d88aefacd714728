"""Reading how transformers prepares an image for a model, so that Demur can do the same.

Each family of models has a processor with options of its own. So the colours are measured from
what the processor returns, and a way of resizing is taken only if it gives the same pixels.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from demur.images import Preprocessing, read_pixels

# From an RGB image to the (C, H, W) values that the model takes.
Process = Callable[[Image.Image], NDArray[np.float32]]

# Odd sizes, both ways up, so that each rounding shows.
PROBE_SIZES = ((331, 250), (257, 403), (122, 75))
# In steps of an 8-bit pixel.
TOLERANCE = 0.01
# A graph for any size is exported on the assumption that no map shrinks to one pixel.
LEAST_SIDE = 33


@dataclass(frozen=True)
class Colours:
    """The model takes (pixels - mean) / std, from pixels in [0, 1] that are in its own order."""

    mean: tuple[float, ...]
    std: tuple[float, ...]
    bgr: bool = False


@dataclass(frozen=True)
class ModelInput:
    preprocessing: Preprocessing
    colours: Colours

    def describe(self) -> str:
        form, scaling = self.preprocessing, self.preprocessing.scaling
        assert scaling is not None
        how = {"crop": "scaled to cover", "pad": "scaled to fit in", "stretch": "stretched to"}
        mean, std = (
            ", ".join(f"{x:.4g}" for x in row) for row in (self.colours.mean, self.colours.std)
        )
        size = f"{how[form.resize]} {scaling.width} by {scaling.height} pixels"
        seen = f"the central {form.width} by {form.height}"
        if form.free_shape:
            size += f", with a shorter side of at most {form.free_shape.shorter_side}"
            seen = "all of it"
        return (
            f"As in {scaling.library}, an image is {size} ({scaling.interpolation}), and the model "
            f"sees {seen}, in {'bgr' if self.colours.bgr else form.colour}, with mean {mean} and "
            f"deviation {std}."
        )

    def reproduces(self, process: Process) -> bool:
        """Whether Demur's pixels are those of `process`, on pictures of noise."""
        rng = np.random.default_rng(0)
        for width, height in PROBE_SIZES:
            image = Image.fromarray(rng.integers(256, size=(height, width, 3), dtype=np.uint8))
            theirs = process(image).transpose(1, 2, 0)
            ours = read_pixels(image, self.preprocessing)[..., :: -1 if self.colours.bgr else 1]
            if theirs.shape != ours.shape:
                return False
            theirs = 255 * (theirs * self.colours.std + self.colours.mean)
            if not np.abs(ours - theirs).max() <= TOLERANCE:
                return False
        return True


def load_processor(name: str) -> Any:
    """The Pillow form, which is the same with and without torchvision. `name` may be a folder."""
    from transformers import AutoImageProcessor

    auto: Any = AutoImageProcessor
    return auto.from_pretrained(name, backend="pil", trust_remote_code=False)


def read_processor(processor: Any, any_shape: bool = False) -> ModelInput | None:
    """The input that a processor of transformers makes. None if Demur cannot make the same.

    Only with `any_shape` may it follow each picture's proportions.
    """
    means = processor.image_mean
    grey = isinstance(means, list | tuple) and len(means) == 1
    process = partial(_process, processor, grey)
    black = process(Image.new("RGB", (64, 64), "black"))
    if black.ndim != 3 or len(black) != (1 if grey else 3):
        return None
    colours = _measure_colours(process)
    if colours is None:
        return None
    _, height, width = black.shape
    interpolation = Image.Resampling(processor.resample).name.lower()
    for form, scaling in _ways_to_resize(processor, width, height):
        scaling |= {"library": "transformers", "interpolation": interpolation}
        form |= {"colour": "grey" if grey else "rgb", "scaling": scaling}
        preprocessing = Preprocessing.model_validate(form)
        found = ModelInput(preprocessing, colours)
        if (any_shape or not preprocessing.free_shape) and found.reproduces(process):
            return found
    return None


def _process(processor: Any, grey: bool, image: Image.Image) -> NDArray[np.float32]:
    values = processor(image.convert("L") if grey else image)["pixel_values"][0]
    return np.asarray(values, dtype=np.float32)


def _measure_colours(process: Process) -> Colours | None:
    def centre(colour: str) -> NDArray[np.float64]:
        values = process(Image.new("RGB", (64, 64), colour))
        return values[:, values.shape[1] // 2, values.shape[2] // 2].astype(np.float64)

    black, white, red = centre("black"), centre("white"), centre("red")
    if not (white > black).all():
        return None
    std = 1 / (white - black)
    # Six digits drop the noise of float32, so that the same model gives the same graph anywhere.
    mean, deviation = (tuple(float(f"{x:.6g}") + 0 for x in row) for row in (-black * std, std))
    return Colours(mean, deviation, bgr=len(red) == 3 and bool(red[2] > black[2]))


def _ways_to_resize(
    processor: Any, seen_width: int, seen_height: int
) -> Iterator[tuple[dict[str, Any], dict[str, Any]]]:
    """The fields of a `Preprocessing` and of its `Scaling`, for each way that may be the one."""
    size = processor.size or {}
    if size.get("shortest_edge") and size.get("longest_edge"):
        bounds = dict.fromkeys(("width", "height"), size.get("longest_edge"))
        free_shape = {"step": 1, "least": LEAST_SIDE, "shorter_side": size.get("shortest_edge")}
        yield bounds | {"resize": "pad"}, bounds | {"free_shape": free_shape}
    width, height = (size.get(side) or size.get("shortest_edge") for side in ("width", "height"))
    if not (width and height):
        return
    # ConvNeXt and PoolFormer enlarge by their crop_pct, and LeViT always by 256 / 224.
    crop_pct = getattr(processor, "crop_pct", None) or 1
    for scaled in dict.fromkeys(
        [
            (width, height),
            (int(width / crop_pct), int(height / crop_pct)),
            (int(256 / 224 * width), int(256 / 224 * height)),
        ]
    ):
        for resize in ("crop", "stretch"):
            form = {"width": seen_width, "height": seen_height, "resize": resize}
            yield form, {"width": scaled[0], "height": scaled[1]}
