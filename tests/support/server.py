"""The real `demur serve`, as a process of its own on a free loopback port."""

import multiprocessing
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
PRELOADED = ["demur.cli", "demur.http.server", "demur.storage.migrations", "pytest", __name__]


@dataclass
class Server:
    url: str
    process: subprocess.Popen | multiprocessing.process.BaseProcess
    log: Path


@contextmanager
def serving(*arguments, **variables):
    with tempfile.TemporaryDirectory() as folder, (Path(folder) / "log").open("w") as output:
        log = Path(output.name)
        process = subprocess.Popen(
            [*DEMUR, *_words(arguments)],
            env=_environment(folder, variables),
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
        try:
            yield Server(_wait_until_ready(lambda: process.poll() is None, log), process, log)
        finally:
            _kill_with_children(process)
            process.wait()


@contextmanager
def serving_forked(*arguments, **variables):
    """As `serving`, but seconds quicker: it is forked from a process that has done the imports.

    A test of starting, stopping, workers or memory needs `serving`.
    """
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOADED)
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder) / "log"
        log.touch()
        given = (_words(arguments), _environment(folder, variables), log)
        process = context.Process(target=_run_demur, args=given)
        process.start()
        try:
            yield Server(_wait_until_ready(process.is_alive, log), process, log)
        finally:
            _kill_with_children(process)
            process.join()


def _run_demur(words, environment, log):
    from demur.cli import main

    os.setsid()
    os.environ.clear()
    os.environ.update(environment)
    with log.open("w") as output:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(output.fileno(), stream.fileno())
    main(words)


def _words(arguments):
    return ["serve", "--port", "0", *map(str, arguments)]


def _environment(folder, variables):
    return os.environ | {"DEMUR_DATA_DIR": folder, "DEMUR_AUDIT_RATE": "0"} | variables


def _kill_with_children(process):
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)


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


def _wait_until_ready(is_running, log):
    """Return the server's address."""
    deadline = time.monotonic() + PATIENCE
    while is_running() and time.monotonic() < deadline:
        found = re.search(r'Demur is at (http://\S+?)["\n]', log.read_text())
        if found:
            httpx.get(f"{found[1]}/readyz", timeout=PATIENCE).raise_for_status()
            return found[1]
        time.sleep(0.05)
    raise AssertionError(f"The server did not start:\n{log.read_text()}")
