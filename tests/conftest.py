import functools
import gc
import os
import shutil
import time
from contextlib import ExitStack
from pathlib import Path

import pytest
import typer.main
from fastapi.testclient import TestClient
from hypothesis import settings

from demur.core.settings import Settings
from demur.http.app import create_app
from tests.support import postgres
from tests.support.quick_schema import quick_upgrade
from tests.support.toy import toy_bundle

# `demur train` would fetch pretrained weights. The library reads these when it is imported.
os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(Path(__file__).with_name("no-hub"))}

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")

# These start first, so that no worker is left with one when the others have finished.
LONGEST_FILES = {"test_train", "test_review_page", "test_frozen", "test_manual", "test_deploy"}
# The tests make many small objects, and few cycles.
gc.set_threshold(20_000)


def starting_order(item):
    if item.path.stem in LONGEST_FILES:
        return 0
    # The service's files are mostly shorter than those of training.
    return 1 if item.nodeid.startswith("tests/training/") else 2


def pytest_collection_modifyitems(items):
    items.sort(key=starting_order)
    # Otherwise each full garbage collection scans all of torch, and stalls the servers under test.
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def _isolated_environment(tmp_path_factory):
    """Neither the developer's settings nor their data take part in a test."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("DEMUR_")]:
            patch.delenv(name)
        patch.setenv("XDG_DATA_HOME", str(tmp_path_factory.mktemp("data-home")))
        yield


@pytest.fixture(scope="session", autouse=True)
def _no_repeated_setting_up():
    with pytest.MonkeyPatch.context() as patch:
        # PostgreSQL, a database that is not empty, and every process of its own still migrate.
        patch.setattr("demur.storage.migrations.upgrade", quick_upgrade)
        # Typer would read every command's signature anew for each call of `demur`.
        patch.setattr(typer.main, "get_command", functools.cache(typer.main.get_command))
        yield


@pytest.fixture
def store(tmp_path):
    """A model store that holds the toy bundle as `colours`."""
    return toy_bundle(tmp_path / "store" / "colours").folder.parent


@pytest.fixture
def make_client(store, tmp_path):
    """Start the app on `store`, with any other settings. Audits are off, since they are random."""
    usual = {"model_store": store, "data_dir": tmp_path / "data", "audit_rate": 0}
    with ExitStack() as stack:

        def start(**overrides):
            app = create_app(Settings(**usual | overrides))
            return stack.enter_context(TestClient(app, base_url="http://127.0.0.1"))

        yield start


@pytest.fixture
def client(make_client):
    return make_client()


@pytest.fixture(scope="session")
def postgres_cluster():
    if postgres.find_programs() is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("PostgreSQL is not installed")
    with postgres.cluster() as cluster:
        yield cluster


@pytest.fixture(params=["sqlite", "postgresql"])
def database_url(request, tmp_path):
    """An empty database of each kind."""
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path / 'cases.sqlite3'}"
    return request.getfixturevalue("postgres_cluster").new_database()


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    if firefox := os.environ.get("TEST_FIREFOX"):
        with sync_playwright() as playwright:
            yield playwright.firefox.launch(channel="moz-firefox", executable_path=firefox)
        return
    # The headless shell is the same engine, and opens a page with a fraction of the work.
    names = ("chromium-headless-shell", "chromium", "chromium-browser", "google-chrome")
    path = next(filter(None, map(shutil.which, names)), None)
    if path is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Chromium is not on the PATH")
    with sync_playwright() as playwright:
        chromium = playwright.chromium.launch(executable_path=path, args=["--disable-quic"])
        yield chromium
        chromium.close()


@pytest.fixture
def skip_ahead(monkeypatch):
    """Move the wall clock on by some seconds."""

    def skip(seconds):
        before = time.time
        monkeypatch.setattr(time, "time", lambda: before() + seconds)

    return skip
