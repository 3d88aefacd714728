"""One ledger and one table of counts, one form of truth, holds, and the log of events.

`cases` gets a new name, so that a replica of an earlier release can neither store a case nor pass
its check of the database. Later releases check the revision themselves.
"""

import json
from collections import Counter
from collections.abc import Iterator
from typing import Any

import sqlalchemy as sa
from alembic import op

from demur.storage.migrations import readers, sites, studies, the_record, timing

revision = "0003"
down_revision = "0002"

ID = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")
HOUR, DAY = 3_600, 86_400
ROWS_AT_ONCE = 5_000
# For a policy that goes by image, these were counted only among the trials.
ONLY_IN_TRIALS = (
    *("accepted", "referred", "audit_deleted"),
    *("referral_open", "referral_deleted", "true", "missed"),
)
RENAMED_TRIALS = {"accepted": "policy_accepted", "referred": "policy_referred"}

# Whether the verdict that holds came from someone who had seen the model's answer.
SEEN = """EXISTS (
    SELECT 1 FROM history WHERE history.case_id = c.id AND history.opinion_seen
    AND history.revision = (
        SELECT max(revision) FROM history WHERE history.case_id = c.id AND action <> 'undo'
    )
)"""
ENTER_CASES = f"""
    INSERT INTO ledger (
        id, stream_id, model, at, referred, held, lottery, audit_rate, sample_rate, kept_apart,
        predicted, reference, group_name, case_id, state, outcome, truth, result
    )
    SELECT coalesce(a.id, c.id), c.stream_id, c.model, c.created_at, NOT c.audit, FALSE, c.lottery,
        CASE WHEN c.stream_id IN (
            SELECT stream_id FROM tallies WHERE measure = 'accepted' AND amount > 0
        ) THEN c.audit_rate ELSE 1 END,
        c.audit_rate, c.worth IS NULL, c.predicted, c.reference, c.group_name, c.id, c.state,
        c.outcome, c.truth,
        CASE
            WHEN c.outcome IS NULL THEN NULL
            WHEN c.outcome = 'unusable' THEN 'unusable'
            WHEN NOT c.agrees THEN 'wrong'
            WHEN c.overturned THEN 'contested'
            WHEN {SEEN} THEN 'prompted'
            ELSE 'right'
        END
    FROM review_cases AS c LEFT JOIN answers AS a ON a.case_id = c.id
"""
ENTER_ANSWERS = """
    INSERT INTO ledger (
        id, stream_id, model, at, referred, held, lottery, audit_rate, sample_rate, kept_apart,
        predicted, reference, group_name, state, outcome, truth, result, answer
    )
    SELECT a.id, a.stream_id, streams.model, a.at, FALSE, FALSE, 1, 0, 0, FALSE,
        coalesce(a.predicted, ''), a.reference, a.group_name,
        CASE WHEN a.outcome IS NULL THEN 'unseen' ELSE 'labelled' END, a.outcome, a.truth,
        CASE
            WHEN a.outcome IS NULL THEN NULL
            WHEN a.outcome = 'unusable' THEN 'unusable'
            WHEN a.agrees THEN 'right'
            ELSE 'wrong'
        END,
        a.answer
    FROM answers AS a JOIN streams ON streams.id = a.stream_id WHERE a.case_id IS NULL
"""


