"""Seeded damage to good inputs. Each target may accept one or raise a `DemurError`, and no more.

A mutation depends only on its target and number, so any failure can be run again alone.
"""

import base64
import faulthandler
import hashlib
import io
import json
import random
import sys
import time
import zlib
from collections import Counter
from contextlib import contextmanager

import numpy as np
import tifffile
from fastapi.testclient import TestClient
from PIL import Image

from demur.bundles.bundle import Bundle
from demur.core.errors import DemurError
from demur.core.settings import Settings
from demur.http.app import create_app
from demur.images import Preprocessing, read_pixels, read_preview
from demur.models.loading import open_predictor
from demur_training.tasks.reading import open_source
from tests.support.toy import SURE, UNSURE, toy_bundle

HANG_SECONDS = 60
EDGES = [b"\0", b"\xff", b"\x7f\xff\xff\xff", b"\xff\xff\xff\xff", b"\0\0\0\0", b"\x80", b"\1\0"]
MARKS = [b'"', b",", b"\n", b"\r", b"\t", b";", b"../", b"\xef\xbb\xbf", b"\xff\xfe", b"x" * 300]
ODD_VALUES = [None, True, 0, -1, 1, 2, 7, 0.5, 10**6, 2**31, 2**63, 10**30, 1e308, float("nan")]
ODD_VALUES += ["", "x", "\0", "\ud800", "../x", [], [[]], [0], [1, 1], {}, {"": 0}]


def damage_bytes(data, chance):
    data = bytearray(data)
    for _ in range(chance.choice((1, 1, 2, 4))):
        # Headers decide the most, so half of the changes fall near the start.
        at = chance.randrange(min(len(data), chance.choice((200, len(data)))) + 1)
        span = chance.choice((1, 2, 4, 16, 128))
        match chance.randrange(12):
            case 0:
                del data[at:]
            case 1:
                del data[at : at + span]
            case 2:
                data[at:at] = data[at : at + span]
            case 3:
                data[at:at] = chance.choice(MARKS)
            case 4 | 5 | 6:
                edge = chance.choice(EDGES)
                data[at : at + len(edge)] = edge
            case _:
                data[at : at + 1] = chance.randbytes(1)
    return bytes(data)


def damage_json(value, chance):
    if not (value and isinstance(value, dict | list)) or chance.random() < 0.08:
        return chance.choice(ODD_VALUES)
    value = value.copy()
    place = chance.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if chance.random() < 0.1:
        del value[place]
    else:
        value[place] = damage_json(value[place], chance)
    return value


def _good_images():
    import pillow_heif
    from pydicom.dataset import Dataset, FileMetaDataset
    from pydicom.uid import ExplicitVRLittleEndian, SecondaryCaptureImageStorage

    pixels = np.random.default_rng(0).integers(0, 256, (18, 24, 3), np.uint8)
    picture, deep, exif = Image.fromarray(pixels), pixels.astype(np.uint16) * 16, Image.Exif()
    exif[274] = 6
    dicom = Dataset()
    dicom.file_meta = FileMetaDataset()
    dicom.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
    dicom.set_pixel_data(deep[..., 0], "MONOCHROME2", 12, generate_instance_uid=False)
    dicom.SOPClassUID, dicom.SOPInstanceUID = SecondaryCaptureImageStorage, "1.2.3"
    dicom.WindowCenter, dicom.WindowWidth, dicom.RescaleSlope, dicom.RescaleIntercept = 9, 900, 1, 0
    writers = [
        lambda file: picture.save(file, "JPEG", exif=exif),
        lambda file: picture.convert("CMYK").save(file, "JPEG", progressive=True),
        lambda file: picture.convert("RGBA").save(file, "PNG", exif=exif),
        lambda file: picture.convert("P").save(file, "PNG", transparency=3),
        lambda file: Image.fromarray(deep[..., 0]).save(file, "PNG"),
        lambda file: picture.save(file, "TIFF", compression="tiff_lzw"),
        lambda file: tifffile.imwrite(file, deep, compression="zlib", tile=(16, 16)),
        lambda file: tifffile.imwrite(file, deep[..., 0].astype(np.float32)),
        *(
            lambda file, kind=kind: picture.save(file, kind)
            for kind in ("WEBP", "AVIF", "BMP", "GIF")
        ),
        lambda file: pillow_heif.from_pillow(picture).save(file),
        lambda file: dicom.save_as(file, enforce_file_format=True),
    ]
    for write in writers:
        write(buffer := io.BytesIO())
        yield buffer.getvalue()


def _with_right_checksums(png):
    """Or nearly every change to a PNG would stop at its first check."""
    png, start = bytearray(png), 8
    while (end := start + 8 + int.from_bytes(png[start : start + 4])) + 4 <= len(png):
        png[end : end + 4] = zlib.crc32(png[start + 4 : end]).to_bytes(4)
        start = end + 4
    return bytes(png)


@contextmanager
def images(folder):
    good, preprocessing = list(_good_images()), Preprocessing(width=8, height=8)

    def attempt(chance):
        image = damage_bytes(chance.choice(good), chance)
        image = _with_right_checksums(image) if image.startswith(b"\x89PNG") else image
        assert read_pixels(image, preprocessing).shape == (8, 8, 3)
        read_preview(image, 64)

    yield attempt


