"""Tables with a number for each image."""

import json

import numpy as np
import pytest

from demur.core.errors import DataError
from demur_training.data import Split, load_dataset
from demur_training.data.survey import choose_preprocessing
from tests.support.data import demur


@pytest.fixture
def table(write):
    def table(cells, header="path;value", row="{name};{cell}"):
        names = [f"{number:03}.png" for number in range(len(cells))]
        rows = [row.format(name=n, cell=c) for n, c in zip(names, cells, strict=True)]
        return write(names, {"labels.csv": "\n".join([header, *rows])})

    return table


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["1,5", "2", "-0,25"], [1.5, 2, -0.25]),
        (["1,250", "2,5"], [1.25, 2.5]),
        (["1,250", "2.5"], [1250, 2.5]),
        (["1.250", "1.234,5", "1 234,5"], [1250, 1234.5, 1234.5]),
        (["1,234,567", "1,250"], [1234567, 1250]),
        (["1,5", "2.5"], [1.5, 2.5]),
        (["\u22123", "1,5E-03", ".5", "+7."], [-3, 0.0015, 0.5, 7]),
        (["12 mm", "1,5mm"], [12, 1.5]),
    ],
)
def test_numbers_as_people_write_them(table, read, cells, values):
    table(cells)
    assert (read().task, read().classes, read().values.tolist()) == ("regression", (), values)


def test_a_mark_that_may_be_either_is_asked_about(table, read):
    table(["1,250", "7"])
    with pytest.raises(DataError, match=r"'1,250' on line 2 may be 1250 or 1\.25.*--decimal"):
        read()
    assert [read(decimal=mark).values[0] for mark in ("point", "comma")] == [1250, 1.25]
    table(["1.250", "7"])
    with pytest.raises(DataError, match="--decimal"):
        read()
    table(["1.250", "7"], "path,value", "{name},{cell}")
    assert read().values[0] == 1.25


def test_two_units_stop_and_other_bad_cells_are_listed(table, read):
    table(["12 mm", "3 cm"])
    with pytest.raises(DataError, match="line 2 and '3 cm' on line 3 may be in different units"):
        read()
    table(["1", "2", "3", "4", "NA", "<5", "1e999"])
    assert list(read().problems) == [
        "labels.csv, line 6: it has no label (004.png).",
        "labels.csv, line 7: '<5' is no number.",
        "labels.csv, line 8: '1e999' is no number.",
    ]


def test_the_column_is_the_only_other_one_or_is_asked_for(table, read):
    table(["0.5", "1.0"], "", "{name}  {cell}")
    assert read(task="regression").values.tolist() == [0.5, 1]
    table([31, 47], "file,patient_id,age,weight", "{name},9{cell},{cell},7{cell}")
    with pytest.raises(DataError, match=r"Which is the label.*--label-column"):
        read(task="regression")
    source = read(task="regression", label_column="age")
    assert (source.values.tolist(), list(source.groups)) == ([31, 47], ["931", "947"])


def test_a_few_grades_are_classes_and_many_fractions_are_not(table, read):
    table(["0", "0.5", "1"], "path;label")
    assert read().task == "classification"
    assert "--task regression" in read().notes[-1]
    table([n / 8 for n in range(30)], "path;label")
    with pytest.raises(DataError, match="--task regression"):
        read()
    assert read(task="regression").values[1] == 1 / 8
    table(["cat", "dog"] * 15, "path;label")
    with pytest.raises(DataError, match="--task classification"):
        read(task="regression")


def test_every_split_spans_the_values(table, read, capsys):
    folder = table(range(100))
    dataset = load_dataset(read(), choose_preprocessing(read()))
    tested = dataset.truths(np.flatnonzero(dataset.split(0) == Split.TEST))
    assert np.bincount(tested.astype(int) // 20).tolist() == [3] * 5
    assert demur("inspect", folder) is None
    assert "80 to 99" in capsys.readouterr().out
    assert demur("inspect", folder, "--format", "json") is None
    assert json.loads(capsys.readouterr().out)["splits"]["test"] == 15
