"""Loading a real server, killing it, and checking what it had acknowledged."""

import secrets
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field

import httpx

from tests.support.review import answer, claim, eventually, ok
from tests.support.toy import UNSURE


def all_cases(client):
    cursor = ""
    while cursor is not None:
        page = ok(client.get("/v1/cases", params={"limit": 500, "cursor": cursor}))
        yield from page["items"]
        cursor = page["next"]


def image_for(reference):
    return UNSURE + reference.encode() * 500


@dataclass
class Acknowledged:
    cases: dict = field(default_factory=dict)
    verdicts: dict = field(default_factory=dict)
    # Sent and never answered: each is sent again, under its key, as a careful caller would.
    cut_off: set = field(default_factory=set)

    def send(self, client, reference):
        self.cut_off.add(reference)
        options = {"params": {"reference": reference}, "headers": {"Idempotency-Key": reference}}
        reply = ok(client.post("/v1/predict", content=image_for(reference), **options))
        self.cases[reply["referral"]["case"]] = reference
        self.cut_off.remove(reference)

    def review(self, client, reviewer):
        if case := claim(client, reviewer):
            note = secrets.token_hex(4)
            ok(answer(client, case, "green", reviewer, note=note))
            self.verdicts[case] = note

    def check(self, server):
        with httpx.Client(base_url=server.url, timeout=60) as client:
            for reference in list(self.cut_off):
                self.send(client, reference)
            stored = {case["id"]: case for case in all_cases(client)}
            intact = sum(
                client.get(f"/v1/cases/{case}/image").content == image_for(reference)
                for case, reference in self.cases.items()
            )
            report = ok(client.get("/v1/stats"))
        assert report["referred"] == len(stored)
        assert report["backlog"]["open"] == sum(case["state"] == "open" for case in stored.values())
        notes = {(id, entry["note"]) for id, case in stored.items() for entry in case["history"]}
        references = Counter(case["reference"] for case in stored.values())
        return {
            "lost_cases": len(self.cases) - intact,
            "lost_verdicts": len(self.verdicts.items() - notes),
            "doubled": references.total() - len(references),
        }


def kill_under_load(server, acknowledged, after_verdicts):
    def work(index):
        with (
            httpx.Client(base_url=server.url, timeout=60) as client,
            suppress(httpx.TransportError),
        ):
            while True:
                if index < 4:
                    acknowledged.send(client, secrets.token_hex(8))
                else:
                    acknowledged.review(client, f"reviewer {index}")

    goal = len(acknowledged.verdicts) + after_verdicts
    with ThreadPoolExecutor(8) as pool:
        workers = [pool.submit(work, index) for index in range(8)]
        try:
            eventually(lambda: len(acknowledged.verdicts) >= goal, patience=60)
        finally:
            server.process.kill()
        for worker in workers:
            worker.result()
