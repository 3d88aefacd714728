"""The right values come from the formulas of the DICOM standard, PS3.3 C.11."""

import numpy as np
import pytest
from pydicom import uid

from demur.images import decode
from tests.service.images.files import dicom, dicom_bytes, item, seen

RAMP = np.arange(4096, dtype=np.uint16).reshape(64, 64)
WINDOW = {"WindowCenter": 1000, "WindowWidth": 1500}
SYNTAXES = [uid.ImplicitVRLittleEndian, uid.ExplicitVRLittleEndian, uid.ExplicitVRBigEndian]


def linear(values, centre=1000, width=1500):
    return ((values - (centre - 0.5)) / (width - 1) + 0.5).clip(0, 1) * 255


def assert_shown(dataset, expected):
    assert np.ptp(expected) > 100
    assert np.abs(seen(dicom_bytes(dataset)) - expected).max() < 0.51


def table(entries, first, bits, form="words", syntax=uid.ExplicitVRLittleEndian):
    lookup = item()
    lookup.add_new("LUTDescriptor", "US", [len(entries), first % 2**16, bits])
    words = entries.astype("u1").view("<u2") if form == "packed" else entries
    if form == "numbers":
        lookup.add_new("LUTData", "US", words.tolist())
    else:
        order = "<" if syntax.is_little_endian else ">"
        lookup.add_new("LUTData", "OW", words.astype(f"{order}u2").tobytes())
    return [lookup]


@pytest.mark.parametrize("syntax", SYNTAXES, ids=lambda syntax: syntax.keyword)
@pytest.mark.parametrize(
    ("bits", "form"), [(8, "numbers"), (8, "words"), (8, "packed"), (9, "words"), (16, "words")]
)
@pytest.mark.parametrize("intercept", [0, -1024])
def test_a_voi_table_of_any_depth(intercept, bits, form, syntax):
    entries = np.rint(np.linspace(0, 1, 3000) ** 2 * (2**bits - 1)).astype(int)
    lookup = table(entries, 500 + intercept, bits, form, syntax)
    dataset = dicom(
        RAMP, 12, syntax, VOILUTSequence=lookup, RescaleSlope=1, RescaleIntercept=intercept
    )
    assert_shown(dataset, entries[(RAMP.astype(int) - 500).clip(0, 2999)] / (2**bits - 1) * 255)


def test_a_table_that_is_an_entry_short():
    lookup = table(np.arange(4095), 0, 12)
    lookup[0].LUTDescriptor = [4096, 0, 12]
    assert_shown(dicom(RAMP, 12, VOILUTSequence=lookup), RAMP.clip(0, 4094) / 4095 * 255)


def test_a_modality_table_comes_before_the_window():
    entries = np.arange(4096)[::-1]
    dataset = dicom(RAMP, 12, ModalityLUTSequence=table(entries, 0, 12), **WINDOW)
    assert_shown(dataset, linear(entries[RAMP]))


