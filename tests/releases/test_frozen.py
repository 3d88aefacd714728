"""Today's code opens what each frozen release stored, and answers its programs as it did."""

import shutil
from datetime import UTC, datetime, timedelta

import pytest

from tests.releases import interface, running
from tests.releases.comparing import differences, unexplained
from tests.releases.running import program, read_json
from tests.releases.schemas import openapi_differences, schema_differences

# /v1/stats looks back no further. The drift state is still checked later, through its webhook.
STATS_LAST = timedelta(days=3_650)


@pytest.fixture(scope="module", params=running.frozen_releases(), ids=lambda folder: folder.name)
def release(request):
    return request.param


def check(release, found):
    lines = unexplained(found, (release / "corrected.txt").read_text(encoding="utf-8"))
    assert not lines, f"Release {release.name} is broken:\n" + "\n".join(lines)


def compared(release, name, today):
    frozen = read_json(release / "answers" / f"{name}.json")
    frozen_at = datetime.fromisoformat(read_json(release / "release.json")["frozen_at"])
    if datetime.now(UTC) - frozen_at > STATS_LAST:
        frozen = {key: value for key, value in frozen.items() if not key.startswith("stats")}
    return list(differences(frozen, today, name))


@pytest.mark.parametrize("source", ["database", "backup"])
def test_the_service_carries_on_from_what_was_stored(release, source, database_url, tmp_path):
    if source == "database":
        running.load_database(release, database_url)
    else:
        backup = running.unpack(release / "database.backup.gz", tmp_path / "backup")
        running.demur("restore", backup, "--database", database_url)
    with running.service(release, database_url, tmp_path) as service:
        found = compared(release, "over_http", program(release, "over_http").run(service))
        metrics = interface.metrics(running.scrape(service, "/metrics").text)
    check(release, found + compared(release, "metrics", metrics))


@pytest.fixture(scope="module")
def service(release, tmp_path_factory):
    """Shared by tests that change nothing that another of them reads."""
    scratch = tmp_path_factory.mktemp("service")
    database = f"sqlite:///{scratch / 'cases.sqlite3'}"
    running.load_database(release, database)
    with running.service(release, database, scratch) as started:
        yield started


def test_a_python_program_gets_the_same_answers(release, service):
    check(release, compared(release, "in_python", program(release, "in_python").run(service)))


def test_a_script_of_commands_gets_the_same_answers(release, service):
    check(release, compared(release, "commands", program(release, "commands").run(service)))


def test_stored_and_shipped_models_keep_their_versions_and_answers(release, tmp_path, monkeypatch):
    policies = read_json(release / "release.json")["policies"]
    store = shutil.copytree(running.RELEASES.parents[1] / "model_store", tmp_path / "store")
    for replaced in release.glob("replaced/*"):
        today = read_json(store / replaced.name / "thresholds.json")["policies"]
        assert today.keys() >= set(policies["shipped"][replaced.name])
        shutil.copytree(replaced, store / replaced.name, dirs_exist_ok=True)
    monkeypatch.setenv("DEMUR_MODEL_STORE", str(store))
    check(release, compared(release, "models", program(release, "models").run(release, policies)))


def test_the_routes_take_and_give_what_they_did(release, service):
    today = running.scrape(service, "/openapi.json").json()
    check(release, openapi_differences(read_json(release / "interface" / "openapi.json"), today))


@pytest.mark.parametrize(
    ("name", "describe"), [("flags", interface.commands), ("settings", interface.settings)]
)
def test_flags_and_variables_take_what_they_did(release, name, describe):
    frozen = read_json(release / "interface" / f"{name}.json")
    check(release, schema_differences(frozen, describe(), name, is_input=True))
