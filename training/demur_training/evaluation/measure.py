"""Every figure of a report, measured through the served path."""

from dataclasses import dataclass

import numpy as np

from demur.bundles import Bundle
from demur.errors import DataError
from demur.offline import Predictor
from demur.stats import FEWEST_IMAGES, Ranking
from demur_training.calibration.observations import Observations
from demur_training.datasets import Dataset, Split
from demur_training.datasets.dataset import Rows
from demur_training.datasets.history import History
from demur_training.datasets.splits import one_per_cluster, shuffle_keys
from demur_training.evaluation.gain import Gain
from demur_training.evaluation.galleries import Exhibit, galleries
from demur_training.evaluation.mobiny import MobinyCurves, mobiny_curves
from demur_training.evaluation.promises import PolicyOutcome, policy_outcome
from demur_training.evaluation.reliability import Reliability, reliability
from demur_training.evaluation.screening import ScreeningFigures, screening_figures
from demur_training.evaluation.selection import SOFTMAX, Selection, compare_scores
from demur_training.evaluation.shifts import SweepPoint, noise_sweep, sweep_point
from demur_training.evaluation.sources import SourceGain, observe_sources, source_gains
from demur_training.evaluation.thesis import (
    RuleOutcome,
    ScoreProfile,
    referral_table,
    score_profiles,
)
from demur_training.progress import say, warn

SWEEP_IMAGES = 1_000


@dataclass(frozen=True)
class Metrics:
    """The content of `metrics.json`."""

    model: str
    version: str
    samples: int
    classes: tuple[str, ...]
    images: int
    accuracy: float
    accuracy_noise_off: float
    notes: list[str]
    default_policy: str
    policies: dict[str, PolicyOutcome]
    selection: dict[str, Selection]
    # Of all the draws, and of each source of them. Empty for a model without draws.
    gains: dict[str, Gain]
    sources: dict[str, SourceGain]
    # Only for two classes.
    screening: ScreeningFigures | None
    reliability: Reliability
    reliability_noise_off: Reliability
    scores: dict[str, ScoreProfile]
    referral_table: dict[str, dict[str, RuleOutcome]]
    mobiny: dict[str, MobinyCurves]
    # Rows are true classes, and columns predicted ones.
    confusion: list[list[int]]
    sweep_images: int
    added_noise: list[SweepPoint]
    fewer_samples: list[SweepPoint]

    @property
    def default(self) -> PolicyOutcome:
        return self.policies[self.default_policy]


@dataclass(frozen=True)
class Evaluation:
    bundle: Bundle
    metrics: Metrics
    files: list[str]
    seen: Observations
    # Images with the same number are of one group, or duplicates.
    clusters: Rows
    galleries: dict[str, list[Exhibit]]


def choose_test_rows(dataset: Dataset, history: History) -> Rows:
    """The data's own test split, else the bundle's recorded one, else all that it never used."""
    chosen, which = dataset.given_splits == Split.TEST, "the data's test split"
    if not chosen.any():
        chosen, which = history.splits_of(dataset) == Split.TEST, "the recorded test split"
        # A stray duplicate of a test image does not make this the data that was split.
        if not history.touches(dataset, Split.TRAINING).any() or not chosen.any():
            chosen, which = np.ones(len(dataset), dtype=bool), "all of the data"
    if 0 < (reviewed := int((chosen & dataset.reviewed).sum())) < chosen.sum():
        warn(f"Leaving out {reviewed:,} reviewed cases, which lean to hard images.")
        chosen &= ~dataset.reviewed
    used = history.touches(dataset, Split.TRAINING, Split.VALIDATION, Split.CALIBRATION) & chosen
    if used.sum() == chosen.sum():
        raise DataError("The bundle was trained or calibrated on all these images; use others.")
    if used.any():
        warn(
            f"Leaving out {int(used.sum()):,} images that the bundle was trained or calibrated "
            "on, or that share a group with one."
        )
    rows = np.flatnonzero(chosen & ~used)
    say(f"Evaluating on {which}: {len(rows):,} images.")
    return rows


