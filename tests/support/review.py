"""Short ways to drive the review queue over HTTP, and a webhook receiver."""

import json
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from standardwebhooks import Webhook

from tests.support.toy import UNSURE

WEBHOOK_SECRET = "whsec_" + "dGhpcnR5LXR3by1ieXRlcy1mb3ItdGVzdHMtb25seSE="


def ok(response):
    assert response.is_success, response.text
    return response.json() if response.content else None


def problem(response):
    assert response.headers["content-type"] == "application/problem+json"
    return response.status_code, response.json()["code"]


def send(client, image=UNSURE, **query):
    """The id of the case, if the image became one."""
    return ok(client.post("/v1/predict", content=image, params=query))["referral"]["case"]


def send_many(client, images, **query):
    files = [("file", ("image.png", image)) for image in images]
    results = ok(client.post("/v1/predict/batch", files=files, params=query))["results"]
    return [item["result"]["referral"]["case"] for item in results]


def post(client, path, reviewer="a", **body):
    return client.post(f"/v1/cases/{path}", json=body, params={"reviewer": reviewer})


def claim(client, reviewer="a", **wanted):
    case = ok(post(client, "claim", reviewer, **wanted))["case"]
    return case and case["id"]


def answer(client, case, label, reviewer="a", **more):
    said = {"outcome": "label", "label": label}
    if label in ("none_of_these", "unusable"):
        said = {"outcome": label}
    return post(client, f"{case}/verdict", reviewer, **said, **more)


def review_of(client):
    return client.app.state.service.review


def stats(client, **query):
    review_of(client).writer.traffic.flush()
    return ok(client.get("/v1/stats", params=query))


def eventually(check, patience=30):
    deadline = time.monotonic() + patience
    while not (result := check()):
        assert time.monotonic() < deadline, "It did not happen in time."
        time.sleep(0.03)
    return result


class Receiver(ThreadingHTTPServer):
    """Checks each message with the Standard Webhooks project's own library."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/hook"
        self.status = 204
        self.reply_headers = {}
        self.attempts = []
        self.messages = []
        self.requests = []


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["content-length"]))
        Webhook(WEBHOOK_SECRET).verify(body, dict(self.headers))
        status = self.server.status
        self.server.attempts.append(self.headers["webhook-id"])
        if status < 300:
            self.server.requests.append((self.headers, body))
            self.server.messages.append(json.loads(body))
        self.send_response(status)
        for name, value in self.server.reply_headers.items():
            self.send_header(name, value)
        self.end_headers()

    def log_message(self, *_):
        pass


@contextmanager
def receiving():
    with Receiver() as receiver:
        thread = threading.Thread(target=receiver.serve_forever, args=(0.02,))
        thread.start()
        try:
            yield receiver
        finally:
            receiver.shutdown()
            thread.join()
