"""The state of the service over the last days, read from running counts and never from cases."""

import time
from collections import Counter, defaultdict
from collections.abc import Container
from dataclasses import replace

from sqlalchemy import Connection, func, select

from demur.monitor import tables
from demur.monitor.drift import LIMIT, DriftState
from demur.monitor.late_labels import read_late_counts
from demur.monitor.promises import RECENT_DAYS, Counts, Samples, promises, read_samples, share
from demur.monitor.screening import screening
from demur.monitor.streams import Stream
from demur.monitor.tables import tallies
from demur.monitor.tallies import DAY, HOUR, Daily, Hourly
from demur.monitor.trials import Trial
from demur.schemas.monitoring import (
    Agreement,
    Audits,
    Backlog,
    Drift,
    Period,
    PolicyStats,
    Share,
    Stats,
)
from demur.webhooks.outbox import deliveries

MOST_HOURS_SHOWN = 72
FEWEST_HOURS_SHOWN = 12

# The (model name, policy version) pairs that are in use.
Served = Container[tuple[str, str]]


def gather(
    connection: Connection,
    days: int,
    model: str | None,
    audit_rate: float,
    served: Served,
    waiting: Backlog,
) -> Stats:
    now = time.time()
    since, recent_since = ((int(now // DAY) - span + 1) * DAY for span in (days, RECENT_DAYS))
    query = select(tables.streams).order_by(tables.streams.c.model, tables.streams.c.id)
    if model:
        query = query.where(tables.streams.c.model == model)
    streams = connection.execute(query).all()
    window = [tallies.c.period >= since]
    if model:
        window.append(tallies.c.stream_id.in_([row.id for row in streams]))

    counts: dict[str, dict[str, Counter[str]]] = defaultdict(lambda: defaultdict(Counter))
    by_class = (tallies.c.stream_id, tallies.c.measure, tallies.c.label)
    for stream_id, measure, label, amount in connection.execute(
        select(*by_class, func.sum(tallies.c.amount)).where(*window).group_by(*by_class)
    ):
        counts[stream_id][measure][label] = int(amount)

    hours: dict[int, Counter[str]] = defaultdict(Counter)
    by_hour = (tallies.c.period, tallies.c.measure)
    for period, measure, amount in connection.execute(
        select(*by_hour, func.sum(tallies.c.amount))
        .where(*window, tallies.c.measure.in_([measure.value for measure in Hourly]))
        .group_by(*by_hour)
    ):
        hours[period][measure] = int(amount)

    # A version in use is listed even with no traffic, since its alarm and statuses still hold.
    listed = []
    for row in streams:
        stream = Stream.stored(row.description)
        in_use = (stream.model.name, stream.policy_version) in served
        if row.id in counts or (in_use and stream.calibrated):
            listed.append((stream, DriftState.model_validate(row.drift or {}), in_use))
    samples = read_samples(connection, [stream.id for stream, *_ in listed], since, recent_since)
    late_counts, policies = read_late_counts(connection), []
    for stream, drift, in_use in listed:
        sample, late = samples[stream.id], late_counts.get(stream.id)
        if late:
            joined = late.joined_with(sample.every_unit, recent_since)
            sample = replace(sample, with_late_labels=joined)
        policy = _policy(connection, since, stream, drift, counts[stream.id], sample, in_use)
        policy.late_labels = late.summary() if late else None
        policies.append(policy)
    step, timeline = _timeline(hours, waiting.open + waiting.disputed, since, now)
    total: Counter[str] = sum(hours.values(), Counter())
    return Stats(
        as_of=now,
        since=since,
        audit_rate=audit_rate,
        images=total[Hourly.ACCEPTED] + total[Hourly.REFERRED],
        referred=total[Hourly.REFERRED],
        mean_wait_seconds=_mean_wait(total),
        backlog=waiting,
        webhook=deliveries(connection),
        policies=sorted(policies, key=lambda policy: (not policy.served, -policy.images)),
        step_seconds=step,
        timeline=timeline,
    )


def _policy(
    connection: Connection,
    since: int,
    stream: Stream,
    drift: DriftState,
    counts: Counts,
    samples: Samples,
    served: bool,
) -> PolicyStats:
    referred, sampled = counts[Hourly.REFERRED].total(), samples.every_unit.chosen_period
    waiting = (sampled[Trial.AUDIT_OPEN] + sampled[Trial.REFERRAL_OPEN]).total()
    return PolicyStats(
        model=stream.model,
        policy=stream.policy,
        policy_version=stream.policy_version,
        served=served,
        calibrated=stream.calibrated,
        wrong_means=stream.open_task().wrong_means,
        images=referred + counts[Hourly.ACCEPTED].total(),
        referred=referred,
        audits=_audits(counts),
        promises=promises(stream, samples),
        drift=_drift(stream, drift),
        agreement=_agreement(stream.labels, counts),
        screening=screening(connection, stream, since, waiting),
    )


def _audits(counts: Counts) -> Audits:
    wrong = counts[Daily.AUDIT_WRONG].total()
    return Audits(
        error=share(wrong, wrong + counts[Daily.AUDIT_RIGHT].total()),
        open=counts[Daily.AUDIT_OPEN].total(),
        disputed=counts[Daily.AUDIT_DISPUTED].total(),
        overturned=counts[Daily.AUDIT_OVERTURNED].total(),
        unusable=counts[Daily.AUDIT_UNUSABLE].total(),
        deleted=counts[Daily.AUDIT_DELETED].total(),
    )


def _agreement(classes: tuple[str, ...], counts: Counts) -> list[Agreement]:
    def confirmed(label: str, right: Daily, wrong: Daily) -> Share:
        return share(counts[right][label], counts[right][label] + counts[wrong][label])

    rows = (
        Agreement(
            label=label,
            audits=confirmed(label, Daily.AUDIT_RIGHT, Daily.AUDIT_WRONG),
            referrals=confirmed(label, Daily.REFERRAL_RIGHT, Daily.REFERRAL_WRONG),
        )
        for label in classes
    )
    return [row for row in rows if row.audits.of or row.referrals.of]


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
    hours: dict[int, Counter[str]], waiting: int, since: int, now: float
) -> tuple[int, list[Period]]:
    first = max(since, min([*hours, int(now) - (FEWEST_HOURS_SHOWN - 1) * HOUR]))
    step = HOUR if now - first <= MOST_HOURS_SHOWN * HOUR else DAY
    steps: dict[int, Counter[str]] = defaultdict(Counter)
    for hour, counts in hours.items():
        steps[hour // step].update(counts)
    periods = []
    # Only the current backlog is stored, so earlier ones are worked out backwards from it.
    for index in range(max([*steps, int(now // step)]), first // step - 1, -1):
        counts = steps[index]
        periods.append(
            Period(
                start=index * step,
                images=counts[Hourly.ACCEPTED] + counts[Hourly.REFERRED],
                referred=counts[Hourly.REFERRED],
                backlog=waiting,
                answered=counts[Hourly.ANSWERED],
                mean_wait_seconds=_mean_wait(counts),
            )
        )
        waiting -= counts[Hourly.BACKLOG_CHANGE]
    return step, periods[::-1]


def _mean_wait(counts: Counter[str]) -> float | None:
    answered = counts[Hourly.ANSWERED]
    return counts[Hourly.WAITED_MS] / answered / 1_000 if answered else None
