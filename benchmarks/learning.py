"""From `demur init` to a promoted model, with the true labels of blood cells as the reviewer.

Usage: python -m benchmarks.learning BLOOD_CELLS WORK_FOLDER teaching|oldest
The cells arrive in random order, so `oldest` is a random order of review.
"""

import argparse
import random
import subprocess
import sys
import time
from pathlib import Path

import httpx

from demur.core.stats import exact_interval
from tests.support.server import DEMUR, serving

QUEUED, JUDGED, BATCH = 5_000, 3_000, 32
# Named, since what `demur train` would choose depends on the speed of the machine.
NETWORK = ("--net", "resnet", "--augment", "flip,turn,shift")

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("cells", type=Path)
parser.add_argument("work", type=Path)
parser.add_argument("order", choices=["teaching", "oldest"])
parser.add_argument(
    "--rounds",
    nargs="+",
    default=["400:20", "900:20", "1500:40"],
    metavar="VERDICTS:EPOCHS",
    help="After how many verdicts to retrain, and for how long.",
)
arguments = parser.parse_args()
files = sorted(arguments.cells.glob("*/*.jpg"))
random.Random(0).shuffle(files)
queued, unseen = files[:QUEUED], files[-JUDGED:]
store, database = arguments.work / "store", f"sqlite:///{arguments.work.absolute()}/cases.sqlite3"


def demur(*words):
    subprocess.run([*DEMUR, *map(str, words)], check=True, stdout=sys.stderr)


def post(client, path, **request):
    return client.post(path, **request).raise_for_status().json()


def send(client, cells, **query):
    for start in range(0, len(cells), BATCH):
        uploads = [("file", ("cell.jpg", cell.read_bytes())) for cell in cells[start:][:BATCH]]
        for item in post(client, "/v1/predict/batch", files=uploads, params=query)["results"]:
            yield item["result"]


def review(client, truths, count):
    for _ in range(count):
        case = post(client, "/v1/cases/claim", json={"order": arguments.order})["case"]["id"]
        post(client, f"/v1/cases/{case}/verdict", json={"outcome": "label", "label": truths[case]})


def judge(client):
    replies = list(send(client, unseen, queue=False))
    wrong = [
        r["prediction"]["label"] != c.parent.name for r, c in zip(replies, unseen, strict=True)
    ]
    accepted = [w for w, r in zip(wrong, replies, strict=True) if not r["referral"]["refer"]]
    low, high = exact_interval(sum(accepted), len(accepted))
    print(
        f"{arguments.order}: accuracy {1 - sum(wrong) / len(unseen):.1%}; "
        f"{replies[0]['referral']['policy']} accepts {len(accepted) / len(unseen):.1%}, "
        f"of which {sum(accepted)} of {len(accepted):,} are wrong ({low:.2%} to {high:.2%})."
    )


classes = ",".join(sorted({file.parent.name for file in files}))
demur("init", "--classes", classes, "--out", store / "cells")
places = ("--model-store", store, "--database", database)
with serving(*places) as server, httpx.Client(base_url=server.url, timeout=300) as client:
    cases = (reply["referral"]["case"] for reply in send(client, queued))
    truths = {case: cell.parent.name for case, cell in zip(cases, queued, strict=True)}
    given = 0
    for verdicts, epochs in (each.split(":") for each in arguments.rounds):
        review(client, truths, int(verdicts) - given)
        given = int(verdicts)
        demur("retrain", "cells", *NETWORK, "--epochs", epochs, *places)
    untrained = next(send(client, unseen[:1], queue=False))["model"]
    demur("models", "promote", "cells", *places)
    while next(send(client, unseen[:1], queue=False))["model"] == untrained:
        time.sleep(0.5)
    judge(client)
