"""What the check for unfamiliar images adds to an image's processor time, and to a bundle's size.

Usage: cost.py BUNDLE ...
"""

import sys
import time
import timeit
from functools import partial
from pathlib import Path

import numpy as np

from demur.bundles import FAMILIARITY, Bundle
from demur.core.settings import read_settings
from demur.models.loading import open_predictor


def seconds(work):
    return min(timeit.repeat(work, timer=time.process_time, number=5, repeat=5)) / 5


print("| Bundle | Batch | An image | Of which the check | Size |\n|---|---|---|---|---|")
for folder in sys.argv[1:]:
    model = open_predictor(Bundle.open(Path(folder)), read_settings(device="cpu", threads=1))
    size = len(model.bundle.read(FAMILIARITY)) / 1e6
    for count in (1, 8):
        shape = (count, *model.bundle.manifest.preprocessing.shape)
        pixels = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
        whole = seconds(partial(model.assess, pixels))
        check = seconds(
            partial(model.familiarity.unfamiliarity, model.source.begin(pixels).features)
        )
        figures = f"{1e3 * whole / count:.2f} ms | {check / whole:.1%} | {size:.1f} MB"
        print(f"| {folder} | {count} | {figures} |")
