"""Ways to make a real database fail, and a crowd of callers that meets the failure."""

import sqlite3
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress

import psycopg
import pytest

from tests.support.review import answer, post
from tests.support.toy import UNSURE


@contextmanager
def locked(url):
    """Another program keeps writers out, and lets readers in."""
    if url.startswith("sqlite"):
        with closing(sqlite3.connect(url.removeprefix("sqlite:///"), timeout=60)) as connection:
            connection.execute("BEGIN IMMEDIATE")
            yield
    else:
        with psycopg.connect(url) as connection:
            connection.execute("LOCK TABLE review_cases IN EXCLUSIVE MODE")
            yield


@contextmanager
def small_disk(folder, megabytes=16):
    folder.mkdir()
    command = ["mount", "-t", "tmpfs", "-o", f"size={megabytes}m", "tmpfs", folder]
    if subprocess.run(command, capture_output=True).returncode:
        pytest.skip("This user may not mount a small disk")
    try:
        yield folder
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


def fill(folder):
    filler = folder / "filler"
    with filler.open("wb", buffering=0) as file, suppress(OSError):
        while True:
            file.write(bytes(2**16))
    return filler


def writers(client, case, count, image=UNSURE, label="red"):
    """Predictions, claims and verdicts, each as a function that makes its request."""
    kinds = (
        lambda: client.post("/v1/predict", content=image),
        lambda: post(client, "claim"),
        lambda: answer(client, case, label),
    )
    return [kinds[number % len(kinds)] for number in range(count)]


def all_at_once(requests):
    """Each request's reply, and the longest that any of them took."""

    def timed(request):
        started = time.monotonic()
        return request(), time.monotonic() - started

    with ThreadPoolExecutor(len(requests)) as pool:
        replies, seconds = zip(*pool.map(timed, requests), strict=True)
    return replies, max(seconds)
