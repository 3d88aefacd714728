"""Data sets as competitions, annotation tools and people lay them out."""

import io
import json
import shutil

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from demur.core.errors import DemurError
from demur.images import Preprocessing
from demur_training.data import load_dataset

CLASSES = ("ant", "bee", "fly")
TRUTH = {f"i{n:02}": CLASSES[n % 3] for n in range(24)}
ALL, FIRST, LAST = slice(None), slice(18), slice(18, None)
NONE, TEST = {"unassigned": 24}, {"training": 18, "test": 6}
VALIDATION = {"training": 18, "validation": 6}


def each(form, part=ALL):
    """`form` for each image: its stem {s}, class {c}, class number {k}, one-hot {h} and row {n}."""
    return [
        form.format(s=s, c=c, k=n % 3, h=",".join(str(int(c == x)) for x in CLASSES), n=n)
        for n, (s, c) in list(enumerate(TRUTH.items()))[part]
    ]


def table(header, *rows):
    return "\n".join([header, *(line for lines in rows for line in lines)]).strip() + "\n"


def workbook(**sheets):
    book, buffer = openpyxl.Workbook(), io.BytesIO()
    for title, text in sheets.items():
        sheet = book.create_sheet(title)
        for line in text.splitlines():
            sheet.append(line.split(","))
    book.save(buffer)
    return buffer.getvalue()


FLAT, BY_CLASS = each("img/{s}.png"), each("{c}/{s}.png")
BATCHES = [*each("batch_1/{s}.png", FIRST), *each("batch_2/{s}.png", LAST)]
STRANGERS = [f"u{n}.png" for n in range(5)]


def split_by(header, first, last):
    rows = each(f"img/{{s}}.png,{{c}},{first}", FIRST), each(f"img/{{s}}.png,{{c}},{last}", LAST)
    return {"labels.csv": table(f"path,label,{header}", *rows)}


