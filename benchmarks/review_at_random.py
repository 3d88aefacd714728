"""Three reviewers act at random: does a verdict change unasked, or a count go wrong?

Run from the top of the checkout: python -m benchmarks.review_at_random
"""

import tempfile
from pathlib import Path

from fastapi.testclient import TestClient

from demur.core.settings import Settings
from demur.http.app import create_app
from tests.support import postgres
from tests.support.review_machine import review_at_random
from tests.support.toy import toy_bundle, toy_policy

RUNS = 30
STEPS = 15


def main():
    with tempfile.TemporaryDirectory() as folder, postgres.cluster() as cluster:
        # With a promise, all these wrong answers would soon put the model on hold.
        policies = {"mean": toy_policy(rule="mean", guarantee=None)}
        bundle = toy_bundle(Path(folder) / "colours", policies=policies).folder
        for url in (f"sqlite:///{folder}/cases.sqlite3", cluster.new_database()):
            app = create_app(Settings(model_store=bundle, database=url, audit_rate=1))
            with TestClient(app, base_url="http://127.0.0.1") as client:
                happened = review_at_random(client, RUNS, STEPS)
            print(f"{url.partition(':')[0]}: no fault in {dict(happened)}", flush=True)


if __name__ == "__main__":
    main()
