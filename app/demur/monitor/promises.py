"""Comparing what the audits found with what a policy promised."""

from collections import Counter
from collections.abc import Mapping

from demur.monitor.tallies import Daily
from demur.schemas.assessment import Target
from demur.schemas.monitoring import Agreement, Audits, Promise, Share
from demur.stats.binomial import exact_interval

# For each measure, its count by class.
Counts = Mapping[str, Counter[str]]


def share(count: int, of: int) -> Share:
    low, high = exact_interval(count, of)
    return Share(count=count, of=of, rate=count / of if of else None, low=low, high=high)


def _amount(counts: Counts, measure: Daily, label: str | None = None) -> int:
    return counts[measure].total() if label is None else counts[measure][label]


def _error(counts: Counts, label: str | None = None) -> Share:
    wrong = _amount(counts, Daily.AUDIT_WRONG, label)
    return share(wrong, wrong + _amount(counts, Daily.AUDIT_RIGHT, label))


def audits(counts: Counts) -> Audits:
    return Audits(
        error=_error(counts),
        open=_amount(counts, Daily.AUDIT_OPEN),
        disputed=_amount(counts, Daily.AUDIT_DISPUTED),
        overturned=_amount(counts, Daily.AUDIT_OVERTURNED),
        unusable=_amount(counts, Daily.AUDIT_UNUSABLE),
    )


def promise(target: Target, counts: Counts) -> Promise:
    label = target.label
    if target.kind == "error":
        observed = _error(counts, label)
        waiting = could_fail = _amount(counts, Daily.AUDIT_OPEN, label)
    else:
        # A share of a true class needs the referred images too, at the same rate as the audits.
        missed = _amount(counts, Daily.SAMPLE_MISSED, label)
        observed = share(missed, _amount(counts, Daily.SAMPLE_TRUE, label))
        waiting = _amount(counts, Daily.SAMPLE_OPEN)
        could_fail = _amount(counts, Daily.AUDIT_OPEN) - _amount(counts, Daily.AUDIT_OPEN, label)
    # Reviewers may leave the hard cases for last, so the open ones are not assumed to be typical.
    at_worst = exact_interval(observed.count + could_fail, observed.of + could_fail)[1]
    at_best = exact_interval(observed.count, observed.of + waiting)[0]
    return Promise(
        target=target,
        observed=observed,
        open=waiting,
        status="kept"
        if at_worst <= target.max
        else ("broken" if at_best > target.max else "undecided"),
    )


def agreement(classes: tuple[str, ...], counts: Counts) -> list[Agreement]:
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
