"""A classifier's report: measuring it, its galleries, and its findings in words."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from demur.core.policy import Policy
from demur.core.stats import Ranking
from demur.images import data_url
from demur.models.predictor import Predictor
from demur.tables import as_text
from demur_training.calibration.observations import Observations
from demur_training.data import Dataset
from demur_training.data.dataset import Rows
from demur_training.data.dealing import some_rows
from demur_training.reports.metrics import (
    Columns,
    Evaluation,
    Metrics,
    TaskPage,
    common_figures,
    rank_scores,
)
from demur_training.reports.outcomes import PolicyOutcome, SetOutcome
from demur_training.reports.selection import SOFTMAX, MobinyCurves, mobiny_curves
from demur_training.tasks.classification import plots
from demur_training.tasks.classification.figures import (
    Reliability,
    RuleOutcome,
    ScoreProfile,
    ScreeningFigures,
    SweepPoint,
    class_outcomes,
    noise_sweep,
    referral_table,
    reliability,
    score_profiles,
    screening_figures,
    sweep_point,
)
from demur_training.tasks.classification.gains import (
    Gain,
    SourceGain,
    observe_sources,
    source_gains,
)

IMAGES_A_GALLERY = 6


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
    def page(self) -> TaskPage:
        return TaskPage(
            Path(__file__).with_name("templates"),
            (
                plots.score_distributions,
                plots.confusion_and_scores,
                plots.scores_against_probability,
                plots.reliability_diagram,
                plots.sweep,
                plots.screening,
                gain_verdict,
                softmax_verdict,
                worst_class,
            ),
        )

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
    if bundle.manifest.cascade:
        # Noise is added to the model's pixels, and a cascade has two kinds of them.
        sweep_images = 0
    swept = np.flatnonzero(np.isin(rows, some_rows(dataset, rows, sweep_images)))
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
    figures = common_figures(predictor, dataset, rows, seen, softmax, _notes(policy, seen))
    figures["policies"] = {
        name: replace(outcome, by_class=class_outcomes(bundle.policies[name], seen))
        for name, outcome in figures["policies"].items()
    }
    metrics = ClassMetrics(
        **figures,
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


@dataclass(frozen=True)
class Exhibit:
    name: str
    picture: str
    truth: str
    score: float
    # The label and the draws of the two most likely classes.
    top_two: list[tuple[str, list[float]]]


def galleries(
    predictor: Predictor, dataset: Dataset, rows: Rows, seen: Observations
) -> dict[str, list[Exhibit]]:
    scores = seen.summary.scores[predictor.bundle.policy(None)[1].score]
    rising = np.argsort(scores, kind="stable")[: np.isfinite(scores).sum()]

    def exhibit(index: int) -> Exhibit:
        pixels = dataset.pixels[rows[index]]
        draws = next(predictor.sample([pixels], keep_draws=True)).draws[0]
        top_two = np.argsort(-seen.summary.mean[index], kind="stable")[:2]
        return Exhibit(
            dataset.name(int(rows[index])),
            data_url(np.asarray(pixels)),
            seen.classes[seen.labels[index]],
            float(scores[index]),
            [(seen.classes[k], draws[:, k].tolist()) for k in top_two],
        )

    shown = {}
    for outcome, flags in (("wrong", seen.wrong), ("right", ~seen.wrong)):
        sure, unsure = np.array_split(rising[flags[rising]], 2)
        shown[f"Sure and {outcome}"] = [exhibit(i) for i in sure[:IMAGES_A_GALLERY]]
        shown[f"Unsure and {outcome}"] = [exhibit(i) for i in unsure[::-1][:IMAGES_A_GALLERY]]
    return shown


def missed(outcome: PolicyOutcome, label: str) -> str:
    found = outcome.by_class[label]
    count = round((found.wrongly_accepted or 0) * found.images)
    rate = f" ({found.wrongly_accepted:.1%})" if found.images else ""
    return (
        f"{count:,} of the {found.images:,} '{label}' images{rate} are accepted as something else."
    )


def worst_class(outcome: PolicyOutcome) -> str:
    label, found = max(outcome.by_class.items(), key=lambda item: item[1].wrongly_accepted or 0)
    if not found.wrongly_accepted:
        return "No image was wrongly accepted."
    return f"The worst class is '{label}': {missed(outcome, label)}"


def set_verdict(sets: SetOutcome) -> str:
    shares = ", ".join(
        f"{found.coverage.value:.1%} of {part} images" for part, found in sets.by_decision.items()
    )
    return f"The prediction set held the true class for {shares}."


def gain_verdict(gains: Mapping[str, Gain]) -> str:
    if any(gain.difference.low is None for gain in gains.values()):
        return "There are too few images to compare the draws with one plain pass."
    better = [name for name, gain in gains.items() if gain.difference.below_zero]
    worse = [name for name, gain in gains.items() if gain.difference.above_zero]
    start = "The draws earn nothing here: no figure is better than one plain pass's, beyond chance."
    if better:
        start = f"The draws beat one plain pass, beyond chance, in {', '.join(better)}."
    return f"{start} They are worse in {', '.join(worse)}." if worse else start


def softmax_verdict(metrics: Metrics) -> str:
    if all(selection.aurc_over_baseline.high is None for selection in metrics.selection.values()):
        return "There are too few images to compare the scores with the plain softmax."
    better = [name for name, selection in metrics.selection.items() if selection.beats_baseline]
    if not better:
        return "No score beats the plain softmax at putting errors last, beyond chance."
    return (
        f"These beat the plain softmax at putting errors last, beyond chance: {', '.join(better)}."
    )
