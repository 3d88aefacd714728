"""The API, the queue, the ledger and the guard for a model of several findings."""

import base64
import csv
import io
import re
from dataclasses import replace

import numpy as np
import pytest

from demur.core.assessment import Guarantee, Target
from demur.core.decision import failures_and_trials
from demur.core.labels import as_key, classes_in
from demur.monitor.ledger.counts import Counts
from demur.monitor.ledger.measures import sample_measures
from demur.monitor.promises import count_trials
from demur.review import export
from demur.tasks import open_task
from tests.support.audits import entry
from tests.support.both_databases import on_sqlite
from tests.support.elsewhere import scores_bundle
from tests.support.review import eventually, ok, post, problem, review_of, send, stats
from tests.support.tasks import FINDINGS, findings_bundle
from tests.support.toy import picture, toy_policy

CLEAN, RUST, BOTH, UNSURE = map(picture, [(0, 0, 0), (255, 0, 0), (255, 255, 0), (255, 0, 125)])
TARGETS = (
    Target(kind="missed", label="moss", max=0.2),
    Target(kind="error", label="rust", max=0.2),
)
POLICIES = {
    "by-finding": toy_policy(
        score="predictive_entropy",
        thresholds={"predictive_entropy": 0.2},
        guarantee=Guarantee(confidence=0.95, targets=TARGETS),
    )
}


@pytest.fixture
def store(store):
    findings_bundle(store / "roof", POLICIES)
    return store


def rows_of(client, path):
    return list(csv.DictReader(io.StringIO(client.get(path).text.lstrip("\ufeff"))))


@pytest.mark.parametrize("kind", ["error", "missed", "false_negative", "false_positive"])
def test_the_ledger_counts_each_finding_as_calibration_does(kind):
    generator, task = np.random.default_rng(0), open_task("multilabel", FINDINGS)
    said, accepted = generator.random((300, 3)) < 0.4, generator.random(300) < 0.7
    answers, truths = (
        task.truths_of(said),
        task.truths_of(said ^ (generator.random((300, 3)) < 0.2)),
    )
    wrong, counts = task.is_wrong(answers, truths), Counts()
    for answer, truth, is_accepted, is_wrong in zip(answers, truths, accepted, wrong, strict=True):
        judged = entry(0, 1, state="closed", result="wrong" if is_wrong else "right")
        judged = replace(judged, referred=not is_accepted, predicted=as_key(answer))
        for measure, label in sample_measures(judged, as_key(truth)):
            counts[measure][label] += 1
    for label in FINDINGS:
        target = Target(kind=kind, label=label, max=0.1)
        failed, tried = failures_and_trials(target, task, accepted, wrong, answers, truths)
        tally = count_trials(target, counts)
        assert (tally.failures, tally.trials) == (failed.sum(), tried.sum())
        assert 0 < tally.failures < tally.trials


def test_no_answer_is_too_large_for_a_key():
    names = tuple(f"défaut {number:04}" for number in range(1_000))
    assert len(as_key(names).encode()) < 2_000
    assert classes_in(as_key(names)) == names[: len(classes_in(as_key(names)))] != ()


def test_verdicts_reach_the_filter_the_monitor_the_group_and_the_files(make_client, tmp_path):
    client = make_client(audit_rate=1)
    cases = [
        send(client, image, model="roof", group="g", tag="a:b")
        for image in (CLEAN, RUST, BOTH, UNSURE)
    ]
    left = {
        name: ok(post(client, "claim", predicted=name, look=True, case=cases[3]))["left"]
        for name in (*FINDINGS, "Rust", "rus")
    }
    assert left == {"rust": 3, "moss": 1, "crack": 0, "Rust": 0, "rus": 0}
    for tag in ([], ["a:b"]):
        found = ok(post(client, "claim", "c", predicted="moss", tag=tag, look=True))
        assert found["case"]["id"] == cases[2]
    assert ok(post(client, f"{cases[2]}/opinion", "c"))["labels"] == ["rust", "moss"]
    for body, code in (({"label": "rust"}, "wrong_task"), ({"labels": ["x"]}, "unknown_label")):
        assert problem(post(client, f"{cases[0]}/verdict", **body)) == (422, code)

    truths = [[], ["rust", "moss"], ["rust", "moss", "rust"], ["crack"]]
    for case, labels in zip(cases, truths, strict=True):
        answered = ok(post(client, f"{case}/verdict", labels=labels))
        assert answered["verdict"]["labels"] == sorted(set(labels))
        assert (answered["state"] == "disputed") == (case == cases[1])
    ok(post(client, f"{cases[1]}/verdict", "b", labels=["moss", "rust"]))

    (policy,) = stats(client, model="roof")["policies"]
    # The wrong answer lacked moss, and was right about rust.
    assert [(p["basis"]["count"], p["basis"]["of"]) for p in policy["promises"]] == [(1, 2), (0, 2)]
    assert (policy["audits"]["error"]["count"], policy["audits"]["error"]["of"]) == (1, 3)
    agreed = {r["label"]: (r["audits"]["count"], r["referrals"]["of"]) for r in policy["agreement"]}
    assert agreed == {"rust": (2, 1), "moss": (1, 0)}
    group = ok(client.get("/v1/groups/g"))
    assert (group["images"], group["without_class"]) == (4, {"reviewed": 1})
    assert group["counts"] == {"rust": 2, "moss": 2, "crack": 1}
    page = client.get("/review/cases?group=g").text
    assert all(text in page for text in ("4 labelled in review", "no findings", "moss, rust"))
    learning = " ".join(client.get("/learning?model=roof").text.split())
    assert sum(map(int, re.search(r"moss </td> <td>(\d)</td><td>(\d)", learning).groups())) == 2
    assert "A new class" not in learning
    assert client.get("/monitor").is_success

    cells = ["no findings", "moss|rust", "moss|rust", "crack"]
    assert [row["label"] for row in rows_of(client, "/review/verdicts.csv")] == cells[::-1]
    with review_of(client).database.reading() as connection:
        chosen = export.choose(connection, model="roof", since=0, random_sample=False)
        export.write(connection, chosen, tmp_path / "out", lambda: None)
    exported = csv.DictReader((tmp_path / "out/labels.csv").read_text().splitlines())
    assert [row["labels"] for row in exported] == cells


