"""`demur watch` on a folder: each image once, whatever happens to files, disks and the service."""

import errno
import itertools
import os
import shutil
import time
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from unittest.mock import Mock

import pytest

from demur.cli import main
from demur.client import Client
from demur.review import retention
from demur.watch.journal import Journal
from demur.watch.results import HEADER
from demur.watch.sources import Folder
from tests.support import review
from tests.support.review import ok
from tests.support.toy import SURE, UNSURE, picture
from tests.support.watching import RED, decisions, lines, result

GREEN = picture((10, 250, 10))


def snapshot(folder):
    return {path: (path.lstat().st_ctime_ns, path.lstat().st_size) for path in folder.rglob("*")}


def test_each_image_gets_a_result_and_a_bad_file_its_cause(site):
    site.put("north/lot-1/a.png", SURE)
    site.put("south/lot-2/=b.png", UNSURE)
    site.put("south/lot-2/cut.jpg", picture(RED, "JPEG", (200, 200))[:-300])
    site.put("loose.png", SURE)
    for ignored in ("notes.txt", ".hidden.png", "c.png.part", "Thumbs.db"):
        site.put(ignored, SURE)
    (site.source / "latest").symlink_to("north")
    (site.source / "latest.png").symlink_to("north/lot-1/a.png")
    before, options = snapshot(site.source), ("--group", "{2}", "--tag", "site:{1}")
    assert site.once(*options, "--reference", "{name}") == "Error: 2 could not be assessed."

    found = {line["name"]: line for line in lines(site.out)}
    assert {name: (each["decision"], each["answer"]) for name, each in found.items()} == {
        "north/lot-1/a.png": ("accept", "red"),
        "south/lot-2/=b.png": ("refer", ""),
        "south/lot-2/cut.jpg": ("error", ""),
        "loose.png": ("error", ""),
    }
    assert "truncated" in found["south/lot-2/cut.jpg"]["detail"]
    assert found["loose.png"]["detail"] == "The file has no {2}."
    assert found["south/lot-2/=b.png"]["reference"] == "'=b"
    referred = result(site.out, "south/lot-2/=b.png")
    case = ok(site.service.get(f"/v1/cases/{referred['case']}"))
    assert (case["reference"], case["group"], case["tags"]) == ("=b", "lot-2", {"site": "south"})
    assert referred["reply"]["probabilities"] == case["assessment"]["probabilities"]

    # What was set aside is tried again at a start, and written again only if it ends otherwise.
    site.once()
    assert decisions(site.out)[4:] == [("loose.png", "accept")]
    assert (site.answers(), snapshot(site.source)) == (3, before)


def test_a_touch_or_a_rename_is_no_new_image_but_a_copy_or_a_replacement_is(site):
    first = site.put("day/a.png", SURE)
    site.once()
    os.utime(first, (1, 1))
    site.once()
    first.parent.rename(site.source / "archive")
    site.once()
    assert site.answers() == 1

    shutil.copy2(site.source / "archive/a.png", site.source / "copy.png")
    site.once()
    # The size and the time of modification stay the same.
    os.utime(site.put("archive/a.png", GREEN.ljust(len(SURE))), (1, 1))
    site.once()
    assert [(line["name"], line["answer"]) for line in lines(site.out)] == [
        ("day/a.png", "red"),
        ("copy.png", "red"),
        ("archive/a.png", "green"),
    ]
    assert site.answers() == 3


def test_odd_names_get_results_inside_out(site):
    names = [os.fsdecode(b"caf\xe9.png"), "a" * 251 + ".png", "two\nlines.png", "x", "x.json/y.png"]
    for name in names:
        site.put(name, SURE)
    assert site.once() is None
    assert (
        len(lines(site.out)) == len((site.out / "results.csv").read_bytes().splitlines()) - 1 == 5
    )
    assert sum(path.is_file() for path in (site.out / "results").rglob("*")) == 5


@pytest.mark.parametrize(
    ("kind", "missing", "filler"),
    [
        ("JPEG", 300, b""),
        ("JPEG", 2, b""),
        ("JPEG", 2_000, b"\0"),
        ("PNG", 12, b""),
        ("TIFF", 300, b""),
        ("BMP", 2_000, b"\0"),
    ],
)
def test_a_writer_that_pauses_is_waited_for(site, clock, kind, missing, filler):
    whole = picture(RED, kind, (400, 400))
    with site.watching(settle=1) as work:
        site.put("a", whole[:-missing] + filler * missing)
        for _ in range(3):
            work()
            clock.now += 5
        site.put("a", whole)
        work()
        assert (lines(site.out), site.answers()) == ([], 0)
        clock.now += 1
        work()
    assert (decisions(site.out), site.answers()) == ([("a", "accept")], 1)


