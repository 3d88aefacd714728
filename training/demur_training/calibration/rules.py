"""Fitting the policy that a user asks for to observations of labelled images."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from demur.errors import OptionError
from demur.offline import Predictor
from demur.schemas import (
    ALL_SCORES,
    STOPPABLE,
    Budget,
    Evidence,
    Guarantee,
    Policy,
    ScoreName,
    Stopping,
    Target,
)
from demur.stats import Ranking
from demur_training.calibration.budget import budget_shortfall, budget_threshold
from demur_training.calibration.observations import Observations
from demur_training.calibration.risk import make_grid, risk_shortfall, risk_threshold
from demur_training.calibration.sweep import Sweep

USUAL_SCORE: ScoreName = "predictive_entropy"
# Chosen on the CIFAR-10 validation split: few stops, and no decision changed there.
STOPS = (6, 16, 48)
STANDARD_ERRORS = 6


@dataclass(frozen=True)
class Request:
    rule: Literal["mean", "median", "budget", "risk"]
    score: ScoreName | Literal["auto"] = USUAL_SCORE
    guarantee: Guarantee | None = None
    budget: Budget | None = None
    always_refer: tuple[str, ...] = ()
    # None: on for `risk` and `budget`, if the bundle can check.
    unfamiliar: bool | None = None
    stopping: Stopping | None = None

    @property
    def usual_name(self) -> str:
        if self.stopping:
            return f"{replace(self, stopping=None).usual_name}-fast"
        if self.budget:
            return f"budget-{self.budget.max_referred * 100:g}"
        if self.guarantee is None:
            return self.rule
        first, *others = self.guarantee.targets
        plain = not (others or first.label or self.always_refer)
        return f"risk-{first.max * 100:g}" if plain else "risk-by-class"

    @property
    def needs_guide(self) -> bool:
        return self.rule == "risk" or self.score == "auto"

    def check(self, predictor: Predictor) -> None:
        classes = predictor.classes
        targets = self.guarantee.targets if self.guarantee else ()
        for label in (*self.always_refer, *(target.label for target in targets)):
            if label is not None and label not in classes:
                raise OptionError(f"The model has no class '{label}'; it has {', '.join(classes)}.")
        for target in targets:
            if target.kind == "error" and target.label in self.always_refer:
                raise OptionError(f"'{target.label}' is always referred, so it has no error rate.")
        if self.stopping and self.score not in (*STOPPABLE, "auto"):
            raise OptionError(f"--fast needs the score {' or '.join(STOPPABLE)}.")
        if self.stopping and not (self.guarantee or self.budget):
            raise OptionError("--fast goes with the rules risk and budget.")
        if self.stopping and not predictor.source.independent:
            raise OptionError("--fast needs independent draws, and this model's are not.")
        if self.unfamiliar and predictor.familiarity is None:
            raise OptionError(
                "This bundle cannot tell unfamiliar images; export it with training_data."
            )


def usual_stopping(samples: int) -> Stopping:
    if not (after := tuple(count for count in STOPS if count < samples)):
        raise OptionError(f"This model makes only {samples} draws, so it cannot stop earlier.")
    return Stopping(after=after, standard_errors=STANDARD_ERRORS)


def risk_request(max_error: float, confidence: float = 0.95) -> Request:
    targets = (Target(kind="error", max=max_error),)
    return Request("risk", guarantee=Guarantee(confidence=confidence, targets=targets))


def fit_policy(
    request: Request,
    guide: Observations,
    calibration: Observations,
    unfamiliar_above: float | None = None,
    unit: Literal["image", "group"] = "image",
) -> Policy:
    """Thresholds come from `calibration`, and every other choice from `guide`."""
    checks_unfamiliar = request.unfamiliar
    if checks_unfamiliar is None:
        checks_unfamiliar = request.rule in ("risk", "budget")
    choices = STOPPABLE if request.stopping else ALL_SCORES
    score = best_score(guide, choices) if request.score == "auto" else request.score
    policy = Policy(
        rule=request.rule,
        score=score,
        thresholds={score: None},
        unfamiliar_above=unfamiliar_above if checks_unfamiliar else None,
        always_refer=request.always_refer,
        stopping=request.stopping,
        guarantee=request.guarantee,
        budget=request.budget,
    )
    thresholds = {name: _threshold(policy, guide, calibration, name) for name in ALL_SCORES}
    shortfall = _shortfall(policy, guide, calibration) if thresholds[score] is None else None
    policy = policy.model_copy(update={"thresholds": thresholds, "shortfall": shortfall})
    return policy.model_copy(update={"evidence": _evidence(policy, calibration, unit)})


def best_score(guide: Observations, choices: Sequence[ScoreName]) -> ScoreName:
    """The score with the lowest AURC, which varies less than the coverage at any one target."""

    def merit(name: ScoreName) -> tuple[float, bool]:
        return Ranking(guide.summary.scores[name], guide.wrong).curve().aurc(), name != USUAL_SCORE

    return min(choices, key=merit)


def _threshold(
    policy: Policy, guide: Observations, seen: Observations, score: ScoreName
) -> float | None:
    if policy.guarantee:
        sweeps = Sweep.of(guide, policy, score), Sweep.of(seen, policy, score)
        return risk_threshold(policy.guarantee, *sweeps, make_grid(guide.summary.scores[score]))
    if policy.budget:
        return budget_threshold(policy.budget, Sweep.of(seen, policy, score))
    of_errors = seen.summary.scores[score][seen.wrong]
    of_errors = of_errors[np.isfinite(of_errors)]
    if len(of_errors) == 0:
        return None
    return float(of_errors.mean() if policy.rule == "mean" else np.median(of_errors))


def _shortfall(policy: Policy, guide: Observations, seen: Observations) -> str:
    score = policy.score
    if policy.guarantee:
        sweeps = Sweep.of(guide, policy, score), Sweep.of(seen, policy, score)
        return risk_shortfall(policy.guarantee, *sweeps, make_grid(guide.summary.scores[score]))
    if policy.budget:
        return budget_shortfall(policy.budget, Sweep.of(seen, policy, score))
    return (
        f"None of the {len(seen):,} images was misclassified, so there is no "
        f"{policy.rule} score of errors."
    )


def _evidence(policy: Policy, seen: Observations, unit: Literal["image", "group"]) -> Evidence:
    served = seen.decide(policy)
    referred, values = served.referred, served.values
    finite = values[np.isfinite(values)]
    deciles = np.quantile(finite, np.arange(1, 10) / 10, method="higher") if len(finite) else finite
    edges = np.unique(deciles)
    counts = np.bincount(np.searchsorted(edges, values), minlength=len(edges) + 1)
    return Evidence(
        images=len(seen),
        referred=int(referred.sum()),
        wrongly_accepted=int((seen.task.is_wrong(served.predicted, seen.labels) & ~referred).sum()),
        unit=unit,
        score_edges=tuple(edges.tolist()),
        score_counts=tuple(counts.tolist()),
    )
