"""Usage: python -m benchmarks.guard.real pneumonia|blur|cells DATA WORK [--images N]

Sends a real server 2,000 usual images and then changed ones, drawn with replacement from images
that the model has not seen. Each case gets its true label 200 images later.
"""

import argparse
import io
from pathlib import Path

import httpx
import numpy as np
from PIL import Image, ImageFilter

from benchmarks.results.common import trained
from demur.bundles.bundle import Bundle
from demur.models.discovery import shipped_store
from demur_training.data import Split, load_dataset
from demur_training.data.history import History
from demur_training.tasks.reading import open_source
from tests.support.server import serving

BEFORE, BATCH, LAG, LIMIT = 2_000, 25, 200, 0.02
NEW_CELL, NEW_SHARE, BLUR = "basophil", 0.1, 0.7
QUICK = "--samples 30 --sweep-images 0"


def png(pixels, blur=0):
    buffer = io.BytesIO()
    Image.fromarray(pixels.squeeze()).filter(ImageFilter.GaussianBlur(blur)).save(buffer, "PNG")
    return buffer.getvalue()


def unseen_images(model, data, blur=0):
    """The model's test images, as (file, label) pairs."""
    bundle = Bundle.open(model)
    dataset = load_dataset(open_source(data), bundle.manifest.preprocessing)
    rows = np.flatnonzero(History.of(bundle).splits_of(dataset) == Split.TEST)
    classes = dataset.source.classes
    return [(png(dataset.pixels[row], blur), classes[dataset.labels[row]]) for row in rows]


def pneumonia(data, work):
    """The first site is the training and validation splits, and the second the test split."""
    arrays, names, folder = np.load(data), ("normal", "pneumonia"), work / "first-site"

    def images(split):
        pairs = zip(arrays[f"{split}_images"], arrays[f"{split}_labels"].ravel(), strict=True)
        return [(png(pixels), names[label]) for pixels, label in pairs]

    for number, (file, label) in enumerate(images("train") + images("val")):
        (folder / label).mkdir(parents=True, exist_ok=True)
        (folder / label / f"{number}.png").write_bytes(file)
    model = work / "models" / "pneumonia"
    trained(folder, model, f"--net compact --epochs 20 {QUICK}")
    return model, unseen_images(model, folder), images("test")


def blur(data, _):
    model = shipped_store() / "cifar10"
    return model, unseen_images(model, data), unseen_images(model, data, BLUR)


def cells(data, work):
    folder, model = work / "known-cells", work / "models" / "cells"
    folder.mkdir(parents=True, exist_ok=True)
    for kind in data.iterdir():
        if kind.is_dir() and kind.name != NEW_CELL and not (folder / kind.name).exists():
            (folder / kind.name).symlink_to(kind.resolve())
    trained(folder, model, f"--net resnet --augment flip,turn,shift,noise --epochs 2 {QUICK}")
    known = unseen_images(model, folder)
    files = sorted((data / NEW_CELL).iterdir())[: round(len(known) * NEW_SHARE / (1 - NEW_SHARE))]
    return model, known, known + [(file.read_bytes(), "(none of these)") for file in files]


def send(client, traffic):
    """Yield each image's reply and label."""
    waiting = []
    for first in range(0, len(traffic), BATCH):
        batch = traffic[first : first + BATCH]
        files = [("file", ("image.png", file)) for file, _ in batch]
        results = client.post("/v1/predict/batch", files=files).raise_for_status().json()["results"]
        pairs = [(item["result"], label) for item, (_, label) in zip(results, batch, strict=True)]
        yield from pairs
        waiting.append([f"{r['id']},{label}" for r, label in pairs if r["referral"]["case"]])
        if len(waiting) > LAG // BATCH and (rows := waiting.pop(0)):
            table = "\n".join(["id,label", *rows])
            client.post("/v1/labels/file", content=table).raise_for_status()


def describe(pairs, stats):
    referrals = [reply["referral"] for reply, _ in pairs]
    wrong = np.array([reply["prediction"]["label"] != label for reply, label in pairs])
    alone = np.array([not each["refer"] for each in referrals])
    unguarded = np.array([set(each["reasons"]) <= {"held"} for each in referrals])
    seen = np.array([bool(each["case"]) for each in referrals])
    held = np.flatnonzero([each["guard"]["state"] == "held" for each in referrals])
    print(f"Under the stored threshold: {unguarded.mean():.1%} accepted,", end=" ")
    print(f"{wrong[unguarded].mean():.1%} wrong, {(wrong[unguarded] - LIMIT).sum():.0f} too many.")
    print(f"With the guard: {alone.mean():.1%} accepted, {wrong[alone].mean():.1%} wrong,", end=" ")
    print(f"at most {np.cumsum(alone * (wrong - LIMIT)).max():.0f} too many.")
    print(f"People saw {seen.mean():.1%}, and {seen[-1_000:].mean():.1%} of the last 1,000.")
    if len(held):
        print(f"Held for {len(held):,} images, from image {held[0]:,} to {held[-1]:,}.")
    print("The guard at the end:", [each["guard"] for each in stats["policies"] if each["guard"]])


def main():
    changes = {"pneumonia": pneumonia, "blur": blur, "cells": cells}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("change", choices=changes)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--images", type=int, default=10_000)
    arguments = parser.parse_args()
    model, usual, changed = changes[arguments.change](arguments.data, arguments.work)
    assert Bundle.open(model).default_policy == "risk-2"
    generator = np.random.default_rng(0)
    traffic = [usual[row] for row in generator.integers(len(usual), size=BEFORE)]
    traffic += [changed[row] for row in generator.integers(len(changed), size=arguments.images)]
    with (
        serving("--model-store", model, DEMUR_AUDIT_RATE="0.02") as server,
        httpx.Client(base_url=server.url, timeout=120) as client,
    ):
        pairs = list(send(client, traffic))
        describe(pairs[BEFORE:], client.get("/v1/stats").json())


if __name__ == "__main__":
    main()
