"""What a policy is asked to do: by a user, for a new bundle, or as in the version before."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from demur.bundles import FAMILIARITY, Bundle, Manifest
from demur.core.arrays import Indices
from demur.core.assessment import Guarantee, Target
from demur.core.costs import Prices
from demur.core.errors import OptionError
from demur.core.policy import STOPPABLE, Budget, Policy, ScoreName, Stopping, StudyRule
from demur.models.predictor import Predictor
from demur.tasks.task import Task
from demur_training.calibration.observations import Observations
from demur_training.calibration.screening import SCREENING_SCORE
from demur_training.data import Dataset
from demur_training.progress import warn

# (policy, images, coverage, for each class) gives the policy's fields that cover the truth.
Cover = Callable[[Policy, Observations, float, bool], dict[str, object]]
# Unless told otherwise, these choose their score and refer unfamiliar images.
CAUTIOUS_RULES = ("risk", "budget", "cost")
CLASS_TARGET = "CLASS=RATE"
SCREENING = "--min-sensitivity or --min-specificity"
# Why a task may not take a flag.
NEEDS = {
    CLASS_TARGET: "It needs classes that a whole image has.",
    "--always-refer": "It needs classes that a whole image has.",
    SCREENING: "Screening chooses between one class and the rest; limit a finding with "
    "--max-missed CLASS=RATE and --max-error CLASS=RATE.",
    "--prevalence": "It needs each image to have exactly one class; calibrate on a random sample "
    "of the images that the model will see.",
    "--set-coverage": "A set or an interval is for one true class or one true number.",
    "--set-per-class": "A set is for one true class.",
}
USUAL_SCORE: ScoreName = "predictive_entropy"
# For `--fast`. Chosen on the CIFAR-10 validation split: few stops, and no decision changed there.
STOPS = (6, 16, 48)
STOP_STANDARD_ERRORS = 6
# One pass does not show how the next will differ, so the score is scaled up. On that split, this
# much runs about 1.5 of four views and changes under 1% of the decisions.
PASS_STOPS = (1, 2, 4, 8)
PASS_HEADROOM = 2


@dataclass(frozen=True)
class TaskCalibration:
    """A task's part in calibration. The defaults suit truths that are costly to label."""

    # The error targets that a new bundle gets, and those that may be its default, best first.
    max_errors: tuple[float, ...] = (0.05, 0.1, 0.2)
    defaults: tuple[str, ...] = ("risk-10", "risk-5", "risk-20")
    # Which of the flags in `Request.optional_flags` it takes.
    flags: tuple[str, ...] = ()
    # What `--set-coverage` fits, and the coverage that a policy gets without asking.
    cover: Cover | None = None
    usual_coverage: float | None = None
    # A number for each image, by which the check for unfamiliar images groups their features.
    feature_classes: Callable[[Dataset], Indices] = lambda dataset: np.zeros_like(dataset.labels)


@dataclass(frozen=True)
class Request:
    rule: Literal["mean", "median", "budget", "risk", "cost"]
    # None: the task's usual one.
    score: ScoreName | Literal["auto"] | None = None
    guarantee: Guarantee | None = None
    budget: Budget | None = None
    always_refer: tuple[str, ...] = ()
    # None: on for `CAUTIOUS_RULES`, if the bundle can check.
    unfamiliar: bool | None = None
    stopping: Stopping | None = None
    set_coverage: float | None = None
    set_per_class: bool = False
    # The share of ordinary images to refer as unfamiliar. None: the bundle's own limit.
    max_unfamiliar: float | None = None
    # The names of the tags by which limits on error are certified.
    tags: tuple[str, ...] = ()
    study: StudyRule | None = None
    prices: Prices | None = None

    @property
    def targets(self) -> tuple[Target, ...]:
        return self.guarantee.targets if self.guarantee else ()

    @property
    def prevalence(self) -> dict[str, float]:
        promise = self.guarantee or self.budget or self.prices
        return (promise.prevalence if promise else None) or {}

    @property
    def screened(self) -> set[str | None]:
        """The classes that have a target for sensitivity or specificity."""
        return {target.label for target in self.targets if target.screens}

    def class_to_cut(self, task: Task) -> str | None:
        """The class whose cut `--rule cost` may move: the one screened for, or the dearest."""
        if not (self.prices and task.picks_one_label) or self.stopping:
            return None
        if self.screened:
            return next(iter(self.screened))
        each = {label: self.prices.of_error(label) for label in task.classes}
        is_even = len(set(each.values())) == 1 and not self.prevalence
        if is_even or self.score not in (SCREENING_SCORE, "auto", None):
            return None
        return max(each, key=lambda label: (each[label], label in self.prevalence))

    @property
    def usual_name(self) -> str:
        if self.stopping:
            return f"{replace(self, stopping=None).usual_name}-fast"
        if self.budget:
            return f"budget-{self.budget.max_referred * 100:g}"
        if self.guarantee is None or self.prices:
            return self.rule
        if self.screened:
            return "screening"
        first, *others = self.guarantee.targets
        plain = not (others or first.label or self.always_refer)
        return f"risk-{first.max * 100:g}" if plain else "risk-by-class"

    @property
    def needs_guide(self) -> bool:
        sets_unfamiliar_limit = bool(self.max_unfamiliar or self.study)
        return self.guarantee is not None or self.score == "auto" or sets_unfamiliar_limit

    @property
    def optional_flags(self) -> list[str]:
        """The flags behind this request that not every task takes."""
        given = {
            CLASS_TARGET: any(target.label for target in self.targets),
            SCREENING: self.screened,
            "--prevalence": self.prevalence,
            "--always-refer": self.always_refer,
            "--set-per-class": self.set_per_class,
            "--fast": self.stopping,
            "--set-coverage": self.set_coverage,
        }
        return [flag for flag, value in given.items() if value]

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

    def check(self, predictor: Predictor, calibration: TaskCalibration) -> None:
        """Raise an `OptionError` if this model cannot have such a policy."""
        self._check_task(predictor.task, calibration)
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
        if self.prevalence and not (self.budget and self.budget.only_class):
            self._check_prevalence(classes)
        if self.stopping and self.score not in (*STOPPABLE, "auto", None):
            raise OptionError(f"--fast needs the score {' or '.join(STOPPABLE)}.")
        if self.stopping and self.rule not in CAUTIOUS_RULES:
            raise OptionError("--fast goes with the rules risk, budget and cost.")
        if self.stopping and self.study:
            raise OptionError("--fast does not go with studies, which need every draw.")
        if self.stopping and predictor.bundle.manifest.cascade:
            raise OptionError("A cascade stops early under every policy, so it needs no --fast.")
        if self.stopping and not may_stop_early(predictor):
            raise OptionError("--fast needs independent draws, and this model's are not.")
        self._check_unfamiliar(predictor)

    def _check_task(self, task: Task, calibration: TaskCalibration) -> None:
        for flag in self.optional_flags:
            if flag not in calibration.flags:
                asked = "A target for one class" if flag == CLASS_TARGET else flag
                refusal = f"{asked} does not apply to a {task.name} model. {NEEDS.get(flag, '')}"
                raise OptionError(refusal.strip())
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


