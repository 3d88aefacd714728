"""Asking of a new version what each policy of the old one was asked for."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from demur.bundles import FAMILIARITY, Bundle
from demur.core.errors import OptionError
from demur.models.predictor import Predictor
from demur_training.calibration.rules import Request
from demur_training.calibration.stopping import usual_stopping
from demur_training.progress import warn


@dataclass(frozen=True)
class Succession:
    """The version that a new one follows, and what the new one's certificates must allow for."""

    bundle: Bundle
    # From a policy's name to the part of its risk that this attempt may spend.
    risk_share: Callable[[str], float]


def inherited_requests(old: Bundle, new: Predictor) -> dict[str, Request]:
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
        )
        try:
            if policy.stopping:
                request = replace(request, stopping=usual_stopping(new.bundle.manifest))
            request.check(new)
        except OptionError as error:
            warn(f"The new version cannot have the policy '{name}': {error}")
        else:
            requests[name] = request
    return requests
