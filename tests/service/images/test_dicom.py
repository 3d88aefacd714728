import io
import sys

import numpy as np
import pydicom
import pytest
from pydicom.data import get_testdata_file

from demur.errors import ImageError
from demur.images import Preprocessing, read_pixels


def sample(name):
    return get_testdata_file(name, download=False)


def shown(dataset, **form):
    buffer = io.BytesIO()
    dataset.save_as(buffer)
    size = {"width": dataset.Columns, "height": dataset.Rows}
    return read_pixels(buffer.getvalue(), Preprocessing(colour="grey", **size, **form))[..., 0]


def test_rescale_window_and_monochrome1():
    dataset = pydicom.dcmread(sample("CT_small.dcm"))
    dataset.WindowCenter, dataset.WindowWidth = 40, 400
    hounsfield = dataset.pixel_array * float(dataset.RescaleSlope) + float(dataset.RescaleIntercept)
    # The standard's linear window, PS3.3 C.11.2.1.2.1.
    expected = ((hounsfield - 39.5) / 399 + 0.5).clip(0, 1) * 255
    assert np.abs(shown(dataset) - expected).max() < 0.51
    dataset.PhotometricInterpretation = "MONOCHROME1"
    assert np.abs(shown(dataset) - (255 - expected)).max() < 0.51


def test_with_no_window_the_bundles_range_or_the_images_own_is_used():
    dataset = pydicom.dcmread(sample("CT_small.dcm"))
    assert (shown(dataset).min(), shown(dataset).max()) == (0, 255)
    expected = (dataset.pixel_array - 1024 + 2000) / 4000 * 255
    assert np.abs(shown(dataset, intensity_range=(-2000, 2000)) - expected).max() < 0.51


def test_every_transfer_syntax_gives_the_same_pixels():
    form = Preprocessing(width=64, height=64)
    kinds = ["", "_implicit", "_bigendian", "_RLE", "_jp2klossless"]
    images = [read_pixels(sample(f"MR_small{kind}.dcm"), form) for kind in kinds]
    assert images[0].std() > 20
    assert all(np.array_equal(image, images[0]) for image in images)


def test_colour_stays_colour():
    form = Preprocessing(width=100, height=100)
    plain = read_pixels(sample("SC_rgb_rle.dcm"), form)
    assert plain[0, 0].tolist() == [255, 0, 0]
    for name in ("SC_rgb_rle_16bit.dcm", "SC_ybr_full_422_uncompressed.dcm"):
        assert np.abs(read_pixels(sample(name), form).astype(int) - plain).mean() < 3
    assert np.ptp(read_pixels(sample("examples_palette.dcm"), form), axis=2).max() > 20


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("SC_rgb_rle_2frame.dcm", "several pages or frames"),
        ("rtplan.dcm", "holds no image"),
        ("MR_truncated.dcm", "damaged or truncated"),
        ("SC_rgb_jpeg_gdcm.dcm", "no installed decoder"),
    ],
)
def test_refusals(name, cause):
    with pytest.raises(ImageError, match=cause):
        read_pixels(sample(name), Preprocessing(width=8, height=8))


def test_the_missing_extra_is_named(monkeypatch):
    path = sample("CT_small.dcm")
    monkeypatch.setitem(sys.modules, "pydicom", None)
    with pytest.raises(ImageError, match="'dicom' extra"):
        read_pixels(path, Preprocessing(width=8, height=8))
