"""Promote and roll back under load, with kills: does any request fail, or any case go missing?

Run from the top of the checkout: python -m benchmarks.promotions
"""

import sys
import tempfile
from pathlib import Path

from tests.support import postgres
from tests.support.promotions import change_under_load

CHANGES, KILL_EVERY = 20, 3


def main():
    total = 0
    with tempfile.TemporaryDirectory() as folder, postgres.cluster(durable=True) as cluster:
        for url in (f"sqlite:///{folder}/cases.sqlite3", cluster.new_database()):
            kind = url.partition(":")[0]
            done, faults = change_under_load(Path(folder) / kind, url, CHANGES, KILL_EVERY)
            print(f"{kind}: {done}\n  {faults}", flush=True)
            total += sum(faults.values())
    sys.exit(total > 0)


if __name__ == "__main__":
    main()