# Name -> the splits that the data gives, and its files.
LAYOUTS = {
    "splits with a prefix": (
        TEST,
        each("x_train/{c}/{s}.png", FIRST),
        each("x_test/{c}/{s}.png", LAST),
    ),
    "splits wrapped twice, and images to predict": (
        TEST,
        each("seg_train/seg_train/{c}/{s}.png", FIRST),
        each("seg_test/seg_test/{c}/{s}.png", LAST),
        [f"seg_pred/seg_pred/{name}" for name in STRANGERS],
    ),
    "splits inside classes": (
        TEST,
        each("{c}/train/{s}.png", FIRST),
        each("{c}/test/{s}.png", LAST),
    ),
    **{
        f"unlabelled {folder}": (
            {"training": 24},
            each("train/{c}/{s}.png"),
            [f"{folder}/{name}" for name in STRANGERS],
        )
        for folder in ("test", "test/test", "test/unknown", "val/images", "test1")
    },
    "mask folders": (NONE, each("{c}/images/{s}.png"), each("{c}/masks/{s}.png")),
    "a tree of masks": (NONE, each("images/{c}/{s}.png"), each("masks/{c}/{s}.png")),
    "mask files": (NONE, BY_CLASS, each("{c}/{s}_mask.png"), each("{c}/{s}_mask_1.png")),
    "download marks": (NONE, BY_CLASS, {"ant/i00.png:Zone.Identifier": "[ZoneTransfer]"}),
    "an unrelated table": (
        NONE,
        each("all/{c}/{s}.png"),
        {"counts.csv": "kind,count\nant,8\nbee,8"},
    ),
    "a table of sizes": (
        NONE,
        BY_CLASS,
        {"sizes.csv": table("file,width,height", each("{c}/{s}.png,1{k}0{n},64"))},
    ),
    "a licence that names each image": (
        NONE,
        BY_CLASS,
        {
            "LICENSE.txt": table(
                "", each("{c}/{s}.png by A", FIRST), each("{c}/{s}.png by B C", LAST)
            )
        },
    ),
    "notes on one class": (
        NONE,
        BY_CLASS,
        {
            "ant.csv": table(
                "FILE NAME,SIZE,URL", [f"i{n:02},9,host{n % 2}" for n in range(0, 24, 3)]
            )
        },
    ),
    "a table of some of the folders' images": (
        NONE,
        BY_CLASS,
        {"checked.csv": table("path,label", each("{c}/{s}.png,{c}", LAST))},
    ),
    "lists of the splits": (
        TEST,
        each("images/{c}/{s}.png"),
        {
            "meta/train.txt": table("", each("{c}/{s}", FIRST)),
            "meta/test.txt": table("", each("{c}/{s}", LAST)),
            "meta/classes.txt": "\n".join(CLASSES),
        },
    ),
    "lists of the splits beside the labels": (
        TEST,
        FLAT,
        {
            "labels.csv": table("path,label", each("img/{s}.png,{c}")),
            "train_list.txt": table("", each("{s}.png", FIRST)),
            "test_list.txt": table("", each("{s}.png", LAST)),
        },
    ),
    "a table beside batches": (
        NONE,
        BATCHES,
        {"meta.csv": table("file_name,label", each("{s}.png,{c}"))},
    ),
    "a competition": (
        NONE,
        each("train_pngs/{s}.png"),
        [f"test_pngs/{name}" for name in ("i00.png", *STRANGERS)],
        {
            "train.csv": table("id_code,species", each("{s},{c}")),
            "test.csv": table("id_code", STRANGERS),
            "sample_submission.csv": table("id_code,species", [f"{n},ant" for n in STRANGERS]),
        },
    ),
    "a list for the validation folder": (
        VALIDATION,
        each("train/{c}/images/{s}.png", FIRST),
        each("val/images/{s}.png", LAST),
        {"val/val_annotations.txt": table("", each("{s}.png\t{c}", LAST))},
    ),
    "a table for each split": (
        TEST,
        FLAT,
        {
            "Training_set.csv": table("path,label", each("img/{s}.png,{c}", FIRST)),
            "Testing_set.csv": table("path,label", each("img/{s}.png,{c}", LAST)),
            "all.csv": table("path,label", each("img/{s}.png,{c}")),
        },
    ),
    "a one-hot table in each split": (
        VALIDATION,
        each("train/{s}.png", FIRST),
        each("valid/{s}.png", LAST),
        {
            "train/_classes.csv": table("filename, ant, bee, fly", each("{s}.png, {h}", FIRST)),
            "valid/_classes.csv": table("filename, ant, bee, fly", each("{s}.png, {h}", LAST)),
        },
    ),
    "splits in the paths": (
        TEST,
        each("train/{s}.png", FIRST),
        each("test/{s}.png", LAST),
        {"labels.csv": table("path,label", each("{s}.png,{c}"))},
    ),
    "is_valid": (VALIDATION, FLAT, split_by("is_valid", False, True)),
    "is_training_image": (TEST, FLAT, split_by("is_training_image", 1, 0)),
    "splits under any heading": (TEST, FLAT, split_by("Usage", "Training", "PublicTest")),
    **{
        name: (NONE, FLAT, {"table.csv": table(header, each(row))})
        for name, (header, row) in {
            "stems": ("id,label", "{s},{c}"),
            "another ending": ("name,label", "{s}.jpg,{c}"),
            "windows paths": ("path,label", "D:\\work\\img\\{s}.png,{c}"),
            "another machine's paths": ("path,label", "/content/pictures/{s}.png,{c}"),
            "addresses": ("url,class", "https://example.org/a/{s}.png?size=9,{c}"),
            "uploads": ("annotator,choice,id,image", "1,{c},{n},/data/upload/1/0a1b2c3d-{s}.png"),
            "a stray zero byte": ("path,label", "img/{s}.png,{c}\0"),
            "pandas's index, saved twice": (",Unnamed: 0,file,species", "{n},{n},{s}.png,{c}"),
            "the files as pandas's index": (",label", "{s}.png,{c}"),
            "one-hot": ("image,ant,bee,fly", "{s},{h}"),
            "the label first, with no header": ("", "{c};img/{s}.png"),
            "spaces": ("", "img/{s}.png   {c}"),
            "a title and unusual names": ("Insects of 2024\nFoto;Art", "{s}.png;{c}"),
            "class numbers beside the names": ("path,label,class_id", "img/{s}.png,{c},{k}"),
        }.items()
    },
    "json lines": (
        NONE,
        FLAT,
        {"metadata.jsonl": table("", each('{{"file_name": "img/{s}.png", "label": "{c}"}}'))},
    ),
    "json with an object in a cell": (
        NONE,
        FLAT,
        {"a.jsonl": table("", each('{{"file": "{s}", "label": {{"name": "{c}", "id": {k}}}}}'))},
    ),
    "a json object": (NONE, FLAT, {"truth.json": json.dumps(TRUTH)}),
    "a json list for each split": (
        TEST,
        FLAT,
        {
            "truth.json": json.dumps(
                {
                    split: [{"file": s, "label": c} for s, c in list(TRUTH.items())[part]]
                    for split, part in (("train", FIRST), ("test", LAST))
                }
            )
        },
    ),
    "a workbook with a sheet for each split": (
        TEST,
        FLAT,
        {
            "book.xlsx": workbook(
                notes="Ask the lab",
                train=table("Insects\n\npath,label", each("img/{s}.png,{c}", FIRST)),
                test=table("path,label", each("img/{s}.png,{c}", LAST)),
            )
        },
    ),
}


