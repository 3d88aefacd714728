"""The state of the service over the last days, read from running counts and never from cases."""

import time
from collections import Counter, defaultdict
from collections.abc import Container

from sqlalchemy import Connection, func, select

from demur.monitor import promises, tables
from demur.monitor.drift import LIMIT, DriftState
from demur.monitor.streams import Stream
from demur.monitor.tables import tallies
from demur.monitor.tallies import DAY, HOUR, Hourly
from demur.schemas.monitoring import Backlog, Drift, Period, PolicyStats, Stats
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
    since = (int(now // DAY) - days + 1) * DAY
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

    policies = [
        _policy(Stream.model_validate(row.description), row.drift, counts[row.id], served)
        for row in streams
        if row.id in counts
    ]
    step, timeline = _timeline(hours, waiting.open, since, now)
    total: Counter[str] = sum(hours.values(), Counter())
    return Stats(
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


def _policy(stream: Stream, drift: object, counts: promises.Counts, served: Served) -> PolicyStats:
    referred = counts[Hourly.REFERRED].total()
    targets = stream.guarantee.targets if stream.guarantee else ()
    return PolicyStats(
        model=stream.model,
        policy=stream.policy,
        policy_version=stream.policy_version,
        served=(stream.model.name, stream.policy_version) in served,
        calibrated=stream.calibrated,
        images=referred + counts[Hourly.ACCEPTED].total(),
        referred=referred,
        audits=promises.audits(counts),
        promises=[promises.promise(target, counts) for target in targets],
        drift=_drift(stream, DriftState.model_validate(drift or {})),
        agreement=promises.agreement(stream.classes, counts),
    )


def _drift(stream: Stream, state: DriftState) -> Drift | None:
    if (evidence := stream.evidence) is None:
        return None
    return Drift(
        alarm=bool(state.tripped),
        level=max(state.sums, default=0) / LIMIT,
        images=state.images,
        expected_referral_rate=evidence.referred / evidence.images if evidence.images else None,
        alarms=state.alarms[::-1],
    )


def _timeline(
    hours: dict[int, Counter[str]], open_now: int, since: int, now: float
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
                backlog=open_now,
                answered=counts[Hourly.ANSWERED],
                mean_wait_seconds=_mean_wait(counts),
            )
        )
        open_now -= counts[Hourly.BACKLOG_CHANGE]
    return step, periods[::-1]


def _mean_wait(counts: Counter[str]) -> float | None:
    answered = counts[Hourly.ANSWERED]
    return counts[Hourly.WAITED_MS] / answered / 1_000 if answered else None
