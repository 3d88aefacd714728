"""The guard's rules: from the checks so far, how much to audit and under which threshold."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from pydantic import BaseModel, ConfigDict

from demur.core.arrays import Floats
from demur.core.policy import Evidence
from demur.monitor.guard.checks import (
    Checks,
    improvement,
    loosest_certified,
    loosest_in_prospect,
    suspicion,
)

# Each doubling of the likelihood ratio doubles the audits, until this one holds the model.
HOLDING_SUSPICION = math.log(400)
RATE_AT_NO_SUSPICION = 0.04
# Suspicion rests on this many of the latest checks, and a trial starts anew after that many.
WATCHED_CHECKS, TRIAL_CHECKS = 500, 5_000

NEW_CHECKS, NEW_RATE = 100, 0.16
# Alarms that come again and again share these checks, so harmless changes cost ever less.
ALARM_CHECKS, ALARM_RATE = 220, 0.5
# While an alarm lasts, or a trial that more checks would hardly help.
WARY_RATE = 0.04
# So many images into an alarm, the model is held unless there are so many verdicts.
UNANSWERED_IMAGES, FEWEST_ANSWERS = 1_000, 20

RESTARTING_IMPROVEMENT = math.log(8_000)
# A trial checks every image while that promises to spare as many looks within so many images.
PAYBACK_IMAGES = 20_000
FEWEST_FOR_A_PROSPECT = 300
STEPS_A_DECILE = 4

Concern = Literal["new", "errors", "changed", "trial"]


@dataclass(frozen=True)
class Terms:
    """What a policy promised, and the thresholds that verdicts may certify for it."""

    limits: Floats
    risk: float
    # Rising. The last is the stored one.
    thresholds: Sequence[float]


@dataclass(frozen=True)
class Alarms:
    """When the latest drift alarms were raised, oldest first, and whether the last still is."""

    moments: Sequence[float] = ()
    is_raised: bool = False


class Course(BaseModel):
    """How the guard treats one policy, for one part of the traffic."""

    model_config = ConfigDict(frozen=True)

    # Verdicts on earlier images say nothing of the present.
    since: float = 0
    # The stored threshold is in doubt, and only one that verdicts certify may be used.
    on_trial: bool = False
    threshold: float | None = None
    # The images have changed, and the audits have no verdicts.
    awaits_answers: bool = False
    # Why it audits at least at `least_audit_rate`.
    concern: Concern | None = "new"
    least_audit_rate: float = NEW_RATE

    @property
    def lacks_threshold(self) -> bool:
        return self.on_trial and self.threshold is None

    @property
    def is_held(self) -> bool:
        return self.lacks_threshold or self.awaits_answers

    @property
    def checks_needed(self) -> int:
        """The latest ones; but on trial the earliest, which a long queue answers first."""
        return TRIAL_CHECKS if self.on_trial else WATCHED_CHECKS

    def reads_after(self, alarms: Alarms) -> float:
        if self.awaits_answers and alarms.is_raised:
            return max(self.since, alarms.moments[-1])
        return self.since


def thresholds_up_to(stored: float, evidence: Evidence | None) -> list[float]:
    """Even steps through calibration's scores. No verdict has a say in them."""
    deciles = np.array(evidence.score_edges if evidence else ())
    if len(deciles) == 0:
        return [stored]
    places = np.arange((len(deciles) - 1) * STEPS_A_DECILE + 1) / STEPS_A_DECILE
    # Scores span orders of magnitude.
    logs = np.interp(places, np.arange(len(deciles)), np.log(np.maximum(deciles, 1e-300)))
    steps = np.unique(np.exp(logs))
    return [*steps[steps < stored].tolist(), stored]


