"""The bytes are searched, and not only the rows."""

import hashlib
import random
import subprocess
import sys
from urllib.parse import quote

import numpy as np
from sqlalchemy import select

from demur.access import keys
from demur.bundles import FINGERPRINTS
from demur.bundles.group_hashes import hash_of_group
from demur.core.settings import Settings
from demur.models import jobs, versions
from demur.monitor.ledger.counts import DAY
from demur.monitor.ledger.fair_sample import kept_apart_sample
from demur.monitor.ledger.tables import ledger
from demur.review import erasure, retention
from demur.review.schemas import AnswerSearch
from demur.review.tables import cases, shadow_answers
from tests.support import postgres
from tests.support.audits import arrive, settle
from tests.support.both_databases import on_sqlite
from tests.support.data import demur
from tests.support.review import (
    WEBHOOK_SECRET,
    answer,
    eventually,
    ok,
    problem,
    receiving,
    review_of,
    send,
    stats,
)
from tests.support.toy import SURE, UNSURE, toy_bundle

GROUP = "Ødegård/李 7741"
# Reads a file without the loss of SQLite's locks that closing it in this process would be.
READ = "import sys; sys.stdout.buffer.write(b''.join(open(f, 'rb').read() for f in sys.argv[1:]))"
# A retraining that has copied a case, and goes on until it is stopped.
RETRAINING = """
import sys, time
from pathlib import Path
from demur.cli import job
from demur.core.files import draft_folder
def main(command):
    with draft_folder(Path(sys.argv[1]).parent / "colours") as draft:
        (draft / "copy").write_text("IMAGE-7741")
        time.sleep(60)
job.main = main
job.run(Path(sys.argv[1]), job.Job.model_validate_json(sys.argv[2]), [])
"""


def bytes_under(*folders):
    files = [file for folder in folders for file in folder.rglob("*") if file.is_file()]
    return subprocess.run(
        [sys.executable, "-ISc", READ, *files], capture_output=True, check=True
    ).stdout


def erase_group(client, name, **query):
    return client.delete(f"/v1/groups/{quote(name, safe='')}", params=query)


def visit(client, number, group):
    """An accepted image and a referred one, with all that can be stored. Returns their traces."""
    traces, replies = [], []
    for kind, picture in (("sure", SURE), ("unsure", UNSURE)):
        image, reference = picture + f"IMAGE-{number}".encode(), f"REFERENCE-{number}-{kind}"
        request = {
            "files": {"file": (f"FILE-{number}.png", image)},
            "params": {"group": group, "reference": reference},
            "headers": {"idempotency-key": f"{number} {kind}"},
        }
        replies.append(ok(client.post("/v1/predict", **request)))
        ok(
            client.post(
                "/v1/labels",
                json={"reference": reference, "label": "red", "note": f"NOTE-{number}"},
            )
        )
        traces += [reference, hashlib.sha256(image).hexdigest()]
    with review_of(client).database.writing() as connection:
        row = {"case_id": replies[1]["referral"]["case"], "trial": "t", "judged_revision": 0}
        row |= {"accepted": True, "alike": False, "answer": f"SHADOW-{number}"}
        connection.execute(shadow_answers.insert(), row)
    traces += [f"{kind}-{number}" for kind in ("IMAGE", "FILE", "NOTE", "SHADOW")]
    return [trace.encode() for trace in (*traces, group)], replies, request


def figures(client):
    policy = stats(client)["policies"][0]
    return [policy[key] for key in ("images", "referred", "audits", "promises", "late_labels")]


def test_nothing_of_a_patient_is_left(make_client, database_url, store, tmp_path, request):
    with receiving() as receiver:
        receiver.status = 503
        client = make_client(
            keep_image_hours=1, webhook_url=receiver.url, webhook_secret=WEBHOOK_SECRET
        )
        (traces, replies, retry), (others, *_) = (
            visit(client, 7741, GROUP),
            visit(client, 9902, "B"),
        )
        database, others = review_of(client).database, others[:-1]

        def stored():
            if database.file:
                return bytes_under(tmp_path)
            dump = [postgres.find_programs() / "pg_dump", database_url, "-n", database_url[-13:]]
            text = subprocess.run(dump, capture_output=True, check=True).stdout
            return text + b"".join(
                image for image in (b"IMAGE-7741", b"IMAGE-9902") if image.hex().encode() in text
            )

        def found(among, content):
            return [trace for trace in among if trace in content]

        assert found(traces, stored()) == traces
        before = figures(client)
        done = {"answers": 2, "cases": 1, "stopped_retraining": False}
        assert ok(erase_group(client, GROUP)) == done | {"overwritten": bool(database.file)}
        assert figures(client) == before
        assert problem(client.post("/v1/predict", **retry)) == (422, "answer_erased")
        assert problem(erase_group(client, GROUP)) == (404, "unknown_group")
        for reply in replies:
            assert problem(client.get(f"/v1/answers/{reply['id']}")) == (404, "unknown_answer")
            # As a stored reply would have it.
            traces.append(f'"id":"{reply["id"]}"'.encode())
        assert "erased" not in client.get("/review/cases?group=erased").text.partition("</form>")[
            2
        ].replace("“erased”", "")
        options = ("--database", database_url)
        assert demur("backup", tmp_path / "backup", *options, "--model-store", store) is None
        for content in (stored(), (tmp_path / "backup").read_bytes()):
            assert (found(traces, content), found(others, content)) == ([], others)
        if not database.file:
            assert demur("cases", "compact", *options) is None
            with database.writing() as connection:
                connection.exec_driver_sql("CHECKPOINT")
                own = "relnamespace = current_schema()::regnamespace"
                paths = connection.exec_driver_sql(
                    f"SELECT pg_relation_filepath(oid) FROM pg_class WHERE {own} OR oid IN "
                    f"(SELECT reltoastrelid FROM pg_class WHERE {own}) OR relname = 'pg_statistic'"
                ).scalars()
                data = request.getfixturevalue("postgres_cluster").folder / "data"
                content = b"".join((data / path).read_bytes() for path in paths)
            assert (found(traces, content), found(others[:1], content)) == ([], others[:1])
        receiver.status = 204
        eventually(lambda: "case.deleted" in [message["type"] for message in receiver.messages])


