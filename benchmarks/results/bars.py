"""Bars whose length is to be told, of which a fifth are blotted out so that it cannot be.

Usage: python -m benchmarks.results.bars WORK [TOLERANCE]
A model should accept the readable bars and refer the others.
"""

import sys
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.results.common import trained

IMAGES, SIDE, BLOTTED = 2_000, 32, 0.2
OPTIONS = "--task regression --net compact --epochs 8 --augment none --samples 20 --sweep-images 0"


def write_bars(folder):
    generator, lines = np.random.default_rng(0), ["path,value"]
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(IMAGES):
        pixels, length = generator.normal(40, 12, (SIDE, SIDE)), generator.integers(4, 30)
        top, left = generator.integers(3, SIDE - 6), generator.integers(SIDE - length + 1)
        pixels[top : top + 3, left : left + length] += 170
        if generator.random() < BLOTTED:
            pixels = generator.uniform(0, 255, (SIDE, SIDE))
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(folder / f"{number}.png")
        lines.append(f"{number}.png,{length}")
    (folder / "labels.csv").write_text("\n".join(lines))


def main(work, tolerance="2"):
    data = Path(work, "bars")
    if not (data / "labels.csv").exists():
        write_bars(data)
    found = trained(data, Path(work, f"within-{tolerance}"), f"{OPTIONS} --tolerance {tolerance}")
    outcome = found["policies"]["risk-5"]
    print(
        f"risk-5 accepts {outcome['accepted']:.1%} of {found['images']} test images, and "
        f"{outcome['error_among_accepted'] or 0:.1%} of those are wrong."
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
