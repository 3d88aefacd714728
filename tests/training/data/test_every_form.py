"""One seeded data set, written in every form that is read, must give one result."""

import csv
import io
import json
import random
from pathlib import Path

import numpy as np
import openpyxl
import pyarrow
import pytest
from PIL import Image
from pyarrow import parquet
from pycocotools.coco import COCO

from demur.core.errors import DataError
from demur.images import Preprocessing
from demur_training.data import DataRequest, Split, load_dataset
from demur_training.tasks.reading import read_scores

SEEDS = range(3)
NAMES = ["bolt", "hex nut", "écrou", "M8-20", "狗", "washer, flat"]
SPLITS = {"train": Split.TRAINING, "val": Split.VALIDATION, "test": Split.TEST}
WIDTH, HEIGHT = 40, 32


def text(rows, delimiter=",", above="", encoding="utf-8", **dialect):
    buffer = io.StringIO()
    writer = csv.writer(buffer, delimiter=delimiter, **dialect)
    writer.writerows([rows[0], *(row.values() for row in rows)])
    return (above + buffer.getvalue()).encode(encoding)


def with_decimal_commas(rows):
    def typed(cell):
        return str(cell).replace(".", ",") if isinstance(cell, float) else cell

    return [{name: typed(cell) for name, cell in row.items()} for row in rows]


def workbook(rows):
    book, buffer = openpyxl.Workbook(), io.BytesIO()
    for cells in (["Parts of May"], [], rows[0], *(row.values() for row in rows)):
        book.active.append(list(cells))
    book.save(buffer)
    return buffer.getvalue()


def as_parquet(rows):
    parquet.write_table(pyarrow.Table.from_pylist(rows), buffer := io.BytesIO())
    return buffer.getvalue()


def from_r(rows):
    named = text([{"": str(n + 1)} | row for n, row in enumerate(rows)], " ", quoting=csv.QUOTE_ALL)
    return named.removeprefix(b'"" ')


TABLES = {
    "plain.csv": text,
    "excel.csv": lambda rows: text(with_decimal_commas(rows), ";", "sep=;\r\n", "utf-8-sig"),
    "titled.tsv": lambda rows: text(rows, "\t", "Parts, May\n\n", "utf-16"),
    "indexed.csv": lambda rows: text([{"": n} | row for n, row in enumerate(rows)]),
    "r.txt": from_r,
    "list.json": json.dumps,
    "lines.jsonl": lambda rows: "\n".join(map(json.dumps, rows)),
    "book.xlsx": workbook,
    "table.parquet": as_parquet,
}


def made_up(seed):
    chance = random.Random(seed)
    classes = chance.sample(NAMES, 3)
    rows = [
        {
            "path": f"img/p{number:02}.png",
            "label": classes[number % 3],
            "lesion_id": f"l{number // 2}",
            "split": chance.choice(list(SPLITS)),
            "value": round(chance.uniform(-50, 50), 2),
        }
        for number in range(24)
    ]
    chance.shuffle(rows)
    return classes, rows


def by_image(source, truths):
    columns = zip(source.names, truths, source.groups, source.given_splits, strict=True)
    return {Path(name).stem: (truth, group, split) for name, truth, group, split in columns}


def expected(rows, truth):
    return {Path(r["path"]).stem: (r[truth], r["lesion_id"], SPLITS[r["split"]]) for r in rows}


def classes_of(source):
    return [source.classes[label] for label in source.labels]


@pytest.mark.parametrize("seed", SEEDS)
def test_labels_values_and_scores_are_the_same_in_every_table(write, read, seed):
    classes, rows = made_up(seed)
    shares = np.random.default_rng(seed).dirichlet([1] * 3, len(rows)).round(6).tolist()
    scored = [
        row | {f"p_{name}": share for name, share in zip(classes, own, strict=True)}
        for row, own in zip(rows, shares, strict=True)
    ]
    folder = write(dict.fromkeys((row["path"] for row in rows), b""))
    for name, written in TABLES.items():
        write({name: written(scored)})
        labelled, measured = read(name), read(name, task="regression")
        assert by_image(labelled, classes_of(labelled)) == expected(rows, "label"), name
        assert by_image(measured, measured.values) == expected(rows, "value"), name
        scores = read_scores(DataRequest((str(folder / name),)))
        assert by_image(scores, classes_of(scores)) == expected(rows, "label"), name
        assert (scores.classes, scores.probabilities[:, 0].tolist()) == (tuple(classes), shares)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_table_that_pandas_wrote_is_read_as_pandas_reads_it(write, read, seed):
    pandas = pytest.importorskip("pandas")
    rows = made_up(seed)[1]
    rows[0]["value"] = None
    path = write(dict.fromkeys((row["path"] for row in rows), b"")) / "frame.csv"
    for options in ({}, {"sep": ";", "decimal": ","}, {"sep": "\t", "encoding": "utf-16"}):
        pandas.DataFrame(rows).to_csv(path, **options)
        theirs = pandas.read_csv(path, **options).dropna().to_dict("records")
        ours = read("frame.csv", task="regression")
        assert by_image(ours, ours.values) == expected(theirs, "value")
        assert len(ours.problems) == 1


