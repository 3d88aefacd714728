"""What people's work takes and what a policy costs in use, from the running counts."""

import time
from collections import Counter
from collections.abc import Collection

from sqlalchemy import Connection

from demur.core.costs import Errors, Prices, add_up
from demur.monitor.ledger.counts import DAY, HOUR, Counts, first_hours, read_counts
from demur.monitor.ledger.measures import IMAGES, Measure
from demur.monitor.schemas import Workload

FEWEST_TIMED = 5
# A verdict that took more doublings of the median's time than these was a break, and no work.
LONGEST_DOUBLINGS = 3


def verdict_seconds(counts: Counts) -> float | None:
    """The mean time a verdict, without those in a tab that was left open."""
    timed = {int(doublings): amount for doublings, amount in counts[Measure.TIMED].items()}
    total = sum(timed.values())
    if total < FEWEST_TIMED:
        return None
    median = min(n for n in timed if 2 * sum(timed[m] for m in timed if m <= n) >= total)
    kept = [doublings for doublings in timed if doublings <= median + LONGEST_DOUBLINGS]
    milliseconds = sum(counts[Measure.TIMED_MS][str(doublings)] for doublings in kept)
    return milliseconds / 1_000 / sum(timed[doublings] for doublings in kept)


def days_since(first_hour: float | None) -> float:
    """At least one, since an hour's work says nothing of a day's."""
    return 1 if first_hour is None else max(1, (time.time() - first_hour) / DAY)


def hours_for_all(connection: Connection, stream_ids: Collection[str], since: int) -> float | None:
    """The reviewer hours a day that one look at each image of these streams would take."""
    measures = (*IMAGES, Measure.TIMED, Measure.TIMED_MS)
    by_stream = read_counts(connection, stream_ids, since=since, measures=measures)
    counts = sum(by_stream.values(), Counts())
    seconds = verdict_seconds(counts)
    days = days_since(min(first_hours(connection, stream_ids, since).values(), default=None))
    return None if seconds is None else counts.total(*IMAGES) / days * seconds / HOUR


def workload(
    counts: Counts, days: float, seconds: float | None, readers: int, prices: Prices | None
) -> Workload:
    """Of one stream. A case counts when it arises, so that a backlog hides no work."""
    images, cases = counts.total(*IMAGES), counts.total(Measure.REFERRED, Measure.AUDITED)
    looks = cases * readers
    hours = None if seconds is None else looks * seconds / HOUR / days
    found = Workload(looks=looks, verdict_seconds=seconds, hours_a_day=hours)
    alone = counts.total(Measure.ACCEPTED)
    checked = counts[Measure.FOUND_RIGHT] + counts[Measure.FOUND_WRONG]
    if prices is None or not images or (alone and not checked):
        return found

    # An audit stands for 1 / its chance of the answers, scaled so that they stand for all of them.
    scale = alone / (sum(amount / float(chance) for chance, amount in checked.items()) or 1)
    accepted: dict[str, float] = {}
    for label, amount in counts[Measure.ALONE_LACKING].items():
        chance, _, lacking = label.partition(" ")
        accepted[lacking] = accepted.get(lacking, 0) + scale * amount / float(chance)
    prices = prices.model_copy(update={"readers": readers})
    costs = add_up(prices, images, cases, accepted, _referred_errors(counts))
    heaviest = scale / min(map(float, checked), default=1)
    is_rough = 0 < costs.saved_against_everything < 1_000 * heaviest * prices.dearest / images
    return found.model_copy(update={"costs": costs, "is_rough": is_rough})


def _referred_errors(counts: Counts) -> Errors | None:
    """The referrals that have a verdict stand for all."""
    referred, wrong = counts.total(Measure.REFERRED), counts.total(Measure.REFERRAL_WRONG)
    judged = wrong + counts.total(Measure.REFERRAL_RIGHT)
    if not judged:
        return None if referred else {}
    errors = Counter(counts[Measure.REFERRAL_LACKING])
    # Releases 1 and 2 did not count what an answer lacked.
    errors[""] += wrong - errors.total()
    return {lacking: amount * referred / judged for lacking, amount in errors.items()}
