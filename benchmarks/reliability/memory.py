"""Usage: python -m benchmarks.reliability.memory

Bad uploads under a 1 GB cap, and then 32 very large images at once. Linux only.
"""

import io
import resource
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import httpx
import numpy as np
from PIL import Image

from tests.support.bad_uploads import converse, head, scenarios
from tests.support.processes import peak_megabytes
from tests.support.server import serving
from tests.support.toy import SURE


def bad_uploads():
    cases = scenarios()
    with serving("--device", "cpu") as server, ThreadPoolExecutor(len(cases)) as pool:
        resource.prlimit(server.process.pid, resource.RLIMIT_DATA, (10**9, 10**9))

        def timed(how):
            started = time.perf_counter()
            return converse(httpx.URL(server.url).port, **how), time.perf_counter() - started

        futures = {name: pool.submit(timed, how) for name, (_, how) in cases.items()}
        for name, future in futures.items():
            status, seconds = future.result()
            print(f"{name}: {status or 'closed'} in {seconds:.2f} s")
            assert status == cases[name][0]
        httpx.post(f"{server.url}/v1/predict", content=SURE).raise_for_status()
        print(f"Peak RSS {peak_megabytes(server.process.pid):.0f} MB", flush=True)


def large_images():
    # Smooth enough that every form stays under the limit on a file.
    grain = np.random.default_rng(0).integers(0, 256, (45, 60, 3), np.uint8)
    picture = Image.fromarray(grain).resize((8_000, 6_000), Image.Resampling.BILINEAR)
    forms = {
        "JPEG": lambda file: picture.save(file, "JPEG", quality=95),
        "progressive JPEG": lambda file: picture.save(file, "JPEG", progressive=True),
        "PNG with alpha": lambda file: picture.convert("RGBA").save(file, "PNG", compress_level=1),
        "16-bit grey TIFF": lambda file: Image.fromarray(
            np.asarray(picture.convert("L")).astype(np.uint16) * 16
        ).save(file, "TIFF", compression="tiff_adobe_deflate"),
    }
    for name, write in forms.items():
        write(buffer := io.BytesIO())
        request = head(Content_Length=buffer.tell()) + buffer.getvalue()
        with serving("--device", "cpu") as server, ThreadPoolExecutor(32) as pool:
            ports = [httpx.URL(server.url).port] * 32
            statuses = Counter(pool.map(partial(converse, patience=600), ports, [request] * 32))
            peak = peak_megabytes(server.process.pid)
        print(
            f"{name}, {len(request) / 1e6:.0f} MB: {dict(statuses)}, peak RSS {peak:.0f} MB",
            flush=True,
        )
        assert statuses.keys() <= {200, 503}
        assert peak < 2_000


if __name__ == "__main__":
    bad_uploads()
    large_images()
