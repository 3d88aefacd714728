import time
from functools import partial

import pytest


@pytest.fixture
def make_client(make_client, database_url):
    """Every test here that starts the app runs on both databases."""
    return partial(make_client, database=database_url)


@pytest.fixture
def skip_ahead(monkeypatch):
    """Move the wall clock on by some seconds."""

    def skip(seconds):
        before = time.time
        monkeypatch.setattr(time, "time", lambda: before() + seconds)

    return skip
