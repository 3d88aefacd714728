"""Whether a heatmap is faithful: does covering its hottest tenth move the answer more than chance?

Usage: python -m benchmarks.heatmaps BUNDLE IMAGES [--count N] [--good FOLDER]

IMAGES is a folder, or one of CIFAR-10's binary files. The maps are made with the image's mean
colour, so here the cover is a heavy blur. A random tenth is the hottest one, shifted at random
with its shapes kept. The answer is the served one, with all its draws.

To a model of good parts a blurred patch is a defect. With --good, the cover is instead the texture
of the most similar image in that folder, in the image's own light and with a soft edge.
"""

import argparse
import time
from pathlib import Path

import numpy as np
from PIL import Image, ImageFilter

import demur
from demur.images import decode_mask, walk_images

SHIFTS = 4
# In shares of the image's longer side.
BLUR_RADIUS = 1 / 8
SOFT_EDGE = 1 / 100


def read_images(path, count, rng):
    if path.is_dir():
        files = sorted(walk_images(path))
        return [files[number] for number in rng.permutation(len(files))[:count]]
    rows = rng.permutation(np.fromfile(path, np.uint8).reshape(-1, 3_073))[:count]
    return list(rows[:, 1:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1))


def fall(before, after):
    """Of the answer's probability; of several findings, that of the one that falls most."""
    named = [before.label] if before.label else before.labels
    return max(before.probabilities[name] - after.probabilities[name] for name in named)


def blurred(pixels):
    return Image.fromarray(pixels).filter(ImageFilter.GaussianBlur(BLUR_RADIUS * max(pixels.shape)))


def cover(pixels, places, good):
    whole, mask = Image.fromarray(pixels), Image.fromarray(places)
    if not good:
        return Image.composite(blurred(pixels), whole, mask)
    likeness = [
        np.corrcoef(pixels[::4, ::4].ravel(), each[::4, ::4].ravel())[0, 1] for each in good
    ]
    nearest = good[np.nanargmax(likeness)]
    light = np.asarray(blurred(pixels)) / np.maximum(blurred(nearest), 1)
    mended = Image.fromarray((nearest * light).clip(0, 255).astype(np.uint8))
    soft = mask.convert("L").filter(ImageFilter.GaussianBlur(SOFT_EDGE * max(whole.size)))
    return Image.composite(mended, whole, soft)


def measure(model, image, good, rng):
    """Return the falls for the hottest and for a random tenth, and the map's cost in answers."""
    # What the model sees, so that no tenth is wasted on a part that is cropped away.
    pixels = np.asarray(model.read(image)).squeeze()
    started = time.process_time()
    before = model.predict(pixels)
    # Like an image with no finding, one that passes as good has nothing for a cover to take away.
    if not before.answer or (good and before.label == model.classes[0]):
        return None
    answered = time.process_time()
    heatmap = decode_mask(model.predict(pixels, include=["heatmap"]).heatmap)
    cost = (time.process_time() - answered) / (answered - started)

    hottest = np.zeros(heatmap.shape, bool)
    hottest.flat[np.argsort(heatmap, axis=None)[-heatmap.size // 10 :]] = True
    shifted = [np.roll(hottest, rng.integers(heatmap.shape), (0, 1)) for _ in range(SHIFTS)]
    by_map, *by_chance = (
        fall(before, model.predict(cover(pixels, places, good))) for places in (hottest, *shifted)
    )
    return by_map, np.mean(by_chance), cost


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle")
    parser.add_argument("images", type=Path)
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--good", type=Path)
    arguments, rng = parser.parse_args(), np.random.default_rng(0)
    model = demur.load(arguments.bundle, device="cpu")
    good_files = walk_images(arguments.good) if arguments.good else ()
    good = [np.asarray(model.read(file)).squeeze() for file in good_files]
    images = read_images(arguments.images, arguments.count, rng)
    rows = [measure(model, each, good, rng) for each in images]
    by_map, by_chance, cost = np.array([row for row in rows if row]).T
    leads = rng.choice(by_map - by_chance, (10_000, len(cost))).mean(axis=1)
    low, high = np.quantile(leads, [0.025, 0.975])
    print(f"{len(cost)} images with an answer that names something")
    print(f"Mean fall: {by_map.mean():.3f} by the map, {by_chance.mean():.3f} by chance")
    print(f"The lead's 95% interval: {low:.3f} to {high:.3f}")
    print(f"The map is ahead for {(by_map > by_chance).mean():.0%} of the images")
    print(f"An answer with its map costs {np.median(cost):.1f} without")


if __name__ == "__main__":
    main()
