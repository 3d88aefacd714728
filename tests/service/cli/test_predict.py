import csv
import io
import json
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from demur.tables import as_text, from_text
from tests.support.data import demur
from tests.support.toy import SURE, UNSURE


@pytest.fixture
def pictures(tmp_path, store, monkeypatch):
    folder = tmp_path / "pictures"
    (folder / "inner").mkdir(parents=True)
    for name, content in {"a.png": SURE, "inner/b": UNSURE, ".DS_Store": b"", "n.txt": b""}.items():
        (folder / name).write_bytes(content)
    (folder / "inner" / "loop").symlink_to(folder)
    monkeypatch.chdir(folder)
    monkeypatch.setenv("DEMUR_MODEL_STORE", str(store))
    return folder


def test_jsonl_is_the_services_reply_plus_the_file(pictures, capsys, client):
    assert demur("predict", ".", "--format", "jsonl") is None
    first, second = map(json.loads, capsys.readouterr().out.splitlines())
    assert (first.pop("file"), second["file"]) == ("a.png", "inner/b")
    served = client.post("/v1/predict?queue=false", content=SURE).json()
    served["referral"]["guard"] = None
    assert first == served | {"id": first["id"]}


def test_a_bad_file_is_reported_and_the_rest_go_on(pictures, capsys):
    (pictures / "0.jpg").write_bytes(b"junk")
    (pictures / os.fsdecode(b"caf\xe9\x1b.png")).write_bytes(SURE)
    assert demur("predict", ".", "gone.png") == "Error: 2 of 5 files could not be assessed."
    table = capsys.readouterr().out
    decisions = [line.split()[0] for line in table.splitlines()[1:]]
    assert decisions == ["error", "accept", "accept", "refer", "error"]
    assert "\x1b" not in table


def test_csv_keeps_names_as_text(pictures, capsys):
    (pictures / "=1+1,x.png").write_bytes(UNSURE)
    assert demur("predict", "=1+1,x.png", "--format", "csv") is None
    (row,) = csv.DictReader(io.StringIO(capsys.readouterr().out))
    assert (row["file"], row["refer"], row["reasons"]) == ("'=1+1,x.png", "TRUE", "uncertain")


@given(st.text("'=+-@\t a1.", max_size=5))
def test_spreadsheet_escaping_can_be_undone(text):
    assert from_text(as_text(text)) == text
    assert not as_text(text).lstrip().startswith(("=", "@"))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (("--model", "nope"), "the store has colours"),
        (("--model", "no/where"), "is not a bundle"),
        (("--policy", "nope"), "it has risk-2, mean"),
        (("--samples", 1), "from 2 to 1,000"),
    ],
)
def test_a_bad_option_is_one_clear_line(pictures, options, cause):
    assert cause in demur("predict", "a.png", *options)


def test_settings_come_from_variables(pictures, monkeypatch, capsys):
    monkeypatch.setenv("DEMUR_PREDICT_FORMAT", "jsonl")
    monkeypatch.setenv("DEMUR_MAX_IMAGE_MB", "0.00001")
    demur("predict", "a.png")
    assert json.loads(capsys.readouterr().out)["error"]["code"] == "image_too_large"
    monkeypatch.setenv("DEMUR_MAX_IMAGE_MB", "lots")
    assert "DEMUR_MAX_IMAGE_MB" in demur("predict", "a.png")
