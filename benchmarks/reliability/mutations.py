"""Usage: python -m benchmarks.reliability.mutations [TARGET FIRST COUNT]"""

import logging
import sys
import tempfile
import warnings
from pathlib import Path

from tests.support import mutations

RUNS = {"images": 25_000, "bundles": 5_000, "label_files": 10_000, "inference_bodies": 10_000}


def main(target=None, first=0, count=1):
    warnings.simplefilter("ignore")
    logging.disable()
    failed = False
    for name, total in ({target: int(count)} if target else RUNS).items():
        with tempfile.TemporaryDirectory() as folder:
            numbers = range(int(first), int(first) + total)
            counts, crashes, slowest = mutations.run(name, numbers, Path(folder))
        print(
            f"{name}: {dict(counts)}, {len(crashes)} crashes, slowest {slowest:.2f} s", flush=True
        )
        for number, crash in crashes.items():
            print(f"  {number}: {crash!r}")
        failed |= bool(crashes)
    return failed


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
