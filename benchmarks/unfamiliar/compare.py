"""Compare scores for new classes on the features that held_out.py left.

Usage: compare.py WORK_FOLDER/A+B ...

Each score refers the same share of the known test images. The table gives the share of each
left-out class that it then refers.
"""

import sys
from pathlib import Path

import numpy as np
from sklearn.covariance import ledoit_wolf

from demur.runtime.familiarity import compress
from demur.tasks.classification import softmax
from demur_training.calibration.unfamiliar import USUAL_SHARE, LabelledFeatures, fit_familiarity

NEIGHBOUR = 5
DEPTHS = {"last layer": -1, "one earlier": -2, "two earlier": -3}


def unit(rows):
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)


def nearest_mahalanobis(training, labels, images):
    """The squared distance to the nearest class's mean, under the covariance within classes."""
    means = np.array([training[labels == label].mean(axis=0) for label in np.unique(labels)])
    variances, axes = np.linalg.eigh(ledoit_wolf(training - means[labels])[0])
    whitening = axes / np.sqrt(variances)
    whitened = images @ whitening
    return np.min([np.square(whitened - mean).sum(axis=1) for mean in means @ whitening], axis=0)


def candidates(saved):
    """Each score of the validation, test and unseen images, in that order."""
    parts, labels = ("validation", "test", "unseen"), saved["training_labels"]
    features, logits = (
        np.concatenate([saved[f"{part}_{kind}"] for part in parts])
        for kind in ("features", "logits")
    )
    scores = {"Softmax": -softmax(logits).max(axis=1), "Largest logit": -logits.max(axis=1)}
    cuts = np.cumsum(saved["widths"])[:-1]
    known, new = (np.split(compress(f), cuts, 1) for f in (saved["training_features"], features))
    for depth, layer in DEPTHS.items():
        training, images = unit(known[layer]), unit(new[layer])
        fifth = np.partition(-images @ training.T, NEIGHBOUR - 1)[:, NEIGHBOUR - 1]
        by_class = nearest_mahalanobis(training, labels, images)
        overall = nearest_mahalanobis(training, 0 * labels, images)
        scores[f"Fifth-nearest neighbour, {depth}"] = fifth
        scores[f"Mahalanobis, {depth}"] = by_class
        scores[f"Relative Mahalanobis, {depth}"] = by_class - overall

    def summed(*names):
        held_out = len(saved["validation_labels"])
        return sum(scores[name] / scores[name][:held_out].std() for name in names)

    relative = [f"Relative Mahalanobis, {depth}" for depth in DEPTHS]
    scores["Relative Mahalanobis, all three"] = summed(*relative)
    scores["Logit, neighbour and relative Mahalanobis"] = summed(
        "Largest logit", "Fifth-nearest neighbour, last layer", relative[0]
    )
    fitting = (
        LabelledFeatures(saved[f"{part}_features"], saved[f"{part}_labels"])
        for part in ("training", "validation")
    )
    check = fit_familiarity(*fitting, saved["widths"].tolist())
    scores["Demur's distance"], scores["Demur's angle"] = check.distance_and_angle(features)
    return scores | {"Demur's novelty, the larger of the two": check.unfamiliarity(features)}


def main():
    names, rows = [], {}
    for folder in map(Path, sys.argv[1:]):
        saved = dict(np.load(folder / "features.npz"))
        names += sorted(folder.name.split("+"))
        ends = np.cumsum([len(saved[f"{part}_labels"]) for part in ("validation", "test")])
        for name, values in candidates(saved).items():
            _, test, unseen = np.split(values, ends)
            referred = unseen > np.quantile(test, 1 - USUAL_SHARE)
            shares = [referred[saved["unseen_labels"] == label].mean() for label in (0, 1)]
            rows.setdefault(name, []).extend(shares)
    print(f"| Score | {' | '.join(names)} | Mean |\n{'|---' * (len(names) + 2)}|")
    for name, shares in rows.items():
        print(f"| {name} | {' | '.join(f'{share:.0%}' for share in (*shares, np.mean(shares)))} |")


if __name__ == "__main__":
    main()
