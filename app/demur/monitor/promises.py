"""Comparing what the audits found with what a policy promised."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from sqlalchemy import Connection, case, func, select

from demur.monitor.streams import Stream
from demur.monitor.tables import trials
from demur.monitor.trials import ALL_TIME, Trial
from demur.schemas.assessment import Target
from demur.schemas.monitoring import Basis, BudgetTarget, Promise, Share
from demur.stats import Judgement, Tally, exact_interval, judge

RECENT_DAYS = 30
ABOUT_ACCEPTED = ("error", "false_negative", "false_positive")

# For each measure, its count by class.
Counts = Mapping[str, Counter[str]]


def _no_counts() -> Counts:
    return defaultdict(Counter)


@dataclass(frozen=True)
class Sample:
    all_time: Counts = field(default_factory=_no_counts)
    recent: Counts = field(default_factory=_no_counts)
    chosen_period: Counts = field(default_factory=_no_counts)


@dataclass(frozen=True)
class Samples:
    every_unit: Sample = field(default_factory=Sample)
    without_spare_groups: Sample = field(default_factory=Sample)
    # Set if labels that came later cover a fair sample of the accepted images.
    with_late_labels: Sample | None = None


def share(count: int, of: int) -> Share:
    low, high = exact_interval(count, of)
    return Share(count=count, of=of, rate=count / of if of else None, low=low, high=high)


def read_samples(
    connection: Connection, stream_ids: list[str], since: int, recent_since: int
) -> Mapping[str, Samples]:
    period = trials.c.period
    spans = (period == ALL_TIME, period >= recent_since, period >= since)
    key = (trials.c.stream_id, trials.c.spare, trials.c.measure, trials.c.label)
    sums = [func.sum(case((span, trials.c.amount), else_=0)) for span in spans]
    query = select(*key, *sums).where(
        (period == ALL_TIME) | (period >= min(since, recent_since)),
        trials.c.stream_id.in_(stream_ids),
    )
    found: dict[str, Samples] = defaultdict(Samples)
    for stream_id, spare, measure, label, *amounts in connection.execute(query.group_by(*key)):
        all_time, recent, chosen_period = map(int, amounts)
        samples = found[stream_id]
        for sample in [samples.every_unit] + ([] if spare else [samples.without_spare_groups]):
            sample.all_time[measure][label] += all_time
            sample.recent[measure][label] += recent
            sample.chosen_period[measure][label] += chosen_period
    return found


def promises(stream: Stream, samples: Samples) -> list[Promise]:
    """The status rests on all of a stream's trials; only `observed` is for the chosen period."""
    targets: list[Target | BudgetTarget] = [*(stream.guarantee.targets if stream.guarantee else ())]
    if stream.budget:
        targets.append(BudgetTarget(kind="referred", label=None, max=stream.budget.max_referred))
    found = []
    for target in targets:
        judgement, recent_only = _judge(target, stream, samples, len(targets))
        tally, counts = judgement.tally, samples.every_unit.chosen_period
        observed = count_trials(target, counts)
        found.append(
            Promise(
                target=target,
                observed=share(observed.failures, observed.trials),
                open=_open(target, counts),
                status=judgement.status,
                unit=stream.unit,
                basis=Basis(
                    count=tally.failures,
                    of=tally.trials,
                    unknown=max(tally.may_fail, tally.may_pass),
                    low=judgement.low,
                    high=judgement.high,
                    days=RECENT_DAYS if recent_only else None,
                ),
            )
        )
    return found


def _judge(
    target: Target | BudgetTarget, stream: Stream, samples: Samples, promises: int
) -> tuple[Judgement, bool]:
    """The judgement, and whether it rests on the recent trials alone."""
    every, fair = samples.every_unit, samples.without_spare_groups
    if stream.unit == "image" or isinstance(target, BudgetTarget):
        ways = [(count_trials(target, every.all_time), count_trials(target, every.recent))]
    else:
        # The first way settles soon if groups are large, and the second works for any sizes.
        ways = [
            (_with_unsampled(target, every.all_time), _with_unsampled(target, every.recent)),
            (count_trials(target, fair.all_time), count_trials(target, fair.recent)),
        ]
    late = samples.with_late_labels
    if late and stream.unit == "image" and target.kind in ABOUT_ACCEPTED:
        ways.append((count_trials(target, late.all_time), count_trials(target, late.recent)))
    found = []
    for all_time, recent in ways:
        judgement = judge(all_time, target.max, promises * len(ways), recent)
        found.append((judgement, judgement.tally is recent))
    return min(found, key=_precedence)


def _precedence(found: tuple[Judgement, bool]) -> tuple[bool, bool, bool, float]:
    judgement, recent_only = found
    status = judgement.status
    return status != "broken", not recent_only, status != "kept", judgement.high - judgement.low


def _with_unsampled(target: Target, counts: Counts) -> Tally:
    tally, unsampled = count_trials(target, counts), counts[Trial.UNSAMPLED].total()
    return replace(tally, may_fail=tally.may_fail + unsampled, may_pass=tally.may_pass + unsampled)


def count_trials(target: Target | BudgetTarget, counts: Counts) -> Tally:
    """What `failures_and_trials` finds image by image, from counts by class."""
    if isinstance(target, BudgetTarget):
        referred = counts[Trial.REFERRED].total()
        return Tally(referred, referred + counts[Trial.ACCEPTED].total())
    right, wrong, missed = (counts[m] for m in (Trial.AUDIT_RIGHT, Trial.AUDIT_WRONG, Trial.MISSED))
    unknown = counts[Trial.AUDIT_OPEN] + counts[Trial.AUDIT_DELETED]
    label, all_unknown = target.label, unknown.total()
    if label is None:
        return Tally(wrong.total(), wrong.total() + right.total(), all_unknown, all_unknown)
    # Audits deleted under schema 0001 have no class, and may have had any.
    as_label, as_other = unknown[label] + unknown[""], all_unknown - unknown[label]
    match target.kind:
        case "error":
            return Tally(wrong[label], wrong[label] + right[label], as_label, as_label)
        case "missed":
            referrals = (counts[Trial.REFERRAL_OPEN] + counts[Trial.REFERRAL_DELETED]).total()
            return Tally(missed[label], counts[Trial.TRUE][label], as_other, as_label + referrals)
        case "false_negative":
            return Tally(missed[label], missed[label] + right[label], as_other, as_label)
        case "false_positive":
            negatives = right.total() + wrong.total() - right[label] - missed[label]
            return Tally(wrong[label], negatives, as_label, as_other)


def _open(target: Target | BudgetTarget, counts: Counts) -> int:
    audits = counts[Trial.AUDIT_OPEN]
    if target.kind == "referred":
        return 0
    if target.kind == "error" and target.label is not None:
        return audits[target.label]
    return audits.total() + (counts[Trial.REFERRAL_OPEN].total() if target.kind == "missed" else 0)
