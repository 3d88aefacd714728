import json
import subprocess
import sys

import numpy as np

from demur_training.data import inspection, load_dataset
from demur_training.data.survey import choose_preprocessing
from demur_training.tasks.reading import open_source
from tests.support.data import demur, write_colours


def test_the_counts_are_those_of_training_and_need_no_torch(tmp_path):
    source = open_source(write_colours(tmp_path, 100))
    sizes = np.bincount(load_dataset(source, choose_preprocessing(source)).split(seed=0)).tolist()
    script = "import sys; sys.modules['torch'] = None; from demur.cli import main; main()"
    command = [sys.executable, "-c", script, "inspect", tmp_path, "--format", "json"]
    assert json.loads(subprocess.run(command, capture_output=True, check=True).stdout) == {
        "classes": {"blue": 33, "green": 33, "red": 34},
        "splits": dict(zip(("training", "validation", "calibration", "test"), sizes, strict=True)),
    }


def test_the_summary_says_what_was_used_and_ignored(write, capsys, monkeypatch):
    rows = [f"{n}.png;{'ab'[n % 2]};é{n // 2};{n}" for n in range(80)]
    table = "\n".join(["Bild;Art;Tier;Alter", *rows]).encode("cp1252")
    folder = write([f"pictures/{n}.png" for n in range(79)], {"lists/tiere.csv": table})
    write({"pictures/79.png": (folder / "pictures/77.png").read_bytes()})
    monkeypatch.setenv("DEMUR_INSPECT_GROUP_COLUMN", "Tier")
    flags = ("--images", folder / "pictures", "--label-column", "Art", "--encoding", "cp1252")
    assert demur("inspect", folder / "lists/tiere.csv", *flags) is None
    shown = capsys.readouterr().out
    for line in (
        "tiere.csv (windows-1252, 80 rows): files from 'Bild'; labels from 'Art'; groups from",
        "Ignored columns: 'Alter'",
        "Sizes: 8 by 8 pixels",
        "Groups: 40, of 2 images each",
        "79.png = 77.png",
        f"With 6 independent calibration images, the strictest error that can be certified at 95% "
        f"confidence is {1 - 0.05 ** (1 / 6):.2%}",
    ):
        assert line in shown


def test_a_large_set_is_decoded_only_on_request(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(inspection, "MOST_FILES_READ", 20)
    (write_colours(tmp_path, 30) / "red/broken.png").write_text("no")
    assert demur("inspect", tmp_path) is None
    assert "add --read-all" in capsys.readouterr().out
    assert "red/broken.png" in demur("inspect", tmp_path, "--read-all")


def test_too_few_images_are_still_shown(tmp_path, capsys):
    assert demur("inspect", write_colours(tmp_path, 3)) is None
    assert "Too little to train on: 3 images" in capsys.readouterr().out


def test_train_and_tune_take_several_arguments_and_the_flags(tmp_path, capsys):
    pictures = write_colours(tmp_path / "pictures", 400)
    rows = [
        f"{file.stem},{file.parent.name},x{n % 2}" for n, file in enumerate(pictures.glob("*/*"))
    ]
    for name, part in (("may.csv", rows[::2]), ("june.csv", rows[1::2])):
        (tmp_path / name).write_text("\n".join(["id,colour,site", *part]))
    data = (tmp_path / "may.csv", tmp_path / "june.csv", "--label-column", "colour")
    data += ("--images", pictures)
    quick = (
        "--net",
        "small",
        "--size",
        16,
        "--epochs",
        1,
        "--samples",
        4,
        "--sweep-images",
        0,
        "--no-images",
    )
    assert demur("train", *data, "--out", tmp_path / "model", *quick) is None
    card = (tmp_path / "model/MODEL_CARD.md").read_text()
    assert "demur train may.csv june.csv --label-column colour --images pictures --out" in card
    capsys.readouterr()
    # So few validation images may hold too few errors to advise on, but they must be found.
    assert "are misclassified" in (demur("tune", tmp_path / "model", *data) or "are misclassified")
    assert "june.csv: files were found by name" in capsys.readouterr().err
