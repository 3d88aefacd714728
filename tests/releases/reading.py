"""The one reader of what any release stored. It returns JSON, to be frozen or compared.

A route that a release lacks is left out of its reading.
"""

import base64
import csv
import hashlib
import io
from urllib.parse import quote

from PIL import Image
from standardwebhooks import Webhook

from tests.releases.running import demur, wait_until

# Sentences for people, which may be reworded.
PROSE = {"explanation", "description", "wrong_means", "no_comparison", "last_error"}
# What is drawn at random or read from the clock when something new is made.
FRESH = {"id", "case", "at", "as_of", "created_at", "raised_at", "cleared_at"}


def steady(value, hidden=PROSE):
    """A JSON value with "<text>" for each string whose name is `hidden`. Its field must stay."""
    if isinstance(value, list):
        return [steady(item, hidden) for item in value]
    if not isinstance(value, dict):
        return value
    return {
        key: "<text>" if isinstance(item, str) and key in hidden else steady(item, hidden)
        for key, item in value.items()
    }


def digest(content):
    return hashlib.sha256(content).hexdigest()[:16]


def pixels_digest(png):
    """Of a picture in base64. Another encoder may give the same pixels other bytes."""
    with Image.open(io.BytesIO(base64.b64decode(png))) as picture:
        return f"{picture.width}x{picture.height} {digest(picture.tobytes())}"


def read_stored(installation, service):
    cases = read_cases(service)
    models = {model["name"]: model for model in service.get("/v1/models")["models"]}
    return {
        "models": steady(models),
        "reports": {
            name: service.send("root", "GET", model["report"]).status_code
            for name, model in models.items()
            if model["report"]
        },
        "versions": read_versions(service),
        "cases": cases,
        "newest first": list(cases),
        "files": {name: read_files(service, case) for name, case in cases.items()},
        "queue": read_queue(service, cases),
        "groups": read_groups(installation, service),
        "stats": read_stats(service),
        "access": read_access(installation, service),
        "exports": read_exports(installation, {case["model"]["name"] for case in cases.values()}),
    }


def read_cases(service):
    """By their references, which the making of a release keeps unique."""
    cases, query = {}, {}
    while True:
        page = service.get("/v1/cases", **query)
        cases |= {case["reference"]: case for case in page["items"]}
        if page["next"] is None:
            return cases
        query = {"cursor": page["next"]}


def read_files(service, case):
    def download(name, **query):
        route = f"/v1/cases/{case['id']}/{name}"
        return service.call("root", "GET", route, params=query).content

    files = {"image": digest(download("image"))} if case.get("has_image", True) else {}
    for entry in case["history"]:
        if entry.get("mask_sha256"):
            mask = download("mask", revision=entry["revision"])
            files[f"mask {entry['revision']}"] = digest(mask)
    if case.get("task") == "segmentation":
        opinion = service.post(f"/v1/cases/{case['id']}/opinion")
        pictures = {"model's mask": opinion["mask"]} | opinion["maps"]
        files |= {name: pixels_digest(png) for name, png in pictures.items()}
    return files


def read_queue(service, cases):
    """The free cases in each order, the classes that each offers, and which others are leased."""
    names = {case["id"]: name for name, case in cases.items()}
    queue = {"classes": {}}
    for order in ("oldest", "doubtful"):
        offered = []
        while True:
            claim = service.post("/v1/cases/claim", order=order, skip=offered)
            if claim["case"] is None:
                break
            offered.append(claim["case"]["id"])
            queue["classes"][names[offered[-1]]] = claim["classes"]
            service.call("root", "POST", f"/v1/cases/{offered[-1]}/release")
        queue[order] = [names[each] for each in offered]
    queue["leased"] = [
        name
        for name, case in cases.items()
        if case["state"] != "closed" and name not in queue["oldest"]
    ]
    return queue


def read_groups(installation, service):
    return {name: service.get(f"/v1/groups/{quote(name)}") for name in installation.facts["groups"]}


def read_stats(service):
    stats = service.stats()
    stats["backlog"]["oldest_seconds"] = stats["backlog"]["oldest_seconds"] is not None
    policies = {}
    for each in stats["policies"]:
        words = [each["model"]["name"], each["policy"], each["policy_version"]]
        policies[" ".join(words if each["calibrated"] else [*words, "with another T"])] = each
    # Most hours and days have no traffic.
    timeline = {
        period["start"]: period
        for period in stats["timeline"]
        if period["images"] or period["answered"]
    }
    return steady(stats | {"policies": policies, "timeline": timeline}, PROSE | {"as_of"})


def read_versions(service):
    found = {}
    for model in service.get("/v1/models")["models"]:
        reply = service.send("root", "GET", f"/v1/models/{model['name']}/versions")
        if reply.is_success:
            found[model["name"]] = reply.json()
            for version in found[model["name"]]["versions"]:
                version["objections"] = bool(version["objections"])
    return steady(found)


def read_access(installation, service):
    secrets, routes = installation.facts["secrets"], ["/v1/models", "/v1/stats"]
    statuses = {
        who: [service.send(who, "GET", route).status_code for route in routes]
        for who in secrets["keys"]
    }
    cookie = "; ".join(f"{name}={value}" for name, value in secrets["cookies"].items())
    statuses["signed in"] = service.http.get("/v1/stats", headers={"Cookie": cookie}).status_code
    statuses["no key"] = service.http.get("/v1/stats").status_code
    statuses["keys list"] = [line.split()[:2] for line in demur("keys", "list").splitlines()[1:]]
    return statuses


def read_exports(installation, models):
    """The random sample shows that each case still has its random number and its audit rate."""
    exports = {}
    for model in sorted(models):
        for kind, flags in (("reviewed", []), ("random sample", ["--random-sample"])):
            out = installation.scratch / "exports" / model / kind
            try:
                demur("cases", "export", "--model", model, "--out", out, *flags)
            except SystemExit:
                exports[f"{model} {kind}"] = "refused"
                continue
            with (out / "labels.csv").open(encoding="utf-8-sig", newline="") as table:
                exports[f"{model} {kind}"] = list(csv.DictReader(table))
    return exports


def read_webhooks(installation, service, received):
    """The messages since the last call, once none waits. Their signatures are checked."""
    wait_until(lambda: not service.stats()["webhook"]["waiting"], "the webhooks")
    verifier, messages = Webhook(installation.facts["secrets"]["webhook"]), {}
    while received:
        body, headers = received.pop()
        message = verifier.verify(body, headers)
        data = message["data"]
        words = [message["type"], data.get("reference") or data.get("policy"), data.get("revision")]
        name = " ".join(str(word) for word in words if word is not None)
        messages[name] = {"id": headers["webhook-id"], "message": message}
    return dict(sorted(messages.items()))