def upgrade() -> None:
    op.rename_table("cases", "review_cases")
    op.rename_table("stream_groups", "group_units")
    op.alter_column("group_units", "audit_rate", new_column_name="sample_rate")
    op.alter_column("group_units", "case_id", new_column_name="entry_id")
    op.add_column("streams", sa.Column("part", sa.Text(), nullable=False, server_default=""))
    _create_ledger()
    _create_others()
    for table, key in (
        ("review_cases", ["id"]),
        ("history", ["case_id", "revision"]),
        ("answers", ["id"]),
    ):
        _store_truth_in_one_form(table, key)
    op.add_column("history", sa.Column("covered", sa.Boolean()))
    op.add_column(
        "history", sa.Column("final", sa.Boolean(), nullable=False, server_default=sa.false())
    )
    op.create_index("history_by_time", "history", ["at"])
    op.create_index("answers_by_case", "answers", ["case_id"])
    op.execute(ENTER_CASES)
    op.execute(ENTER_ANSWERS)
    _index_ledger()
    entry_of_case = "SELECT id FROM ledger WHERE case_id = group_units.entry_id"
    op.execute(f"UPDATE group_units SET entry_id = ({entry_of_case})")

    counts = _Counts()
    counts.copy_old()
    counts.recount_cases()
    counts.recount_groups()
    counts.store()
    _keep_screening_figures(counts.streams)
    the_record.upgrade()

    for table in ("answers", "sample_scores", "tallies", "trials", "group_tallies"):
        op.drop_table(table)
    for column in ("label", "value", "mask_sha256"):
        op.drop_column("history", column)
    for column in ("label", "value", "mask_sha256", "agrees", "overturned", "audit_rate"):
        op.drop_column("review_cases", column)
    _index("cases_without_class", "review_cases", ["model", "id"], "outcome = 'none_of_these'")
    readers.upgrade()
    studies.upgrade()
    sites.upgrade()
    timing.upgrade()


def _required(name: str, kind: Any) -> sa.Column[Any]:
    return sa.Column(name, kind, nullable=False)


def _index(name: str, table: str, columns: list[str], where: str) -> None:
    only = sa.text(where)
    op.create_index(name, table, columns, sqlite_where=only, postgresql_where=only)


def _create_ledger() -> None:
    op.create_table(
        "ledger",
        sa.Column("id", ID, primary_key=True),
        _required("stream_id", ID),
        _required("model", sa.Text()),
        _required("at", sa.Double()),
        _required("referred", sa.Boolean()),
        _required("held", sa.Boolean()),
        _required("lottery", sa.Double()),
        _required("audit_rate", sa.Double()),
        _required("sample_rate", sa.Double()),
        _required("kept_apart", sa.Boolean()),
        sa.Column("score", sa.Double()),
        sa.Column("probability", sa.Double()),
        _required("predicted", sa.Text()),
        sa.Column("reference", sa.Text()),
        sa.Column("group_name", sa.Text()),
        sa.Column("case_id", ID),
        _required("state", sa.Text()),
        sa.Column("outcome", sa.Text()),
        sa.Column("truth", sa.Text()),
        sa.Column("result", sa.Text()),
        sa.Column("covered", sa.Boolean()),
        sa.Column("reasons", sa.Text()),
        sa.Column("guard", sa.Text()),
        sa.Column("threshold", sa.Double()),
        sa.Column("said", sa.Text()),
        sa.Column("image_hashes", sa.Text()),
        sa.Column("receipt", sa.Text()),
        sa.Column("answer", sa.Text()),
    )
    op.create_table(
        "counts",
        sa.Column("part", ID, primary_key=True),
        sa.Column("period", sa.BigInteger(), primary_key=True),
        *(
            sa.Column(key, ID, primary_key=True)
            for key in ("stream_id", "unit", "measure", "label")
        ),
        _required("amount", sa.BigInteger()),
        sqlite_with_rowid=False,
    )


def _index_ledger() -> None:
    op.create_index("ledger_by_time", "ledger", ["model", "at"])
    _index("ledger_by_case", "ledger", ["case_id"], "case_id IS NOT NULL")
    _index("ledger_by_reference", "ledger", ["reference"], "reference IS NOT NULL")
    _index("ledger_checked", "ledger", ["stream_id", "at"], "lottery < audit_rate")
    _index("ledger_kept_apart", "ledger", ["model", "lottery"], "kept_apart")
    _index("ledger_expiring", "ledger", ["at"], "case_id IS NULL AND lottery >= audit_rate")


