"""Short runs of what `benchmarks/review_crashes.py` does at length."""

import httpx

from tests.support.crashes import Acknowledged, kill_under_load
from tests.support.review import WEBHOOK_SECRET, answer, eventually, ok, receiving, send
from tests.support.server import serving_forked


def test_sigkill_loses_no_case_verdict_or_message(store, database_url):
    arguments, acknowledged = ("--model-store", store, "--database", database_url), Acknowledged()
    with receiving() as receiver:
        hook = {"DEMUR_WEBHOOK_URL": receiver.url, "DEMUR_WEBHOOK_SECRET": WEBHOOK_SECRET}
        receiver.status = 503
        with (
            serving_forked(*arguments, **hook) as server,
            httpx.Client(base_url=server.url) as client,
        ):
            case = send(client)
            ok(answer(client, case, "red"))
            eventually(lambda: ok(client.get("/v1/stats"))["webhook"]["last_error"])
        with serving_forked(*arguments) as server:
            kill_under_load(server, acknowledged, after_verdicts=10)
        receiver.status = 204
        with serving_forked(*arguments, **hook) as server:
            assert acknowledged.check(server) == {"lost_cases": 0, "lost_verdicts": 0, "doubled": 0}
            eventually(lambda: any(m["data"].get("id") == case for m in receiver.messages))