@pytest.mark.parametrize("name", LAYOUTS)
@pytest.mark.parametrize("packing", [None, "zip"])
def test_a_layout_is_read_unpacked_or_packed(
    name, packing, write, read, labels, given, tmp_path_factory
):
    splits, *files = LAYOUTS[name]
    place = folder = write(*files)
    if packing:
        target = tmp_path_factory.mktemp("packed") / "set"
        place = shutil.make_archive(target, packing, folder.parent, folder.name)
    source = read(str(place))
    assert (labels(source), len(source), given(source)) == (TRUTH, 24, splits)
    assert not source.problems
    assert len(load_dataset(source, Preprocessing(width=8, height=8))) == 24


@pytest.mark.parametrize("packing", ["tar", "gztar", "xztar"])
def test_a_tar_archive_or_the_folder_that_holds_just_it(packing, write, read, labels):
    folder = write(each("set/{c}/{s}.png"))
    archive = shutil.make_archive(folder / "download/set", packing, folder / "set")
    for source in (read(archive), read("download")):
        assert labels(source) == TRUTH
        assert source.fetch(23) == (folder / "set" / source.names[23]).read_bytes()


# Name -> what the error says, the flags that settle it, and the files.
DOUBTS = {
    "several columns could be the label": (
        r"2 \(ant\), 3 \(x0\).*--label-column",
        {"label_column": "2"},
        FLAT,
        {"labels.csv": table("", each("img/{s}.png  {c}   x{k}"))},
    ),
    "a column or the folders": (
        "or folder1 for the folders, as in `demur inspect . --label-column=species`",
        {"label_column": "Species"},
        BATCHES,
        {"meta.csv": table("image,species,site", each("{s}.png,{c},x"))},
    ),
    "predictions beside class folders": (
        "(?s)2 ways.*guesses.csv.*--layout=table.*ant, bee, fly.*--layout=folders",
        {"layout": "folders"},
        BY_CLASS,
        {"guesses.csv": table("path,label", each("{c}/{s}.png,sure", LAST))},
    ),
    "predictions in the folders' own names": (
        "(?s)2 ways.*'guess'.*--layout=folders",
        {"layout": "folders"},
        BY_CLASS,
        {"guesses.csv": table("path,guess", each("{c}/{s}.png,ant"))},
    ),
    "a list that numbers the folders": (
        "(?s)2 ways.*x.txt.*--layout=folders",
        {"label_column": "folder1"},
        BY_CLASS,
        {"x.txt": table("", each("{c}/{s}.png {k}"))},
    ),
    "files of an unknown tool beside the images": (
        "in no format that Demur knows.*--layout=folders",
        {"layout": "folders"},
        BY_CLASS,
        dict.fromkeys(each("{c}/{s}.json"), '{"objects": []}'),
    ),
    "classes inside batches": (
        "--label-column folder2",
        {"label_column": "folder2"},
        each("site_a/{c}/{s}.png", FIRST),
        each("site_b/{c}/{s}.png", LAST),
    ),
    "two folders hold the names": (
        "could be img/i00.png, small/i00.png.*--images",
        {"images": "small"},
        FLAT,
        each("small/{s}.png"),
        {"labels.csv": table("id,label", each("{s},{c}"))},
    ),
    "an ID with few values": (
        r"'camera_id' \(2 values\).*--group-column none",
        {"group_column": "none"},
        FLAT,
        split_by("camera_id", "a", "b"),
    ),
    "most rows are valid": (
        "--split-column none",
        {"split_column": "none"},
        FLAT,
        split_by("valid", 1, 0),
    ),
    "a mark besides the classes": (
        "ant, sharp are all marked",
        {"label_column": "ant,bee,fly"},
        FLAT,
        {"labels.csv": table("image,ant,bee,fly,sharp", each("{s},{h},1"))},
    ),
}


