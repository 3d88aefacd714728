import pytest

from demur.core.errors import ImageError
from demur.images.folders import walk_images
from tests.service.images.files import seen


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (b"P1 3 2\n101\n0 1 0\n", [[0, 255, 0], [255, 0, 255]]),
        (b"P4 3 2\n\xa0\x5f", [[0, 255, 0], [255, 0, 255]]),
        (b"P2\r\n3 1\r\n15\r\n0 5\r\n15\r\n", [[0, 85, 255]]),
        (b"P5#one\n3#two\n1 255\n\n #", [[10, 32, 35]]),
        (b"P5 2 1 1000\n\0\xc8\0\x64", [[51, 26]]),
        (b"P3 1 1 3 1 2 3", [[[85, 170, 255]]]),
        (b"P6 1 1 255 abc\n", [[[97, 98, 99]]]),
    ],
)
def test_each_form_as_its_specification_has_it(data, expected):
    assert seen(data).tolist() == expected


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"P5 1 1 255 aP5 1 1 255 b", "several pages"),
        (b"P2 1 1 9 1\nP2 1 1 9 1\n", "several pages"),
        (b"P6 2 2 255 abc", "ends before its last pixels"),
        (b"P2 2 2 9 1 2 3", "3 values for 2 by 2 pixels"),
        (b"P2 1 1 9 \n ", "0 values"),
        (b"P2 2 1 9 1 10", "numbers from 0 to 9"),
        (b"P2 2 1 9 1 -1", "damaged"),
        (b"P2 2 1 9 1 x", "damaged"),
        (b"P1 2 1 12", "numbers from 0 to 1"),
        (b"P5 0 1 255 ", "impossible size"),
        (b"P5 1 1 0 a", "impossible size or depth"),
        (b"P1 is the first priority", "not an image"),
    ],
)
def test_refusals(data, cause):
    with pytest.raises(ImageError, match=cause):
        seen(data)


def test_they_are_found_in_folders(tmp_path):
    names = ["IM0001", "a.PPM", "b.pgm", "c.pbm", "d.pnm"]
    for name in names:
        (tmp_path / name).touch()
    assert [path.name for path in walk_images(tmp_path)] == names
