"""A classifier's own figures: reliability, screening, Murray's analysis, classes and sweeps."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from demur.core.arrays import Flags, Floats, Indices
from demur.core.assessment import Target
from demur.core.decision import failures_and_trials
from demur.core.policy import Policy, ScoreName
from demur.core.stats import (
    Estimate,
    Ranking,
    ReferralCurve,
    Roc,
    exact_interval,
    referral_curve,
    roc,
)
from demur.images import Pixels
from demur.models.predictor import Predictor
from demur_training.calibration.observations import Observations, observe
from demur_training.calibration.population import Population
from demur_training.calibration.promises import share
from demur_training.data.dataset import Dataset, Rows
from demur_training.reports.metrics import NOISE_VARIANCES
from demur_training.reports.outcomes import ClassOutcome

BINS = 15
SMALLEST_PROBABILITY = 1e-15


@dataclass(frozen=True)
class Reliability:
    """The curve covers the bins of the top probability that hold an image."""

    ece: float
    calibration_mse: float
    nll: float
    brier: float
    confidence: list[float]
    accuracy: list[float]
    images: list[int]


class Confidence:
    """Each image's top probability and its bin, kept so that a resample costs linear time."""

    def __init__(self, seen: Observations) -> None:
        # An image with no finite answer counts as a uniform guess.
        mean = np.nan_to_num(seen.summary.mean, nan=1 / len(seen.classes))
        of_truth = mean[np.arange(len(seen)), seen.labels]
        self.top, self.right = mean.max(axis=1), ~seen.wrong
        self.bins = np.searchsorted(np.linspace(0, 1, BINS + 1)[1:-1], self.top)
        self.log_losses = -np.log(np.maximum(of_truth, SMALLEST_PROBABILITY))
        self.squared_errors = np.square(mean).sum(axis=1) - 2 * of_truth + 1

    def ece(self, copies: Indices) -> float:
        gaps = np.bincount(self.bins, copies * (self.right - self.top))
        return float(np.abs(gaps).sum() / copies.sum())


def reliability(seen: Observations) -> Reliability:
    found = Confidence(seen)
    images = np.bincount(found.bins)
    confidence = np.bincount(found.bins, found.top)[images > 0] / images[images > 0]
    accuracy = np.bincount(found.bins, found.right)[images > 0] / images[images > 0]
    return Reliability(
        ece=found.ece(np.ones(len(seen), dtype=np.int64)),
        calibration_mse=float(np.square(accuracy - confidence).mean()),
        nll=float(found.log_losses.mean()),
        brier=float(found.squared_errors.mean()),
        confidence=confidence.tolist(),
        accuracy=accuracy.tolist(),
        images=images[images > 0].tolist(),
    )


@dataclass(frozen=True)
class Figures:
    images: int
    # Sensitivity, specificity, PPV and NPV, with exact intervals.
    rates: dict[str, Estimate]
    roc: Roc


@dataclass(frozen=True)
class ScreeningFigures:
    positive: str
    # Every image with the model's likelier class; and those that the policy accepts, with its own.
    without_referral: Figures
    with_referral: Figures
    by_share_referred: ReferralCurve


def screening_figures(policy: Policy, seen: Observations) -> ScreeningFigures:
    """A model of two classes as a screening test, with and without referral.

    Figures that depend on the class mix are for the population that the policy names, if any.
    """
    named = [target.label for target in (policy.guarantee.targets if policy.guarantee else ())]
    population, served = Population.draw(seen, policy.prevalence), seen.decide(policy)
    first, second = (population.weights[seen.labels == number].sum() for number in range(2))
    rarer = seen.classes[0 if first < second else 1]
    label = policy.screening.label if policy.screening else next(filter(None, named), rarer)
    number = seen.classes.index(label)
    probability, positive = seen.summary.mean[:, number], seen.labels == number
    # Each is one minus the rate that such a target limits.
    targets = {
        "sensitivity": Target(kind="false_negative", label=label, max=0.5),
        "specificity": Target(kind="false_positive", label=label, max=0.5),
        "PPV": Target(kind="error", label=label, max=0.5),
        "NPV": Target(kind="error", label=seen.classes[1 - number], max=0.5),
    }

    def figures(accepted: Flags, answers: Indices) -> Figures:
        rates = {}
        for name, target in targets.items():
            counted = accepted & population.rows_for(target)
            failed, tried = failures_and_trials(
                target,
                seen.task,
                counted,
                seen.task.is_wrong(answers, seen.labels),
                answers,
                seen.labels,
            )
            right, trials = int((tried & ~failed).sum()), int(tried.sum())
            rates[name] = (
                Estimate(right / trials, *exact_interval(right, trials))
                if trials
                else Estimate(None)
            )
        return Figures(int(accepted.sum()), rates, roc(probability[accepted], positive[accepted]))

    rows, doubt = population.rows, seen.summary.scores[policy.score]
    return ScreeningFigures(
        label,
        figures(np.ones(len(seen), dtype=bool), seen.summary.predicted),
        figures(~served.referred, served.predicted),
        referral_curve(probability[rows], positive[rows], seen.wrong[rows], doubt[rows]),
    )


