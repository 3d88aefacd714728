"""Comparing a challenger with the version in service, case by case.

Each case counts with its first verdict, or a later label, since a second opinion is only sought
against the version in service. The challenger uses its default policy where the caller used the
default, and otherwise the policy of the same name.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from sqlalchemy import Connection, Row, select

from demur.core.stats.status import compare_pairs
from demur.models.schemas import Comparison, PairedCounts
from demur.monitor.ledger.entries import AGREEING
from demur.monitor.ledger.streams import Stream
from demur.review.challenger.trial import MOST_CASES, ChallengerTrial
from demur.review.stored_cases import StoredEntry, read_history, standing
from demur.review.tables import cases, history


@dataclass(frozen=True)
class Pair:
    """Whether each version failed on one case. None if that is not known yet."""

    in_service: bool | None
    challenger: bool | None
    # They gave the same answer, so whatever the truth is, it tells them no further apart.
    alike: bool = False

    @property
    def difference(self) -> tuple[int, int]:
        """The least and the most that the challenger's failure minus the other's can be."""
        if self.alike:
            return 0, 0
        old_least, old_most = _bounds(self.in_service)
        new_least, new_most = _bounds(self.challenger)
        return new_least - old_most, new_most - old_least


def _bounds(failed: bool | None) -> tuple[int, int]:
    return (0, 1) if failed is None else (int(failed), int(failed))


def compare(connection: Connection, trial: ChallengerTrial) -> Comparison:
    streams = trial.streams(connection)
    rows = connection.execute(trial.sample(list(streams)).limit(MOST_CASES)).all()
    followed = first_opinions(connection, [case.case_id for case in rows if not case.referred])
    errors, referrals = [], []
    for case in _independent(list(rows), streams):
        referred = None if case.accepted is None else not case.accepted
        referrals.append(Pair(case.referred, referred))
        first = followed.get(case.case_id)
        if first:
            is_unusable, agrees = first.outcome == "unusable", first.agrees
        else:
            is_unusable, agrees = case.result == "unusable", case.result in AGREEING
        if not is_unusable:
            errors.append(_errors(case, agrees))
    return Comparison(error=count_pairs(errors), workload=count_pairs(referrals))


def count_pairs(pairs: list[Pair]) -> PairedCounts:
    least, most = np.array([pair.difference for pair in pairs], dtype=np.int64).reshape(-1, 2).T
    known = [pair for pair in pairs if None not in (pair.in_service, pair.challenger)]
    return PairedCounts(
        finding=compare_pairs(least, most),
        cases=len(known),
        in_service=sum(pair.in_service is True for pair in known),
        challenger=sum(pair.challenger is True for pair in known),
        waiting=int((least < most).sum()),
    )


def _independent(rows: list[Row[Any]], streams: dict[str, Stream]) -> Iterator[Row[Any]]:
    """Where a policy's promises are about groups, only the first case of each group counts."""
    seen = set()
    for case in rows:
        if case.group_name is not None and streams[case.stream_id].unit == "group":
            if case.group_name in seen:
                continue
            seen.add(case.group_name)
        yield case


def first_opinions(connection: Connection, audits: list[str]) -> dict[str, StoredEntry]:
    """The verdicts that a second opinion followed, which are the ones that count here.

    With one reader, only a verdict against the version in service gets a second opinion. To go by
    that would forgive reviewers' slips for one version and not for the other.
    """
    reviewed_twice = (
        select(history.c.case_id)
        .join_from(history, cases)
        .where(
            history.c.action == "second_opinion",
            history.c.case_id.in_(audits),
            cases.c.readers == 1,
        )
    )
    histories = read_history(connection, connection.scalars(reviewed_twice.distinct()).all())
    return {
        case_id: first
        for case_id, entries in histories.items()
        for first, second in pairwise(standing(entries))
        if second.action == "second_opinion" and not second.final
    }


def _errors(case: Row[Any], agrees: bool) -> Pair:
    """Only an accepted image can be an error."""
    served: bool | None = False
    if not case.referred:
        served = None if case.result is None else not agrees
    if case.accepted is None:
        return Pair(served, None)
    judged = case.wrong if case.judged_revision == case.revision else None
    return Pair(served, case.accepted and judged, case.alike)
