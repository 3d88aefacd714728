import sqlite3
from contextlib import closing

import pytest
from sqlalchemy import select

from demur.core.settings import Settings
from demur.storage import backup
from demur.storage.database import Database
from demur.storage.schema import all_tables
from tests.releases import running
from tests.support.both_databases import on_sqlite
from tests.support.data import demur
from tests.support.review import answer, eventually, ok, send, send_many, stats
from tests.support.toy import SURE, UNSURE


def contents(url):
    with closing(Database(Settings(database=url))) as database, database.reading() as connection:
        return {
            table.name: connection.execute(select(table).order_by(*table.primary_key)).all()
            for table in all_tables()
        }


@pytest.mark.parametrize("into", ["sqlite", "postgresql"])
def test_a_live_database_is_restored_whole_into_either_database(
    make_client, database_url, postgres_cluster, tmp_path, into, capsys
):
    client, file = make_client(), tmp_path / "cases ?#%.backup"
    cases = send_many(client, [UNSURE] * 9 + [SURE], group="lot é")
    ok(answer(client, cases[0], "blue", note="torn"))
    stats(client)
    eventually(lambda: contents(database_url)["guards"])
    demur("keys", "create", "boss", "--role", "admin", "--database", database_url)
    key = {"Authorization": f"Bearer {capsys.readouterr().out.strip()}"}
    url = f"sqlite:///{tmp_path}/new/db" if into == "sqlite" else postgres_cluster.new_database()
    assert demur("backup", file, "--database", database_url) is None
    assert file.stat().st_mode & 0o077 == 0
    assert demur("restore", file, "--database", url) is None
    after, before = contents(url), contents(database_url)
    assert after["events"].pop().action == "backup.restored"
    assert after == before

    restored = make_client(database=url)
    restored.headers.update(key)
    assert restored.get(f"/v1/cases/{cases[8]}/image").content == UNSURE
    ok(answer(restored, cases[1], "green"))
    send(restored)
    assert stats(restored)["backlog"]["open"] == 8
    assert "not empty" in demur("restore", file, "--database", url)
    assert "exists already" in demur("backup", file, "--database", url)


def test_a_backup_is_of_one_moment(make_client, database_url, tmp_path):
    client, file = make_client(), tmp_path / "backup"
    send(client)
    with closing(Database(Settings(database=database_url))) as database:
        assert backup.back_up(database, file, lambda *_: send(client)) == 1
    kept = contents(f"sqlite:///{file}")
    assert (len(kept["review_cases"]), len(kept["originals"]), kept["backlog"][0].amount) == (
        1,
        1,
        1,
    )
    assert len(contents(database_url)["review_cases"]) > 2


def test_a_bad_backup_restores_nothing(make_client, database_url, tmp_path):
    source, file = f"sqlite:///{tmp_path}/source", tmp_path / "backup"
    send_many(make_client(database=source), [UNSURE] * 20)
    demur("backup", file, "--database", source)
    whole = file.read_bytes()
    with closing(sqlite3.connect(file)) as connection, connection:
        connection.execute("UPDATE demur_schema SET version_num = 'later'")
        connection.execute("DROP TABLE backup_checksums")
    assert "from a newer Demur" in demur("restore", file, "--database", database_url)
    for content in (whole[: len(whole) // 2], b"junk" * 100, b""):
        file.write_bytes(content)
        assert str(file) in demur("restore", file, "--database", database_url)
    assert not any(contents(database_url).values())


@on_sqlite
def test_a_backup_removes_what_a_killed_one_left(client, database_url, tmp_path):
    folder = tmp_path / "backups"
    (folder / ".demur-0123abcd").mkdir(parents=True)
    assert demur("backup", folder / "tuesday", "--database", database_url) is None
    assert [file.name for file in folder.iterdir()] == ["tuesday"]


def flip_a_bit(file, inside):
    content = bytearray(file.read_bytes())
    assert content.count(inside) == 1
    content[content.index(inside) + 1] ^= 1
    file.write_bytes(content)


def test_a_flipped_bit_is_named(make_client, database_url, tmp_path, capsys):
    source, file = f"sqlite:///{tmp_path}/source", tmp_path / "backup"
    client = make_client(database=source)
    sound, marked = send_many(client, [UNSURE, UNSURE + b"in this image alone"])
    ok(answer(client, sound, "red", note="in this note alone"))
    demur("backup", file, "--database", source)

    flip_a_bit(file, b"in this image alone")
    assert f"is damaged in case {marked}. " in demur("restore", file, "--database", database_url)
    flip_a_bit(file, b"in this note alone")
    assert "table history" in demur("restore", file, "--database", database_url)
    assert not any(contents(database_url).values())

    assert demur("restore", file, "--database", database_url, "--allow-damage") is None
    assert f"Damaged: table history\nDamaged: case {marked}\n" in capsys.readouterr().out
    assert make_client().get(f"/v1/cases/{sound}/image").content == UNSURE


def test_a_backup_of_release_1_is_migrated_and_left_as_it_was(database_url, tmp_path):
    release = running.frozen_releases()[0]
    file = running.unpack(release / "database.backup.gz", tmp_path / "backup")
    before, migrated = file.read_bytes(), f"sqlite:///{tmp_path}/migrated"
    assert demur("restore", file, "--database", database_url) is None
    assert file.read_bytes() == before
    running.load_database(release, migrated)
    with closing(Database(Settings(database=migrated))) as database:
        database.prepare()
    restored, expected = contents(database_url), contents(migrated)
    for table in ("review_cases", "originals", "history", "backlog", "receipts"):
        assert restored[table] == expected[table] != []
