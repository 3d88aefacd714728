"""Observations whose true risk is known."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.special import expit, logit, ndtr

from demur.core.assessment import Guarantee, Target
from demur.core.decision import Summary
from demur.core.policy import Policy
from demur.tasks.classification import Classification
from demur_training.calibration.observations import Observations
from demur_training.calibration.parts import with_parts
from demur_training.calibration.requests import Request, risk_request
from demur_training.calibration.risk import Search, make_grid
from demur_training.calibration.rules import fit_policy
from demur_training.calibration.sweep import Sweep
from demur_training.data import Split

CLASSES = ("common", "rare")


def observations(scores, wrong, labels=None, unfamiliarity=None):
    labels = np.zeros(len(scores), int) if labels is None else labels
    mean = np.eye(2)[labels ^ wrong]
    return Observations(
        Classification(CLASSES),
        labels,
        Summary(labels ^ wrong, mean, dict.fromkeys(Classification.scores, scores)),
        unfamiliarity,
    )


def simulate(generator, count, slope=0.1, rare=0.0, rare_slope=0.0, steps=None, floor=0.0):
    """A score is uniform, and an image is wrong with chance floor + slope * score.

    So the error among images accepted up to t is floor + slope * t / 2. `steps` rounds scores up.
    """
    scores, labels = generator.random(count), (generator.random(count) < rare).astype(int)
    wrong = generator.random(count) < floor + np.where(labels, rare_slope, slope) * scores
    return observations(np.ceil(scores * steps) / steps if steps else scores, wrong, labels)


def certified_sites(seed, errors, images, limit):
    """The sites that one calibration certifies. Each has its chance of an error at every score."""
    generator, task = np.random.default_rng(seed), Classification(CLASSES)
    # Each further score would get a search of its own.
    task.scores = {task.usual_score: task.scores[task.usual_score]}

    def sample(count):
        sites = np.repeat(np.array([f"site:{n}" for n in range(len(errors))], object), count)
        wrong = generator.random(len(sites)) < np.repeat(errors, count)
        return replace(observations(generator.random(len(sites)), wrong), task=task, parts=sites)

    guide, seen = sample(images // 4), sample(images)
    request = replace(risk_request(limit), tags=("site",))
    return set(with_parts(fit_policy(request, guide, seen), request, guide, seen).parts)


@dataclass(frozen=True)
class Screened:
    """A model of two classes whose log odds are normal within each, so all its rates are known."""

    prevalence: float = 0.3
    # The distance between the classes' means, in standard deviations.
    distance: float = 2.5

    def _log_odds(self, rare):
        mean = logit(self.prevalence) + (2 * rare - 1) * self.distance**2 / 2
        return mean, self.distance

    def sample(self, generator, count):
        labels = (generator.random(count) < self.prevalence).astype(int)
        probability = expit(generator.normal(*self._log_odds(labels)))
        mean = np.column_stack([1 - probability, probability])
        # As for a model that makes no draws.
        scores = dict.fromkeys(Classification.scores, np.full(count, np.nan))
        scores["least_confidence"] = 1 - mean.max(axis=1)
        summary = Summary(mean.argmax(axis=1), mean, scores)
        return Observations(Classification(CLASSES), labels, summary)

    def true_rates(self, policy):
        """Each kind of rate for 'rare', in the population that the policy is for."""
        rule_out, rule_in = min(policy.threshold, 0.5), max(1 - policy.threshold, 0.5)
        if policy.screening:
            rule_out, rule_in = policy.screening.rule_out, policy.screening.rule_in
        share = (policy.prevalence or {}).get("rare", self.prevalence)
        (true_out, false_in), (false_out, true_in) = (
            weight * ndtr([(logit(rule_out) - mean) / sd, (mean - logit(rule_in)) / sd])
            for weight, (mean, sd) in ((1 - share, self._log_odds(0)), (share, self._log_odds(1)))
        )
        accepted = true_out + false_in + false_out + true_in
        return {
            "false_negative": false_out / (false_out + true_in),
            "false_positive": false_in / (false_in + true_out),
            "error": (false_out + false_in) / accepted,
            "referred": 1 - accepted,
        }

    def calibrations(self, request, runs, images=2_000):
        for seed in range(runs):
            generator = np.random.default_rng(seed)
            guide, seen = (self.sample(generator, count) for count in (images // 4, images))
            yield fit_policy(request, guide, seen)

    def is_broken(self, policy):
        if not policy.certified:
            return False
        rates = self.true_rates(policy)
        if policy.budget:
            return rates["referred"] > policy.budget.max_referred
        return any(rates[target.kind] > target.max for target in policy.guarantee.targets)


def asking(confidence=0.95, prevalence=None, label="rare", **rates):
    """A request with a target of each kind that is named, such as `false_negative=0.05`."""
    targets = [
        Target(kind=kind, label=None if kind == "error" else label, max=rate)
        for kind, rate in rates.items()
    ]
    mix = prevalence and {label: prevalence}
    guarantee = Guarantee(confidence=confidence, targets=targets, prevalence=mix)
    return Request("risk", "least_confidence", guarantee)


# An image is wrong with chance STEEP * score**4, so 2% of the surest 83% are.
MOST_ACCEPTABLE = 0.83
STEEP = 5 * 0.02 / MOST_ACCEPTABLE**4


def imported_search(seed, labels, shares):
    """The search of an import whose labels are dealt by `shares`. A threshold accepts its share."""
    generator, score = np.random.default_rng(seed), "least_confidence"
    policy, sweeps = Policy(rule="risk", score=score, thresholds={score: None}), []
    for split in (Split.VALIDATION, Split.CALIBRATION):
        scores, luck = generator.random((2, round(shares[split] * labels)))
        sweeps.append(Sweep.of(observations(scores, luck < STEEP * scores**4), policy, score))
    return Search(*sweeps, make_grid(sweeps[0].bounds))
