"""The probabilities and promises of a model that knows only good parts.

Its certifying images hold more than their share of the defects, or none at all. A limit on escapes
does not depend on that mix. Every other promise does, and so names the mix that it is about.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from scipy.special import softmax

from demur.bundles import Manifest
from demur.core.anomaly_scale import AnomalyScale
from demur.core.arrays import Floats
from demur.core.assessment import Guarantee, Target
from demur.core.errors import DataError
from demur.core.policy import Budget
from demur_training.calibration.requests import Request
from demur_training.data.dataset import Dataset, Rows
from demur_training.data.dealing import independent
from demur_training.data.good_parts import DEFECTIVE, GOOD

# In percent. The first of these policies that is certified is the default.
ESCAPES, BUDGETS = (5, 10, 20), (10, 20)
DEFAULTS = (*(f"escapes-{most}" for most in ESCAPES), *(f"budget-{most}" for most in BUDGETS))
# The prior, as a grid in standard deviations. It puts even odds three spreads above good parts.
STEPS = np.linspace(-4, 4, 33)
SLOPES, CUTS = 4 * np.exp(0.6 * STEPS), np.arcsinh(3) + 0.6 * STEPS
# Of a normal distribution, in standard deviations.
QUARTILE_RANGE = 1.349


def fit_scale(
    scores: Floats, dataset: Dataset, rows: Rows, generator: np.random.Generator | None = None
) -> AnomalyScale:
    """The likeliest scale for the scores of these rows, or with a `generator`, one drawn.

    It is a Bayesian logistic regression, whose prior stands in for defects that were never seen.
    """
    is_defect = dataset.labels[rows] == DEFECTIVE
    low, centre, high = np.quantile(scores[~is_defect], [0.25, 0.5, 0.75])
    spread = (high - low) / QUARTILE_RANGE or scores.std() or 1
    scale = AnomalyScale(centre=centre, spread=spread, slope=1, cut=0)

    # A group counts once, and the classes count as they do in all of the data.
    weights = 1 / np.bincount(dataset.clusters[rows])[dataset.clusters[rows]]
    if is_defect.any():
        share, total = defect_share(dataset), weights.sum()
        for own, wanted in ((is_defect, share), (~is_defect, 1 - share)):
            weights[own] *= wanted * total / weights[own].sum()
    log_odds = SLOPES[:, None, None] * (scale.strangeness(scores) - CUTS[:, None])
    losses = np.logaddexp(0, np.where(is_defect, -log_odds, log_odds)) @ weights
    posterior = softmax(-losses - (STEPS[:, None] ** 2 + STEPS**2) / 2).ravel()
    chosen = generator.choice(len(posterior), p=posterior) if generator else posterior.argmax()
    slope, cut = divmod(int(chosen), len(CUTS))
    return scale.model_copy(update={"slope": float(SLOPES[slope]), "cut": float(CUTS[cut])})


def defect_share(dataset: Dataset) -> float:
    """In all of the data, counting each group once, to two digits."""
    counted = independent(dataset, dataset.leaders(np.flatnonzero(~dataset.unknown)))
    return min(float(f"{dataset.labels[counted].mean():.2g}"), 0.99)


def usual_policies(manifest: Manifest) -> dict[str, Request]:
    """Each lets a part pass as good or sends it to a person. None rejects one alone."""
    defective = manifest.classes[DEFECTIVE]
    usual = Request("risk", "least_confidence", always_refer=(defective,))
    requests = {}
    for most in ESCAPES:
        escapes = Target(kind="missed", label=defective, max=most / 100)
        guarantee = Guarantee(confidence=0.95, targets=(escapes,))
        requests[f"escapes-{most}"] = replace(usual, guarantee=guarantee)
    for most in BUDGETS:
        budget = Budget(max_referred=most / 100, confidence=0.95)
        requests[f"budget-{most}"] = replace(usual, rule="budget", budget=budget)
    return requests


def naming_the_mix(
    requests: Mapping[str, Request], dataset: Dataset, certifying: Rows
) -> dict[str, Request]:
    """Unless a request names a mix, a budget is for good parts, and a limit for the data's mix.

    Without a defect to certify, limits on the error are left out, since any model would keep them.
    """
    classes = dataset.source.classes
    has_defects = (dataset.truths(independent(dataset, certifying)) == DEFECTIVE).any()
    share = defect_share(dataset) if has_defects else 0
    named = {}
    for name, request in requests.items():
        budget, guarantee = request.budget, request.guarantee
        if budget and not request.prevalence:
            budget = budget.model_copy(update={"prevalence": {classes[GOOD]: 1.0}})
        if guarantee and not (request.prevalence and share):
            mix = {classes[DEFECTIVE]: share} if share else None
            guarantee = guarantee.model_copy(update={"prevalence": mix})
        prices = request.prices
        if prices and share and not request.prevalence:
            prices = prices.model_copy(update={"prevalence": {classes[DEFECTIVE]: share}})
        if share or not (prices or any(target.kind == "error" for target in request.targets)):
            # Sets that cover each class cover any mix.
            each = request.set_coverage is not None
            named[name] = replace(
                request, budget=budget, guarantee=guarantee, prices=prices, set_per_class=each
            )
    if not named:
        raise DataError(
            f"No '{classes[DEFECTIVE]}' image is among those that certify, so they cannot limit "
            "the error or price it. --rule budget limits how many good parts go to a person."
        )
    return named
