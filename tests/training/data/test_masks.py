"""Masks in each form that users have, read back against the arrays that they were made from."""

import io
import json
import shutil

import numpy as np
import pyarrow
import pytest
from PIL import Image
from pyarrow import parquet

from demur.core.errors import DataError, OptionError
from demur.images import IGNORED, decode_mask
from demur_training.data import load_dataset
from demur_training.data.survey import choose_preprocessing
from tests.support.data import demur

COLOURS = np.uint8([[0, 0, 0], [128, 0, 0], [0, 128, 64]])
NAMES = ("background", "road", "car")


def truth(number, classes=3):
    return np.random.default_rng(number).integers(classes, size=(6, 10), dtype=np.uint8)


def saved(content, kind="PNG", **options):
    image = content if isinstance(content, Image.Image) else Image.fromarray(content)
    image.save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


def photograph(number):
    return np.random.default_rng(100 + number).integers(256, size=(6, 10, 3), dtype=np.uint8)


def paletted(indices, colours=COLOURS):
    image = Image.fromarray(np.uint8(indices))
    image.putpalette(colours.tobytes())
    return image


def pairs(mask=truth, count=4, image="images/{}.png", name="masks/{}.png"):
    files = {}
    for number in range(count):
        content = mask(number)
        files[image.format(number)] = saved(photograph(number))
        files[name.format(number)] = content if isinstance(content, bytes) else saved(content)
    return files


def loaded(source, **options):
    return load_dataset(source, choose_preprocessing(source), **options)


def masks(source):
    """Each mask by the number of its photograph, which the pixels tell."""
    dataset = loaded(source)
    numbers = {photograph(number).tobytes(): number for number in range(12)}
    return {
        numbers[dataset.pixels[r].tobytes()]: dataset.mask(r).tolist() for r in range(len(dataset))
    }


def expected(mask=truth, count=4):
    return {number: mask(number).tolist() for number in range(count)}


@pytest.mark.parametrize(
    ("image", "name"),
    [
        ("images/{}.png", "masks/{}.png"),
        ("set/JPEGImages/a{}.png", "set/SegmentationClass/a{}.png"),
        ("train/a{}.png", "trainannot/a{}.png"),
        ("train/a{}.png", "train_labels/a{}_L.png"),
        ("a{}.png", "a{}_mask.png"),
        ("img/image_{}.png", "gt/mask_{}.png"),
        ("images/training/{}_L.png", "annotations/training/{}_L_mask.png"),
        ("patient{}/image.png", "patient{}/mask.png"),
        ("{0}/images/a{0}.png", "{0}/masks/object.png"),
        ("leftImg8bit/train/c_{}_leftImg8bit.png", "gtFine/train/c_{}_gtFine_labelIds.png"),
        ("Input/ISIC_{}.png", "Task1_GroundTruth/ISIC_{}_segmentation.png"),
    ],
)
def test_masks_are_found_by_their_folder_or_their_name(write, read, image, name):
    write(pairs(image=image, name=name))
    source = read(task="segmentation" if "ISIC" in image else None)
    assert (source.task, source.classes) == ("segmentation", ("0", "1", "2"))
    assert masks(source) == expected()


def own_palette(number):
    order = np.random.default_rng(number).permutation(3)
    return paletted(np.argsort(order)[truth(number)], COLOURS[order])


def in_colour(number):
    return COLOURS[truth(number)]


