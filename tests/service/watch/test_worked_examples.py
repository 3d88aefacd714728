"""The manual's examples for a line and for a clinic, with toy models in place of training."""

import json
import subprocess
from contextlib import ExitStack
from pathlib import Path

import httpx
import pytest

from demur.core.policy import StudyRule
from tests.support.data import write_colours
from tests.support.manual import Reader, commands_in, example
from tests.support.postgres import free_port
from tests.support.review import answer, eventually, ok
from tests.support.server import DEMUR, PATIENCE
from tests.support.toy import SURE, UNSURE, toy_bundle, toy_policy
from tests.support.watching import GREY, dcmtk, decisions, result, write_dicom

PAGE = "docs/examples.md"


@pytest.fixture
def reader(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DEMUR_DATA_DIR", str(tmp_path / "data"))
    monkeypatch.setenv("DEMUR_WRITE_REPORTS", "false")
    with ExitStack() as stack:
        yield Reader(stack)


def test_a_line(reader):
    policy = toy_policy(study=StudyRule(combine="any", normal="good"))
    toy_bundle(Path("models/tiles"), ("good", "defective", "dent"), policies={"any": policy})
    for part, views in {"t1": (SURE, SURE), "t2": (SURE, UNSURE)}.items():
        Path("camera", part).mkdir(parents=True)
        for number, view in enumerate(views):
            Path(f"camera/{part}/{number}.png").write_bytes(view)
    reader.run(example(PAGE, "DEMUR_READERS"))
    _, watch = example(PAGE, "watch camera").splitlines()

    def actions():
        reader.run(f"{watch} --once --quiet 0")
        return sorted(reader.run_python(example(PAGE, "results.csv", "python")).splitlines())

    assert actions() == ["t1 ship", "t2 hold"]
    with httpx.Client(base_url=reader.url) as client:
        ok(answer(client, result(Path("line-4"), "t2")["case"], "defective"))
    assert actions() == ["t1 ship", "t2 scrap"]


def test_a_clinic(reader, monkeypatch):
    classes = ("normal", "pneumonia", "effusion")
    toy_bundle(Path("models/chest"), classes, policies={})
    files = sorted(write_colours(Path("archive"), 750, classes=classes, blur=10).glob("*/*"))
    rows = [f"{file},{file.parent.name},s{number // 2}" for number, file in enumerate(files)]
    Path("xrays.csv").write_text("\n".join(["path,label,study", *rows]))
    write_dicom(Path("front.dcm"), 1)
    write_dicom(Path("side.dcm"), 2, GREY)
    _, calibrate = example(PAGE, "demur calibrate").strip().split("\n", 1)
    # A trained bundle would remember its studies.
    reader.run(f"{calibrate} --study-column study --combine any")
    _, keys = example(PAGE, "demur keys").split("\n", 1)
    reader.run(keys)
    # The reader leaves out the variables that a line starts with.
    monkeypatch.setenv("DEMUR_READERS", "2")
    reader.run(example(PAGE, "DEMUR_READERS=2"))
    monkeypatch.setenv("DEMUR_API_KEY", Path("pacs.key").read_text().strip())

    def here(script):
        return script.replace("11112", port).replace("http://127.0.0.1:8000", reader.url)

    port, receiving = str(free_port()), example(PAGE, "watch dicom").strip()
    (watch,) = commands_in(here(receiving))
    (store,) = commands_in(here(example(PAGE, "storescu")))
    with subprocess.Popen([*DEMUR, *watch[1:]]) as watcher:
        try:
            eventually(lambda: dcmtk("echoscu", "127.0.0.1", port) == 0, PATIENCE)
            assert dcmtk(*store[:-1], "front.dcm", "side.dcm") == 0
        finally:
            watcher.terminate()
    # This spares the half minute.
    catch_up = f"{receiving} --once --quiet 0"
    reader.run(catch_up)
    case = result(Path("north"), "1.3.1")["case"]
    for name, label in {"ana": "pneumonia", "ben": "normal", "cleo": "pneumonia"}.items():
        assert decisions(Path("north")) == [("1.3.1", "refer")]
        headers = {"Authorization": f"Bearer {Path(f'{name}.key').read_text().strip()}"}
        with httpx.Client(base_url=reader.url, headers=headers) as client:
            ok(answer(client, case, label, name))
        reader.run(catch_up)
    assert decisions(Path("north")) == [("1.3.1", "refer"), ("1.3.1", "reviewed")]

    monkeypatch.setenv("no_proxy", "*")
    erased = subprocess.check_output(["bash", "-ec", here(example(PAGE, "audit-report"))])
    assert json.loads(erased)["answers"] == 1
    assert "verdict.given" in Path("audit.html").read_text()
