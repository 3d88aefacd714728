"""A conftest that imports `make_client` from here runs its folder's tests on both databases."""

from functools import partial

import pytest

# For a test whose queries all run on PostgreSQL in other tests, and that is not about locks,
# concurrency, sorting, or the values that a column takes.
on_sqlite = pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)


@pytest.fixture
def make_client(make_client, database_url):
    return partial(make_client, database=database_url)
