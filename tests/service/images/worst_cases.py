"""Peak memory of reading the most demanding files of each format, beside what is reserved.

Usage, on Linux: python -m tests.service.images.worst_cases MEGAPIXELS [PART OF A NAME ...]
"""

import io
import re
import struct
import subprocess
import sys
import tempfile
import zlib
from pathlib import Path

import imagecodecs
import numpy as np
import pillow_heif
from PIL import Image, ImageCms
from pydicom import uid

from demur.images import ImageLimits, Preprocessing, read_pixels
from demur.images.limits import LONGEST_SIDE
from tests.service.images.files import compressed, dicom, dicom_bytes, item, netpbm, saved, tiff

EXIF = Image.Exif()
EXIF[0x0112] = 7  # Takes three copies to undo.
SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
TURNED = {"exif": EXIF.tobytes(), "icc_profile": SRGB}
TURNED_TIFF = {"extratags": [(0x0112, "H", 1, 7)], "iccprofile": SRGB, "compression": "zlib"}
WINDOW = {"WindowCenter": 100, "WindowWidth": 900, "RescaleSlope": 2, "RescaleIntercept": -9}


def values(shape, channels=None, dtype=np.uint8):
    """A pattern that compresses well, so that the file's own size explains nothing."""
    full = (*shape, channels) if channels else shape
    return np.resize(np.arange(1, 241).astype(dtype), full)


def picture(shape, mode):
    return Image.fromarray(values(shape, 4)).convert(mode)


