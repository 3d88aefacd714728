"""Do claiming, listing and /v1/stats slow down between 100,000 cases and a million?

Run from the top of the checkout: python -m benchmarks.review_scale [sqlite] [postgresql]
Each database needs about 3 GB of temporary disk.
"""

import json
import random
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack, closing
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path

import httpx
import numpy as np

import demur
from demur.core.settings import Settings
from demur.monitor.ledger import streams
from demur.monitor.ledger.counts import DAY
from demur.monitor.ledger.entries import LedgerEntry
from demur.monitor.ledger.measures import Measure
from demur.monitor.ledger.posting import Posting
from demur.monitor.ledger.tables import ledger
from demur.review import tables
from demur.review.intake import new_case
from demur.review.stored_cases import StoredEntry, recount_backlog, replay, result_of
from demur.storage.database import Database
from demur.storage.schema import metadata
from tests.support import postgres
from tests.support.review import ok
from tests.support.server import serving
from tests.support.toy import HIDDEN, UNSURE, toy_bundle

SIZES = (100_000, 1_000_000)
CLASSES = tuple("abcdefghij")
DAYS = 30
ANSWERED = 0.7
GROUP_SIZE = 200
SMALL_SITE = 1_000
CHUNK = 20_000
ROUNDS = 100


def invented_cases(size, sites, assessment):
    """Over 30 days, a tenth of them audits. The oldest 70% have a verdict.

    The second site's cases come last, behind all of the first's.
    """
    chance, start = random.Random(0), time.time() - DAYS * DAY
    for index in range(size):
        stream = sites[index >= size - SMALL_SITE]
        at, audit = start + DAYS * DAY * index / size, chance.random() < 0.1
        case_id, lottery = (
            f"{int(at * 1e9):016x}{index:016x}",
            chance.random() * (0.02 if audit else 1),
        )
        entry = LedgerEntry(
            *(case_id, stream.id, stream.model.name, at, not audit, False),
            *(lottery, 0.02, 0.02, lottery < 0.02, None, None, chance.choice(CLASSES)),
            *(f"image {index}", f"lot {index // GROUP_SIZE}", case_id, "open"),
        )
        case = replace(new_case(case_id, entry, assessment, "image.png"), doubt=chance.random())
        history = []
        if index < ANSWERED * size:
            is_right = chance.random() < (0.98 if audit else 0.6)
            label = case.predicted if is_right else chance.choice(CLASSES)
            said = ("label", None, "first", at + 600, False, label == case.predicted, label)
            history = [StoredEntry(case_id, 1, "verdict", *said)]
            case = replay(case, history)
            found = {"outcome": "label", "truth": label, "result": result_of(case, history)}
            entry = replace(entry, state=case.state, **found)
        yield entry, case, history


def as_row(stored):
    row = dict(vars(stored))
    return tuple((row | {"truth": row["truth"] and json.dumps(row["truth"])}).values())


def load(connection, table, rows):
    """Straight through the driver, since the service would take an hour over a million."""
    cursor = connection.connection.cursor()
    if connection.dialect.name == "sqlite":
        cursor.executemany(f"INSERT INTO {table} VALUES ({','.join('?' * len(table.c))})", rows)
    else:
        with cursor.copy(f"COPY {table} FROM STDIN") as copy:
            for row in rows:
                copy.write_row(row)


