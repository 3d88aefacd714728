"""Filling a release's database by using the service, and keeping it in three forms."""

import base64
import gzip
import re
import secrets
import sqlite3
import subprocess
from contextlib import closing, contextmanager

import httpx

from tests.releases.running import demur, serving, wait_until, webhook_receiver
from tests.support import postgres

ROLES = {"root": "admin", "line-4": "predict", "ana": "review", "ben": "review", "gone": "review"}

# The tests run years later. So what would lapse is made to last until 2200, and what waits is due.
STOP_THE_CLOCKS = """
    UPDATE receipts SET created_at = 7258118400;
    UPDATE sessions SET expires_at = 7258118400;
    UPDATE cases SET held_until = 7258118400 WHERE reference = 'held';
    UPDATE cases SET held_until = 1 WHERE held_until > 0 AND reference <> 'held';
    UPDATE outbox SET due_at = 1;
"""


class Operator:
    def __init__(self, http, keys, images):
        self.http, self.keys, self.images = http, keys, images

    def send(self, who, method, route, headers=None, **options):
        headers = {"Authorization": f"Bearer {self.keys[who]}"} | (headers or {})
        reply = self.http.request(method, route, headers=headers, **options).raise_for_status()
        return reply.json() if reply.content else None

    def upload(self, image, headers=None, **query):
        """Returns the case's id, if there is one."""
        files = {"file": (f"{image}.png", (self.images / f"{image}.png").read_bytes())}
        reply = self.send("line-4", "POST", "/v1/predict", headers, params=query, files=files)
        return reply["referral"]["case"]

    def act(self, who, case, action, **body):
        return self.send(who, "POST", f"/v1/cases/{case}/{action}", json=body)

    def label(self, who, case, label, **body):
        return self.act(who, case, "verdict", outcome="label", label=label, **body)

    def claim(self, who, case):
        self.send(who, "POST", "/v1/cases/claim", json={"case": case})


def write_database(release, scratch):
    """Returns what a caller of this database knows: its keys, its secret and a case."""
    live = scratch / "live.sqlite3"
    database = f"sqlite:///{live}"
    keys = {
        name: demur("keys", "create", name, "--role", role, "--database", database).strip()
        for name, role in ROLES.items()
    }
    demur("keys", "revoke", "gone", "--database", database)
    secret = "whsec_" + base64.b64encode(secrets.token_bytes(32)).decode()

    @contextmanager
    def operating(audit_rate):
        with (
            webhook_receiver(503) as (receiver, _),
            serving(
                scratch / "server.log",
                DEMUR_MODEL_STORE=release / "models",
                DEMUR_DEFAULT_MODEL="colours",
                DEMUR_DATABASE=database,
                DEMUR_AUDIT_RATE=audit_rate,
                DEMUR_WEBHOOK_URL=receiver,
                DEMUR_WEBHOOK_SECRET=secret,
            ) as url,
            httpx.Client(base_url=url, timeout=60) as http,
        ):
            yield Operator(http, keys, release / "images")

    with operating(audit_rate=1) as operator:
        closed_case = review_referrals(operator)
        review_audits(operator)
    with operating(audit_rate=0) as operator:
        send_accepted_traffic(operator)
        signed_in = operator.http.post("/sign-in", data={"key": keys["ben"]})

    compact, backup = scratch / "database.sqlite3", scratch / "database.backup"
    with closing(sqlite3.connect(live)) as connection:
        connection.executescript(STOP_THE_CLOCKS)
        connection.execute("VACUUM INTO ?", [str(compact)])
    demur("backup", backup, "--database", database)
    dump_through_postgresql(backup, release / "database.postgresql.sql")
    for file in (compact, backup):
        (release / f"{file.name}.gz").write_bytes(gzip.compress(file.read_bytes(), mtime=0))
    cookies = dict(signed_in.cookies)
    return {"keys": keys, "webhook": secret, "cookies": cookies, "closed_case": closed_case}


def review_referrals(operator):
    """Leaves a case in each state, and returns the id of one that was corrected."""
    operator.upload("grey", reference="waiting", group="slide-7")
    operator.upload("grey", {"Idempotency-Key": "retry-1"}, reference="retried")
    held = operator.upload("noise", reference="held", policy="uncertified")
    operator.claim("ben", held)
    operator.act("ben", held, "opinion")
    operator.claim("ben", operator.upload("grey", reference="abandoned", samples=10))

    corrected = operator.upload("grey", reference="corrected", group="slide-7")
    operator.label("ana", corrected, "green", note='Faint; "see" the édge ✓')
    operator.label("ben", corrected, "blue")
    undone = operator.upload("blue", reference="undone", policy="by-class", group="lot/Å 9")
    operator.label("ana", undone, "blue")
    operator.act("ana", undone, "undo")
    for outcome in ("unusable", "none_of_these"):
        case = operator.upload("noise", reference=outcome, group="slide-7")
        operator.act("ana", case, "verdict", outcome=outcome)
    deleted = operator.upload("grey", reference="deleted", group="slide-7")
    operator.send("root", "DELETE", f"/v1/cases/{deleted}")
    return corrected


def review_audits(operator):
    operator.upload("green", reference="open audit", group="lot/Å 9")
    operator.label("ana", operator.upload("green", reference="agreed", policy="by-class"), "green")
    disputed = operator.upload("red", reference="disputed", group="slide-7")
    assert operator.label("ana", disputed, "green")["revision"] == 1
    overturned = operator.upload("blue", reference="overturned")
    operator.label("ana", overturned, "red")
    operator.label("ben", overturned, "blue")


def send_accepted_traffic(operator):
    """Leaves one detector in alarm, one part of the way there, and one that remembers groups."""
    for group in ("slide-7", "slide-7", "lot/Å 9"):
        assert operator.upload("green", group=group) is None
    for group in ("patient-1", "patient-2", "patient-1"):
        operator.upload("red", policy="by-group", group=group)
    for policy, count in (("budget", 12), ("fast", 70)):
        for _ in range(count):
            assert operator.upload("red", policy=policy) is None

    def alarms():
        policies = operator.send("root", "GET", "/v1/stats")["policies"]
        return [each["policy"] for each in policies if each["drift"] and each["drift"]["alarm"]]

    assert wait_until(alarms, "a drift alarm") == ["fast"]


def dump_through_postgresql(backup, file):
    """Plain SQL that names no schema and needs no psql, so that any driver can load it anywhere."""
    with postgres.cluster() as cluster:
        url = f"postgresql://demur@127.0.0.1:{cluster.port}/postgres"
        demur("restore", backup, "--database", url)
        options = ["--column-inserts", "--rows-per-insert=1000", "--no-owner", "--no-privileges"]
        command = [postgres.find_programs() / "pg_dump", *options, url]
        dump = subprocess.run(command, capture_output=True, encoding="utf-8", check=True).stdout
    noise = ("--", "\\", "SET ", "SELECT pg_catalog.set_config")
    lines = [line for line in dump.splitlines() if line and not line.startswith(noise)]
    file.write_text(re.sub(r"\bpublic\.", "", "\n".join(lines)) + "\n", encoding="utf-8")
