"""Memory and time to segment a large upload. Usage: python -m benchmarks.large_mask BUNDLE CASE...

A case is MEGAPIXELS:T, such as 16:20. Each gets a fresh server, and asks for the mask and all maps.
The image is picked for audit and has an Idempotency-Key, so that its case and reply are stored too.
"""

import io
import re
import sys
from pathlib import Path

import numpy as np
import psutil
from PIL import Image

import demur
from demur.http.pages.upload import SAMPLES
from tests.support.server import serving


def micrograph(megapixels):
    """The nuclei sample, mirrored again and again, as a square PNG."""
    sample = np.asarray(Image.open(io.BytesIO(SAMPLES["nuclei"].read())).convert("RGB"))
    side, buffer = round((megapixels * 1e6) ** 0.5), io.BytesIO()
    pixels = np.pad(sample, ((0, side), (0, side), (0, 0)), "symmetric")[:side, :side]
    Image.fromarray(pixels).save(buffer, "PNG", compress_level=1)
    return buffer.getvalue()


def measure(bundle, megapixels, samples):
    with (
        serving("--model-store", bundle, DEMUR_AUDIT_RATE="1") as server,
        demur.Client(server.url, timeout=3_600) as client,
    ):
        process = psutil.Process(server.process.pid)
        before = sum(process.cpu_times()[:2])
        reply = client.predict(micrograph(megapixels), samples=samples, include=["mask", "maps"])
        seconds = sum(process.cpu_times()[:2]) - before
        status = Path(f"/proc/{process.pid}/status").read_text()
    peak = int(re.search(r"VmHWM:\s+(\d+)", status)[1]) / 976.6
    size = len(reply.model_dump_json()) / 1e6
    print(
        f"{megapixels:g} megapixels, T = {samples}: {peak:,.0f} MB at the peak, "
        f"{seconds:.1f} s of processor time, a reply of {size:.1f} MB",
        flush=True,
    )


if __name__ == "__main__":
    for case in sys.argv[2:]:
        megapixels, samples = case.split(":")
        measure(sys.argv[1], float(megapixels), int(samples))