@pytest.mark.parametrize("name", DOUBTS)
def test_two_readings_stop_and_the_flag_settles_them(name, write, read, labels):
    message, flags, *files = DOUBTS[name]
    write(*files)
    with pytest.raises(DemurError, match=message):
        read()
    assert labels(read(**flags)) == TRUTH


@pytest.mark.parametrize("cell", ["ant|bee", "ant bee", "ant;bee", "\"['ant', 'bee']\""])
def test_several_labels_in_a_cell_stop(cell, write, read):
    write(FLAT, ["x.png"], {"labels.csv": table("path,label", each("{s},{c}"), [f"x.png,{cell}"])})
    for flags in ({}, {"label_column": "label"}):
        with pytest.raises(DemurError, match=r"line 26: .* several labels.*--task multilabel"):
            read(**flags)
    assert len(read(label_column="label", task="classification").classes) == 4


def test_names_that_only_look_like_splits_or_masks_are_classes(write, read):
    classes = ("bullet_train", "mask", "no_mask", "test_tube", "train")
    write([f"{name}/{n}.png" for name in classes for n in range(2)])
    assert (read().classes, len(read())) == (classes, 10)
    write({"labels.csv": table("path,label", [f"{name}/0.png,{name}" for name in classes])})
    assert set(read().given_splits) == {-1}


def test_a_list_of_classes_is_not_taken_for_the_files_of_those_numbers(write, read):
    write(each("{c}/{n}.png"), {"classes.csv": "id,name\n0,Ameise\n1,Biene\n2,Fliege"})
    assert (read().classes, len(read())) == (CLASSES, 24)


def test_numbered_files_beside_many_unlabelled_namesakes(write, read):
    write(each("train/{n}.png"), [f"test/{n}.png" for n in range(100)])
    write({"trainLabels.csv": table("id,label", each("{n},{c}"))})
    assert sorted(read().names) == sorted(each("train/{n}.png"))


