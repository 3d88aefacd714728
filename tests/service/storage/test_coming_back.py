"""Nothing falls back to an earlier version, or to earlier rules, without a word."""

import shutil

import pytest
from sqlalchemy import text

from demur.core.errors import BundleError
from demur.models.known_versions import known_versions
from tests.support.data import demur
from tests.support.review import answer, eventually, ok, problem, review_of, send
from tests.support.toy import SURE, UNSURE, WEIGHTS, toy_bundle

MODEL = "/v1/models/colours"


def served(client):
    return ok(client.post("/v1/predict", content=SURE))["model"]["version"]


@pytest.fixture
def promoted(make_client, tmp_path):
    """A service in which a second network has taken the place of the first."""
    client, second = make_client(), toy_bundle(tmp_path / "second", weights=2 * WEIGHTS)
    ok(client.post(f"{MODEL}/versions", json={"bundle": str(second.folder)}))
    revision = ok(client.post(f"{MODEL}/promote"))["revision"]

    def is_known():
        with review_of(client).database.reading() as connection:
            return [row.changes for row in connection.execute(known_versions.select())] == [
                revision
            ]

    eventually(is_known)
    return client


def test_without_its_versions_a_service_serves_on_and_no_other_starts(
    promoted, make_client, store, database_url, tmp_path
):
    version, models = served(promoted), promoted.app.state.service.models
    (store / ".versions").rename(tmp_path / "unmounted")
    for _ in range(2):
        models.refresh()
    assert served(promoted) == version
    assert ok(promoted.get("/v1/models"))["unavailable"]["colours"]["code"] == "versions_missing"
    with pytest.raises(BundleError, match="knows of versions of 'colours'"):
        make_client()
    options = ("--model-store", store, "--database", database_url)
    assert "knows of versions" in demur("backup", tmp_path / "backup", *options)

    (tmp_path / "unmounted").rename(store / ".versions")
    models.refresh()
    assert ok(promoted.get("/v1/models"))["unavailable"] == {}
    shutil.rmtree(store / ".versions")
    assert demur("models", "forget", "colours", "--database", database_url) is None
    assert served(make_client()) != version


def test_a_backup_brings_everything_back_on_a_new_machine(
    promoted, make_client, store, database_url, tmp_path
):
    plain = toy_bundle(store / "plain")
    case, version, backup = send(promoted, UNSURE), served(promoted), tmp_path / "backup"
    ok(promoted.post(f"{MODEL}/hold"))
    versions = ok(promoted.get(f"{MODEL}/versions"))
    assert demur("backup", backup, "--model-store", store, "--database", database_url) is None
    shutil.rmtree(store)

    new = {"model_store": tmp_path / "new" / "models", "database": f"sqlite:///{tmp_path}/new.db"}
    assert "--model-store" in demur("restore", backup, "--database", new["database"])
    options = ("--model-store", new["model_store"], "--database", new["database"])
    assert demur("restore", backup, *options) is None
    client = make_client(default_model="colours", **new)
    assert ok(client.get(f"{MODEL}/versions")) == versions
    assert ok(client.get("/v1/models/plain"))["version"] == plain.version
    reply = ok(client.post("/v1/predict", content=SURE))
    assert (reply["model"]["version"], reply["referral"]["reasons"]) == (version, ["held"])
    assert client.get(f"/v1/cases/{case}/image").content == UNSURE
    ok(client.post(f"{MODEL}/rollback"))
    assert served(client) != version


def test_a_replica_that_is_older_than_the_schema_writes_nothing_and_answers_nothing(make_client):
    client = make_client()
    case = send(client)
    with review_of(client).database.engine.begin() as connection:
        connection.execute(text("UPDATE demur_schema SET version_num = 'later'"))
    assert problem(answer(client, case, "red")) == (503, "schema_changed")
    eventually(lambda: client.post("/v1/predict", content=SURE).status_code == 503)
    assert ok(client.get(f"/v1/cases/{case}"))["state"] == "open"
