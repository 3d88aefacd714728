"""Times Demur beside its peers, and writes the table in README.md here. See scripts/bench."""

import argparse
import json
import platform
import re
import sys
import time
from pathlib import Path

import numpy as np
import torch

from benchmarks.speed import in_process, large_models, over_http
from benchmarks.speed.places import TEST_IMAGES, WORK
from benchmarks.speed.timing import Row, table
from demur.runtime.threads import usable_cores

PAGE = Path("benchmarks/speed/README.md")
PARTS = {
    "resnet": large_models.resnet,
    "peers": large_models.resnet_peers,
    "nuclei": large_models.nuclei,
    "int8": large_models.int8,
    "one": in_process.one_image,
    "views": in_process.four_views,
    "many": in_process.many_images,
    "lenet": in_process.lenet,
    "jpeg": over_http.large_jpeg,
    "http": over_http.photographs,
    "http-small": over_http.small_files,
}


def machine(device):
    cpuinfo = Path("/proc/cpuinfo").read_text()
    processor = re.search(r"model name\s*: (.*)", cpuinfo)
    name = f"{usable_cores()} cores of {processor[1] if processor else platform.machine()}"
    extensions = {"avx512f": "AVX-512", "_vnni": "VNNI"}
    if found := [shown for flag, shown in extensions.items() if flag in cpuinfo]:
        name += f" with {' and '.join(found)}"
    return f"{torch.cuda.get_device_name()}, beside {name}" if device == "cuda" else name


def write_table(device, measured):
    """Parts that were not run now keep the rows of the last run that wrote."""
    kept = WORK / f"rows-{device}.json"
    parts = (json.loads(kept.read_text()) if kept.exists() else {}) | measured
    kept.write_text(json.dumps(parts))
    rows = [Row(**row) for name in PARTS for row in parts.get(name, ())]
    start, end = f"<!-- {device} -->", f"<!-- /{device} -->"
    before, _, rest = PAGE.read_text().partition(start)
    after = rest.partition(end)[2]
    PAGE.write_text(f"{before}{start}\nOn {machine(device)}:\n\n{table(rows)}\n{end}{after}")


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
parser.add_argument("--only", nargs="+", choices=PARTS, help="Print these, and write nothing.")
parser.add_argument("--write", action="store_true", help="With --only: write their rows too.")
arguments = parser.parse_args()

torch.set_num_threads(usable_cores())
images = np.load(TEST_IMAGES)["images"]
for name in arguments.only or PARTS:
    started, rows = time.monotonic(), []
    for row in PARTS[name](images, arguments.device):
        print(" | ".join(vars(row).values()), flush=True)
        rows.append(vars(row))
    print(f"({name} took {time.monotonic() - started:.0f} s)", file=sys.stderr)
    if arguments.write or not arguments.only:
        write_table(arguments.device, {name: rows})
