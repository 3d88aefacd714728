"""Filling a release's database and its versions folder, by using the service for four days."""

import base64
import itertools
import json
from contextlib import contextmanager
from datetime import timedelta
from typing import NamedTuple

import numpy as np

from tests.releases import making_inputs as inputs
from tests.releases.carrying_on import agreeing_with
from tests.releases.making_models import MAKERS, WITH_DATA
from tests.releases.running import demur, environment, serving, wait_until, webhook_receiver

LEASE = timedelta(hours=12)
ON_TRIAL = ("colours", "parts", "cells", "shades")
SLIDE, LOT = "slide-7", "lot/Å 9"


class Sent(NamedTuple):
    reply: dict
    truth: object

    @property
    def case(self):
        return self.reply["referral"]["case"]


def verdict_of(truth):
    if isinstance(truth, np.ndarray):
        return {"mask": base64.b64encode(inputs.png(truth)).decode()}
    return {"label" if isinstance(truth, str) else "value": truth}


def falsehood(sent):
    """A truth by which the model's answer is wrong."""
    if isinstance(sent.truth, np.ndarray):
        return (sent.truth + 1) % len(inputs.CELLS)
    if isinstance(sent.truth, float):
        return sent.reply["prediction"]["value"] + 4
    return sent.reply["runner_up"]["label"]


class Operator:
    """The line and its reviewers. `facts` gathers what a later caller needs to know."""

    def __init__(self, release, scratch, secrets):
        self.release, self.scratch, self.secrets = release, scratch, secrets
        self.random, self.numbers = np.random.default_rng(1), itertools.count(1)
        self.facts = {"samples": {}, "groups": [], "labels": [], "next_requests": []}

    @contextmanager
    def working(self, audit_rate, **variables):
        with serving(
            self.secrets["keys"],
            DEMUR_AUDIT_RATE=audit_rate,
            DEMUR_LEASE_SECONDS=LEASE.total_seconds(),
            DEMUR_RELOAD_SECONDS=0.1,
            **variables,
        ) as self.service:
            yield

    def find(self, model, refer=None, **query):
        """A new input and its truth. With `refer`, one that the policy decides in that way."""
        query = {"model": model, "queue": False} | query
        for _ in range(500):
            given, truth = MAKERS[model](self.random)
            file = inputs.save(given, self.scratch / "upload")
            if refer in (None, self.service.predict(file, query)["referral"]["refer"]):
                return given, truth
        raise AssertionError(f"No input for {model} has refer={refer}.")

    def send(self, model, name=None, refer=None, group=None, **query):
        given, truth = self.find(model, refer, **query)
        query |= {"model": model, "reference": f"{model} {name or next(self.numbers)}"}
        if group:
            query["group"] = group
            if group not in self.facts["groups"]:
                self.facts["groups"].append(group)
        return Sent(self.service.predict(inputs.save(given, self.scratch / "upload"), query), truth)

    def keep(self, model, name, refer, **query):
        """Store an input with the release, and return its path there."""
        given, _ = self.find(model, refer, **query)
        file = inputs.save(given, self.release / "inputs" / f"{model}-{name}")
        return file.relative_to(self.release).as_posix()

    def act(self, who, sent, action, **body):
        return self.service.post(f"/v1/cases/{sent.case}/{action}", who, **body)

    def answer(self, who, sent, truth=None, **body):
        truth = sent.truth if truth is None else truth
        return self.act(who, sent, "verdict", **verdict_of(truth), **body)

    def confirm(self, who, sent, looking="root"):
        self.act(who, sent, "verdict", **agreeing_with(self.act(looking, sent, "opinion")))

    def settle(self, sent):
        """The true verdict, and a second one if that disputes an audit."""
        self.answer("ana", sent)
        if self.service.get(f"/v1/cases/{sent.case}")["state"] == "disputed":
            self.answer("ben", sent)

    def label(self, sent, now=True, **verdict):
        """A late label. The tests send each again, along with those that are not sent `now`."""
        body = {"id": sent.reply["id"]} | (verdict or verdict_of(sent.truth))
        self.facts["labels"].append(body)
        if now:
            self.service.post("/v1/labels", "ana", **body)

    def delete(self, sent):
        self.service.call("root", "DELETE", f"/v1/cases/{sent.case}")

    def change(self, model, action, **body):
        return self.service.post(f"/v1/models/{model}/{action}", **body)

    def add(self, model, role):
        self.change(model, "versions", bundle=str(self.scratch / "spare" / f"{model}-{role}"))


