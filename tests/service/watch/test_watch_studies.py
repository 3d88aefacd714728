"""`demur watch --studies`: a study is answered whole, or is not said to be."""

import pydicom
import pytest

from tests.support import review
from tests.support.review import ok
from tests.support.tasks import findings_bundle
from tests.support.toy import SURE, UNSURE, picture
from tests.support.watching import RED, decisions, lines, result, write_dicom


def files_of(site, name):
    return list(result(site.out, name)["files"])


def test_subfolders_dicom_studies_and_names_gather_images(site):
    for name in ("part-1/top.png", "part-1/side.png", "part-2/top.png"):
        site.put(name, SURE)
    (site.source / "monday").mkdir()
    for number, study in enumerate((1, 2, 1)):
        write_dicom(site.source / f"monday/{number}.dcm", number, study=study)
    assert site.once("--studies") is None
    assert {line["name"]: files_of(site, line["name"]) for line in lines(site.out)} == {
        "part-1": ["part-1/side.png", "part-1/top.png"],
        "part-2": ["part-2/top.png"],
        "1.3.1": ["monday/0.dcm", "monday/2.dcm"],
        "1.3.2": ["monday/1.dcm"],
    }
    assert len(result(site.out, "part-1")["reply"]["images"]) == 2

    for name in ("7_top.png", "7_side.png"):
        site.put(name, SURE)
    site.once("--studies", "--match", r"^(?P<part>\d+)_", "--reference", "part-{part}")
    assert (files_of(site, "part-7"), site.answers()) == (["7_side.png", "7_top.png"], 5)


def test_a_study_waits_for_quiet_and_for_a_file_that_is_being_written(site, clock):
    whole = picture(RED, "JPEG", (200, 200))
    with site.watching(studies=True, settle=1, quiet=5) as work:

        def wait(seconds):
            for _ in range(seconds):
                work()
                clock.now += 1

        for name, content in (("a.png", SURE), ("b.png", SURE), ("c.jpg", whole[:-300])):
            site.put(f"part/{name}", content)
            wait(4)
        wait(10)
        assert site.uploads == []
        site.put("part/c.jpg", whole)
        wait(8)
    assert (len(files_of(site, "part")), site.answers()) == (3, 1)


def test_a_bad_image_sets_its_study_aside_until_it_is_mended(site):
    site.put("part/a.png", SURE)
    with site.watching(studies=True) as work:
        for count, content in enumerate((b"", SURE[:50], SURE), 1):
            site.put("part/b.png", content)
            work(until=lambda count=count: len(lines(site.out)) == count)
    assert [decision for _, decision in decisions(site.out)][:2] == ["error", "error"]
    assert lines(site.out)[0]["detail"] == "part/b.png: The file is empty."
    assert (files_of(site, "part"), site.answers()) == (["part/a.png", "part/b.png"], 1)


def test_a_late_image_is_sent_and_nothing_then_passes_for_the_whole_studys_answer(site):
    site.put("part/a.png", UNSURE)
    site.once("--studies")
    case = result(site.out, "part")["case"]
    site.put("part/b.png", SURE)
    site.loses_replies = True
    site.once("--studies")
    site.loses_replies = False
    site.once("--studies")
    ok(review.answer(site.service, case, "red"))
    site.once("--studies")
    assert [decision for _, decision in decisions(site.out)] == ["refer", "late", "late"]
    assert lines(site.out)[2]["detail"].endswith("reviewed, red.")
    latest = result(site.out, "part")
    assert (latest["decision"], latest["answer"], site.answers()) == ("late", None, 2)


@pytest.mark.parametrize("fault", [{"NumberOfFrames": 2}, {"PatientID": ""}, "too large", "report"])
def test_a_dicom_study_is_not_answered_without_an_image_that_cannot_be_sent(
    site, monkeypatch, fault
):
    write_dicom(site.source / "1.dcm", 1)
    second = pydicom.dcmread(write_dicom(site.source / "2.dcm", 2))
    if fault == "too large":
        monkeypatch.setenv("DEMUR_MAX_IMAGE_MB", "0.01")
        second.PixelData = bytes(20_000)
    elif fault == "report":
        del second.Rows, second.PixelData
    else:
        second.update(fault)
    second.save_as(site.source / "2.dcm")
    site.once("--studies", "--group", "{PatientID}")
    is_whole = fault == "report"
    assert (result(site.out, "1.3.1")["decision"] == "error") != is_whole
    assert (len(lines(site.out)), site.answers()) == (1 + is_whole, is_whole)


def test_no_findings_is_an_answer_and_no_empty_cell(site, store, make_client):
    findings_bundle(store / "found")
    site.service = make_client(default_model="found")
    for name, colour in {"none.png": (5, 5, 5), "two.png": (250, 250, 5)}.items():
        site.put(name, picture(colour))
    assert site.once() is None
    answers = {line["name"]: line["answer"] for line in lines(site.out)}
    assert (answers["none.png"], answers["two.png"].count("|")) == ("no findings", 1)
