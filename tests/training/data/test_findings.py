"""Several findings for each image: joined in a cell, in columns, or as boxes."""

import json

import numpy as np
import pytest
from PIL import Image

from demur.core.errors import DataError
from demur.images import Preprocessing
from demur_training.data import Split, load_dataset
from demur_training.data.splits import SPLITS

IMAGES = [f"images/p{number}.png" for number in range(4)]
TRUTH = [("bent pin", "crack"), ("crack",), (), ("dent",)]
NAMES = ["dent", "crack", "bent pin"]
FORM = Preprocessing(width=8, height=8)


def table(header, *cells):
    return {"t.csv": "\n".join([header, *map(",".join, zip(IMAGES, cells, strict=True))])}


def truths(source):
    return source.truths(np.arange(len(source)), ()).tolist()


def yolo_file(names):
    return "".join(f"{NAMES.index(name)} 0.5 0.5 0.2 0.2\r\n" for name in names * 2)


def voc_file(names):
    objects = "".join(f"<object><name>{name}</name></object>" for name in names)
    return f"<annotation><size></size>{objects}</annotation>"


COCO = {
    "images": [{"id": n, "file_name": f"p{n}.png", "width": 8, "height": 8} for n in range(4)],
    "categories": [{"id": k + 1, "name": name} for k, name in enumerate(NAMES)],
    "annotations": [
        {"image_id": n, "category_id": NAMES.index(name) + 1, "bbox": [1, 1, 2, 2]}
        for n, names in enumerate(TRUTH)
        for name in names
    ],
}
YOLO = {f"labels/p{n}.txt": yolo_file(names) for n, names in enumerate(TRUTH)}
BOXES = {
    "yolo": YOLO | {"data.yaml": f"names: {NAMES}"},
    "yolo without the empty file": {name: text for name, text in YOLO.items() if text}
    | {"classes.txt": "\n".join(NAMES)},
    "coco": {"coco.json": json.dumps(COCO)},
    "voc": {f"Annotations/p{n}.xml": voc_file(names) for n, names in enumerate(TRUTH)},
}
TABLES = {
    "bars": table("path,labels", "crack|bent pin", "crack", "", "dent"),
    "semicolons": table("path,findings", "bent pin; crack", "crack", "", "dent"),
    "commas": table("path,defects", '"crack, bent pin"', "crack", "none", "dent"),
    "lists": table("path,tags", "\"['crack', 'bent pin']\"", "['crack']", "[]", "['dent']"),
    "nih": table(
        "Image Index,Finding Labels,Age", "crack|bent pin,5", "crack,6", "No Finding,7", "dent,8"
    ),
    "columns": table("path,bent pin,crack,dent", "1,1,0", "0,1,0", "0,0,0", "0,0,1"),
    "chexpert": table(
        "Path,Sex,No Finding,bent pin,crack,dent",
        "Male,,1.0,1.0,0.0",
        "Female,,0.0,1.0,0.0",
        "Male,1.0,0.0,0.0,0.0",
        "Male,,0.0,0.0,1.0",
    ),
}


@pytest.mark.parametrize("name", BOXES)
def test_boxes_give_findings_without_a_flag(name, write, read):
    write(IMAGES, BOXES[name])
    assert truths(read()) == truths(read(task="multilabel")) == TRUTH


@pytest.mark.parametrize("name", TABLES)
def test_a_table_gives_findings_or_names_the_flag(name, write, read):
    write(IMAGES, TABLES[name])
    source = read("t.csv", task="multilabel")
    assert (truths(source), source.problems) == (TRUTH, ())
    if name not in ("semicolons", "commas"):  # These have too few rows to be plain.
        with pytest.raises(DataError, match="--task multilabel"):
            read("t.csv")


def test_blank_and_minus_one_are_unknown(write, read):
    write(IMAGES, table("path,person,dog", "1,", "-1,0", "0,-1.0", ",NA"))
    source = read("t.csv", task="multilabel").with_classes(["person", "cat", "dog"])
    assert source.marks.tolist() == [[1, -1, -1], [-1, -1, 0], [0, -1, -1]]
    assert "line 5: it has no label" in source.problems[0]


def test_an_empty_cell_is_no_label_beside_a_word_for_no_finding(write, read):
    write(IMAGES, table("path,labels", "a|b", "", "No Finding", "NA"))
    source = read("t.csv", task="multilabel")
    assert (truths(source), len(source.problems)) == ([("a", "b"), ()], 2)


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        (table("path,labels", "a|No Finding", "a", "b", "a"), "line 2: .* contradicts itself"),
        (table("path,labels", "a b", "a", "b", ""), "'a b' looks like several findings"),
        (table("path,labels", "a|b", "A", "b", ""), "may or may not be one class"),
        (table("path,a,b", "1,0", "0,2", "0,0", "1,1"), "line 3: 'b' holds '2'"),
        (table("path,a,b", "x,", ",x", "x,x", "x,"), "Write 0 where it is absent"),
        (table("path,labels,split", "a,train", "b,train", ",test", ",test"), "may be unlabelled"),
    ],
)
def test_a_doubtful_table_stops(files, cause, write, read):
    write(IMAGES, files)
    with pytest.raises(DataError, match=cause):
        read("t.csv", task="multilabel")


def test_findings_that_name_a_side_are_never_mirrored(write, read):
    for name, can_flip in [("Left effusion", False), ("cleft", True)]:
        write(IMAGES, table("path,labels", name, "a", "", "a"))
        assert read("t.csv", task="multilabel").can_flip == can_flip


def test_numbered_boxes_take_a_models_names(write, read):
    write(IMAGES, YOLO)
    assert truths(read().with_classes([*NAMES, "rust"])) == TRUTH
    with pytest.raises(DataError, match="the finding '2', which the model lacks"):
        read().with_classes(NAMES[:2])


def test_a_rare_finding_reaches_every_split_and_blank_tiles_tie_no_groups(write, read, tmp_path):
    names, rows = [f"{number}.png" for number in range(240)], ["path,labels,group"]
    write(names)
    for number, name in enumerate(names):
        findings = "common|rare" if number % 24 == 1 else "common" * (number % 3 == 1)
        rows.append(f"{name},{findings},{number // 3}")
        if number % 3 == 0:
            Image.new("L", (8, 8), 255).save(tmp_path / name)
    write({"t.csv": "\n".join(rows)})
    dataset = load_dataset(read("t.csv", task="multilabel"), FORM)
    splits, rare = dataset.split(0), dataset.source.marks[:, 1] == 1
    assert len(set(dataset.clusters)) == len(set(zip(dataset.clusters, splits, strict=True))) == 80
    assert set(map(Split, splits[rare])) == set(SPLITS)


def test_a_copy_ties_two_groups_or_three(write, read, tmp_path):
    generator, rows = np.random.default_rng(0), ["path,labels,group"]
    scenes = generator.integers(20, 230, size=(40, 8, 8), dtype=np.uint8)
    for number, scene in enumerate([*scenes, scenes[0] + 1, scenes[1] + 1, scenes[1] - 1]):
        Image.fromarray(scene).resize((32, 32)).save(tmp_path / f"{number:02}.png")
        rows.append(f"{number:02}.png,a,{number}")
    write({"t.csv": "\n".join(rows)})
    clusters = load_dataset(read("t.csv", task="multilabel"), FORM).clusters
    assert (clusters[40], len(set(clusters))) == (clusters[0], 40)
    ungrouped = load_dataset(read("t.csv", task="multilabel", group_column="none"), FORM)
    assert len(set(ungrouped.clusters)) == 40
