"""Ordinary files that are easy to misread, and what a bundle remembers of how to read them."""

import io
import json

import numpy as np
import pytest
from PIL import Image

from demur.bundles import READING, Bundle
from demur.core.errors import DataError
from demur.images import Preprocessing
from demur_training.data import DataRequest, load_dataset
from demur_training.tasks.reading import find_source, open_source_for, read_scores
from tests.support.data import demur
from tests.support.tasks import mask_bundle

CLASSES = ("bolt", "nut", "washer")
PARTS = ("background", "bolt", "nut")
MASK = np.zeros((48, 64), np.uint8)
MASK[8:24, 8:24], MASK[24:40, 32:56] = 1, 2


def saved(pixels, kind="PNG", **options):
    Image.fromarray(pixels).save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


def each(name, content, count=8):
    return {name.format(n): content(n) if callable(content) else content for n in range(count)}


def photographs(name="images/p{}.png", shape=(48, 64), count=8, **options):
    def photograph(number):
        noise = np.random.default_rng(number).integers(256, size=(*shape, 3), dtype=np.uint8)
        return saved(noise, **options)

    return each(name, photograph, count)


def first_mask(source):
    dataset = load_dataset(source, Preprocessing(width=64, height=64, tile_margin=0))
    return dataset.mask(0)


def test_pascal_voc_takes_its_classes_and_its_own_lists(write, read, given):
    write(
        photographs("JPEGImages/p{}.png", count=10), each("SegmentationClass/p{}.png", saved(MASK))
    )
    write(each("Annotations/p{}.xml", "<annotation><size></size><object/></annotation>"))
    lists = {"train": range(5), "val": range(5, 8), "trainval": range(8), "../Main/val": range(3)}
    for name, numbers in lists.items():
        write({f"ImageSets/Segmentation/{name}.txt": "\n".join(f"p{n}" for n in numbers)})
    write({"ImageSets/Main/bolt_train.txt": "p0  1\np1 -1\np7  1"})
    assert (given(read()), read().problems) == ({"training": 5, "validation": 3}, ())


def test_cvat_s_masks_without_their_images_ask_for_those(write, read):
    for kind, values in (("Class", MASK), ("Object", MASK * 2)):
        write(each(f"export/Segmentation{kind}/p{{}}.png", saved(values)))
    write(photographs())
    with pytest.raises(DataError, match=r"only masks.*--images"):
        read("export")
    assert np.array_equal(first_mask(read("export", images="images")), MASK)


def test_yolo_s_classes_are_spelt_as_in_the_file_that_is_meant(write, read):
    write(photographs(), each("labels/p{}.txt", "0 0 0 .5 0 0 .5\n1 1 1 .5 1 1 .5"))
    write({"classes.txt": "10 cent\n2 euro\n"})
    assert read().classes == ("background", "10 cent", "2 euro")
    write({"parts.yml": "names: [no, 010]", "coco.yaml": "names:\n  0: person\n  1: bicycle"})
    with pytest.raises(DataError, match="Pass the right one as DATA"):
        read()
    assert read("parts.yml").classes == ("background", "no", "010")


def test_labelme_s_files_may_lie_apart_and_mark_pixels_to_ignore(write, read):
    shapes = [
        {"label": "bolt", "points": [[8, 8], [24, 8], [24, 24], [8, 24]]},
        {"label": "__ignore__", "points": [[32, 24], [56, 24], [56, 40], [32, 40]]},
    ]
    drawn = {"shapes": shapes, "imagePath": "p.png", "imageWidth": 64, "imageHeight": 48}
    write(photographs(), each("drawn/p{}.json", json.dumps(drawn)))
    source = read("drawn", images="images")
    assert source.classes == ("background", "bolt")
    assert np.array_equal(first_mask(source), np.uint8([0, 1, 255])[MASK])


def test_an_export_with_classes_and_outlines_serves_both_tasks(write, read):
    shapes = '<tag label="day"/><polygon label="bolt" points="1,1;9,1;1,9"/>'
    image = f'<image name="p0.png" width="64" height="48">{shapes}</image>'
    result = [
        {"value": {"choices": ["day"]}},
        {"value": {"points": [[1, 1], [50, 1], [1, 50]], "polygonlabels": ["bolt"]}},
        {"type": "relation", "from_id": "a", "to_id": "b"},
    ]
    tasks = [
        {"data": {"image": "p0.png"}, "annotations": [{"result": result}]},
        {"data": {"image": "p1.png", "label": "a guess"}, "annotations": []},
    ]
    write(photographs(count=2), {"cvat.xml": f"<annotations>{image}</annotations>"})
    write({"studio.json": json.dumps(tasks)})
    for name in ("cvat.xml", "studio.json"):
        assert read(name, task="classification").classes == ("day",)
        assert read(name, task="segmentation").classes == ("background", "bolt")