def measure(
    predictor: Predictor,
    dataset: Dataset,
    rows: Rows,
    *,
    sweep_images: int = SWEEP_IMAGES,
    show_images: bool = True,
) -> Evaluation:
    bundle, classes = predictor.bundle, predictor.classes
    if not bundle.manifest.takes_images:
        sweep_images, show_images = 0, False
    swept = np.sort(np.argsort(shuffle_keys(dataset.fingerprints[rows], seed=0))[:sweep_images])
    observed = observe_sources(predictor, dataset, rows, swept)
    seen, plain, policy = observed.seen, observed.plain, bundle.policy(None)[1]
    sources = source_gains(predictor, observed, dataset.pixels[rows[0]], dataset.clusters[rows])
    rankings: dict[str, Ranking] = {
        name: Ranking(seen.summary.scores[name], seen.wrong) for name in predictor.scores
    }
    rankings[SOFTMAX] = Ranking(plain.summary.scores["least_confidence"], plain.wrong)
    independent = np.isin(rows, one_per_cluster(rows, dataset.clusters, dataset.fingerprints))
    confusion = np.zeros((len(classes), len(classes)), dtype=np.int64)
    np.add.at(confusion, (seen.labels, seen.summary.predicted), 1)

    added_noise = []
    if len(swept):
        clean = sweep_point(0, seen.take(swept), policy)
        added_noise = [clean, *noise_sweep(predictor, dataset, rows[swept])]

    metrics = Metrics(
        model=bundle.name,
        version=bundle.version,
        samples=bundle.manifest.samples,
        classes=classes,
        images=len(rows),
        accuracy=float((~seen.wrong).mean()),
        accuracy_noise_off=float((~plain.wrong).mean()),
        notes=_notes(bundle, dataset, seen, int(independent.sum())),
        default_policy=bundle.default_policy,
        policies={
            name: policy_outcome(policy, seen, independent, bundle.manifest.samples)
            for name, policy in bundle.policies.items()
        },
        selection=compare_scores(rankings, dataset.clusters[rows]),
        gains=[*sources.values()][-1].gains if sources else {},
        sources=sources,
        screening=screening_figures(policy, seen) if len(classes) == 2 else None,
        reliability=reliability(seen),
        reliability_noise_off=reliability(plain),
        scores=score_profiles(seen, predictor.scores),
        referral_table=referral_table(bundle.policies, seen),
        mobiny={name: mobiny_curves(rankings[name].curve()) for name in predictor.scores},
        confusion=confusion.tolist(),
        sweep_images=len(swept),
        added_noise=added_noise,
        fewer_samples=[sweep_point(n, each, policy) for n, each in observed.by_count.items()],
    )
    shown = galleries(predictor, dataset, rows, seen) if show_images else {}
    files = [dataset.name(row) for row in rows.tolist()]
    return Evaluation(bundle, metrics, files, seen, dataset.clusters[rows], shown)


def _notes(bundle: Bundle, dataset: Dataset, seen: Observations, independent: int) -> list[str]:
    present = np.unique(seen.labels)
    conditions = {
        "These are reviewed cases, picked for being hard, so the figures understate the model "
        "and do not test its promises.": dataset.source.biased,
        f"There are only {independent} independent images: too few for intervals, or to trust "
        "any figure here.": independent < FEWEST_IMAGES,
        f"Every image is of the class '{seen.classes[present[0]]}', so this says nothing of the "
        "others.": len(present) == 1,
        f"{len(seen.classes) - len(present)} of the classes have no image here.": (
            1 < len(present) < len(seen.classes)
        ),
        "No prediction was wrong, so nothing shows how well the scores find errors.": (
            not seen.wrong.any()
        ),
        "Every prediction was wrong. Check that the labels mean what the model's classes do.": (
            seen.wrong.all()
        ),
        f"Promises are judged on one image from each group or set of duplicates: {independent:,} "
        f"of {len(seen):,}.": independent < len(seen),
        "The model gives one answer an image, so the scores that compare draws do not exist.": (
            bundle.manifest.samples == 1
        ),
        "The default policy is for another mix of classes than these images have. Any promise that "
        "depends on the mix is judged on a random part of them that has it.": (
            bundle.policy(None)[1].prevalence
        ),
        "The model has no noise, so its draws are equal and it cannot be served.": (
            bundle.manifest.draws == "masks"
            and not bundle.manifest.noise
            and len(bundle.manifest.passes) == 1
        ),
    }
    return [note for note, holds in conditions.items() if holds]
