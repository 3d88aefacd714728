"""What a policy did on the images that it was fitted on, and saying so to the user."""

import numpy as np

from demur.core.arrays import Flags, Floats
from demur.core.assessment import Unit
from demur.core.policy import BELOW_EVERY_SCORE, Evidence, Policy
from demur.core.stats import upper_bound
from demur.core.tags import describe_part
from demur_training.calibration.observations import Observations
from demur_training.calibration.population import Population
from demur_training.calibration.prediction_sets import set_evidence


def gather_evidence(policy: Policy, seen: Observations, unit: Unit) -> Evidence:
    """What the policy does to these images.

    With a prevalence, the counts are those of a subsample that has it.
    """
    population = Population.draw(seen, policy.prevalence)
    sample = seen.take(population.rows)
    served = sample.decide(policy)
    wrong = sample.judge(served.predicted)
    finite = served.values[np.isfinite(served.values)]
    deciles = np.quantile(finite, np.arange(1, 10) / 10, method="higher") if len(finite) else finite
    edges = np.unique(deciles)
    counts = np.bincount(np.searchsorted(edges, served.values), minlength=len(edges) + 1)
    return Evidence(
        images=len(sample),
        referred=int(served.referred.sum()),
        wrongly_accepted=int((wrong & ~served.referred).sum()),
        unit=unit,
        score_edges=tuple(edges.tolist()),
        score_counts=tuple(counts.tolist()),
        screening=_screening_rates(policy, seen, population.weights),
        missed=_missed_rates(policy, seen),
        sets=set_evidence(policy, sample),
    )


def _screening_rates(
    policy: Policy, seen: Observations, weights: Floats
) -> dict[str, float] | None:
    if policy.screening is None:
        return None
    served, label = seen.decide(policy), seen.classes.index(policy.screening.label)
    positive, called = seen.labels == label, served.predicted == label
    accepted = weights * ~served.referred
    parts: dict[str, tuple[Flags, Flags]] = {
        "sensitivity": (called, positive),
        "specificity": (~called, ~positive),
        "PPV": (positive, called),
        "NPV": (~positive, ~called),
    }
    return {
        name: float(accepted[hits & among].sum() / accepted[among].sum())
        for name, (hits, among) in parts.items()
        if accepted[among].any()
    }


def _missed_rates(policy: Policy, seen: Observations) -> dict[str, float] | None:
    served, rates = seen.decide(policy), {}
    for target in policy.guarantee.targets if policy.guarantee else ():
        failures, trials = seen.failures_and_trials(target, ~served.referred, served.predicted)
        if target.kind == "missed" and target.label and trials.any():
            rates[target.label] = float(failures.sum() / trials.sum())
    return rates or None


def outcome(name: str, policy: Policy) -> str:
    """A policy and what to expect of it, in a line, and one more for each of its parts."""
    line = f"{name}: {policy.describe()}"
    if not (policy.tags and policy.certified):
        return line + _expectation(policy)
    parts = [
        f"{describe_part(part)}:{_expectation(policy.for_part(part))}" for part in policy.parts
    ]
    return "\n  ".join(filter(None, [line, *parts, policy.shortfall]))


def _expectation(policy: Policy) -> str:
    """Sentences, each with a space before it."""
    seen, line = policy.evidence, ""
    if policy.threshold is None or policy.threshold == BELOW_EVERY_SCORE or seen is None:
        return line
    if policy.screening is None or policy.threshold < 1:
        line += f" Threshold {policy.threshold:.4g} on {policy.score}."
    accepted = seen.images - seen.referred
    errors = "nothing is accepted"
    if accepted:
        bound = float(upper_bound(seen.wrongly_accepted, accepted))
        errors = f"{seen.wrongly_accepted / accepted:.1%} of the rest wrong (95% bound {bound:.1%})"
    line += f" Expect {seen.referred / seen.images:.1%} referred, and {errors}"
    line += f", going by {seen.images:,} images with that class mix." if policy.prevalence else "."
    for label, rate in (seen.missed or {}).items():
        line += f" Expect {rate:.1%} of true '{label}' images to be accepted without that label."
    if seen.screening:
        rates = ", ".join(f"{measure} {rate:.1%}" for measure, rate in seen.screening.items())
        line += f" Among accepted images, expect {rates}."
    if seen.sets:
        line += f" Expect sets of {seen.sets['size']:.2f} classes."
    if seen.sets and "referred_coverage" in seen.sets:
        line += (
            f" For referred images alone, expect {seen.sets['referred_size']:.2f} classes, with "
            f"the true one among them for {seen.sets['referred_coverage']:.1%}; that is no promise."
        )
    return line
