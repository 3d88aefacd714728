"""Counts that promises can be judged on at any time, with disputed audits waiting in every count.

Under 0001 a disputed audit counted by its first verdict, promises were judged image by image from
the daily tallies, and an audit that was deleted without a verdict left no trace of its own.
"""

import hashlib
import json
from collections import Counter, defaultdict
from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"

ID = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")
HOUR, DAY = 3_600, 86_400
# Daily tallies that become trials, with their new names. The last three leave the tallies.
TRIAL_NAMES = {
    "accepted": "accepted",
    "referred": "referred",
    "audit_right": "audit_right",
    "audit_wrong": "audit_wrong",
    "audit_open": "audit_open",
    "audit_disputed": "audit_open",
    "sample_open": "referral_open",
    "sample_true": "true",
    "sample_missed": "missed",
}
MOVED = ("sample_open", "sample_true", "sample_missed")

Amounts = Counter[tuple[Any, ...]]


def upgrade() -> None:
    _create_tables()
    _prepare_for_learning()
    _prepare_for_every_task()
    connection, tables = op.get_bind(), sa.MetaData()
    names = ["streams", "cases", "tallies", "group_tallies", "originals"]
    names += ["trials", "stream_groups", "sample_scores"]
    migration = _Migration(connection, {name: _reflect(name, tables) for name in names})
    migration.make_disputed_audits_wait()
    for stream in connection.execute(sa.select(migration.streams)).all():
        if (stream.description.get("evidence") or {}).get("unit") == "group":
            migration.count_by_group(stream)
        else:
            migration.count_by_image(stream)
        migration.count_deleted(stream)
        if len(stream.description["classes"]) == 2:
            migration.copy_sample_scores(stream)
    migration.store_trials()


def _reflect(name: str, tables: sa.MetaData) -> sa.Table:
    """Its columns as they are at this revision, whatever later ones add."""
    columns = sa.inspect(op.get_bind()).get_columns(name)
    return sa.Table(name, tables, *(sa.Column(each["name"], each["type"]) for each in columns))


def _create_tables() -> None:
    op.create_table(
        "trials",
        sa.Column("period", sa.BigInteger(), nullable=False),
        sa.Column("stream_id", ID, nullable=False),
        sa.Column("spare", sa.Boolean(), nullable=False),
        sa.Column("measure", ID, nullable=False),
        sa.Column("label", ID, nullable=False),
        sa.Column("amount", sa.BigInteger(), nullable=False),
        sa.PrimaryKeyConstraint("period", "stream_id", "spare", "measure", "label"),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "stream_groups",
        sa.Column("stream_id", ID, nullable=False),
        sa.Column("group_name", ID, nullable=False),
        sa.Column("first_at", sa.Double(), nullable=False),
        sa.Column("first_image", sa.Text(), nullable=False),
        sa.Column("images", sa.BigInteger(), nullable=False),
        sa.Column("lottery", sa.Double(), nullable=False),
        sa.Column("audit_rate", sa.Double(), nullable=False),
        sa.Column("referred", sa.Boolean(), nullable=True),
        sa.Column("case_id", ID, nullable=True),
        sa.Column("measures", sa.JSON(), nullable=False),
        sa.PrimaryKeyConstraint("stream_id", "group_name"),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "sample_scores",
        sa.Column("stream_id", ID, nullable=False),
        sa.Column("period", sa.BigInteger(), nullable=False),
        sa.Column("lottery", sa.Double(), nullable=False),
        sa.Column("probability", sa.Double(), nullable=False),
        sa.Column("score", sa.Double(), nullable=True),
        sa.Column("accepted", sa.Boolean(), nullable=False),
        sa.Column("answer", sa.Integer(), nullable=False),
        sa.Column("truth", sa.Integer(), nullable=False),
        sa.PrimaryKeyConstraint("stream_id", "period", "lottery"),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "shadow_answers",
        sa.Column("case_id", ID, sa.ForeignKey("cases.id", ondelete="CASCADE"), nullable=False),
        sa.Column("trial", ID, nullable=False),
        sa.Column("accepted", sa.Boolean(), nullable=False),
        sa.Column("alike", sa.Boolean(), nullable=False),
        sa.Column("judged_revision", sa.Integer(), nullable=False),
        sa.Column("wrong", sa.Boolean(), nullable=True),
        sa.Column("answer", sa.Text(), nullable=True),
        sa.PrimaryKeyConstraint("case_id", "trial"),
    )
    op.create_index("stream_groups_by_age", "stream_groups", ["stream_id", "first_at"])
    held = sa.text("held_by IS NOT NULL")
    op.create_index(
        "cases_by_holder", "cases", ["held_by"], sqlite_where=held, postgresql_where=held
    )


