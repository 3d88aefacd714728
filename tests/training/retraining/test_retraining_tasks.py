"""Retraining models that give a mask or a number."""

from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

import demur as package
from demur.bundles import Bundle
from demur.core.settings import read_settings
from demur.images import IGNORED, encode_mask
from demur_training.data import DataRequest, Split, load_dataset
from demur_training.data.history import History
from demur_training.make.retraining.combined_data import combine, read_original
from demur_training.make.retraining.next_version import retrain
from demur_training.make.retraining.origin import Origin
from demur_training.make.retraining.verdicts import deal_verdicts
from demur_training.tasks import TASKS
from tests.support.data import demur
from tests.support.exported_tasks import cell, write_cells, write_regressor, write_values
from tests.support.tasks import mask_bundle
from tests.support.verdicts import example, verdicts_of

QUICK = ("--sweep-images", 0, "--no-images", "--samples", 4)
pytestmark = pytest.mark.usefixtures("no_report")


def valued(folder, count, kept_apart):
    table = (write_values(folder, count, seed=1) / "labels.csv").read_text().splitlines()[1:]
    rows = [line.replace(",", ".").split(";") for line in table]
    return [example(folder / n, float(value), kept_apart=kept_apart) for n, value in rows]


def retrained(folder, examples):
    old, out = Bundle.open(folder / "m"), folder / "new" / "m"
    retrain(old, Origin.of(old), verdicts_of(examples), out, read_settings())
    new = Bundle.open(out)
    before, after = (History.of(bundle).used for bundle in (old, new))
    assert all(np.isin(before[split], after[split]).all() for split in before)
    assert (new.manifest.task, new.manifest.error_limit) == (old.manifest.task, 2)
    return old, new, {split: len(after[split]) - len(before[split]) for split in before}


def test_corrected_masks_join_the_original_ones(tmp_path):
    bundle, generator = mask_bundle(tmp_path / "m"), np.random.default_rng(5)
    original = read_original(bundle, DataRequest.of(write_cells(tmp_path / "cells", 20)))
    pixels, mask = cell(generator, (36, 44))
    mask[:2] = IGNORED
    Image.fromarray(pixels).save(tmp_path / "case", "PNG")
    examples = [
        example(tmp_path / "case", encode_mask(mask), kept_apart=False),
        replace(example(tmp_path / "case", None, kept_apart=True), lot=0.9),
    ]
    task, classes = TASKS["segmentation"], bundle.manifest.classes
    dealt = deal_verdicts(examples[::-1], task, classes, learns=True)
    source = combine(original, dealt, classes, task, verdicts_of(examples))
    dataset = load_dataset(source, bundle.manifest.preprocessing)
    assert dataset.given_splits.tolist() == [*original.splits, Split.TRAINING, Split.CALIBRATION]
    assert np.flatnonzero(dataset.unknown).tolist() == [21]
    assert np.array_equal(dataset.mask(20), mask)
    assert np.array_equal(dataset.masks[:20], original.dataset.masks[:])


def test_a_trained_network_learns_from_typed_values(tmp_path):
    flags = ("--net", "small", "--size", 16, "--epochs", 1, "--tolerance", 2, *QUICK)
    assert (
        demur("train", write_values(tmp_path / "d", 120), "--out", tmp_path / "m", *flags) is None
    )
    old, new, added = retrained(tmp_path, valued(tmp_path / "cases", 10, kept_apart=False))
    assert new.version != old.version
    assert (added[Split.TRAINING], sum(added.values())) == (10, 10)


def test_an_imported_network_gets_new_thresholds_only(tmp_path, capsys):
    file, folder = write_regressor(tmp_path / "m.onnx"), write_values(tmp_path / "d", 120)
    flags = ("--data", folder, "--tolerance", 2, *QUICK)
    assert demur("import", file, "--out", tmp_path / "m", *flags) is None
    old, new, added = retrained(tmp_path, valued(tmp_path / "cases", 20, kept_apart=True))
    assert "cannot train an imported network for regression" in capsys.readouterr().err
    assert new.version == old.version
    assert (added[Split.TRAINING], sum(added.values())) == (0, 20)
    assert package.load(new.folder).predict(folder / "0.png").prediction.interval