def fill(url, size, predictor):
    assessment = predictor.predict(UNSURE)
    text, bundle = assessment.model_dump_json(), predictor.bundle
    sites = [
        streams.Stream.of(bundle, assessment.referral, part=part)
        for part in ("site:large", "site:small")
    ]
    by_id, invented = {each.id: each for each in sites}, invented_cases(size, sites, assessment)
    with closing(Database(Settings(database=url))) as database:
        database.prepare()
        for _ in range(size // CHUNK):
            posting, (entries, cases, histories) = (
                Posting(),
                zip(*islice(invented, CHUNK), strict=True),
            )
            for entry in entries:
                stream = by_id[entry.stream_id]
                posting.add(stream, entry, keep=False)
                posting.flow(stream, Measure.ACCEPTED, entry.at, 4)
            with database.writing() as connection:
                for stream in sites:
                    streams.register(connection, stream)
                load(connection, ledger, map(as_row, entries))
                load(connection, tables.cases, map(as_row, cases))
                load(connection, tables.originals, [(case.id, text, UNSURE) for case in cases])
                load(connection, tables.history, map(as_row, chain(*histories)))
                posting.write(connection)
                recount_backlog(connection, [], cases)
        if database.file is None:
            with database.writing() as connection:
                # Autovacuum would have done so, had the cases come at an ordinary pace.
                connection.exec_driver_sql(f"ANALYZE {', '.join(metadata.tables)}")


def requests(size, chance):
    index = chance.randrange(int(ANSWERED * size) + GROUP_SIZE, size)
    group, long_ago = f"lot {index // GROUP_SIZE}", time.time() - chance.uniform(12, 28) * DAY
    return {
        "claim, oldest first": ("claim", {"order": "oldest"}),
        "claim, most doubtful first": ("claim", {"order": "doubtful"}),
        "claim in a group": ("claim", {"order": "doubtful", "group": group}),
        "claim by predicted class": ("claim", {"predicted": chance.choice(CLASSES)}),
        "claim at a large site": ("claim", {"tag": "site:large", "order": "teaching"}),
        "claim at a small site": ("claim", {"tag": "site:small"}),
        "list": ("cases", {}),
        "list open": ("cases", {"state": "open"}),
        "list closed": ("cases", {"state": "closed"}),
        "list a deep page": ("cases", {"cursor": f"{int(long_ago * 1e9):016x}{0:016x}"}),
        "list a group": ("cases", {"group": group, "state": "open"}),
        "list a reference": ("cases", {"reference": f"image {index}"}),
        "answers": ("answers", {}),
        "answers, long ago": ("answers", {"until": long_ago}),
        "answers, closed": ("answers", {"state": "closed"}),
        "answers, audits": ("answers", {"audit": True}),
        "answers of a model": ("answers", {"model": "toy"}),
        "answers of a small site": ("answers", {"tag": "site:small"}),
        "answers of a group": ("answers", {"group": group, "state": "open"}),
        "answers of a reference": ("answers", {"reference": f"image {index}"}),
        "stats": ("stats", {}),
        "the learning page": ("learning", {}),
    }


def timed(client, route, given):
    started = time.perf_counter()
    if route == "learning":
        client.get("/learning").raise_for_status()
        return time.perf_counter() - started
    if route == "claim":
        response = client.post("/v1/cases/claim", json=given)
    else:
        response = client.get(f"/v1/{route}", params=given)
    seconds, reply = time.perf_counter() - started, ok(response)
    assert reply[{"claim": "case", "stats": "policies"}.get(route, "items")]
    return seconds


def compare(urls, bundle):
    seconds, chance = defaultdict(lambda: defaultdict(list)), random.Random(0)
    with ExitStack() as stack:
        clients = {}
        for size, url in zip(SIZES, urls, strict=True):
            fill(url, size, demur.load(bundle))
            server = stack.enter_context(serving("--model-store", bundle, "--database", url))
            clients[size] = stack.enter_context(httpx.Client(base_url=server.url, timeout=60))
        for _ in range(ROUNDS):
            asked = {size: requests(size, chance) for size in SIZES}
            for name in asked[SIZES[0]]:
                for size in chance.sample(SIZES, 2):
                    seconds[name][size].append(timed(clients[size], *asked[size][name]))
    for name, by_size in seconds.items():
        small, large = (1_000 * statistics.median(by_size[size]) for size in SIZES)
        print(f"  {name:28} {small:6.1f} ms {large:6.1f} ms  x{large / small:.2f}", flush=True)


def main():
    for kind in sys.argv[1:] or ("sqlite", "postgresql"):
        print(f"{kind}: medians of {ROUNDS} at {SIZES[0]:,} and at {SIZES[1]:,} cases")
        with ExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            weights = np.random.default_rng(0).normal(0, 0.1, (HIDDEN, 10)).astype(np.float32)
            bundle = toy_bundle(folder / "toy", classes=CLASSES, weights=weights).folder
            if kind == "sqlite":
                urls = [f"sqlite:///{folder}/{size}.sqlite3" for size in SIZES]
            else:
                cluster = stack.enter_context(postgres.cluster(durable=True))
                urls = [cluster.new_database() for _ in SIZES]
            compare(urls, bundle)


if __name__ == "__main__":
    main()