def label_studio(images, results):
    """Its JSON. A prediction and a cancelled annotation say something else."""
    other = {"result": [{"value": {"choices": ["wrong"]}}]}
    return json.dumps(
        [
            {
                "data": {"image": f"/data/upload/3/0a1b2c3d-{Path(image).name}"},
                "annotations": [
                    {"result": [{"value": value} for value in own]},
                    other | {"was_cancelled": True},
                ],
                "predictions": [other],
            }
            for image, own in zip(images, results, strict=True)
        ]
    )


def cvat(images, elements):
    size = f'width="{WIDTH}" height="{HEIGHT}"'
    listed = (
        f'<image name="{i}" {size}>{e}</image>' for i, e in zip(images, elements, strict=True)
    )
    return f"<annotations><version>1.1</version>{''.join(listed)}</annotations>"


@pytest.mark.parametrize("seed", SEEDS)
def test_classes_are_the_same_in_every_layout(write, read, labels, seed):
    classes, rows = made_up(seed)
    paths, truths = [row["path"] for row in rows], [row["label"] for row in rows]
    short = [
        {"image": r["path"], "kind": r["label"], "annotation_id": 1, "lead_time": 2} for r in rows
    ]
    marks = [{"file": r["path"]} | {c: int(c == r["label"]) for c in classes} for r in rows]
    layouts = [
        {"labels.csv": text(rows)},
        {"_classes.csv": text(marks)},
        {"export.json": label_studio(paths, [[{"choices": [truth]}] for truth in truths])},
        {"export.json": json.dumps(short)},
        {"export.csv": text(short)},
        {"annotations.xml": cvat(paths, [f'<tag label="{truth}"/>' for truth in truths])},
    ]
    layouts = [dict.fromkeys(paths, b"") | files for files in layouts]
    layouts.append({r["path"].replace("img", r["label"]): b"" for r in rows})
    for number, files in enumerate(layouts):
        write({f"{number}/{name}": content for name, content in files.items()})
        assert labels(read(str(number))) == {Path(r["path"]).stem: r["label"] for r in rows}


def png(pixels, palette=None):
    image, buffer = Image.fromarray(pixels), io.BytesIO()
    if palette is not None:
        image.putpalette(palette.tobytes())
    image.save(buffer, "PNG")
    return buffer.getvalue()


def outline_layouts(classes, drawn):
    """`drawn` has each image's triangles, one for each class."""
    images = [f"images/p{number}.png" for number in range(len(drawn))]
    named = [list(zip(classes, own, strict=True)) for own in drawn]
    size = np.array([WIDTH, HEIGHT])
    coco = {
        "images": [
            {"id": n, "file_name": name, "width": WIDTH, "height": HEIGHT}
            for n, name in enumerate(images)
        ],
        "categories": [{"id": k + 1, "name": name} for k, name in enumerate(classes)],
        "annotations": [
            {"id": 9 * n + k, "image_id": n, "category_id": k + 1, "segmentation": [corners]}
            for n, own in enumerate(drawn.reshape(len(drawn), -1, 6).tolist())
            for k, corners in enumerate(own)
        ],
    }
    yolo, labelme, polygons, regions = {"data.yaml": f"names: {json.dumps(classes)}"}, {}, [], []
    for n, own in enumerate(named):
        lines = (" ".join(map(str, [k, *(c / size).ravel()])) for k, c in enumerate(drawn[n]))
        yolo[f"labels/p{n}.txt"] = "\n".join(lines)
        shapes = [{"label": name, "points": corners.tolist()} for name, corners in own]
        stated = {"imagePath": f"p{n}.png", "imageWidth": WIDTH, "imageHeight": HEIGHT}
        labelme[f"images/p{n}.json"] = json.dumps(stated | {"shapes": shapes})
        points = [(name, ";".join(f"{x},{y}" for x, y in corners)) for name, corners in own]
        polygons.append("".join(f'<polygon label="{a}" points="{b}"/>' for a, b in points))
        regions.append(
            [{"points": (100 * c / size).tolist(), "polygonlabels": [a]} for a, c in own]
        )
    short = [{"image": i, "label": r, "lead_time": 1} for i, r in zip(images, regions, strict=True)]
    return {
        "coco": {"all.json": json.dumps(coco)},
        "yolo": yolo,
        "labelme": labelme,
        "cvat": {"annotations.xml": cvat(images, polygons)},
        "label studio": {"export.json": label_studio(images, regions)},
        "label studio's short form": {"export.json": json.dumps(short)},
        "label studio's table": {
            "export.csv": text([row | {"label": json.dumps(row["label"])} for row in short])
        },
    }


