"""Does the shipped `nuclei` find its poor masks, on images that are harder than its own?

Usage: python -m benchmarks.results.poor_masks NUCLEI WORK
No image here trained it. The validation and calibration images compare the scores, and the test
images give the figures. It writes two tables in README.md here.
"""

import json
import sys
from pathlib import Path

import numpy as np
from PIL import Image, ImageFilter

import demur
from benchmarks.results.common import publish
from demur.core.policy import SIX_SCORES
from demur.core.stats import Ranking
from demur.images import decode_mask
from demur.models.discovery import shipped_store
from demur_training.data import DataRequest, Split
from demur_training.data.history import History
from demur_training.tasks.reading import load_dataset_for, open_source

SIDE = 256


def blurred(image, mask, strength, generator):
    return image.filter(ImageFilter.GaussianBlur(1 + 5 * strength)), mask


def dimmed(image, mask, strength, generator):
    return image.point(lambda value: round(value * 0.5 * 0.1**strength)), mask


def rescaled(image, mask, strength, generator):
    side = round(SIDE * 0.7 * 0.35**strength)
    size = side, side
    return image.resize(size, Image.Resampling.LANCZOS), mask.resize(size, Image.Resampling.NEAREST)


def noisy(image, mask, strength, generator):
    noise = generator.normal(0, 5 + 35 * strength, (SIDE, SIDE, 1))
    return Image.fromarray((np.asarray(image) + noise).clip(0, 255).astype(np.uint8)), mask


CHANGES = (blurred, dimmed, rescaled, noisy)


def runs(model, dataset, rows, changes_an_image):
    """The top left corner of each image, with the changes in turn, at a random strength."""
    generator = np.random.default_rng(0)
    for turn, row in enumerate(np.repeat(rows, changes_an_image).tolist()):
        change = CHANGES[turn % len(CHANGES)]
        pair = (Image.fromarray(a[:SIDE, :SIDE]) for a in (dataset.pixels[row], dataset.mask(row)))
        image, mask = change(*pair, generator.random(), generator)
        reply = model.predict(image, include=["mask"])
        yield {
            "change": change.__name__,
            "dice": model.task.dice(decode_mask(reply.mask), np.asarray(mask)),
            "expected_loss": reply.referral.value,
            "novelty": reply.novelty.value,
            **reply.uncertainty.model_dump(),
        }


def measure(model, data):
    source = open_source(DataRequest((data,)), model.bundle)
    dataset = load_dataset_for(model.bundle, source, skip_unreadable=False)
    splits = History.of(model.bundle).splits_of(dataset)
    choosing = np.flatnonzero(np.isin(splits, (Split.VALIDATION, Split.CALIBRATION)))
    return {
        "choosing": list(runs(model, dataset, choosing, 1)),
        "test": list(runs(model, dataset, np.flatnonzero(splits == Split.TEST), len(CHANGES))),
    }


def main(data, work):
    model, kept = demur.load(shipped_store() / "nuclei"), Path(work, "poor-masks.json")
    if not kept.exists():
        kept.write_text(json.dumps(measure(model, data)))
    found = json.loads(kept.read_text())

    def poor(some):
        return np.array([run["dice"] < model.task.error_limit for run in some])

    def auroc(some, score):
        area = Ranking(np.array([run[score] for run in some]), poor(some)).curve().auroc()
        return f"{area:.2f}" if area else ""

    def outcome(some, policy="risk-10"):
        rule, is_poor = model.bundle.policies[policy], poor(some)
        by_score = np.array([run[rule.score] > rule.threshold for run in some])
        referred = by_score | [run["novelty"] > rule.unfamiliar_above for run in some]
        counts = is_poor, is_poor & by_score, is_poor & referred, ~is_poor & referred
        left = f"{is_poor[~referred].sum()} of {(~referred).sum()}"
        return len(some), auroc(some, "expected_loss"), *(each.sum() for each in counts), left

    scores = ("expected_loss", *SIX_SCORES, "novelty")
    rows = [(f"`{score}`", auroc(found["choosing"], score)) for score in scores]
    publish("mask-scores", ("Score", "AUROC"), rows)
    names = [change.__name__ for change in CHANGES]
    parts = {name: [run for run in found["test"] if run["change"] == name] for name in names}
    rows = [
        (name.title(), *outcome(some)) for name, some in (parts | {"all": found["test"]}).items()
    ]
    rows.append(("All, under `budget-10`", *outcome(found["test"], "budget-10")))
    head = ("Change", "Images", "AUROC", "Poor masks", "Referred by the score", "Or as unfamiliar")
    publish("poor-masks", (*head, "Good masks referred", "Poor among the accepted"), rows)


if __name__ == "__main__":
    main(*sys.argv[1:])
