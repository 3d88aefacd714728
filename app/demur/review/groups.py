"""Finding groups, and reading their counts."""

from collections import Counter

from sqlalchemy import Connection, func, select

from demur.core.errors import NotFoundError
from demur.monitor.ledger.counts import GROUP_PREFIX, Counts, group_part, is_group_part, read_counts
from demur.monitor.ledger.measures import GroupMeasure
from demur.monitor.ledger.streams import stream_ids_of
from demur.monitor.ledger.tables import counts, streams
from demur.review.schemas import Group


def read_group(
    connection: Connection, name: str, model: str | None = None, *, blind: bool = False
) -> Group:
    """With `blind`, an open audit is shown like any open case, and not under the model's class."""
    stream_ids = stream_ids_of(connection, model) if model else None
    by_stream = read_counts(connection, stream_ids, since=0, part=group_part(name))
    if not by_stream:
        raise NotFoundError("No image has been sent with that group.", code="unknown_group")
    found = sum(by_stream.values(), Counts())
    if blind:
        audits = found.pop(GroupMeasure.OPEN_AUDITS, Counter())
        found[GroupMeasure.ACCEPTED].subtract(audits)
        found[GroupMeasure.OPEN][""] += audits.total()
    # Adding up drops what has come to 0.
    accepted, reviewed = +found[GroupMeasure.ACCEPTED], +found[GroupMeasure.REVIEWED]
    without_class = {"accepted": accepted.pop("", 0), "reviewed": reviewed.pop("", 0)}
    return Group(
        name=name,
        images=found.total(*set(GroupMeasure) - {GroupMeasure.OPEN_AUDITS}),
        counts=dict((accepted + reviewed).most_common()),
        accepted=accepted,
        reviewed=reviewed,
        without_class={by_whom: amount for by_whom, amount in without_class.items() if amount},
        none_of_these=found.total(GroupMeasure.NONE_OF_THESE),
        unusable=found.total(GroupMeasure.UNUSABLE),
        open=found.total(GroupMeasure.OPEN),
        open_audits=found.total(GroupMeasure.OPEN_AUDITS),
        deleted=found.total(GroupMeasure.DELETED),
    )


def models_of(connection: Connection, name: str) -> list[str]:
    """The models that saw the group. There are none if no group has this name."""
    saw_it = select(counts.c.stream_id).where(counts.c.part == group_part(name))
    query = select(streams.c.model).where(streams.c.id.in_(saw_it))
    return sorted(connection.scalars(query.distinct()))


def find_names(connection: Connection, text: str, limit: int) -> list[str]:
    """The group with exactly this name, or else those whose names contain it, in any case."""
    for name in (text, text.strip()):
        if models_of(connection, name):
            return [name]
    names = func.substr(counts.c.part, len(GROUP_PREFIX) + 1, type_=counts.c.part.type)
    query = select(counts.c.part).where(is_group_part())
    query = query.where(names.icontains(text.strip(), autoescape=True)).distinct()
    parts = connection.scalars(query.order_by(counts.c.part).limit(limit))
    return [part.removeprefix(GROUP_PREFIX) for part in parts]
