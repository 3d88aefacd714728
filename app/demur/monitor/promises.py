"""Comparing what the audits found with what a policy promised."""

import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from sqlalchemy import Connection

from demur.core.assessment import Target
from demur.core.labels import by_class
from demur.core.stats import Judgement, Tally, judge
from demur.monitor.late_labels import LateCounts, read_late_counts
from demur.monitor.ledger.counts import DAY, Counts, Unit, read_counts, start_of
from demur.monitor.ledger.measures import Measure
from demur.monitor.ledger.streams import Stream
from demur.monitor.schemas import Basis, BudgetTarget, CoverageTarget, Promise
from demur.monitor.shares import share

RECENT_DAYS = 30
ABOUT_ACCEPTED = ("error", "false_negative", "false_positive")

AnyTarget = Target | BudgetTarget | CoverageTarget


@dataclass(frozen=True)
class Sample:
    all_time: Counts
    recent: Counts
    chosen_period: Counts

    def __add__(self, other: "Sample") -> "Sample":
        return Sample(
            self.all_time + other.all_time,
            self.recent + other.recent,
            self.chosen_period + other.chosen_period,
        )


@dataclass(frozen=True)
class Samples:
    """A stream's counts, by the unit that its promises are about."""

    every_unit: Sample
    without_surplus_groups: Sample
    late_labels: LateCounts | None = None


def first_of_days(days: int) -> int:
    """The start of a period of whole days that ends with today."""
    return start_of(time.time(), DAY) - (days - 1) * DAY


def read_samples(connection: Connection, stream: Stream, days: int = RECENT_DAYS) -> Samples:
    def read(unit: Unit) -> Sample:
        spans = (None, first_of_days(RECENT_DAYS), first_of_days(days))
        found = {
            since: read_counts(connection, [stream.id], since=since, unit=unit)[stream.id]
            for since in set(spans)
        }
        return Sample(*(found[since] for since in spans))

    if stream.unit == "group":
        drawn = read(Unit.GROUP)
        return Samples(drawn + read(Unit.SURPLUS_GROUP), drawn)
    images = read(Unit.IMAGE)
    return Samples(images, images, read_late_counts(connection, stream.id, images.all_time))


def promises(stream: Stream, samples: Samples) -> list[Promise]:
    """The status rests on all of a stream's trials; only `observed` is for the chosen period."""
    targets: list[AnyTarget] = [*stream.targets]
    # The counts of referrals are of all classes together.
    if stream.budget and not stream.budget.only_class:
        targets.append(BudgetTarget(kind="referred", label=None, max=stream.budget.max_referred))
    return [_promise(target, stream, samples, len(targets)) for target in targets]


def coverage(stream: Stream, samples: Samples) -> Promise | None:
    """Of the policy's prediction sets or intervals. It is judged with a risk of its own."""
    if stream.coverage is None:
        return None
    target = CoverageTarget(kind="uncovered", label=None, max=round(1 - stream.coverage, 12))
    return _promise(target, stream, samples, 1)


def broken_limits(connection: Connection, streams: Sequence[Stream]) -> list[tuple[Stream, str]]:
    """Those streams that break a limit on error, each with a sentence that says how."""
    found = []
    for stream in streams:
        for promise in promises(stream, read_samples(connection, stream)) if stream.targets else ():
            if promise.status == "broken" and isinstance(promise.target, Target):
                basis = promise.basis
                sentence = (
                    f"{basis.count:,} of {basis.of:,} checks went against the promise that "
                    f"{promise.target.describe()}."
                )
                found.append((stream, sentence))
    return found