@on_sqlite
def test_no_copy_is_left_where_sqlite_moved_a_row(make_client, tmp_path):
    client, chance = make_client(default_model="colours"), random.Random(0)
    names = [f"NAME{chance.getrandbits(48):012x}" for _ in range(1_200)]
    arrive(client, [(SURE, name) for name in names])
    review, gone = review_of(client), names[::4]
    with review.database.writing() as connection:
        for name in gone:
            erasure.erase_some(connection, review.outbox, AnswerSearch(group=name), "a")
    assert ok(erase_group(client, names[1]))["overwritten"]
    content = bytes_under(tmp_path)
    assert [name for name in names[:8] + gone if name.encode() in content] == [
        *names[2:4],
        *names[5:8],
    ]


def test_a_group_loses_its_name_with_its_last_image(client, skip_ahead):
    def names():
        with review_of(client).database.reading() as connection:
            return {
                name for name in connection.scalars(select(ledger.c.group_name)) if name.isalpha()
            }

    send(client, SURE, group="A", reference="same")
    send(client, SURE, group="B", reference="same")
    for group in "AB":
        ok(client.delete(f"/v1/cases/{send(client, group=group)}"))
    for query in ("", "?reference=", "?reference=same&group="):
        assert problem(client.delete(f"/v1/answers{query}")) == (422, "invalid_request")
    assert problem(client.delete("/v1/groups/")) == (422, "invalid_request")
    assert ok(client.get("/v1/groups/A"))["images"] == 2
    assert ok(client.delete("/v1/answers?reference=same&group=A"))["answers"] == 1
    assert (problem(client.get("/v1/groups/A")), names()) == ((404, "unknown_group"), {"B"})
    skip_ahead(2 * DAY)
    retention.sweep(review_of(client).database, 1)
    assert ok(client.get("/v1/answers?group=B"))["items"][0]["case"] is None
    ok(client.delete("/v1/answers?reference=same"))
    assert (names(), stats(client)["images"]) == (set(), 4)


def test_erasing_hides_no_error_and_makes_no_group_count_as_several(make_client, monkeypatch):
    monkeypatch.setattr(erasure, "ANSWERS_AT_ONCE", 3)
    client = make_client(default_model="colours", audit_rate=1)
    review_of(client).writer.lottery.seed(0)
    made = {name: arrive(client, [(SURE, name)] * 8) for name in ("right", "wrong", "open", "one")}
    settle(
        client,
        dict.fromkeys(made["right"] + made["one"], "red") | dict.fromkeys(made["wrong"], "blue"),
    )

    def evidence():
        with review_of(client).database.reading() as connection:
            sample = kept_apart_sample(connection, "colours", 0)
            units = len(set(connection.scalars(select(ledger.c.group_name))) - {None})
        drawn = sorted((each.lottery, str(each.result)) for each in sample.inside + sample.outside)
        policy = stats(client)["policies"][0]
        return drawn, units, policy["audits"]["error"], policy["promises"][0]["basis"], sample.lost

    *before, lost = evidence()
    for name in ("right", "wrong", "open"):
        assert ok(erase_group(client, name))["cases"] == 8
    for case in made["one"][1:]:
        ok(client.delete(f"/v1/cases/{case}"))
    assert (lost, evidence()) == (0, (*before, 2))
    assert stats(client)["backlog"]["open"] == 0


