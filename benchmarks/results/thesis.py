"""Usage: python -m benchmarks.results.thesis CIFAR10 WORK_FOLDER

Evaluates the shipped `cifar10-lenet`, trains its baseline, and writes their tables beside Murray's
figures.
"""

import math
import re
import sys
from collections import Counter
from pathlib import Path

import numpy as np

from benchmarks.results.common import demur, evaluated, publish, trained, with_interval

MODEL = "cifar10-lenet"
SPLITS, HELD_OUT, TUNING_IMAGES = 100, 1_000, 1_000
# Murray's entropies fit base 10, and Demur's are in nats.
NATS = math.log(10)
# By score and rule: the threshold, the percentage referred, and the percentage successful.
PUBLISHED_RULES = {
    "variation_ratio": {"mean": (0.32388, 16.6, 54.2), "median": (0.34, 15.1, 53.0)},
    "predictive_entropy": {
        "mean": (0.50349 * NATS, 18.4, 50.5),
        "median": (0.50628 * NATS, 17.8, 49.4),
    },
    "sigma_model": {"mean": (0.06185, 18.9, 47.6), "median": (0.06211, 18.5, 47.6)},
    "mutual_information": {
        "mean": (0.09535 * NATS, 17.4, 46.6),
        "median": (0.08982 * NATS, 20.7, 44.9),
    },
    "sigma_squared": {"mean": (0.01031, 19.1, 43.5), "median": (0.0098, 20.8, 43.3)},
    "sigma_pred": {"mean": (0.20806, 23.5, 37.9), "median": (0.20727, 24.0, 38.8)},
}
PUBLISHED_MEANS = {
    "sigma_model": (0.0618, 0.0289),
    "sigma_squared": (0.0103, 0.00412),
    "sigma_pred": (0.208, 0.113),
}
PUBLISHED_NOISE = {0.01: 63.2, 0.02: 49.1, 0.03: 40, 0.04: 34, 0.05: 29.5, 0.25: 12.6, 0.5: 11.1}


def variants(everywhere, dense):
    rows = [
        ("Dropout everywhere, sampled", everywhere["accuracy"], "83.63%"),
        ("The same weights, dropout off", everywhere["accuracy_noise_off"], "34.86%"),
        ("Dropout in the dense layer only, off", dense["accuracy_noise_off"], "78.64%"),
        ("The same weights, sampled", dense["accuracy"], ""),
    ]
    images = everywhere["images"]
    rows = [(name, with_interval(ours, images, 2), theirs) for name, ours, theirs in rows]
    publish("variants", ("Variant", "Accuracy", "Murray"), rows)


def mean_and_margin(values):
    return f"{values.mean():.3g} ± {1.96 * values.std(ddof=1) / len(values) ** 0.5:.1g}"


def score_means(scores, wrong, labels):
    rows = [
        (
            f"`{name}`",
            *(mean_and_margin(values[chosen]) for chosen in (wrong, ~wrong)),
            *PUBLISHED_MEANS.get(name, ("", "")),
        )
        for name, values in scores.items()
    ]
    publish("means", ("Score", "Wrong", "Right", "Murray, wrong", "Murray, right"), rows)
    rows = []
    for label in np.unique(labels):
        chosen = labels == label
        means = (f"{values[chosen].mean():.3g}" for values in scores.values())
        rows.append((label, with_interval(1 - wrong[chosen].mean(), int(chosen.sum())), *means))
    publish("classes", ("Class", "Accuracy", *(f"`{name}`" for name in scores)), rows)


def spread(shares):
    low, high = 100 * np.quantile(shares, [0.025, 0.975])
    return f"{shares.mean():.1%} ({low:.1f} to {high:.1f})"


def referral_table(rule, scores, wrong):
    generator, outcomes = np.random.default_rng(0), []
    for _ in range(SPLITS):
        held, fitted = np.split(generator.permutation(len(wrong)), [HELD_OUT])
        for values in scores.values():
            threshold = getattr(np, rule)(values[fitted][wrong[fitted]])
            referred = values[held] > threshold
            outcomes.append((threshold, referred.mean(), wrong[held][referred].mean()))
    thresholds, referred, successful = np.reshape(outcomes, (SPLITS, len(scores), 3)).T
    firsts = Counter(successful.argmax(axis=0).tolist())
    rows = [
        (
            f"`{name}`",
            f"{thresholds[index].mean():.3g}",
            spread(referred[index]),
            spread(successful[index]),
            firsts[index],
            *map(str.format, ("{:.3g}", "{}%", "{}%"), PUBLISHED_RULES[name][rule]),
        )
        for index, name in enumerate(scores)
    ]
    head = ("Score", "Threshold", "Referred", "Successful", "Splits won")
    head += ("Murray's threshold", "Murray's referred", "Murray's successful")
    publish(f"{rule} rule", head, rows)


def added_noise(metrics):
    rows = [
        (
            f"{point['level']:g}",
            with_interval(point["accuracy"], metrics["sweep_images"]),
            f"{PUBLISHED_NOISE[point['level']]:.1f}%" if point["level"] else "",
            f"{point['top_probability']:.2f}",
        )
        for point in metrics["added_noise"]
    ]
    publish("noise", ("Variance", "Accuracy", "Murray", "Mean top probability"), rows)


def rates(data, saved):
    if not saved.exists():
        saved.write_text(demur("tune", MODEL, data, "--validation-images", TUNING_IMAGES))
    print(printed := saved.read_text())
    rows = [
        (rate, with_interval(float(accuracy) / 100, TUNING_IMAGES), aurc, change)
        for rate, accuracy, aurc, change in re.findall(
            r"^ +(0\.\d) +(\S+)% +(\S+) +(.*)$", printed, re.MULTILINE
        )
    ]
    publish("rates", ("Rate", "Accuracy", "AURC", "Its change from 0.5"), rows)


def main(data, work):
    everywhere, table = evaluated(MODEL, data, Path(work, MODEL))
    scores = {name: np.array([float(row[name]) for row in table]) for name in PUBLISHED_RULES}
    wrong = np.array([row["correct"] == "FALSE" for row in table])
    score_means(scores, wrong, np.array([row["label"] for row in table]))
    for rule in ("mean", "median"):
        referral_table(rule, scores, wrong)
    added_noise(everywhere)
    rates(data, Path(work, f"{MODEL}.tune.txt"))
    options = "--net lenet-all-mc --noise-from dense1 --epochs 20 --sweep-images 0"
    variants(everywhere, trained(data, Path(work, "cifar10-dense"), options))


if __name__ == "__main__":
    main(*sys.argv[1:])
