"""Stored DICOM values as a viewer shows them: rescaled, windowed, and with white as bright.

The steps are those of PS3.3 C.11. An element that is empty counts as absent.

A grey image goes through its modality table or rescaling, and then its first lookup table or
window. MONOCHROME1 is inverted. An impossible value counts as absent too, and padding
(`PixelPaddingValue`) is shown as the nearer of black and white.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from pydicom import Dataset, pixels
from pydicom.multival import MultiValue

from demur.images.decoded import Decoded, DeepPixels, IntensityRange, extremes_but_strays, to_bytes

FUNCTIONAL_GROUPS = ("PerFrameFunctionalGroupsSequence", "SharedFunctionalGroupsSequence")
# How far a few stray pixels may widen an image's own range at each end, as a share of it.
STRAY_REACH = 0.1


def displayed(stored: NDArray[Any], dataset: Dataset) -> Decoded:
    """Take (H, W) or (H, W, 3) stored values. The result is deep if nothing tells their range."""
    stored_range = (0.0, 2.0 ** dataset.get("BitsStored", 8) - 1)
    if dataset.PhotometricInterpretation == "PALETTE COLOR":
        return Decoded(Image.fromarray(_palette_colours(stored, dataset)))
    if stored.ndim == 3:
        return Decoded(Image.fromarray(to_bytes(stored, stored_range)))

    modality = _Modality.of(dataset)
    values = modality.apply(stored)
    inverted = dataset.PhotometricInterpretation == "MONOCHROME1"
    deep, own_window = None, None
    if stored.dtype != np.uint8:
        own_range = _range_without_padding(values, stored, dataset)
        deep = DeepPixels(values[..., None], None, inverted, own_range)
    windowed = _windowed(values, dataset, modality)
    if windowed:
        output, output_range, own_window = windowed
        shown = to_bytes(output, output_range)
    elif deep:
        return Decoded(deep)
    elif modality.table:
        shown = to_bytes(values, (0, modality.table.top))
    else:
        shown = to_bytes(stored, stored_range)
        inverted ^= modality.rescale is not None and modality.rescale[0] < 0
    image = Image.fromarray(255 - shown if inverted else shown)
    return Decoded(image, before_window=deep, own_window=own_window)


@dataclass(frozen=True)
class _Table:
    """A lookup table. pydicom's own functions wrap the index when the entries have 8 bits."""

    entries: NDArray[np.uint16]
    first: int
    top: int

    @classmethod
    def read(cls, descriptor: Any, content: Any, dataset: Dataset, *, signed: bool) -> "_Table":
        # A file does not always say whether the descriptor is signed; the table's input decides.
        count, first, bits = descriptor[0] % 2**16 or 2**16, descriptor[1], descriptor[2]
        first = first - 2**16 if signed and first >= 2**15 else first
        if isinstance(content, bytes):
            order = "<" if dataset.file_meta.TransferSyntaxUID.is_little_endian else ">"
            content = np.frombuffer(content, f"{order}u2", len(content) // 2)
        entries = np.atleast_1d(content).astype("<u2")
        if len(entries) == (count + 1) // 2 < count:  # Two to a word, whatever depth is claimed.
            entries, bits = entries.view(np.uint8).astype(np.uint16), 8
        elif bits == 8 and entries.max() > 255:
            bits = 16
        if not 1 <= bits <= 16:
            raise ValueError(f"a lookup table claims entries of {bits} bits")
        return cls(entries[:count], first, 2**bits - 1)

    @classmethod
    def first_in(
        cls, sequence: str, source: Dataset, dataset: Dataset, *, signed: bool
    ) -> "_Table | None":
        item = (source.get(sequence) or [Dataset()])[0]
        if not item.get("LUTDescriptor") or item.get("LUTData") is None:
            return None
        return cls.read(item.LUTDescriptor, item.LUTData, dataset, signed=signed)

    def apply(self, values: NDArray[Any]) -> NDArray[np.uint16]:
        index = (np.rint(values) if values.dtype.kind == "f" else values).astype(np.int64)
        index -= self.first
        return self.entries.take(index, mode="clip")


@dataclass(frozen=True)
class _Modality:
    """What turns stored values into measured ones: a table, a slope and intercept, or nothing."""

    table: _Table | None = None
    rescale: tuple[float, float] | None = None

    @classmethod
    def of(cls, dataset: Dataset) -> "_Modality":
        signed = bool(dataset.get("PixelRepresentation"))
        for source in _sources(dataset, "PixelValueTransformationSequence"):
            table = _Table.first_in("ModalityLUTSequence", source, dataset, signed=signed)
            if table:
                return cls(table)
            slope, intercept = _number(source, "RescaleSlope"), _number(source, "RescaleIntercept")
            if slope and intercept is not None:
                return cls(None, (slope, intercept))
        return cls()

    def apply(self, stored: NDArray[Any]) -> NDArray[Any]:
        if self.table:
            return self.table.apply(stored)
        if self.rescale:
            return stored.astype(np.float64) * self.rescale[0] + self.rescale[1]
        return stored


def _windowed(
    values: NDArray[Any], dataset: Dataset, modality: _Modality
) -> tuple[NDArray[Any], IntensityRange, IntensityRange] | None:
    """Apply the file's first lookup table or window. Give its output's range, then its input's."""
    signed = bool(dataset.get("PixelRepresentation")) or min(modality.rescale or (0,)) < 0
    signed = signed and not modality.table
    for source in _sources(dataset, "FrameVOILUTSequence"):
        table = _Table.first_in("VOILUTSequence", source, dataset, signed=signed)
        if table:
            return (
                table.apply(values),
                (0, table.top),
                (table.first, table.first + len(table.entries)),
            )
        centre, width = _number(source, "WindowCenter"), _number(source, "WindowWidth")
        if centre is None or width is None or width <= 0:
            continue
        # pydicom is handed only what is known to be sound. The depth and the rescale set the scale
        # of its output, which decides how halves are rounded, and which must rise.
        window = Dataset()
        window.PhotometricInterpretation = "MONOCHROME2"
        window.WindowCenter, window.WindowWidth = centre, width
        function = str(source.get("VOILUTFunction")).upper()
        if function not in ("SIGMOID", "LINEAR_EXACT"):
            function = "LINEAR" if width >= 1 else "LINEAR_EXACT"
        window.VOILUTFunction = function
        window.BitsStored = dataset.get("BitsStored") or 16
        window.PixelRepresentation = dataset.get("PixelRepresentation") or 0
        if modality.table:
            window.BitsStored, window.PixelRepresentation = modality.table.top.bit_length(), 0
        if modality.rescale:
            window.RescaleSlope, window.RescaleIntercept = (
                abs(modality.rescale[0]),
                modality.rescale[1],
            )
        with np.errstate(over="ignore"):
            ends = pixels.apply_windowing(np.array([-np.inf, np.inf]), window)
            output = pixels.apply_windowing(values, window)
        return output, (float(ends[0]), float(ends[1])), (centre - width / 2, centre + width / 2)
    return None


def _range_without_padding(
    values: NDArray[Any], stored: NDArray[Any], dataset: Dataset
) -> IntensityRange:
    """The lowest and highest value, leaving out what only fills the frame (C.7.5.1.1.2)."""
    prefix = {"float32": "Float", "float64": "DoubleFloat"}.get(stored.dtype.name, "")
    given = [_number(dataset, f"{prefix}PixelPadding{end}") for end in ("Value", "RangeLimit")]
    if given[0] is not None:
        ends = np.array([end for end in given if end is not None])
        if stored.dtype.kind != "f":
            # Writers mix up signed and unsigned here, so the bits are read as the pixels' are.
            ends = ends.astype(np.int64).astype(stored.dtype)
        content = (stored < ends.min()) | (stored > ends.max())
        values = values[content] if content.any() else values
    low, high = extremes_but_strays(values)
    reach = STRAY_REACH * (high - low)
    return max(float(values.min()), low - reach), min(float(values.max()), high + reach)


def _palette_colours(stored: NDArray[Any], dataset: Dataset) -> NDArray[np.uint8]:
    if "RedPaletteColorLookupTableData" not in dataset:  # It comes in segments.
        colours = pixels.apply_color_lut(stored, dataset)
        return to_bytes(colours, (0, np.iinfo(colours.dtype).max))
    descriptor, signed = dataset.RedPaletteColorLookupTableDescriptor, stored.dtype.kind == "i"
    tables = [
        _Table.read(descriptor, content, dataset, signed=signed)
        for colour in ("Red", "Green", "Blue", "Alpha")
        if (content := dataset.get(f"{colour}PaletteColorLookupTableData"))
    ]
    top = max(table.top for table in tables[:3])
    return np.dstack([to_bytes(table.apply(stored), (0, top)) for table in tables])


def _sources(dataset: Dataset, sequence: str) -> list[Dataset]:
    """The dataset, then the items of `sequence` that an enhanced file has for its one frame."""
    groups = [dataset[name][0] for name in FUNCTIONAL_GROUPS if dataset.get(name)]
    return [dataset, *(group[sequence][0] for group in groups if group.get(sequence))]


def _number(source: Dataset, keyword: str) -> float | None:
    """An element's first value, or None if it is absent, empty or not a finite number."""
    try:
        value = source.get(keyword)
        number = float(value[0] if isinstance(value, MultiValue) else value)
    except (TypeError, ValueError):
        return None
    return number if np.isfinite(number) else None
