"""Train without two classes at a time, and count how many of them the default policy refers.

Usage: held_out.py blood-cells|mnist DATA WORK_FOLDER [--only A+B ...] [options of demur train]

Each run also leaves its features in the work folder, for compare.py.
"""

import argparse
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np

import demur
from demur.tasks.classification import softmax
from demur_training.data import Split
from demur_training.data.cascades import load_for_model
from demur_training.data.history import History
from demur_training.tasks.reading import open_source

PAIRS = {
    "blood-cells": [
        "basophil+erythroblast",
        "eosinophil+lymphocyte",
        "ig+platelet",
        "monocyte+neutrophil",
    ],
    "mnist": [f"{digit}+{digit + 5}" for digit in range(5)],
}
# How many of MNIST's training and test digits are read.
DIGITS = {"train": 8_000, "t10k": 10_000}


def write_cells(cells, unseen, folder):
    """Two folders of links to the classes' folders."""
    for kind in sorted(path for path in cells.iterdir() if path.is_dir()):
        link = folder / ("unseen" if kind.name in unseen else "known") / kind.name
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(kind.resolve())


def write_digits(mnist, unseen, folder):
    """Two folders of IDX files, in which the classes are numbered anew from 0."""
    source = open_source(mnist)
    for (prefix, count), split in zip(DIGITS.items(), (Split.TRAINING, Split.TEST), strict=True):
        rows = np.flatnonzero(source.given_splits == split)
        is_unseen = np.isin(source.labels[rows], list(map(int, unseen)))
        parts = {"known": rows[:count][~is_unseen[:count]]}
        if split == Split.TEST:
            parts["unseen"] = rows[is_unseen]
        for name, part in parts.items():
            (folder / name).mkdir(parents=True, exist_ok=True)
            images = np.array([source.fetch(row) for row in part], np.uint8)
            labels = np.unique(source.labels[part], return_inverse=True)[1].astype(np.uint8)
            for kind, array in (("images-idx3", images), ("labels-idx1", labels)):
                header = struct.pack(f">{array.ndim + 1}I", 0x800 + array.ndim, *array.shape)
                (folder / name / f"{prefix}-{kind}-ubyte").write_bytes(header + array.tobytes())


def plain_pass(model, pixels):
    """The features, and the logits with the noise off."""
    source, features, logits = model.source, [], []
    for start in range(0, len(pixels), source.batch_size):
        batch = source.begin(pixels[start : start + source.batch_size])
        features.append(batch.features)
        logits.append(batch.plain()[:, 0])
    return np.concatenate(features), np.concatenate(logits)


def read_parts(model, folder):
    """The (pixels, labels) of the training, validation and test images, and of the unseen ones."""
    known, unseen = (
        load_for_model(open_source(folder / name), model.bundle.manifest, skip_unreadable=False)
        for name in ("known", "unseen")
    )
    splits = History.of(model.bundle).splits_of(known)
    parts = {
        split.name.lower(): (known.pixels[splits == split], known.labels[splits == split])
        for split in (Split.TRAINING, Split.VALIDATION, Split.TEST)
    }
    return parts | {"unseen": (unseen.pixels[np.arange(len(unseen))], unseen.labels)}


def save_features(model, parts, file):
    arrays = {"widths": model.bundle.manifest.feature_groups}
    for name, (pixels, labels) in parts.items():
        features, logits = plain_pass(model, pixels)
        arrays |= {f"{name}_features": features, f"{name}_logits": logits, f"{name}_labels": labels}
    np.savez(file, **arrays)


def print_rows(model, parts, names, saved):
    known, unseen = (model.assess(parts[name][0]) for name in ("test", "unseen"))
    cost = np.mean([result.referral.refer for result in known])
    answers = [model.classes.index(result.prediction.label) for result in known]
    accuracy = np.mean(answers == parts["test"][1])
    sureness = {name: softmax(saved[f"{name}_logits"]).max(axis=1) for name in ("test", "unseen")}
    by_softmax = sureness["unseen"] < np.quantile(sureness["test"], cost)
    referred = np.array([result.referral.refer for result in unseen])
    unfamiliar = np.array(["unfamiliar" in result.referral.reasons for result in unseen])
    for label, name in enumerate(names):
        rows = parts["unseen"][1] == label
        shares = [flags[rows].mean() for flags in (referred, unfamiliar, by_softmax)]
        figures = " | ".join(f"{share:.1%}" for share in (*shares, 1 - cost, accuracy))
        print(
            f"| {name} | {rows.sum():,} | {figures} | {model.bundle.default_policy} |", flush=True
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("kind", choices=PAIRS)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--only", action="append", metavar="A+B")
    arguments, options = parser.parse_known_args()
    write = write_digits if arguments.kind == "mnist" else write_cells
    print(
        "| Left out | Images | Referred | As unfamiliar | Softmax at the same cost "
        "| Known accepted | Accuracy | Policy |\n" + "|---" * 8 + "|"
    )
    for pair in arguments.only or PAIRS[arguments.kind]:
        folder, names = arguments.work / pair, sorted(pair.split("+"))
        if not folder.exists():
            write(arguments.data, names, folder)
        if not (folder / "model" / "manifest.json").exists():
            command = ["train", folder / "known", "--out", folder / "model", *options]
            quick = ["--sweep-images", "0", "--no-images"]
            subprocess.run(
                [sys.executable, "-m", "demur", *command, *quick], check=True, stdout=sys.stderr
            )
        model = demur.load(folder / "model")
        parts, file = read_parts(model, folder), folder / "features.npz"
        if not file.exists():
            save_features(model, parts, file)
        print_rows(model, parts, names, np.load(file))


if __name__ == "__main__":
    main()
