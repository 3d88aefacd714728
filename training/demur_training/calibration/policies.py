"""Fitting several policies to a dataset, and `demur calibrate`, which stores one."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from demur.bundles import Bundle
from demur.core.assessment import Target, Unit
from demur.core.errors import DataError
from demur.core.policy import Alternative, Policy
from demur.models.predictor import Predictor
from demur_training.calibration.costs import costs_to_store
from demur_training.calibration.evidence import gather_evidence
from demur_training.calibration.good_parts import naming_the_mix
from demur_training.calibration.observations import Observations, observe
from demur_training.calibration.parts import with_parts
from demur_training.calibration.promises import withdraw_broken
from demur_training.calibration.requests import Request, Succession, TaskCalibration
from demur_training.calibration.rules import fit_policy, search_for
from demur_training.calibration.storing import store_policy
from demur_training.calibration.studies import in_units
from demur_training.calibration.unfamiliar_limit import choose_limit
from demur_training.data import Dataset, Source
from demur_training.data.dataset import NO_GROUP, Rows
from demur_training.data.dealing import choose_calibration_rows, independent
from demur_training.data.history import History
from demur_training.progress import say, warn

MAX_ERRORS = (0.001, 0.0025, 0.005, 0.01, 0.015, 0.02, 0.03, 0.04, 0.05, 0.1)


def check_sampling(source: Source, request: Request) -> None:
    if not source.biased:
        return
    if request.prices or request.guarantee or request.budget or request.set_coverage:
        raise DataError(
            "These are reviewed cases, picked for being hard, so no promise can rest on them. "
            "Export them with `demur cases export --random-sample`."
        )
    warn("These are reviewed cases, which are harder than images at large.")


def fit_policies(
    predictor: Predictor,
    task: TaskCalibration,
    dataset: Dataset,
    guide: Rows,
    rows: Rows,
    requests: Mapping[str, Request],
    succeeds: Succession | None = None,
) -> tuple[dict[str, Policy], Observations]:
    """A policy for each request, and the images of `rows`, which certify it.

    `guide` makes every other choice.
    """
    counted = independent(dataset, rows)
    guide = independent(dataset, guide)
    unit = _unit(dataset, rows)
    if len(counted) < len(rows):
        about = " Promises are about a random image of a random group." if unit == "group" else ""
        say(
            f"Counting one image from each group or set of duplicates: {len(counted):,} of "
            f"{len(rows):,}.{about}"
        )
    stoppings = {request.stopping for request in requests.values()}
    if predictor.bundle.prices or any(request.prices for request in requests.values()):
        stoppings |= {policy.stopping for policy in predictor.bundle.policies.values()}
    fitting = guiding = observe(predictor, dataset, counted, "Calibrating", stoppings=stoppings)
    if len(guide):
        guiding = observe(predictor, dataset, guide, "Choosing the grid", stoppings=stoppings)
    # An image that was skipped as unreadable may have been one of the wrong ones.
    unreadable = len(dataset.source.unknown) - int(dataset.unknown.sum())
    fitting = replace(fitting, lost=dataset.source.lost + unreadable)
    policies = {}
    coverage = None if dataset.source.biased else task.usual_coverage
    for name, asked in requests.items():
        request = replace(asked, set_coverage=asked.set_coverage or coverage)
        if succeeds:
            request = request.spending(succeeds.risk_share(name))
        limit = choose_limit(request, predictor.familiarity, guiding, len(fitting))
        policy = fit_policy(request, guiding, fitting, limit, unit, task.cover)
        promised = {"guarantee": asked.guarantee, "budget": asked.budget}
        if request.tags and request.guarantee:
            policy = with_parts(policy, request, guiding, fitting)
        else:
            policy = with_alternatives(policy, guiding, fitting)
        policies[name] = policy.model_copy(update=promised).stating_unit()
    return policies, fitting


def _unit(dataset: Dataset, rows: Rows) -> Unit:
    """Whether a promise counts images or groups.

    Duplicates are counted once too, but only a named group changes what a promise is about.
    """
    named = rows[dataset.group_hashes[rows] != NO_GROUP]
    pictures, clusters = np.unique(dataset.pictures[named]), np.unique(dataset.clusters[named])
    if dataset.source.studies:
        return "group_of_studies" if len(pictures) > len(clusters) else "study"
    return "group" if len(pictures) > len(clusters) else "image"


def calibrate(
    predictor: Predictor,
    task: TaskCalibration,
    dataset: Dataset,
    name: str,
    request: Request,
    make_default: bool,
) -> tuple[Bundle, str]:
    """Fit a policy and store it. Return the bundle, and the name that the policy got there."""
    bundle, request = predictor.bundle, replace(request, tags=dataset.source.tag_names)
    if request.tags and not request.guarantee:
        say("Only limits on error are certified by tag, so this policy is for all images together.")
    predictor, units, study = in_units(predictor, dataset)
    request = replace(request, study=study)
    request.check(predictor, task)
    guide, rows, test = choose_calibration_rows(dataset, History.of(bundle), request.needs_guide)
    used = np.concatenate([guide, rows])
    guide, rows, test = map(units.leaders, (guide, rows, test))
    requests = {name: request}
    if bundle.manifest.normal:
        requests = naming_the_mix(requests, units, rows)
    policies, fitting = fit_policies(predictor, task, units, guide, rows, requests)
    if len(test) and policies[name].certified and (request.guarantee or request.budget):
        test = independent(units, test)
        seen = observe(predictor, units, test, "Testing", stoppings=[request.stopping])
        policies = withdraw_broken(policies, seen)
    prices = policies[name].prices or (None if dataset.source.biased else bundle.prices)
    costs = costs_to_store(
        bundle, prices, [*predictor.bundle.policies.values(), policies[name]], fitting
    )
    return store_policy(bundle, name, policies[name], make_default, dataset, used, costs)


def with_alternatives(policy: Policy, guide: Observations, calibration: Observations) -> Policy:
    """The policy with thresholds for other error targets, so that an admin can move its target.

    Whoever picks a target after seeing its workload favours one whose test was lucky. So the
    targets share the risk equally: all of them hold at once, and so does whichever is picked.
    Only a policy that promises just the overall error, and takes every draw, gets any.
    """
    guarantee, evidence = policy.guarantee, policy.evidence
    if guarantee is None or evidence is None or policy.stopping or policy.prices:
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