@dataclass(frozen=True)
class Spread:
    mean: float
    median: float
    iqr: float


@dataclass(frozen=True)
class ScoreProfile:
    right: Spread | None
    wrong: Spread | None
    mean_by_class: dict[str, float | None]


@dataclass(frozen=True)
class RuleOutcome:
    threshold: float
    referred: float
    # The share of referrals whose prediction was wrong.
    successful: float | None
    errors_caught: float | None


def _spread(values: Floats) -> Spread | None:
    if len(values) == 0:
        return None
    low, median, high = np.quantile(values, [0.25, 0.5, 0.75]).tolist()
    return Spread(float(values.mean()), median, high - low)


def score_profiles(seen: Observations, names: Sequence[ScoreName]) -> dict[str, ScoreProfile]:
    profiles: dict[str, ScoreProfile] = {}
    for name in names:
        finite = np.isfinite(seen.summary.scores[name])
        values, wrong = seen.summary.scores[name][finite], seen.wrong[finite]
        sums, counts = (
            np.bincount(seen.labels[finite], weights, len(seen.classes))
            for weights in (values, None)
        )
        by_class = dict(zip(seen.classes, map(share, sums, counts), strict=True))
        profiles[name] = ScoreProfile(_spread(values[~wrong]), _spread(values[wrong]), by_class)
    return profiles


def referral_table(
    policies: Mapping[str, Policy], seen: Observations
) -> dict[str, dict[str, RuleOutcome]]:
    """Each score under the stored thresholds of the bundle's mean and median policies."""
    table: dict[str, dict[str, RuleOutcome]] = {}
    for name, policy in policies.items():
        if policy.rule not in ("mean", "median"):
            continue
        for score, threshold in policy.thresholds.items():
            if threshold is not None:
                referred = seen.decide(
                    Policy(rule=policy.rule, score=score, thresholds={score: threshold})
                ).referred
                caught = (referred & seen.wrong).sum()
                table.setdefault(name, {})[score] = RuleOutcome(
                    threshold,
                    float(referred.mean()),
                    share(caught, referred.sum()),
                    share(caught, seen.wrong.sum()),
                )
    return table


def class_outcomes(policy: Policy, seen: Observations) -> dict[str, ClassOutcome]:
    """What the policy did with the images of each true class."""
    served = seen.decide(policy)
    wrong = seen.judge(served.predicted)
    outcomes = {}
    for number, name in enumerate(seen.classes):
        own = seen.labels == number
        images = int(own.sum())
        outcomes[name] = ClassOutcome(
            images,
            accuracy=share((own & ~wrong).sum(), images),
            referred=share((own & served.referred).sum(), images),
            wrongly_accepted=share((own & wrong & ~served.referred).sum(), images),
        )
    return outcomes


@dataclass(frozen=True)
class SweepPoint:
    """Referral is by the default policy."""

    level: float
    accuracy: float
    top_probability: float
    ece: float
    calibration_mse: float
    aurc: float
    referred: float
    error_among_accepted: float | None
    mean_scores: dict[str, float | None]


def add_noise(pixels: Pixels, variance: float, generator: np.random.Generator) -> Pixels:
    noise = generator.normal(0, 255 * variance**0.5, pixels.shape)
    return np.asarray(np.rint(pixels + noise).clip(0, 255), dtype=np.uint8)


def sweep_point(level: float, seen: Observations, policy: Policy) -> SweepPoint:
    # Sweeps make all their draws, as a request that sets T does.
    referred = seen.decide(policy.model_copy(update={"stopping": None})).referred
    calibration = reliability(seen)
    return SweepPoint(
        level=level,
        accuracy=float((~seen.wrong).mean()),
        top_probability=float(np.average(calibration.confidence, weights=calibration.images)),
        ece=calibration.ece,
        calibration_mse=calibration.calibration_mse,
        aurc=Ranking(seen.summary.scores[policy.score], seen.wrong).curve().aurc(),
        referred=float(referred.mean()),
        error_among_accepted=share((seen.wrong & ~referred).sum(), (~referred).sum()),
        mean_scores={
            name: share(np.nansum(values), np.isfinite(values).sum())
            for name, values in seen.summary.scores.items()
        },
    )


def noise_sweep(predictor: Predictor, dataset: Dataset, rows: Rows) -> list[SweepPoint]:
    _, policy = predictor.bundle.policy(None)
    points = []
    for variance in NOISE_VARIANCES:
        noisy = partial(add_noise, variance=variance, generator=np.random.default_rng(0))
        seen = observe(predictor, dataset, rows, f"Noise of variance {variance}", change=noisy)
        points.append(sweep_point(variance, seen, policy))
    return points
