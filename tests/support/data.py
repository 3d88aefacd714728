"""Small labelled sets, and running the command line in this process."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from demur.cli import main

SHARED = Path(__file__).resolve().parents[3] / "shared"


def shared(relative):
    if not (SHARED / relative).exists():
        pytest.skip(f"../shared/{relative} is absent")
    return SHARED / relative


def demur(*arguments):
    """Run a command, and return its error message, or None if it succeeded."""
    with pytest.raises(SystemExit) as ending:
        main(list(map(str, arguments)))
    return ending.value.code or None


def write_digits(folder, keep=lambda index, label: True):
    """scikit-learn's handwritten digits, 8 by 8, one folder a class."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    for index, (image, label) in enumerate(zip(digits.images, digits.target, strict=True)):
        if keep(index, label):
            (folder / str(label)).mkdir(parents=True, exist_ok=True)
            Image.fromarray((image * 15).astype(np.uint8)).save(folder / f"{label}/{index}.png")
    return folder


def write_colours(folder, count, seed=0, classes=("red", "green", "blue"), blur=45):
    """Images for the toy bundle: one channel is the strongest, but noise often hides that."""
    generator = np.random.default_rng(seed)
    for index in range(count):
        label = index % len(classes)
        colour = generator.normal(70, blur, 3) + 120 * np.eye(3)[label]
        pixels = (colour + generator.normal(0, 8, (8, 8, 3))).clip(0, 255).astype(np.uint8)
        (folder / classes[label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / classes[label] / f"{seed}-{index}.png")
    return folder