@pytest.mark.parametrize(
    ("mask", "legend"),
    [
        (truth, {"classes.txt": "background\r\nroad\r\ncar\r\n"}),
        (truth, {"classes.csv": "Class\nbackground\nroad\ncar"}),
        (truth, {"classes.csv": "Roads\n\nname,id\nbackground,0.0\nroad,1.0\ncar,2.0"}),
        (truth, {"classes.json": json.dumps(NAMES)}),
        (lambda n: truth(n) * np.uint8(127), {"masks/class_names.txt": "_background_\nroad\ncar"}),
        (lambda n: truth(n) + 1, {"classes.txt": "1 background\n2 road\n3 car"}),
        (
            lambda n: truth(n) * np.uint16(300),
            {"id2label.json": '{"0": "background", "300": "road", "600": "car"}'},
        ),
        (
            lambda n: saved(np.int32(truth(n)), "TIFF"),
            {"_classes.csv": "Pixel Value, Class\n0, background\n1, road\n2, car"},
        ),
        (lambda n: np.dstack([truth(n)] * 3), {"codes.txt": "background\nroad\ncar"}),
        (lambda n: paletted(truth(n)), {"classes.txt": "background\nroad\ncar"}),
        (lambda n: saved(paletted(truth(n)), "TIFF"), {"classes.txt": "background\nroad\ncar"}),
        (own_palette, {"classes.csv": "background;#000000\nroad;#800000\ncar;#008040"}),
        (in_colour, {"class_dict.csv": "name,r,g,b\nbackground,0,0,0\nroad,128,0,0\ncar,0,128,64"}),
        (in_colour, {"label_colors.txt": "0 0 0\tbackground\n128 0 0\troad\n0 128 64\tcar"}),
        (
            in_colour,
            {"labelmap.txt": "# label:rgb\nbackground:0,0,0::\nroad:128,0,0::\ncar:0,128,64::"},
        ),
    ],
)
def test_values_and_colours_get_the_classes_of_a_legend(write, read, mask, legend):
    write(pairs(mask), legend)
    source = read()
    assert source.classes == NAMES
    assert masks(source) == expected()


def two(number):
    return truth(number, 2)


@pytest.mark.parametrize(
    "mask",
    [
        two,
        lambda n: two(n) * np.uint8(255),
        lambda n: two(n).astype(bool),
        lambda n: two(n) * np.uint16(65_535),
        lambda n: COLOURS[two(n)],
        lambda n: paletted(1 - two(n), np.uint8([[255] * 3, [0] * 3])),
        lambda n: np.dstack([np.zeros((6, 10, 3), np.uint8), two(n) * np.uint8(255)]),
        lambda n: saved(two(n) * np.uint8(255), "JPEG", quality=90),
    ],
)
def test_masks_of_two_values_are_background_and_foreground(write, read, mask):
    write(pairs(mask))
    assert read().classes == ("background", "foreground")
    assert masks(read()) == masks(read().with_classes(["skin", "mole"])) == expected(two)


def test_255_is_ignored_beside_class_numbers_and_a_class_beside_grey_levels(write, read):
    write(pairs(lambda n: np.uint8([0, 1, 255])[truth(n)]))
    assert masks(read()) == expected(lambda n: np.uint8([0, 1, IGNORED])[truth(n)])
    assert "Ignored: 255." in read().notes[-1]
    assert masks(read(ignore_value="none")) == expected()
    write(pairs(lambda n: np.uint8([0, 128, 255])[truth(n)]))
    assert masks(read()) == masks(read().with_classes(NAMES)) == expected()


def test_a_value_is_ignored_by_its_number_colour_or_name(write, read):
    without_road = expected(lambda n: np.uint8([0, IGNORED, 1])[truth(n)])
    write(pairs())
    with pytest.raises(DataError, match=r"4 of 4 masks hold 2, .* Pass --ignore-value 2"):
        read().with_classes(["background", "road"])
    assert masks(read(ignore_value="1").with_classes(["background", "car"])) == without_road
    write({"classes.txt": "\n".join(NAMES)})
    assert read(ignore_value="Road").classes == ("background", "car")
    assert masks(read(ignore_value="Road")) == without_road
    write(pairs(in_colour), {"classes.txt": "background,0,0,0\ncar,0,128,64"})
    assert masks(read(ignore_value="#800000")) == without_road


def test_names_are_not_dealt_to_colours(write, read):
    write(pairs(in_colour))
    assert read().classes == ("background", "#008040", "#800000")
    with pytest.raises(DataError, match="--legend"):
        read().with_classes(NAMES)


@pytest.mark.parametrize("scale", [1, 255])
def test_each_bad_mask_is_named(write, read, scale):
    good = lambda n: two(n) * np.uint8(scale)  # noqa: E731
    folder = write(pairs(good, count=12))
    write(
        {"masks/1.png": saved(good(1)[:5]), "masks/2.png": saved(good(2) | 6), "masks/3.png": b"?"}
    )
    (folder / "masks/4.png").unlink()
    with pytest.raises(DataError) as raised:
        loaded(read())
    listed = str(raised.value)
    assert "images/1.png: Its mask masks/1.png has 10 by 5 pixels, and the image 10 by 6." in listed
    assert "images/2.png: Its mask masks/2.png holds 6, which is no class" in listed
    assert "masks/3.png: The file is not an image" in listed
    assert "images/4.png: It has no mask." in listed
    assert len(loaded(read(), skip_unreadable=True)) == 8