@pytest.mark.parametrize(
    ("values", "legend"),
    [
        ([0, 1, 2], "__ignore__\n_background_\nbolt\nnut\n"),
        ([0, 1, 2], "name,id\nbackground,0\nbolt,1\nnut,2\nTotal,3\n"),
        ([0, 1, 2], "class;pixels;id\nbackground;90;0\nbolt;7;1\nnut;3;2\nTotal;100;\n"),
        (
            [[0, 0, 0], [255, 0, 0], [0, 0, 255]],
            "name,b,g,r\nbackground,0,0,0\nbolt,0,0,255\nnut,255,0,0",
        ),
    ],
)
def test_a_legend_names_each_value(write, read, values, legend):
    write(photographs(), each("masks/p{}.png", saved(np.uint8(values)[MASK])), {"key.txt": legend})
    source = read(legend="key.txt")
    assert source.classes == PARTS
    assert np.array_equal(first_mask(source), MASK)


def test_masks_that_number_objects_stop_and_can_be_merged(write, read):
    objects = np.kron(np.arange(48, dtype=np.uint16).reshape(6, 8), np.ones((8, 8), np.uint16))
    write(photographs(), each("masks/p{}.png", saved(objects)))
    with pytest.raises(DataError, match=r"48 values .* objects.*--mask-values objects"):
        read()
    merged = read(mask_values="objects").with_classes(["background", "cell"])
    assert np.array_equal(first_mask(merged), objects > 0)
    assert len(read(allow_odd_data=True).classes) == 48
    assert (first_mask(read(mask_values="objects", ignore_value="47"))[objects == 47] == 255).all()


def test_three_levels_in_jpeg_need_a_legend(write, read):
    blurred = saved(np.roll(np.uint8([0, 128, 255])[MASK], 3, (0, 1)), "JPEG", quality=90)
    write(photographs(), each("masks/p{}.jpg", blurred))
    with pytest.raises(DataError, match=r"saved as JPEG.*--legend"):
        read()
    write({"classes.csv": "background,0\nbolt,128\nnut,255"})
    assert read().classes == PARTS
    assert np.array_equal(first_mask(read()), np.roll(MASK, 3, (0, 1)))


def test_a_mask_for_each_class_does_not_make_images_and_masks_the_classes(write, read):
    write(
        photographs(),
        each("masks/p{}_bolt.png", saved(MASK)),
        each("masks/p{}_nut.png", saved(MASK)),
    )
    with pytest.raises(DataError, match=r"no mask that could be paired.*masks/ \(16\), images/"):
        read()


def test_outlines_outside_the_stated_size_stop(write, read):
    turned = Image.Exif()
    turned[0x0112] = 6
    coco = {
        "images": [{"id": 0, "file_name": "p0.png", "width": 48, "height": 64}],
        "categories": [{"id": 1, "name": "nut"}],
        "annotations": [
            {"image_id": 0, "category_id": 1, "segmentation": [[32, 24, 56, 24, 56, 40, 32, 40]]}
        ],
    }
    write(photographs(shape=(64, 48), count=1, exif=turned), {"result.json": json.dumps(coco)})
    with pytest.raises(DataError, match=r"Outlines lie outside.*--mask-orientation upright"):
        read()
    assert np.array_equal(first_mask(read(mask_orientation="upright")), MASK == 2)


VALUES = [20 + 1.5 * number for number in range(30)]


def write_values(write, header, cells):
    rows = [f"images/p{number}.png,{cell}" for number, cell in enumerate(cells)]
    write(each("images/p{}.png", b"", 30), {"labels.csv": "\n".join([f"image,{header}", *rows])})


@pytest.mark.parametrize(
    ("header", "cell", "sign"),
    [
        ("value", "{} mm2", 1),
        ("value", "-${}", -1),
        ("value", "$-{}", -1),
        ("lead_time,number", '2.5,"[{{""number"": {}}}]"', 1),
    ],
)
def test_values_are_read_without_what_surrounds_them(write, read, header, cell, sign):
    write_values(write, header, map(cell.format, VALUES))
    for source in (read(), read(task="regression", label_column=header.split(",")[-1])):
        assert sorted(sign * source.values) == VALUES


def test_a_repeated_value_far_from_the_rest_stops(write, read):
    write_values(write, "value", [-999] * 3 + VALUES[3:])
    with pytest.raises(DataError, match=r"3 images have the value -999.*'missing'.*--allow-odd"):
        read()
    assert read(allow_odd_data=True).values.min() == -999
    write_values(write, "value", [0] * 3 + VALUES[3:])
    assert len(read()) == 30


GENERATOR = np.random.default_rng(0)
TRUTHS = GENERATOR.integers(3, size=300)
ODDS = np.exp(GENERATOR.normal(0, 1, (300, 3)) + 2.6 * np.eye(3)[TRUTHS])
SCORES = (ODDS / ODDS.sum(axis=1, keepdims=True)).round(6)


