"""Demur's pixels against those of transformers' own processors."""

import io

import numpy as np
import pytest
import torch
import transformers
from PIL import Image, ImageCms

from demur.images import read_pixels
from demur_training.make.training.choice import make_plan
from demur_training.networks.pretrained import Backbone, own_preprocessing
from demur_training.networks.processors import read_processor
from demur_training.options import TrainOptions

SQUARE = {"height": 32, "width": 32}
PROCESSORS = {
    "stretched": ("ViT", {"size": {"height": 24, "width": 40}}),
    "stretched and cropped": ("DeiT", {"size": {"height": 37, "width": 37}, "crop_size": SQUARE}),
    "shorter side": ("Bit", {"size": {"shortest_edge": 37}, "crop_size": SQUARE, "resample": 1}),
    "crop_pct": ("ConvNext", {"size": {"shortest_edge": 32}, "crop_pct": 0.9}),
    "crop_pct ignored": ("ConvNext", {"size": {"shortest_edge": 384}}),
    "fixed enlargement": ("Levit", {"size": {"shortest_edge": 32}, "crop_size": SQUARE}),
    "padded, blue first": ("MobileViT", {"size": {"shortest_edge": 27}, "crop_size": SQUARE}),
    "divided twice": ("EfficientNet", {"size": SQUARE, "rescale_offset": True, "resample": 0}),
    "not rescaled": ("ViT", {"size": SQUARE, "do_rescale": False, "do_normalize": False}),
}


def processor_of(family, **options):
    return getattr(transformers, f"{family}ImageProcessorPil")(**options)


def noise(width, height):
    rng = np.random.default_rng(width)
    return Image.fromarray(rng.integers(256, size=(height, width, 3), dtype=np.uint8))


def assert_same_values(image, processor):
    found = read_processor(processor)
    pixels = read_pixels(image, found.preprocessing)[..., :: -1 if found.colours.bgr else 1]
    opened = Image.open(io.BytesIO(image)) if isinstance(image, bytes) else image
    theirs = processor(opened)["pixel_values"][0].transpose(1, 2, 0)
    ours = (pixels / 255 - found.colours.mean) / found.colours.std
    assert (np.abs(ours - theirs) * found.colours.std).max() < 0.01 / 255


@pytest.mark.parametrize(("family", "options"), PROCESSORS.values(), ids=PROCESSORS)
def test_pictures_of_any_size_get_the_processors_own_values(family, options):
    for size in [*np.random.default_rng(1).integers(12, 200, (5, 2)).tolist(), (32, 32)]:
        assert_same_values(noise(*size), processor_of(family, **options))


def test_a_large_jpeg_is_decoded_whole_and_its_colour_profile_ignored():
    profile = bytearray(ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes())
    red, blue = profile.index(b"rXYZ"), profile.index(b"bXYZ")
    profile[red], profile[blue] = ord("b"), ord("r")
    file = io.BytesIO()
    noise(60, 40).resize((901, 603)).save(file, "JPEG", icc_profile=bytes(profile))
    assert_same_values(file.getvalue(), processor_of("ViT", size=SQUARE))


def test_a_grey_model_takes_one_channel():
    processor = processor_of("ViT", size=SQUARE, image_mean=[0.4], image_std=[0.2])
    assert read_processor(processor).preprocessing.colour == "grey"
    assert_same_values(noise(50, 41).convert("L"), processor)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("Perceiver", {}),
        ("ViT", {"do_resize": False}),
        ("Bit", {"size": {"shortest_edge": 32}, "do_center_crop": False}),
    ],
)
def test_a_processor_that_cannot_be_followed_is_not_guessed_at(family, options):
    assert read_processor(processor_of(family, **options)) is None


@pytest.fixture
def backbone(tmp_path):
    torch.manual_seed(0)
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16], depths=[1])
    model = transformers.ResNetModel(config).eval()
    model.save_pretrained(tmp_path)
    return model, str(tmp_path)


def test_a_backbone_in_training_sees_what_its_processor_would_give_it(backbone):
    model, folder = backbone
    processor = processor_of("MobileViT", size={"shortest_edge": 36}, crop_size=SQUARE)
    processor.save_pretrained(folder)
    image = noise(70, 51)
    pixels = torch.tensor(read_pixels(image, own_preprocessing(f"hf:{folder}", None))).permute(
        2, 0, 1
    )
    expected = model(**processor(image, return_tensors="pt")).pooler_output.flatten(1)
    torch.testing.assert_close(Backbone(folder).eval()(pixels[None] / 255), expected)
    smaller = own_preprocessing(f"hf:{folder}", 16)
    assert (smaller.width, smaller.scaling.width, smaller.resize) == (16, 18, "crop")


def test_a_backbone_whose_processor_cannot_be_followed_keeps_its_mean(backbone):
    _, folder = backbone
    assert own_preprocessing(f"hf:{folder}", None) is None
    processor_of("Perceiver", image_mean=[0.25] * 3).save_pretrained(folder)
    assert own_preprocessing(f"hf:{folder}", None) is None
    assert Backbone(folder).normalise.mean.flatten().tolist() == [0.25] * 3


@pytest.mark.parametrize(("resize", "side"), [(None, 32), ("pad", 224)])
def test_training_follows_the_processor_unless_told_how_to_resize(backbone, tmp_path, resize, side):
    _, folder = backbone
    processor_of("ConvNext", size={"shortest_edge": 32}).save_pretrained(folder)
    for index in range(40):
        (place := tmp_path / "data" / "ab"[index % 2]).mkdir(parents=True, exist_ok=True)
        noise(20 + index, 30).save(place / f"{index}.png")
    options = TrainOptions(str(tmp_path / "data"), tmp_path / "out", f"hf:{folder}", resize=resize)
    plan = make_plan(options)
    assert plan.images.dataset.pixels.shape[1:] == (side, side, 3)
    assert (plan.images.preprocessing == own_preprocessing(f"hf:{folder}", None)) is (
        resize is None
    )
    assert ("--resize" in plan.command) is (resize is not None)
