import time
from concurrent.futures import ThreadPoolExecutor

import httpx

from tests.support.bad_uploads import converse, scenarios
from tests.support.review import eventually, ok
from tests.support.server import metric, serving
from tests.support.toy import SURE


def test_each_is_refused_and_leaves_nothing_behind_while_a_slow_link_is_served(store):
    def slowly():
        for piece in [SURE, *[bytes(20_000)] * 12]:
            yield piece
            time.sleep(0.25)

    limits = {"DEMUR_MAX_STALL_SECONDS": "2", "DEMUR_MAX_REQUEST_MB": "3"}
    cases = scenarios()
    with serving("--model-store", store, **limits) as server, ThreadPoolExecutor(16) as pool:
        port = httpx.URL(server.url).port
        found = {name: pool.submit(converse, port, **how) for name, (_, how) in cases.items()}
        assert (
            ok(httpx.post(f"{server.url}/v1/predict", content=slowly()))["prediction"]["label"]
            == "red"
        )
        statuses = {name: future.result() for name, future in found.items()}
        assert statuses == {name: status for name, (status, _) in cases.items()}
        eventually(lambda: metric(httpx.get(f"{server.url}/metrics"), "backlog_bytes") == 0)
        assert "Traceback" not in server.log.read_text()
