"""What a policy costs on labelled images, and the search for the cheapest.

With limits, every candidate is first certified, by tests that are valid all together. So the limits
hold for whichever is chosen, although the same images then price them. Prices promise nothing.
"""

from collections.abc import Iterable, Iterator

import numpy as np
from scipy.special import expit

from demur.bundles import Bundle
from demur.core.arrays import Answers, Flags, Floats
from demur.core.costs import Costs, Prices, add_up
from demur.core.labels import as_key
from demur.core.policy import BELOW_EVERY_SCORE, Policy
from demur_training.calibration.observations import Observations
from demur_training.calibration.population import Population
from demur_training.calibration.risk import Search, make_grid, risk_shortfall
from demur_training.calibration.screening import Bands, cuts_to_try, log_odds, with_band
from demur_training.calibration.sweep import Sweep

# With more than two classes, a band is tried under so many thresholds on the score.
THRESHOLDS_WITH_A_BAND = 40
# If the cut may move, this part of the risk stays with the model's own answers.
OWN_ANSWERS_SHARE = 0.5


class Priced:
    """Labelled images, each weighed by its share of the population that the prices are for."""

    def __init__(self, seen: Observations, prices: Prices) -> None:
        self.seen, self.prices = seen, prices
        self.weights = Population.draw(seen, prices.prevalence).weights

    def costs(self, policy: Policy) -> Costs:
        served = self.seen.decide(policy)
        wrong, lacking = self._errors(served.predicted)

        def by_key(among: Flags) -> dict[str, float]:
            keys, places = np.unique(lacking[among], return_inverse=True)
            return dict(zip(keys, np.bincount(places, self.weights[among]), strict=True))

        cases = float(self.weights @ np.where(served.referred, 1, self.prices.audit_rate))
        errors = by_key(wrong & ~served.referred), by_key(wrong & served.referred)
        return add_up(self.prices, self.weights.sum(), cases, *errors)

    def gains(self, answers: Answers) -> Floats:
        """What accepting each image with that answer saves, against referring it."""
        prices, (wrong, lacking) = self.prices, self._errors(answers)
        gains = np.full(len(wrong), prices.review * prices.readers * (1 - prices.audit_rate))
        gains[wrong] -= [prices.of_error(key) for key in lacking[wrong]]
        return np.asarray(gains * self.weights)

    def best_step(self, sweep: Sweep, grid: Floats) -> float:
        """The threshold of the grid that saves most on these images, and the strictest of such."""
        gains = np.column_stack([self.gains(answers) for answers in sweep.predicted.T])
        saved = sum(gain * sweep.accepted(gains == gain, grid) for gain in np.unique(gains))
        return float(grid[np.argmax(saved)])

    def best_bands(self, policy: Policy, label: str) -> Iterator[Policy]:
        """For each of a few thresholds on the score, the band that saves most on these images."""
        seen = self.seen
        probability = seen.summary.mean[:, seen.classes.index(label)]
        order, values = np.argsort(probability), np.unique(probability[np.isfinite(probability)])
        edges = np.union1d((values[:-1] + values[1:]) / 2, [0, 1]).clip(0, 1)
        images_up_to = np.searchsorted(probability[order], edges, "right")
        scores = seen.summary.scores[policy.score]
        thresholds = [1.0]
        if len(seen.classes) > 2:
            thresholds += make_grid(scores, THRESHOLDS_WITH_A_BAND).tolist()
        sides = [seen.decide(with_band(policy, label, edge, edge)) for edge in (1, 0)]
        gains = np.array([self.gains(side.predicted) * ~side.referred for side in sides])
        for threshold in thresholds:
            sums = np.insert((gains * (scores <= threshold))[:, order], 0, 0, axis=1).cumsum(axis=1)
            ruling_out, not_ruling_in = sums[:, images_up_to]
            upper = np.argmax(np.maximum.accumulate(ruling_out) - not_ruling_in)
            lower = np.argmax(ruling_out[: upper + 1])
            yield with_band(policy, label, edges[lower], edges[upper], threshold)

    def one_more_error(self) -> float:
        """What the dearest error would add to the cost of 1,000 images."""
        seen, prices, total = self.seen, self.prices, self.weights.sum()
        each = [prices.other * self.weights.max()] if not seen.task.picks_one_label else []
        for label in seen.classes:
            own = self.weights[seen.task.has_label(seen.labels, label)]
            each.append(prices.of_error(label) * (own.max() if own.any() else total / len(seen)))
        return float(1_000 * max(each) / total)

    def _errors(self, answers: Answers) -> tuple[Flags, Answers]:
        """Which answers are wrong, and for those the key of the true classes that they lack."""
        task, wrong = self.seen.task, self.seen.judge(answers)
        given, truths = answers[wrong], self.seen.labels[wrong]
        missed: list[tuple[str, ...]] = [()] * len(given)
        for label in task.classes:
            for row in np.flatnonzero(
                ~(task.has_label(given, label) | task.lacks_label(truths, label))
            ):
                missed[row] += (label,)
        lacking = np.full(len(wrong), "", dtype=object)
        lacking[wrong] = [as_key(labels) for labels in missed]
        return wrong, lacking


