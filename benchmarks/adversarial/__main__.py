"""Feinman's experiment: can the scores tell attacked images from clean and equally noisy ones?"""

import argparse
from pathlib import Path

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GroupKFold, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PolynomialFeatures, StandardScaler

import demur
from benchmarks.adversarial.attacks import ATTACKS, attack, equally_noisy
from benchmarks.adversarial.gradients import checked_network
from benchmarks.results.common import publish
from demur.core.stats import Estimate, Ranking, resample
from demur_training.calibration.observations import Collector
from demur_training.data import Split, load_dataset
from demur_training.data.history import History
from demur_training.tasks.reading import open_source

PAGE = Path("benchmarks/adversarial/README.md")
BATCH, FOLDS = 25, 5
# In grey levels; each step of BIM is one.
REACH, STEPS = 13, 20
COMBINED = {"`sigma_squared` and novelty": 1, "The same, with squares and product": 2}


def observe(model, pixels, labels):
    collector = Collector(model.task)
    for sampled in model.sample(pixels):
        collector.add(sampled)
    return collector.observations(labels)


def make_sets(model, pixels, labels, reach, steps):
    """By name: the clean images, and those of each attack and of its noise."""
    network, generator = checked_network(model, pixels[:2]), np.random.default_rng(0)

    def predict(images):
        return np.concatenate([each.summary.predicted for each in model.sample(images)])

    parts = np.split(np.arange(len(pixels)), range(BATCH, len(pixels), BATCH))
    batches = [attack(network, predict, pixels[p], labels[p], reach, steps) for p in parts]
    sets = {"clean": pixels}
    for name in ATTACKS:
        sets[name] = np.concatenate([batch[name] for batch in batches])
        sets[f"noise like {name}"] = equally_noisy(pixels, sets[name], generator)
    return sets


def detectors(seen, attacks):
    """Each detector's values for the attacked, clean and noisy images, and which are attacked."""
    names = [each for name in attacks for each in (name, "clean", f"noise like {name}")]
    count, scores = len(seen["clean"]), seen["clean"].task.shown_scores
    attacked, images = np.repeat(np.isin(names, attacks), count), np.tile(range(count), len(names))
    values = {
        f"`{score}`": np.concatenate([seen[name].summary.scores[score] for name in names])
        for score in scores
    } | {"Novelty": np.concatenate([seen[name].unfamiliarity for name in names])}
    both = np.stack([np.log(values["`sigma_squared`"] + 1e-12), values["Novelty"]], axis=1)
    for name, degree in COMBINED.items():
        # No form of an image is judged by a regression that was fitted on another form of it.
        values[name] = cross_val_predict(
            make_pipeline(StandardScaler(), PolynomialFeatures(degree), LogisticRegression()),
            both,
            attacked,
            groups=images,
            cv=GroupKFold(FOLDS),
            method="decision_function",
        )
    return values, attacked, images


def auroc_rows(seen):
    apart = [detectors(seen, [name]) for name in ATTACKS]
    together, is_attacked, _ = detectors(seen, ATTACKS)
    _, attacked, images = apart[0]
    for name in together:
        rankings = [Ranking(values[name], attacked) for values, _, _ in apart]

        def aurocs(copies, rankings=rankings):
            each = [ranking.curve(copies).auroc() for ranking in rankings]
            return [*each, np.mean(each)]

        resampled = resample(images, aurocs)
        mean = Estimate.of(resampled[:, -1])
        yield (
            name,
            *(f"{value:.2f}" for value in resampled[0, :-1]),
            f"{mean.value:.2f} ({mean.low:.2f} to {mean.high:.2f})",
            f"{Ranking(together[name], is_attacked).curve().auroc():.2f}",
        )


def outcome_rows(seen, policy):
    for name, each in seen.items():
        referred = each.decide(policy).referred
        shares = (each.wrong, referred, each.wrong & ~referred)
        yield (name[0].upper() + name[1:], *(f"{flags.mean():.1%}" for flags in shares))


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.adversarial", description=__doc__)
    parser.add_argument("model", choices=("cifar10", "cifar10-lenet"))
    parser.add_argument("data", type=Path)
    parser.add_argument("--images", type=int, default=300)
    arguments = parser.parse_args()
    model = demur.load(arguments.model)
    source = open_source(arguments.data).with_classes(model.classes)
    dataset = load_dataset(source, model.bundle.manifest.preprocessing)
    held = History.of(model.bundle).splits_of(dataset) == Split.TEST
    rows = np.random.default_rng(0).permutation(np.flatnonzero(held))[: arguments.images]
    clean = observe(model, dataset.pixels[rows], dataset.labels[rows])
    pixels, labels = dataset.pixels[rows[~clean.wrong]], dataset.labels[rows[~clean.wrong]]
    print(f"Attacking the {len(labels)} of {len(rows)} images that the model gets right.")

    sets = make_sets(model, pixels, labels, REACH, STEPS)
    seen = {name: observe(model, images, labels) for name, images in sets.items()}
    head = ("Detector", *ATTACKS, "Mean", "All at once")
    publish(f"adversarial {model.name}", head, auroc_rows(seen), PAGE)
    head = ("Images", "Wrong", "Referred", "Wrong and accepted")
    publish(f"attacked {model.name}", head, outcome_rows(seen, model.bundle.policy(None)[1]), PAGE)


if __name__ == "__main__":
    main()