def _create_others() -> None:
    op.create_table(
        "events",
        sa.Column("id", ID, primary_key=True),
        _required("at", sa.Double()),
        _required("actor", sa.Text()),
        _required("action", sa.Text()),
        sa.Column("model", sa.Text()),
        _required("details", sa.JSON()),
        _required("unannounced", sa.Boolean()),
    )
    op.create_index("events_by_model", "events", ["model", "action", "at"])
    _index("events_unannounced", "events", ["id"], "unannounced")
    op.create_table(
        "guards",
        sa.Column("model", ID, primary_key=True),
        sa.Column("part", ID, primary_key=True),
        _required("state", sa.JSON()),
    )
    op.create_table(
        "kept_images",
        sa.Column("entry_id", ID, primary_key=True),
        _required("model", sa.Text()),
        _required("at", sa.Double()),
        sa.Column("file_name", sa.Text()),
        _required("assessment", sa.Text()),
        _required("for_review", sa.Text()),
        _required("image", sa.LargeBinary()),
    )
    op.create_index("kept_images_by_age", "kept_images", ["at"])
    op.create_table(
        "known_versions",
        sa.Column("model", ID, primary_key=True),
        _required("began_at", sa.Double()),
        _required("changes", sa.Integer()),
    )


def _rows(sql: str, **values: Any) -> Iterator[Any]:
    query = sa.text(sql).execution_options(yield_per=ROWS_AT_ONCE)
    yield from op.get_bind().execute(query, values)


def _execute_many(sql: str, rows: list[dict[str, Any]]) -> None:
    if rows:
        op.get_bind().execute(sa.text(sql), rows)


def _store_truth_in_one_form(table: str, key: list[str]) -> None:
    op.add_column(table, sa.Column("truth", sa.Text()))
    text = "coalesce(label, mask_sha256)"
    is_sqlite = op.get_bind().dialect.name == "sqlite"
    as_json = f"json_quote({text})" if is_sqlite else f"CAST(to_json({text}) AS text)"
    op.execute(f"UPDATE {table} SET truth = {as_json} WHERE {text} IS NOT NULL")
    # SQLite would write a number with fewer digits than it has.
    numbers = _rows(f"SELECT {', '.join(key)}, value FROM {table} WHERE value IS NOT NULL")
    _execute_many(
        f"UPDATE {table} SET truth = :truth WHERE {' AND '.join(f'{k} = :{k}' for k in key)}",
        [dict(row._mapping, truth=json.dumps(row.value)) for row in numbers],
    )


