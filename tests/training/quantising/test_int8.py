"""`--int8` makes a bundle of its own, which is calibrated and checked as any other."""

import json

import numpy as np
import onnx
import pytest

import demur
from demur.bundles import Bundle
from demur.core.errors import DemurError
from demur.models.discovery import shipped_store
from demur.runtime import session
from demur.runtime.draws.reference import relative_difference
from demur.runtime.session import open_session
from demur_training.graphs.assembly import EMPTY_MODEL
from demur_training.graphs.builder import Builder, cut_model, float_tensor
from demur_training.graphs.quantising import input_means, quantise, with_rounded_weights
from tests.support import data
from tests.support.exported import write_onnx

QUICK = ("--sweep-images", 0, "--no-images")
pytestmark = pytest.mark.usefixtures("no_report")


@pytest.fixture(scope="module")
def colours(tmp_path_factory):
    return data.write_colours(tmp_path_factory.mktemp("colours"), 240, blur=35)


def import_to(out, colours, *flags, **form):
    file = write_onnx(out.with_suffix(".onnx"), **form)
    options = ("--data", colours, "--classes", "red,green,blue", *QUICK, *flags)
    assert data.demur("import", file, "--out", out, *options) is None
    return demur.load(out)


def operators(graph):
    return [node.op_type for node in onnx.load_from_string(graph).graph.node]


@pytest.mark.parametrize("form", [{}, {"batch": 1, "flatten_to": 1, "opset": 11, "layer": "conv"}])
def test_an_import_has_its_own_version_and_policies(tmp_path, colours, form):
    plain = import_to(tmp_path / "float", colours, **form)
    int8 = import_to(tmp_path / "int8", colours, "--int8", **form)
    assert int8.bundle.version != plain.bundle.version
    assert int8.bundle.policies["mean"].threshold != plain.bundle.policies["mean"].threshold
    assert int8.familiarity.threshold != plain.familiarity.threshold
    assert "int8" in (tmp_path / "int8/MODEL_CARD.md").read_text()
    # The first convolution's input and output; a last layer stays float.
    assert operators(int8.bundle.read("trunk.onnx")).count("QuantizeLinear") == 2
    images = np.array([plain.read(path) for path in sorted(colours.glob("*/*"))[::10]])
    for found, expected in zip(int8.assess(images), plain.assess(images), strict=True):
        assert found.probabilities == pytest.approx(expected.probabilities, abs=0.1)


def test_a_copy_of_a_bundle_and_a_device_that_rounds_otherwise(tmp_path, colours, monkeypatch):
    source, out = import_to(tmp_path / "float", colours).bundle.folder, tmp_path / "int8"
    assert "--out" in data.demur("tune", source, colours, "--int8")
    assert data.demur("tune", source, colours, "--int8", "--out", out, *QUICK) is None
    assert Bundle.open(out).policies.keys() == Bundle.open(source).policies.keys()
    assert "already" in data.demur("tune", out, colours, "--int8", "--out", tmp_path / "twice")

    def one_step_off(graph, providers, threads):
        model = onnx.load_from_string(graph)
        for tensor in model.graph.initializer:
            values = onnx.numpy_helper.to_array(tensor)
            if values.dtype == np.int8 and values.ndim == 4:
                tensor.CopyFrom(onnx.numpy_helper.from_array(values - 1, tensor.name))
        return really_open(model.SerializeToString(), providers, threads)

    really_open = session._open
    monkeypatch.setattr(session, "_open", one_step_off)
    with pytest.raises(DemurError, match="int8, which this device rounds in another way"):
        demur.load(out)


def test_training_in_int8(tmp_path, colours):
    flags = ("--net", "small", "--size", 16, "--epochs", 1, "--samples", 4, *QUICK)
    assert data.demur("train", colours, "--out", tmp_path / "out", "--int8", *flags) is None
    assert "QuantizeLinear" in operators(Bundle.open(tmp_path / "out").read("trunk.onnx"))
    assert "--int8" in (tmp_path / "out/MODEL_CARD.md").read_text()
    assert json.loads((tmp_path / "out/retraining.json").read_text())["training"]["int8"]