def use_the_service(release, scratch, secrets, clock):
    """Returns the facts for `release.json`, and adds a sign-in's cookies to `secrets`."""
    operator = Operator(release, scratch, secrets)
    with operator.working(audit_rate=0):
        teach_parts(operator)
    retrain("--data", scratch / "data/parts.tar.gz")
    with operator.working(audit_rate=1):
        operator.change("parts", "promote", force=True)
        screen_parts(operator, 18)
    with operator.working(audit_rate=0):
        teach_parts(operator)
        operator.send("parts", "sorted by retraining", refer=True)
        change_versions(operator)
        choose_samples(operator)
    retrain()

    clock.shift(timedelta(days=1))
    with operator.working(audit_rate=0):
        send_late_labels(operator)
        label_a_whole_day(operator)

    clock.shift(timedelta(days=1))
    with operator.working(audit_rate=1):
        for model in ("colours", "cells", "shades"):
            review_referrals(operator, model)
            review_audits(operator, model)
        add_classes(operator)
        screen_parts(operator, 8)
        use_other_models(operator)
    with operator.working(audit_rate=0.5):
        send_groups(operator)

    clock.shift(timedelta(days=1))
    with (
        webhook_receiver(503) as (address, _),
        operator.working(0, DEMUR_WEBHOOK_URL=address, DEMUR_WEBHOOK_SECRET=secrets["webhook"]),
    ):
        leave_unfinished_work(operator)
        cause_drift(operator)
        wait_for_challengers(operator.service)
        operator.service.http.post("/sign-in", data={"key": secrets["keys"]["ben"]})
        secrets["cookies"] = dict(operator.service.http.cookies)
    return operator.facts


def retrain(*options):
    with environment(LOGNAME="maria"):
        demur("retrain", WITH_DATA, *options)


def choose_samples(operator):
    for model in MAKERS:
        kinds = {"doubtful": True} if model == "untrained" else {"sure": False, "doubtful": True}
        files = [operator.keep(model, name, refer) for name, refer in kinds.items()]
        operator.facts["samples"][model] = files
        query = {"model": model, "reference": f"{model} new", "group": SLIDE}
        operator.facts["next_requests"].append({"file": files[-1], "query": query})


def teach_parts(operator):
    for _ in range(3):
        operator.settle(operator.send("parts", refer=True))


def screen_parts(operator, count):
    for _ in range(count):
        operator.settle(operator.send("parts"))


def change_versions(operator):
    """`colours` gets a moved error target, a promotion, a rollback and then a challenger."""
    operator.send("colours", "of the first version", refer=True)
    targets = operator.service.get("/v1/models/colours/versions")["error_targets"]
    operator.change("colours", "error-target", max_error=targets[-1]["max_error"])
    operator.add("colours", "withdrawn")
    operator.change("colours", "promote", force=True)
    operator.send("colours", "of the withdrawn version", refer=True)
    operator.change("colours", "rollback")
    operator.add("shades", "dismissed")
    operator.change("shades", "dismiss")
    for model in ("colours", "cells", "shades"):
        operator.add(model, "challenger")


def send_late_labels(operator):
    for model in ("colours", "cells", "shades"):
        operator.label(operator.send(model, "labelled late", refer=False, group=LOT))
        wrong = operator.send(model, "labelled wrong", refer=False)
        operator.label(wrong, **verdict_of(falsehood(wrong)))
        operator.label(operator.send(model, "labelled unusable", refer=False), outcome="unusable")
        operator.label(operator.send(model, "case labelled late", refer=True))
        operator.label(operator.send(model, "remembered", refer=False, group=SLIDE), now=False)
    sent = operator.send("pets", "remembered", refer=False, policy="risk-5")
    operator.facts["labels"].append({"reference": "pets remembered", "label": sent.truth})


def label_a_whole_day(operator):
    """Enough labels in one file to count towards a promise."""
    rows = [("id", "label")]
    for _ in range(105):
        sent = operator.send("pets", refer=False)
        rows.append((sent.reply["id"], sent.truth))
    table = inputs.write_table(operator.scratch / "late.csv", rows[:-3])
    operator.service.call("ana", "POST", "/v1/labels/file", files={"file": table.read_bytes()})


def review_referrals(operator, model):
    def referred(name, **query):
        return operator.send(model, name, refer=True, **query)

    referred("waiting", group=SLIDE)
    corrected = referred("corrected", group=SLIDE)
    operator.answer("ana", corrected, falsehood(corrected), note='Faint; "see" the édge ✓')
    operator.answer("ben", corrected)
    swayed = referred("answered after the opinion", group=LOT)
    operator.act("ana", swayed, "opinion")
    operator.answer("ana", swayed)
    undone = referred("undone")
    operator.answer("ben", undone)
    # This leases the case to ben, and the lease runs out overnight.
    operator.act("ben", undone, "undo")
    for outcome in ("unusable", "none_of_these"):
        operator.act("ana", referred(outcome, group=SLIDE), "verdict", outcome=outcome)
    operator.delete(referred("deleted", group=SLIDE))


