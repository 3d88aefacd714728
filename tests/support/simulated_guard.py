"""A model's images, its guard and its reviewers, simulated with the service's own rules."""

from dataclasses import dataclass
from datetime import UTC, datetime

import numpy as np

from demur.core.policy import Evidence
from demur.core.stats import Tally, judge, p_value
from demur.monitor.drift import Detector, DriftState, Observation
from demur.monitor.guard.checks import Checks
from demur.monitor.guard.course import Alarms, Course, Terms, steer, thresholds_up_to

LIMIT, AUDIT_RATE, LAG, STEP = 0.02, 0.02, 200, 50
CALIBRATION_IMAGES = 5_000
SOME_TIME = datetime.now(UTC)


def usual_images(generator, count, harder=0.0):
    """Scores, and the chances of a wrong answer. To keep 2%, 14% of them must be referred."""
    scores = 1 / (1 + np.exp(-generator.normal(harder - 4.3, 3, count)))
    return scores, 0.6 * scores


def calibrated(generator):
    """The stored threshold, and what calibration saw."""
    scores, chances = usual_images(generator, CALIBRATION_IMAGES)
    order = np.argsort(scores)
    errors = np.cumsum((generator.random(len(scores)) < chances)[order])
    accepted = np.flatnonzero(p_value(errors, np.arange(len(scores)) + 1, LIMIT) <= 0.05)[-1]
    evidence = Evidence(
        images=len(scores),
        referred=len(scores) - accepted - 1,
        wrongly_accepted=errors[accepted],
        unit="image",
        score_edges=np.quantile(scores, np.arange(1, 10) / 10).tolist(),
        score_counts=[len(scores) // 10] * 10,
    )
    return float(scores[order[accepted]]), evidence


def checks_of(scores, wrong, answered=True, at=None, chance=1.0):
    """Under one limit, on the error of all accepted images."""
    answered = np.broadcast_to(answered, len(scores))
    every = np.ones((len(scores), 1), dtype=bool)
    return Checks(
        at=np.arange(len(scores)) + 1.0 if at is None else at,
        chance=np.broadcast_to(chance, len(scores)),
        score=scores,
        is_answered=answered,
        is_open=~answered,
        can_confirm=answered,
        fails_if_accepted=(wrong & answered)[:, None],
        counts_if_accepted=every,
        counts_if_referred=~every,
    )


@dataclass
class Run:
    """For each image."""

    alone: np.ndarray
    seen: np.ndarray
    held: np.ndarray


def guarded(generator, scores, wrong, stored, evidence, lag=LAG):
    terms = Terms(np.array([LIMIT]), 0.05, thresholds_up_to(stored, evidence))
    lottery, rates = generator.random(len(scores)), np.zeros(len(scores))
    alone, held = np.zeros((2, len(scores)), dtype=bool)
    course, detector, drift = Course(), Detector(evidence), DriftState()
    resumed, errors_judged = 0, 0
    for now in range(STEP, len(scores) + 1, STEP):
        latest = slice(now - STEP, now)
        held[latest] = course.is_held
        rates[latest] = 1 if course.is_held else max(AUDIT_RATE, course.least_audit_rate)
        alone[latest] = ~held[latest] & (scores[latest] <= (course.threshold or stored))
        observed = [Observation(SOME_TIME, each > stored, each) for each in scores[latest].tolist()]
        detector.observe(drift, observed)
        alarms = Alarms([alarm.image for alarm in drift.alarms], bool(drift.tripped))

        rows = np.flatnonzero(lottery[:now] < rates[:now])
        rows = rows[rows + 1 > course.reads_after(alarms)]
        rows = rows[: course.checks_needed] if course.is_held else rows[-course.checks_needed :]
        checks = checks_of(scores[rows], wrong[rows], rows < now - lag, rows + 1.0, rates[rows])
        before, course = course, steer(course, checks, terms, alarms, now)
        if before.lacks_threshold and not course.lacks_threshold:
            resumed = now
        # The monitor's own verdict of "broken" holds it too.
        judged = slice(resumed, max(resumed, now - lag))
        audits = wrong[judged][alone[judged] & (lottery[judged] < AUDIT_RATE)]
        if audits.sum() != errors_judged and not course.lacks_threshold:
            errors_judged = audits.sum()
            if judge(Tally(errors_judged, len(audits)), LIMIT).status == "broken":
                course = Course(since=now, on_trial=True)
    return Run(alone, ~alone | (lottery < rates), held)
