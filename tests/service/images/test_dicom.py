import io
import sys

import imagecodecs
import numpy as np
import pydicom
import pytest
from PIL import Image, ImageCms
from pydicom import uid
from pydicom.data import get_testdata_file

from demur.core.errors import ImageError, LimitError
from demur.images import ImageLimits, Preprocessing, read_pixels
from tests.service.images.files import compressed, dicom, dicom_bytes, saved, seen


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
    kinds = ["", "_implicit", "_bigendian", "_RLE", "_jp2klossless", "_jpeg_ls_lossless"]
    images = [read_pixels(sample(f"MR_small{kind}.dcm"), form) for kind in kinds]
    assert images[0].std() > 20
    assert all(np.array_equal(image, images[0]) for image in images)


def test_colour_stays_colour():
    form = Preprocessing(width=100, height=100)
    plain = read_pixels(sample("SC_rgb_rle.dcm"), form)
    assert plain[0, 0].tolist() == [255, 0, 0]
    assert np.array_equal(read_pixels(sample("SC_rgb_jpeg_gdcm.dcm"), form), plain)
    for name in (
        "SC_rgb_rle_16bit.dcm",
        "SC_ybr_full_422_uncompressed.dcm",
        "SC_rgb_dcmtk_+eb+cr.dcm",
        "SC_rgb_dcmtk_+eb+cy+s4.dcm",
        "SC_rgb_jls_lossy_line.dcm",
    ):
        assert np.abs(read_pixels(sample(name), form).astype(int) - plain).mean() < 3
    assert np.ptp(read_pixels(sample("examples_palette.dcm"), form), axis=2).max() > 20


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("SC_rgb_rle_2frame.dcm", "several pages or frames"),
        ("rtplan.dcm", "holds no image"),
        ("MR_truncated.dcm", "damaged or truncated"),
        ("JPEG2000-embedded-sequence-delimiter.dcm", "larger than its header says"),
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


