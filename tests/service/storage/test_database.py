import os
import subprocess
import sys
import warnings
from contextlib import closing

import pytest
from alembic.autogenerate import compare_metadata
from alembic.runtime.migration import MigrationContext
from sqlalchemy import event, inspect, text

from demur.core.errors import OptionError, StorageError
from demur.core.settings import Settings
from demur.review import tables
from demur.storage.database import LARGE_TRANSFER, VERSION_TABLE, Database
from demur.storage.schema import all_tables
from tests.support import postgres
from tests.support.both_databases import on_sqlite
from tests.support.review import answer, eventually, ok, problem, review_of, send, stats
from tests.support.toy import SURE, UNSURE

# Imports first and then waits for a line, so that all the processes migrate at the same moment.
PREPARE = """
import demur.storage.migrations
from demur.storage.database import Database, Settings
database = Database(Settings())
print(flush=True)
input()
database.prepare()
"""


def test_replicas_that_start_together_build_exactly_the_declared_schema(database_url):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    variables = os.environ | {"DEMUR_DATABASE": database_url}
    replicas = [
        subprocess.Popen([sys.executable, "-c", PREPARE], env=variables, **pipes) for _ in range(3)
    ]
    for replica in replicas:
        replica.stdout.readline()
    for replica in replicas:
        replica.stdin.write(b"\n")
    for replica in replicas:
        replica.communicate(timeout=60)
    assert [replica.returncode for replica in replicas] == [0, 0, 0]
    with closing(Database(Settings(database=database_url))) as database, database.reading() as db:
        context = MigrationContext.configure(db, opts={"version_table": VERSION_TABLE})
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*expression-based index")
            differences = compare_metadata(context, all_tables()[0].metadata)
        indexes = {index["name"] for index in inspect(db).get_indexes("review_cases")}
    # SQLite does not report an index's direction, so those are compared by name alone.
    descending = ("cases_doubtful", "cases_that_teach", "stream_doubtful", "stream_teaching")
    assert [each for each in differences if not any(n in str(each) for n in descending)] == []
    assert indexes == {index.name for index in tables.cases.indexes}


@pytest.mark.parametrize("database_url", ["postgresql"], indirect=True)
def test_a_connection_that_carried_a_large_image_is_closed(client):
    image, detached = UNSURE + bytes(LARGE_TRANSFER), []
    event.listen(review_of(client).database.engine, "detach", lambda own, _: detached.append(own))
    send(client)
    assert detached == []
    case = send(client, image)
    eventually(lambda: [connection.closed for connection in detached] == [True])
    assert client.get(f"/v1/cases/{case}/image").content == image


def test_a_newer_schema_is_left_alone(client, make_client):
    with review_of(client).database.engine.connect() as connection:
        connection.execute(text(f"UPDATE {VERSION_TABLE} SET version_num = '9999'"))
        connection.commit()
    with pytest.raises(StorageError, match="9999, from a newer Demur"):
        make_client()


@pytest.mark.parametrize(
    "url", ["cases.db", "mysql://a:hunter2@b/c", "sqlite://", "postgres://a:b:c"]
)
def test_an_unusable_address_is_named(url):
    with pytest.raises(OptionError, match="expected postgresql://"):
        Database(Settings(database=url))


def test_a_failure_to_open_names_the_place_and_not_the_password(tmp_path):
    (tmp_path / "demur.sqlite3").write_bytes(b"not a database" * 100)
    away = f"postgresql://a:hunter2@127.0.0.1:{postgres.free_port()}/b"
    for settings, cause in (
        (Settings(data_dir=tmp_path), r"demur\.sqlite3: file is not a database"),
        (Settings(data_dir=tmp_path / "demur.sqlite3"), "File exists"),
        (Settings(database=away), r"a:\*\*\*@127.0.0.1.*refused"),
    ):
        with closing(Database(settings)) as database, pytest.raises(StorageError, match=cause):
            database.prepare()


@on_sqlite
class TestTheDefaultFile:
    def test_it_is_in_the_data_folder_and_private(self, make_client, tmp_path, monkeypatch):
        monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
        send(make_client(database=None, data_dir=None))
        assert (tmp_path / "demur" / "demur.sqlite3").stat().st_mode & 0o077 == 0

    def test_with_storage_off_there_is_none(self, make_client, tmp_path):
        client = make_client(database=None, storage="off", audit_rate=1)
        referral = ok(client.post("/v1/predict", content=UNSURE))["referral"]
        assert (referral["refer"], referral["case"]) == (True, None)
        assert problem(client.get("/v1/cases")) == (404, "storage_off")
        assert not (tmp_path / "data").exists()

    def test_a_full_disk_refuses_the_whole_request(self, client):
        kept, engine = send(client), review_of(client).database.engine

        def leave_no_room(connection, *_):
            connection.execute("PRAGMA max_page_count = 1")

        event.listen(engine, "checkout", leave_no_room)
        files = [("file", ("a.png", image)) for image in (UNSURE, UNSURE + bytes(100_000))]
        refusal = client.post("/v1/predict/batch", files=files)
        assert problem(refusal) == (503, "storage_unavailable")
        assert "disk is full" in refusal.json()["detail"]
        assert [case["id"] for case in ok(client.get("/v1/cases"))["items"]] == [kept]
        event.remove(engine, "checkout", leave_no_room)
        engine.dispose()
        assert send(client, UNSURE + bytes(100_000))
        assert stats(client)["referred"] == 2


@pytest.mark.parametrize("database_url", ["postgresql"], indirect=True)
def test_while_postgresql_is_down_nothing_claims_to_be_stored(client, postgres_cluster):
    kept = send(client)
    postgres_cluster.stop()
    try:
        refusal = client.post("/v1/predict", content=UNSURE)
        assert (
            problem(refusal) == problem(answer(client, kept, "red")) == (503, "storage_unavailable")
        )
        assert refusal.headers["retry-after"]
        assert "127.0.0.1" not in refusal.text
        assert problem(client.post("/v1/predict", content=SURE)) == (503, "storage_unavailable")
        eventually(lambda: client.get("/readyz").status_code == 503)
    finally:
        postgres_cluster.start()
    assert send(client)
    eventually(lambda: client.get("/readyz").status_code == 200)
    assert (stats(client)["images"], stats(client)["referred"]) == (2, 2)