def test_the_numbers_of_rows_are_not_taken_for_those_of_files(write, read, labels):
    truth = {str(23 - n): CLASSES[n % 3] for n in range(24)}
    rows = [f"{n},{stem},{label}" for n, (stem, label) in enumerate(truth.items())]
    by_row = {n: {"file": f"{s}.png", "label": c} for n, (s, c) in enumerate(truth.items())}
    write(each("{n}.png"), {"a.csv": table("index,image_id,label", rows)})
    write({"b.csv": table("Unnamed: 0,id,label", rows), "c.json": json.dumps(by_row)})
    with pytest.raises(DemurError, match=r"both 'index' and 'image_id'.*--path-column"):
        read("a.csv")
    assert labels(read("a.csv", path_column="image_id")) == truth
    assert labels(read("b.csv")) == labels(read("c.json")) == truth


def test_a_printed_command_keeps_the_task(write, read):
    write(FLAT, {"labels.csv": table("path,age,kind", each("{s},{n},{c}"))})
    with pytest.raises(DemurError, match="--task=regression --label-column=age`"):
        read(task="regression")


def test_a_list_whose_paths_hold_spaces(write, read):
    write(
        each("my pictures/the {s}.png"), {"a.txt": table("", each("my pictures/the {s}.png {c}"))}
    )
    assert (read().classes, len(read())) == (CLASSES, 24)


def test_a_missing_file_is_not_replaced_by_its_namesake(write, read, labels):
    rows = ["ant/1.png,ant", "ant/2.png,ant", "bee/1.png,bee", "fly/9.png,fly"]
    write(["ant/2.png", "bee/1.png", "ant/3.png"], {"labels.csv": table("path,label", rows)})
    source = read()
    assert source.names == ["ant/2.png", "bee/1.png"]
    assert sorted(problem.split()[-1] for problem in source.problems) == [
        "'ant/1.png'.",
        "'fly/9.png'.",
    ]


def test_numbers_find_padded_names_and_labels_choose_among_namesakes(write, read):
    write(["ant/007.png", "bee/007.png"], {"labels.csv": "id,label\n7.0,bee\n7,ant"})
    source = read()
    assert (source.names, source.labels.tolist()) == (["ant/007.png", "bee/007.png"], [0, 1])


def test_rows_without_a_label_or_file_are_listed_and_make_no_class(write, read):
    rows = each("img/{s}.png,{c}", slice(22)), each("img/{s}.png,", slice(22, 24)), ["Total,24"]
    write(FLAT, {"labels.csv": table("path,label", *rows)})
    form = Preprocessing(width=8, height=8)
    with pytest.raises(DemurError, match=r"(?s)line 24.*i22.*line 25.*i23.*line 26.*Total"):
        load_dataset(read(), form)
    dataset = load_dataset(read(), form, skip_unreadable=True)
    assert (dataset.source.classes, len(dataset)) == (CLASSES, 22)


def test_a_folder_of_skipped_files_is_no_class(write, read):
    write(BY_CLASS, {"backup/old.bin": "?"})
    dataset = load_dataset(read(), Preprocessing(width=8, height=8), skip_unreadable=True)
    assert [dataset.source.classes[label] for label in dataset.labels] == sorted(TRUTH.values())
    assert dataset.source.classes == CLASSES


def test_groups_come_from_an_id_that_repeats_a_table_beside_folders_or_a_folder(write, read):
    rows = [f"L{n // 2},{s},{c}" for n, (s, c) in enumerate(TRUTH.items())]
    write(each("a/{s}.png"), {"a/labels.csv": table("lesion_id,image,dx", rows)})
    assert read("a").groups == [f"l{n // 2}" for n in range(24)]
    assert set(read("a", group_column="none").groups) == {""}
    write(each("b/{c}/{s}.png"), {"b/people.csv": table("file,patient", each("{s}.png,p{n}"))})
    assert (read("b").classes, len(set(read("b").groups))) == (CLASSES, 24)
    write(each("c/{c}/p{n}/{s}.png"))
    assert "--group-column folder2" in read("c").notes[0]
    assert len(set(read("c", group_column="folder2").groups)) == 24


