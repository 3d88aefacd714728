"""`demur train --normal` beside anomalib's PatchCore, on the magnetic tiles, split by tile.

Usage: python -m benchmarks.good_parts train TILES WORK      the split, and Demur's bundle
       python -m benchmarks.good_parts demur TILES WORK      its figures on the test tiles
       python -m benchmarks.good_parts patchcore TILES WORK [--ratio 0.01]

TILES has `labels.csv` and `defect-masks/`. The last needs an environment with anomalib, and learns
from the images that Demur learned from. It only learns and scores the test images, while Demur's
time is that of the whole command, with its export, policies and report. anomalib's coreset takes
one slow step for each patch that it keeps, so only the first few are its own, and are timed.

A map's peak is on the defect if a box of one of Demur's patches around it touches the mask.
"""

import argparse
import csv
import random
import resource
import subprocess
import sys
import time
from collections import defaultdict
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.metrics import roc_auc_score

TEST_SHARE = 1 / 3
PATCHES_ACROSS = 24
ANOMALIB_BATCH = 32
TIMED_STEPS = 20


def read(table):
    with table.open(newline="") as file:
        return list(csv.DictReader(file))


def write_split(tiles, table):
    """A third of the good tiles and of those with each kind of defect are for testing."""
    rows, kinds, generator = read(tiles / "labels.csv"), defaultdict(set), random.Random(0)
    for row in rows:
        kinds[row["defect"]].add(row["tile"])
    test = set()
    for _, names in sorted(kinds.items()):
        test.update(generator.sample(sorted(names), round(TEST_SHARE * len(names))))
    with table.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["path", "label", "tile", "split"])
        for row in rows:
            split = "test" if row["tile"] in test else "train"
            writer.writerow([row["path"], row["label"], row["tile"], split])


def print_cost(who):
    used = resource.getrusage(who)
    print(f"CPU time {used.ru_utime + used.ru_stime:.0f} s; peak {used.ru_maxrss / 1024:,.0f} MiB")


def print_figures(tiles, rows, scores, maps):
    scores, is_defect = np.array(scores), np.array([row["label"] != "good" for row in rows])
    near, exactly = [], []
    for row, heat in zip(rows, maps, strict=True):
        if row["label"] != "good":
            file = tiles / "defect-masks" / Path(row["path"]).with_suffix(".png").name
            mask = np.asarray(Image.open(file).convert("L")) > 127
            peak = (np.array(np.unravel_index(heat.argmax(), heat.shape)) + 0.5) / heat.shape
            first, last = (
                (peak + way / PATCHES_ACROSS).clip(0) * mask.shape for way in (-0.5, 0.5)
            )
            near.append(mask[*map(slice, first.astype(int), np.ceil(last).astype(int))].any())
            exactly.append(mask[*(peak * mask.shape).astype(int)])
    names = np.array([row["tile"] for row in rows])
    by_tile = [np.flatnonzero(names == name) for name in np.unique(names)]
    resampled = []
    for chosen in np.random.default_rng(0).integers(len(by_tile), size=(1_000, len(by_tile))):
        some = np.concatenate([by_tile[number] for number in chosen])
        resampled.append(roc_auc_score(is_defect[some], scores[some]))
    low, high = np.quantile(resampled, [0.025, 0.975])
    caught = np.mean(scores[is_defect] > np.quantile(scores[~is_defect], 0.9))
    print(
        f"{len(rows)} images of {len(by_tile)} tiles: AUROC {roc_auc_score(is_defect, scores):.3f} "
        f"({low:.2f} to {high:.2f}); {caught:.0%} caught when 10% of good ones are; peak on the "
        f"defect {np.mean(near):.0%}, and on one of its very pixels {np.mean(exactly):.0%}"
    )


def run_train(tiles, work, _):
    work.mkdir(parents=True, exist_ok=True)
    write_split(tiles, work / "split.csv")
    flags = ["--images", tiles, "--group-column", "tile", "--normal", "good"]
    command = [sys.executable, "-m", "demur", "train", work / "split.csv", *flags]
    started = time.monotonic()
    subprocess.run([*command, "--out", work / "tiles"], check=True)
    print(f"{time.monotonic() - started:.0f} s by the clock")
    print_cost(resource.RUSAGE_CHILDREN)


