"""Reading a release's database, and then finishing the work that it left."""

from tests.releases import reading
from tests.releases.reading import FRESH, PROSE, steady
from tests.releases.running import wait_until, webhook_receiver


def read_and_carry_on(installation):
    with webhook_receiver(204) as (address, received):
        secret = installation.facts["secrets"]["webhook"]
        webhook = {"DEMUR_WEBHOOK_URL": address, "DEMUR_WEBHOOK_SECRET": secret}
        # No challenger runs yet, so a comparison can only come from the stored answers.
        with installation.serving(DEMUR_RELOAD_SECONDS=86_400, **webhook) as service:
            unsent = reading.read_webhooks(installation, service, received)
            stored = reading.read_stored(installation, service) | {"unsent webhooks": unsent}
            retried = [send(installation, service, each) for each in installation.facts["retried"]]
            work = {
                "verdicts": answer_the_queue(service, stored["cases"]),
                "labels": send_labels(installation, service),
                "new requests": send_new_requests(installation, service),
            }
        # A service that stops has stored all its counts.
        with installation.serving(DEMUR_RELOAD_SECONDS=0.1, **webhook) as service:
            work["webhooks"] = dict.fromkeys(
                reading.read_webhooks(installation, service, received), True
            )
            work["groups"] = reading.read_groups(installation, service)
            work["stats"] = without_waits(reading.read_stats(service))
            work["versions"] = finish_trials(installation, service)
    return {"stored": stored | {"retried": retried}, "afterwards": steady(work, PROSE | FRESH)}


def send(installation, service, request):
    file = installation.release / request["file"]
    return service.predict(file, request["query"], request.get("headers"))


def agreeing_with(opinion):
    """The fields of a verdict that gives the model's own answer."""
    shown = opinion.get("prediction", opinion)
    return {field: shown[field] for field in ("label", "value", "mask") if field in shown}


def answer_the_queue(service, cases):
    """Ben, who holds any lease and has disputed no audit, agrees with the model each time."""
    answered = {}
    for name, case in cases.items():
        if case["state"] == "closed":
            continue
        route = f"/v1/cases/{case['id']}"
        verdict = agreeing_with(service.post(f"{route}/opinion"))
        service.post(f"{route}/verdict", "ben", outcome="label", **verdict)
        after = service.get(route)
        answered[name] = {key: after[key] for key in ("state", "revision", "verdict")}
    return answered


def send_labels(installation, service):
    """A label that is stored already changes nothing. The others find a remembered answer."""
    return [service.post("/v1/labels", "ana", **label) for label in installation.facts["labels"]]


def send_new_requests(installation, service):
    decisions = []
    for request in installation.facts["next_requests"]:
        for _ in range(request.get("times", 1)):
            referral = send(installation, service, request)["referral"]
        decisions.append({key: referral[key] for key in ("policy_version", "refer", "case")})
    return decisions


def without_waits(stats):
    """The new verdicts' waits depend on how fast the test runs."""
    return {
        key: value for key, value in stats.items() if key not in ("timeline", "mean_wait_seconds")
    }


def finish_trials(installation, service):
    """Promotes each challenger once it has been judged on the new verdicts, and rolls back."""
    finished = {}
    for name, versions in reading.read_versions(service).items():
        if versions["comparison"]:
            finished[name] = {"comparison": settled_comparison(service, name)}
            for action, body in (("promote", {"force": True}), ("rollback", {})):
                change = service.post(f"/v1/models/{name}/{action}", **body)["history"][-1]
                file = installation.release / installation.facts["samples"][name][0]
                reply = service.predict(file, {"model": name, "queue": False})
                finished[name][action] = {
                    "number": change["version"],
                    "version": reply["model"]["version"],
                    "policy_version": reply["referral"]["policy_version"],
                }
    return finished


def settled_comparison(service, name):
    def settled():
        comparison = service.get(f"/v1/models/{name}/versions")["comparison"]
        return None if comparison["error"]["waiting"] else comparison

    return wait_until(settled, f"the challenger of {name} to be judged")
