"""Usage: python -m benchmarks.results.noise_families mnist|cifar10 DATA WORK_FOLDER

Trains `small` with each kind of noise, compares them, and writes their tables beside McClure and
Kriegeskorte's figures.
"""

import csv
import json
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.results.common import demur, publish, trained, with_interval
from demur.bundles.bundle import Bundle
from demur.core.settings import Settings
from demur.models.predictor import Predictor
from demur.runtime.draws.masks import MaskSource
from demur_training.calibration.observations import observe
from demur_training.data import load_dataset
from demur_training.data.dealing import choose_test_rows
from demur_training.data.history import History
from demur_training.tasks.reading import open_source

RECIPES = {"mnist": "--epochs 5 --augment shift", "cifar10": "--epochs 12"}
UNCERTAIN = {"mnist": 0.02, "cifar10": 0.25}
SEEDS, SWEEP_IMAGES, SCORE = 5, 2_000, "predictive_entropy"
VARIANCES = (0, 0.01, 0.05, 0.25)
# Errors with the noise off, and sampled.
PUBLISHED = {
    "none": {"mnist": ("0.76%", ""), "cifar10": ("25.86%", "")},
    "bernoulli-dropconnect": {"mnist": ("0.56%", "0.56%"), "cifar10": ("16.46%", "16.59%")},
    "gaussian-dropconnect": {"mnist": ("0.56%", "0.58%"), "cifar10": ("16.78%", "16.65%")},
    "bernoulli-dropout": {"mnist": ("0.49%", "0.48%"), "cifar10": ("11.23%", "9.95%")},
    "gaussian-dropout": {"mnist": ("0.42%", "0.36%"), "cifar10": ("9.07%", "9.00%")},
    "spike-and-slab": {"mnist": ("0.48%", "0.46%"), "cifar10": ("10.64%", "10.05%")},
}


def errors_by_seed(folder, data, metrics):
    bundle, errors = Bundle.open(folder), [1 - metrics["accuracy"]]
    dataset = load_dataset(open_source(data), bundle.manifest.preprocessing)
    rows = choose_test_rows(dataset, History.of(bundle))
    for seed in range(1, SEEDS):
        reseeded = replace(bundle, manifest=bundle.manifest.model_copy(update={"seed": seed}))
        errors.append(
            observe(
                Predictor(reseeded, Settings(), MaskSource(reseeded, Settings())),
                dataset,
                rows,
                f"Seed {seed}",
            ).wrong.mean()
        )
    return np.array(errors)


def mobiny(predictions, uncertain):
    """R_cc, R_iu and UA at the threshold that makes that share of the images uncertain."""
    values = np.array([float(row[SCORE]) for row in predictions])
    correct = np.array([row["correct"] == "TRUE" for row in predictions])
    certain = values <= np.quantile(values, 1 - uncertain)
    shares = correct[certain], ~certain[~correct], correct == certain
    return [f"{share.mean():.2%}" for share in shares]


def main(name, data, work):
    work = Path(work, f"{name}-families")
    options = f"--net small --samples 10 --sweep-images 0 {RECIPES[name]}"
    for family in PUBLISHED:
        trained(data, work / family, f"{options} --noise {family}")
    report = work / "comparison"
    if not (report / "report.html").exists():
        bundles = (work / family for family in PUBLISHED)
        demur("compare", *bundles, data, "--out", report, "--sweep-images", SWEEP_IMAGES)
    with (report / "predictions.csv").open(newline="") as file:
        predictions = list(csv.DictReader(file))

    clean, noisy = [], []
    for metrics in json.loads((report / "metrics.json").read_text())["models"]:
        family = metrics["model"]
        sampled = ""
        if family != "none":
            errors = errors_by_seed(work / family, data, metrics)
            sampled = f"{errors.mean():.2%} ± {100 * errors.std(ddof=1):.2f}"
        clean.append(
            (
                f"`{family}`",
                with_interval(1 - metrics["accuracy_noise_off"], metrics["images"], 2),
                sampled,
                *PUBLISHED[family][name],
                *mobiny([row for row in predictions if row["model"] == family], UNCERTAIN[name]),
                "{value:.3%} ({low:.3%} to {high:.3%})".format(
                    **metrics["selection"][SCORE]["aurc"]
                ),
            )
        )
        points = [point for point in metrics["added_noise"] if point["level"] in VARIANCES]
        error_cells = (f"{1 - point['accuracy']:.1%}" for point in points)
        mse_cells = (f"{point['calibration_mse']:.3f}" for point in points)
        noisy.append((f"`{family}`", *error_cells, *mse_cells))
    head = ("Noise", "Error, noise off", "Sampled", "Published, noise off", "Published, sampled")
    publish(name, (*head, "R_cc", "R_iu", "UA", "AURC"), clean)
    head = [
        f"{cell} {v}" for cell in ("Error at variance", "Calibration MSE at") for v in VARIANCES
    ]
    publish(f"{name} under noise", ("Noise", *head), noisy)


if __name__ == "__main__":
    main(*sys.argv[1:])
