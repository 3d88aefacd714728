"""A database that is locked, frozen or full. benchmarks/reliability times the real defaults."""

import gc
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import httpx
import pytest
from sqlalchemy import func, select

from demur.access import keys
from demur.access.keys import keys as keys_table
from demur.core.errors import StorageError
from demur.core.settings import Settings
from demur.review import writer
from demur.storage.database import Database
from demur.storage.deadlines import within
from tests.support.both_databases import on_sqlite
from tests.support.data import demur
from tests.support.outages import all_at_once, fill, locked, small_disk, writers
from tests.support.review import answer, eventually, ok, problem, send, stats
from tests.support.server import metric, serving
from tests.support.toy import SURE, UNSURE

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="It needs Linux's /proc and tmpfs")
SECONDS = 1.5
UNAVAILABLE = (503, "storage_unavailable")
CROWD = 45
# Giving up one after another, even four at a time, would take twice as long.
TOGETHER = CROWD * SECONDS / 4 / 2


@pytest.fixture(autouse=True)
def _no_pauses():
    """After torch has run in this process, a full collection can stop it for a whole deadline."""
    gc.disable()
    yield
    gc.enable()


def health(client):
    return client.get("/readyz").status_code, metric(client.get("/metrics"), "database_up")


def assert_nothing_was_kept_but(client, case):
    eventually(lambda: health(client) == (200, 1))
    (kept,) = ok(client.get("/v1/cases"))["items"]
    assert (kept["id"], kept["history"], stats(client)["referred"]) == (case, [], 1)


def test_writers_give_up_together_on_a_locked_database_while_reads_go_on(make_client, database_url):
    client = make_client(database_seconds=SECONDS, label_days=0)
    case = send(client)
    with locked(database_url), ThreadPoolExecutor(1) as pool:
        crowd = pool.submit(all_at_once, writers(client, case, CROWD))
        while not crowd.done():
            assert ok(client.get(f"/v1/cases/{case}"))["state"] == "open"
            assert send(client, SURE) is None
            time.sleep(0.1)
        replies, slowest = crowd.result()
        assert set(map(problem, replies)) == {UNAVAILABLE}
        assert slowest < TOGETHER
        eventually(lambda: health(client) == (503, 0))
    assert_nothing_was_kept_but(client, case)


@pytest.mark.parametrize("database_url", ["postgresql"], indirect=True)
class TestFrozenPostgresql:
    def test_every_request_is_refused_and_none_is_carried_out_later(
        self, make_client, postgres_cluster
    ):
        client = make_client(database_seconds=SECONDS)
        case = send(client)
        with postgres_cluster.frozen():
            readers = [lambda: client.get("/v1/cases")] * 10
            replies, slowest = all_at_once(writers(client, case, CROWD) + readers)
            assert set(map(problem, replies)) == {UNAVAILABLE}
            assert slowest < TOGETHER
            eventually(lambda: health(client) == (503, 0))
        assert_nothing_was_kept_but(client, case)

    def test_a_commit_that_was_given_up_on_is_not_made_on_waking(
        self, database_url, postgres_cluster, monkeypatch
    ):
        with closing(Database(Settings(database=database_url))) as database:
            database.prepare()
            commit = database.engine.dialect.do_commit
            with ExitStack() as stack, monkeypatch.context() as patch:

                def freeze_and_commit(connection):
                    stack.enter_context(postgres_cluster.frozen())
                    commit(connection)

                patch.setattr(database.engine.dialect, "do_commit", freeze_and_commit)
                with pytest.raises(StorageError), within(1), database.writing() as connection:
                    keys.create(connection, "late", "admin")
            # This waits for the first transaction's end, and would be refused had it committed.
            with database.writing() as connection:
                keys.create(connection, "late", "admin")

    def test_the_server_still_stops(self, store, database_url, postgres_cluster):
        options = ("--model-store", store, "--database", database_url)
        with (
            serving(*options, DEMUR_DATABASE_SECONDS=str(SECONDS)) as server,
            postgres_cluster.frozen(),
        ):
            ok(httpx.post(f"{server.url}/v1/predict?queue=false", content=SURE))
            server.process.terminate()
            server.process.wait(30)


@on_sqlite
def test_a_large_request_has_twice_the_time(make_client, database_url, monkeypatch):
    monkeypatch.setattr(writer, "COMMIT_BYTES", 10_000)
    client = make_client(database_seconds=2)
    with ThreadPoolExecutor(1) as pool:
        with locked(database_url):
            large = pool.submit(send, client, UNSURE + bytes(10_000))
            assert problem(client.post("/v1/predict", content=UNSURE)) == UNAVAILABLE
        assert large.result()


def test_work_that_ends_after_its_deadline_is_undone(database_url):
    with closing(Database(Settings(database=database_url))) as database:
        database.prepare()
        with pytest.raises(StorageError), within(0.2), database.writing() as connection:  # noqa: PT012
            keys.create(connection, "late", "admin")
            time.sleep(0.25)
        with database.reading() as connection:
            assert connection.scalar(select(func.count()).select_from(keys_table)) == 0


@on_sqlite
def test_a_full_disk_is_reported_and_both_ways_out_work(make_client, tmp_path):
    with small_disk(tmp_path / "disk") as disk:
        url = f"sqlite:///{disk}/cases.sqlite3"
        client, image = make_client(database=url), UNSURE + os.urandom(200_000)
        cases, filler = [send(client, image)], fill(disk)
        while (reply := client.post("/v1/predict", content=image)).is_success:
            cases.append(reply.json()["referral"]["case"])
        assert problem(reply) == UNAVAILABLE
        eventually(lambda: health(client) == (503, 0))
        assert "disk is full" in client.get("/readyz").json()["detail"]
        assert client.get(f"/v1/cases/{cases[-1]}/image").content == image

        elsewhere = f"sqlite:///{tmp_path}/larger"
        assert demur("backup", tmp_path / "backup", "--database", url) is None
        assert demur("restore", tmp_path / "backup", "--database", elsewhere) is None
        assert stats(make_client(database=elsewhere))["backlog"]["open"] == len(cases)

        filler.unlink()
        eventually(lambda: health(client) == (200, 1))
        ok(answer(client, cases[0], "red"))
        ok(client.delete(f"/v1/cases/{cases[0]}"))