@on_sqlite
def test_a_site_erases_only_its_own(make_client):
    client = make_client()
    for site in ("north", "south"):
        send(client, group="G", reference="R", tag=f"site:{site}")
    with review_of(client).database.writing() as connection:
        north, root = (
            keys.create(connection, f"n{part}", "admin", part) for part in ("site:north", "")
        )
    review_of(client).keyring.refresh()
    client.headers["authorization"] = f"Bearer {north}"
    assert ok(erase_group(client, "G"))["answers"] == 1
    assert problem(client.delete("/v1/answers?reference=R")) == (404, "unknown_reference")
    client.headers["authorization"] = f"Bearer {root}"
    (left,) = ok(client.get("/v1/answers?group=G"))["items"]
    assert (left["tags"], ok(client.get("/v1/groups/G"))["images"]) == ({"site": "south"}, 1)


@on_sqlite
def test_a_retraining_is_stopped_and_versions_forget_the_group(
    client, store, tmp_path, monkeypatch
):
    settings, newer = Settings(model_store=store), toy_bundle(tmp_path / "new" / "colours").folder
    hashes = np.array([hash_of_group(name) for name in (GROUP, "B")], dtype=np.uint64)
    np.savez(newer / FINGERPRINTS, training=hashes[1:], training_groups=hashes)
    versions.add_version("colours", newer, settings)
    ok(answer(client, send(client, group=GROUP), "red"))
    waiting = send(client)
    monkeypatch.setattr(jobs, "RUNNER", (sys.executable, "-c", RETRAINING))
    ok(client.post("/v1/models/colours/retrain"))
    eventually(lambda: list(store.rglob("copy")))
    ok(client.delete(f"/v1/cases/{waiting}"))
    assert ok(client.get("/v1/job"))["state"] == "running"
    assert ok(erase_group(client, GROUP))["stopped_retraining"]
    assert ok(client.get("/v1/job"))["state"] == "stopped"
    content = bytes_under(store)
    traces = (b"IMAGE-7741", hashes[0].tobytes(), hashes[1].tobytes())
    assert [trace in content for trace in traces] == [False, False, True]


def test_a_restore_repeats_later_erasures_and_revocations(
    make_client, database_url, store, tmp_path, skip_ahead, capsys
):
    client, old = make_client(keys="off"), ("--database", database_url)
    send(client, SURE, group="EXPIRED-1")
    skip_ahead(29 * DAY)
    traces, _, _ = visit(client, 7741, GROUP)
    kept, deleted = send(client, group="B"), send(client, reference="DELETED-1")
    assert demur("keys", "create", "ana", "--role", "admin", *old) is None
    assert demur("backup", tmp_path / "backup", *old, "--model-store", store) is None
    assert demur("keys", "revoke", "ana", *old) is None
    skip_ahead(2 * DAY)
    retention.forget_answers(review_of(client).database, Settings())
    assert [ok(erase_group(client, name))["answers"] for name in (GROUP, "EXPIRED-1")] == [2, 0]
    ok(client.delete(f"/v1/cases/{deleted}"))

    (tmp_path / "new").mkdir()
    new = f"sqlite:///{tmp_path}/new/cases"
    restore = ("restore", tmp_path / "backup", "--model-store", store, "--database")
    assert demur(*restore, new, "--previous", database_url) is None
    assert "Erased 4 answers again, and revoked 1 keys again." in capsys.readouterr().out
    content = bytes_under(tmp_path / "new")
    assert not [trace for trace in (*traces, b"EXPIRED-1", b"DELETED-1") if trace in content]
    restored = make_client(database=new, keys="off")
    with review_of(restored).database.reading() as connection:
        assert connection.scalars(select(cases.c.id)).all() == [kept]
        assert keys.read_all(connection)[0].revoked_at
    assert stats(restored, days=90)["images"] == 5
    assert len(ok(restored.get("/v1/events?action=group.erased"))["items"]) == 2

    assert demur(*restore, f"sqlite:///{tmp_path}/plain") is None
    assert "erased or revoked since this backup is back" in capsys.readouterr().err


def test_a_restore_keeps_a_later_hold_and_logs_no_change_twice(
    make_client, database_url, store, tmp_path
):
    client, models = make_client(), ("--model-store", store)
    for change in (client.post, client.delete):
        change("/v1/models/colours/hold").raise_for_status()
    assert demur("backup", tmp_path / "backup", "--database", database_url, *models) is None
    newer = toy_bundle(tmp_path / "new" / "colours").folder
    ok(client.post("/v1/models/colours/versions", json={"bundle": str(newer)}))
    ok(client.post("/v1/models/colours/hold", json={"note": "A new lamp."}))
    changes = ok(client.get("/v1/events?action=model.changed"))["items"]

    new = f"sqlite:///{tmp_path}/restored"
    options = ("--database", new, "--previous", database_url, *models)
    assert demur("restore", tmp_path / "backup", *options) is None
    restored = make_client(database=new)
    assert ok(restored.get("/v1/models/colours/hold"))["note"] == "A new lamp."
    assert changes
    assert ok(restored.get("/v1/events?action=model.changed"))["items"] == changes
