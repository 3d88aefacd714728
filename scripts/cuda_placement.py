"""Checks, with no GPU, that every op of the shipped graphs has a CUDA kernel. Needs Linux and gcc.

ONNX Runtime's real CUDA provider is loaded on top of stand-ins for NVIDIA's libraries, which do
nothing. That is enough for it to place each node. No number is computed, so this proves no more.
"""

import ctypes
import re
import subprocess
import sys
import tempfile
from collections import Counter, defaultdict
from importlib.util import find_spec
from pathlib import Path

from demur.bundles.bundle import Bundle
from demur.bundles.discovery import shipped_store
from demur.runtime import session
from demur.runtime.rewrites import rewrite_head
from demur.runtime.tuning import ON_CUDA

PROVIDER = Path(find_spec("onnxruntime").origin).parent / "capi/libonnxruntime_providers_cuda.so"
ALLOCATE = "(void **p, long n) { *p = calloc(1, n); return 0; }"
BODIES = {
    "cudaMalloc": ALLOCATE,
    "cudaMallocHost": ALLOCATE,
    "cudaHostAlloc": ALLOCATE,
    "cudaGetDeviceCount": "(int *n) { *n = 1; return 0; }",
    "cudaGetDevice": "(int *n) { *n = 0; return 0; }",
    "cuDriverGetVersion": "(int *n) { *n = 13000; return 0; }",
    "cuDeviceGetCount": "(int *n) { *n = 1; return 0; }",
}
# What Demur itself asks of the driver, before it opens a session.
ASKED = ["cuInit", "cuDriverGetVersion"]
ASKED += [f"cuDeviceGet{what}" for what in ("", "Count", "Name", "Attribute")]


def load_stand_ins(folder):
    listing = subprocess.check_output(["nm", "-D", "--undefined-only", PROVIDER], text=True)
    header = subprocess.check_output(["readelf", "-d", PROVIDER], text=True)
    libraries = {name: [] for name in re.findall(r"NEEDED.*\[(libcu.*)\]", header)}
    for name, version in re.findall(r" (_*cu\w+)(?:@(\S+))?$", listing, re.MULTILINE):
        libraries[version or "libcuda.so.1"].append(name)
    libraries["libcuda.so.1"] += ASKED
    # The provider looks these up when a session opens, so they are not among its symbols.
    libraries["libcudnn.so.9"] = ["cudnnCreate", "cudnnSetStream", "cudnnDestroy"]
    for library, names in libraries.items():
        source = "".join(
            f"long {name}{BODIES.get(name, '() { return 0; }')}\n" for name in set(names)
        )
        flags = ["-shared", "-fPIC", f"-Wl,-soname,{library},--default-symver"]
        command = ["gcc", *flags, "-include", "stdlib.h", "-xc", "-", "-o", folder / library]
        subprocess.run(command, input=source, text=True, check=True)
        ctypes.CDLL(str(folder / library), ctypes.RTLD_GLOBAL)


def placement(graph):
    ort = session._onnxruntime()
    options = ort.SessionOptions()
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    providers = [(session.CUDA, session.CUDA_OPTIONS), session.CPU]
    opened = ort.InferenceSession(graph, options, providers, enable_fallback=False)
    places = defaultdict(Counter)
    for part in opened.get_provider_graph_assignment_info():
        places[part.ep_name].update(node.op_type for node in part.get_nodes())
    return places


with tempfile.TemporaryDirectory() as scratch:
    load_stand_ins(Path(scratch))
on_cpu, on_cuda = set(), set()
for folder in sorted(shipped_store().iterdir()):
    bundle = Bundle.open(folder)
    head, _ = rewrite_head(
        bundle.read("head.onnx"), bundle.manifest.noise, None, ON_CUDA.cheaper_forms
    )
    for name, graph in {"trunk": bundle.read("trunk.onnx"), "head": head}.items():
        assert session.open_session(graph, "cuda", 1).get_providers()[0] == session.CUDA
        places = placement(graph)
        print(f"{bundle.name} {name}: on CUDA {dict(places[session.CUDA])}")
        print(f"{bundle.name} {name}: on the CPU {dict(places[session.CPU])}")
        on_cpu.update(places[session.CPU])
        on_cuda.update(places[session.CUDA])
# ONNX Runtime keeps arithmetic on shapes on the CPU on purpose, though it has the kernels.
stranded = on_cpu - on_cuda
sys.exit(f"No CUDA kernel took: {', '.join(sorted(stranded))}" if stranded else 0)
