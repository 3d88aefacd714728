import gzip
import hashlib
import io
import os
import pickle
import shutil
import struct
import tarfile
import threading
import zipfile
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
import tifffile
from PIL import Image

from demur.core.errors import DataError
from demur.images import Preprocessing
from demur_training.data import Split, arrays, load_dataset
from demur_training.data.survey import choose_preprocessing
from demur_training.tasks.reading import open_source
from tests.support.data import write_colours

RANDOM = np.random.default_rng(0)
IMAGES = RANDOM.integers(256, size=(12, 32, 32, 3), dtype=np.uint8)
LABELS = np.arange(12) % 10
BATCHES = [*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"]


def load(path, **options):
    source = open_source(path)
    return load_dataset(source, choose_preprocessing(source), **options)


def content(dataset):
    names = [dataset.source.classes[label] for label in dataset.labels]
    return sorted(zip(names, dataset.fingerprints.tolist(), strict=True))


def write_cifar(folder, python=False):
    folder.mkdir(parents=True)
    planes = IMAGES.transpose(0, 3, 1, 2).reshape(6, 2, -1)
    for name, rows, labels in zip(BATCHES, planes, LABELS.reshape(6, 2), strict=True):
        if python:
            batch = {"data": rows, "labels": labels.tolist(), "filenames": ["a", "b"]}
            (folder / name).write_bytes(pickle.dumps(batch, protocol=2))
        else:
            records = np.column_stack([labels.astype(np.uint8), rows])
            (folder / f"{name}.bin").write_bytes(records.tobytes())
    with tarfile.open(folder.parent / "cifar.tar.gz", "w:gz") as archive:
        archive.add(folder, folder.name)
    return folder


@pytest.mark.parametrize("layout", ["bin", "py"])
def test_cifar_packed_or_unpacked(tmp_path, layout):
    folder = write_cifar(tmp_path / f"cifar-10-batches-{layout}", python=layout == "py")
    for path in (folder, tmp_path, tmp_path / "cifar.tar.gz"):
        dataset = load(path)
        assert np.array_equal(dataset.pixels, IMAGES)
        assert np.array_equal(dataset.labels, LABELS)
        assert dataset.given_splits.tolist() == [Split.TRAINING] * 10 + [Split.TEST] * 2


def test_damaged_cifar_is_named(tmp_path):
    folder = write_cifar(tmp_path / "cifar")
    os.truncate(folder / "data_batch_2.bin", 4000)
    with pytest.raises(DataError, match=r"data_batch_2\.bin is truncated"):
        open_source(folder)
    (folder / "data_batch_2.bin").unlink()
    with pytest.raises(DataError, match="lacks data_batch_2"):
        open_source(folder)
    os.truncate(tmp_path / "cifar.tar.gz", 9000)
    with pytest.raises(DataError, match="damaged or truncated"):
        open_source(tmp_path / "cifar.tar.gz")


def test_a_pickle_cannot_run_code(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "sprung"),)

    (tmp_path / "test_batch").write_bytes(pickle.dumps({"data": Trap()}))
    with pytest.raises(DataError, match="mkdir, which is not allowed"):
        open_source(tmp_path)
    assert not (tmp_path / "sprung").exists()


def test_the_download_is_checked_and_cached(tmp_path, monkeypatch):
    site = write_cifar(tmp_path / "site" / "cifar").parent
    handler = partial(SimpleHTTPRequestHandler, directory=site)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            monkeypatch.setenv("DEMUR_CIFAR10_URL", f"http://127.0.0.1:{server.server_port}/gone")
            with pytest.raises(DataError, match="404"):
                open_source("cifar10")
            url = f"http://127.0.0.1:{server.server_port}/cifar.tar.gz"
            monkeypatch.setenv("DEMUR_CIFAR10_URL", url)
            with pytest.raises(DataError, match="c32a1d4ab5d03f1284b67883e8d87530"):
                open_source("cifar10")
            assert list((tmp_path / "cache" / "demur").iterdir()) == []
            md5 = hashlib.md5((site / "cifar.tar.gz").read_bytes()).hexdigest()
            monkeypatch.setattr(arrays, "CIFAR10_MD5", md5)
            assert len(open_source("cifar10")) == 12
        finally:
            server.shutdown()
    assert len(open_source("cifar10")) == 12


