"""Usage: python -m benchmarks.results.flagship CIFAR10 CIFAR10H_COUNTS WORK_FOLDER

Evaluates the shipped `cifar10`, alone and with a CIFAR-10H voter, and writes its tables.
"""

import sys
from pathlib import Path

import numpy as np

from benchmarks.results.common import MANUAL_PAGE, evaluated, publish, with_interval
from demur_training.tasks.classification.figures import BINS

REFERRED, VARIANCE, RESAMPLES = 0.15, 0.01, 1_000


def mean_with_interval(values):
    margin = 1.96 * values.std(ddof=1) / len(values) ** 0.5
    low, high = 100 * (values.mean() - margin), 100 * (values.mean() + margin)
    return f"{values.mean():.2%} ({low:.2f} to {high:.2f})"


def voter_accuracy(counts, labels):
    """For each image, the chance that one of its voters, picked at random, gave its label."""
    if len(counts) != len(labels) or (counts.argmax(axis=1) == labels).mean() < 0.98:
        sys.exit("The votes are not those of these test images, in this order.")
    return counts[np.arange(len(labels)), labels] / counts.sum(axis=1)


def ece_interval(confidence, right):
    generator = np.random.default_rng(0)
    place = np.minimum((confidence * BINS).astype(int), BINS - 1)
    resampled = (generator.integers(len(right), size=len(right)) for _ in range(RESAMPLES))
    gaps = [np.bincount(place[rows], (confidence - right)[rows]) for rows in resampled]
    return np.quantile([np.abs(gap).sum() / len(right) for gap in gaps], [0.025, 0.975])


def source_rows(metrics):
    yield "One plain pass", "1.0x", *(f"{gain['plain']:.4f}" for gain in metrics["gains"].values())
    for name, source in metrics["sources"].items():
        figures = (
            "{:.4f} ({low:+.4f} to {high:+.4f})".format(gain["with_draws"], **gain["difference"])
            for gain in source["gains"].values()
        )
        yield f"{source['draws']} from {name}", f"{source['time']:.1f}x", *figures


def main(data, votes, work):
    metrics, table = evaluated("cifar10", data, Path(work, "cifar10"))
    images, policy = metrics["images"], metrics["policies"]["risk-2"]
    labels = np.array([metrics["classes"].index(row["label"]) for row in table])
    right = np.array([row["correct"] == "TRUE" for row in table])
    confidence, doubt = (
        np.array([float(row[name]) for row in table]) for name in ("probability", policy["score"])
    )
    voter, team = voter_accuracy(np.load(votes), labels), right.astype(float)
    referred = np.argsort(-doubt)[: round(REFERRED * images)]
    team[referred] = voter[referred]

    (promise,) = policy["promises"]
    (noisy,) = (point for point in metrics["added_noise"] if point["level"] == VARIANCE)
    low, high = ece_interval(confidence, right)
    rows = [
        (
            "Accuracy",
            with_interval(metrics["accuracy"], images, 2),
            "Murray 83.63%; McClure and Kriegeskorte's best 91.0%",
        ),
        (
            "Accepted under `risk-2`",
            with_interval(policy["accepted"], images, 2),
            "Geifman and El-Yaniv 84.7%",
        ),
        (
            "Wrong among those",
            with_interval(promise["rate"], promise["trials"], 2),
            "Geifman and El-Yaniv 1.49%",
        ),
        (
            "Calibration error (ECE)",
            f"{metrics['reliability']['ece']:.4f} ({low:.4f} to {high:.4f})",
            "",
        ),
        (
            f"Accuracy when one voter answers the {REFERRED:.0%} most doubtful",
            mean_with_interval(team),
            f"The voter alone {mean_with_interval(voter)}",
        ),
        (
            f"Accuracy at noise variance {VARIANCE}",
            with_interval(noisy["accuracy"], metrics["sweep_images"]),
            "Murray 63.2%",
        ),
    ]
    publish("flagship", ("Measure", "`cifar10`", "For comparison"), rows, MANUAL_PAGE)
    publish("sources", ("Draws", "Time", *metrics["gains"]), source_rows(metrics), MANUAL_PAGE)


if __name__ == "__main__":
    main(*sys.argv[1:])
