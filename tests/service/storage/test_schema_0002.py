"""Counts that were stored under schema 0001 become those that today's code would have kept."""

import hashlib
import random
from collections import Counter

from sqlalchemy import delete, select, text, update

from demur.monitor.tables import answers, sample_scores, stream_groups, streams, tallies, trials
from demur.monitor.tallies import DAY, HOUR
from demur.review.tables import added_classes, cases, group_tallies
from demur.shadow.tables import shadow_answers
from demur.storage.counters import add_amounts
from demur.storage.migrations import VERSION_TABLE
from tests.support.audits import arrive, review_two_classes
from tests.support.review import answer, ok, review_of, stats
from tests.support.toy import CLASSES, SURE, UNSURE, toy_bundle, toy_policy


def go_back_to_0001(connection):
    """There, a case counted by its latest verdict, disputed or not."""
    counts, groups = Counter(), Counter()
    for case in connection.execute(select(cases)).all():
        day = int(case.created_at // DAY) * DAY, case.stream_id
        if case.lottery < case.audit_rate:
            counts[*day, "sample_open", case.predicted] += case.outcome is None
            if case.label is not None:
                counts[*day, "sample_true", case.label] += 1
                missed = case.audit and case.label != case.predicted
                counts[*day, "sample_missed", case.label] += missed
        if case.state == "disputed":
            unusable = case.outcome == "unusable"
            counts[*day, "audit_unusable" if unusable else "audit_wrong", case.predicted] += 1
            counts[int(case.decided_at // HOUR) * HOUR, case.stream_id, "backlog_change", ""] -= 1
            if case.group_name is not None:
                group = case.group_name, case.model
                groups[*group, "accepted", case.predicted] -= 1
                groups[*group, "open_audits", ""] -= 1
                groups[*group, "reviewed" if case.label else case.outcome, case.label or ""] += 1
    add_amounts(connection, tallies, counts)
    add_amounts(connection, group_tallies, groups, changed_at=1)
    connection.execute(delete(tallies).where(tallies.c.measure == "audit_deleted"))
    for stream in connection.execute(select(streams)).all():
        names = select(stream_groups.c.group_name).where(stream_groups.c.stream_id == stream.id)
        digests = [hashlib.sha256(n.encode()).hexdigest()[:12] for n in connection.scalars(names)]
        drift = stream.drift | {"recent_groups": digests}
        connection.execute(update(streams).where(streams.c.id == stream.id).values(drift=drift))
    for table in (trials, stream_groups, sample_scores, shadow_answers, answers, added_classes):
        table.drop(connection)
    connection.execute(text("DROP TABLE attachments"))
    for table in ("cases", "history"):
        for column in ("value", "mask_sha256", "agrees"):
            connection.execute(text(f"ALTER TABLE {table} DROP COLUMN {column}"))
    for index in ("cases_by_holder", "cases_kept_apart", "cases_that_teach"):
        connection.execute(text(f"DROP INDEX {index}"))
    connection.execute(text("ALTER TABLE cases DROP COLUMN worth"))
    connection.execute(text(f"UPDATE {VERSION_TABLE} SET version_num = '0001'"))


def migrate_again(client):
    with review_of(client).database.writing() as connection:
        go_back_to_0001(connection)
    review_of(client).database.prepare()


def test_migrated_counts_equal_those_kept_all_along(store, make_client):
    by_group = toy_policy().evidence.model_copy(update={"unit": "group"})
    toy_bundle(store / "slides", policies={"risk-2": toy_policy(evidence=by_group)})
    client, chance = make_client(audit_rate=0.6, default_model="colours"), random.Random(0)
    review_of(client).writer.lottery.seed(0)
    names = [None, None, None, *"abcdefghij"]
    queued = []
    for model in ("colours", "slides"):
        images = [(chance.choice([SURE, SURE, UNSURE]), chance.choice(names)) for _ in range(30)]
        queued += filter(None, arrive(client, images, model))
    for case in queued:
        for reviewer in "ab"[: chance.choice([0, 1, 1, 2])]:
            label = chance.choice([*CLASSES, "none_of_these", "unusable"])
            ok(answer(client, case, label, reviewer))

    def figures():
        found = stats(client)
        assert min(policy["audits"]["disputed"] for policy in found["policies"]) > 0
        with review_of(client).database.reading() as connection:
            counts = [
                {tuple(row[:5]) for row in connection.execute(select(table)) if row.amount}
                for table in (tallies, group_tallies)
            ]
            # A budget is not judged on groups from before the migration.
            judged = select(trials).where(trials.c.measure.not_in(["accepted", "referred"]))
            counts.append({tuple(row) for row in connection.execute(judged) if row.amount})
        return found["policies"], counts

    before = figures()
    migrate_again(client)
    assert figures() == before

    for case in queued:
        ok(answer(client, case, "red", "c"))
    for policy in stats(client)["policies"]:
        (promise,) = policy["promises"]
        assert (promise["open"], promise["observed"]["count"]) == (0, 0)
        assert promise["observed"]["of"] > 0


def test_an_audit_deleted_without_a_verdict_is_unknown_after_migrating(make_client):
    client = make_client(audit_rate=1, default_model="colours")
    answered, unanswered, kept = arrive(client, [(SURE, None)] * 3)
    for case in (answered, kept):
        ok(answer(client, case, "red"))
    for case in (answered, unanswered):
        ok(client.delete(f"/v1/cases/{case}"))
    (before,) = stats(client)["policies"][0]["promises"]
    migrate_again(client)
    assert stats(client)["policies"][0]["promises"] == [before]
    assert (before["basis"]["of"], before["basis"]["unknown"]) == (2, 1)


def test_screening_figures_cover_the_cases_from_before(store, make_client):
    client, _ = review_two_classes(store, make_client, 12)
    before = stats(client)["policies"]
    migrate_again(client)
    assert stats(client)["policies"] == before
    assert before[0]["screening"]["without_referral"]["images"] > 0
