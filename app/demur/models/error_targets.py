"""Changing a model's default: to another of its policies, or to another certified error target."""

from demur.bundles.bundle import Bundle
from demur.bundles.manifest import FAMILIARITY, THRESHOLDS, Thresholds
from demur.core.errors import ConflictError, OptionError
from demur.core.files import write_atomically
from demur.core.policy import Policy
from demur.core.settings import Settings
from demur.models.schemas import ErrorTarget
from demur.models.versions import check_revision, in_service, recalibrating


def error_targets(bundle: Bundle) -> list[ErrorTarget]:
    return [
        ErrorTarget(
            max_error=max_error,
            based_on=_base_name(bundle),
            referred=policy.evidence.referred / policy.evidence.images,
        )
        for max_error, policy in alternative_policies(bundle).items()
        if policy.evidence
    ]


def _base_name(bundle: Bundle) -> str:
    """The policy to vary: the default, or else the first that has alternatives."""
    names = (bundle.default_policy, *bundle.policies)
    return next((name for name in names if bundle.policies[name].alternatives), names[0])


def alternative_policies(bundle: Bundle) -> dict[float, Policy]:
    """By error target."""
    base = bundle.policies[_base_name(bundle)]
    if base.guarantee is None or base.evidence is None:
        return {}
    if base.tags or bundle.policy(None)[1].tags:
        # An alternative is certified for all images together, and for no part by itself.
        return {}
    return {step.max_error: base.moved_to(step) for step in base.alternatives}


def set_error_target(
    name: str, max_error: float, settings: Settings, *, by: str, revision: int | None = None
) -> None:
    """Put a version in service whose default policy has that target. The other policies stay."""
    bundle = in_service(name, settings)
    check_revision(name, settings, revision)
    policies = alternative_policies(bundle)
    if max_error not in policies:
        offered = ", ".join(f"{target:g}" for target in policies)
        advice = f"choose from {offered}" if policies else "use `demur calibrate`"
        raise OptionError(
            f"'{name}' is not certified for an error of {max_error:g}; {advice}.",
            code="not_certified",
        )
    default = f"target-{max_error * 100:g}"
    serve_as_default(bundle, default, policies[max_error], settings, by=by)


def set_default_policy(
    name: str, policy: str, settings: Settings, *, by: str, revision: int | None = None
) -> None:
    bundle = in_service(name, settings)
    check_revision(name, settings, revision)
    default, chosen = bundle.policy(policy)
    if default == bundle.default_policy:
        raise ConflictError(f"'{default}' is the default already.", code="in_service")
    serve_as_default(bundle, default, chosen, settings, by=by)


def serve_as_default(
    bundle: Bundle, name: str, policy: Policy, settings: Settings, *, by: str, why: str = ""
) -> None:
    """Put a version in service that has this policy, under that name, as its default."""
    thresholds = Thresholds(
        model_version=bundle.version,
        samples=bundle.manifest.samples,
        familiarity=bundle.manifest.files.get(FAMILIARITY),
        default=name,
        default_was_asked_for=policy.guarantee is None,
        policies=bundle.policies | {name: policy},
        costs=bundle.costs,
    )
    note = f"The default is {name}. {why}".strip()
    with recalibrating(bundle, settings, by=by, note=note) as draft:
        write_atomically(draft.folder / THRESHOLDS, thresholds.model_dump_json(indent=2) + "\n")
