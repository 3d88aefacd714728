"""Rule-out and rule-in thresholds at which targets for sensitivity and specificity hold.

A cut is the probability at which the answer switches to the class. One target alone is met by
moving the cut, and refers nothing. For several, a band around the cut is referred: for each of a
few cuts the band narrows in log odds, as in any search for a threshold. The cuts share the risk.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import expit, logit

from demur.core.arrays import Floats
from demur.core.assessment import Guarantee, Screening, Target
from demur.core.policy import Policy, ScoreName
from demur_training.calibration.observations import Observations
from demur_training.calibration.risk import Search, make_grid, risk_shortfall
from demur_training.calibration.sweep import Sweep

# No image's score is above 1, so that threshold leaves the decision to the band.
SCREENING_SCORE: ScoreName = "least_confidence"
CUTS = 7
STEPS = 200
# The cuts lie between that of a band which leaves out the first share of the class and the second
# of the others, and that of a band which does the reverse.
TAILS = (0.01, 0.2)


def fit_screening(
    policy: Policy, guarantee: Guarantee, guide: Observations, seen: Observations
) -> Policy:
    """`policy` with its thresholds, or else with the reason why none is certified."""
    label = next(target.label for target in guarantee.targets if target.screens) or ""
    targets, risk = guarantee.targets, 1 - guarantee.confidence
    if len(targets) == 1 and not policy.always_refer:
        searches = [_moving_cut(policy, label, guide, seen)]
        # The rate only moves one way with the cut, so these tests need no correction.
        (search,) = searches
        cuts = search.grid[search.p_values(targets) <= risk]
        errors, _ = search.calibration.count(Target(kind="error", max=0.5), cuts)
        best = cuts[np.lexsort((np.abs(cuts - 0.5), errors))[:1]]
        certified = [with_band(policy, label, cut, cut) for cut in best]
    else:
        # With more classes, errors among the others are beyond any band, and need the score too.
        limits_score = len(seen.classes) > 2 and not all(target.screens for target in targets)
        paths = [
            Bands.around(cut, policy, label, guide, limits_score)
            for cut in cuts_to_try(guide, label)
        ]
        searches = [Search(path.sweep(guide), path.sweep(seen), path.steps) for path in paths]
        steps = [search.loosest(targets, risk / len(searches)) for search in searches]
        certified = [
            path.policy_at(int(step))
            for path, step in zip(paths, steps, strict=True)
            if step is not None
        ]
    if not certified:
        return policy.model_copy(update={"shortfall": risk_shortfall(guarantee, searches)})
    weights = searches[0].calibration.population.weights

    def referred_then_wrong(candidate: Policy) -> tuple[float, float]:
        served = seen.decide(candidate)
        wrong = seen.task.is_wrong(served.predicted, seen.labels) & ~served.referred
        return float(weights @ served.referred), float(weights @ wrong)

    return min(certified, key=referred_then_wrong)


@dataclass(frozen=True)
class Bands:
    """Ever narrower bands around one cut, each with its threshold on the score."""

    policy: Policy
    label: str
    cut: float
    rule_out: Floats
    rule_in: Floats
    thresholds: Floats

    @classmethod
    def around(
        cls, cut: float, policy: Policy, label: str, guide: Observations, limits_score: bool
    ) -> "Bands":
        margins = np.abs(log_odds(_probability(guide, label)) - logit(cut))
        if limits_score:
            margins = np.minimum(margins, -log_odds(guide.summary.scores[SCREENING_SCORE]))
        # From wide to narrow, and at last no band and no threshold.
        margins = np.append(make_grid(margins, STEPS)[::-1], -np.inf)
        widths = np.maximum(margins, 0)
        rule_out = np.where(widths > 0, np.minimum(expit(logit(cut) - widths), cut), cut)
        rule_in = np.where(widths > 0, np.maximum(expit(logit(cut) + widths), cut), cut)
        thresholds = expit(-margins) if limits_score else np.ones(len(margins))
        return cls(policy, label, cut, rule_out, rule_in, thresholds)

    @property
    def steps(self) -> Floats:
        return np.arange(len(self.thresholds), dtype=np.float64)

    def policy_at(self, step: int) -> Policy:
        band = self.rule_out[step], self.rule_in[step]
        return with_band(self.policy, self.label, *band, self.thresholds[step])

    def sweep(self, seen: Observations) -> Sweep:
        """A sweep over the steps, in which an image's bound is the first step that accepts it."""
        probability = _probability(seen, self.label)
        leaves_band = np.where(
            probability <= self.cut,
            np.searchsorted(self.rule_out, probability, "left"),
            np.searchsorted(-self.rule_in, -probability, "right"),
        )
        is_sure = np.searchsorted(self.thresholds, seen.summary.scores[SCREENING_SCORE], "left")
        loosest = seen.decide(self.policy_at(-1))
        bounds = np.where(loosest.referred, np.inf, np.maximum(leaves_band, is_sure))
        return Sweep(seen, bounds[:, None], loosest.predicted[:, None], self.policy.prevalence)


def _moving_cut(policy: Policy, label: str, guide: Observations, seen: Observations) -> Search:
    """A search over cuts with no band, one between each two probabilities that were seen."""

    def sweep(images: Observations) -> Sweep:
        # Two looks: the first rules out what lies up to the cut, and the second rules in the rest.
        ruled_out = images.decide(with_band(policy, label, 1, 1))
        bounds = np.column_stack([_probability(images, label), np.full(len(images), -np.inf)])
        bounds[ruled_out.referred] = np.inf
        ruled_in = np.full(len(images), images.classes.index(label))
        predicted = np.column_stack([ruled_out.predicted, ruled_in])
        return Sweep(images, bounds, predicted, policy.prevalence)

    probability = _probability(seen, label)
    values = np.unique(probability[np.isfinite(probability)])
    cuts = np.union1d((values[:-1] + values[1:]) / 2, [0, 0.5, 1]).clip(0, 1)
    return Search(sweep(guide), sweep(seen), cuts)


def cuts_to_try(guide: Observations, label: str) -> list[float]:
    odds = log_odds(_probability(guide, label))
    of_class = guide.labels == guide.classes.index(label)
    positive, negative = (odds[part & np.isfinite(odds)] for part in (of_class, ~of_class))
    if len(positive) == 0 or len(negative) == 0:
        return [0.5]
    lowest, highest = (np.quantile(positive, TAILS) - np.quantile(-negative, TAILS[::-1])) / 2
    return list(np.unique(expit(np.linspace(lowest, highest, CUTS))).tolist())


def with_band(
    policy: Policy, label: str, rule_out: float, rule_in: float, threshold: float = 1
) -> Policy:
    screening = Screening(label=label, rule_out=rule_out, rule_in=rule_in)
    thresholds = {SCREENING_SCORE: float(threshold)}
    return policy.model_copy(update={"screening": screening, "thresholds": thresholds})


def _probability(seen: Observations, label: str) -> Floats:
    return seen.summary.mean[:, seen.classes.index(label)]


def log_odds(probability: Floats) -> Floats:
    """The log odds, kept finite at 0 and 1, which rounded probabilities reach."""
    return np.asarray(logit(np.clip(probability, 1e-15, 1 - 1e-15)))