def steer(course: Course, checks: Checks, terms: Terms, alarms: Alarms, now: float) -> Course:
    """The course from now on, given the checks that `checks_needed` and `reads_after` ask for."""
    if course.on_trial:
        trial = checks.after(course.since).take(slice(TRIAL_CHECKS))
        course = _go_on_with_trial(course, trial, terms)
    if course.lacks_threshold:
        return course
    checks = checks.after(course.since)
    threshold = terms.thresholds[-1] if course.threshold is None else course.threshold
    level = suspicion(checks, terms.limits, threshold)
    if level >= HOLDING_SUSPICION:
        return Course(since=now, on_trial=True)

    rates: dict[Concern | None, float] = {None: 0}
    awaits_answers = False
    if course.on_trial:
        rates["trial"] = 1 if _more_checks_pay(checks, threshold, terms) else WARY_RATE
    elif len(checks) < NEW_CHECKS:
        rates["new"] = NEW_RATE
    if (doublings := math.floor(level / math.log(2))) > 0:
        rates["errors"] = min(1, RATE_AT_NO_SUSPICION * 2**doublings)
    if alarms.is_raised:
        since_alarm = checks.after(alarms.moments[-1])
        is_checked = len(since_alarm) >= ALARM_CHECKS / len(alarms.moments)
        rates["changed"] = WARY_RATE if is_checked else ALARM_RATE
        awaits_answers = _is_unanswered(since_alarm, course.awaits_answers)
    concern = max(rates, key=rates.__getitem__)
    changes = {"concern": concern, "least_audit_rate": rates[concern]}
    return course.model_copy(update={**changes, "awaits_answers": awaits_answers})


def verdicts_to_resume(trial: Checks, terms: Terms) -> int | None:
    """About how many more verdicts would certify a threshold, or None if these give no hope."""
    answered = int(trial.is_answered.sum())
    if answered < FEWEST_ANSWERS:
        # A first guess: so many flawless ones would do.
        return math.ceil(
            math.log(3 * len(terms.thresholds) / terms.risk) / float(terms.limits.min())
        )
    for more in (50, 100, 200, 300, 500, 700, 1_000, 1_500, 2_000, 3_000):
        prospect = loosest_in_prospect(
            trial, terms.limits, terms.thresholds, terms.risk, answered + more
        )
        if prospect is not None:
            return more
    return None


def _is_unanswered(checks: Checks, was_unanswered: bool) -> bool:
    # At a high audit rate, all the checks that are read stand for fewer images than that.
    is_full = len(checks) >= WATCHED_CHECKS
    is_long = was_unanswered or is_full or (1 / checks.chance).sum() >= UNANSWERED_IMAGES
    return bool(is_long and checks.is_answered.sum() < FEWEST_ANSWERS)


def _go_on_with_trial(course: Course, trial: Checks, terms: Terms) -> Course:
    stored = terms.thresholds[-1]
    certified = loosest_certified(trial, terms.limits, terms.thresholds, terms.risk)
    is_looser = certified is not None and (course.threshold is None or certified > course.threshold)
    # The first checks of a trial may certify what its latest ones speak against.
    if is_looser and suspicion(trial, terms.limits, certified or 0) < HOLDING_SUSPICION / 2:
        if certified == stored:
            return Course(since=course.since)
        return course.model_copy(update={"threshold": certified})
    has_improved = improvement(trial, stored) >= RESTARTING_IMPROVEMENT
    # A long queue alone must not end a trial, or each verdict would begin a new one.
    is_spent = len(trial) >= TRIAL_CHECKS and trial.is_open.mean() <= 0.5
    if has_improved or is_spent:
        # Only checks that have had no say in this may be in the next trial.
        return course.model_copy(update={"since": float(trial.at[~trial.is_open].max())})
    return course


def _more_checks_pay(trial: Checks, threshold: float, terms: Terms) -> bool:
    """Whether twice the verdicts would loosen the threshold by enough."""
    verdicts = int(trial.is_answered.sum())
    if verdicts < FEWEST_FOR_A_PROSPECT:
        return len(trial) < 2 * FEWEST_FOR_A_PROSPECT
    prospect = loosest_in_prospect(trial, terms.limits, terms.thresholds, terms.risk, 2 * verdicts)
    if prospect is None:
        return False
    gained = np.mean((trial.score > threshold) & (trial.score <= prospect))
    extra_looks = verdicts * np.mean(trial.score <= threshold)
    return bool(gained * PAYBACK_IMAGES > extra_looks)