def review_audits(operator, model):
    def audited(name=None, **query):
        return operator.send(model, name, refer=False, **query)

    for _ in range(4):
        operator.settle(audited())
        operator.confirm("ana", audited())
    audited("open audit", group=LOT)
    swayed = audited("audit after the opinion")
    operator.confirm("ana", swayed, looking="ana")
    disputed, overturned, upheld = (
        audited(name, group=SLIDE) for name in ("disputed", "overturned", "upheld")
    )
    for sent in (disputed, overturned, upheld):
        operator.answer("ana", sent, falsehood(sent))
    operator.confirm("ben", overturned)
    operator.answer("ben", upheld, falsehood(upheld))
    unusable = audited("unusable audit")
    for who in ("ana", "ben"):
        operator.act(who, unusable, "verdict", outcome="unusable")
    operator.label(audited("audit labelled late"))
    operator.delete(audited("deleted while open", group=LOT))
    closed = audited("deleted when closed", group=LOT)
    operator.settle(closed)
    operator.delete(closed)


def add_classes(operator):
    unknown = operator.send("colours", "moved to a new class", refer=True, group=LOT)
    operator.act("ana", unknown, "verdict", outcome="none_of_these")
    operator.change("colours", "classes", name="mauve", cases=[unknown.case])
    operator.answer("ben", operator.send("colours", "of a new class", refer=True), "mauve")


def use_other_models(operator):
    for model in ("pair", "trained", "panel", "untrained"):
        operator.settle(operator.send(model))
        operator.send(model, "waiting", refer=True)
    for policy in ("by-class", "sets", "uncertified"):
        operator.settle(operator.send("colours", f"under {policy}", policy=policy))
    grouped = operator.send("colours", "disputed by group", False, "patient-0", policy="by-group")
    operator.answer("ana", grouped, falsehood(grouped))
    operator.send("colours", "with another T", samples=10)
    operator.send("parts", "waiting", refer=True)
    (scores, _), (pixels, _) = inputs.pet(operator.random), inputs.colour(operator.random)
    with_image = {"scores": (None, json.dumps(scores)), "file": ("pet.png", inputs.png(pixels))}
    query = {"model": "pets", "policy": "risk-5", "reference": "pets with an image"}
    operator.service.call("line-4", "POST", "/v1/assess", params=query, files=with_image)


def send_groups(operator):
    """More groups than can still take in images, under a policy that counts each group once."""
    for number in range(1, 14):
        for _ in range(1 + number % 2):
            sent = operator.send("colours", group=f"patient-{number}", policy="by-group")
            if sent.case and number % 4:
                operator.settle(sent)
    file = operator.keep("colours", "by-group", refer=False, policy="by-group")
    for group in ("patient-1", "patient-14"):
        query = {"policy": "by-group", "group": group}
        operator.facts["next_requests"].append({"file": file, "query": query})


def leave_unfinished_work(operator):
    """A lease, a receipt, and changes whose webhooks cannot be delivered."""
    held = operator.send("colours", "held", refer=True)
    operator.service.post("/v1/cases/claim", "ben", case=held.case)
    operator.act("ben", held, "opinion")
    for model in ("colours", "cells", "shades"):
        operator.answer("ana", operator.send(model, "unannounced", refer=True))
    reopened = operator.send("colours", "reopened", refer=True)
    operator.answer("ben", reopened)
    operator.act("ben", reopened, "undo")
    operator.delete(operator.send("colours", "deleted last", refer=True))
    operator.facts["retried"] = [
        {
            "file": operator.keep(model, "retried", refer),
            "query": {"model": model, "reference": f"{model} retried"},
            "headers": {"Idempotency-Key": f"retry-{model}"},
        }
        for model, refer in (("colours", True), ("shades", False))
    ]
    for request in operator.facts["retried"]:
        file = operator.release / request["file"]
        operator.service.predict(file, request["query"], request["headers"])


def cause_drift(operator):
    """Leaves one detector in alarm, and another part of the way there."""
    for policy, count in (("fast", 70), ("budget", 12)):
        file = operator.keep("colours", policy, refer=False, policy=policy)
        for _ in range(count):
            operator.service.predict(operator.release / file, {"policy": policy})
    request = {"file": file, "query": {"policy": "budget"}, "times": 60}
    operator.facts["next_requests"].append(request)

    def alarm_is_raised():
        policies = operator.service.stats()["policies"]
        return any(each["policy"] == "fast" and each["drift"]["alarm"] for each in policies)

    wait_until(alarm_is_raised, "a drift alarm")


def wait_for_challengers(service):
    """Until each has answered every sampled case. The verdicts are a day old, and were judged."""

    def have_answered():
        found = [service.get(f"/v1/models/{name}/versions")["comparison"] for name in ON_TRIAL]
        return all(each["workload"]["cases"] and not each["workload"]["waiting"] for each in found)

    wait_until(have_answered, "the challengers")
