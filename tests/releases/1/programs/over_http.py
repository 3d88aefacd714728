"""A caller of the routes. It reads all that was stored, and then carries on with the work."""

import base64
import hashlib
import time

import httpx
from standardwebhooks import Webhook

from .steady import FRESH, steady

# The longest period that /v1/stats takes, which is ten years.
DAYS = 3_660


class Caller:
    def __init__(self, service, http):
        self.service, self.http = service, http

    def send(self, who, method, route, headers=None, **options):
        key = {"Authorization": f"Bearer {self.service.secrets['keys'][who]}"}
        return self.http.request(method, route, headers=key | (headers or {}), **options)

    def get(self, route, who="root", **query):
        return self.send(who, "GET", route, params=query).raise_for_status().json()

    def post(self, route, who, **body):
        return self.send(who, "POST", route, json=body).raise_for_status().json()

    def image(self, name):
        return (self.service.release / "images" / f"{name}.png").read_bytes()

    def upload(self, name, headers=None, **query):
        files = {"file": (f"{name}.png", self.image(name))}
        return self.send("line-4", "POST", "/v1/predict", headers, params=query, files=files)

    def upload_many(self, contents, **query):
        files = [("file", (f"{index}.png", content)) for index, content in enumerate(contents)]
        reply = self.send("line-4", "POST", "/v1/predict/batch", params=query, files=files)
        return reply.raise_for_status().json()

    def webhooks(self, last=None):
        """The messages since the last call, verified, once the one named `last` has come."""
        verifier, deadline = Webhook(self.service.secrets["webhook"]), time.monotonic() + 30
        received, messages = self.service.webhooks, {}
        while (
            self.get("/v1/stats")["webhook"]["waiting"] or received or last not in (None, *messages)
        ):
            assert time.monotonic() < deadline, f"Only these webhooks came: {list(messages)}"
            while received:
                body, headers = received.pop()
                message = verifier.verify(body, headers)
                data = message["data"]
                about = data.get("policy") if "alarm" in data else data.get("reference", "deleted")
                name = f"{message['type']} {about} {data.get('revision', '')}".strip()
                lowered = {key.lower(): value for key, value in headers.items()}
                messages[name] = {"id": lowered["webhook-id"], "message": message}
            time.sleep(0.05)
        return dict(sorted(messages.items()))

    def stats(self):
        """Without what depends on the clock."""
        stats = self.get("/v1/stats", days=DAYS)
        for name in ("since", "step_seconds", "timeline"):
            stats[name] = bool(stats[name])
        stats["backlog"]["oldest_seconds"] = stats["backlog"]["oldest_seconds"] is not None
        stats["policies"] = {
            f"{each['policy']} {'as calibrated' if each['calibrated'] else 'with another T'}": each
            for each in stats["policies"]
        }
        return stats


def run(service):
    with httpx.Client(base_url=service.url, timeout=60) as http:
        caller = Caller(service, http)
        unsent = caller.webhooks()
        cases = {case["reference"]: case for case in caller.get("/v1/cases", limit=500)["items"]}
        ids = {reference: case["id"] for reference, case in cases.items()}
        return {
            "unsent webhooks": unsent,
            "cases": cases,
            "stored": steady(read_stored(caller, ids)),
            "stats": steady(caller.stats()),
            "access": check_access(caller, ids),
            "refusals": steady(provoke_refusals(caller, ids)),
            "predictions": steady(predict(caller), FRESH),
            "carrying on": steady(carry_on(caller, ids), FRESH),
            "stats afterwards": steady(caller.stats() | {"mean_wait_seconds": None}, FRESH),
        }


def read_stored(caller, ids):
    def references(**query):
        return [case["reference"] for case in caller.get("/v1/cases", **query)["items"]]

    def original(case):
        reply = caller.send("ana", "GET", f"/v1/cases/{case}/image").raise_for_status()
        return [reply.headers["content-type"], hashlib.sha256(reply.content).hexdigest()]

    first_page = caller.get("/v1/cases", limit=2)
    preview = caller.send("ana", "GET", f"/v1/cases/{ids['waiting']}/preview")
    retry = caller.upload("grey", {"Idempotency-Key": "retry-1"}, reference="retried")
    return {
        "models": {each["name"]: each for each in caller.get("/v1/models")["models"]},
        "newest first": list(ids),
        "second page": references(limit=2, cursor=first_page["next"]),
        "by state": {state: references(state=state) for state in ("open", "closed", "disputed")},
        "audits": references(audit=True),
        "in a group": references(group="slide-7"),
        "as a reviewer sees it": caller.get(f"/v1/cases/{ids['corrected']}", who="ana"),
        "originals": {reference: original(case) for reference, case in ids.items()},
        "preview": [preview.status_code, preview.headers["content-type"]],
        "groups": {name: caller.get(f"/v1/groups/{name}") for name in ("slide-7", "lot/Å 9")},
        "retried request": retry.raise_for_status().json(),
    }


