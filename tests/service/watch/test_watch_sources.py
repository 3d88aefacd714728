"""`demur watch` on DICOM files, as a receiver for DCMTK, and on a real S3 server."""

import errno
import logging
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pydicom.data
import pytest

from demur.core.errors import ImageError, ServiceError
from demur.images import ImageLimits, Preprocessing, read_pixels
from demur.watch.bucket import Bucket
from demur.watch.pictures import Reading
from demur.watch.receiver import Receiver
from tests.support.review import ok
from tests.support.toy import SURE, UNSURE, picture
from tests.support.watching import GREY, dcmtk, decisions, lines, result, s3_server, write_dicom

SAMPLES = Path(pydicom.data.__file__).with_name("test_files")


def test_a_patients_name_leaves_only_on_request(site):
    (site.source / "Doe Jane").mkdir()
    headers = {"PatientBirthDate": "19700101", "ReferringPhysicianName": "Roe^Richard"}
    write_dicom(site.source / "Doe Jane/Doe.dcm", 1, GREY, **headers)
    site.once()
    assert not re.search(rb"Doe|Jane|Roe\^|19700101|P-7", site.uploads[0])
    assert result(site.out, "Doe Jane/Doe.dcm")["reference"] == "1.2.1"

    second = write_dicom(site.source / "2.dcm", 2, GREY)
    site.once("--keep-headers", "--group", "{PatientID}", "--tag", "site:{StationName}")
    assert second.read_bytes() in site.uploads[1]
    case = ok(site.service.get("/v1/cases"))["items"][0]
    assert (case["group"], case["tags"]) == ("P-7", {"site": "north"})


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_leaving_the_names_out_changes_no_pixel_and_mends_no_file():
    reading = Reading(limits=ImageLimits(), study_megabytes=200)

    def pixels(read):
        try:
            return read_pixels(read(), Preprocessing(width=32, height=32)).tolist()
        except ImageError:
            return None

    samples = {path.name: path.read_bytes() for path in SAMPLES.glob("*.dcm")}
    samples |= {f"cut {name}": content[:-200] for name, content in samples.items()}
    whole = {name: pixels(lambda each=each: each) for name, each in samples.items()}
    sent = {
        name: pixels(lambda each=each: reading.picture("a", each).content)
        for name, each in samples.items()
    }
    assert [name for name in samples if sent[name] != whole[name]] == []
    assert sum(map(bool, whole.values())) > 30


@pytest.fixture
def receiver(site, caplog):
    """Returns what opens a receiver. Its `address` is then where it listens."""

    def open_receiver():
        source = Receiver(site.out / ".watch/received", ["PACS"])
        with caplog.at_level(logging.INFO):
            source.listen("dicom://:0")
        open_receiver.address = re.findall(r"DICOM at (.+), port (\d+)", caplog.text)[-1]
        return source

    return open_receiver


def test_the_receiver_keeps_what_it_acknowledges_until_it_is_answered(site, receiver, tmp_path):
    plain, spool = write_dicom(tmp_path / "plain.dcm", 1), site.out / ".watch/received"
    packed = {"-xs": "dcmcjpeg", "-xt": "dcmcjpls", "-xr": "dcmcrle"}
    for number, program in enumerate(packed.values(), 2):
        assert dcmtk(program, write_dicom(tmp_path / "draft", number), tmp_path / program) == 0

    site.refusal = 503
    with site.watching(receiver) as work:
        assert receiver.address[0] == "127.0.0.1"
        assert dcmtk("echoscu", "-aet", "PACS", *receiver.address) == 0
        assert dcmtk("storescu", "-aet", "OTHER", *receiver.address, plain) != 0
        assert list(spool.iterdir()) == []
        assert dcmtk("storescu", "-aet", "PACS", *receiver.address, plain) == 0
        for flag, name in packed.items():
            assert dcmtk("storescu", "-aet", "PACS", flag, *receiver.address, tmp_path / name) == 0
        syntaxes = [pydicom.dcmread(path).file_meta.TransferSyntaxUID for path in spool.iterdir()]
        assert sum(syntax.is_compressed for syntax in syntaxes) == 3
        with pytest.raises(ServiceError):
            work()

    site.refusal = None
    with site.watching(receiver) as work:
        work()
        # A sender that missed the acknowledgement sends the image again.
        assert dcmtk("storescu", "-aet", "PACS", *receiver.address, plain) == 0
        work(until=lambda: not list(spool.iterdir()))
    assert sorted(decisions(site.out)) == [(f"1.2.{number}", "accept") for number in range(1, 5)]
    assert site.answers() == 4
    assert not any(b"Doe" in path.read_bytes() for path in site.out.rglob("*") if path.is_file())


def test_the_receiver_refuses_on_a_full_disk_and_drops_a_bad_image_after_a_week(
    site, receiver, tmp_path, monkeypatch, skip_ahead
):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    film, spool = (
        Path(shutil.copy(SAMPLES / "SC_rgb_rle_2frame.dcm", tmp_path)),
        site.out / ".watch/received",
    )
    with site.watching(receiver) as work:
        with monkeypatch.context() as patch:
            patch.setattr("os.fsync", full)
            assert dcmtk("storescu", "-aet", "PACS", "-xr", *receiver.address, film) != 0
        assert dcmtk("storescu", "-aet", "PACS", "-xr", *receiver.address, film) == 0
        (line,) = work(until=lambda: lines(site.out))
        assert (line["reasons"], len(list(spool.iterdir()))) == ("multiple_frames", 1)
        skip_ahead(8 * 86_400)
        work(until=lambda: not list(spool.iterdir()))


def test_a_bucket_is_read_and_left_as_it_is(site, tmp_path, monkeypatch):
    with s3_server(tmp_path / "s3", monkeypatch) as s3:
        s3.create_bucket(Bucket="line")
        files = {"in/a b+é.png": SURE, "in/lot/b.png": UNSURE, "in/c.png": b"no", "inner.png": SURE}
        for key, content in files.items():
            s3.put_object(Bucket="line", Key=key, Body=content)
        before = s3.list_objects_v2(Bucket="line")["Contents"]
        for _ in range(2):
            assert site.once(source="s3://line/in") == "Error: 1 could not be assessed."
        assert s3.list_objects_v2(Bucket="line")["Contents"] == before
        expected = [("a b+é.png", "accept"), ("c.png", "error"), ("lot/b.png", "refer")]
        assert decisions(site.out) == expected

        s3.put_object(Bucket="line", Key="in/c.png", Body=picture((10, 10, 250)))
        s3.put_object(Bucket="line", Key="in/a b+é.png", Body=SURE)
        s3.copy_object(Bucket="line", Key="in/moved.png", CopySource="line/in/lot/b.png")
        s3.delete_object(Bucket="line", Key="in/lot/b.png")
        assert site.once(source="s3://line/in/") is None
        assert (decisions(site.out), site.answers()) == ([*expected, ("c.png", "accept")], 3)

        assert Bucket("s3://line/in").read_start("moved.png", 20) == UNSURE[:20]
        assert "NoSuchBucket" in site.once(source="s3://other")
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
        assert "SignatureDoesNotMatch" in site.once(source="s3://line")


def test_the_command_loads_no_runtime_or_database():
    modules = "demur.cli, demur.watch.watcher, demur.watch.receiver, sys"
    program = f"import {modules}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert not {"onnxruntime", "sqlalchemy", "torch"}.intersection(loaded)
