import io
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pydicom.examples
import pytest
import tifffile
from PIL import Image
from sqlalchemy import func, select

from demur.monitor.ledger.counts import DAY
from demur.review import retention, tables
from tests.support.both_databases import on_sqlite
from tests.support.review import answer, ok, problem, review_of, send, send_many, stats
from tests.support.toy import SURE, UNSURE, picture


def rows(client, table):
    with review_of(client).database.reading() as connection:
        return connection.scalar(select(func.count()).select_from(table))


def listed(client, **query):
    return [case["id"] for case in ok(client.get("/v1/cases", params=query))["items"]]


def test_a_referral_is_kept_whole_and_an_accepted_image_is_not(client, make_client):
    sent = {"files": {"file": ("grey.png", UNSURE)}, "params": {"reference": "r", "group": "g"}}
    reply = ok(client.post("/v1/predict", **sent))
    assert send(client, SURE, reference="r", group="g") is None
    other = make_client()
    case = ok(other.get(f"/v1/cases/{reply['referral']['case']}"))
    assert case["assessment"] == reply
    assert (case["reference"], case["group"], case["file"]) == ("r", "g", "grey.png")
    assert (case["state"], case["verdict"], case["audit"]) == ("open", None, False)
    assert other.get(f"/v1/cases/{case['id']}/image").content == UNSURE
    assert rows(client, tables.originals) == 1


@on_sqlite
def test_a_flag_alone_stores_and_counts_nothing(make_client):
    client = make_client(audit_rate=1)
    assert [send(client, image, queue=False, group="g") for image in (SURE, UNSURE)] == [None, None]
    assert (stats(client)["images"], listed(client)) == (0, [])


@on_sqlite
def test_references_follow_their_files_past_a_bad_one(client):
    files = [("file", ("a.png", image)) for image in (UNSURE, b"junk", SURE, UNSURE)]
    batch = client.post("/v1/predict/batch", files=files, data={"reference": list("wxyz")})
    first, _, _, last = ok(batch)["results"]
    assert listed(client, reference="w") == [first["result"]["referral"]["case"]]
    assert listed(client, reference="z") == [last["result"]["referral"]["case"]]
    short = client.post("/v1/predict/batch", files=files, data={"reference": ["w"]})
    assert problem(short) == (422, "references_do_not_match")
    assert len(listed(client)) == 2


def test_a_retry_gets_the_first_reply_from_any_replica(make_client):
    replicas = [make_client(audit_rate=0.5), make_client(audit_rate=0.5)]
    files = [("file", ("a.png", image)) for image in [UNSURE, *[SURE] * 8]]

    def attempt(index):
        options = {"files": files, "headers": {"Idempotency-Key": "once"}}
        return ok(replicas[index % 2].post("/v1/predict/batch?group=g", **options))

    with ThreadPoolExecutor(8) as pool:
        first, *others = pool.map(attempt, range(8))
    assert all(reply == first for reply in others)
    queued = {item["result"]["referral"]["case"] for item in first["results"]} - {None}
    assert set(listed(replicas[0])) == queued
    assert ok(replicas[0].get("/v1/groups/g"))["images"] == 9
    stats(replicas[1])
    assert stats(replicas[0])["policies"][0]["drift"]["images"] == 9


def test_a_key_used_for_another_request_is_refused(client):
    once = {"Idempotency-Key": "once"}
    ok(client.post("/v1/predict", content=UNSURE, headers=once))
    for query, image in (("", picture("grey")), ("reference=x", UNSURE), ("policy=mean", UNSURE)):
        refusal = client.post(f"/v1/predict?{query}", content=image, headers=once)
        assert problem(refusal) == (422, "idempotency_key_reused")
    assert len(listed(client)) == 1


@pytest.mark.parametrize("state", [None, "open", "closed"])
def test_pages_hold_every_case_once_while_more_arrive(client, state):
    made, seen, cursor = send_many(client, [UNSURE] * 9), [], ""
    for case in made[::2]:
        ok(answer(client, case, "red"))
    wanted = {"limit": 2} | ({"state": state} if state else {})
    while cursor is not None:
        page = ok(client.get("/v1/cases", params=wanted | {"cursor": cursor}))
        seen, cursor = seen + [case["id"] for case in page["items"]], page["next"]
        send(client)
    assert seen[::-1] == {None: made, "open": made[1::2], "closed": made[::2]}[state]


def test_a_group_counts_accepted_and_reviewed_images(client, make_client):
    name = "slide 7/b?"
    send_many(client, [SURE, SURE, picture("blue")], group=name)
    green, other, blurred, deleted, waiting = send_many(client, [UNSURE] * 5, group=name)
    overruled, _ = send_many(make_client(audit_rate=1), [SURE, SURE], group=name)
    send(client, group="another")
    for case, label in ((green, "red"), (green, "green"), (overruled, "blue")):
        ok(answer(client, case, label))
    ok(answer(client, overruled, "blue", "b"))
    ok(answer(client, other, "none_of_these"))
    ok(answer(client, blurred, "unusable"))
    ok(client.delete(f"/v1/cases/{deleted}"))
    assert ok(client.get("/v1/groups/slide%207%2Fb%3F")) == {
        "name": name,
        "images": 10,
        "counts": {"red": 3, "blue": 2, "green": 1},
        "accepted": {"red": 3, "blue": 1},
        "reviewed": {"green": 1, "blue": 1},
        **dict.fromkeys(("none_of_these", "unusable", "open", "open_audits", "deleted"), 1),
    }
    assert listed(client, group=name, state="open", audit=False) == [waiting]
    assert problem(client.get("/v1/groups/slide")) == (404, "unknown_group")