@pytest.mark.parametrize("filler", [b"", b"\0"])
def test_a_file_that_stays_cut_off_is_set_aside_until_it_is_finished(site, clock, filler):
    whole = picture(RED, "JPEG", (400, 400))
    with site.watching(settle=1) as work:
        for content in (whole[:-2_000] + filler * 2_000, whole):
            site.put("a.jpg", content)
            work()
            clock.now += 20
            work()
    assert decisions(site.out) == [("a.jpg", "error"), ("a.jpg", "accept")]
    assert (result(site.out, "a.jpg")["answer"], site.answers()) == ("red", 1)


@pytest.mark.parametrize("has_events", [True, False])
def test_a_new_file_is_found_by_its_event_or_else_by_a_listing(site, monkeypatch, has_events):
    if not has_events:
        monkeypatch.setattr(Folder, "changes", lambda _: iter(()))
    with site.watching(poll=1e9 if has_events else 0) as work:
        work()
        site.put("new/folder/a.png", SURE)
        assert work(until=lambda: decisions(site.out)) == [("new/folder/a.png", "accept")]


def test_events_come_again_after_a_name_that_ends_them(site):
    with closing(Folder(site.source)) as folder:
        site.put(os.fsdecode(b"caf\xe9.png"), SURE)
        review.eventually(lambda: not list(folder.changes()) and not folder._has_events)
        assert len(list(folder.list())) == 1
        site.put("a.png", SURE)
        review.eventually(lambda: "a.png" in [entry.name for entry in folder.changes()])


def test_a_new_file_goes_before_the_backlog(site, monkeypatch):
    for number in range(20):
        site.put(f"{number}.png", SURE)
    read = Folder.read

    def read_and_add(folder, name):
        if not site.uploads:
            site.put("new.png", SURE)
            time.sleep(0.2)
        return read(folder, name)

    monkeypatch.setattr(Folder, "read", read_and_add)
    with site.watching() as work:
        work(until=lambda: len(lines(site.out)) == 21)
    assert decisions(site.out).index(("new.png", "accept")) < 10


class Killed(BaseException):
    pass


@pytest.mark.parametrize("failure", [Killed(), OSError(errno.ENOSPC, "No space left on device")])
def test_a_failure_around_any_write_loses_and_doubles_nothing(site, monkeypatch, failure):
    changing, left = Journal.changing, [0]

    def tick(*_):
        left[0] -= 1
        if left[0] == 0:
            raise failure

    @contextmanager
    def failing(journal):
        with changing(journal):
            yield
            tick()
        tick()

    def take_results():
        """As a line's script does."""
        return len([path.unlink() for path in site.out.glob("results/*")])

    monkeypatch.setattr(Journal, "changing", failing)
    monkeypatch.setattr(os, "fsync", tick)
    for moment in itertools.count(1):
        site.put(f"{moment}.png", UNSURE)
        left[0] = moment
        with suppress(Killed):
            site.once()
        has_failed, left[0] = left[0] <= 0, 0
        taken = take_results()
        assert site.once() is None
        assert taken + take_results() == 1
        assert decisions(site.out) == [(f"{each + 1}.png", "refer") for each in range(moment)]
        if not has_failed:
            break
    assert site.answers() == moment > 12


def test_a_line_is_finished_or_kept_back_until_the_table_can_be_written(site):
    table = site.out / "results.csv"
    table.mkdir(parents=True)
    site.put("a.png", SURE)
    site.put("b.png", SURE)
    assert "results.csv" in site.once()
    assert result(site.out, "a.png")["answer"] == result(site.out, "b.png")["answer"] == "red"
    table.rmdir()
    # As a power cut may leave it.
    first = min(result(site.out, name)["time"] for name in ("a.png", "b.png"))
    table.write_bytes(HEADER + first.encode()[:15])
    assert site.once() is None
    assert sorted(decisions(site.out)) == [("a.png", "accept"), ("b.png", "accept")]
    assert lines(site.out)[0]["time"] == first


def test_a_refusal_that_is_not_about_the_file_is_waited_out(site, monkeypatch, caplog):
    refusals = [401, 403, 404, 429, 500, 503, None]

    def sleep(_):
        if not refusals:
            raise KeyboardInterrupt
        site.refusal = refusals.pop(0)

    site.put("a.png", SURE)
    site.refusal = 503
    monkeypatch.setattr("demur.watch.watcher.time", Mock(sleep=sleep, monotonic=time.monotonic))
    monkeypatch.setattr("demur.cli.watch.signal", Mock())
    options = ["--url", "http://127.0.0.1", "--out", str(site.out), "--settle", "0"]
    with pytest.raises(SystemExit, match="0"):
        main(["watch", str(site.source), *options])
    assert "'a.png' waits" in caplog.text
    assert (decisions(site.out), site.answers()) == ([("a.png", "accept")], 1)