def mask_layouts(classes, masks):
    colours = np.uint8([[0, 0, 0], [200, 0, 0], [0, 0, 200]])
    legend = [
        {"name": name, "b": b, "g": g, "r": r}
        for name, (r, g, b) in zip(["background", *classes], colours, strict=True)
    ]

    def each(name, content):
        return {name.format(n): content(mask) for n, mask in enumerate(masks)}

    names = {"classes.json": json.dumps(["background", *classes])}
    pairs = [{"image": f"p{n}.png", "mask": f"drawn/{n}.png"} for n in range(len(masks))]
    return {
        "grey masks": each("masks/p{}.png", png) | names,
        "suffixes": each("images/p{}_mask.png", png) | names,
        "colours": each("gt/p{}.png", lambda m: png(colours[m])) | {"class_dict.csv": text(legend)},
        "voc": each("SegmentationClass/p{}.png", lambda m: png(m, colours))
        | each("SegmentationObject/p{}.png", lambda m: png(m * 2, colours))
        | names,
        "a table": each("drawn/{}.png", png) | names | {"pairs.csv": text(pairs)},
    }


@pytest.mark.filterwarnings("ignore:__array__ implementation")
@pytest.mark.parametrize("seed", SEEDS)
def test_masks_are_those_of_pycocotools_in_every_layout(write, read, seed):
    generator, classes = np.random.default_rng(seed), random.Random(seed).sample(NAMES[:5], 2)
    # One triangle in each half, so that they do not overlap.
    corners = np.array([[1, 1], [12, 3], [4, 22]]) + generator.integers(7, size=(5, 2, 3, 2))
    corners[:, 1, :, 0] += WIDTH // 2
    layouts = outline_layouts(classes, corners)
    coco = COCO(write(layouts["coco"]) / "all.json")
    masks = [
        sum(coco.annToMask(each) * np.uint8(each["category_id"]) for each in coco.imgToAnns[n])
        for n in range(5)
    ]
    wanted = np.array(["background", *classes])[masks]
    photographs = generator.integers(256, size=(5, HEIGHT, WIDTH, 3), dtype=np.uint8)
    form = Preprocessing(width=64, height=64, tile_margin=0)
    for name, files in (layouts | mask_layouts(classes, masks)).items():
        folder = "JPEGImages" if name == "voc" else "images"
        files = files | {f"{folder}/p{n}.png": png(each) for n, each in enumerate(photographs)}
        write({f"{name}/{file}": content for file, content in files.items()})
        dataset = load_dataset(read(name), form)
        assert np.array_equal(np.array(dataset.source.classes)[list(dataset.masks)], wanted), name


def test_two_layouts_stop_with_a_command_for_each(write, read):
    layouts = outline_layouts(["bolt"], np.array([[[[1, 1], [9, 1], [1, 9]]]] * 2))
    write(["images/p0.png", "images/p1.png"], layouts["coco"], layouts["yolo"])
    with pytest.raises(DataError) as raised:
        read()
    assert str(raised.value).splitlines()[2::2] == [
        "  demur inspect . --layout=coco",
        "  demur inspect . --layout=yolo",
    ]
    assert read(layout="yolo").classes == ("background", "bolt")


@pytest.mark.parametrize(
    ("ending", "content"),
    [
        ("txt", "0 0.5 0.5 0.2 0.2"),
        ("xml", "<annotation><size></size><object><name>bolt</name></object></annotation>"),
    ],
)
def test_boxes_do_not_make_folders_the_classes(write, read, ending, content):
    stems = [f"day{day}/p{day}{number}" for day in (1, 2) for number in range(2)]
    write([f"{stem}.png" for stem in stems], {f"{stem}.{ending}": content for stem in stems})
    with pytest.raises(DataError, match=r"(?s)has boxes.*--layout=folders"):
        read()
    with pytest.raises(DataError, match="for --task multilabel and not for segmentation"):
        read(task="segmentation")
    assert read(layout="folders").classes == ("day1", "day2")


def test_a_chosen_layout_leaves_other_arguments_their_own(write, read):
    write(["a/cat/1.png", "a/dog/2.png", "b/3.png"], {"a/cat/1.json": "{}", "a/dog/2.json": "{}"})
    write({"b/labels.csv": "path,label\n3.png,cat"})
    assert read("a", "b", layout="folders").labels.tolist() == [0, 1, 0]
