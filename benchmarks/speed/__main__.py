"""Times Demur beside its peers, and writes the table in docs/performance.md. See scripts/bench."""

import argparse
import platform
import re
from pathlib import Path

import numpy as np

from benchmarks.speed import in_process, over_http
from benchmarks.speed.timing import table
from demur.runtime.threads import usable_cores

DOCS = Path("docs/performance.md")
PARTS = {
    "one": in_process.one_image,
    "lenet": in_process.lenet,
    "many": in_process.many_images,
    "jpeg": over_http.large_jpeg,
    "http": over_http.throughput,
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
parser.add_argument("--only", nargs="+", choices=PARTS, help="Print these, and write nothing.")
arguments = parser.parse_args()

images = np.load("runs/bench/images.npy")
rows = []
for name in arguments.only or PARTS:
    for row in PARTS[name](images, arguments.device):
        print(row, flush=True)
        rows.append(row)

cpuinfo = Path("/proc/cpuinfo").read_text()
processor = re.search(r"model name\s*: (.*)", cpuinfo)
machine = f"{usable_cores()} cores of {processor[1] if processor else platform.machine()}"
machine += " with AVX-512" * ("avx512f" in cpuinfo)
if arguments.device == "cuda":
    machine = f"{in_process.torch.cuda.get_device_name()}, beside {machine}"
if not arguments.only:
    start, end = f"<!-- {arguments.device} -->", f"<!-- /{arguments.device} -->"
    before, _, rest = DOCS.read_text().partition(start)
    after = rest.partition(end)[2]
    DOCS.write_text(f"{before}{start}\nOn {machine}:\n\n{table(rows)}\n{end}{after}")
