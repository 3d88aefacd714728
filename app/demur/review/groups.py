"""Finding groups, and reading their counts."""

from collections import Counter, defaultdict

from sqlalchemy import Connection, select

from demur.errors import NotFoundError
from demur.review.tables import group_tallies as tallies
from demur.schemas.cases import Group


def read_group(connection: Connection, name: str, model: str | None = None) -> Group:
    query = select(tallies).where(tallies.c.group_name == name, tallies.c.amount != 0)
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for row in connection.execute(query.where(tallies.c.model == model) if model else query):
        counts[row.measure][row.label] += row.amount
    if not counts:
        raise NotFoundError("No image has been sent with that group.", code="unknown_group")
    without_class = {
        by_whom: counts[by_whom].pop("")
        for by_whom in ("accepted", "reviewed")
        if "" in counts[by_whom]
    }
    by_class = counts["accepted"] + counts["reviewed"]
    others = {
        measure: counts[measure].total()
        for measure in ("none_of_these", "unusable", "open", "deleted")
    }
    return Group(
        name=name,
        images=by_class.total() + sum(without_class.values()) + sum(others.values()),
        counts=dict(by_class.most_common()),
        accepted=counts["accepted"],
        reviewed=counts["reviewed"],
        open_audits=counts["open_audits"].total(),
        without_class=without_class,
        **others,
    )


def models_of(connection: Connection, name: str) -> list[str]:
    """The models that saw the group. There are none if no group has this name."""
    query = select(tallies.c.model).where(tallies.c.group_name == name, tallies.c.amount != 0)
    return sorted(connection.scalars(query.distinct()))


def find_names(connection: Connection, text: str, limit: int) -> list[str]:
    """The group with exactly this name, or else those whose names contain it, in any case."""
    for name in (text, text.strip()):
        if models_of(connection, name):
            return [name]
    names = tallies.c.group_name
    query = select(names).where(names.icontains(text.strip(), autoescape=True)).distinct()
    return list(connection.scalars(query.order_by(names).limit(limit)))
