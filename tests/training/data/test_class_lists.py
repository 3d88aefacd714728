"""Files that name a model's classes."""

import json

import pytest

from demur.core.errors import DemurError
from demur_training.graphs.class_names import read_class_names

PARTS = ("bolt", "hex nut", "washer")


@pytest.mark.parametrize(
    ("name", "text", "names"),
    [
        ("a.txt", "bolt\r\nhex nut\r\nwasher\r\n", PARTS),
        ("a.txt", "bolt, hex nut,washer", PARTS),
        ("a.txt", "0 bolt\n1 hex nut\n2 washer\n", PARTS),
        ("a.txt", "3: washer\n1: bolt\n2: hex nut\n", PARTS),
        ("a.csv", "id;name;count\n0;bolt;9\n1;hex nut;7\n2;washer;5\nTotal;;21", PARTS),
        ("a.json", json.dumps(PARTS), PARTS),
        ("a.json", json.dumps({"washer": 2, "bolt": 0, "hex nut": 1}), PARTS),
        ("a.json", json.dumps({"model_type": "resnet", "id2label": dict(enumerate(PARTS))}), PARTS),
        ("a.txt", "0°\n90°\n180°\n", ("0°", "90°", "180°")),
        ("a.txt", "0\n1\n2\n", ("0", "1", "2")),
        ("a.txt", "5 euro\n10 cent\n", ("5 euro", "10 cent")),
        ("a.txt", "1 mm\n2 mm\n", ("1 mm", "2 mm")),
        ("a.txt", "tench, Tinca tinca\ngoldfish\n", ("tench, Tinca tinca", "goldfish")),
    ],
)
def test_names_come_in_the_order_of_the_outputs(write, name, text, names):
    assert read_class_names(str(write({name: text}) / name)) == names


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.txt", "bolt\n\nnut", "empty name"),
        ("a.csv", ",name,code\n0,nut,1\n1,bolt,0", "own numbers 'id'"),
        ("a.json", '{"0": "bolt", "2": "nut"}', "without a gap"),
        ("a.json", '{"model_type": "resnet"}', "no list of names"),
        ("a.json", '["bolt", "n\\u0000ut"]', "NUL"),
    ],
)
def test_a_faulty_list_is_refused(write, name, text, cause):
    with pytest.raises(DemurError, match=cause):
        read_class_names(str(write({name: text}) / name))
