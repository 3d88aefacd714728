"""What does it cost to commit every accepted answer before its reply?

Run from the top of the checkout, on Linux: python -m benchmarks.record_cost
The model is tiny, so that the server's processor time is nearly all its own.
"""

import os
import statistics
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import httpx

from tests.support.review import ok
from tests.support.server import serving
from tests.support.toy import SURE, toy_bundle

REQUESTS, ROUNDS = 320, 3


def processor_seconds(server):
    fields = Path(f"/proc/{server.process.pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def milliseconds_each(server, clients):
    with httpx.Client(base_url=server.url, timeout=60) as http, ThreadPoolExecutor(clients) as pool:
        before = processor_seconds(server)
        list(pool.map(lambda _: ok(http.post("/v1/predict", content=SURE)), range(REQUESTS)))
        return 1_000 * (processor_seconds(server) - before) / REQUESTS


with ExitStack() as stack:
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    options = ("--model-store", toy_bundle(folder / "toy").folder)
    servers = {
        days: stack.enter_context(serving(*options, DEMUR_LABEL_DAYS=days, DEMUR_AUDIT_RATE="0"))
        for days in ("0", "30")
    }
    for clients in (1, 32):
        rounds = [[milliseconds_each(s, clients) for s in servers.values()] for _ in range(ROUNDS)]
        without, kept = map(statistics.median, zip(*rounds, strict=True))
        print(f"{clients:2} clients: {without:.2f} ms with no record, {kept:.2f} ms with it")
