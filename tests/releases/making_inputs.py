"""Made-up inputs, each with its truth. Some are hard, so that there are errors to calibrate on."""

import csv
import io
import json
import tarfile

import numpy as np
from PIL import Image

COLOURS = ["red", "green", "blue"]
PARTS = ["good", "scratched"]
CELLS = ["background", "red", "green"]
PETS = ["cat", "dog", "fox"]


def _pixels(values):
    return values.clip(0, 255).astype(np.uint8)


def colour(random):
    """A speckled square that leans to one colour."""
    number = random.integers(3)
    tint = 40 * np.eye(3)[number] + random.normal(0, 15, 3)
    return _pixels(110 + tint + random.normal(0, 12, (16, 16, 3))), COLOURS[number]


def part(random):
    """A grey square, with or without a bright line across it."""
    scratched, values = random.random() < 0.4, random.normal(110, 12, (8, 8))
    if scratched:
        values[random.integers(2, 6)] += random.uniform(10, 70)
    return _pixels(values), PARTS[int(scratched)]


def cell(random):
    """A red and a green box, which may be faint, and their mask."""
    mask = np.zeros((20, 24), np.uint8)
    for number, left in ((1, 1), (2, 13)):
        top = random.integers(1, 10)
        mask[top : top + 9, left : left + 9] = number
    tints = np.array([[0, 0, 0], [1, 0, 0], [0, 1, 0]]) * random.uniform(15, 110)
    return _pixels(90 + tints[mask] + random.normal(0, 14, (*mask.shape, 3))), mask


def shade(random):
    """A square whose value is its redness. The bluer it is, the noisier is that value."""
    tint = random.uniform(20, 235, 3)
    red, _, blue = tint / 255
    value = random.normal(10 * red, np.exp(3.5 * blue - 2.8))
    return _pixels(tint + random.normal(0, 6, (16, 16, 3))), round(float(value), 3)


def _probabilities(logits):
    return (np.exp(logits) / np.exp(logits).sum(axis=-1, keepdims=True)).round(7)


def pet(random):
    """The body of a request to /v1/assess."""
    number = random.integers(3)
    scores = _probabilities(3 * np.eye(3)[number] + random.normal(0, 1.4, 3))
    return {"probabilities": dict(zip(PETS, scores.tolist(), strict=True))}, PETS[number]


def pet_draws(random):
    """The same, from a model that gives four answers."""
    body, label = pet(random)
    logits = np.log(list(body["probabilities"].values())) + random.normal(0, 0.5, (4, 3))
    return {"draws": {"classes": PETS, "values": _probabilities(logits).tolist()}}, label


def png(pixels):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG")
    return file.getvalue()


def save(given, stem):
    """Write pixels as PNG or scores as JSON, and return the file."""
    stem.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(given, dict):
        file, content = stem.with_suffix(".json"), json.dumps(given).encode()
    else:
        file, content = stem.with_suffix(".png"), png(given)
    file.write_bytes(content)
    return file


def write_table(file, rows):
    with file.open("w", newline="") as opened:
        csv.writer(opened).writerows(rows)
    return file


def write_labelled(folder, examples, column="label"):
    """Returns `labels.csv`. Beside it, `grouped.csv` puts the images in pairs."""
    rows = [
        (save(pixels, folder / str(index)).name, truth, f"pair-{index // 2}")
        for index, (pixels, truth) in enumerate(examples)
    ]
    rows.insert(0, ("path", column, "group"))
    write_table(folder / "grouped.csv", rows)
    return write_table(folder / "labels.csv", [row[:2] for row in rows])


def write_masked(folder, examples):
    for index, (pixels, mask) in enumerate(examples):
        save(pixels, folder / "images" / str(index))
        save(mask, folder / "masks" / str(index))
    return folder


def write_archive(file, examples):
    """A folder for each class, in one file."""
    file.parent.mkdir(exist_ok=True)
    with tarfile.open(file, "w:gz") as archive:
        for index, (pixels, label) in enumerate(examples):
            content, member = png(pixels), tarfile.TarInfo(f"{label}/{index}.png")
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return file


def write_scores(file, examples):
    rows = [(label, *body["probabilities"].values()) for body, label in examples]
    return write_table(file, [("label", *PETS), *rows])


def write_draws(file, examples):
    rows = [
        (f"{index}.jpg", draw, label, *values)
        for index, (body, label) in enumerate(examples)
        for draw, values in enumerate(body["draws"]["values"])
    ]
    return write_table(file, [("id", "draw", "label", *PETS), *rows])
