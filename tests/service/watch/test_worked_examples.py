"""The manual's examples for a line and for a clinic, run as they are written."""

import subprocess
from contextlib import ExitStack
from pathlib import Path

import httpx
import pytest

from tests.support.data import write_colours
from tests.support.manual import Reader, commands_in, example
from tests.support.postgres import free_port
from tests.support.review import answer, eventually, ok
from tests.support.server import DEMUR, PATIENCE
from tests.support.toy import SURE, UNSURE, toy_bundle
from tests.support.watching import GREY, dcmtk, decisions, result, write_dicom

PAGE = "docs/watching.md"


@pytest.fixture
def reader(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DEMUR_DATA_DIR", str(tmp_path / "data"))
    monkeypatch.setenv("DEMUR_WRITE_REPORTS", "false")
    with ExitStack() as stack:
        yield Reader(stack)


def write_model_and_table(name, classes, column):
    toy_bundle(Path("models", name), classes, policies={})
    files = sorted(write_colours(Path("images"), 300, classes=classes, blur=10).glob("*/*"))
    rows = [f"{file},{file.parent.name},s{number // 2}" for number, file in enumerate(files)]
    Path(f"{name}.csv").write_text("\n".join([f"path,label,{column}", *rows]))


def test_a_line(reader):
    write_model_and_table("parts", ("good", "crack", "dent"), "part")
    good = min(Path("images/good").iterdir()).read_bytes()
    for part, views in {"part-1": (good, good), "part-2": (SURE, UNSURE)}.items():
        Path("camera/lot-7", part).mkdir(parents=True)
        for number, view in enumerate(views):
            Path(f"camera/lot-7/{part}/{number}.png").write_bytes(view)
    reader.run(example(PAGE, "parts.csv"))
    _, lot = reader.run(example(PAGE, "watch camera"))
    assert (lot["counts"], lot["open"]) == ({"good": 1}, 1)
    found = [result(Path("line-4"), f"lot-7/part-{number}") for number in (1, 2)]
    assert [each["answer"] for each in found] == ["good", None]


def test_a_clinic(reader, monkeypatch):
    write_model_and_table("chest", ("normal", "pneumonia", "effusion"), "study")
    write_dicom(Path("front.dcm"), 1)
    write_dicom(Path("side.dcm"), 2, GREY)
    start = example(PAGE, "chest.csv")
    # The reader leaves out the variables that a line starts with.
    assert "DEMUR_READERS=2" in start
    monkeypatch.setenv("DEMUR_READERS", "2")
    reader.run(start)

    port = str(free_port())
    receiving = example(PAGE, "storescu").replace("11112", port)
    watch, store = commands_in(receiving.replace("http://127.0.0.1:8000", reader.url))
    with subprocess.Popen([*DEMUR, *watch[1:]]) as watcher:
        try:
            eventually(lambda: dcmtk("echoscu", "127.0.0.1", port) == 0, PATIENCE)
            assert dcmtk(*store) == 0
        finally:
            watcher.terminate()
    # This spares the half minute.
    catch_up = receiving.splitlines()[0] + " --once --quiet 0"
    reader.run(catch_up)
    with httpx.Client(base_url=reader.url) as client:
        for name in "ab":
            ok(answer(client, result(Path("clinic"), "1.3.1")["case"], "pneumonia", name))
            reader.run(catch_up)
    assert decisions(Path("clinic")) == [("1.3.1", "refer"), ("1.3.1", "reviewed")]

    _, erased = reader.run(example(PAGE, "audit-report"))
    assert (erased["answers"], "verdict.given" in Path("report.html").read_text()) == (1, True)