def test_masks_of_0_and_1_among_those_of_0_and_255_are_not_guessed_at(write, read):
    write(pairs(lambda n: two(n) * np.uint8(255 if n % 2 else 1)))
    with pytest.raises(DataError, match="2 masks hold 0 and 1, and 2 hold 0 and 255"):
        read()
    write({"mine.txt": "background,0\ncell,1\ncell,255"})
    assert masks(read(legend="mine.txt")) == expected(two)


@pytest.mark.parametrize(("orientation", "turns"), [(6, 1), (8, 3), (3, 2)])
@pytest.mark.parametrize("drawn", ["upright", "stored", "tagged"])
def test_a_mask_follows_its_turned_photograph(write, read, capsys, orientation, turns, drawn):
    (tag := Image.Exif())[0x112] = orientation
    mask = truth(0) if drawn == "upright" else np.rot90(truth(0), turns)
    write({"images/0.png": saved(np.rot90(photograph(0), turns), exif=tag)})
    write({"masks/0.png": saved(mask, **({"exif": tag} if drawn == "tagged" else {}))})
    fits_both_ways = orientation == 3 and drawn != "tagged"
    assert masks(read(mask_orientation=drawn if fits_both_ways else None)) == expected(count=1)
    masks(read())
    assert ("--mask-orientation stored" in capsys.readouterr().err) == fits_both_ways


def test_masks_elsewhere_or_of_two_kinds_are_named_with_a_flag(write, read):
    write(pairs(image="all/photos/{}.png", name="all/drawn/{}.png"))
    assert masks(read("all/photos", masks="all/drawn")) == expected()
    assert masks(read("all", masks="drawn")) == masks(read("all", masks="all/drawn")) == expected()
    write(pairs(image="two/images/{}.png", name="two/masks/{}.png"))
    write(pairs(two, image="two/images/{}.png", name="two/labels/{}.png"))
    with pytest.raises(DataError, match=r"could be the mask of images/0.png.* --masks"):
        read("two")
    assert masks(read("two", masks="masks")) == expected()
    write(pairs(image="flat/{}.png", name="flat/{}-rater2.png"))
    assert masks(read("flat", masks="-rater2")) == expected()


@pytest.mark.parametrize(
    ("spelling", "split"),
    [("valid", "validation"), ("calibration", "calibration"), ("testing", "test")],
)
def test_any_name_of_a_split_may_be_glued_to_the_word_for_masks(
    write, read, given, spelling, split
):
    for folder in ("train", spelling):
        write(pairs(image=f"{folder}/{{}}.png", name=f"{folder}annot/{{}}.png"))
    assert given(read()) == {"training": 4, split: 4}


def test_splits_and_groups_come_from_folders_lists_and_tables(write, read, given, tmp_path):
    for split in ("train", "test"):
        write(pairs(image=f"a/{split}/images/{{}}.png", name=f"a/{split}/masks/{{}}.png"))
    write(["a/unlabelled/images/9.png"])
    shutil.make_archive(tmp_path / "packed", "zip", tmp_path, "a")
    assert given(read("a")) == given(read("packed.zip")) == {"training": 4, "test": 4}
    write(pairs(image="b/images/p{}.png", name="b/masks/p{}.png"))
    write({"b/ImageSets/Main/train.txt": "p0\np1\np2\n", "b/ImageSets/Main/val.txt": "p3\n"})
    assert given(read("b")) == {"training": 3, "validation": 1}
    write({"b/who.csv": "file,patient\n" + "".join(f"p{n}.png,P{n // 2}\n" for n in range(4))})
    assert list(read("b").groups) == ["p0", "p0", "p1", "p1"]
    write(pairs(image="c/images/site{0}/{0}.png", name="c/masks/site{0}/{0}.png"))
    assert read("c", task="segmentation", group_column="folder1").groups[3] == "site3"


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("path,mask\n", "images/{0}.png,masks/{0}.png"),
        ("Annotation;Scan\n", "masks\\{0}.png;images\\{0}.png"),
        ("image,label\n", "images/{0}.png,masks/{0}.png"),
        ("image,mask\n", "{0}.png,{0}.png"),
        ("", "/home/me/images/{0}.png /home/me/masks/{0}.png"),
    ],
)
def test_a_table_names_the_masks(write, read, header, row):
    write(pairs(), {"list.csv": header + "\n".join(map(row.format, range(3)))})
    assert masks(read("list.csv")) == masks(read()) == expected(count=3)


