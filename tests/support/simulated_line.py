"""A line whose anomaly scores follow known laws, dealt and certified as with `--normal`."""

from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
from scipy.stats import norm

from demur.tasks import open_task
from demur.tasks.task import summarise
from demur_training.calibration import good_parts
from demur_training.calibration.observations import Observations
from demur_training.calibration.rules import fit_policy
from demur_training.data import Dataset, Source, Split
from demur_training.data.good_parts import deal_good_parts

CLASSES = ("good", "bad")
TASK = open_task("classification", CLASSES, None)
USUAL = good_parts.usual_policies(SimpleNamespace(classes=CLASSES))
# Evenly spaced in probability, so that a mean over them is a true rate.
QUANTILES = norm.ppf((np.arange(2_000) + 0.5) / 2_000)


def dataset_of(labels, generator, clusters=None, given=Split.UNASSIGNED):
    count, labels = len(labels), np.asarray(labels, dtype=np.int64)
    rows, splits = np.arange(count), np.full(count, given, dtype=np.int8)
    source = Source(
        CLASSES, [""] * count, labels, splits, [""] * count, np.zeros(count, bool), None
    )
    fingerprints = generator.integers(2**63, size=count, dtype=np.uint64)
    clusters = rows if clusters is None else np.asarray(clusters)
    return Dataset(source, rows, None, labels, splits, fingerprints, clusters, rows)


def seen_under(scale, scores, labels):
    summary = summarise(TASK, scale.probabilities(scores)[:, None])
    return Observations(TASK, labels, summary, None, {})


@dataclass(frozen=True)
class Line:
    good: int
    defects: int
    # How far above the good parts the defects score, in standard deviations.
    gap: float = 3
    # The share of good parts that score just as defects do.
    look_alikes: float = 0

    def calibrate(self, request, seed, *, names_the_mix=True):
        """The policy, and the true rates under it. None for those if it is not certified."""
        generator, labels = (
            np.random.default_rng(seed),
            np.repeat([0, 1], [self.good, self.defects]),
        )
        is_high = (labels == 1) | (generator.random(len(labels)) < self.look_alikes)
        scores = generator.normal(self.gap * is_high)
        data = deal_good_parts(dataset_of(labels, generator), seed)
        guide, rows = data.rows(Split.VALIDATION), data.rows(Split.CALIBRATION)
        scale = good_parts.fit_scale(scores[guide], data.dataset, guide)
        if names_the_mix:
            request = good_parts.naming_the_mix({"": request}, data.dataset, rows)[""]
        seen = [seen_under(scale, scores[each], labels[each]) for each in (guide, rows)]
        policy = fit_policy(request, *seen)
        return policy, self.true_rates(policy, scale) if policy.certified else None

    def true_rates(self, policy, scale):
        def passed_and_rejected(mean):
            served = seen_under(scale, mean + QUANTILES, np.zeros(len(QUANTILES), int)).decide(
                policy
            )
            return np.array([np.mean(~served.referred & (served.predicted == k)) for k in (0, 1)])

        of_defects = passed_and_rejected(self.gap)
        of_good = (1 - self.look_alikes) * passed_and_rejected(0) + self.look_alikes * of_defects
        accepted = self.good * of_good.sum() + self.defects * of_defects.sum()
        wrong = self.good * of_good[1] + self.defects * of_defects[0]
        return {
            "escapes": of_defects[0],
            "good referred": 1 - of_good.sum(),
            "error": wrong / accepted if accepted else 0,
        }

    def share_broken(self, request, rate, limit, runs, **options):
        """The shares of the runs that break the limit and that are certified, and their rates."""
        found = [self.calibrate(request, seed, **options)[1] for seed in range(runs)]
        found = list(filter(None, found))
        return sum(rates[rate] > limit for rates in found) / runs, len(found) / runs, found
