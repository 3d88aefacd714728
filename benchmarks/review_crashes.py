"""Kill the server under load, and let eight reviewers race: is anything lost or held twice?

Run from the top of the checkout: python -m benchmarks.review_crashes
"""

import random
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx

from tests.support import postgres
from tests.support.crashes import Acknowledged, all_cases, kill_under_load
from tests.support.review import answer, claim, ok, send_many
from tests.support.server import serving
from tests.support.toy import UNSURE, toy_bundle

KILLS = 20
CASES = 2_000
REVIEWERS = 8


def kills(arguments):
    acknowledged, chance = Acknowledged(), random.Random(0)
    for _ in range(KILLS):
        with serving(*arguments) as server:
            kill_under_load(server, acknowledged, after_verdicts=chance.randint(10, 60))
    print(
        f"  {KILLS} kills: {len(acknowledged.cases):,} cases and {len(acknowledged.verdicts):,} "
        f"verdicts acknowledged; {len(acknowledged.cut_off)} uploads cut off and sent again"
    )
    with serving(*arguments) as server:
        return acknowledged.check(server)


def race(arguments):
    with serving(*arguments) as one, serving(*arguments) as other:

        def drain(index):
            name, order, held = f"reviewer {index}", ("oldest", "doubtful")[index // 2 % 2], []
            with httpx.Client(base_url=(one, other)[index % 2].url, timeout=60) as client:
                while case := claim(client, name, order=order):
                    held.append(case)
                    ok(answer(client, case, "red", name))
            return held

        with httpx.Client(base_url=one.url, timeout=60) as client, ThreadPoolExecutor(8) as pool:
            made = [case for _ in range(CASES // 100) for case in send_many(client, [UNSURE] * 100)]
            shares = list(pool.map(drain, range(REVIEWERS)))
            answered = {case["id"] for case in all_cases(client) if len(case["history"]) == 1}
    print(f"  {REVIEWERS} reviewers on two processes took {[len(share) for share in shares]}")
    claims = Counter(case for share in shares for case in share)
    return {"held_twice": claims.total() - len(claims), "lost": len(set(made) - answered)}


def main():
    faults = 0
    with tempfile.TemporaryDirectory() as folder, postgres.cluster(durable=True) as cluster:
        bundle = toy_bundle(Path(folder) / "colours").folder
        for trial in (kills, race):
            for url in (f"sqlite:///{folder}/{trial.__name__}.sqlite3", cluster.new_database()):
                print(url.partition(":")[0])
                found = trial(("--model-store", bundle, "--database", url))
                print(f"  {found}", flush=True)
                faults += sum(found.values())
    sys.exit(faults > 0)


if __name__ == "__main__":
    main()
