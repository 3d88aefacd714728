"""Counting what a policy would do to labelled images at each of many thresholds."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from demur.core.arrays import Answers, Flags, Floats
from demur.core.assessment import Target
from demur.core.policy import Policy, ScoreName
from demur_training.calibration.observations import Observations
from demur_training.calibration.population import Population


@dataclass(frozen=True)
class Sweep:
    """N labelled images under a policy whose threshold is not chosen yet.

    The arrays are (N, S), for the S looks at each image's draws. A policy that stops early may
    give another answer at each threshold, because another look is the first to accept.
    """

    seen: Observations
    # The lowest threshold at which each look accepts; infinity if none does.
    bounds: Floats
    predicted: Answers
    prevalence: dict[str, float] | None

    @classmethod
    def of(cls, seen: Observations, policy: Policy, score: ScoreName) -> "Sweep":
        loosest = policy.model_copy(update={"score": score, "thresholds": {score: np.inf}})
        looks = seen.looks(policy.stopping, score)
        bounds = np.where(seen.decide(loosest).accepting, looks.bounds, np.inf)
        return cls(seen, bounds, looks.predicted, policy.prevalence)

    @cached_property
    def population(self) -> Population:
        return Population.draw(self.seen, self.prevalence)

    def count(self, target: Target, grid: Floats) -> tuple[Floats, Floats]:
        """The target's (failures, trials) at each threshold."""
        everywhere = np.ones(self.bounds.shape, dtype=bool)
        failures, trials = self.seen.failures_and_trials(target, everywhere, self.predicted)
        _, even_if_referred = self.seen.failures_and_trials(target, ~everywhere, self.predicted)
        rows = (self.population.rows_for(target) | self.seen.is_unknown)[:, None]
        # An image that is lost, or that the subsample called for in vain, is taken to be a failure.
        missing = self.seen.lost + self.population.changes(target) * self.population.missing
        always = missing + (even_if_referred & rows)[:, 0].sum()
        return (
            missing + self.accepted(failures & rows, grid),
            always + self.accepted(trials & ~even_if_referred & rows, grid),
        )

    def accepted(self, among: Flags, grid: Floats) -> Floats:
        """How many images each threshold accepts at one of the looks marked in `among`."""
        # A look decides from its own bound up to the lowest bound of the looks before it.
        earlier = np.minimum.accumulate(np.insert(self.bounds[:, :-1], 0, np.inf, axis=1), axis=1)
        decides = among & (self.bounds < earlier)
        began = np.searchsorted(np.sort(self.bounds[decides]), grid, "right")
        ended = np.searchsorted(np.sort(earlier[decides]), grid, "right")
        return np.asarray(began - ended, dtype=np.float64)
