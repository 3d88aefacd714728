import numpy as np
import pytest

from demur.images.reader import file_type
from tests.service.images.files import dicom, dicom_bytes


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (b"P6 1 1 255 abc", (".ppm", "image/x-portable-pixmap")),
        (b"P2 1 1 9 5", (".pgm", "image/x-portable-graymap")),
        (b"P1 1 1 0", (".pbm", "image/x-portable-bitmap")),
        (dicom_bytes(dicom(np.ones((2, 2), np.uint8)))[132:], (".dcm", "application/dicom")),
    ],
    ids=["ppm", "pgm", "pbm", "dicom without a preamble"],
)
def test_the_suffix_and_media_type_come_from_the_bytes(data, expected):
    assert file_type(data) == expected