def fit_cheapest(
    policy: Policy, label: str | None, guide: Observations, seen: Observations
) -> Policy:
    """`policy` with its thresholds, or why it has none. The cut for `label` may move."""
    assert policy.prices is not None
    priced = Priced(seen, policy.prices)
    everything = _at(policy, BELOW_EVERY_SCORE)

    def cheapest(candidates: Iterable[Policy]) -> Policy:
        # A few flawless images must not outweigh an error that is too rare to be among them.
        best = min(candidates, key=lambda each: priced.costs(each).policy, default=everything)
        is_worth_it = priced.costs(best).saved_against_everything > priced.one_more_error()
        return best if is_worth_it else everything

    unlimited = cheapest(_best_of_each_kind(policy, label, priced))
    if policy.guarantee is None or unlimited is everything:
        return unlimited

    grid = make_grid(guide.summary.scores[policy.score])
    plain = Search(
        Sweep.of(guide, policy, policy.score), Sweep.of(seen, policy, policy.score), grid
    )
    paths = _paths(policy, label, Priced(guide, policy.prices)) if label else []
    targets, risk = policy.guarantee.targets, 1 - policy.guarantee.confidence
    steps = plain.passing(targets, risk * (OWN_ANSWERS_SHARE if paths else 1))
    certified = [_at(policy, priced.best_step(plain.calibration, steps))] if len(steps) else []
    searches = [Search(path.sweep(guide), path.sweep(seen), path.steps) for path in paths]
    for path, search in zip(paths, searches, strict=True):
        steps = search.passing(targets, risk * (1 - OWN_ANSWERS_SHARE) / len(paths))
        if len(steps):
            certified.append(path.policy_at(int(priced.best_step(search.calibration, steps))))
    if not certified:
        shortfall = risk_shortfall(policy.guarantee, [plain, *searches])
        return policy.model_copy(update={"shortfall": shortfall})
    return cheapest(certified)


def _best_of_each_kind(policy: Policy, label: str | None, priced: Priced) -> Iterator[Policy]:
    sweep = Sweep.of(priced.seen, policy, policy.score)
    grid = np.unique(sweep.bounds[np.isfinite(sweep.bounds)])
    if len(grid):
        yield _at(policy, priced.best_step(sweep, grid))
    if label:
        yield from priced.best_bands(policy, label)


def _paths(policy: Policy, label: str, guide: Priced) -> list[Bands]:
    """Bands around the usual cuts, and around the middle of the guide's cheapest band."""
    band = next(guide.best_bands(policy, label)).screening
    assert band is not None
    middle = float(expit(log_odds(np.array([band.rule_out, band.rule_in])).mean()))
    limits_score = len(guide.seen.classes) > 2
    cuts = sorted({middle, *cuts_to_try(guide.seen, label)})
    return [Bands.around(cut, policy, label, guide.seen, limits_score) for cut in cuts]


def _at(policy: Policy, threshold: float) -> Policy:
    return policy.model_copy(update={"thresholds": {policy.score: threshold}})


def costs_to_store(
    bundle: Bundle, prices: Prices | None, policies: Iterable[Policy], seen: Observations
) -> dict[str, Costs]:
    """For `/models`: of these policies, and of the error targets that an admin can move them to."""
    if prices is None:
        return {}
    priced = Priced(seen, prices)
    return {
        bundle.costs_key(each, prices): priced.costs(each)
        for policy in policies
        for each in (policy, *map(policy.moved_to, policy.alternatives))
    }