def test_bad_requests_are_named_and_change_nothing(client):
    case = send(client)
    for path, expected in {
        "cases?cursor=%00": (422, "invalid_cursor"),
        "cases?limit=0": (422, "invalid_request"),
        "cases?group=%00": (422, "invalid_request"),
        "cases?model=%00": (422, "invalid_request"),
        "cases?grup=typo": (422, "invalid_request"),
        "cases/%00": (404, "unknown_case"),
        f"cases/{'0' * 32}/image": (404, "unknown_case"),
        f"cases/{case}/preview?side=0": (422, "invalid_request"),
        "groups/%00": (422, "invalid_request"),
        "stats?days=99999999999999999999": (422, "invalid_request"),
        "stats?model=%00": (422, "invalid_request"),
    }.items():
        assert problem(client.get(f"/v1/{path}")) == expected, path
    for query in ("reference=%00", f"group={'g' * 201}", "queue=perhaps"):
        refusal = client.post(f"/v1/predict?{query}", content=UNSURE)
        assert problem(refusal) == (422, "invalid_request")
    for body, expected in {
        r'{"outcome": "unusable", "note": "\u0000"}': "invalid_request",
        r'{"outcome": "unusable", "note": "\ud800"}': "invalid_request",
        r'{"outcome": "unusable", "\ud800": 1}': "invalid_request",
        r'{"outcome": "label", "label": "\udfff"}': "invalid_request",
        '{"outcome": "label"}': "invalid_request",
        '{"outcome": "unusable", "label": "red"}': "invalid_request",
        '{"outcome": "label", "label": "Red"}': "unknown_label",
        '{"outcome": "unusable", "revision": 1' + "0" * 30 + "}": "stale_revision",
        '{"outcome": "unusable", "note": "' + "n" * 4001 + '"}': "invalid_request",
        " " * 32_000_001: "request_too_large",
        "[" * 100_000: "bad_request",
        "{": "invalid_request",
    }.items():
        as_json = {"content-type": "application/json"}
        refusal = client.post(f"/v1/cases/{case}/verdict", content=body, headers=as_json)
        assert problem(refusal)[1] == expected, body[:60]
    assert (listed(client), ok(client.get(f"/v1/cases/{case}"))["history"]) == ([case], [])


def test_an_odd_file_name_loses_no_image_and_stays_out_of_headers(client):
    name = '"; x=\0é<b>' + "%0d%0aSet-Cookie: a=b.exe"
    body = b'--b\r\nContent-Disposition: form-data; name="file"; filename="%s"\r\n\r\n%s\r\n--b--'
    form = body % (name.replace('"', '\\"').encode(), UNSURE)
    multipart = {"content-type": "multipart/form-data; boundary=b"}
    case = ok(client.post("/v1/predict", content=form, headers=multipart))["referral"]["case"]
    assert ok(client.get(f"/v1/cases/{case}"))["file"] == name.replace("\0", "\ufffd")
    headers = client.get(f"/v1/cases/{case}/image").headers
    assert headers["content-type"] == "image/png"
    assert headers["content-disposition"] == (
        "attachment; filename*=UTF-8''%22%3B%20x%3D%EF%BF%BD%C3%A9%3Cb%3E"
        "%250d%250aSet-Cookie%3A%20a%3Db.exe.png"
    )


@on_sqlite
def test_tiff_and_dicom_are_previewed_and_kept_as_they_came(make_client):
    client, buffer = make_client(audit_rate=1), io.BytesIO()
    ramp = np.linspace(0, 4095, 40 * 30).astype(np.uint16).reshape(30, 40)
    tifffile.imwrite(buffer, ramp)
    dicom = pydicom.examples.get_path("ct").read_bytes()
    previews = []
    for original, kind in ((buffer.getvalue(), "image/tiff"), (dicom, "application/dicom")):
        case = send(client, original)
        download = client.get(f"/v1/cases/{case}/image")
        assert (download.content, download.headers["content-type"]) == (original, kind)
        preview = client.get(f"/v1/cases/{case}/preview?side=64").content
        previews.append(np.asarray(Image.open(io.BytesIO(preview), formats=["PNG"])))
    assert previews[0] == pytest.approx(ramp / 4095 * 255, abs=0.51)
    assert previews[1].shape == (64, 64)
    assert previews[1].std() > 10


def test_deleting_a_case_removes_its_image_and_history(client):
    marker = b"what the patient's image held"
    case = send(client, UNSURE + marker * 500)
    ok(answer(client, case, "red"))
    file = review_of(client).database.file

    def on_disk():
        return any(marker in path.read_bytes() for path in file.parent.glob(f"{file.name}*"))

    assert file is None or on_disk()
    ok(client.delete(f"/v1/cases/{case}"))
    assert problem(client.get(f"/v1/cases/{case}/image")) == (404, "unknown_case")
    assert problem(client.delete(f"/v1/cases/{case}")) == (404, "unknown_case")
    assert (rows(client, tables.originals), rows(client, tables.history)) == (0, 0)
    assert file is None or not on_disk()


def test_retention_removes_only_what_was_decided_long_ago(client, skip_ahead):
    old, waiting, recent = (send(client, group=group) for group in ("done", "busy", "busy"))
    ok(client.post("/v1/predict", content=SURE, headers={"Idempotency-Key": "k"}))
    ok(answer(client, old, "red"))
    skip_ahead(8 * DAY)
    ok(answer(client, recent, "red"))
    before = stats(client)["policies"]
    retention.sweep(review_of(client).database, None)
    assert (len(listed(client)), rows(client, tables.receipts)) == (3, 0)
    retention.sweep(review_of(client).database, 7)
    assert listed(client) == [recent, waiting]
    assert rows(client, tables.originals) == 2
    assert [client.get(f"/v1/groups/{g}").status_code for g in ("done", "busy")] == [404, 200]
    assert stats(client)["policies"] == before
