import pytest

from demur.core.errors import DataError
from demur_training.data import Split
from demur_training.tasks.reading import open_source

CLEAN = "path,label,group\nimages/é 1.png,café,p1\nimages/b.png,tea,p1\nimages/c.png,tea,p2\n"
VARIANTS = {
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "utf-16 without a bom": CLEAN.encode("utf-16-be"),
    "windows-1252": CLEAN.encode("cp1252"),
    "semicolons": "sep=;\n" + CLEAN.replace(",", ";"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "title": "Labels, May;,,\n\n" + CLEAN,
    "empty rows": CLEAN.replace("\n", "\n,,\n\n"),
    "empty columns": CLEAN.replace("\n", ",,\n"),
    "header": CLEAN.replace("path,label,group", "File Name,CLASS,Patient_ID"),
    "spaces": CLEAN.replace(",", "\u00a0, "),
    "quotes": CLEAN.replace(",tea,", ', "tea",'),
    "backslashes": CLEAN.replace("images/", ".\\images\\"),
    "decomposed accents": CLEAN.replace("é", "e\u0301"),
    "case of paths and groups": CLEAN.replace("images/b.png,tea,p1", "images/B.PNG,tea,P1"),
    "pasted twice": CLEAN + CLEAN,
    "index column": "\n".join(
        f"{number or ''},{line}" for number, line in enumerate(CLEAN.splitlines())
    ),
}


@pytest.fixture
def read(tmp_path):
    (tmp_path / "images").mkdir()
    for name in ("é 1.png", "b.png", "c.png"):
        (tmp_path / "images" / name).touch()

    def read(text):
        (tmp_path / "labels.csv").write_bytes(text.encode() if isinstance(text, str) else text)
        return open_source(tmp_path / "labels.csv")

    return read


def rows(source):
    return {
        source.fetch(row).name: (source.classes[source.labels[row]], source.groups[row])
        for row in range(len(source))
    }


@pytest.mark.parametrize("name", VARIANTS)
def test_a_file_as_people_save_it_equals_the_clean_one(read, name):
    expected = {"é 1.png": ("café", "p1"), "b.png": ("tea", "p1"), "c.png": ("tea", "p2")}
    assert rows(read(VARIANTS[name])) == expected


def test_no_header(read):
    assert rows(read("images/b.png;x\nimages/c.png;y")) == {"b.png": ("x", ""), "c.png": ("y", "")}


def test_splits_sampling_and_escaped_cells(read, tmp_path):
    source = read("path,label,split,sampling\nimages/b.png,'=a,Test,reviewed\nimages/c.png,-1,,")
    assert source.classes == ("-1", "=a")
    assert source.given_splits.tolist() == [Split.TEST, Split.UNASSIGNED]
    assert open_source(tmp_path).reviewed.tolist() == [True, False]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (CLEAN.replace("tea,p2", "Tea,p2"), "'Tea' and 'tea' may or may not be one class"),
        ("path,label\nc,tea\nb,tea.", "'tea' and 'tea.'"),
        ("path,label\nc,1\nb,1.0", "'1' and '1.0'"),
        (CLEAN + "images/b.png,café,p1", "line 5: 'images/b.png' is listed before"),
        ("path,label\nimages/b.png,NA", "No column holds labels"),
        (CLEAN + "images/d,e.png,tea,p1", "line 5: 4 cells under 3"),
        (CLEAN.replace("café", '"café'), "quote left open"),
        ("path,class,diagnosis\na,b,c", "both 'class' and 'diagnosis'"),
        ("path,label,split\na,b,fold1", "line 2: the split 'fold1'"),
        ("name,kind\nx,y", r"name \(x\), kind \(y\). No column names a file"),
        ("path,label\n", "gives no image a label"),
        ("", "is empty"),
    ],
)
def test_what_is_ambiguous_or_wrong_is_named(read, text, cause):
    with pytest.raises(DataError, match=cause):
        read(text)
