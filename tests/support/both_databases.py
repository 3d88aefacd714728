"""A conftest that imports `make_client` from here runs its folder's tests on both databases."""

from functools import partial

import pytest


@pytest.fixture
def make_client(make_client, database_url):
    return partial(make_client, database=database_url)
