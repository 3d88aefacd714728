"""Usage: prepare.py CIFAR10. Leaves the test images in runs/bench."""

import sys
from pathlib import Path

import numpy as np

from demur_training.datasets import Split, open_source

WORK = Path("runs/bench")
WORK.mkdir(parents=True, exist_ok=True)
source = open_source(sys.argv[1])
test = np.flatnonzero(source.given_splits == Split.TEST)
np.save(WORK / "images.npy", np.array([source.fetch(row) for row in test]))
