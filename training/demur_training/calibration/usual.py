"""The policies that a new bundle gets without asking."""

from collections.abc import Mapping
from dataclasses import replace

from demur.bundles import Bundle
from demur.core.policy import UNCALIBRATED_NAME, Budget, Policy, uncalibrated
from demur.models.predictor import Predictor
from demur_training.calibration.by_task import CALIBRATING
from demur_training.calibration.rules import Request, risk_request
from demur_training.calibration.stopping import may_stop_early, stops_of, usual_stopping
from demur_training.writing import add_policies


def usual_requests(predictor: Predictor, *, may_promise: bool) -> dict[str, Request]:
    """`may_promise` is false for images that are no random sample."""
    plain = {"mean": Request("mean"), "median": Request("median")}
    if not may_promise:
        return plain
    manifest = predictor.bundle.manifest
    risks = map(risk_request, CALIBRATING[manifest.task].max_errors)
    requests = {request.usual_name: request for request in risks}
    if "risk-2" in requests and stops_of(manifest) and may_stop_early(predictor):
        requests["risk-2-fast"] = replace(risk_request(0.02), stopping=usual_stopping(manifest))
    budget = Request("budget", budget=Budget(max_referred=0.1, confidence=0.95))
    requests["budget-10"] = budget
    return {name: replace(request, score="auto") for name, request in requests.items()} | plain


def store_usual_policies(
    bundle: Bundle, policies: Mapping[str, Policy], earlier: Bundle | None
) -> Bundle:
    """Store the fitted policies. Unless its owner asked otherwise, the default limits the error.

    The default of an `earlier` version stays even if it must refer every image, since callers rely
    on its promise.
    """
    kept = policies.get(earlier.default_policy) if earlier else None
    if earlier and kept and (kept.guarantee or earlier.default_was_asked_for):
        return add_policies(bundle, policies, earlier.default_policy)
    usual = [name for name in CALIBRATING[bundle.manifest.task].defaults if name in policies]
    if not usual:
        return add_policies(bundle, {**policies, **referring_all(bundle)}, UNCALIBRATED_NAME)
    default = next((name for name in usual if policies[name].certified), usual[0])
    return add_policies(bundle, policies, default)


def referring_all(bundle: Bundle) -> dict[str, Policy]:
    """The default of a bundle whose policies have no limit on error."""
    reason = (
        "No policy limits its error. Add one with `demur calibrate --rule risk`, or make another "
        "the default with --default."
    )
    return {UNCALIBRATED_NAME: uncalibrated(bundle.task.usual_score, reason)}