@pytest.fixture
def scores(write):
    """Write a table whose rows hold their {n}umber, {truth}, {guess}, {lesion} and scores {p}."""

    def scores(header, row, gap=",", **flags):
        lines = [header.replace(",", gap)]
        for n, (truth, shares) in enumerate(zip(TRUTHS, SCORES, strict=True)):
            cells = {"truth": CLASSES[truth], "guess": CLASSES[shares.argmax()], "lesion": n // 10}
            lines.append(row.format(n=n, p=",".join(map(str, shares)), **cells).replace(",", gap))
        return DataRequest((str(write({"scores.csv": "\n".join(lines)}) / "scores.csv"),), **flags)

    return scores


@pytest.mark.parametrize(
    "table",
    [
        ('"",truth,.pred_class,.pred_bolt,.pred_nut,.pred_washer', "{n},{truth},{guess},{p}"),
        ("label,hex.bolt,hex.nut,hex.washer", "hex {truth},{p}"),
        ("label,bolt,nut,washer", "{n},{truth},{p}", "\t"),
    ],
)
def test_scores_as_r_writes_them(scores, table):
    source = read_scores(scores(*table))
    assert [name.removeprefix("hex ") for name in source.classes] == list(CLASSES)
    assert np.array_equal(source.labels, TRUTHS)
    assert np.array_equal(source.probabilities[:, 0], SCORES)


def test_scikit_learn_s_y_score_is_no_class_called_y(write):
    path = write({"s.csv": "y_true,y_pred,y_score\n0,0,0.25\n1,0,0.375\n1,1,0.75"}) / "s.csv"
    source = read_scores(DataRequest((str(path),)))
    assert source.classes == ("0", "1")
    assert source.probabilities[:, 0, 1].tolist() == [0.25, 0.375, 0.75]


def test_ids_that_are_folds_are_pointed_out(scores):
    source = read_scores(scores("id,label,bolt,nut,washer", "Fold{lesion},{truth},{p}"))
    assert any(note.startswith("300 rows have 30 ids") for note in source.notes)


def test_a_list_in_a_cell_gets_a_plain_answer(scores):
    with pytest.raises(DataError, match="Give each class a column"):
        read_scores(scores("label,probs", '{truth},"[{p}]"'))


def test_the_model_s_own_answer_is_not_taken_for_the_truth(scores):
    with pytest.raises(DataError, match=r"both 'actual' and 'label'.*--label-column"):
        read_scores(scores("actual,label,bolt,nut,washer", "{truth},{guess},{p}"))
    table = ("expert,label,bolt,nut,washer", "{truth},{guess},{p}")
    with pytest.raises(DataError, match=r"'label' is the class with the top score.*expert"):
        read_scores(scores(*table))
    assert np.array_equal(read_scores(scores(*table, label_column="expert")).labels, TRUTHS)
    for flags in ({"label_column": "label"}, {"allow_odd_data": True}):
        assert np.array_equal(read_scores(scores(*table, **flags)).labels, SCORES.argmax(axis=1))


def test_a_bundle_reads_a_later_table_as_it_read_its_own(scores, tmp_path):
    table = ("expert,label,batch,bolt,nut,washer", "{truth},{guess},b{lesion},{p}")
    flags = ("--label-column", "expert", "--group-column", "3")
    assert demur("import", scores(*table).paths[0], "--out", tmp_path / "out", *flags) is None
    bundle = Bundle.open(tmp_path / "out")
    later = open_source_for([bundle], scores(*table))
    assert (later.labels.tolist(), len(set(later.groups))) == (TRUTHS.tolist(), 30)
    # In another table a name still holds, but the third column is something else.
    other = open_source_for([bundle], scores("label,expert,bolt,nut,washer", "{guess},{truth},{p}"))
    assert (other.labels.tolist(), set(other.groups)) == (TRUTHS.tolist(), {""})
    plain = open_source_for([bundle], scores("label,bolt,nut,washer", "{truth},{p}"))
    assert plain.labels.tolist() == TRUTHS.tolist()


def test_a_bundle_remembers_its_legend_and_what_was_ignored(write, read, tmp_path):
    write(photographs("set/images/p{}.png"), each("set/masks/p{}.png", saved(MASK * 10)))
    write({"secret/key.txt": "cell,0\nbackground,20\nvoid,10"})
    first = read("set", legend="secret/key.txt", ignore_value="void")
    bundle = mask_bundle(tmp_path / "model")
    (bundle.folder / READING).write_text(first.reading.model_dump_json())
    assert "key" not in first.reading.model_dump_json()
    later = find_source(DataRequest(("set",)), bundle)
    assert later.classes == first.classes == ("cell", "background")
    assert np.array_equal(first_mask(later), np.uint8([0, 255, 1])[MASK])
