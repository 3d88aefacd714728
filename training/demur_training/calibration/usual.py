"""The policies that a new bundle gets without asking."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from demur.bundles import Bundle
from demur.offline import Predictor
from demur.schemas import Budget, Policy
from demur_training.calibration.by_task import CALIBRATING
from demur_training.calibration.evidence import outcome
from demur_training.calibration.rules import Request, risk_request
from demur_training.calibration.stopping import may_stop_early, stops_of, usual_stopping
from demur_training.progress import say, warn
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
    bundle: Bundle, policies: Mapping[str, Policy], defaults: Sequence[str], kept: str | None = None
) -> Bundle:
    """Store the fitted policies. The default is the first of `defaults` that was certified.

    A default that is `kept` from an earlier version stays even if it must refer every image, since
    callers rely on its promise.
    """
    for name, policy in policies.items():
        say(outcome(name, policy))
    if kept:
        return add_policies(bundle, policies, kept)
    certified = (name for name in defaults if name in policies and policies[name].certified)
    default = next(certified, "budget-10" if "budget-10" in policies else "mean")
    if default != defaults[0]:
        bound = "" if policies[default].guarantee else " (no error bound)"
        warn(f"{defaults[0]} is out of reach, so the default policy is {default}{bound}.")
    return add_policies(bundle, policies, default)
