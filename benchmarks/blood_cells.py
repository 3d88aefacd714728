"""The two experiments on blood cells in docs/results.md.

Usage: blood_cells.py unseen|few BLOOD_CELLS WORK_FOLDER
"""

import argparse
import csv
import json
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np

import demur
from demur_training.datasets import Split, load_dataset, open_source
from demur_training.datasets.splits import make_splits
from demur_training.datasets.survey import choose_preprocessing

UNSEEN = "erythroblast"
FEW = 100
CONTENDERS = {
    "scratch": [],
    "dinov2": [
        "--net",
        "hf:facebook/dinov2-small",
        "--freeze",
        "--size",
        "112",
        "--resize",
        "crop",
    ],
    "resnet-50": ["--net", "hf:microsoft/resnet-50", "--size", "64", "--resize", "crop"],
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("experiment", choices=["unseen", "few"])
parser.add_argument("cells", type=Path)
parser.add_argument("work", type=Path)
arguments = parser.parse_args()
arguments.work.mkdir(parents=True, exist_ok=True)
source = open_source(arguments.cells)
cells = load_dataset(source, choose_preprocessing(source))
splits = make_splits(cells.labels, cells.fingerprints, cells.clusters, cells.given_splits, seed=0)


def train(name, rows, options):
    """Train on those rows, each in the split that the default command gives it."""
    labels, out = arguments.work / f"{name}.csv", arguments.work / name
    with labels.open("w", newline="") as file:
        csv.writer(file).writerow(["path", "label", "split"])
        csv.writer(file).writerows(
            (
                source.fetch(row).resolve(),
                source.classes[cells.labels[row]],
                Split(splits[row]).name,
            )
            for row in rows
        )
    command = ["train", labels, "--out", out, "--sweep-images", "0", *options]
    if not (out / "manifest.json").exists():
        subprocess.run([sys.executable, "-m", "demur", *command], check=True, stdout=sys.stderr)
    metrics = json.loads((out / "metrics.json").read_text())
    risk = metrics["policies"]["risk-2"]
    print(
        f"{name}: accuracy {metrics['accuracy']:.1%}; risk-2 accepts {risk['accepted']:.1%} at an "
        f"error of {risk['error_among_accepted']}",
        flush=True,
    )
    return out


if arguments.experiment == "unseen":
    unseen = cells.labels == source.classes.index(UNSEEN)
    model = demur.load(train("unseen", np.flatnonzero(~unseen), []))
    for policy in model.bundle.policies:
        referrals = [result.referral for result in model.assess(cells.pixels[unseen], policy)]
        reasons = Counter(reason for referral in referrals for reason in referral.reasons)
        share = np.mean([referral.refer for referral in referrals])
        print(f"{policy} refers {share:.1%} of {len(referrals):,} {UNSEEN} cells: {dict(reasons)}")
else:
    generator = np.random.default_rng(0)
    few = [
        generator.choice(
            np.flatnonzero((cells.labels == k) & (splits == Split.TRAINING)), FEW, False
        )
        for k in range(len(source.classes))
    ]
    for name, options in CONTENDERS.items():
        train(name, np.concatenate([*few, np.flatnonzero(splits > Split.TRAINING)]), options)
