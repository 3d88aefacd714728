"""The loosest threshold at which error targets hold, by Learn-then-Test.

Thresholds are tested from strict to loose, and testing stops at the first failure, so the whole
sequence costs the confidence of one test. A threshold passes only if every target does, which
needs no correction either. The grid and the start come from other images, the guide.
"""

from dataclasses import dataclass, replace

import numpy as np

from demur.offline import Looks
from demur.schemas import Flags, Floats, Guarantee, Policy, ScoreName, Target
from demur.stats import fewest_trials, p_value, upper_bound
from demur_training.calibration.observations import Observations

GRID_POINTS = 400
# This many times the fewest images that could certify a target leave room for a few errors.
AMPLE = 3
SIZES_TRIED = np.geomspace(10, 1e7, 150)


@dataclass(frozen=True)
class Candidates:
    """Observations under a rule whose threshold is still open.

    A rule that stops early may accept another prediction at each threshold, so every count
    replays it.
    """

    observations: Observations
    rule: Policy

    def looks(self, score: ScoreName) -> Looks:
        """A look's bound is the lowest threshold that accepts there, or infinity if none does."""
        loosest = self.rule.model_copy(update={"score": score, "thresholds": {score: np.inf}})
        looks = self.observations.looks(self.rule.stopping, score)
        accepting = self.observations.decide(loosest).accepting
        return replace(looks, bounds=np.where(accepting, looks.bounds, np.inf))

    def tally(self, target: Target, score: ScoreName, grid: Floats) -> tuple[Floats, Floats]:
        """The target's (failures, trials) at each threshold."""
        seen = self.observations
        looks, labels = self.looks(score), seen.labels[:, None]
        among = np.ones(looks.bounds.shape, dtype=bool)
        if target.label is not None:
            named = labels if target.kind == "missed" else looks.predicted
            among &= named == seen.classes.index(target.label)
        failures = accepted(looks.bounds, among & seen.task.is_wrong(looks.predicted, labels), grid)
        if target.kind == "missed":
            return failures, np.full(len(grid), float(among[:, 0].sum()))
        return failures, accepted(looks.bounds, among, grid)


def accepted(bounds: Floats, among: Flags, grid: Floats) -> Floats:
    """How many images each threshold accepts at a look that is `among` those counted."""
    # A look decides from its own bound up to the lowest bound of the looks before it.
    before = np.minimum.accumulate(np.insert(bounds[:, :-1], 0, np.inf, axis=1), axis=1)
    decides = among & (bounds < before)
    began, ended = (
        np.searchsorted(np.sort(ends[decides]), grid, "right") for ends in (bounds, before)
    )
    return np.asarray(began - ended, dtype=np.float64)


def make_grid(guide: Candidates, score: ScoreName) -> Floats:
    values = guide.observations.summary.scores[score]
    values = values[np.isfinite(values)]
    if len(values) == 0:
        return values
    return np.unique(np.quantile(values, np.linspace(0, 1, GRID_POINTS + 1), method="higher"))


def choose_start(
    guarantee: Guarantee, guide: Candidates, images: int, score: ScoreName, grid: Floats
) -> int:
    """Where the guide expects the most room under the targets, or sooner if images abound.

    A start that fails certifies nothing. Too strict, it has too few images; too loose, too many
    errors, which a small and lucky guide can hide.
    """
    ample = np.ones(len(grid), dtype=bool)
    scale = images / len(guide.observations)
    tightness = np.zeros(len(grid))
    for target in guarantee.targets:
        failures, trials = guide.tally(target, score, grid)
        # One imagined failure keeps a lucky run of the guide from pulling the start too far.
        bound = upper_bound((failures + 1) * scale, (trials + 1) * scale, guarantee.confidence)
        tightness += np.square(bound / target.max)
        if target.kind == "error":
            ample &= trials * scale >= AMPLE * fewest_trials(target.max, guarantee.confidence)
    return int(np.append(np.flatnonzero(ample), tightness.argmin()).min())


def risk_threshold(
    guarantee: Guarantee, guide: Candidates, calibration: Candidates, score: ScoreName
) -> float | None:
    grid = make_grid(guide, score)
    if len(grid) == 0:
        return None
    grid = grid[choose_start(guarantee, guide, len(calibration.observations), score, grid) :]
    passed = np.ones(len(grid), dtype=bool)
    for target in guarantee.targets:
        chance = p_value(*calibration.tally(target, score, grid), target.max)
        passed &= chance <= 1 - guarantee.confidence
    run = int(np.logical_and.accumulate(passed).sum())
    return float(grid[run - 1]) if run else None


def risk_shortfall(
    guarantee: Guarantee, guide: Candidates, calibration: Candidates, score: ScoreName
) -> str:
    """Say why nothing was certified, and about how many images would do."""
    images = len(calibration.observations)
    pooled = images + len(guide.observations)
    grid = make_grid(guide, score)
    enough = np.ones((len(SIZES_TRIED), len(grid)), dtype=bool)
    for target in guarantee.targets:
        tallies = np.add(guide.tally(target, score, grid), calibration.tally(target, score, grid))
        failures, trials = tallies[:, None] * SIZES_TRIED[:, None] / pooled
        enough &= p_value(failures, trials, target.max) <= 1 - guarantee.confidence
        if not enough.any():
            least = fewest_trials(target.max, guarantee.confidence)
            cause = (
                "at no threshold were these images that good, so more of them are unlikely to help"
                if tallies[1].any()
                else f"there is no image that counts towards it, and it takes {least:,} or more"
            )
            return f"{images:,} images cannot certify that {target.describe()}: {cause}."
    needed = max(SIZES_TRIED[enough.any(axis=1)][0], 1.5 * images)
    return (
        f"{images:,} images cannot certify that "
        f"{', and '.join(target.describe() for target in guarantee.targets)}; "
        f"about {float(f'{needed:.2g}'):,.0f} like them would."
    )
