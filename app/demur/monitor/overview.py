"""The state of the service over the last days, read from running counts and never from cases."""

import time
from collections import defaultdict
from collections.abc import Mapping

from sqlalchemy import Connection, select

from demur.bundles.bundle import Bundle
from demur.core.labels import by_class
from demur.core.tags import enclosing, tags_of
from demur.monitor.drift import LIMIT, DriftState
from demur.monitor.guard.state import NO_STATE, read_states
from demur.monitor.guard.status import guard_stats
from demur.monitor.guard.steering import find_guarded
from demur.monitor.ledger import tables
from demur.monitor.ledger.counts import DAY, HOUR, Counts, first_hours, read_counts, read_periods
from demur.monitor.ledger.measures import ACCEPTED, FLOW, IMAGES, REFERRED, Measure
from demur.monitor.ledger.streams import Stream
from demur.monitor.promises import coverage, first_of_days, promises, read_samples
from demur.monitor.schemas import (
    Agreement,
    Audits,
    Backlog,
    Drift,
    ErrorEstimate,
    GuardStats,
    Period,
    PolicyStats,
    Readers,
    Share,
    Stats,
    Workload,
)
from demur.monitor.screening import screening
from demur.monitor.shares import share
from demur.monitor.webhooks.outbox import deliveries
from demur.monitor.workload import days_since, verdict_seconds, workload

MOST_HOURS_SHOWN = 72
FEWEST_HOURS_SHOWN = 12


def gather(
    connection: Connection,
    days: int,
    model: str | None,
    audit_rate: float,
    served: Mapping[str, Bundle],
    waiting: Backlog,
    within: str = "",
    readers: int = 1,
) -> Stats:
    """`within` is a part of the traffic, and leaves out the images that lack its tags."""
    now, since, states = time.time(), first_of_days(days), read_states(connection, model)
    query = select(tables.streams).order_by(tables.streams.c.model, tables.streams.c.id)
    rows = connection.execute(query.filter_by(model=model) if model else query).all()
    rows = [row for row in rows if within in enclosing(row.part)]
    stream_ids = [row.id for row in rows] if model or within else None
    counts = read_counts(connection, stream_ids, since=since)
    recent = read_counts(connection, stream_ids, since=now - DAY, measures=IMAGES)
    streams = [Stream.stored(row.description) for row in rows]
    guards = {
        guarded.streams[-1].id: guard_stats(connection, states, served[name], guarded, audit_rate)
        for name, part in {(each.model.name, each.part) for each in streams}
        if name in served
        for guarded in find_guarded(served[name], part, streams)
    }
    by_model = defaultdict[str, Counts](Counts)
    for row in rows:
        by_model[row.model] += counts.get(row.id, Counts())
    seconds = {name: verdict_seconds(own) for name, own in by_model.items()}
    prices = {
        name: each.prices for name, each in served.items() if each.prices and name in by_model
    }
    began = first_hours(connection, stream_ids, since)
    policies = []
    for row, stream in zip(rows, streams, strict=True):
        bundle = served.get(row.model)
        is_current = states.get((row.model, stream.part), NO_STATE).is_current(stream)
        if not (bundle and is_current and stream.policy_version in bundle.policy_versions.values()):
            bundle = None
        # A version in use is listed even with no traffic, since its alarm and statuses still hold.
        if row.id in counts or row.id in guards or (bundle and stream.calibrated):
            drift = DriftState.model_validate(row.drift or {})
            found = counts[row.id], recent[row.id].total(*IMAGES), bundle, guards.get(row.id)
            pace = days_since(began.get(row.id)), seconds[row.model]
            work = workload(counts[row.id], *pace, readers, prices.get(row.model))
            policies.append(_policy(connection, days, stream, drift, *found, work))
    hours = read_periods(connection, stream_ids, FLOW, HOUR, since)
    step, timeline = _timeline(hours, waiting.open + waiting.disputed, since, now)
    total = sum(counts.values(), Counts())
    timed = [each.workload for each in policies if each.workload.verdict_seconds is not None]
    worked = sum(each.looks * (each.verdict_seconds or 0) for each in timed) / HOUR
    all_days = days_since(min(began.values(), default=None))
    return Stats(
        as_of=now,
        since=since,
        audit_rate=audit_rate,
        images=total.total(*IMAGES),
        referred=total.total(Measure.REFERRED),
        mean_wait_seconds=_mean_wait(total),
        reviewer_hours_a_day=worked / all_days if timed else None,
        prices=prices,
        backlog=waiting,
        webhook=deliveries(connection),
        holds=[
            state.hold for state in states.values() if state.hold and state.hold.concerns(within)
        ],
        policies=sorted(policies, key=lambda policy: (not policy.served, -policy.images)),
        step_seconds=step,
        timeline=timeline,
    )


