"""Making a release's small bundles and the images that they are asked about."""

import csv
import shutil

import numpy as np
import torch
from PIL import Image
from torch import nn

import demur_training
from tests.releases.running import demur

CLASSES = ["red", "green", "blue"]
RISK = "--rule risk --max-error 5%"
POLICIES = {
    "risk": f"{RISK} --default",
    "by-class": f"{RISK} --max-error red=8% --max-missed green=5% --always-refer blue",
    "by-group": RISK,
    "fast": f"{RISK} --fast",
    "budget": "--rule budget --max-referred 30% --score mutual_information",
    "budget-fast": "--rule budget --max-referred 30% --fast --score least_confidence",
    "unchecked": f"{RISK} --no-unfamiliar --score auto --confidence 90%",
    "mean": "--rule mean --score sigma_pred",
    "median": "--rule median --score sigma_model --unfamiliar",
    "uncertified": "--rule risk --max-error 0.01%",
}


def tinted(tint, random):
    """A speckled 16 by 16 picture, whose channels lie `tint` above mid-grey."""
    pixels = 110 + np.asarray(tint) + random.normal(0, 12, (16, 16, 3))
    return pixels.clip(0, 255).astype(np.uint8)


def write_images(folder):
    random = np.random.default_rng(1)
    tints = {"red": (66, -5, -5), "green": (0, 50, 5), "blue": (0, 5, 50), "grey": (18, 17, 14)}
    pictures = {name: tinted(tint, random) for name, tint in tints.items()}
    pictures["noise"] = random.integers(256, size=(14, 20, 3), dtype=np.uint8)
    folder.mkdir()
    for name, pixels in pictures.items():
        Image.fromarray(pixels).save(folder / f"{name}.png")


def write_data(folder, count, random):
    """Classes that overlap, so that there are errors to calibrate on. Returns pixels and labels."""
    labels = np.arange(count) % 3
    tints = 40 * np.eye(3)[labels] + random.normal(0, 15, (count, 3))
    pixels = np.stack([tinted(tint, random) for tint in tints])
    folder.mkdir()
    rows = [(f"{index}.png", CLASSES[label], index // 2) for index, label in enumerate(labels)]
    for (name, *_), picture in zip(rows, pixels, strict=True):
        Image.fromarray(picture).save(folder / name)
    for name, columns in (("labels.csv", 2), ("grouped.csv", 3)):
        with (folder / name).open("w", newline="") as file:
            csv.writer(file).writerows(row[:columns] for row in [("path", "label", "group"), *rows])
    return pixels, labels


def tiny_network(channels, dropout):
    return nn.Sequential(
        *(nn.Conv2d(channels, 8, 3), nn.ReLU(), dropout, nn.AdaptiveAvgPool2d(1), nn.Flatten()),
        *(nn.Linear(8, 16), nn.ReLU(), nn.Dropout(0.2), nn.Linear(16, 3)),
    )


def write_models(store, scratch):
    random = np.random.default_rng(0)
    torch.manual_seed(0)
    training, held_out = scratch / "training", scratch / "held-out"
    pixels, labels = write_data(training, 600, random)
    write_data(held_out, 1_200, random)

    network = tiny_network(3, nn.Dropout(0.2))
    inputs = (torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255 - 0.5) / 0.25
    optimiser = torch.optim.Adam(network.parameters(), 0.02)
    for _ in range(80):
        optimiser.zero_grad()
        nn.functional.cross_entropy(network(inputs), torch.from_numpy(labels)).backward()
        optimiser.step()
    usual = {"classes": CLASSES, "mean": 0.5, "std": 0.25}
    demur_training.export(network, store / "colours", size=16, training_data=training, **usual)
    for name, options in POLICIES.items():
        data = held_out / ("grouped.csv" if name == "by-group" else "labels.csv")
        print(demur("calibrate", store / "colours", data, "--name", name, *options.split()), end="")

    demur_training.export(
        tiny_network(1, nn.Dropout2d(0.3)),
        store / "uncalibrated",
        **usual | {"size": (8, 12), "colour": "grey", "resize": "pad"},
        **{"intensity_range": (0, 4_095), "samples": 20, "seed": 7},
    )

    # Only `demur train` makes masks that are Gaussian, or that multiply weights.
    trained = store / "trained"
    options = "--net small --noise spike-and-slab --epochs 6 --samples 20 --resize stretch"
    demur("train", training, "--out", trained, *options.split(), "--no-images", "--sweep-images", 0)
    # The checkpoint and the report are large, and serving needs neither.
    shutil.rmtree(trained / "run")
    for name in ("report.html", "metrics.json", "predictions.csv"):
        (trained / name).unlink()