def _prepare_for_learning() -> None:
    def index(name: str, table: str, columns: list[Any], where: str) -> None:
        only = sa.text(where)
        op.create_index(name, table, columns, sqlite_where=only, postgresql_where=only)

    op.add_column("cases", sa.Column("worth", sa.Double()))
    op.execute("UPDATE cases SET worth = doubt WHERE lottery >= audit_rate OR lottery >= 0.5")
    pending = "state <> 'closed' AND worth IS"
    index("cases_kept_apart", "cases", ["lottery"], f"{pending} NULL")
    index("cases_that_teach", "cases", [sa.text("worth DESC"), "lottery"], f"{pending} NOT NULL")
    op.create_table(
        "added_classes",
        sa.Column("model", ID, primary_key=True),
        sa.Column("name", ID, primary_key=True),
    )
    texts = ("predicted", "reference", "group_name", "outcome", "label")
    op.create_table(
        "answers",
        sa.Column("id", ID, primary_key=True),
        sa.Column("stream_id", ID, nullable=False),
        sa.Column("at", sa.Double(), nullable=False),
        sa.Column("case_id", ID),
        *(sa.Column(name, sa.Text()) for name in texts),
        sa.Column("value", sa.Double()),
        sa.Column("mask_sha256", sa.Text()),
        sa.Column("agrees", sa.Boolean()),
        sa.Column("answer", sa.Text()),
    )
    op.create_index("answers_by_age", "answers", ["at"])
    index("answers_by_reference", "answers", ["reference"], "reference IS NOT NULL")


def _prepare_for_every_task() -> None:
    for table in ("cases", "history"):
        op.add_column(table, sa.Column("value", sa.Double()))
        op.add_column(table, sa.Column("mask_sha256", sa.Text()))
        agrees: sa.Column[bool] = sa.Column(
            "agrees", sa.Boolean(), nullable=False, server_default=sa.false()
        )
        op.add_column(table, agrees)
    op.execute("UPDATE cases SET agrees = TRUE WHERE label = predicted")
    predicted = "SELECT predicted FROM cases WHERE cases.id = history.case_id"
    op.execute(f"UPDATE history SET agrees = TRUE WHERE label = ({predicted})")
    op.create_table(
        "attachments",
        sa.Column("case_id", ID, sa.ForeignKey("cases.id", ondelete="CASCADE"), primary_key=True),
        sa.Column("name", ID, primary_key=True),
        sa.Column("content", sa.Text(), nullable=False),
    )