def interlaced_png(shape, depth):
    height, width = shape
    passes = [(0, 0, 8, 8), (4, 0, 8, 8), (0, 4, 4, 8), (2, 0, 4, 4), (0, 2, 2, 4), (1, 0, 2, 2)]
    rows = b"".join(
        (b"\0" + b"\1\2\3\4" * (depth // 8) * len(range(x, width, dx))) * len(range(y, height, dy))
        for x, y, dx, dy in [*passes, (0, 1, 1, 2)]
        if x < width
    )
    chunks = [
        b"IHDR" + struct.pack(">II5B", width, height, depth, 6, 0, 0, 1),
        b"eXIf" + EXIF.tobytes()[6:],
        b"iCCPa\0\0" + zlib.compress(SRGB),
        b"IDAT" + zlib.compress(rows, 1),
        b"IEND",
    ]
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        (len(chunk) - 4).to_bytes(4) + chunk + zlib.crc32(chunk).to_bytes(4) for chunk in chunks
    )


def jpeg(shape, mode, **options):
    return saved(picture(shape, mode), "JPEG", subsampling=0, quality=5, **TURNED | options)


def heic(shape, mode, dtype):
    buffer, content = io.BytesIO(), values(shape, 4, dtype).tobytes()
    image = pillow_heif.from_bytes(mode, shape[::-1], content)
    image.save(buffer, chroma=444, enc_params={"preset": "ultrafast"}, **TURNED)
    return buffer.getvalue()


def one_tile(shape):
    return tuple(-(-side // 16) * 16 for side in shape)


def deep_tiff(shape, channels, dtype, **options):
    return tiff(
        values(shape, channels, dtype), **TURNED_TIFF | {"rowsperstrip": shape[0]} | options
    )


def dicom_in(syntax, encode, stored, **elements):
    return dicom_bytes(compressed(dicom(stored, **elements), syntax, encode(stored)))


def voi_table(shape):
    lookup = item()
    lookup.add_new("LUTDescriptor", "US", [256, 0, 8])
    lookup.add_new("LUTData", "US", list(range(256)))
    return dicom_bytes(dicom(values(shape, None, "u2"), VOILUTSequence=[lookup], **WINDOW))


# Formats whose own limit on a side is above Demur's, so that they are also tried thin and wide.
ANY_SHAPE = {
    "PNG 1 bit": lambda s: saved(picture(s, "1"), "PNG", **TURNED),
    "PNG grey alpha": lambda s: saved(picture(s, "LA"), "PNG", **TURNED),
    "PNG palette alpha": lambda s: saved(
        picture(s, "L").convert("P"), "PNG", transparency=3, **TURNED
    ),
    "PNG colour key": lambda s: saved(picture(s, "RGB"), "PNG", transparency=(1, 2, 3), **TURNED),
    "PNG interlaced alpha": lambda s: interlaced_png(s, 8),
    "PNG 16 interlaced alpha": lambda s: interlaced_png(s, 16),
    "PNG 16 grey key": lambda s: saved(
        Image.fromarray(values(s, None, "u2")), "PNG", transparency=3, **TURNED
    ),
    "BMP alpha": lambda s: saved(picture(s, "RGBA"), "BMP"),
    "PPM": lambda s: netpbm(values(s, 3), 255),
    "PPM 16": lambda s: netpbm(values(s, 3), 1023),
    "PPM text": lambda s: netpbm(values(s, 3) // 25, 9, text=True),
    "PBM": lambda s: saved(picture(s, "1"), "PPM"),
    "TIFF alpha one strip": lambda s: deep_tiff(s, 4, "u1", extrasamples=[1]),
    "TIFF planar alpha": lambda s: tiff(
        values((4, *s)), planarconfig="separate", extrasamples=[1], **TURNED_TIFF
    ),
    "TIFF CMYK": lambda s: deep_tiff(s, 4, "u1", photometric="separated"),
    "TIFF a strip a row": lambda s: deep_tiff(s, 3, "u1", rowsperstrip=1, compression=None),
    "TIFF 16 a strip a row": lambda s: deep_tiff(s, None, "u2", rowsperstrip=1, compression=None),
    "TIFF 16 grey": lambda s: deep_tiff(s, None, "u2"),
    "TIFF 16 alpha": lambda s: deep_tiff(s, 4, "u2", extrasamples=[1]),
    "TIFF 64 grey": lambda s: deep_tiff(s, None, "f8", predictor=True),
    "TIFF 64 alpha": lambda s: deep_tiff(s, 4, "f8", extrasamples=[1], predictor=True),
}
SQUARE = {
    "TIFF one tile": lambda s: deep_tiff(s, 4, "u1", extrasamples=[2], tile=one_tile(s)),
    "TIFF 64 one tile": lambda s: deep_tiff(s, 4, "f8", extrasamples=[2], tile=one_tile(s)),
    "TIFF tile past the image": lambda s: deep_tiff((8, 8), 3, "u2", tile=one_tile(s)),
    "TIFF 16 small tiles": lambda s: deep_tiff(s, None, "u2", tile=(16, 16)),
    "TIFF YCbCr": lambda s: saved(
        picture(s, "RGB").convert("YCbCr"), "TIFF", compression="tiff_lzw", strip_size=2**30
    ),
    "JPEG": lambda s: jpeg(s, "RGB"),
    "JPEG CMYK progressive": lambda s: jpeg(s, "CMYK", progressive=True),
    "JPEG progressive no end": lambda s: jpeg(s, "CMYK", progressive=True)[:-2],
    "JPEG lossless": lambda s: imagecodecs.jpeg8_encode(values(s, 3), lossless=True),
    "GIF transparent": lambda s: saved(
        picture(s, "L").convert("P"), "GIF", transparency=3, disposal=3
    ),
    "WebP alpha": lambda s: saved(picture(s, "RGBA"), "WEBP", method=0, **TURNED),
    "WebP lossless": lambda s: saved(
        picture(s, "RGBA"), "WEBP", lossless=True, method=0, quality=0, **TURNED
    ),
    "AVIF alpha": lambda s: saved(
        picture(s, "RGBA"), "AVIF", speed=10, subsampling="4:4:4", **TURNED
    ),
    "AVIF 12 alpha": lambda s: imagecodecs.avif_encode(
        values(s, 4, "u2"), 20, speed=10, bitspersample=12, pixelformat="444"
    ),
    "HEIC alpha": lambda s: heic(s, "RGBA", "u1"),
    "HEIC 10 alpha": lambda s: heic(s, "RGBA;16", "u2"),
    "DICOM window": lambda s: dicom_bytes(dicom(values(s, None, "u2"), **WINDOW)),
    "DICOM RLE too long": lambda s: dicom_bytes(
        compressed(
            dicom(values((8, 8))),
            uid.RLELossless,
            struct.pack("<II56x", 1, 64) + b"\x81\7" * (s[0] * s[1] // 4),
        )
    ),
    "DICOM table": voi_table,
    "DICOM deflated": lambda s: dicom_bytes(
        dicom(values(s, 3, "u2"), None, uid.DeflatedExplicitVRLittleEndian)
    ),
    "DICOM JPEG YBR": lambda s: dicom_in(
        uid.JPEGBaseline8Bit,
        lambda a: imagecodecs.jpeg8_encode(a, 5),
        values(s, 3),
        PhotometricInterpretation="YBR_FULL_422",
    ),
    "DICOM JPEG-LS window": lambda s: dicom_in(
        uid.JPEGLSLossless, imagecodecs.jpegls_encode, values(s, None, "u2") // 999, **WINDOW
    ),
    "DICOM JPEG 2000 colour": lambda s: dicom_in(
        uid.JPEG2000Lossless, imagecodecs.jpeg2k_encode, values(s, 3, "u2") // 999
    ),
}


def cases(megapixels, parts=("",)):
    """Each name that holds one of `parts`, with its file."""
    count = int(megapixels * 1e6)
    square, thin = (int(count**0.5),) * 2, (LONGEST_SIDE, max(1, count // LONGEST_SIDE))
    for writers, shapes in (
        (ANY_SHAPE, {"square": square, "thin": thin, "wide": thin[::-1]}),
        (SQUARE, {"square": square}),
    ):
        for kind, write in writers.items():
            for form, shape in shapes.items():
                if any(part in f"{kind}, {form}" for part in parts):
                    yield f"{kind}, {form}", write(shape)


def measure(data):
    """The bytes used at the peak and those reserved, in a process with no freed memory to reuse."""
    command = [sys.executable, "-m", "tests.service.images.worst_cases", "--read"]
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(data)
        output = subprocess.check_output([*command, file.name], cwd=Path(__file__).parents[3])
    return tuple(map(int, output.split()))


def _read(file):
    def memory(field):
        return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    data, reserved = Path(file).read_bytes(), []
    limits = ImageLimits(megabytes=1e4, reserve=reserved.append)
    Path("/proc/self/clear_refs").write_text("5")  # Forgets the peak so far.
    before = memory("VmRSS")
    read_pixels(data, Preprocessing(width=512, height=512, resize="stretch"), limits)
    print(memory("VmHWM") - before, max(reserved))


if __name__ == "__main__":
    if sys.argv[1] == "--read":
        _read(sys.argv[2])
    else:
        for name, data in cases(float(sys.argv[1]), sys.argv[2:] or [""]):
            used, reserved = measure(data)
            print(
                f"{name:36}{used / 1e6:6.0f} of {reserved / 1e6:4.0f} MB {used / reserved:5.0%}",
                flush=True,
            )
