"""Fitting the probability that a class needs to be in a prediction set."""

import numpy as np

from demur.core.arrays import Flags, Indices
from demur.core.policy import Policy, PredictionSets
from demur.core.stats import conformal_floor, fewest_for_floor
from demur.tasks.classification.prediction_sets import set_members
from demur_training.calibration.observations import Observations
from demur_training.calibration.population import Population
from demur_training.progress import warn

CLASSES_IN_A_WARNING = 12


def fit_sets(
    policy: Policy, seen: Observations, coverage: float, per_class: bool
) -> PredictionSets:
    """The sets of Sadinle, Lei and Wasserman (2019), which MAPIE calls LAC."""
    # An image that is unknown, is lost or that the subsample lacks is taken to be the hardest.
    unjudged = np.zeros(seen.lost + int(seen.is_unknown.sum()))
    # No set can hold an image that is of none of the classes, so the promise is about the rest.
    seen = seen.take(seen.labels >= 0)
    # An image without usable numbers gets every class, so any floor covers it.
    of_truth = np.nan_to_num(seen.summary.mean[np.arange(len(seen)), seen.labels], nan=1)
    population = Population.draw(seen, policy.prevalence)
    if per_class:
        parts = [of_truth[seen.labels == number] for number in range(len(seen.classes))]
    else:
        parts = [np.append(of_truth[population.rows], np.zeros(population.missing))]
    _warn_if_few([len(part) for part in parts], seen.classes, coverage)
    floors = tuple(conformal_floor(np.append(part, unjudged), coverage) for part in parts)
    return PredictionSets(coverage=coverage, floors=floors)


def covered_and_sizes(
    sets: PredictionSets, seen: Observations, predicted: Indices
) -> tuple[Flags, Indices]:
    """For each image, whether its set holds the true class, and how many classes it holds."""
    members = set_members(sets, seen.summary.mean, predicted)
    return members[np.arange(len(seen)), seen.labels] & (seen.labels >= 0), members.sum(axis=1)


def set_evidence(policy: Policy, sample: Observations) -> dict[str, float] | None:
    if policy.sets is None:
        return None
    served = sample.decide(policy)
    covered, sizes = covered_and_sizes(policy.sets, sample, served.predicted)
    figures = {"size": float(sizes.mean())}
    if served.referred.any():
        figures["referred_size"] = float(sizes[served.referred].mean())
        figures["referred_coverage"] = float(covered[served.referred].mean())
    return figures


def _warn_if_few(counts: list[int], classes: tuple[str, ...], coverage: float) -> None:
    needed = fewest_for_floor(coverage)
    start = f"Sets with {coverage * 100:g}% coverage need {needed:,} images"
    if len(counts) == 1:
        if counts[0] < needed:
            warn(f"{start}. There are {counts[0]:,}, so every set holds every class.")
        return
    few = [name for name, count in zip(classes, counts, strict=True) if count < needed]
    if few:
        named = ", ".join(few[:CLASSES_IN_A_WARNING])
        more = ", ..." if len(few) > CLASSES_IN_A_WARNING else ""
        warn(f"{start} of each class. These have fewer, and are in every set: {named}{more}.")
