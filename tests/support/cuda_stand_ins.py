"""ONNX Runtime's real CUDA provider, on stand-ins for NVIDIA's libraries. Needs Linux and gcc.

Usage: python -m tests.support.cuda_stand_ins [BUNDLE...]

The stand-ins copy memory and count calls, and their kernels do nothing. That is enough to see
where each node is placed, and what a batch asks of the GPU. No number is computed.
"""

import ctypes
import gc
import json
import re
import subprocess
import sys
import tempfile
import threading
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from demur.bundles.bundle import Bundle
from demur.core.settings import Settings
from demur.models import loading
from demur.models.discovery import shipped_store
from demur.runtime import replays, session
from demur.runtime.class_sums import summing_graph
from demur.runtime.gpu_graph import GpuGraph
from demur.runtime.gpu_thread import on_gpu_thread
from demur.runtime.rewrites import rewrite_head
from demur.runtime.trunk import take_bytes
from tests.support.toy import many_classes_bundle, toy_bundle

PROVIDER = Path(find_spec("onnxruntime").origin).parent / "capi/libonnxruntime_providers_cuda.so"
IMAGES = np.ones((4, 8, 8, 3), np.uint8)
COUNTED = ("allocations", "uploads", "downloads", "kernels", "replays")
WATCHED = ("held", "frees", "strays", "gpu_thread")
# A block's size is kept just before it.
ALLOCATE = (
    "(long **p, long n) { allocations++; *p = (long *)calloc(1, n + 64) + 8; "
    "(*p)[-1] = n; held += n; return 0; }"
)
DESTROY = "frees++; strays += gpu_thread != pthread_self(); return 0;"
FREE = f"(long *p) {{ if (p) held -= p[-1], free(p - 8); {DESTROY} }}"
COPY = (
    "(void *to, void *from, long n, int kind) "
    "{ uploads += kind == 1; downloads += kind == 2; memmove(to, from, n); return 0; }"
)
HANDLE = "(void **p) { *p = malloc(1); return 0; }"
BODIES = {
    **dict.fromkeys(("cudaMalloc", "cudaMallocHost", "cudaHostAlloc"), ALLOCATE),
    **dict.fromkeys(("cudaFree", "cudaFreeHost"), FREE),
    **dict.fromkeys(("cudaStreamDestroy", "cudaGraphExecDestroy"), f"() {{ {DESTROY} }}"),
    **dict.fromkeys(("cudaMemcpy", "cudaMemcpyAsync"), COPY),
    **dict.fromkeys(("cudaStreamCreateWithFlags", "cudaGraphInstantiate", "cudnnCreate"), HANDLE),
    **dict.fromkeys(("cudaLaunchKernel", "__cudaLaunchKernel"), "() { kernels++; return 0; }"),
    "cudaStreamEndCapture": "(void *stream, void **p) { *p = malloc(1); return 0; }",
    "cudaGraphLaunch": "() { replays++; return 0; }",
    "cudaGetDeviceCount": "(int *n) { *n = 1; return 0; }",
    "cudaGetDevice": "(int *n) { *n = 0; return 0; }",
    "cuDriverGetVersion": "(int *n) { *n = 13000; return 0; }",
    "cuDeviceGetCount": "(int *n) { *n = 1; return 0; }",
}
# What Demur itself asks of the driver, before it opens a session.
ASKED = ["cuInit", "cuDriverGetVersion"]
ASKED += [f"cuDeviceGet{what}" for what in ("", "Count", "Name", "Attribute")]


def load_stand_ins(folder):
    """Return the counters, by name."""
    listing = subprocess.check_output(["nm", "-D", "--undefined-only", PROVIDER], text=True)
    header = subprocess.check_output(["readelf", "-d", PROVIDER], text=True)
    libraries = {name: [] for name in re.findall(r"NEEDED.*\[(libcu.*)\]", header)}
    for name, version in re.findall(r" (_*cu\w+)(?:@(\S+))?$", listing, re.MULTILINE):
        libraries[version or "libcuda.so.1"].append(name)
    libraries["libcuda.so.1"] += ASKED
    # The provider looks these up by name, so they are not among its symbols.
    constants = subprocess.check_output(["readelf", "-p", ".rodata", PROVIDER])
    libraries["libcudnn.so.9"] = map(bytes.decode, re.findall(rb" (cudnn\w+)\n", constants))
    loaded = {}
    for library, names in libraries.items():
        source = "".join(f"#include <{name}.h>\n" for name in ("pthread", "stdlib", "string"))
        source += f"long {', '.join(COUNTED + WATCHED)};\n"
        source += "".join(f"long {n}{BODIES.get(n, '() { return 0; }')}\n" for n in set(names))
        flags = ["-shared", "-fPIC", f"-Wl,-Bsymbolic,-soname,{library},--default-symver"]
        command = ["gcc", *flags, "-xc", "-", "-o", folder / library]
        subprocess.run(command, input=source, text=True, check=True)
        loaded[library.partition(".")[0]] = ctypes.CDLL(str(folder / library), ctypes.RTLD_GLOBAL)
    return {name: ctypes.c_long.in_dll(loaded["libcudart"], name) for name in COUNTED + WATCHED}


