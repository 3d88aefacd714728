"""The rows that need a server. It has one core to itself, and the load generator another."""

import base64
import io
import json
import os
import statistics
import sys
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
import psutil
from PIL import Image

import demur
from benchmarks.speed.load import drive, jpeg, png, request
from benchmarks.speed.places import STORE
from benchmarks.speed.servers import DEMUR, running
from benchmarks.speed.timing import Row, milliseconds, ratio, take_turns

CLIENTS, ROUNDS, SECONDS = 32, 4, 1.5
LITSERVE = [sys.executable, "-m", "benchmarks.speed.peer_litserve", "{port}"]
BENTOML = [
    *(sys.executable, "-m", "bentoml", "serve", "benchmarks.speed.peer_bentoml:Peer"),
    *("--host", "127.0.0.1", "--port", "{port}"),
]
SERVER_CORE, CLIENT_CORE, *_ = sorted(os.sched_getaffinity(0))


@contextmanager
def on_core(core):
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {core})
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)


def pause(server, paused=True):
    """An idle server still polls, on the core that the next contender needs."""
    parent = psutil.Process(server.pid)
    for process in (parent, *parent.children(recursive=True)):
        process.suspend() if paused else process.resume()


def contenders(files):
    """name: (command, variables, requests). Each peer runs with several settings."""
    encoded = [base64.b64encode(file).decode() for file in files]

    def as_json(wrap):
        return [
            request("/predict", json.dumps(wrap(e)).encode(), "application/json") for e in encoded
        ]

    def raw(query):
        return [request(f"/v1/predict{query}", file, "application/octet-stream") for file in files]

    lit, bento = as_json(lambda e: {"image": e}), as_json(lambda e: {"images": [e]})
    return {
        "queue off": (DEMUR, {}, raw("?queue=false")),
        "queue on": (DEMUR, {}, raw("")),
        "LitServe, batches of 16": ([*LITSERVE, "16", "0.005"], {}, lit),
        "LitServe, batches of 32": ([*LITSERVE, "32", "0.02"], {}, lit),
        "LitServe, batches of 16, fast queue": ([*LITSERVE, "16", "0.005", "fast"], {}, lit),
        "BentoML, batches of 16": (BENTOML, {"BATCH_SIZE": "16"}, bento),
        "BentoML, batches of 32": (BENTOML, {"BATCH_SIZE": "32"}, bento),
    }


def engine_rate(model, files):
    """From the same files to assessments, in full batches."""
    with on_core(SERVER_CORE):
        started, done = time.perf_counter(), 0
        while time.perf_counter() - started < SECONDS:
            batch = files[done % len(files) :][:CLIENTS]
            done += len(model.assess(np.array([model.read(file) for file in batch])))
        return done / (time.perf_counter() - started)


def small_files(images, device):
    files = [png(image) for image in images[:640]]
    return throughput("32-pixel PNGs to `cifar10`", "cifar10", files, device)


def photographs(images, device):
    """The int8 model, since a slower one would hide the server's share."""
    files = [jpeg(image, (224, 224)) for image in images[:320]]
    return throughput("224-pixel JPEGs to ResNet-50 in int8", "resnet50-10-int8", files, device)


def throughput(work, model_name, files, device):
    with on_core(SERVER_CORE):
        model = demur.load(STORE / model_name, device=device)
    rates, slowest = {"engine": []}, {}
    with ExitStack() as stack, on_core(CLIENT_CORE):
        served = {}
        for name, (command, variables, requests) in contenders(files).items():
            variables |= {"DEMUR_DEVICE": device, "BENTOML_DO_NOT_TRACK": "true"}
            variables |= {"DEMUR_MODEL_STORE": str(STORE / model_name)}
            started = running(command, requests[0], SERVER_CORE, **variables)
            port, server = stack.enter_context(started)
            _, _, reply = drive(port, requests, CLIENTS, SECONDS)
            assert float(reply.split(b'"sigma_pred":')[1].split(b",")[0]) > 0, name
            served[name] = server, port, requests
            stack.callback(pause, server, False)
            pause(server)
        for _ in range(ROUNDS):
            rates["engine"].append(engine_rate(model, files))
            for name, (server, port, requests) in served.items():
                pause(server, False)
                drive(port, requests, CLIENTS // 4, 0.1)
                rate, latencies, _ = drive(port, requests, CLIENTS, SECONDS)
                pause(server)
                rates.setdefault(name, []).append(rate)
                slowest.setdefault(name, []).append(float(np.quantile(latencies, 0.99)))

    def row(measure, ours, against, name, form):
        figures = (f"{statistics.median(rates[each]):.0f} images/s" for each in (ours, name))
        return Row(
            measure,
            next(figures),
            against,
            next(figures),
            ratio(rates[ours], rates[name], form),
        )

    measure = f"HTTP, {CLIENTS} clients, {work}"
    yield row(measure, "queue off", "the model without HTTP", "engine", "{:.0%}")
    for peer in ("LitServe", "BentoML"):
        settings = [name for name in rates if name.startswith(peer)]
        best = max(settings, key=lambda name: statistics.median(rates[name]))
        yield row("The same", "queue off", best, best, "{:.2f}x")
        best = min(settings, key=lambda name: statistics.median(slowest[name]))
        ours, theirs = slowest["queue off"], slowest[best]
        figures = milliseconds(ours), best, milliseconds(theirs), ratio(theirs, ours, "{:.2f}x")
        yield Row("The same, 99th percentile of latency", *figures)
    yield row("The same, queue on", "queue on", "queue off", "queue off", "{:.0%}")


def large_jpeg(images, device):
    with Image.open(Path(demur.__file__).parent / "web/static/samples/cat.jpg") as cat:
        photograph = jpeg(np.asarray(cat), (4000, 3000))
    message = request("/v1/predict?queue=false", photograph, "image/jpeg")

    variables = {"DEMUR_DEVICE": device, "DEMUR_MODEL_STORE": str(STORE / "cifar10")}

    def pillow(_):
        with on_core(SERVER_CORE):
            Image.open(io.BytesIO(photograph)).convert("RGB").resize((32, 32))

    with (
        running(DEMUR, message, SERVER_CORE, **variables) as (port, _),
        on_core(CLIENT_CORE),
    ):
        times = take_turns({"demur": lambda _: drive(port, [message], 1, 0), "pillow": pillow}, 9)
    yield Row(
        f"A 12-megapixel JPEG of {len(photograph) / 1e6:.1f} MB, bytes to HTTP reply",
        milliseconds(times["demur"]),
        "Pillow's plain decode and resize alone",
        milliseconds(times["pillow"]),
        ratio(times["pillow"], times["demur"]),
    )
