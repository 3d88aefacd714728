"""What calibration does differently for each task."""

from collections.abc import Callable
from dataclasses import dataclass

from demur.core.policy import Policy
from demur.tasks import TaskName
from demur_training.calibration.intervals import USUAL_COVERAGE, fit_intervals
from demur_training.calibration.observations import Observations
from demur_training.calibration.prediction_sets import fit_sets

# (policy, images, coverage, for each class) gives the policy's fields that cover the truth.
Cover = Callable[[Policy, Observations, float, bool], dict[str, object]]


@dataclass(frozen=True)
class Calibrating:
    # The error targets that a new bundle gets, and those that may be its default, best first.
    max_errors: tuple[float, ...]
    defaults: tuple[str, ...]
    # What `--set-coverage` fits, and the coverage that a policy gets without asking.
    cover: Cover | None = None
    usual_coverage: float | None = None


def _sets(policy: Policy, seen: Observations, coverage: float, each: bool) -> dict[str, object]:
    return {"sets": fit_sets(policy, seen, coverage, each)}


def _intervals(_: Policy, seen: Observations, coverage: float, __: bool) -> dict[str, object]:
    return {"intervals": fit_intervals(seen, coverage)}


# Masks and numbers cost more to label than classes, so there are seldom enough for strict targets.
_LOOSE = (0.05, 0.1, 0.2), ("risk-10", "risk-5", "risk-20")
CALIBRATING: dict[TaskName, Calibrating] = {
    "classification": Calibrating((0.01, 0.02, 0.05), ("risk-2", "risk-1", "risk-5"), _sets),
    "segmentation": Calibrating(*_LOOSE),
    "regression": Calibrating(*_LOOSE, _intervals, USUAL_COVERAGE),
}
