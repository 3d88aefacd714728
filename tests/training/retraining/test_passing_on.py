"""A bundle holds no path, no file name and no image of a case."""

import base64
import io
import json
import re
import shutil

import numpy as np
import pytest
from PIL import Image

import demur as package
from demur.bundles import REPORT, Bundle
from demur.core.errors import DataError
from demur.core.settings import read_settings
from demur_training.make.retraining.next_version import retrain
from demur_training.make.retraining.origin import ORIGIN, Origin
from tests.support.data import demur, write_colours
from tests.support.exported import write_onnx
from tests.support.verdicts import example, verdicts_of

QUICK = ("--sweep-images", 0, "--samples", 4, "--keep-examples")


@pytest.fixture(scope="module", params=["train", "import"])
def made(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("private-folder")
    data, out = write_colours(folder / "data", 90, blur=15), folder / "m"
    for file in list(data.glob("*/*")):
        file.rename(file.with_stem(f"patient-{file.stem}"))
    if request.param == "train":
        words = (data, "--net", "small", "--size", 16, "--epochs", 1)
    else:
        words = (write_onnx(folder / "m.onnx"), "--data", data, "--classes", "red,green,blue")
    assert demur(request.param, *words, "--out", out, *QUICK) is None
    return Bundle.open(out), data


def files_that_tell(bundle, *more):
    secrets = (b"private-folder", b"patient-", b"site-packages", *more)
    files = [file for file in bundle.folder.rglob("*") if file.is_file()]
    return [file.name for file in files if any(each in file.read_bytes() for each in secrets)]


def test_only_this_machine_knows_where_the_data_is(made, tmp_path, monkeypatch):
    bundle, data = made
    assert files_that_tell(bundle) == []
    copy = Bundle.open(shutil.copytree(bundle.folder, tmp_path / "m"))
    monkeypatch.setenv("DEMUR_DATA_DIR", str(tmp_path / "of the service"))
    assert Origin.of(copy).request.paths == (str(data),)
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "of another user"))
    with pytest.raises(DataError, match="--data DATA"):
        _ = Origin.of(copy).request

    # As release 2 wrote it.
    (copy.folder / ORIGIN).write_text(json.dumps({"data": {"paths": [str(data)]}}))
    assert Origin.of(copy).request.paths == (str(data),)
    Origin.of(copy).write(copy.folder)
    assert (files_that_tell(copy), Origin.of(copy).request.paths) == ([], (str(data),))


def test_a_report_elsewhere_names_the_files(made, tmp_path):
    bundle, data = made
    assert demur("evaluate", bundle.folder, data, "--out", tmp_path, "--sweep-images", 0) is None
    assert "patient-" in (tmp_path / "predictions.csv").read_text()


def test_no_case_enters_a_retrained_bundle(made, tmp_path):
    old, _ = made
    # Only the cases have a black corner.
    files = sorted(write_colours(tmp_path / "cases", 90, seed=1, blur=15).glob("*/*"))
    for file in files:
        pixels = np.array(Image.open(file))
        pixels[:4, :4] = 0
        Image.fromarray(pixels).save(file)
    examples = [
        example(str(file), file.parent.name, kept_apart=n % 3 > 0) for n, file in enumerate(files)
    ]
    out = tmp_path / "new" / "m"
    retrain(old, Origin.of(old), verdicts_of(examples), out, read_settings())
    new = package.load(out)
    shown = re.findall(r"data:image/(?:png|jpeg);base64,([^\"]*)", (out / REPORT).read_text())
    pictures = [*new.examples.pictures, *map(base64.b64decode, shown)]
    assert min(max(Image.open(io.BytesIO(each)).getpixel((0, 0))) for each in pictures) > 50
    assert files_that_tell(new.bundle, b"case ", str(tmp_path).encode()) == []
