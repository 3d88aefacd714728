"""Fitting the policy that a user asks for to observations of labelled images."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from demur.core.arrays import Floats
from demur.core.assessment import Guarantee, Target, Unit
from demur.core.errors import DataError, OptionError
from demur.core.policy import STOPPABLE, Budget, Policy, ScoreName, Stopping
from demur.core.stats import Ranking, fewest_trials, p_value
from demur.models.predictor import Predictor
from demur.tasks.task import Task
from demur_training.calibration.by_task import CALIBRATING
from demur_training.calibration.evidence import gather_evidence
from demur_training.calibration.observations import Observations
from demur_training.calibration.risk import Search, make_grid, risk_shortfall
from demur_training.calibration.screening import SCREENING_SCORE, fit_screening
from demur_training.calibration.stopping import may_stop_early
from demur_training.calibration.sweep import Sweep

USUAL_SCORE: ScoreName = "predictive_entropy"
# With fewer errors than these, which score ranks them best is a matter of luck.
FEWEST_ERRORS = 10


@dataclass(frozen=True)
class Request:
    rule: Literal["mean", "median", "budget", "risk"]
    # None: the task's usual one.
    score: ScoreName | Literal["auto"] | None = None
    guarantee: Guarantee | None = None
    budget: Budget | None = None
    always_refer: tuple[str, ...] = ()
    # None: on for `risk` and `budget`, if the bundle can check.
    unfamiliar: bool | None = None
    stopping: Stopping | None = None
    set_coverage: float | None = None
    set_per_class: bool = False
    # The share of ordinary images to refer as unfamiliar. None: the bundle's own limit.
    max_unfamiliar: float | None = None

    @property
    def targets(self) -> tuple[Target, ...]:
        return self.guarantee.targets if self.guarantee else ()

    @property
    def prevalence(self) -> dict[str, float]:
        promise = self.guarantee or self.budget
        return (promise.prevalence if promise else None) or {}

    @property
    def screened(self) -> set[str | None]:
        """The classes that have a target for sensitivity or specificity."""
        return {target.label for target in self.targets if target.screens}

    @property
    def usual_name(self) -> str:
        if self.stopping:
            return f"{replace(self, stopping=None).usual_name}-fast"
        if self.budget:
            return f"budget-{self.budget.max_referred * 100:g}"
        if self.guarantee is None:
            return self.rule
        if self.screened:
            return "screening"
        first, *others = self.guarantee.targets
        plain = not (others or first.label or self.always_refer)
        return f"risk-{first.max * 100:g}" if plain else "risk-by-class"

    @property
    def needs_guide(self) -> bool:
        return self.rule == "risk" or self.score == "auto" or self.max_unfamiliar is not None

    def spending(self, share: float) -> "Request":
        """The same request, with only that share of its risk of a false promise."""
        promise = self.guarantee or self.budget
        if promise is None:
            return self
        confidence = 1 - (1 - promise.confidence) * share
        stricter: Any = promise.model_copy(update={"confidence": confidence})
        return (
            replace(self, guarantee=stricter) if self.guarantee else replace(self, budget=stricter)
        )

    def check(self, predictor: Predictor) -> None:
        self._check_task(predictor.task)
        classes = predictor.classes
        for label in (*self.always_refer, *self.prevalence, *(t.label for t in self.targets)):
            if label is not None and label not in classes:
                raise OptionError(f"The model has no class '{label}'; it has {', '.join(classes)}.")
        for target in self.targets:
            if target.kind != "missed" and target.label in self.always_refer:
                raise OptionError(f"'{target.label}' is always referred, so it has no error rate.")
        if self.score not in (*predictor.scores, "auto", None):
            raise OptionError(
                f"This model makes no draws, so it has no {self.score}; "
                f"use {' or '.join(predictor.scores)}."
            )
        self._check_screening()
        self._check_sets()
        if self.prevalence:
            self._check_prevalence(classes)
        if self.stopping and self.score not in (*STOPPABLE, "auto", None):
            raise OptionError(f"--fast needs the score {' or '.join(STOPPABLE)}.")
        if self.stopping and not (self.guarantee or self.budget):
            raise OptionError("--fast goes with the rules risk and budget.")
        if self.stopping and not may_stop_early(predictor):
            raise OptionError("--fast needs independent draws, and this model's are not.")
        self._check_unfamiliar(predictor)

    def _check_task(self, task: Task) -> None:
        for_classes = {
            "A target for one class": any(target.label for target in self.targets),
            "--prevalence": self.prevalence,
            "--always-refer": self.always_refer,
            "--set-per-class": self.set_per_class,
            "--fast": self.stopping,
            "--set-coverage": self.set_coverage and not CALIBRATING[task.name].cover,
        }
        asked = [option for option, given in for_classes.items() if given]
        if asked and not task.labels:
            raise OptionError(f"{asked[0]} does not apply to a {task.name} model.")
        if self.score not in (*task.scores, "auto", None):
            raise OptionError(
                f"A {task.name} model has no score {self.score}; it has {', '.join(task.scores)}."
            )

    def _check_unfamiliar(self, predictor: Predictor) -> None:
        if self.max_unfamiliar and self.unfamiliar is False:
            raise OptionError("--max-unfamiliar does not go with --no-unfamiliar.")
        if (self.unfamiliar or self.max_unfamiliar) and predictor.familiarity is None:
            raise OptionError(
                "This bundle cannot tell unfamiliar images; import its network with --data, or "
                "export it with training_data."
            )
        if self.budget and (self.max_unfamiliar or 0) >= self.budget.max_referred:
            raise OptionError("--max-unfamiliar must be below --max-referred, which includes it.")

    def _check_screening(self) -> None:
        if len(self.screened) > 1:
            raise OptionError(
                "--min-sensitivity and --min-specificity must name one and the same class."
            )
        if self.screened and self.stopping:
            raise OptionError("--fast does not go with --min-sensitivity or --min-specificity.")
        if self.screened and self.score not in (USUAL_SCORE, SCREENING_SCORE, "auto", None):
            raise OptionError("Screening decides on the class's probability; leave out --score.")

    def _check_sets(self) -> None:
        if self.set_per_class and self.set_coverage is None:
            raise OptionError("--set-per-class goes with --set-coverage.")
        if self.set_coverage and self.stopping:
            raise OptionError("--fast does not go with --set-coverage, whose sets need every draw.")

    def _check_prevalence(self, classes: Sequence[str]) -> None:
        rest = round(1 - sum(self.prevalence.values()), 9)
        if len(self.prevalence) == len(classes) and rest != 0:
            raise OptionError("--prevalence names every class, so the shares must add up to 100%.")
        if len(self.prevalence) < len(classes) and rest <= 0:
            raise OptionError("--prevalence leaves no share for the classes that it does not name.")


def risk_request(max_error: float, confidence: float = 0.95) -> Request:
    targets = (Target(kind="error", max=max_error),)
    return Request("risk", guarantee=Guarantee(confidence=confidence, targets=targets))


def fit_policy(
    request: Request,
    guide: Observations,
    calibration: Observations,
    unfamiliar_above: float | None = None,
    unit: Unit = "image",
) -> Policy:
    """Thresholds come from `calibration`, and every other choice from `guide`."""
    checks_unfamiliar = request.unfamiliar
    if checks_unfamiliar is None:
        checks_unfamiliar = request.rule in ("risk", "budget") or bool(request.max_unfamiliar)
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
        guarantee=request.guarantee,
        budget=request.budget,
    )
    if request.guarantee and request.screened:
        policy = fit_screening(policy, request.guarantee, guide, calibration)
    else:
        thresholds = {name: _threshold(policy, guide, calibration, name) for name in task.scores}
        shortfall = _shortfall(policy, guide, calibration) if thresholds[score] is None else None
        policy = policy.model_copy(update={"thresholds": thresholds, "shortfall": shortfall})
    if request.set_coverage and (cover := CALIBRATING[task.name].cover):
        fields = cover(policy, calibration, request.set_coverage, request.set_per_class)
        policy = policy.model_copy(update=fields)
    return policy.model_copy(update={"evidence": gather_evidence(policy, calibration, unit)})


def _check_classes(prevalence: dict[str, float], seen: Observations) -> None:
    present = {seen.classes[label] for label in np.unique(seen.labels) if label >= 0}
    if absent := prevalence.keys() - present:
        raise DataError(
            f"--prevalence needs calibration images of '{min(absent)}'; there are none."
        )
    if len(prevalence) < len(seen.classes) and present <= prevalence.keys():
        raise DataError(
            "--prevalence needs calibration images of the other classes; there are none."
        )


def _choose_score(request: Request, guide: Observations) -> ScoreName:
    """For `auto`, the score with the lowest AURC, which varies less than any one coverage."""
    if request.screened:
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
        return Ranking(guide.summary.scores[name], guide.wrong).curve().aurc(), name != usual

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
    of_errors = seen.summary.scores[score][seen.wrong & ~seen.is_unknown]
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
    start = (
        f"{images:,} images cannot certify that at most {budget.max_referred * 100:g}% are referred"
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
