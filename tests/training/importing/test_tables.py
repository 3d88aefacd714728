"""`demur import`, `calibrate`, `evaluate` and `compare` on tables of scores."""

import csv
import json

import numpy as np
import pytest
from scipy.special import softmax

from demur.bundles import MODEL_CARD, REPORT, Bundle
from demur.cli import main
from demur_training.data import DataRequest, Split
from demur_training.data.dealing import choose_test_rows, deal_for_import
from demur_training.data.history import History
from demur_training.tasks.reading import load_dataset_for, open_source_for, read_scores
from tests.support.toy import CLASSES, SURE, toy_bundle


def demur(*arguments):
    """The error, or 0."""
    with pytest.raises(SystemExit) as ended:
        main(list(map(str, arguments)))
    return ended.value.code


def write_table(path, seed, count=1_200, draws=1, **columns):
    """Calibrated probabilities at two decimals, so that many rows are equal."""
    generator = np.random.default_rng(seed)
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow([*(["id", "draw"] if draws > 1 else []), "label", *CLASSES, *columns])
        for row, logits in enumerate(generator.normal(0, 7, (count, 3))):
            label = generator.choice(CLASSES, p=softmax(logits))
            others = [values[row] for values in columns.values()]
            for draw in range(draws):
                shares = softmax(logits + generator.normal(0, draws > 1, 3)).round(2)
                writer.writerow([*([row, draw] if draws > 1 else []), label, *shares, *others])
    return path


def predictions(folder):
    with (folder / "predictions.csv").open() as file:
        return list(csv.DictReader(file))


@pytest.fixture(scope="module")
def imported(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tables")
    assert demur("import", write_table(folder / "a.csv", 0), "--out", folder / "store/remote") == 0
    return folder / "store/remote", folder / "a.csv"


def test_import_certifies_on_every_calibration_row_though_many_are_equal(imported):
    bundle = Bundle.open(imported[0])
    policy = bundle.policies["risk-5"]
    assert policy.certified
    assert (policy.evidence.images, policy.evidence.unit) == (1_200 - 150, "image")
    assert "runs elsewhere" in (bundle.folder / MODEL_CARD).read_text()
    for text in ((bundle.folder / name).read_text("utf-8") for name in (MODEL_CARD, REPORT)):
        assert "Certified on these images" in text
        assert not any(claim in text for claim in ("Confirmed:", "Confirmed<", "Confirmed |"))


def test_the_service_decides_each_test_row_as_the_report_did(imported, make_client):
    client = make_client(model_store=imported[0])
    rows = {tuple(row[f"p_{name}"] for name in CLASSES): row for row in predictions(imported[0])}
    lines = imported[1].read_text().splitlines()
    for row in rows.values():
        cells = lines[int(row["file"].removeprefix("line ")) - 1].split(",")[1:]
        body = {"probabilities": dict(zip(CLASSES, map(float, cells), strict=True))}
        reply = client.post("/v1/assess?policy=risk-5&queue=false", json=body).json()
        assert reply["referral"]["refer"] == (row["refer_risk-5"] == "TRUE")
    assert {row["refer_risk-5"] for row in rows.values()} == {"TRUE", "FALSE"}


def test_evaluation_takes_the_same_rows_of_the_old_table_and_all_of_a_new_one(imported, tmp_path):
    bundle, table = imported
    opened = Bundle.open(bundle)
    source = open_source_for([opened], DataRequest((str(table),)))
    dataset = load_dataset_for(opened, source, skip_unreadable=False)
    chosen = [dataset.name(row) for row in choose_test_rows(dataset, History.of(opened))]
    assert chosen == [row["file"] for row in predictions(bundle)]
    assert len(chosen) == 1_200 - 150

    new, copy = write_table(tmp_path / "new.csv", 1, 500), tmp_path / "copy"
    assert (
        demur("calibrate", bundle, table, "--rule", "risk", "--max-error", "8%", "--out", copy) == 0
    )
    assert Bundle.open(copy).policies["risk-8"].evidence.images == 1_200 - 150
    assert demur("compare", bundle, copy, new, "--out", tmp_path / "new") == 0
    measured = json.loads((tmp_path / "new/metrics.json").read_text())["models"]
    assert [each["images"] for each in measured] == [500, 500]


def test_draws_make_every_score_real_and_another_table_is_another_version(imported, tmp_path):
    table = write_table(tmp_path / "draws.csv", 0, 200, draws=4)
    assert demur("import", table, "--out", tmp_path / "ensemble") == 0
    bundle = Bundle.open(tmp_path / "ensemble")
    assert bundle.manifest.samples == 4
    assert bundle.version != Bundle.open(imported[0]).version
    assert any(float(row["mutual_information"]) > 0 for row in predictions(bundle.folder))
    assert "4 rows an image" in demur("calibrate", bundle.folder, imported[1], "--rule", "mean")


def test_groups_stay_together_and_named_splits_are_kept(tmp_path):
    splits = ["train"] * 40 + ["val"] * 120 + ["test"] * 40
    path = write_table(tmp_path / "a.csv", 0, 200, split=splits, patient=np.arange(200) // 4)
    table = read_scores(DataRequest((str(path),)))
    roles = deal_for_import(table.load(History.empty(), CLASSES), 0, fits=False).splits
    assert (roles.reshape(-1, 4) == roles[::4, None]).all()
    assert set(roles[:40]) == {Split.TRAINING}
    assert set(roles[40:160]) == {Split.VALIDATION, Split.CALIBRATION}
    assert set(roles[160:]) == {Split.TEST}


def test_data_of_the_other_kind_and_faulty_tables_leave_nothing_behind(imported, tmp_path):
    bundle, table = imported
    colours, out = toy_bundle(tmp_path / "colours").folder, tmp_path / "new" / "out"
    (tmp_path / "images/red").mkdir(parents=True)
    (tmp_path / "images/red/a.png").write_bytes(SURE)
    (tmp_path / "bad.csv").write_text(table.read_text() + "red,0.5,0.1,0.1\n")
    for arguments, cause in [
        (("import", tmp_path / "bad.csv"), "line 1202"),
        (("import", table, "--data", tmp_path / "images"), "--data"),
        (("evaluate", bundle, tmp_path / "images"), "no images"),
        (("evaluate", colours, table), "takes images"),
        (("compare", bundle, colours, table), "by itself"),
    ]:
        error = demur(*arguments, "--out", out)
        assert cause in error
        assert "\n" not in error
        assert not out.parent.exists()