class _Migration:
    def __init__(self, connection: sa.Connection, tables: dict[str, sa.Table]) -> None:
        self.connection, self.tables = connection, tables
        self.streams, self.cases = tables["streams"], tables["cases"]
        self.tallies, self.group_tallies = tables["tallies"], tables["group_tallies"]
        # By day, stream, spare, measure and label.
        self.trials: Amounts = Counter()

    def make_disputed_audits_wait(self) -> None:
        tallies: Amounts = Counter()
        groups: Amounts = Counter()
        disputed = sa.select(self.cases).where(self.cases.c.state == "disputed")
        for case in self.connection.execute(disputed).all():
            day, hour = _day(case.created_at), int(case.decided_at // HOUR) * HOUR
            counted_as = "audit_unusable" if case.outcome == "unusable" else "audit_wrong"
            tallies[day, case.stream_id, counted_as, case.predicted] -= 1
            tallies[hour, case.stream_id, "backlog_change", ""] += 1
            if case.label is not None:
                tallies[day, case.stream_id, "sample_true", case.label] -= 1
                tallies[day, case.stream_id, "sample_missed", case.label] -= 1
            if case.group_name is not None:
                verdict = (case.outcome, "") if case.label is None else ("reviewed", case.label)
                groups[case.group_name, case.model, *verdict] -= 1
                groups[case.group_name, case.model, "accepted", case.predicted] += 1
                groups[case.group_name, case.model, "open_audits", ""] += 1
        self._add(self.tallies, tallies)
        latest = self.connection.scalar(sa.select(sa.func.max(self.group_tallies.c.changed_at)))
        self._add(self.group_tallies, groups, changed_at=latest)

    def count_by_image(self, stream: Any) -> None:
        """From the tallies, which also hold the cases that have been removed."""
        for row in self._tallies(stream, *TRIAL_NAMES):
            day = _day(row.period)
            self.trials[day, stream.id, False, TRIAL_NAMES[row.measure], row.label] += row.amount
            if row.measure == "audit_open":
                # `sample_open` counted the open audits as well as the open referrals.
                self.trials[day, stream.id, False, "referral_open", row.label] -= row.amount

    def count_by_group(self, stream: Any) -> None:
        """From the cases, since the tallies do not say which group they counted."""
        cases, drift = self.cases, stream.drift or {}
        lowest: dict[str, Any] = {}
        first_at: dict[str, float] = {}
        ungrouped = 0
        query = sa.select(cases).where(cases.c.stream_id == stream.id).order_by(cases.c.id)
        for case in self.connection.execute(query.execution_options(yield_per=1_000)):
            if (name := case.group_name) is not None:
                first_at.setdefault(name, case.created_at)
                if name not in lowest or case.lottery < lowest[name].lottery:
                    lowest[name] = case
            elif case.lottery < case.audit_rate:
                ungrouped += 1
                for measure in _measures(case):
                    self.trials[_day(case.created_at), stream.id, False, *measure] += 1

        rows = []
        for name, images, changed_at in self._group_sizes(stream.model):
            digest = hashlib.sha256(name.encode()).hexdigest()[:12]
            if name in lowest or digest in drift.get("recent_groups", ()):
                at = first_at.get(name, changed_at)
                rows.append(self._count_group(stream.id, name, int(images), at, lowest.get(name)))
        if rows:
            self.connection.execute(sa.insert(self.tables["stream_groups"]), rows)
        # The drift detector counted the units, of which no more is known about the rest.
        others = drift.get("images", 0) - len(rows) - ungrouped
        for row in self._tallies(stream, "accepted", "referred")[:1]:
            self.trials[_day(row.period), stream.id, False, "unsampled", ""] += max(0, others)

    def _count_group(
        self, stream_id: str, name: str, images: int, at: float, case: Any
    ) -> dict[str, Any]:
        lottery, rate = (case.lottery, case.audit_rate) if case else (1, 0)
        measures = _measures(case) if lottery < rate else []
        spare = 1 - (1 - lottery) ** images >= rate
        for measure in measures if lottery < rate else [("unsampled", "")]:
            self.trials[_day(at), stream_id, spare, *measure] += 1
        return {
            "stream_id": stream_id,
            "group_name": name,
            "first_at": at,
            "first_image": "",
            "images": images,
            "lottery": lottery,
            "audit_rate": rate,
            "referred": None,
            "case_id": case.id if case else None,
            "measures": measures,
        }

    def count_deleted(self, stream: Any) -> None:
        """Each deleted case of the sample may be an unanswered audit, unless its verdict remains.

        The verdicts of cases that are gone can be told from those that retention removed only on
        days that retention has not reached.
        """
        cases = self.cases
        answered: dict[int, int] = defaultdict(int)
        for row in self._tallies(stream, "audit_right", "audit_wrong", "audit_unusable"):
            answered[row.period] += row.amount
        deleted = self._tallies(stream, "sample_deleted")
        closed = (cases.c.stream_id == stream.id) & cases.c.audit & (cases.c.state == "closed")
        if deleted:
            for created_at in self.connection.scalars(sa.select(cases.c.created_at).where(closed)):
                answered[_day(created_at)] -= 1
        for row in deleted:
            unknown = row.amount - (answered[row.period] if row.period > stream.purged_until else 0)
            self.trials[row.period, stream.id, False, "audit_deleted", ""] += max(0, unknown)

    def copy_sample_scores(self, stream: Any) -> None:
        cases, originals = self.cases, self.tables["originals"]
        classes, rows = stream.description["classes"], []
        query = sa.select(cases, originals.c.assessment).where(
            (originals.c.case_id == cases.c.id) & (cases.c.stream_id == stream.id),
            (cases.c.state == "closed") & (cases.c.outcome == "label"),
            (cases.c.lottery < cases.c.audit_rate) & (cases.c.predicted != ""),
        )
        for case in self.connection.execute(query.execution_options(yield_per=1_000)):
            assessment = json.loads(case.assessment)
            rows.append(
                {
                    "stream_id": stream.id,
                    "period": _day(case.created_at),
                    "lottery": case.lottery,
                    "probability": assessment["probabilities"][classes[1]],
                    "score": assessment["referral"]["value"],
                    "accepted": case.audit,
                    "answer": classes.index(case.predicted),
                    "truth": classes.index(case.label),
                }
            )
        if rows:
            self.connection.execute(sa.insert(self.tables["sample_scores"]), rows)

    def store_trials(self) -> None:
        for (_, *key), amount in list(self.trials.items()):
            self.trials[0, *key] += amount
        names = [column.name for column in self.tables["trials"].c]
        rows = [dict(zip(names, (*key, n), strict=True)) for key, n in self.trials.items() if n]
        if rows:
            self.connection.execute(sa.insert(self.tables["trials"]), rows)
        self.connection.execute(sa.delete(self.tallies).where(self.tallies.c.measure.in_(MOVED)))

    def _tallies(self, stream: Any, *measures: str) -> list[Any]:
        tallies = self.tallies
        query = sa.select(tallies).where(
            tallies.c.stream_id == stream.id, tallies.c.measure.in_(measures)
        )
        return list(self.connection.execute(query.order_by(tallies.c.period)))

    def _group_sizes(self, model: str) -> list[Any]:
        counts = self.group_tallies.c
        query = sa.select(
            counts.group_name, sa.func.sum(counts.amount), sa.func.max(counts.changed_at)
        )
        query = query.where(counts.model == model, counts.measure != "open_audits")
        return list(self.connection.execute(query.group_by(counts.group_name)))

    def _add(self, table: sa.Table, amounts: Amounts, **columns: Any) -> None:
        """The table's first four columns are its key."""
        for key, amount in amounts.items():
            row = dict(zip(table.c.keys()[:4], key, strict=True))
            change = sa.update(table).filter_by(**row).values(amount=table.c.amount + amount)
            if not self.connection.execute(change).rowcount:
                self.connection.execute(sa.insert(table).values(**row, amount=amount, **columns))


def _measures(case: Any) -> list[tuple[str, str]]:
    """What a sampled case counts as. Every case of schema 0001 is a classification."""
    if case.state != "closed":
        return [("audit_open" if case.audit else "referral_open", case.predicted)]
    right, measures = case.label == case.predicted, []
    if case.audit and case.outcome != "unusable":
        measures.append(("audit_right" if right else "audit_wrong", case.predicted))
    if case.label is not None:
        measures.append(("true", case.label))
        if case.audit and not right:
            measures.append(("missed", case.label))
    return measures


def _day(seconds: float) -> int:
    return int(seconds // DAY) * DAY