@pytest.mark.parametrize("pack", [gzip.compress, bytes])
def test_idx(tmp_path, pack):
    for prefix, rows in (("train", slice(8)), ("t10k", slice(8, 12))):
        for kind, array in (("images", IMAGES[rows, ..., 0]), ("labels", LABELS[rows])):
            header = struct.pack(f">{array.ndim + 1}I", 0x800 + array.ndim, *array.shape)
            path = tmp_path / f"{prefix}-{kind}-idx{array.ndim}-ubyte.gz"
            path.write_bytes(pack(header + array.astype(np.uint8).tobytes()))
    dataset = load(tmp_path)
    assert np.array_equal(dataset.pixels, IMAGES[..., :1])
    assert np.array_equal(dataset.labels, LABELS)
    assert not dataset.source.can_flip
    os.truncate(path, 11)
    with pytest.raises(DataError, match="t10k-labels"):
        open_source(tmp_path)


def test_medmnist(tmp_path):
    parts = {}
    for index, name in enumerate(("train", "val", "test")):
        rows = slice(4 * index, 4 * index + 4)
        parts |= {f"{name}_images": IMAGES[rows], f"{name}_labels": LABELS[rows, None] % 2}
    np.savez_compressed(tmp_path / "set.npz", **parts)
    dataset = load(tmp_path / "set.npz")
    assert np.array_equal(dataset.pixels, IMAGES)
    assert dataset.given_splits[::4].tolist() == [Split.TRAINING, Split.VALIDATION, Split.TEST]
    assert dataset.source.with_classes(["well", "ill"]).classes == ("well", "ill")
    np.savez(tmp_path / "set.npz", **parts | {"val_labels": np.ones((4, 14))})
    with pytest.raises(DataError, match="one class number"):
        open_source(tmp_path / "set.npz")


def test_a_zip_with_a_wrapper_and_clutter_equals_the_clean_folder(tmp_path):
    clean = write_colours(tmp_path / "clean", 9, classes=("Café", "train", "truck"))
    messy = shutil.copytree(clean, tmp_path / "messy" / "wrapper").parent
    (messy / "wrapper" / "Café").rename(messy / "wrapper" / "Cafe\u0301")
    for name in (".DS_Store", "wrapper/train/Thumbs.db", "__MACOSX/a/b.png", "wrapper/README.md"):
        (messy / name).parent.mkdir(exist_ok=True, parents=True)
        (messy / name).write_bytes(b"junk")
    archive = shutil.make_archive(tmp_path / "set", "zip", messy)
    assert content(load(archive)) == content(load(messy)) == content(load(clean))


def test_zip_names_from_macos_and_windows(tmp_path):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("caf??/a.png", b"")
        archive.writestr("tea\\b.png", b"")
    (tmp_path / "set.zip").write_bytes(buffer.getvalue().replace(b"caf??", "café".encode()))
    assert open_source(tmp_path / "set.zip").classes == ("café", "tea")


@pytest.mark.parametrize("names", [("train", "val", "test"), ("Training", "valid", "Test_Set")])
def test_split_folders(tmp_path, names):
    for seed, name in enumerate(names):
        write_colours(tmp_path / name, 3 * (seed + 1), seed)
    assert np.bincount(open_source(tmp_path).given_splits).tolist() == [3, 6, 0, 9]
    write_colours(tmp_path / "extra", 3)
    with pytest.raises(DataError, match="but 'extra' does not"):
        open_source(tmp_path)


def test_unusable_files_are_listed_together_and_skipped_only_on_request(tmp_path):
    clean = content(load(write_colours(tmp_path, 6)))
    (tmp_path / "red" / "empty.png").touch()
    (tmp_path / "blue" / "text.jpg").write_text("no")
    shutil.copy(tmp_path / "red" / "0-0.png", tmp_path / "loose.png")
    with pytest.raises(
        DataError, match=r"(?s)loose\.png.*text\.jpg.*empty\.png.*--skip-unreadable"
    ):
        load(tmp_path)
    assert content(load(tmp_path, skip_unreadable=True)) == clean


def test_the_survey_finds_size_colour_shape_and_depth(tmp_path):
    for index, top in enumerate((300, 4000)):
        (tmp_path / str(index)).mkdir()
        tifffile.imwrite(
            tmp_path / f"{index}/a.tif", RANDOM.integers(top, size=(90, 200), dtype="u2")
        )
    assert choose_preprocessing(open_source(tmp_path)) == Preprocessing(
        width=64, height=64, colour="grey", resize="stretch", intensity_range=(0, 4095)
    )
    Image.fromarray(IMAGES[0]).save(tmp_path / "0/b.png")
    form = choose_preprocessing(open_source(tmp_path), size=224)
    assert (form.shape, form.resize) == ((224, 224, 3), "pad")
