import hashlib

import numpy as np
import pytest
from PIL import Image

from demur.images import Preprocessing, read_pixels
from demur_training.data import load_dataset
from demur_training.tasks.reading import open_source
from tests.support.data import write_digits

FORM = Preprocessing(width=32, height=32, resize="pad")


def scene(seed):
    cells = np.random.default_rng(seed).integers(256, size=(5, 7, 3), dtype=np.uint8)
    return Image.fromarray(cells).resize((91, 64), Image.Resampling.BICUBIC)


def save(image, path, **options):
    path.parent.mkdir(exist_ok=True)
    image.save(path, **options)


def test_flipped_turned_resized_and_resaved_copies_stay_in_one_split(tmp_path):
    for seed in range(42):
        image, folder = scene(seed), tmp_path / "ab"[seed % 2]
        save(image, folder / f"{seed}-0.png")
        save(image.transpose(seed % 7), folder / f"{seed}-1.jpg", quality=70)
        save(image.resize((68, 48)), folder / f"{seed}-2.webp", quality=90)
    dataset = load_dataset(open_source(tmp_path), FORM)
    origins = [dataset.name(row).partition("-")[0] for row in range(len(dataset))]
    assert len(set(dataset.fingerprints)) == 126
    assert len(set(dataset.clusters)) == len(set(zip(origins, dataset.clusters, strict=True))) == 42
    assert len(set(zip(origins, dataset.split(seed=0), strict=True))) == 42


def test_shots_of_one_fixed_scene_stay_apart_but_their_copies_are_found(tmp_path):
    generator, part = np.random.default_rng(0), np.asarray(scene(0))
    for shot in range(60):
        pixels = (part + generator.normal(0, 4, part.shape)).clip(0, 255).astype(np.uint8)
        pixels[shot : shot + 3, 20:40] //= 1 + shot % 2
        save(Image.fromarray(pixels), tmp_path / ("good", "scratched")[shot % 2] / f"{shot}.png")
    save(Image.fromarray(pixels[:, ::-1]), tmp_path / "scratched" / "mirrored.png")
    assert len(set(load_dataset(open_source(tmp_path), FORM).clusters)) == 60


def test_real_digits_are_seldom_taken_for_copies(tmp_path):
    dataset = load_dataset(open_source(write_digits(tmp_path)), Preprocessing(width=8, height=8))
    assert len(set(dataset.clusters)) >= 0.995 * len(dataset)


def test_one_picture_in_two_classes_names_both_files(tmp_path, capsys):
    for seed in range(4):
        save(scene(seed % 3), tmp_path / "ab"[seed % 2] / f"{seed}.png")
    load_dataset(open_source(tmp_path), FORM)
    assert "a/0.png (a) and b/3.png (b)" in capsys.readouterr().err


@pytest.mark.parametrize("form", [FORM, Preprocessing(width=8, height=9, colour="grey")])
def test_a_fingerprint_is_the_hash_of_what_serving_reads(tmp_path, form):
    """Bundles store these, so they can never change."""
    files = [tmp_path / "a/1.jpg", tmp_path / "b/2.png"]
    for seed, file in enumerate(files):
        save(scene(seed).resize((700, 500)), file)
    digests = [hashlib.blake2b(read_pixels(f, form).tobytes(), digest_size=8) for f in files]
    expected = [int.from_bytes(digest.digest(), "little") for digest in digests]
    assert load_dataset(open_source(tmp_path), form).fingerprints.tolist() == expected


@pytest.mark.parametrize(("step", "clusters"), [(0, 30), (1, 90)])
def test_copies_tie_their_groups_unless_they_would_chain_them_all(step, clusters, tmp_path, capsys):
    """Each picture is in three groups. With a step, each group also shares one with the next."""
    lines = ["file,label,patient"]
    for group in range(90):
        for view in range(2):
            seed = 100 * view + (group + step * view) % 90 // 3
            name = f"{group}-{view}.png"
            save(scene(seed).transpose(group % 3), tmp_path / name)
            lines.append(f"{name},{'ab'[view]},p{group}")
    (tmp_path / "labels.csv").write_text("\n".join(lines))
    dataset = load_dataset(open_source(tmp_path / "labels.csv"), FORM)
    assert len(set(dataset.clusters)) == clusters
    assert ("scene that recurs" in capsys.readouterr().err) == bool(step)
