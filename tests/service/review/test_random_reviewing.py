"""`python -m benchmarks.review_at_random` does the same for much longer, and on PostgreSQL too."""

import pytest

from tests.support.review_machine import review_at_random


@pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)
def test_no_verdict_changes_unasked_and_every_count_equals_a_recount(make_client):
    happened = review_at_random(make_client(audit_rate=1), runs=12, steps=10)
    assert min(happened["changes"], happened["refusals"]) > 10