def test_a_wrong_option_is_named_and_loses_nothing(site):
    site.put("a.png", SURE)
    assert "nothing" in site.once("--model", "nothing")
    assert "none" in site.once("--policy", "none")
    assert "{Patient}" in site.once("--group", "{Patient}")
    assert "NAME:VALUE" in site.once("--tag", "{1}")
    assert "--caller" in site.once("--caller", "PACS")
    assert "regular expression" in site.once("--match", "(")
    assert "outside" in site.once("--out", site.source / "out")
    assert "not a folder" in site.once(source=site.source / "a.png")
    assert not (site.source / "out").exists()
    assert (site.once(), decisions(site.out)) == (None, [("a.png", "accept")])


def test_two_watchers_cannot_share_their_results(site):
    with site.watching():
        assert "Another watcher" in site.once()


def test_a_file_that_cannot_be_read_holds_up_no_other(site, monkeypatch):
    errors = {"a.png": OSError(errno.EIO, "I/O error"), "b.png": PermissionError()}
    read = Path.read_bytes

    def read_or_fail(path):
        if path.name in errors:
            raise errors[path.name]
        return read(path)

    for name in ("a.png", "b.png", "c.png"):
        site.put(name, SURE)
    monkeypatch.setattr(Path, "read_bytes", read_or_fail)
    with site.watching() as work:
        work()
    assert sorted(decisions(site.out)) == [("b.png", "error"), ("c.png", "accept")]
    errors.clear()
    site.once()
    assert sorted(decisions(site.out)[2:]) == [("a.png", "accept"), ("b.png", "accept")]


def test_a_verdict_is_written_when_it_is_given_changed_and_undone(site, skip_ahead):
    site.put("a.png", UNSURE)
    site.once()
    case, others = result(site.out, "a.png")["case"], review.send(site.service)
    ok(review.answer(site.service, others, "red"))
    ok(review.answer(site.service, case, "blue"))
    site.once()
    site.once()
    assert result(site.out, "a.png")["verdict"]["reviewer"] == "a"
    ok(review.post(site.service, f"{case}/undo"))
    site.once()
    ok(review.answer(site.service, case, "green"))
    # The watcher was stopped for a month.
    skip_ahead(30 * 86_400)
    site.once()
    assert ok(site.service.get("/v1/cases", params={"changed_within": 60}))["items"] == []
    assert result(site.out, "a.png")["answer"] == "green"

    # A verdict on what the file used to be does not replace the result of what it is.
    site.put("a.png", SURE)
    site.once()
    ok(review.answer(site.service, case, "unusable"))
    site.once()
    assert [(each["decision"], each["answer"], each["reasons"]) for each in lines(site.out)] == [
        ("refer", "", "uncertain"),
        ("reviewed", "blue", ""),
        ("refer", "", "uncertain"),
        ("reviewed", "green", ""),
        ("accept", "red", ""),
        ("reviewed", "", "unusable"),
    ]
    assert result(site.out, "a.png")["decision"] == "accept"


@pytest.mark.parametrize("has_arrived", [True, False])
@pytest.mark.parametrize("meanwhile", ["nothing", "a week", "a rename", "other options"])
def test_a_request_that_got_no_reply_is_answered_once(site, skip_ahead, meanwhile, has_arrived):
    path = site.put("a.png", SURE)
    site.loses_replies, site.refusal = True, None if has_arrived else 503
    assert "waits" in site.once()
    site.loses_replies, site.refusal = False, None
    if meanwhile == "a week":
        skip_ahead(8 * 86_400)
        retention.sweep(review.review_of(site.service).database, None)
    if meanwhile == "a rename":
        path.rename(site.source / "b.png")
    assert site.once("--group", "lot" if meanwhile == "other options" else "") is None
    (line,), (answer,) = lines(site.out), ok(site.service.get("/v1/answers"))["items"]
    assert (line["decision"], line["answer"], line["id"]) == ("accept", "red", answer["id"])


def test_the_changed_cases_come_page_by_page(make_client, database_url, site, monkeypatch):
    site.service = make_client(database=database_url)
    *answered, _ = review.send_many(site.service, [UNSURE] * 4)
    for case in answered:
        ok(review.answer(site.service, case, "red"))
    monkeypatch.setattr("demur.client.plans.CASES_PER_PAGE", 2)
    with Client("http://127.0.0.1") as client:
        assert [case.id for case in client.changed_cases(60)] == answered[::-1]