def test_bytes_follow_a_modality_table_or_a_negative_slope_with_no_window():
    stored = (RAMP // 16).astype(np.uint8)
    assert_shown(dicom(stored, ModalityLUTSequence=table(np.arange(256)[::-1], 0, 8)), ~stored)
    assert_shown(dicom(stored, RescaleSlope=-1, RescaleIntercept=255), ~stored)


@pytest.mark.parametrize("dtype", ["u1", "<u2"])
def test_a_long_palette_with_entries_of_8_bits(dtype):
    entries = np.stack([np.arange(4096) // 16, np.arange(4096)[::-1] // 16, np.arange(4096) % 99])
    dataset = dicom(RAMP, 12, PhotometricInterpretation="PALETTE COLOR")
    for colour, content in zip(("Red", "Green", "Blue"), entries, strict=True):
        dataset.add_new(f"{colour}PaletteColorLookupTableDescriptor", "US", [4096, 0, 8])
        dataset.add_new(
            f"{colour}PaletteColorLookupTableData", "OW", content.astype(dtype).tobytes()
        )
    assert_shown(dataset, entries.T[RAMP])


@pytest.mark.parametrize("slope", [-2, -0.5, 0.5])
@pytest.mark.parametrize("function", ["LINEAR", "LINEAR_EXACT", "SIGMOID"])
@pytest.mark.parametrize("colours", ["MONOCHROME1", "MONOCHROME2"])
def test_every_window_function_under_a_slope_of_either_sign(colours, function, slope):
    intercept = 2000 if slope < 0 else -20
    values = RAMP * float(slope) + intercept
    expected = {
        "LINEAR": linear(values),
        "LINEAR_EXACT": ((values - 1000) / 1500 + 0.5).clip(0, 1) * 255,
        "SIGMOID": 255 / (1 + np.exp(-4 * (values - 1000) / 1500)),
    }[function]
    dataset = dicom(RAMP, 12, RescaleSlope=slope, RescaleIntercept=intercept, **WINDOW)
    dataset.update({"VOILUTFunction": function, "PhotometricInterpretation": colours})
    assert_shown(dataset, 255 - expected if colours == "MONOCHROME1" else expected)


@pytest.mark.parametrize("window", [{}, WINDOW], ids=["no window", "window"])
@pytest.mark.parametrize(
    "elements",
    [
        {"RescaleSlope": None, "RescaleIntercept": 0},
        {"RescaleSlope": 1, "RescaleIntercept": None},
        {"RescaleSlope": 0, "RescaleIntercept": 0},
        {"VOILUTFunction": ""},
        {"VOILUTFunction": "UNHEARD OF"},
        {"WindowCenter": None, "WindowWidth": None},
        {"WindowCenter": 5, "WindowWidth": -1},
        {"VOILUTSequence": [item()], "ModalityLUTSequence": [item()]},
        {"SharedFunctionalGroupsSequence": [item(FrameVOILUTSequence=[])]},
        {"NumberOfFrames": None},
    ],
    ids=lambda elements: " ".join(elements),
)
def test_an_empty_or_senseless_element_counts_as_absent(elements, window):
    expected = linear(RAMP) if window else RAMP / 4095 * 255
    assert_shown(dicom(RAMP, 12, **elements | window), expected)


def test_the_first_of_several_windows_is_used():
    assert_shown(dicom(RAMP, 12, WindowCenter=[1000, 5], WindowWidth=[1500, 9]), linear(RAMP))


@pytest.mark.parametrize("holder", ["Shared", "PerFrame"])
def test_an_enhanced_file_keeps_its_rescale_and_window_in_functional_groups(holder):
    group = item(
        PixelValueTransformationSequence=[item(RescaleSlope=2, RescaleIntercept=-1024)],
        FrameVOILUTSequence=[item(**WINDOW)],
    )
    dataset = dicom(RAMP, 12, **{f"{holder}FunctionalGroupsSequence": [group]})
    assert_shown(dataset, linear(RAMP * 2.0 - 1024))
    group.FrameVOILUTSequence = [item(VOILUTSequence=table(np.arange(256), -100, 8))]
    assert_shown(dataset, (RAMP * 2.0 - 1024 + 100).clip(0, 255))


@pytest.mark.parametrize(
    ("border", "padding", "limit", "shown"),
    [
        (-20_000, ("SS", -20_000), None, 0),
        (-20_000, ("US", 2**16 - 20_000), None, 0),
        (-15_000, ("SS", -20_000), -10_000, 0),
        (15_000, ("SS", 20_000), 10_000, 255),
    ],
)
def test_padding_does_not_squeeze_the_content(border, padding, limit, shown):
    stored = np.pad(RAMP.astype(np.int16), 2, constant_values=border)
    dataset = dicom(stored, RescaleSlope=1, RescaleIntercept=-1024)
    dataset.add_new("PixelPaddingValue", *padding)
    dataset.add_new("PixelPaddingRangeLimit", "SS", limit)
    assert_shown(dataset, np.pad(RAMP / 4095 * 255, 2, constant_values=shown))
    assert decode(dicom_bytes(dataset)).content.extremes() == (-1024, 3071)


def test_a_file_of_nothing_but_padding_is_black():
    dataset = dicom(np.full((4, 4), 7, np.uint16))
    dataset.add_new("PixelPaddingValue", "US", 7)
    assert not seen(dicom_bytes(dataset)).any()
