"""Today's code opens what each release stored, and keeps the newest release's interface."""

import shutil

import pytest

from tests.releases import interface, running
from tests.releases.asking_models import ask_shipped_models, ask_stored_models
from tests.releases.carrying_on import read_and_carry_on
from tests.releases.comparing import differences, unexplained
from tests.releases.running import demur, installed, read_json
from tests.releases.schemas import openapi_differences, schema_differences

RELEASES = running.frozen_releases()
SHIPPED_STORE = running.RELEASES.parents[1] / "model_store"
each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)


def check(release, found):
    lines = unexplained(found, (release / "corrected.txt").read_text(encoding="utf-8"))
    if lines:
        pytest.fail(f"Release {release.name} is broken:\n" + "\n".join(lines), pytrace=False)


def compare(release, name, today):
    check(release, differences(read_json(release / "expected" / f"{name}.json"), today, name))


@each_release
def test_stored_models_keep_their_versions_and_answers(release, tmp_path):
    with installed(release, tmp_path) as installation:
        compare(release, "models", ask_stored_models(installation))


@each_release
def test_shipped_models_keep_their_versions_and_answers(release, tmp_path):
    with installed(release, tmp_path) as installation:
        compare(release, "shipped", ask_shipped_models(installation, SHIPPED_STORE))
    for name, policies in installation.facts["policies"]["shipped"].items():
        today = read_json(SHIPPED_STORE / name / "thresholds.json")["policies"]
        assert today.keys() >= set(policies), "A replaced model must keep its policies' names."


@each_release
@pytest.mark.parametrize("source", ["database", "backup"])
def test_all_that_was_stored_reads_back_and_work_carries_on(
    release, source, database_url, tmp_path
):
    with installed(release, tmp_path, database_url) as installation:
        if source == "database":
            running.load_database(release, database_url)
        else:
            demur("restore", running.unpack(release / "database.backup.gz", tmp_path / "backup"))
        compare(release, "database", read_and_carry_on(installation))


@pytest.mark.parametrize(
    ("release", "name"),
    [
        pytest.param(release, name, id=f"{release.name}-{name}")
        for release in RELEASES
        for name in read_json(release / "release.json")["retrainable"]
    ],
)
def test_retraining_finds_the_original_data_and_the_verdicts(release, name, tmp_path):
    with installed(release, tmp_path) as installation:
        running.load_database(release, installation.database)
        # The bundles name their data by the path that it had when they were made.
        shutil.copytree(release / "data", tmp_path / "data")
        for file in (tmp_path / "models").rglob("retraining.json"):
            file.write_text(file.read_text().replace(installation.facts["made_in"], str(tmp_path)))
        demur("retrain", name)
        with installation.serving() as service:
            today = service.get(f"/v1/models/{name}/versions")["versions"]
    frozen = read_json(release / "expected/database.json")["stored"]["versions"][name]["versions"]
    (in_service,) = [version for version in frozen if version["role"] == "in_service"]
    assert (today[-1]["number"], today[-1]["role"]) == (len(frozen) + 1, "challenger")
    assert today[-1]["model_version"] != in_service["model_version"]
    assert today[-1]["policies"].keys() >= in_service["policies"].keys()


@pytest.fixture(scope="module")
def todays_interface(tmp_path_factory):
    with installed(RELEASES[-1], tmp_path_factory.mktemp("interface")) as installation:
        return interface.snapshot(installation)


@pytest.mark.parametrize("name", ["openapi", "metrics", "flags", "settings", "python"])
def test_the_interface_takes_and_gives_what_it_did(name, todays_interface):
    newest, today = RELEASES[-1], todays_interface[name]
    frozen = read_json(newest / "interface" / f"{name}.json")
    if name == "openapi":
        check(newest, openapi_differences(frozen, today))
    elif name == "metrics":
        check(newest, differences(frozen, today, name))
    else:
        check(newest, schema_differences(frozen, today, name, is_input=True))
