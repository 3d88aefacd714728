"""The figures of a classifier's report."""

from dataclasses import dataclass

import numpy as np

from demur.core.policy import Policy
from demur.core.stats import Ranking
from demur.models.predictor import Predictor
from demur.tables import as_text
from demur_training.calibration.observations import Observations
from demur_training.data import Dataset
from demur_training.data.dataset import Rows
from demur_training.data.splits import shuffle_keys
from demur_training.reports.galleries import galleries
from demur_training.reports.metrics import Columns, Evaluation, Metrics, common_figures, rank_scores
from demur_training.reports.selection import SOFTMAX, MobinyCurves, mobiny_curves
from demur_training.reports.summary import gain_verdict, missed, set_verdict, worst_class
from demur_training.tasks.classification.figures import (
    Reliability,
    RuleOutcome,
    ScoreProfile,
    ScreeningFigures,
    referral_table,
    reliability,
    score_profiles,
    screening_figures,
)
from demur_training.tasks.classification.gains import (
    Gain,
    SourceGain,
    observe_sources,
    source_gains,
)
from demur_training.tasks.classification.sweeps import SweepPoint, noise_sweep, sweep_point


@dataclass(frozen=True)
class ClassMetrics(Metrics):
    accuracy_noise_off: float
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
    def overall(self) -> dict[str, str]:
        return {
            "accuracy": f"{self.accuracy:.2%}",
            "ECE": f"{self.reliability.ece:.3f}",
            "NLL": f"{self.reliability.nll:.3f}",
        }

    @property
    def remarks(self) -> list[str]:
        lines = []
        if self.default.accepted and self.screening:
            lines.append(missed(self.default, self.screening.positive))
        elif self.default.accepted:
            lines.append(worst_class(self.default))
        lines += [
            f"{name}: {set_verdict(outcome.sets)}"
            for name, outcome in self.policies.items()
            if outcome.sets and outcome.sets.by_decision
        ]
        return [*lines, gain_verdict(self.gains)] if self.gains else lines


def measure_classes(
    predictor: Predictor, dataset: Dataset, rows: Rows, sweep_images: int, show_images: bool
) -> Evaluation:
    bundle, classes = predictor.bundle, predictor.classes
    if not bundle.manifest.takes_images:
        sweep_images, show_images = 0, False
    swept = np.sort(np.argsort(shuffle_keys(dataset.fingerprints[rows], seed=0))[:sweep_images])
    observed = observe_sources(predictor, dataset, rows, swept)
    seen, plain, policy = observed.seen, observed.plain, bundle.policy(None)[1]
    sources = source_gains(predictor, observed, dataset.pixels[rows[0]], dataset.clusters[rows])
    softmax = SOFTMAX, Ranking(plain.summary.scores["least_confidence"], plain.wrong)
    confusion = np.zeros((len(classes), len(classes)), dtype=np.int64)
    np.add.at(confusion, (seen.labels, seen.summary.predicted), 1)

    added_noise = []
    if len(swept):
        clean = sweep_point(0, seen.take(swept), policy)
        added_noise = [clean, *noise_sweep(predictor, dataset, rows[swept])]

    rankings = rank_scores(predictor, seen)
    metrics = ClassMetrics(
        **common_figures(predictor, dataset, rows, seen, softmax, _notes(policy, seen)),
        accuracy_noise_off=float((~plain.wrong).mean()),
        gains=[*sources.values()][-1].gains if sources else {},
        sources=sources,
        screening=screening_figures(policy, seen) if len(classes) == 2 else None,
        reliability=reliability(seen),
        reliability_noise_off=reliability(plain),
        scores=score_profiles(seen, predictor.scores),
        referral_table=referral_table(bundle.policies, seen),
        mobiny={name: mobiny_curves(ranking.curve()) for name, ranking in rankings.items()},
        confusion=confusion.tolist(),
        sweep_images=len(swept),
        added_noise=added_noise,
        fewer_samples=[sweep_point(n, each, policy) for n, each in observed.by_count.items()],
    )
    shown = galleries(predictor, dataset, rows, seen) if show_images else {}
    return Evaluation.of(predictor, dataset, rows, seen, metrics, _columns(policy, seen), shown)


def _columns(policy: Policy, seen: Observations) -> tuple[Columns, Columns, Columns]:
    names = np.array([as_text(name) for name in seen.classes], dtype=object)
    predicted, mean = seen.decide(policy).predicted, seen.summary.mean
    return (
        {"label": names[seen.labels], "prediction": names[predicted]},
        {"probability": mean[np.arange(len(seen)), predicted]},
        {f"p_{name}": mean[:, k] for k, name in enumerate(seen.classes)},
    )


def _notes(policy: Policy, seen: Observations) -> dict[str, object]:
    present = np.unique(seen.labels)
    return {
        f"Every image is of the class '{seen.classes[present[0]]}', so this says nothing of the "
        "others.": len(present) == 1,
        f"{len(seen.classes) - len(present)} of the classes have no image here.": (
            1 < len(present) < len(seen.classes)
        ),
        "The default policy is for another mix of classes than these images have. Any promise that "
        "depends on the mix is judged on a random part of them that has it.": policy.prevalence,
    }
