"""A server on the device under mixed requests at once, against its answers on the CPU."""

import gc
import io
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import torch
from PIL import Image

from benchmarks.gpu.comparing import JUMPY, TOLERANCE
from benchmarks.gpu.material import disc
from benchmarks.gpu.models import made
from benchmarks.speed.servers import running
from demur import load
from demur.models.loading import open_predictor
from demur.runtime.gpu_thread import on_gpu_thread

CLIENTS = 16
LOADS, MOST_KEPT_MEGABYTES = 8, 64
# Replays, runs that were never recorded, and further models, which load while the first answers.
QUERIES = (
    {"model": "cifar10"},
    {"model": "cifar10", "samples": 30},
    {"model": "cifar10", "policy": "risk-2-fast"},
    {"model": "segmentation"},
    {"model": "imported-laplace", "include": "heatmap"},
)
READY = b"GET /readyz HTTP/1.1\r\nHost: 127.0.0.1\r\n\r\n"
SERVE = [sys.executable, "-m", "demur", "serve", "--port", "{port}"]


def _png(generator, number):
    file = io.BytesIO()
    Image.fromarray(disc(generator, generator.integers(40, 200), number % 3)[0]).save(file, "PNG")
    return file.getvalue()


def check_serving(work, settings):
    """Return a sentence, or raise an error that says what differs."""
    names, generator = {query["model"] for query in QUERIES}, np.random.default_rng(2)
    for name in names:
        shutil.copytree(made(name, work, settings.device).folder, work / "store" / name)
    count, repeats = (5, 1) if settings.as_on_gpu else (50, 10)
    requests = [(_png(generator, n), QUERIES[n % len(QUERIES)]) for n in range(count)]
    variables = {
        "DEMUR_MODEL_STORE": str(work / "store"),
        "DEMUR_DEFAULT_MODEL": "cifar10",
        "DEMUR_DEVICE": settings.device,
        "DEMUR_AS_ON_GPU": str(settings.as_on_gpu),
    }
    with (
        running(SERVE, READY, **variables) as (port, _),
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120, trust_env=False) as client,
        ThreadPoolExecutor(CLIENTS) as pool,
    ):

        def send(request):
            reply = client.post("/v1/predict", content=request[0], params=request[1])
            return reply.raise_for_status().json()

        replies = list(pool.map(send, requests * repeats))

    on_cpu, differences = {name: load(work / "store" / name, device="cpu") for name in names}, []
    for number, (file, query) in enumerate(requests):
        options = {key: value for key, value in query.items() if key in ("samples", "policy")}
        expected = on_cpu[query["model"]].predict(file, **options).model_dump()
        for found in replies[number::count]:
            if found["referral"]["refer"] != expected["referral"]["refer"]:
                raise RuntimeError(f"A decision differs, for {query}.")
            steady = found["uncertainty"].keys() - JUMPY
            differences += [found["uncertainty"][s] - expected["uncertainty"][s] for s in steady]
    sentence = f"In {len(replies)} replies, scores differ by {np.abs(differences).max():.0e}."
    if not np.abs(differences).max() <= TOLERANCE:
        raise RuntimeError(sentence)
    return sentence


def check_unloading(work, settings):
    """Models are dropped on other threads while more are recorded, and their memory comes back."""
    bundle = made("imported-dropout", work, settings.device)

    def open_and_drop(_):
        return open_predictor(bundle, settings).settings.cuda_graphs

    def free_megabytes():
        gc.collect()
        return on_gpu_thread(
            lambda: 0 if settings.as_on_gpu else torch.cuda.mem_get_info()[0] / 1e6
        )

    usual = open_and_drop(0)  # The first also loads CUDA's libraries and kernels, which stay.
    before = free_megabytes()
    with ThreadPoolExecutor(4) as pool:
        if set(pool.map(open_and_drop, range(LOADS))) != {usual}:
            raise RuntimeError("A recording failed beside other models.")
    kept = before - free_megabytes()
    sentence = f"After {LOADS} loads, {kept:.0f} MB more of the GPU's memory is in use."
    if kept > MOST_KEPT_MEGABYTES:
        raise RuntimeError(sentence)
    return sentence