def run_demur(tiles, work, _):
    import demur
    from demur.images import read_pixels
    from demur_training.data import DataRequest, Split
    from demur_training.data.history import History
    from demur_training.tasks.reading import load_dataset_for, open_source

    model = demur.load(work / "tiles")
    source = open_source(DataRequest((str(work / "split.csv"),), images=str(tiles)), model.bundle)
    dataset = load_dataset_for(model.bundle, source, skip_unreadable=False)
    learned = np.flatnonzero(History.of(model.bundle).splits_of(dataset) == Split.TRAINING)
    (work / "training.txt").write_text("\n".join(Path(dataset.name(row)).name for row in learned))

    rows, scores, maps = [row for row in read(work / "split.csv") if row["split"] == "test"], [], []
    for row in rows:
        pixels = read_pixels(tiles / row["path"], model.bundle.manifest.preprocessing)
        batch = model.source.begin(pixels[None])
        draws = model.task.to_draws(batch.draw(np.arange(1), 0, model.bundle.manifest.samples))
        scores.append(draws[0, :, 1].mean())
        maps.append(batch.trunk_outputs["map"]()[0])
    print_figures(tiles, rows, scores, maps)


def hasten_coreset(sampler):
    """Time anomalib's first steps, and take the rest with the same distances from one product."""
    own, seconds, squares = sampler.update_distances, [], []

    def update_distances(self, cluster_center):
        if len(seconds) < TIMED_STEPS:
            started = time.process_time()
            own(self, cluster_center)
            seconds.append(time.process_time() - started)
            return
        if not squares:
            squares.append(self.features.square().sum(1))
            print(f"anomalib's own coreset step takes {np.median(seconds):.3f} s", flush=True)
        products = self.features @ self.features[cluster_center]
        distances = (squares[0] + squares[0][cluster_center] - 2 * products).clamp(min=0).sqrt()
        self.min_distances = self.min_distances.minimum(distances[:, None])

    sampler.update_distances = update_distances


def run_patchcore(tiles, work, ratio):
    import torch

    try:
        torch.ops.load_library(Path(find_spec("torchvision").origin).with_name("_C.so"))
    except OSError:
        # Beside a CPU build of torch, torchvision imports only with these. PatchCore uses neither.
        arguments = "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor"
        for operator in ("nms", "qnms"):
            torch.library.define(f"torchvision::{operator}", arguments)
    from anomalib.data.utils import read_image
    from anomalib.models import Patchcore
    from anomalib.models.components import KCenterGreedy

    hasten_coreset(KCenterGreedy)
    torch.manual_seed(0)
    patchcore = Patchcore(backbone="wide_resnet50_2.racm_in1k", coreset_sampling_ratio=ratio)
    transform, model = patchcore.pre_processor.transform, patchcore.model

    def batches(files):
        for start in range(0, len(files), ANOMALIB_BATCH):
            some = files[start : start + ANOMALIB_BATCH]
            yield torch.stack([transform(read_image(file, as_tensor=True)) for file in some])

    training = [tiles / "images" / name for name in (work / "training.txt").read_text().split()]
    rows = [row for row in read(work / "split.csv") if row["split"] == "test"]
    with torch.no_grad():
        model.train()
        for batch in batches(training):
            model(batch)
        print(f"Features of {len(training)} images by {time.process_time():.0f} s", flush=True)
        patchcore.fit()
        print(f"A coreset of {len(model.memory_bank):,} by {time.process_time():.0f} s", flush=True)
        found = list(map(model.eval(), batches([tiles / row["path"] for row in rows])))
    print_cost(resource.RUSAGE_SELF)
    scores = torch.cat([each.pred_score for each in found]).numpy()
    print_figures(
        tiles, rows, scores, torch.cat([each.anomaly_map for each in found])[:, 0].numpy()
    )


if __name__ == "__main__":
    steps = {"train": run_train, "demur": run_demur, "patchcore": run_patchcore}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("step", choices=steps)
    parser.add_argument("tiles", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--ratio", type=float, default=0.01, help="anomalib's own default is 0.1.")
    arguments = parser.parse_args()
    steps[arguments.step](arguments.tiles, arguments.work, arguments.ratio)