def test_what_cannot_gain_is_refused(store, colours, tmp_path):
    out, file = tmp_path / "out", write_onnx(tmp_path / "model.onnx")
    assert "convolutional" in data.demur("tune", store / "colours", colours, "--int8", "--out", out)
    assert "--data" in data.demur("import", file, "--int8", "--out", out)
    assert not out.exists()


def test_a_residual_trunk_stays_close_and_does_not_depend_on_its_batch():
    trunk = Bundle.open(shipped_store() / "cifar10").read("trunk.onnx")
    model = demur.load("cifar10")
    samples = sorted((shipped_store().parent / "app/demur/web/static/samples").glob("*.jpg"))
    planes = np.array([model.read(path) for path in samples]).transpose(0, 3, 1, 2) / np.float32(
        255
    )
    int8 = quantise(onnx.load_from_string(trunk), planes)
    weights = [onnx.numpy_helper.to_array(tensor) for tensor in int8.graph.initializer]
    kernels = [each for each in weights if each.ndim == 4 and each.size > 3]
    assert len(kernels) == 15
    assert all(each.dtype == np.int8 and abs(each).max() <= 64 for each in kernels)

    exact, rounded = (open_session(each, "cpu", 1) for each in (trunk, int8.SerializeToString()))
    expected, found = (each.run(["trunk_0"], {"pixels": planes})[0] for each in (exact, rounded))
    assert 0 < relative_difference(found, expected) < 0.1
    assert (rounded.run(["trunk_0"], {"pixels": planes[1:2]})[0] == found[1:2]).all()


def test_a_bias_makes_up_for_the_rounding_of_its_weights():
    generator, builder = np.random.default_rng(0), Builder("grouped")
    kernel = builder.constant(generator.normal(size=(6, 2, 3, 3)))
    builder.add("Conv", "pixels", kernel, group=2, output="maps", name="chosen")
    ends = [float_tensor("pixels", "N", 4, 9, 9)], [float_tensor("maps", "N", 6, 7, 7)]
    model = cut_model(EMPTY_MODEL, builder.nodes, *ends, builder.weights)
    planes = np.float32(generator.normal(0, 0.01, (8, 4, 9, 9)) + np.arange(4)[:, None, None])

    def maps(graph):
        return open_session(graph.SerializeToString(), "cpu", 1).run(None, {"pixels": planes})[0]

    means = input_means(model, [planes])
    moved, unmoved = (
        np.abs(maps(with_rounded_weights(model, ["chosen"], each)) - maps(model)).max()
        for each in (means, {"pixels": np.zeros(4)})
    )
    assert 0 < 20 * moved < unmoved


def test_sensitive_first_layers_stay_float(capsys):
    """One loud channel, which nothing reads, leaves the first maps a step of int8 or two."""
    generator, builder, maps = np.random.default_rng(0), Builder("loud"), "pixels"
    for number in range(5):
        kernel = np.eye(3) * ((1, 1, 1e3), (1, 1, 0))[min(number, 1)]
        maps = builder.add("Conv", maps, builder.constant(kernel[..., None, None]))
    ends = [float_tensor("pixels", "N", 3, 4, 4)], [float_tensor(maps, "N", 3, 4, 4)]
    model = cut_model(EMPTY_MODEL, builder.nodes, *ends, builder.weights)
    planes = generator.random((16, 3, 4, 4), np.float32)
    int8 = open_session(quantise(model, planes).SerializeToString(), "cpu", 1)
    assert "The first 2 of 5 convolutions stay float32" in capsys.readouterr().err
    assert int8.run(None, {"pixels": planes})[0][:, :2] == pytest.approx(planes[:, :2], abs=0.03)
