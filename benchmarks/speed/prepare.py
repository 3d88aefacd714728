"""Usage: prepare.py CIFAR10. Leaves test images and a briefly trained lenet in runs/bench."""

import subprocess
import sys
from pathlib import Path

import numpy as np

from demur_training.datasets import Split, open_source

WORK = Path("runs/bench")
WORK.mkdir(parents=True, exist_ok=True)
source = open_source(sys.argv[1])
test = np.flatnonzero(source.given_splits == Split.TEST)
np.save(WORK / "images.npy", np.array([source.fetch(row) for row in test]))

if not (WORK / "lenet" / "manifest.json").exists():
    few = np.array([source.fetch(row) for row in range(400)])
    np.savez(WORK / "few.npz", train_images=few, train_labels=source.labels[:400])
    options = ["--net", "lenet-all-mc", "--epochs", "1", "--sweep-images", "0", "--no-images"]
    command = ["-m", "demur", "train", WORK / "few.npz", "--out", WORK / "lenet", *options]
    subprocess.run([sys.executable, *command], check=True)
