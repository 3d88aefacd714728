"""The real `demur serve`, as a process of its own on a free loopback port."""

import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx
from prometheus_client.parser import text_string_to_metric_families

DEMUR = [sys.executable, "-m", "demur"]
PATIENCE = 120


@dataclass
class Server:
    url: str
    process: subprocess.Popen
    log: Path


@contextmanager
def serving(*arguments, **variables):
    with tempfile.TemporaryDirectory() as folder, (Path(folder) / "log").open("w") as output:
        log = Path(output.name)
        process = subprocess.Popen(
            [*DEMUR, "serve", "--port", "0", *map(str, arguments)],
            env=os.environ | {"DEMUR_DATA_DIR": folder, "DEMUR_AUDIT_RATE": "0"} | variables,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
        try:
            url = _wait_for_address(process, log)
            httpx.get(f"{url}/readyz", timeout=PATIENCE).raise_for_status()
            yield Server(url, process, log)
        finally:
            # The whole group, since a server may have workers.
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def metric(reply, name, **labels):
    """The sum of a reply from /metrics over the series with this name and these labels."""
    assert reply.status_code == 200, reply.text
    found = [
        sample.value
        for family in text_string_to_metric_families(reply.text)
        for sample in family.samples
        if sample.name == f"demur_{name}" and labels.items() <= sample.labels.items()
    ]
    return sum(found) if found else None


def _wait_for_address(process, log):
    deadline = time.monotonic() + PATIENCE
    while process.poll() is None and time.monotonic() < deadline:
        if found := re.search(r'Demur is at (http://\S+?)["\n]', log.read_text()):
            return found[1]
        time.sleep(0.05)
    raise AssertionError(f"The server did not start:\n{log.read_text()}")
