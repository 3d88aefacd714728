"""A model with two classes as a screening test, from the reviewed cases of the random sample."""

import numpy as np
from sqlalchemy import Connection, select

from demur.core.arrays import Flags, Indices
from demur.core.assessment import Target, TargetKind
from demur.core.decision import failures_and_trials
from demur.core.stats import referral_curve, roc
from demur.monitor.ledger.streams import Stream
from demur.monitor.ledger.tables import SAMPLED, ledger
from demur.monitor.schemas import ReferralCurve, Roc, ScreeningFigures, ScreeningStats, Share
from demur.monitor.shares import share

# The curves need each image's own numbers. This keeps a request quick however many there are.
MOST_IMAGES = 5_000


def screening(
    connection: Connection, stream: Stream, since: int, waiting: int
) -> ScreeningStats | None:
    if len(stream.labels) != 2 or not stream.open_task().picks_one_label:
        return None
    column, numbers = ledger.c, {label: number for number, label in enumerate(stream.labels)}
    query = (
        select(column.probability, column.score, ~column.referred, column.predicted, column.truth)
        .where(SAMPLED, column.stream_id == stream.id, column.at >= since)
        .where(column.probability.is_not(None), column.truth.in_(stream.labels))
        .order_by(column.at.desc(), column.lottery.desc())
        .limit(MOST_IMAGES)
    )
    rows = np.array(
        [
            (probability, score, accepted, numbers[answer], numbers[truth])
            for probability, score, accepted, answer, truth in connection.execute(query)
        ],
        dtype=np.float64,
    )
    second, scores, *whole_numbers = rows.reshape(-1, 5).T
    was_accepted, answers, truths = np.array(whole_numbers, dtype=np.int64)

    task, label = stream.open_task(), _positive_class(stream, truths)
    number = stream.classes.index(label)
    probability, positive = second if number else 1 - second, truths == number
    likelier = (second > 0.5).astype(np.int64)

    def figures(counted: Flags, given: Indices) -> ScreeningFigures:
        def rate(kind: TargetKind, about: str) -> Share:
            """One minus the rate that such a target would limit."""
            target = Target(kind=kind, label=about, max=0.5)
            failed, tried = failures_and_trials(
                target, task, counted, task.is_wrong(given, truths), given, truths
            )
            return share(int((tried & ~failed).sum()), int(tried.sum()))

        return ScreeningFigures(
            images=int(counted.sum()),
            sensitivity=rate("false_negative", label),
            specificity=rate("false_positive", label),
            ppv=rate("error", label),
            npv=rate("error", stream.classes[1 - number]),
            roc=Roc(**vars(roc(probability[counted], positive[counted]))),
        )

    curve = referral_curve(probability, positive, task.is_wrong(likelier, truths), scores)
    return ScreeningStats(
        positive=label,
        open=waiting,
        without_referral=figures(np.ones(len(truths), dtype=bool), likelier),
        with_referral=figures(was_accepted == 1, answers),
        by_share_referred=ReferralCurve(**vars(curve)),
    )


def _positive_class(stream: Stream, truths: Indices) -> str:
    """As in a report: the class that the policy screens for, or first names, or else the rarer."""
    if stream.screening:
        return stream.screening.label
    first, second = stream.classes
    share_of_first = float(np.mean(truths == 0)) if len(truths) else 1
    promise = stream.guarantee or stream.budget
    if promise and promise.prevalence:
        share_of_first = promise.prevalence.get(first) or 1 - promise.prevalence[second]
    rarer = first if share_of_first < 0.5 else second
    return next((target.label for target in stream.targets if target.label), rarer)
