"""Thresholds for other error targets, so that an admin can move the target without any data.

Whoever picks a target after seeing its workload favours one whose test was lucky. So the targets
share the risk equally: all of them hold at once, and so does whichever is picked.
"""

from demur.core.schemas import Alternative, Policy, Target
from demur_training.calibration.evidence import gather_evidence
from demur_training.calibration.observations import Observations
from demur_training.calibration.rules import search_for

MAX_ERRORS = (0.001, 0.0025, 0.005, 0.01, 0.015, 0.02, 0.03, 0.04, 0.05, 0.1)


def with_alternatives(policy: Policy, guide: Observations, calibration: Observations) -> Policy:
    """Only a policy that promises just the overall error, and takes every draw, gets any."""
    guarantee, evidence = policy.guarantee, policy.evidence
    if guarantee is None or evidence is None or policy.stopping:
        return policy
    if [(target.kind, target.label) for target in guarantee.targets] != [("error", None)]:
        return policy
    search = search_for(policy, guide, calibration, policy.score)
    risk, found = (1 - guarantee.confidence) / len(MAX_ERRORS), []
    for max_error in MAX_ERRORS:
        threshold = search.loosest([Target(kind="error", max=max_error)], risk)
        if threshold is None:
            continue
        moved = policy.model_copy(update={"thresholds": {policy.score: threshold}})
        seen = gather_evidence(moved, calibration, evidence.unit)
        found.append(
            Alternative(
                max_error=max_error,
                threshold=threshold,
                referred=seen.referred,
                wrongly_accepted=seen.wrongly_accepted,
            )
        )
    return policy.model_copy(update={"alternatives": tuple(found)})