def test_a_folder_is_a_study_even_if_another_class_has_one_of_its_name(write, read):
    write(each("{c}/first/{s}.png", FIRST), each("{c}/last/{s}.png", LAST))
    found = read(study_column="folder2")
    assert set(found.studies) == {f"{c}/{part}" for c in CLASSES for part in ("first", "last")}
    assert (set(found.groups), found.notes) == ({"first", "last"}, ())


def test_a_flag_that_applies_to_nothing_is_refused_with_the_columns(write, read):
    write(FLAT, split_by("fold", 1, 2))
    with pytest.raises(DemurError, match=r"no column 'patient'.*label \(ant\), fold \(1\)"):
        read(group_column="patient")
    with pytest.raises(DemurError, match="no folder or archive elsewhere"):
        read(images="elsewhere")


def test_parquet_with_images_and_class_names_inside(write, read, given, tmp_path):
    features = {"label": {"_type": "ClassLabel", "names": ["zebra", "ant"]}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    pictures = {}
    for split, numbers in (("train", [0, 1, 1]), ("validation", [0]), ("test", [-1, -1])):
        images = [{"bytes": write.picture(), "path": "same.png"} for _ in numbers]
        pictures |= {image["bytes"]: n for image, n in zip(images, numbers, strict=True)}
        content = pa.table({"image": images, "label": numbers}, metadata=metadata)
        pq.write_table(content, tmp_path / f"{split}-00000-of-00001.parquet")
    source = read()
    assert given(source) == {"training": 3, "validation": 1}
    for row, label in enumerate(source.labels):
        assert source.classes[label] == ["zebra", "ant"][pictures[source.fetch(row)]]


def test_several_arguments_are_joined(write, read, labels, given):
    write(each("train/{c}/{s}.png", FIRST), each("test/{c}/{s}.png", slice(18, 23)))
    write(["more/i23.png"], {"more/labels.csv": "path,label,sampling\ni23.png,fly,reviewed"})
    source = read("train", "test", "more")
    assert labels(source) == TRUTH
    assert given(source) == {"training": 18, "test": 5, "unassigned": 1}
    assert source.reviewed.tolist() == [False] * 23 + [True]
    assert [source.fetch(row).as_posix() for row in range(24)] == source.names
    write(["typo/Ant/a.png", "typo/bee/b.png"])
    with pytest.raises(DemurError, match="'Ant' and 'ant'"):
        read("train", "typo")


def test_one_table_named_as_a_split_is_just_data(write, read, given):
    write(each("test/{s}.png"), {"test.csv": table("path,label", each("test/{s}.png,{c}"))})
    assert given(read("test.csv")) == NONE


@pytest.mark.parametrize(
    ("encoding", "words", "flag"),
    [
        ("cp1251", ("болт", "гайка", "шайба"), None),
        ("cp1252", ("fêlé", "maçã", "señal"), None),
        ("cp932", ("ナット", "ボルト", "良品"), "cp932"),
        ("utf-8", ("狗", "猫", "鱼"), None),
        ("utf-16-le", ("狗", "猫", "鱼"), None),
        ("cp1250", ("sieť", "sieŤ2", "śruba"), "windows-1250"),
    ],
)
def test_encodings(encoding, words, flag, write, read):
    rows = [f"img/{stem}.png;{words[n % 3]}" for n, stem in enumerate(TRUTH)]
    write(FLAT, {"labels.csv": table("path;label", rows).encode(encoding)})
    source = read(encoding=flag)
    assert set(source.classes) == set(words)
    assert f"({encoding.replace('cp125', 'windows-125')}," in source.notes[0]


def test_a_wrong_encoding_is_named(write, read):
    write(FLAT, {"labels.csv": "path,label\nimg/i00.png,é".encode("cp1252")})
    for flag, message in (("utf-8", "is not utf-8"), ("klingon", "'klingon' is unknown")):
        with pytest.raises(DemurError, match=message):
            read(encoding=flag)