def _policy(
    connection: Connection,
    days: int,
    stream: Stream,
    drift: DriftState,
    counts: Counts,
    recent_images: int,
    served_by: Bundle | None,
    guard: GuardStats | None,
    work: Workload,
) -> PolicyStats:
    samples = read_samples(connection, stream, days)
    waiting = counts.total(Measure.AUDIT_OPEN, Measure.REFERRAL_OPEN)
    return PolicyStats(
        model=stream.model,
        policy=stream.policy,
        policy_version=stream.policy_version,
        tags=tags_of(stream.part),
        served=served_by is not None,
        is_default=served_by is not None and stream.policy == served_by.default_policy,
        resumed_at=stream.since or None,
        calibrated=stream.calibrated,
        wrong_means=stream.open_task().wrong_means,
        images=counts.total(*IMAGES),
        referred=counts.total(Measure.REFERRED),
        recent_images=recent_images,
        error=_error(counts),
        workload=work,
        audits=_audits(counts),
        late_labels=samples.late_labels.summary() if samples.late_labels else None,
        guard=guard,
        promises=promises(stream, samples),
        coverage=coverage(stream, samples),
        drift=_drift(stream, drift),
        agreement=_agreement(stream.labels, counts),
        readers=_readers(stream, counts),
        screening=screening(connection, stream, first_of_days(days), waiting),
    )


def _error(counts: Counts) -> ErrorEstimate:
    """The guard audits more when errors come, so a plain share of the checks would be too high."""

    def answers_like(found: Measure) -> float:
        return sum(amount / float(chance) for chance, amount in counts[found].items())

    wrong, right = answers_like(Measure.FOUND_WRONG), answers_like(Measure.FOUND_RIGHT)
    checked = counts.total(Measure.FOUND_WRONG, Measure.FOUND_RIGHT)
    return ErrorEstimate(
        rate=wrong / (wrong + right) if checked else None,
        wrong=counts.total(Measure.FOUND_WRONG),
        checked=checked,
    )


def _audits(counts: Counts) -> Audits:
    wrong = counts.total(Measure.AUDIT_WRONG)
    return Audits(
        error=share(wrong, wrong + counts.total(Measure.AUDIT_RIGHT)),
        open=counts.total(Measure.AUDIT_OPEN),
        disputed=counts.total(Measure.AUDIT_DISPUTED),
        overturned=counts.total(Measure.AUDIT_CONTESTED),
        prompted=counts.total(Measure.AUDIT_PROMPTED),
        unusable=counts.total(Measure.AUDIT_UNUSABLE),
        deleted=counts.total(Measure.AUDIT_DELETED),
    )


def _agreement(classes: tuple[str, ...], counts: Counts) -> list[Agreement]:
    def confirmed(right: Measure, wrong: Measure, partly_right: Measure) -> list[Share]:
        agreed, said = by_class(counts[right]), by_class(counts[right] + counts[wrong])
        return [
            share(agreed[label] + counts[partly_right][label], said[label]) for label in classes
        ]

    audits = confirmed(Measure.AUDIT_RIGHT, Measure.AUDIT_WRONG, Measure.AUDIT_PARTLY_RIGHT)
    referrals = confirmed(
        Measure.REFERRAL_RIGHT, Measure.REFERRAL_WRONG, Measure.REFERRAL_PARTLY_RIGHT
    )
    rows = (
        Agreement(label=label, audits=audited, referrals=referred)
        for label, audited, referred in zip(classes, audits, referrals, strict=True)
    )
    return [row for row in rows if row.audits.of or row.referrals.of]


def _readers(stream: Stream, counts: Counts) -> Readers | None:
    differ = counts[Measure.READERS_DIFFER]
    read_twice = differ + counts[Measure.READERS_AGREE]
    if not read_twice:
        return None
    accepted = share(differ[ACCEPTED], read_twice[ACCEPTED])
    overall = share(differ.total(), read_twice.total())
    limit = min((target.max for target in stream.targets), default=1)
    return Readers(
        accepted=accepted,
        referred=share(differ[REFERRED], read_twice[REFERRED]),
        # The promise is about accepted images, and people disagree more about the referred ones.
        too_often=accepted.low > limit or min(overall.low, accepted.high) > limit,
    )


def _drift(stream: Stream, state: DriftState) -> Drift | None:
    if (evidence := stream.evidence) is None:
        return None
    return Drift(
        alarm=bool(state.tripped),
        level=max(state.sums, default=0) / LIMIT,
        images=state.images,
        expected_referral_rate=evidence.referred / evidence.images if evidence.images else None,
        lately_referred=share(state.latest.count("1"), len(state.latest)),
        alarms=state.alarms[::-1],
    )


def _timeline(
    hours: Mapping[int, Counts], waiting: int, since: int, now: float
) -> tuple[int, list[Period]]:
    first = max(since, min([*hours, int(now) - (FEWEST_HOURS_SHOWN - 1) * HOUR]))
    step = HOUR if now - first <= MOST_HOURS_SHOWN * HOUR else DAY
    steps: dict[int, Counts] = {}
    for hour, counts in hours.items():
        steps[hour // step] = steps.get(hour // step, Counts()) + counts
    periods = []
    # Only the current backlog is stored, so earlier ones are worked out backwards from it.
    for index in range(max([*steps, int(now // step)]), first // step - 1, -1):
        counts = steps.get(index, Counts())
        periods.append(
            Period(
                start=index * step,
                images=counts.total(*IMAGES),
                referred=counts.total(Measure.REFERRED),
                held=counts.total(Measure.HELD),
                error=_error(counts),
                backlog=waiting,
                answered=counts.total(Measure.ANSWERED),
                mean_wait_seconds=_mean_wait(counts),
            )
        )
        waiting -= counts.total(Measure.BACKLOG_CHANGE)
    return step, periods[::-1]


def _mean_wait(counts: Counts) -> float | None:
    answered = counts.total(Measure.ANSWERED)
    return counts.total(Measure.WAITED_MS) / answered / 1_000 if answered else None
