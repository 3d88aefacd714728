"""Start-up time and memory. Usage: python -m benchmarks.footprint serve|bulk|store [COUNT]

Run scripts/bench once first, for its images and its model with one view.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.speed.load import drive, png, request
from benchmarks.speed.places import STORE, TEST_IMAGES
from benchmarks.speed.servers import DEMUR, running

os.environ |= {"DEMUR_MODEL_STORE": str(STORE / "cifar10")}
count = int(sys.argv[2]) if len(sys.argv) > 2 else 100_000
files = [png(image) for image in np.load(TEST_IMAGES)["images"]]


def memory(process):
    status = Path(f"/proc/{process.pid}/status").read_text()
    now, peak = (
        int(re.search(rf"{key}:\s+(\d+)", status)[1]) / 976.6 for key in ("VmRSS", "VmHWM")
    )
    return f"{now:.0f} MB resident, {peak:.0f} MB at the peak"


def serve():
    requests = [request("/v1/predict", file, "image/png") for file in files]
    started = time.perf_counter()
    with running(DEMUR, requests[0]) as (port, server):
        print(f"First answer after {time.perf_counter() - started:.1f} s: {memory(server)}")
        for tenth in range(1, 11):
            rate, _, _ = drive(port, requests, 32, 600, count // 10)
            print(f"{tenth * count // 10:,} requests, {rate:.0f}/s: {memory(server)}", flush=True)
        longer = [request("/v1/predict?samples=1000", file, "image/png") for file in files[:320]]
        drive(port, longer, 32, 600, len(longer))
        print(f"T = 1,000: {memory(server)}")


def bulk():
    with tempfile.TemporaryDirectory() as folder:
        for number in range(count):
            content = b"junk" if number % 10_000 == 5 else files[number % len(files)]
            Path(folder, f"{number}.png").write_bytes(content)
        started = time.perf_counter()
        command = [".venv/bin/demur", "predict", folder, "--format", "jsonl"]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
            for done, _ in enumerate(process.stdout, start=1):
                if done == 1 or done % (count // 10) == count // 20:
                    print(
                        f"{done:,}, {time.perf_counter() - started:.0f} s: {memory(process)}",
                        flush=True,
                    )
        print(f"{done:,} lines in {time.perf_counter() - started:.0f} s")


def store():
    """COUNT copies of the model, of which three are used, and then all under a budget of 400 MB."""
    with tempfile.TemporaryDirectory() as folder:
        for number in range(count):
            shutil.copytree(STORE / "cifar10", Path(folder, f"m{number}"))
        asks = [request(f"/v1/predict?model=m{n}", files[n], "image/png") for n in range(count)]
        variables = {"DEMUR_MODEL_STORE": folder, "DEMUR_MEMORY_MB": "400"}
        with running(DEMUR, asks[0], **variables) as (port, server):
            for used in (1, 3, count):
                drive(port, asks[:used], 1, 600, used)
                print(f"{used} of {count} models used: {memory(server)}", flush=True)


{"serve": serve, "bulk": bulk, "store": store}[sys.argv[1]]()
