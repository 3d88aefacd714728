import io

import numpy as np
import pytest
from PIL import Image

from tests.service.images.files import dicom, dicom_bytes, tiff
from tests.support.review import send
from tests.support.toy import SURE

RAMP = np.arange(4096, dtype=np.uint16).reshape(64, 64)
SCAN = {"WindowCenter": 40, "WindowWidth": 400, "RescaleSlope": 1, "RescaleIntercept": -1024}


@pytest.fixture
def preview(make_client):
    client = make_client(audit_rate=1)
    return lambda image, **query: client.get(
        f"/v1/cases/{send(client, image)}/preview", params=query
    )


def greys(reply):
    return np.asarray(Image.open(io.BytesIO(reply.content)), dtype=float)


def ranges(reply):
    return reply.headers["x-image-values"], reply.headers["x-image-window"]


@pytest.mark.parametrize("kind", ["MONOCHROME2", "MONOCHROME1"])
def test_a_scan_is_seen_through_its_own_window_or_another_in_measured_values(preview, kind):
    scan = dicom_bytes(dicom(RAMP, 12, PhotometricInterpretation=kind, **SCAN))
    assert ranges(preview(scan)) == ("-1024.0,3071.0", "-160.0,240.0")
    expected = ((RAMP - 1024.0 - 1000) / 500).clip(0, 1) * 255
    expected = 255 - expected if kind == "MONOCHROME1" else expected
    assert np.abs(greys(preview(scan, low=1000, high=1500)) - expected).max() < 0.51


def test_only_a_deep_image_has_a_window_and_it_must_rise(preview):
    assert ranges(preview(tiff(RAMP + 105))) == ("105.0,4200.0", "0,4199.0")
    plain = preview(SURE, low=0, high=1)
    assert "x-image-window" not in plain.headers
    assert greys(plain)[0, 0].tolist() == [250, 10, 10]
    for query in ({"low": 1}, {"low": 2, "high": 2}, {"low": "nan", "high": 1}):
        assert preview(tiff(RAMP), **query).status_code == 422
