"""`python -m benchmarks.review_at_random` does the same for much longer, and on PostgreSQL too."""

from tests.support.both_databases import on_sqlite
from tests.support.review_machine import review_at_random
from tests.support.toy import toy_bundle, toy_policy


@on_sqlite
def test_no_verdict_changes_unasked_and_every_count_equals_a_recount(store, make_client):
    # With a promise, all these wrong answers would soon put the model on hold.
    toy_bundle(store / "m", policies={"p": toy_policy(rule="mean", guarantee=None)})
    happened = review_at_random(make_client(audit_rate=1, default_model="m"), runs=12, steps=10)
    assert min(happened["changes"], happened["refusals"]) > 10
