"""Small image files, written for the tests."""

import io

import numpy as np
import tifffile
from pydicom import Dataset, FileMetaDataset, encaps, uid

from demur.images import decode


def seen(data, intensity_range=None):
    """The whole picture as it is shown, in numbers that can be subtracted."""
    return np.asarray(decode(data).picture(intensity_range).image).astype(int)


def saved(image, kind, **options):
    buffer = io.BytesIO()
    image.save(buffer, kind, **options)
    return buffer.getvalue()


def tiff(array, **options):
    buffer = io.BytesIO()
    usual = {"photometric": "rgb"} if array.ndim == 3 else {}
    tifffile.imwrite(buffer, array, **usual | options)
    return buffer.getvalue()


def netpbm(array, white, text=False):
    number = (2 if text else 5) + (array.ndim == 3)
    header = f"P{number}\n# a comment 1 2\n{array.shape[1]} {array.shape[0]}\n{white}\n".encode()
    if text:
        return header + " ".join(map(str, array.ravel().tolist())).encode() + b"\n"
    return header + array.astype(">u2" if white > 255 else "u1").tobytes()


def item(**elements):
    dataset = Dataset()
    dataset.update(elements)
    return dataset


def dicom(stored, bits=None, syntax=uid.ExplicitVRLittleEndian, **elements):
    dataset = item(SOPClassUID=uid.SecondaryCaptureImageStorage, SOPInstanceUID="2.25.7")
    dataset.file_meta = FileMetaDataset()
    colours = "RGB" if stored.ndim == 3 else "MONOCHROME2"
    dataset.set_pixel_data(
        stored, colours, bits or 8 * stored.itemsize, generate_instance_uid=False
    )
    dataset.file_meta.TransferSyntaxUID = syntax
    if syntax == uid.ExplicitVRBigEndian:
        dataset.PixelData = stored.byteswap().tobytes()
    dataset.update(elements)
    return dataset


def compressed(dataset, syntax, frame, fragments=1):
    dataset.file_meta.TransferSyntaxUID = syntax
    dataset.PixelData = encaps.encapsulate([bytes(frame)], fragments)
    dataset["PixelData"].VR = "OB"
    return dataset


def dicom_bytes(dataset):
    buffer = io.BytesIO()
    dataset.save_as(buffer, enforce_file_format=True)
    return buffer.getvalue()