def test_parquet_files_hold_both_pictures(write, read, given, tmp_path):
    for split, numbers in {"train": (0, 1, 2), "test": (3,)}.items():
        rows = [
            {"image": {"bytes": saved(photograph(n))}, "label": {"bytes": saved(truth(n))}}
            for n in numbers
        ]
        parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / f"{split}.parquet")
    assert masks(read()) == expected()
    assert given(read()) == {"training": 3, "test": 1}


def test_a_models_classes_are_matched_by_value_or_asked_about(write, read):
    write(pairs(lambda n: two(n) + 1))
    assert masks(read().with_classes(["1", "2", "3"])) == expected(two)
    with pytest.raises(DataError, match="nothing says which of the 3 classes"):
        read().with_classes(NAMES)


def test_exported_corrections_join_the_original_data(write, read):
    write(pairs(lambda n: two(n) * np.uint8(255), 2, "a/images/{}.png", "a/masks/{}.png"))
    corrected = np.uint8([0, IGNORED])[two(2)]
    write({"b/images/2.png": saved(photograph(2)), "b/masks/2.png": saved(corrected)})
    write({"b/labels.csv": "path,mask,sampling\nimages/2.png,masks/2.png,reviewed"})
    write({"b/classes.json": '["background", "cell"]'})
    source = read("a", "b")
    assert source.classes == ("background", "cell")
    assert source.reviewed.tolist() == [False, False, True]
    assert masks(source) == expected(two, 2) | {2: corrected.tolist()}
    truths = loaded(source).truths(np.array([1]))
    assert decode_mask(truths[0]).tolist() == two(1).tolist()


def test_images_keep_their_own_sizes(write, read):
    write(pairs(), {"images/4.png": saved(photograph(4)[:3]), "masks/4.png": saved(truth(4)[:3])})
    pixels = loaded(read()).pixels
    assert [image.shape for image in pixels[np.array([4, 0])]] == [(3, 10, 3), (6, 10, 3)]


def test_class_folders_with_masks_stay_classes_unless_asked(write, read):
    for kind in ("benign", "malignant"):
        write(pairs(image=f"{kind}/{{}}.png", name=f"{kind}/{{}}_mask.png"))
    assert read().classes == ("benign", "malignant")
    assert "--task segmentation" in read().notes[0]
    assert len(read(task="segmentation")) == 8


def test_the_wrong_data_or_flag_gets_one_line(write, read):
    write(["a/cat/1.png", "a/dog/2.png"], pairs(image="b/images/{}.png", name="b/masks/{}.png"))
    with pytest.raises(DataError, match=r"^a has classes.*--task classification"):
        read("a", task="segmentation")
    with pytest.raises(DataError, match=r"^b has masks.*--task segmentation"):
        read("b", task="classification")
    with pytest.raises(DataError, match=r"^b has masks.*--task segmentation"):
        read("b", task="regression")
    with pytest.raises(DataError, match="a has classes and b has masks"):
        read("a", "b")
    with pytest.raises(OptionError, match="--ignore-value is for segmentation"):
        read("a", task="classification", ignore_value="1")


def test_inspect_counts_the_images_and_pixels_of_each_class(write, capsys):
    folder = write(pairs(lambda n: np.minimum(truth(n), 1 + (n < 5)), count=12))
    assert demur("inspect", folder, "--classes", ",".join(NAMES), "--format", "json") is None
    shown = capsys.readouterr()
    assert json.loads(shown.out)["classes"] == {"background": 12, "road": 12, "car": 5}
    assert sum(json.loads(shown.out)["splits"].values()) == 12
    assert f"car {sum((truth(n) == 2).sum() for n in range(5)) / 720:.1%}" in shown.err
