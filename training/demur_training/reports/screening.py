"""The figures of a model with two classes, as a screening test, with and without referral."""

from dataclasses import dataclass

import numpy as np

from demur.core.schemas import Flags, Indices, Policy, Target
from demur.core.stats import Estimate, ReferralCurve, Roc, exact_interval, referral_curve, roc
from demur.core.targets import failures_and_trials
from demur_training.calibration.observations import Observations
from demur_training.calibration.population import Population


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
    """Figures that depend on the class mix are for the population that the policy names, if any."""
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
            failed, tried = failures_and_trials(target, seen.task, counted, answers, seen.labels)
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