def stranded(graph):
    """Its operations on the CPU. Opening fails if any of them does more than compute a shape."""
    ort = session.load_onnxruntime()
    options = ort.SessionOptions()
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    providers = [(session.CUDA, session.CUDA_OPTIONS | {"enable_cuda_graph": "1"}), session.CPU]
    opened = ort.InferenceSession(graph, options, providers, enable_fallback=False)
    assert opened.get_providers()[0] == session.CUDA
    parts = opened.get_provider_graph_assignment_info()
    return sorted({n.op_type for p in parts if p.ep_name == session.CPU for n in p.get_nodes()})


def graphs(folders):
    yield from {f"sums of rank {rank}": summing_graph(rank) for rank in (2, 4)}.items()
    for bundle in map(Bundle.open, folders):
        yield f"{bundle.name} trunk", take_bytes(bundle.read("trunk.onnx"))
        if bundle.manifest.noise:
            head, _ = rewrite_head(bundle.read("head.onnx"), bundle.manifest.noise, None, False)
            yield f"{bundle.name} head", head


def calls_of_a_batch(bundle, counters, **settings):
    on_cuda = Settings(device="cuda", **settings)
    predictor = loading.open_predictor(bundle, on_cuda, require_noise=False)
    before = {name: counters[name].value for name in COUNTED}
    predictor.assess(IMAGES)
    return {name: counters[name].value - before[name] for name in COUNTED}


def memory_for(make, counters):
    """The bytes that it takes, and those that stay after this thread has dropped it."""

    def held():
        gc.collect()
        return on_gpu_thread(lambda: counters["held"].value)

    before, made = held(), make()
    taken = held() - before
    del made
    return {"bytes taken": taken, "bytes kept": max(0, held() - before)}


def used(bundle, **settings):
    """With a batch whose draws were never recorded, which outlives its model."""
    on_cuda = Settings(device="cuda", **settings)
    batch = loading.open_predictor(bundle, on_cuda, require_noise=False).source.begin(IMAGES)
    return batch, batch.draw(np.arange(3), 0, 7), batch.plain()


def error_of_a_run(graph):
    try:
        GpuGraph(graph, Settings(device="cuda")).run({"logits": np.zeros((3, 3), "f4")}, None)
    except RuntimeError as error:
        return error


if __name__ == "__main__":
    # Or the start-up check would rightly refuse numbers that no kernel has computed.
    loading.TOLERANCE = replays.TOLERANCE = 1e30
    with tempfile.TemporaryDirectory() as scratch:
        counters = load_stand_ins(Path(scratch))
        counters["gpu_thread"].value = on_gpu_thread(threading.get_ident)
        few, many = toy_bundle(Path(scratch, "few")), many_classes_bundle(Path(scratch, "many"))
        folders = map(Path, sys.argv[1:] or sorted(shipped_store().iterdir()))
        lasting = GpuGraph(summing_graph(2), Settings(device="cuda"))
        found = {
            "on the CPU": on_gpu_thread(lambda: {n: stranded(g) for n, g in graphs(folders)}),
            "few classes": calls_of_a_batch(few, counters),
            "many classes": calls_of_a_batch(many, counters),
            "without CUDA graphs": calls_of_a_batch(few, counters, cuda_graphs="off"),
            "an upload": memory_for(lambda: lasting.upload(np.ones(2**24, "f4")), counters),
            "models": memory_for(lambda: (used(many), used(few, cuda_graphs="off")), counters),
            "a model that failed": memory_for(lambda: error_of_a_run(summing_graph(2)), counters),
            "frees": counters["frees"].value,
            "frees off the GPU's thread": counters["strays"].value,
        }
    print(json.dumps(found))