def _promise(target: AnyTarget, stream: Stream, samples: Samples, judged_together: int) -> Promise:
    judgement, recent_only = _judge(target, stream, samples, judged_together)
    tally, counts = judgement.tally, samples.every_unit.chosen_period
    observed = count_trials(target, counts, as_observed=True)
    return Promise(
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


def _judge(
    target: AnyTarget, stream: Stream, samples: Samples, judged_together: int
) -> tuple[Judgement, bool]:
    """The judgement, and whether it rests on the recent trials alone."""
    every, fair = samples.every_unit, samples.without_surplus_groups
    if stream.unit == "image" or isinstance(target, BudgetTarget):
        ways = [(count_trials(target, every.all_time), count_trials(target, every.recent))]
    else:
        # The first way settles soon if groups are large, and the second works for any sizes.
        ways = [
            (_with_unsampled(target, every.all_time), _with_unsampled(target, every.recent)),
            (count_trials(target, fair.all_time), count_trials(target, fair.recent)),
        ]
    late = samples.late_labels
    if late and late.fair_days and target.kind in ABOUT_ACCEPTED:
        all_time = every.all_time + late.as_audits(0)
        recent = every.recent + late.as_audits(first_of_days(RECENT_DAYS))
        ways.append((count_trials(target, all_time), count_trials(target, recent)))
    found = []
    for all_trials, recent_trials in ways:
        judgement = judge(all_trials, target.max, judged_together * len(ways), recent_trials)
        found.append((judgement, judgement.tally is recent_trials))
    return min(found, key=_precedence)


def _precedence(found: tuple[Judgement, bool]) -> tuple[bool, bool, bool, float]:
    judgement, recent_only = found
    status = judgement.status
    return status != "broken", not recent_only, status != "kept", judgement.high - judgement.low


def _with_unsampled(target: AnyTarget, counts: Counts) -> Tally:
    tally, unsampled = count_trials(target, counts), counts.total(Measure.UNSAMPLED)
    return replace(tally, may_fail=tally.may_fail + unsampled, may_pass=tally.may_pass + unsampled)


def count_trials(target: AnyTarget, counts: Counts, *, as_observed: bool = False) -> Tally:
    """What `failures_and_trials` finds image by image, from counts by class.

    An agreement that confirms nothing is unknown, unless the counts are wanted `as_observed`.
    """
    if isinstance(target, BudgetTarget):
        referred = counts.total(Measure.POLICY_REFERRED)
        return Tally(referred, referred + counts.total(Measure.POLICY_ACCEPTED))
    referrals = counts.total(Measure.REFERRAL_OPEN, Measure.REFERRAL_DELETED)
    if isinstance(target, CoverageTarget):
        waiting = referrals + counts.total(Measure.AUDIT_OPEN, Measure.AUDIT_DELETED)
        judged = counts.total(Measure.COVERED, Measure.UNCOVERED)
        return Tally(counts.total(Measure.UNCOVERED), judged, waiting, waiting)
    unconfirmed = Counter[str]()
    if not as_observed:
        unconfirmed = counts[Measure.AUDIT_PROMPTED] + counts[Measure.AUDIT_CONTESTED]
    right = counts[Measure.AUDIT_RIGHT] - unconfirmed
    wrong, missed = counts[Measure.AUDIT_WRONG], counts[Measure.MISSED]
    unanswered = counts[Measure.AUDIT_OPEN] + counts[Measure.AUDIT_DELETED]
    unknown = unanswered + counts[Measure.AUDIT_UNUSABLE] + unconfirmed
    label, all_unknown = target.label, unknown.total()
    if label is None:
        return Tally(wrong.total(), wrong.total() + right.total(), all_unknown, all_unknown)
    partly_right, judged = counts[Measure.AUDIT_PARTLY_RIGHT][label], right.total() + wrong.total()
    found, imagined = by_class(right)[label] + partly_right, by_class(wrong)[label] - partly_right
    # An unknown one that has no class may have had any.
    said = by_class(unknown)[label]
    as_label, as_other = said + unknown[""], all_unknown - said
    match target.kind:
        case "error":
            return Tally(imagined, imagined + found, as_label, as_label)
        case "missed":
            true = counts[Measure.TRUE][label] - by_class(unconfirmed)[label]
            return Tally(missed[label], true, as_other, as_label + referrals)
        case "false_negative":
            return Tally(missed[label], missed[label] + found, as_other, as_label)
        case "false_positive":
            return Tally(imagined, judged - found - missed[label], as_label, as_other)


def _open(target: AnyTarget, counts: Counts) -> int:
    audits = counts[Measure.AUDIT_OPEN] + counts[Measure.AUDIT_DISPUTED]
    if target.kind == "referred":
        return 0
    if target.kind == "error" and target.label is not None:
        return by_class(audits)[target.label]
    has_referrals = target.kind in ("missed", "uncovered")
    return audits.total() + (counts.total(Measure.REFERRAL_OPEN) if has_referrals else 0)
