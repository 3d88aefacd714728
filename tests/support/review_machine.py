"""Several reviewers acting at random on the real service, checked against `review_model.py`.

The service asks for no key, so every reviewer is an admin and may undo anyone's verdict.
"""

import secrets
import time
from collections import Counter

import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from tests.support import review_model as model
from tests.support.review import answer, ok, post, stats
from tests.support.review_model import UNDO, ModelCase
from tests.support.toy import SURE, UNSURE

REVIEWERS = ("ana", "ben", "cy")
reviewers = st.sampled_from(REVIEWERS)
answers = st.sampled_from(["green", "red", UNDO, "green", "red", UNDO, *model.WITHOUT_CLASS])
places = st.integers(0, 11)
# Who says what, with which revision, and who has the case open meanwhile.
turn = st.tuples(
    reviewers,
    answers,
    st.sampled_from(["current", "none", "current", "last seen"]),
    st.sampled_from([None, None, None, None, *REVIEWERS]),
)
turns = st.lists(turn, min_size=4, max_size=8)


def review_at_random(client, runs, steps):
    """Raises at the first fault. Returns how often each kind of thing happened."""
    real_time, totals = time.time, Counter()
    lease = ok(post(client, "claim"))["lease_seconds"]
    options = settings(
        max_examples=runs,
        stateful_step_count=steps,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(time, "time", lambda: real_time() + lease * totals["expiries"])
        run_state_machine_as_test(lambda: ReviewMachine(client, totals), settings=options)
    return totals


class ReviewMachine(RuleBasedStateMachine):
    """`client` audits every accepted image. Runs may share it: each deletes its own cases."""

    def __init__(self, client, totals):
        super().__init__()
        self.client, self.totals = client, totals
        self.group = secrets.token_hex(4)
        self.cases = []
        # The revision that each reviewer last saw of each case.
        self.seen = Counter()
        self.sent = []
        self.audits_before = self.served_audits(stats(client))
        self.counted = None
        # A group is forgotten with its last image, and a later one begins it anew.
        self.forgotten = 0

    def teardown(self):
        for case in self.cases:
            self.client.delete(f"/v1/cases/{case.id}")

    @initialize(turns=turns)
    def two_cases_arrive(self, turns):
        self.arrive(audit=True)
        self.arrive(audit=False)
        self.answer_or_undo(0, turns)

    @precondition(lambda self: sum(not case.deleted for case in self.cases) < 2)
    @rule(audit=st.booleans())
    def arrive(self, audit):
        image, query = SURE if audit else UNSURE, {"group": self.group}
        reply = ok(self.client.post("/v1/predict", content=image, params=query))
        case, predicted = reply["referral"]["case"], reply["prediction"]["label"]
        self.cases.append(ModelCase(case, audit, predicted))

    @rule(reviewer=reviewers, skip_first=st.booleans())
    def claim_next(self, reviewer, skip_first):
        free = [case for case in self.cases if case.awaits(reviewer) and case.holder is None]
        skipped = [case.id for case in free[:skip_first]]
        got = ok(post(self.client, "claim", reviewer, skip=skipped))["case"]
        expected = next(iter(free[skip_first:]), None)
        assert (got and got["id"]) == (expected and expected.id)
        if expected:
            expected.holder, self.seen[reviewer, expected] = reviewer, got["revision"]

    @rule(reviewer=reviewers, place=places)
    def open_case(self, reviewer, place):
        case = self.case_at(place)
        reply = post(self.client, "claim", reviewer, case=case.id)
        assert reply.is_success == (not case.deleted and case.holder in (None, reviewer))
        if reply.is_success:
            case.holder, self.seen[reviewer, case] = reviewer, reply.json()["case"]["revision"]

    @rule(reviewer=reviewers, place=places)
    def skip(self, reviewer, place):
        case = self.case_at(place)
        post(self.client, f"{case.id}/release", reviewer)
        if case.holder == reviewer:
            case.holder = None

    @precondition(lambda self: any(case.holder for case in self.cases))
    @rule()
    def leases_expire(self):
        # This moves the clock on by one lease.
        self.totals["expiries"] += 1
        for case in self.cases:
            case.holder = None

    @precondition(lambda self: len(self.sent) >= len(self.cases))
    @rule(place=places)
    def delete(self, place):
        case = self.case_at(place)
        assert self.client.delete(f"/v1/cases/{case.id}").is_success != case.deleted
        case.deleted = True
        if all(each.deleted for each in self.cases):
            self.forgotten = len(self.cases)
        self.totals["deletions"] += 1

    @rule(place=places, turns=turns)
    def answer_or_undo(self, place, turns):
        """Several turns on one case, since the faults lie in what follows what."""
        case = self.case_at(place)
        for reviewer, said, knowledge, holder in turns:
            if holder:
                self.open_case(holder, place)
            revisions = {"current": len(case.history), "last seen": self.seen[reviewer, case]}
            self.change(case, reviewer, said, revisions.get(knowledge))
            if holder:
                self.skip(holder, place)

    def change(self, case, reviewer, said, revision):
        repeat = case.verdicts[-1:] == [(reviewer, said)]
        if revision is None:
            # It means "whatever the case holds", unless it could be a late retry.
            knowing = (reviewer, said) not in case.history or case.history[-1][0] == reviewer
        else:
            knowing = revision == len(case.history)
        if said == UNDO:
            possible = bool(case.verdicts)
        else:
            possible = not (reviewer == case.first_reviewer and case.has_second_opinion)
        applies = knowing and possible and not repeat and case.holder in (None, reviewer)
        reply = self.send(case, reviewer, said, revision)
        assert reply.status_code == (404 if case.deleted else 200 if applies or repeat else 409)
        self.totals["refusals"] += reply.status_code == 409
        if applies and not case.deleted:
            case.history.append((reviewer, said))
            self.totals["changes"] += 1
            self.sent.append((case, reviewer, said, revision))
            self.seen[reviewer, case] = len(case.history)
            keeps = said == UNDO and (case.state != "closed" or case.verdicts[-1][0] == reviewer)
            case.holder = reviewer if keeps else None

    @precondition(lambda self: self.sent)
    @rule(place=places)
    def send_again_after_a_lost_reply(self, place):
        """The model stays as it is, so any change to the case fails the invariants."""
        case, reviewer, said, revision = self.sent[-1 - place % len(self.sent)]
        own_change_is_last = case.history[-1][0] == reviewer
        if revision is None and own_change_is_last and case.verdicts[-1:] != [(reviewer, said)]:
            # No service could tell this from a reviewer who changes their mind again.
            return
        assert self.send(case, reviewer, said, revision).status_code in (200, 404, 409)
        self.totals["resent"] += 1

    def send(self, case, reviewer, said, revision):
        if said == UNDO:
            return post(self.client, f"{case.id}/undo", reviewer, revision=revision)
        if case.verdicts[-1:] == [(reviewer, said)] and case.holder == reviewer:
            # Repeating a verdict hands the case back, as giving it does.
            case.holder = None
        return answer(self.client, case.id, said, reviewer, revision=revision)

    def case_at(self, place):
        live = [case for case in self.cases if not case.deleted]
        choices = [*live, *live, *self.cases]
        return choices[place % len(choices)]

    @invariant()
    def no_verdict_changed_unasked(self):
        stored = {
            case["id"]: (case["state"], [*map(_said, case["history"])], _said(case["verdict"]))
            for case in ok(self.client.get("/v1/cases"))["items"]
        }
        assert stored == {
            case.id: (case.state, case.history, case.verdicts[-1] if case.verdicts else None)
            for case in self.cases
            if not case.deleted
        }

    @invariant()
    def counts_equal_a_recount(self):
        # To save time, only after a step that should have changed something.
        now = [(len(case.history), case.deleted) for case in self.cases]
        if now == self.counted:
            return
        self.counted = now
        served, backlog = stats(self.client), model.count_backlog(self.cases)
        assert {state: served["backlog"][state] for state in backlog} == backlog
        assert (served["backlog"]["oldest_seconds"] is not None) == any(backlog.values())
        assert served["timeline"][-1]["backlog"] == sum(backlog.values())
        assert self.served_audits(served) == self.audits_before + model.count_audits(self.cases)
        reply = self.client.get(f"/v1/groups/{self.group}")
        if all(case.deleted for case in self.cases):
            assert reply.status_code == 404
        else:
            assert ok(reply) == {"name": self.group} | model.count_group(
                self.cases[self.forgotten :]
            )
        skip = [case.id for case in self.cases]
        # A group's cases are counted one by one, and the whole queue's by a running count.
        for reviewer, group in [*((name, None) for name in REVIEWERS), ("ana", self.group)]:
            left = ok(post(self.client, "claim", reviewer, skip=skip, group=group))["left"]
            assert left == sum(case.awaits(reviewer) for case in self.cases)

    @staticmethod
    def served_audits(served):
        counts = Counter()
        for audits in (policy["audits"] for policy in served["policies"]):
            counts.update(judged=audits["error"]["of"], wrong=audits["error"]["count"])
            for name in ("open", "disputed", "overturned", "unusable", "deleted"):
                counts[name] += audits.get(name, 0)
        return counts


def _said(entry):
    return entry and (entry["reviewer"], entry["label"] or entry["outcome"] or UNDO)