def stops_of(manifest: Manifest) -> tuple[int, ...]:
    """The numbers of draws after which a `--fast` policy may accept."""
    passes = manifest.passes
    if len(passes) == 1:
        return tuple(count for count in STOPS if count < manifest.samples)
    ends = (passes[count - 1].draws.stop for count in PASS_STOPS if count < len(passes))
    return tuple(end for end in ends if end > 1)


def may_stop_early(predictor: Predictor) -> bool:
    """Whether the model has independent draws, or passes that can be left out."""
    manifest = predictor.bundle.manifest
    return not manifest.cascade and (predictor.source.independent or len(manifest.passes) > 1)


def usual_stopping(manifest: Manifest) -> Stopping:
    after = stops_of(manifest)
    if not after:
        raise OptionError(
            f"This model makes only {manifest.samples} draws, so it cannot stop earlier."
        )
    if len(manifest.passes) == 1:
        return Stopping(after=after, standard_errors=STOP_STANDARD_ERRORS)
    return Stopping(after=after, standard_errors=1, headroom=PASS_HEADROOM)


def usual_requests(
    predictor: Predictor, calibration: TaskCalibration, *, may_promise: bool
) -> dict[str, Request]:
    """The policies that a new bundle gets. `may_promise` is false for no random sample."""
    plain = {"mean": Request("mean"), "median": Request("median")}
    if not may_promise:
        return plain
    manifest = predictor.bundle.manifest
    risks = map(risk_request, calibration.max_errors)
    requests = {request.usual_name: request for request in risks}
    if "risk-2" in requests and stops_of(manifest) and may_stop_early(predictor):
        requests["risk-2-fast"] = replace(risk_request(0.02), stopping=usual_stopping(manifest))
    budget = Request("budget", budget=Budget(max_referred=0.1, confidence=0.95))
    requests["budget-10"] = budget
    return {name: replace(request, score="auto") for name, request in requests.items()} | plain


@dataclass(frozen=True)
class Succession:
    """The version that a new one follows, and what the new one's certificates must allow for."""

    bundle: Bundle
    # From a policy's name to the part of its risk that this attempt may spend.
    risk_share: Callable[[str], float]


def inherited_requests(
    old: Bundle, new: Predictor, calibration: TaskCalibration
) -> dict[str, Request]:
    """What each policy of the old version was asked for, as far as the new one can have it."""
    requests = {}
    could_check = FAMILIARITY in old.manifest.files
    for name, policy in old.policies.items():
        if policy.rule == "none":
            continue
        covering = policy.sets or policy.intervals
        request = Request(
            policy.rule,
            # A policy that was never fitted has not chosen its score.
            policy.score if policy.evidence else "auto",
            policy.guarantee,
            policy.budget,
            policy.always_refer,
            unfamiliar=policy.unfamiliar_above is not None if could_check else None,
            max_unfamiliar=policy.max_unfamiliar,
            set_coverage=covering.coverage if covering else None,
            set_per_class=bool(policy.sets and policy.sets.per_class),
            tags=policy.tags,
            study=policy.study,
            prices=policy.prices,
        )
        try:
            if policy.stopping:
                request = replace(request, stopping=usual_stopping(new.bundle.manifest))
            request.check(new, calibration)
        except OptionError as error:
            warn(f"The new version cannot have the policy '{name}': {error}")
        else:
            requests[name] = request
    return requests
