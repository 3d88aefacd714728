"""Trials of two models whose true rates are known, with an admin who looks again and again."""

from dataclasses import dataclass
from itertools import product

import numpy as np
from scipy.stats import binom

from demur.core.stats.status import compare_pairs
from demur.review.challenger.comparison import Pair

OUTCOMES = (False, True, None)
UNKNOWN = OUTCOMES.index(None)
DIFFERENCES = np.reshape(
    [Pair(*pair).difference for pair in product(OUTCOMES, OUTCOMES, (False, True))], (3, 3, 2, 2)
)


@dataclass(frozen=True)
class Model:
    """The shares of all images that it refers, and that it accepts with a wrong answer."""

    referred: float = 0.15
    wrongly_accepted: float = 0.02

    def answer(self, luck):
        return luck > 1 - self.referred, luck < self.wrongly_accepted


def one_look_rule(least, most):
    """A sign test on the cases that are known: right for one look, and a random order of review."""
    known = least[least == most]
    wins, losses = (known < 0).sum(), (known > 0).sum()
    if binom.cdf(min(wins, losses), wins + losses, 0.5) > 0.025:
        return "not settled"
    return "better" if wins > losses else "worse"


def looks(seed, old, new, cases, every, rule=compare_pairs):
    """Yield the cases so far, and the findings for error and for workload.

    Half of the images are equally hard for both models. Reviewers answer referrals at once, and
    audits up to 200 cases later, so the challenger's own errors come to light first.
    """
    generator = np.random.default_rng(seed)
    luck, other = generator.random((2, cases))
    old_refers, old_errs = old.answer(luck)
    new_refers, new_errs = new.answer(np.where(generator.random(cases) < 0.5, luck, other))
    alike = (old_refers == new_refers) & (old_errs == new_errs)
    reviewed_at = np.arange(cases) + np.where(old_refers, 0, generator.integers(200, size=cases))
    workload = DIFFERENCES[old_refers.astype(int), new_refers.astype(int), 0]
    for now in range(every, cases + 1, every):
        is_open = reviewed_at >= now
        old_seen = np.where(is_open & ~old_refers, UNKNOWN, old_errs)
        new_seen = np.where(is_open & ~new_refers, UNKNOWN, new_errs)
        error = DIFFERENCES[old_seen, new_seen, alike.astype(int)]
        yield now, rule(*error[:now].T), rule(*workload[:now].T)


def ever_found(runs, old, new, cases, every, rule=compare_pairs):
    """For each measure and finding, the cases that it took in each run where it ever came."""
    firsts = {key: [] for key in product(("error", "workload"), ("better", "worse"))}
    for seed in range(runs):
        first = {}
        for now, error, workload in looks(seed, old, new, cases, every, rule):
            first.setdefault(("error", error), now)
            first.setdefault(("workload", workload), now)
        for key in first.keys() & firsts.keys():
            firsts[key].append(first[key])
    return firsts
