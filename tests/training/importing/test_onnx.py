"""However a classifier was exported, its bundle gives the classifier's own answers."""

import pickle
import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from scipy import special

import demur
from demur.models.loading import with_noise_rate
from tests.support import data, exported
from tests.support.exported import write_onnx

PIXELS = np.random.default_rng(1).integers(256, size=(7, 1, 1, 3)) * np.ones((8, 8, 1))
PIXELS = (PIXELS * np.random.default_rng(2).random(PIXELS.shape)).astype(np.uint8)
IMAGENET = ("--mean", "0.485,0.456,0.406", "--std", "[0.229, 0.224, 0.225]")


def imported(tmp_path, *flags, **style):
    file = write_onnx(tmp_path / "model.onnx", **style)
    assert data.demur("import", file, "--out", tmp_path / "out", *flags) is None
    return demur.load(tmp_path / "out")


def served(model, **options):
    return np.array([list(r.probabilities.values()) for r in model.assess(PIXELS, **options)])


@pytest.mark.parametrize(
    ("style", "flags"),
    [
        ({}, ()),
        ({}, IMAGENET),
        ({"ending": "Softmax", "layer": "matmul"}, ()),
        ({"ending": "LogSoftmax"}, ()),
        ({"ending": "spelled out"}, ()),
        ({"layer": "conv"}, ()),
        ({"layer": "one number", "ending": "Sigmoid"}, ()),
        ({"layer": "one number"}, ()),
        ({"channels_last": True, "takes": "uint8"}, ()),
        ({"channels_last": True, "takes": "bytes"}, ()),
        ({"takes": "float16"}, ()),
        ({"takes": "bgr"}, ("--bgr", *IMAGENET)),
        ({"batch": 1, "flatten_to": 1}, ()),
        ({"batch": 4, "flatten_to": 4}, ()),
        ({"flatten_to": 1}, ()),
        ({"side": "any"}, ("--size", 8)),
        ({"opset": 7, "ending": "Softmax"}, ()),
        ({"external": True}, ()),
        ({"ending": "Softmax", "outputs": ("scores", "logits")}, ()),
        ({"outputs": ("embedding", "scores", "maps")}, ("--output", "scores")),
        ({"outputs": ("embedding", "scores", "maps")}, ()),
    ],
    ids=str,
)
def test_the_answers_are_the_models_own_and_its_last_layer_is_found(tmp_path, style, flags):
    model = imported(tmp_path, "--draws", "dropout", *flags, **style)
    assert model.bundle.manifest.method == "dropout"
    expected = exported.probabilities(PIXELS, "--mean" in flags, len(model.classes))
    plain = with_noise_rate(model, 0)
    assert served(plain) == pytest.approx(expected, abs=1e-3 if "float16" in str(style) else 1e-5)
    assert all(result.uncertainty.mutual_information > 0 for result in model.assess(PIXELS))


def test_without_draws_the_scores_that_need_them_are_null(tmp_path, capsys):
    model = imported(tmp_path)
    assert "Assuming that it takes values from 0 to 1" in capsys.readouterr().err
    assert served(model) == pytest.approx(exported.probabilities(PIXELS), abs=1e-5)
    result = model.predict(PIXELS[0], include_draws=True)
    present = {name for name, value in result.uncertainty if value is not None}
    assert (present, result.samples, len(result.draws.values)) == ({"predictive_entropy"}, 1, 1)
    assert result.referral.reasons == ("uncertified",)
    with pytest.raises(demur.OptionError, match="samples must be 1 for this model"):
        model.predict(PIXELS[0], samples=5)


def test_a_graph_with_no_last_layer_to_find_has_no_draws(tmp_path, capsys):
    model = imported(tmp_path, "--draws", "dropout", ending="squashed")
    assert "so there are no draws" in capsys.readouterr().err
    logits = 5 * np.tanh(exported.hidden(PIXELS) @ exported.WEIGHTS + exported.BIAS)
    assert served(model) == pytest.approx(special.softmax(logits, axis=1), abs=1e-5)
    assert model.predict(PIXELS[0]).uncertainty.sigma_pred is None


@pytest.mark.parametrize(
    "content",
    [
        "a\nb\na\n",
        "\ufeffa\r\nb\r\na\r\n\r\n",
        "a, b, a",
        '["a", "b", "a"]',
        '{"1": "b", "0": "a", "2": "a"}',
    ],
)
def test_class_names_from_a_file(tmp_path, content):
    (tmp_path / "names").write_bytes(content.encode())
    assert imported(tmp_path, "--classes", tmp_path / "names").classes == ("a (0)", "b", "a (2)")


def test_class_names_from_the_metadata(tmp_path):
    assert imported(tmp_path, metadata={"names": "{0: 'x', 1: 'y', 2: 'z'}"}).classes == tuple(
        "xyz"
    )


def text_model(path):
    tokens = helper.make_tensor_value_info("tokens", TensorProto.INT64, ["N", "length"])
    scores = helper.make_tensor_value_info("scores", TensorProto.FLOAT, None)
    cast = helper.make_node("Cast", ["tokens"], ["scores"], to=TensorProto.FLOAT)
    onnx.save(helper.make_model(helper.make_graph([cast], "text", [tokens], [scores])), path)


def without_its_weights(path):
    write_onnx(path, external=True)
    path.with_name("weights").unlink()


@pytest.mark.parametrize(
    ("write", "flags", "cause"),
    [
        (text_model, (), "no network for images: that takes one batch of images"),
        (lambda p: write_onnx(p, outputs=("maps",)), (), "as a detector"),
        (lambda p: write_onnx(p, ending="Sigmoid"), (), "several labels an image"),
        (lambda p: write_onnx(p, ending="NoSuchOperator"), (), "ONNX Runtime cannot run"),
        (lambda p: write_onnx(p, side="any"), (), "as --size"),
        (lambda p: p.write_bytes(write_onnx(p).read_bytes()[:300]), (), "is damaged"),
        (lambda p: p.write_bytes(b""), (), "is damaged"),
        (lambda p: p.write_bytes(pickle.dumps([1])), (), "is a pickle"),
        (without_its_weights, (), "file of weights"),
        (lambda p: None, (), "There is no file"),
        (write_onnx, ("--size", 9), "only 8 by 8"),
        (write_onnx, ("--classes", "a,b"), "names 2 classes, but the model has 3"),
        (write_onnx, ("--mean", "123,116,103"), "divide both"),
        (write_onnx, ("--std", "0"), "positive number"),
        (write_onnx, ("--draws", "laplace"), "needs labelled images"),
    ],
)
def test_what_cannot_be_imported_gets_one_line_and_leaves_nothing(tmp_path, write, flags, cause):
    write(tmp_path / "model.onnx")
    before = set(tmp_path.iterdir())
    message = data.demur("import", tmp_path / "model.onnx", "--out", tmp_path / "out", *flags)
    assert cause in message
    assert "\n" not in message
    assert set(tmp_path.iterdir()) == before


def test_it_needs_no_torch(tmp_path):
    program = "import sys; sys.modules['torch'] = None; from demur.cli import main; main()"
    arguments = ["import", write_onnx(tmp_path / "m.onnx"), "--out", tmp_path / "out"]
    subprocess.run([sys.executable, "-c", program, *arguments], check=True, capture_output=True)
    assert demur.load(tmp_path / "out").classes == ("0", "1", "2")
