"""Usage: python -m benchmarks.reliability.largest

The requests that take the most memory within the default limits, each kind to a fresh server and
from several callers at once. Linux only.
"""

import base64
import io
import json
import secrets
import shutil
import socket
import tempfile
from collections import Counter
from functools import partial
from pathlib import Path

import httpx
import numpy as np
from PIL import Image

from tests.support import postgres
from tests.support.bad_uploads import head
from tests.support.outages import all_at_once
from tests.support.processes import peak_megabytes
from tests.support.review import send, send_many
from tests.support.server import serving
from tests.support.toy import UNSURE, many_classes_bundle

SHIPPED = Path(__file__).parents[2] / "model_store/cifar10"
CALLERS = 8
# A PNG may end in bytes that no decoder reads.
HEAVY = UNSURE + np.random.default_rng(0).bytes(49_000_000)


def widest():
    grain = np.random.default_rng(0).integers(0, 256, (20, 20, 4), np.uint8)
    picture = Image.fromarray(grain).resize((8_000, 8_000), Image.Resampling.BILINEAR)
    picture.save(file := io.BytesIO(), "PNG", compress_level=1)
    return file.getvalue()


def post(client, path, **content):
    return lambda: client.post(path, headers={"Idempotency-Key": secrets.token_hex()}, **content)


def files(image, count):
    return [("file", ("a.png", image))] * count


def draws(client):
    path = "/v1/predict/batch?model=many&include=draws"
    return [post(client, path, files=files(UNSURE, 26))] * CALLERS


def draws_past_the_limit(client):
    path = "/v1/predict/batch?model=many&include=draws&samples=1000"
    return [post(client, path, files=files(UNSURE, 32))] * CALLERS


def upload_page(client):
    return [post(client, "/?model=many", files=files(UNSURE, 26))] * CALLERS


def heavy_files(client):
    return [post(client, "/v1/predict/batch?model=many", files=files(HEAVY, 4))] * CALLERS


def base64_tensor(client, image=HEAVY, count=3):
    data = [base64.b64encode(image).decode()] * count
    tensor = {"name": "image", "datatype": "BYTES", "shape": [count], "data": data}
    return post(client, "/v2/models/many/infer", content=json.dumps({"inputs": [tensor]}).encode())


def heavy_tensors(client):
    return [base64_tensor(client)] * CALLERS


def one_largest_request(client):
    image = widest()
    return [base64_tensor(client, image + bytes(len(HEAVY) - len(image)))]


def previews(client):
    case = send(client, widest(), model="many")
    return [partial(client.get, f"/v1/cases/{case}/preview?side=16384")] * CALLERS


def case_lists(client):
    for _ in range(2):
        send_many(client, [UNSURE] * 250, model="many")
    return [partial(client.get, "/v1/cases?limit=500")] * 2 * CALLERS


def unread_downloads(client):
    request = head(f"/v1/cases/{send(client, HEAVY, model='many')}/image").replace(b"POST", b"GET")

    def download():
        connection = socket.create_connection(("127.0.0.1", client.base_url.port), timeout=120)
        connection.sendall(request)
        # Kept, so that it stays open and unread until all have been answered.
        return httpx.Response(int(connection.recv(12).split()[1]), extensions={"open": connection})

    return [download] * 5 * CALLERS


def measure(kind, store, database=None):
    options = ["--device", "cpu", "--model-store", store]
    options += ["--database", database] if database else []
    with (
        # On a busy machine the usual deadline would end a commit before its peak.
        serving(*options, DEMUR_AUDIT_RATE="1", DEMUR_DATABASE_SECONDS="120") as server,
        httpx.Client(base_url=server.url, timeout=300) as client,
    ):
        idle = peak_megabytes(server.process.pid)
        replies, _ = all_at_once(kind(client))
        peak = peak_megabytes(server.process.pid)
    statuses = dict(Counter(reply.status_code for reply in replies))
    name = kind.__name__ + (" on PostgreSQL" if database else "")
    print(f"{name}: {statuses}, idle {idle:.0f} MB, peak RSS {peak:.0f} MB", flush=True)
    assert statuses.keys() <= {200, 408, 413, 503}


def main():
    with tempfile.TemporaryDirectory() as folder, postgres.cluster() as cluster:
        store = many_classes_bundle(Path(folder) / "many").folder.parent
        shutil.copytree(SHIPPED, store / SHIPPED.name)
        on_both = (draws, heavy_files, one_largest_request, unread_downloads)
        others = (draws_past_the_limit, upload_page, heavy_tensors, previews, case_lists)
        for kind in on_both + others:
            measure(kind, store)
        for kind in on_both:
            measure(kind, store, cluster.new_database())


if __name__ == "__main__":
    main()
