"""A cascade's time an image, and how many images of unknown classes it refers.

Usage: python -m benchmarks.cascade BUNDLE DATA UNKNOWN [--policy NAME] [--timed N] [--unknown N]

The time is that of one of DATA's test images at a time, from a PNG file's bytes to the reply. It
takes turns with one plain pass of the second model, on pixels that are ready.
"""

import argparse
import io
import time
from pathlib import Path

import numpy as np
from PIL import Image

import demur
from demur.core.stats import exact_interval
from demur.images import second_of, walk_images
from demur_training.data import Split
from demur_training.tasks.reading import open_source


def processor_seconds(work, *arguments, **options):
    started = time.process_time()
    work(*arguments, **options)
    return time.process_time() - started


def as_file(image):
    if not isinstance(image, np.ndarray):
        return image
    buffer = io.BytesIO()
    Image.fromarray(image).save(buffer, "PNG")
    return buffer.getvalue()


def print_time(model, files, policy):
    second, seconds = model.source.members[1], []
    for file in files:
        pixels = second_of(model.read(file)).make()[None]
        plain = processor_seconds(lambda pixels: second.begin(pixels).plain(), pixels)
        seconds.append((processor_seconds(model.predict, file, policy=policy), plain))
    whole, plain = np.transpose(seconds)
    margin = 1.96 * whole.std() / len(whole) ** 0.5 / plain.mean()
    print(
        f"{len(files):,} images: {whole.mean() * 1e3:.1f} ms, against {plain.mean() * 1e3:.1f} "
        f"for a plain pass: {whole.mean() / plain.mean():.2f} +- {margin:.2f}"
    )


def print_referred(model, files, policy):
    referred = sum(model.predict(file, policy=policy).referral.refer for file in files)
    low, high = exact_interval(referred, len(files))
    print(f"Referred {referred / len(files):.1%} ({low:.1%} to {high:.1%}) of {len(files):,}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle")
    parser.add_argument("data")
    parser.add_argument("unknown_folder", type=Path)
    parser.add_argument("--policy", default="risk-1")
    parser.add_argument("--timed", type=int, default=300)
    parser.add_argument("--unknown", type=int, default=2_000)
    arguments = parser.parse_args()
    model, generator = demur.load(arguments.bundle, device="cpu"), np.random.default_rng(0)
    if arguments.unknown:
        files = generator.permutation(sorted(walk_images(arguments.unknown_folder)))
        print_referred(model, files[: arguments.unknown].tolist(), arguments.policy)
    if arguments.timed:
        source = open_source(arguments.data)
        rows = generator.permutation(np.flatnonzero(source.given_splits == Split.TEST))
        files = [as_file(source.fetch(row)) for row in rows[: arguments.timed]]
        print_time(model, files, arguments.policy)


if __name__ == "__main__":
    main()