def _day(seconds: float) -> int:
    return int(seconds // DAY) * DAY


class _Counts:
    """The old counts, which include cases that are gone, corrected for the cases that are here."""

    def __init__(self) -> None:
        described = sa.select(sa.column("id", ID), sa.column("description", sa.JSON()))
        rows = op.get_bind().execute(described.select_from(sa.table("streams")))
        self.streams: dict[str, Any] = {row.id: row.description for row in rows}
        self.by_group = {
            stream_id
            for stream_id, description in self.streams.items()
            if (description.get("evidence") or {}).get("unit") == "group"
        }
        # By part, period, stream, unit, measure and label.
        self.amounts: Counter[tuple[str, int, str, str, str, str]] = Counter()

    def add(self, stream_id: str, unit: str, period: int, measures: Any, amount: int) -> None:
        for measure, label in measures:
            for each in (0, period):
                self.amounts["", each, stream_id, unit, measure, label] += amount

    def copy_old(self) -> None:
        for row in _rows("SELECT * FROM tallies WHERE measure <> 'sample_deleted'"):
            measure = "audit_contested" if row.measure == "audit_overturned" else row.measure
            if measure != "audit_deleted" or row.stream_id in self.by_group:
                self.add(row.stream_id, "image", row.period, [(measure, row.label)], row.amount)
        for row in _rows("SELECT * FROM trials WHERE period <> 0"):
            measures = [(RENAMED_TRIALS.get(row.measure, row.measure), row.label)]
            if row.stream_id in self.by_group:
                unit = "surplus_group" if row.spare else "group"
                self.add(row.stream_id, unit, row.period, measures, row.amount)
            elif row.measure in ONLY_IN_TRIALS:
                self.add(row.stream_id, "image", row.period, measures, row.amount)
        # These were counted by model, and are read by model, so any of its streams will do.
        of_model = {each["model"]["name"]: key for key, each in sorted(self.streams.items())}
        changed = "SELECT max(changed_at) FROM group_tallies WHERE group_name = g.group_name"
        for row in _rows(f"SELECT g.*, ({changed}) AS at FROM group_tallies AS g"):
            place = (f"group:{row.group_name}", int(row.at // HOUR) * HOUR, of_model[row.model])
            if row.measure != "open_audits":
                self.amounts[*place, "image", row.measure, row.label] += row.amount
        waiting = "NOT referred AND group_name IS NOT NULL AND state IN ('open', 'disputed')"
        for row in _rows(f"SELECT * FROM ledger WHERE {waiting}"):
            place = (f"group:{row.group_name}", int(row.at // HOUR) * HOUR, row.stream_id)
            self.amounts[*place, "image", "open_audits", row.predicted] += 1

    def recount_cases(self) -> None:
        alike = """stream_id, referred, kept_apart, predicted, state, outcome, result,
            lottery < sample_rate AS sampled, group_name IS NULL AS is_alone,
            CAST(floor_of_day AS bigint) AS day, class_named"""
        is_sqlite = op.get_bind().dialect.name == "sqlite"
        day = f"CAST(at / {DAY} AS integer)" if is_sqlite else f"floor(at / {DAY})"
        entries = f"""
            SELECT ledger.*, {day} AS floor_of_day, c.label AS class_named
            FROM ledger JOIN review_cases AS c ON c.id = ledger.case_id"""
        numbers = ", ".join(map(str, range(1, 12)))
        for case in _rows(
            f"SELECT {alike}, count(*) AS n FROM ({entries}) AS e GROUP BY {numbers}"
        ):
            stream_id, day_start = case.stream_id, case.day * DAY
            self.add(stream_id, "image", day_start, _as_stored_verdict(case), case.n)
            if not case.sampled:
                continue
            by_group = stream_id in self.by_group
            self.add(stream_id, "image", day_start, _old_by_image(case, by_group), -case.n)
            self.add(stream_id, "image", day_start, _new_measures(case), case.n)
            if by_group and case.is_alone:
                self.add(stream_id, "group", day_start, _old_trials(case), -case.n)
                self.add(stream_id, "group", day_start, _new_measures(case), case.n)

    def recount_groups(self) -> None:
        """Those of a policy that was calibrated by group, through the case that stands for each."""
        query = """
            SELECT g.stream_id, g.group_name, g.first_at, g.images, g.lottery, g.sample_rate,
                e.referred, e.predicted, e.state, e.outcome, e.result, c.label AS class_named
            FROM group_units AS g JOIN ledger AS e ON e.id = g.entry_id
            JOIN review_cases AS c ON c.id = e.case_id WHERE e.lottery < e.sample_rate"""
        updates = []
        for case in _rows(query):
            is_drawn = 1 - (1 - case.lottery) ** case.images < case.sample_rate
            unit, day = "group" if is_drawn else "surplus_group", _day(case.first_at)
            self.add(case.stream_id, unit, day, _old_trials(case), -1)
            self.add(case.stream_id, unit, day, _new_measures(case), 1)
            key = {"stream_id": case.stream_id, "group_name": case.group_name}
            updates.append(key | {"measures": json.dumps(_new_measures(case))})
        measures = (
            ":measures" if op.get_bind().dialect.name == "sqlite" else "CAST(:measures AS json)"
        )
        _execute_many(
            f"UPDATE group_units SET measures = {measures} "
            "WHERE stream_id = :stream_id AND group_name = :group_name",
            updates,
        )

    def store(self) -> None:
        names = ("part", "period", "stream_id", "unit", "measure", "label", "amount")
        _execute_many(
            f"INSERT INTO counts ({', '.join(names)}) VALUES (:{', :'.join(names)})",
            [dict(zip(names, (*key, n), strict=True)) for key, n in self.amounts.items() if n],
        )


def _old_trials(case: Any) -> list[tuple[str, str]]:
    """What revision 0002 counted a sampled case as, towards a promise."""
    if case.state != "closed":
        return [("referral_open" if case.referred else "audit_open", case.predicted)]
    counted = ("audit_right", "audit_wrong", "true", "missed")
    return [each for each in _new_measures(case) if each[0] in counted]


def _old_by_image(case: Any, by_group: bool) -> list[tuple[str, str]]:
    """What `copy_old` has counted a sampled case as."""
    if case.state == "disputed":
        return [("audit_disputed", case.predicted)]
    missing = ("audit_prompted", *(ONLY_IN_TRIALS if by_group else ()))
    return [each for each in _new_measures(case) if each[0] not in missing]


def _new_measures(case: Any) -> list[tuple[str, str]]:
    """What this revision counts a sampled case as."""
    if case.state == "open":
        return [("referral_open" if case.referred else "audit_open", case.predicted)]
    kinds = []
    if not case.referred:
        agrees = case.result in ("prompted", "contested")
        kinds = ["audit_right"] * agrees + [f"audit_{case.result}"]
        kinds += ["audit_disputed"] * (case.state == "disputed")
    measures = [(kind, case.predicted) for kind in kinds]
    if case.class_named is not None:
        measures.append(("true", case.class_named))
        if not case.referred and case.result == "wrong":
            measures.append(("missed", case.class_named))
    return measures


def _as_stored_verdict(case: Any) -> list[tuple[str, str]]:
    if case.outcome == "label":
        return [("kept_apart" if case.kept_apart else "teaching", case.class_named or "")]
    measures = []
    if case.outcome is not None and case.kept_apart:
        measures.append(("kept_apart_without_truth", ""))
    if case.outcome == "none_of_these":
        measures.append(("without_class", ""))
    return measures


def _keep_screening_figures(streams: dict[str, Any]) -> None:
    """A two-class model's sampled scores, from its cases and from the rows that outlast them."""
    for stream_id, stream in streams.items():
        classes = stream["classes"]
        if stream["task"] != "classification" or len(classes) != 2:
            continue
        with_case = _rows(
            "SELECT id, lottery, assessment FROM ledger JOIN originals USING (case_id) "
            "WHERE stream_id = :stream AND lottery < sample_rate",
            stream=stream_id,
        )
        updates, lotteries = [], set()
        for row in with_case:
            reply = json.loads(row.assessment)
            scores = {"probability": reply["probabilities"][classes[1]]}
            updates.append(scores | {"id": row.id, "score": reply["referral"]["value"]})
            lotteries.add(row.lottery)
        _execute_many(
            "UPDATE ledger SET score = :score, probability = :probability WHERE id = :id", updates
        )
        stored = _rows("SELECT * FROM sample_scores WHERE stream_id = :stream", stream=stream_id)
        _execute_many(
            """INSERT INTO ledger (
                id, stream_id, model, at, referred, held, lottery, audit_rate, sample_rate,
                kept_apart, score, probability, predicted, state, outcome, truth, result
            ) VALUES (
                :id, :stream_id, :model, :at, :referred, FALSE, 0, 1, 1,
                FALSE, :score, :probability, :predicted, 'closed', 'label', :truth, :result
            )""",
            [_entry_without_case(row, stream) for row in stored if row.lottery not in lotteries],
        )


def _entry_without_case(row: Any, stream: Any) -> dict[str, Any]:
    return {
        "id": f"{row.stream_id}-{row.period}-{row.lottery!r}",
        "stream_id": row.stream_id,
        "model": stream["model"]["name"],
        "at": row.period,
        "referred": not row.accepted,
        "score": row.score,
        "probability": row.probability,
        "predicted": stream["classes"][row.answer],
        "truth": json.dumps(stream["classes"][row.truth], ensure_ascii=False),
        "result": "right" if row.answer == row.truth else "wrong",
    }