def check_access(caller, ids):
    secrets, url = caller.service.secrets, caller.service.url
    routes = ["/v1/models", "/v1/cases", "/v1/stats", f"/v1/cases/{ids['waiting']}/image"]
    statuses = {
        who: [caller.send(who, "GET", route).status_code for route in routes]
        for who in secrets["keys"]
    }
    pages = ["/review", "/review/cases", "/monitor"]
    with httpx.Client(base_url=url, headers={"Origin": url}, timeout=60) as browser:
        statuses["no key"] = [browser.get(route).status_code for route in [*routes, "/livez"]]
        for who in ("gone", "ana"):
            reply = browser.post("/sign-in", data={"key": secrets["keys"][who]})
            statuses[f"{who} signs in"] = reply.status_code
        statuses["pages"] = [browser.get(page).status_code for page in pages]
    with httpx.Client(base_url=url, cookies=secrets["cookies"], timeout=60) as browser:
        statuses["earlier sign-in"] = browser.get("/v1/stats").status_code
    return statuses


def provoke_refusals(caller, ids):
    def verdict(reference, **body):
        route = f"/v1/cases/{ids[reference]}/verdict"
        return caller.send("ana", "POST", route, json={"outcome": "label", "label": "red"} | body)

    replies = {
        "unknown model": caller.upload("red", model="absent"),
        "unknown policy": caller.upload("red", policy="absent"),
        "one draw": caller.upload("red", samples=1),
        "not an image": caller.send("line-4", "POST", "/v1/predict", content=b"some words"),
        "key used before": caller.upload("red", {"Idempotency-Key": "retry-1"}),
        "revoked key": caller.send("gone", "GET", "/v1/models"),
        "wrong role": caller.send("line-4", "GET", "/v1/stats"),
        "held by another": verdict("held"),
        "stale revision": verdict("corrected", revision=1),
        "unknown label": verdict("waiting", label="mauve"),
    }
    return {name: [reply.status_code, reply.json()] for name, reply in replies.items()}


def predict(caller):
    raw = caller.send(
        "line-4",
        "POST",
        "/v1/predict?queue=false&samples=3&include=draws",
        content=caller.image("red"),
    )
    data = [base64.b64encode(caller.image(name)).decode() for name in ("red", "grey")]
    inference = caller.post(
        "/v2/models/colours/infer",
        "line-4",
        inputs=[{"name": "image", "datatype": "BYTES", "shape": [2], "data": data}],
        parameters={"queue": False},
    )
    description = caller.get("/v2/models/colours")
    return {
        "raw body": raw.raise_for_status().json(),
        "batch": caller.upload_many([caller.image("noise"), b"some words"], queue=False),
        "open inference": inference | {"outputs": by_name(inference["outputs"])},
        "open inference model": description | {"outputs": by_name(description["outputs"])},
    }


def by_name(tensors):
    return {tensor["name"]: tensor for tensor in tensors}


def carry_on(caller, ids):
    def verdict(who, reference, label):
        route = f"/v1/cases/{ids[reference]}/verdict"
        return brief(caller.post(route, who, outcome="label", label=label))

    def brief(case):
        return case | {"assessment": bool(case["assessment"])}

    done = {
        "oldest free case": caller.post("/v1/cases/claim", "ana"),
        "opinion": caller.post(f"/v1/cases/{ids['waiting']}/opinion", "ana"),
        "verdict": verdict("ana", "waiting", "blue"),
        "verdict after an earlier look at the opinion": verdict("ben", "held", "red"),
        "verdict after a lease ran out": verdict("ana", "abandoned", "green"),
        "second opinion": verdict("ben", "disputed", "red"),
        "undo": brief(caller.post(f"/v1/cases/{ids['corrected']}/undo", "root")),
        "new case": caller.upload("grey", reference="new", group="slide-7").json(),
    }
    caller.send("root", "DELETE", f"/v1/cases/{ids['unusable']}").raise_for_status()
    # The detector of this policy has counted the first group, and not the second.
    for group in ("patient-1", "patient-3"):
        caller.upload("red", policy="by-group", group=group).raise_for_status()
    # The detector of this one was left part of the way to an alarm.
    caller.upload_many([caller.image("red")] * 60, policy="budget")
    webhooks = caller.webhooks(last="drift.raised budget")
    for each in webhooks.values():
        if "assessment" in each["message"]["data"]:
            each["message"]["data"] = brief(each["message"]["data"])
    return done | {"group": caller.get("/v1/groups/slide-7"), "webhooks": webhooks}