@contextmanager
def bundles(folder):
    from demur.runtime.draws.reference import probe, reference_file
    from demur.runtime.familiarity import Familiarity, FeatureGroup

    bundle, settings = toy_bundle(folder / "colours"), Settings(device="cpu", threads=1)
    batch = open_predictor(bundle, settings).source.begin(probe(bundle))
    good = {file.name: file.read_bytes() for file in sorted(bundle.folder.iterdir())}
    good["reference.npy"] = reference_file(batch.draw(np.arange(1), 0, 4)[0])
    group = FeatureGroup(np.zeros(3, np.float32), np.eye(3, dtype=np.float32))
    good["familiarity.npz"] = Familiarity((group,), 1).to_bytes()
    hashed = ("trunk.onnx", "head.onnx", "reference.npy", "familiarity.npz")

    def attempt(chance):
        files, name = (
            dict(good),
            chance.choice((*hashed, *("manifest.json", "thresholds.json") * 2)),
        )
        if name in hashed:
            files[name] = damage_bytes(files[name], chance)
        # Hashes are put right and thresholds left out, so that the damage reaches what reads it.
        hashes = {each: hashlib.sha256(files[each]).hexdigest() for each in hashed}
        files["manifest.json"] = json.dumps(
            json.loads(good["manifest.json"]) | {"files": hashes}
        ).encode()
        if name != "thresholds.json":
            del files["thresholds.json"]
        if name not in hashed and chance.random() < 0.8:
            files[name] = json.dumps(damage_json(json.loads(files[name]), chance)).encode()
        elif name not in hashed:
            files[name] = damage_bytes(files[name], chance)
        (bundle.folder / "thresholds.json").unlink(missing_ok=True)
        for each, content in files.items():
            (bundle.folder / each).write_bytes(content)
        open_predictor(Bundle.open(bundle.folder), settings).predict(UNSURE).model_dump_json()

    yield attempt


@contextmanager
def label_files(folder):
    rows = [("path", "label", "group", "split")]
    for index in range(6):
        (folder / f"é{index}.png").write_bytes(SURE)
        rows.append((f"é{index}.png", f'"class {index % 2}"', f"lot{index}", "train"))
    good = [
        "\r\n".join(separator.join(row) for row in rows).encode(encoding)
        for separator, encoding in ((",", "utf-8"), (";", "cp1252"), ("\t", "utf-16"))
    ]

    def attempt(chance):
        (folder / "labels.csv").write_bytes(damage_bytes(chance.choice(good), chance))
        assert len(open_source(folder / "labels.csv")) > 0

    yield attempt


@contextmanager
def inference_bodies(folder):
    framed = len(UNSURE).to_bytes(4, "little") + UNSURE
    tensors = [
        ({"datatype": "BYTES", "shape": [1], "data": [base64.b64encode(UNSURE).decode()]}, b""),
        ({"datatype": "UINT8", "shape": [1, 1, 2, 3], "data": [[[[9] * 3] * 2]]}, b""),
        ({"datatype": "BYTES", "shape": [2, 1]}, framed * 2),
        ({"datatype": "UINT8", "shape": [2, 2, 3]}, bytes(12)),
    ]
    settings = Settings(model_store=toy_bundle(folder / "colours").folder, data_dir=folder)

    def attempt(chance):
        tensor, binary = chance.choice(tensors)
        sized = {"parameters": {"binary_data_size": len(binary)}} if binary else {}
        message = {
            "id": "1",
            "inputs": [{"name": "image", **tensor, **sized}],
            "outputs": [{"name": "label", "parameters": {"binary_data": True}}, {"name": "refer"}],
            "parameters": {"policy": "risk-2", "samples": 5, "group": "a", "reference": "b"},
        }
        whole = chance.random() < 0.4
        text = json.dumps(message if whole else damage_json(message, chance)).encode()
        body = damage_bytes(text + binary, chance) if whole else text + binary
        headers = {"Inference-Header-Content-Length": str(len(text))} if binary else {}
        reply = client.post("/v2/models/colours/infer", content=body, headers=headers)
        assert reply.status_code < 500, reply.text
        if reply.status_code != 200:
            raise DemurError(reply.json()["error"])

    with TestClient(create_app(settings), base_url="http://127.0.0.1") as client:
        yield attempt


TARGETS = {each.__name__: each for each in (images, bundles, label_files, inference_bodies)}


def run(target, numbers, folder):
    """Counts of accepted and refused inputs, the crashes by number, and the longest time taken."""
    counts, crashes, slowest = Counter(), {}, 0
    with TARGETS[target](folder) as attempt:
        for number in numbers:
            # Unlike a signal, this ends a hang inside a decoder too.
            faulthandler.dump_traceback_later(HANG_SECONDS, exit=True, file=sys.__stderr__)
            started = time.perf_counter()
            try:
                attempt(random.Random(f"{target} {number}"))
                counts["accepted"] += 1
            except DemurError:
                counts["refused"] += 1
            except Exception as error:
                crashes[number] = f"{type(error).__name__}: {str(error)[:200]}"
            finally:
                faulthandler.cancel_dump_traceback_later()
            slowest = max(slowest, time.perf_counter() - started)
    return counts, crashes, slowest