RAMP = np.linspace(0, 4095, 32 * 48).astype(np.uint16).reshape(32, 48)
COLOURS = (np.dstack([RAMP, RAMP[::-1], RAMP[:, ::-1] // 2]) // 16).astype(np.uint8)


def lossless_jpeg(stored, bits):
    unsigned = stored.view(f"u{stored.itemsize}") & (2**bits - 1)
    return imagecodecs.jpeg8_encode(unsigned, lossless=True, bitspersample=bits)


LOSSLESS = {
    uid.JPEGLossless: lossless_jpeg,
    uid.JPEGLosslessSV1: lossless_jpeg,
    uid.JPEGLSLossless: lambda stored, _: imagecodecs.jpegls_encode(
        stored.view(f"u{stored.itemsize}")
    ),
    uid.JPEG2000Lossless: lambda stored, bits: imagecodecs.jpeg2k_encode(
        stored, codecformat="j2k", bitspersample=bits, reversible=True
    ),
    uid.HTJ2KLossless: lambda stored, _: imagecodecs.htj2k_encode(stored, reversible=True),
}
STORED = {
    "8 bits": (COLOURS[..., 0].copy(), 8),
    "12 bits": (RAMP, 12),
    "signed": (RAMP.astype(np.int16) - 2048, 12),
    "colour": (COLOURS, 8),
    "deep colour": (COLOURS * np.uint16(257), 16),
}


@pytest.mark.parametrize("syntax", [*LOSSLESS, uid.RLELossless], ids=lambda syntax: syntax.keyword)
@pytest.mark.parametrize("name", STORED)
def test_lossless_compression_changes_nothing(name, syntax):
    dataset = dicom(*STORED[name])
    plain = seen(dicom_bytes(dataset))
    if syntax == uid.RLELossless:
        dataset.compress(syntax, encoding_plugin="pydicom")
    else:
        compressed(dataset, syntax, LOSSLESS[syntax](*STORED[name]), fragments=2)
    assert plain.std() > 50
    assert np.array_equal(seen(dicom_bytes(dataset)), plain)


@pytest.mark.parametrize(
    ("stored", "colours"), [(RAMP, "MONOCHROME2"), (COLOURS * np.uint16(16), "YBR_FULL_422")]
)
def test_jpeg_of_12_bits(stored, colours):
    frame = imagecodecs.jpeg8_encode(stored, 98, bitspersample=12, subsampling="444")
    dataset = dicom(stored, 12, PhotometricInterpretation=colours)
    data = dicom_bytes(compressed(dataset, uid.JPEGExtended12Bit, frame))
    assert np.abs(seen(data) - stored / 4095 * 255).max() < 1.5


def test_progressive_jpeg():
    grey = COLOURS[..., 0].copy()
    frame = saved(Image.fromarray(grey), "JPEG", progressive=True)
    data = dicom_bytes(compressed(dicom(grey), "1.2.840.10008.1.2.4.55", frame))
    assert np.array_equal(seen(data), seen(frame))


def test_colours_are_converted_once_when_the_jpeg_declares_them_too():
    frame = imagecodecs.jpeg8_encode(COLOURS, 98, subsampling="444")
    frame = frame[:2] + b"\xff\xee\0\x0eAdobe\0\x64\0\0\0\0\1" + frame[2:]
    dataset = dicom(COLOURS, PhotometricInterpretation="YBR_FULL")
    data = dicom_bytes(compressed(dataset, uid.JPEGBaseline8Bit, frame))
    assert np.abs(seen(data) - COLOURS).max() < 5


@pytest.mark.parametrize("syntax", LOSSLESS, ids=lambda syntax: syntax.keyword)
def test_a_compressed_frame_that_is_cut_short_is_refused(syntax):
    frame = LOSSLESS[syntax](np.random.default_rng(0).permuted(RAMP), 12)
    with pytest.raises(ImageError, match="damaged or truncated"):
        seen(dicom_bytes(compressed(dicom(RAMP, 12), syntax, frame[: len(frame) // 2])))


@pytest.mark.parametrize("syntax", LOSSLESS, ids=lambda syntax: syntax.keyword)
def test_a_small_header_does_not_let_a_large_frame_past_the_limits(syntax):
    dataset = compressed(dicom(RAMP[:2].copy(), 12), syntax, LOSSLESS[syntax](RAMP, 12))
    with pytest.raises(ImageError, match="larger than its header says"):
        seen(dicom_bytes(dataset))


def test_a_deflated_file_may_grow_only_so_far():
    data = dicom_bytes(dicom(RAMP, 12, uid.DeflatedExplicitVRLittleEndian, ICCProfile=bytes(10**6)))
    assert np.array_equal(seen(data), seen(dicom_bytes(dicom(RAMP, 12))))
    with pytest.raises(LimitError, match="unpacks to more than"):
        read_pixels(data, Preprocessing(width=8, height=8), ImageLimits(0.1, 0.01))


def test_an_unsupported_compression_is_named():
    with pytest.raises(ImageError, match=r"MPEG2.* is not supported"):
        seen(dicom_bytes(compressed(dicom(RAMP), uid.MPEG2MPML, b"film")))


@pytest.mark.parametrize("start", ["DICM", "file meta", "dataset"])
@pytest.mark.parametrize(
    "syntax", [uid.ImplicitVRLittleEndian, uid.ExplicitVRLittleEndian, uid.ExplicitVRBigEndian]
)
def test_a_file_without_its_preamble_is_read(syntax, start):
    data = dicom_bytes(dicom(RAMP, 12, syntax))
    meta_end = 144 + int.from_bytes(data[140:144], "little")
    bare = data[{"DICM": 128, "file meta": 132, "dataset": meta_end}[start] :]
    assert np.abs(seen(bare) - RAMP / 4095 * 255).max() < 0.51


@pytest.mark.parametrize(
    ("element", "value", "bars"),
    [
        ("PixelSpacing", [2, 1], "sides"),
        ("PixelAspectRatio", [1, 2], "ends"),
        ("PixelSpacing", [0, 1], ""),
    ],
)
def test_oblong_pixels_are_made_square_except_for_a_mask(element, value, bars):
    dataset = dicom(np.full((64, 64), 200, np.uint8), **{element: value})
    padded = shown(dataset, resize="pad")
    assert (padded[32, 8] == 0, padded[8, 32] == 0) == (bars == "sides", bars == "ends")
    assert shown(dataset, tile_margin=0).shape == (64, 64)


def test_a_colour_profile_is_applied():
    pixels = np.full((8, 8, 3), (200, 60, 30), np.uint8)
    # The sRGB profile, with its red and blue primaries swapped.
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    profile = profile.replace(b"rXYZ", b"swap").replace(b"bXYZ", b"rXYZ").replace(b"swap", b"bXYZ")
    dataset = dicom(pixels, ICCProfile=profile)
    found = read_pixels(dicom_bytes(dataset), Preprocessing(width=8, height=8))
    assert found[0, 0] == pytest.approx((30, 60, 200), abs=2)
