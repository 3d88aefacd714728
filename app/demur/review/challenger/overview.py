"""All that an admin is told about a name's versions. Without a database, less is known."""

import time
from pathlib import Path

from sqlalchemy import Connection

from demur.bundles.bundle import Bundle
from demur.bundles.manifest import REPORT
from demur.core.errors import BundleError
from demur.core.policy import Policy
from demur.core.settings import Settings
from demur.models.error_targets import error_targets
from demur.models.promotion_checks import objections
from demur.models.schemas import Comparison, ModelVersions, PolicyPromise, VersionDescription
from demur.models.version_record import Record, has_versions, open_version
from demur.models.versions import folder_of
from demur.monitor.ledger.counts import DAY, read_counts
from demur.monitor.ledger.measures import Measure
from demur.monitor.ledger.streams import read_streams
from demur.review.challenger.comparison import compare
from demur.review.challenger.trial import ChallengerTrial

IN_USE_DAYS = 30


def policies_in_use(name: str, connection: Connection | None) -> set[str] | None:
    """Those that answered lately. None if no traffic is on record, so that any may be in use."""
    if connection is None:
        return None
    streams, flow = read_streams(connection, model=name), (Measure.ACCEPTED, Measure.REFERRED)
    lately = read_counts(connection, streams, since=time.time() - IN_USE_DAYS * DAY, measures=flow)
    return {streams[stream_id].policy for stream_id in lately} or None


def describe_versions(
    name: str, settings: Settings, connection: Connection | None
) -> ModelVersions:
    home = folder_of(name, settings)
    if not has_versions(home):
        return _describe_plain(Bundle.open(home))
    record, in_use = Record.read(home), policies_in_use(name, connection)
    bundles, damage = {}, {}
    for version in record.versions:
        try:
            bundles[version.number] = open_version(home, version.number)
        except BundleError as error:
            damage[version.number] = str(error)
    serving, described = bundles.get(record.in_service.number), []
    for version in record.versions:
        bundle = bundles.get(version.number)
        described.append(
            VersionDescription(
                **dict(version),
                role=record.role(version),
                default_policy=bundle.default_policy if bundle else None,
                policies=_promises(bundle) if bundle else {},
                prices=bundle.prices if bundle else None,
                objections=objections(serving, bundle, in_use) if serving and bundle else [],
                has_report=bundle is not None and _has_report(bundle),
                damage=damage.get(version.number),
            )
        )
    comparison = _comparison(home, connection)
    return ModelVersions(
        name=name,
        revision=len(record.history),
        versions=described,
        rollback_to=record.served[-2] if len(record.served) > 1 else None,
        error_targets=error_targets(serving) if serving else [],
        comparison=comparison if isinstance(comparison, Comparison) else None,
        no_comparison=comparison if isinstance(comparison, str) else None,
        history=list(record.history),
    )


def _describe_plain(bundle: Bundle) -> ModelVersions:
    only = VersionDescription(
        number=1,
        model_version=bundle.version,
        added_at=None,
        role="in_service",
        default_policy=bundle.default_policy,
        policies=_promises(bundle),
        prices=bundle.prices,
        objections=[],
        has_report=_has_report(bundle),
    )
    return ModelVersions(
        name=bundle.name,
        revision=0,
        versions=[only],
        rollback_to=None,
        error_targets=error_targets(bundle),
        history=[],
    )


def _has_report(bundle: Bundle) -> bool:
    return (bundle.folder / REPORT).is_file()


def _promises(bundle: Bundle) -> dict[str, PolicyPromise]:
    promises = {}
    for name, policy in bundle.policies.items():
        seen = policy.evidence
        promises[name] = PolicyPromise(
            version=bundle.policy_versions[name],
            description=policy.describe(),
            max_error=_max_error(policy),
            referred=seen.referred / seen.images if seen and seen.images else None,
            costs=bundle.costs_of(policy),
        )
    return promises


def _max_error(policy: Policy) -> float | None:
    targets = policy.guarantee.targets if policy.guarantee and policy.certified else ()
    return next((each.max for each in targets if (each.kind, each.label) == ("error", None)), None)


def _comparison(home: Path, connection: Connection | None) -> Comparison | str | None:
    """The comparison, or the reason why there is none, or None if there is no challenger."""
    try:
        trial = ChallengerTrial.of(home)
    except BundleError as error:
        return str(error)
    if trial is None:
        return None
    if connection is None:
        return "The comparison needs the stored cases, and there is no database to read."
    return trial.obstacle or compare(connection, trial)
