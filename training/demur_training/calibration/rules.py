"""Fitting the policy that a user asks for to observations of labelled images."""

import numpy as np

from demur.core.arrays import Floats
from demur.core.assessment import Unit
from demur.core.errors import DataError
from demur.core.policy import STOPPABLE, Budget, Policy, ScoreName
from demur.core.stats import Ranking, fewest_trials, p_value
from demur_training.calibration.costs import fit_cheapest
from demur_training.calibration.evidence import gather_evidence
from demur_training.calibration.observations import Observations
from demur_training.calibration.requests import CAUTIOUS_RULES, Cover, Request
from demur_training.calibration.risk import Search, make_grid, risk_shortfall
from demur_training.calibration.screening import SCREENING_SCORE, fit_screening
from demur_training.calibration.sweep import Sweep

# With fewer errors than these, which score ranks them best is a matter of luck.
FEWEST_ERRORS = 10


def fit_policy(
    request: Request,
    guide: Observations,
    calibration: Observations,
    unfamiliar_above: float | None = None,
    unit: Unit = "image",
    cover: Cover | None = None,
) -> Policy:
    """The policy that is asked for, or one that says why it cannot be certified.

    Thresholds come from `calibration`, and every other choice from `guide`.
    """
    checks_unfamiliar = request.unfamiliar
    if checks_unfamiliar is None:
        checks_unfamiliar = request.rule in CAUTIOUS_RULES or bool(request.max_unfamiliar)
    task = calibration.task
    if request.prevalence:
        _check_classes(request.prevalence, calibration)
    score = _choose_score(request, guide)
    policy = Policy(
        rule=request.rule,
        score=score,
        thresholds={score: None},
        unfamiliar_above=unfamiliar_above if checks_unfamiliar else None,
        max_unfamiliar=request.max_unfamiliar,
        always_refer=request.always_refer,
        stopping=request.stopping,
        study=request.study,
        guarantee=request.guarantee,
        budget=request.budget,
        prices=request.prices,
    )
    if request.prices:
        policy = fit_cheapest(policy, request.class_to_cut(task), guide, calibration)
    elif request.guarantee and request.screened:
        policy = fit_screening(policy, request.guarantee, guide, calibration)
    else:
        thresholds = {name: _threshold(policy, guide, calibration, name) for name in task.scores}
        shortfall = _shortfall(policy, guide, calibration) if thresholds[score] is None else None
        policy = policy.model_copy(update={"thresholds": thresholds, "shortfall": shortfall})
    if request.set_coverage:
        assert cover is not None, "`Request.check` refuses --set-coverage for such a task."
        fields = cover(policy, calibration, request.set_coverage, request.set_per_class)
        policy = policy.model_copy(update=fields)
    return policy.model_copy(update={"evidence": gather_evidence(policy, calibration, unit)})


def _check_classes(prevalence: dict[str, float], seen: Observations) -> None:
    present = {seen.classes[label] for label in np.unique(seen.labels) if label >= 0}
    absent = prevalence.keys() - present
    if absent:
        raise DataError(
            f"--prevalence needs calibration images of '{min(absent)}'; there are none."
        )
    needs_others = len(prevalence) < len(seen.classes) and max(prevalence.values()) < 1
    if needs_others and present <= prevalence.keys():
        raise DataError(
            "--prevalence needs calibration images of the other classes; there are none."
        )


def _choose_score(request: Request, guide: Observations) -> ScoreName:
    """The score that will decide.

    For `auto`, the score with the lowest AUGRC, which chooses epochs and networks too. It varies
    less than any one coverage, and than the AURC, where the few surest images weigh most.
    """
    if request.screened or request.class_to_cut(guide.task):
        return SCREENING_SCORE
    usual = guide.task.usual_score
    if request.score != "auto":
        return request.score or usual
    if guide.wrong.sum() < FEWEST_ERRORS:
        return usual
    choices = STOPPABLE if request.stopping else tuple(guide.task.scores)
    # A model without draws lacks the scores that need them.
    existing = [name for name in choices if np.isfinite(guide.summary.scores[name]).any()]

    def merit(name: ScoreName) -> tuple[float, bool]:
        return Ranking(guide.summary.scores[name], guide.wrong).curve().augrc(), name != usual

    return min(existing or choices, key=merit)


def search_for(policy: Policy, guide: Observations, seen: Observations, score: ScoreName) -> Search:
    grid = make_grid(guide.summary.scores[score])
    return Search(Sweep.of(guide, policy, score), Sweep.of(seen, policy, score), grid)


def _threshold(
    policy: Policy, guide: Observations, seen: Observations, score: ScoreName
) -> float | None:
    if policy.guarantee:
        risk = 1 - policy.guarantee.confidence
        return search_for(policy, guide, seen, score).loosest(policy.guarantee.targets, risk)
    if policy.budget:
        return budget_threshold(policy.budget, Sweep.of(seen, policy, score))
    of_errors = seen.summary.scores[score][
        seen.wrong & ~(seen.is_unknown | seen.leaves_open(seen.classes))
    ]
    of_errors = of_errors[np.isfinite(of_errors)]
    if len(of_errors) == 0:
        return None
    return float(of_errors.mean() if policy.rule == "mean" else np.median(of_errors))


def _shortfall(policy: Policy, guide: Observations, seen: Observations) -> str:
    score = policy.score
    if policy.guarantee:
        return risk_shortfall(policy.guarantee, [search_for(policy, guide, seen, score)])
    if policy.budget:
        return budget_shortfall(policy.budget, Sweep.of(seen, policy, score))
    return (
        f"None of the {len(seen):,} images was answered wrongly, so there is no "
        f"{policy.rule} score of errors."
    )


def budget_threshold(budget: Budget, calibration: Sweep) -> float | None:
    """The lowest threshold whose count of referrals passes the exact binomial test, if any."""
    # Referrals only fall as the threshold rises, so these tests need no correction.
    bounds = np.sort(_lowest_bounds(calibration))
    images = len(bounds)
    grid = np.unique(bounds[np.isfinite(bounds)])
    referred = images - np.searchsorted(bounds, grid, side="right")
    passed = p_value(referred, images, budget.max_referred) <= 1 - budget.confidence
    return float(grid[passed][0]) if passed.any() else None


def budget_shortfall(budget: Budget, calibration: Sweep) -> str:
    images, bounds = len(calibration.seen), _lowest_bounds(calibration)
    forced = float(np.isinf(bounds).mean())
    whose = f" of '{budget.only_class}' images" if budget.only_class else ""
    start = (
        f"{images:,} images cannot certify that at most {budget.max_referred * 100:g}%{whose} "
        "are referred"
    )
    if forced:
        return (
            f"{start}: {forced:.1%} are referred whatever their score, as unfamiliar or by class."
        )
    needed = fewest_trials(budget.max_referred, budget.confidence) * images // len(bounds)
    return f"{start}; about {needed:,} would."


def _lowest_bounds(calibration: Sweep) -> Floats:
    """The threshold that each counted image needs. A missing one is taken to be referred."""
    population = calibration.population
    bounds = calibration.bounds[population.rows].min(axis=1)
    return np.append(bounds, np.full(population.uncounted(calibration.seen), np.inf))
