from types import SimpleNamespace

import numpy as np
import pytest

from demur.core.errors import DataError
from demur.images import Preprocessing
from demur_training.data import Split, load_dataset
from demur_training.data.dataset import SPARE_BYTES
from demur_training.tasks.reading import open_source
from tests.support.data import write_colours


def mixed(folder, reviewed, split="", group=lambda row: ""):
    """200 images, of which the first `reviewed` are reviewed cases."""
    lines = ["path,label,sampling,split,group"]
    for row, file in enumerate(sorted(write_colours(folder, 200).glob("*/*.png"))):
        how = f"reviewed,{split}" if row < reviewed else ","
        lines.append(f"{file.parent.name}/{file.name},{file.parent.name},{how},{group(row)}")
    (folder / "labels.csv").write_text("\n".join(lines))
    return load_dataset(open_source(folder), Preprocessing(width=8, height=8))


@pytest.mark.parametrize("split", ["", "train", "test"])
def test_reviewed_rows_train_and_the_others_are_split_as_if_alone(tmp_path, split):
    dataset = mixed(tmp_path, 40, split)
    assert dataset.reviewed.tolist() == [True] * 40 + [False] * 160
    assert not dataset.source.biased
    splits = dataset.split(seed=0)
    assert set(splits[:40]) == {Split.TRAINING}
    assert np.bincount(splits[40:]) == pytest.approx([96, 16, 24, 24], abs=2)


def test_a_reviewed_case_does_not_pull_its_group_out_of_a_held_out_split(tmp_path):
    splits = mixed(tmp_path, 40, group=lambda row: f"p{row % 40}").split(seed=0)
    assert set(splits[40:]) == {0, 1, 2, 3}
    mates_train = splits[40:80] == Split.TRAINING
    assert np.array_equal(splits[:40], np.where(mates_train, Split.TRAINING, Split.LEFT_OUT))


def test_the_group_of_a_reviewed_case_that_was_trained_on_is_never_held_out(tmp_path):
    dataset = mixed(tmp_path, 20, group=lambda row: f"p{row % 40}")
    earlier = np.where(dataset.reviewed, Split.TRAINING, Split.UNASSIGNED).astype(np.int8)
    assert set(dataset.split(0, earlier)[np.arange(200) % 40 < 20]) == {Split.TRAINING}


def test_reviewed_cases_alone_are_biased_and_still_split(tmp_path):
    dataset = mixed(tmp_path, 200)
    assert dataset.source.biased
    assert set(dataset.split(seed=0)) == {0, 1, 2, 3}


def test_images_that_would_fill_the_disk_are_refused_before_any_is_stored(tmp_path, monkeypatch):
    room = SimpleNamespace(free=SPARE_BYTES + 199 * 8 * 8 * 3)
    monkeypatch.setattr("shutil.disk_usage", lambda _: room)
    with pytest.raises(DataError, match="Make room"):
        mixed(tmp_path, 0)