@on_sqlite
def test_truth_may_come_later_as_a_list_or_in_a_cell(make_client):
    client = make_client()
    for number in range(6):
        assert send(client, CLEAN if number else BOTH, model="roof", reference=f"r{number}") is None
    assert ok(client.post("/v1/labels", json={"reference": "r1", "labels": []}))["changed"]
    table = (
        'reference;labels\r\nr0;"Moss; rust"\r\nr1;No Finding\r\nr2;\r\nr3;rust|\r\nr4;crack\r\n'
    )
    fates = [row["fate"] for row in ok(client.post("/v1/labels/file", content=table))["rows"]]
    assert fates == ["recorded", "unchanged", "unlabelled", "refused", "recorded"]
    listed = [{"reference": "r4", "labels": []}, {"reference": "r5", "labels": ["rust", "moss"]}]
    assert ok(client.post("/v1/labels/file", json=listed))["replaced"] == 1
    error = stats(client, model="roof")["policies"][0]["late_labels"]["error"]
    assert (error["count"], error["of"]) == (1, 4)


@on_sqlite
def test_open_inference_marks_each_finding(make_client):
    pixels = {"name": "image", "datatype": "BYTES", "shape": [1]}
    body = {"inputs": [pixels | {"data": [base64.b64encode(BOTH).decode()]}]}
    outputs = ok(make_client().post("/v2/models/roof/infer", json=body))["outputs"]
    (labels,) = (each for each in outputs if each["name"] == "labels")
    assert (labels["shape"], labels["data"]) == ([1, 3], [True, True, False])


@on_sqlite
def test_the_guard_holds_for_the_finding_that_has_a_limit_and_for_no_other(make_client):
    client = make_client(audit_rate=1)
    bundle = client.app.state.service.models.get("roof").bundle

    def answers_until(image, labels, most, *, held):
        for count in range(most):
            reply = ok(client.post("/v1/predict", content=image, params={"model": "roof"}))
            if (reply["referral"]["guard"]["state"] == "held") == held:
                return count
            ok(post(client, f"{reply['referral']['case']}/verdict", labels=labels))
            review_of(client).guards.refresh({"roof": bundle})
        return None

    # Every one of these is wrong, but about neither limit.
    assert answers_until(RUST, ["crack", "rust"], 30, held=True) is None
    assert answers_until(RUST, ["crack", "moss", "rust"], 30, held=True)
    assert answers_until(BOTH, ["moss", "rust"], 200, held=False)


@on_sqlite
def test_a_challenger_with_other_cuts_is_judged_by_the_same_verdicts(make_client, tmp_path):
    client, versions = make_client(audit_rate=1, reload_seconds=0.02), "/v1/models/roof/versions"
    # It never reports rust.
    deaf = findings_bundle(tmp_path / "deaf", POLICIES, cuts=(0.9999999, 0.5, 0.5))
    ok(client.post(versions, json={"bundle": str(deaf.folder)}))
    for image, labels in ((CLEAN, []), (RUST, ["rust"]), (picture((0, 255, 0)), ["moss"])):
        ok(post(client, f"{send(client, image, model='roof')}/verdict", labels=labels))

    def errors():
        found = ok(client.get(versions))["comparison"]["error"]
        return [found[name] for name in ("cases", "in_service", "challenger")]

    eventually(lambda: errors() == [3, 0, 1])


@on_sqlite
def test_given_probabilities_need_not_sum_to_one(make_client, store):
    scores_bundle(store / "given", policies=POLICIES, task="multilabel", classes=FINDINGS)
    client, chances = make_client(), {"rust": 1, "moss": 0.99, "crack": 0}
    reply = ok(client.post("/v1/assess?model=given", json={"probabilities": chances}))
    assert (reply["labels"], reply["referral"]["refer"]) == (["rust", "moss"], False)
    assert reply["probabilities"] == pytest.approx(chances)
    refused = client.post("/v1/assess?model=given", json={"probabilities": chances | {"moss": 2}})
    assert "'moss' has 2" in refused.json()["detail"]
