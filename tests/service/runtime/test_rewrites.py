"""Each rewrite against the plain graph that the bundle stores."""

import itertools
from dataclasses import replace

import numpy as np
import onnx
import pytest
import torch
from scipy import signal
from torch import nn

from demur.core.settings import Settings
from demur.images import Preprocessing
from demur.models.discovery import find_bundle
from demur.runtime.draws.reference import relative_difference
from demur.runtime.rewrites import rewrite_head
from demur.runtime.rewrites.softmax import spell_out_softmax
from demur.runtime.rewrites.transforms import cheaper_form, fourier, winograd
from demur.runtime.session import open_session
from demur.runtime.tuning import ON_CPU, ON_CUDA
from demur_training.networks.exporting import export_network
from demur_training.networks.layers import UnitNoise
from tests.support.predictors import unchecked

RANDOM = np.random.default_rng(0)


def head(noise, *layers):
    return nn.Sequential(nn.Conv2d(3, 64, 1), noise, *layers, nn.Flatten(), nn.LazyLinear(3))


# name: (side, network, whether the convolution is replaced)
HEADS = {
    "looked-up pooling": (
        24,
        lambda: head(
            nn.Dropout(0.4), nn.MaxPool2d(2), nn.Conv2d(64, 64, 5), nn.Dropout(), nn.MaxPool2d(2)
        ),
        True,
    ),
    "gaussian, odd result": (
        20,
        lambda: head(
            UnitNoise("gaussian", 0.3), nn.MaxPool2d(2), nn.Conv2d(64, 64, 4), nn.MaxPool2d(2)
        ),
        True,
    ),
    "channel mask after": (
        4,
        lambda: head(nn.Dropout(), nn.Conv2d(64, 64, 3, bias=False), nn.ReLU(), nn.Dropout2d()),
        True,
    ),
    "channel mask before": (5, lambda: head(nn.Dropout2d(0.3), nn.Conv2d(64, 6, 1)), True),
    "padded": (4, lambda: head(nn.Dropout(), nn.Conv2d(64, 64, 3, padding=1)), False),
}


@pytest.fixture(scope="module", params=[*HEADS, "cifar10"])
def case(request, tmp_path_factory):
    if request.param == "cifar10":
        bundle, replaced = find_bundle("cifar10", Settings()), True
    else:
        side, build, replaced = HEADS[request.param]
        torch.manual_seed(0)
        network, form = build(), Preprocessing(width=side, height=side)
        network(torch.zeros(1, 3, side, side))
        probes = RANDOM.integers(256, size=(2, *form.shape), dtype=np.uint8)
        bundle, _ = export_network(network, tmp_path_factory.mktemp("head"), "abc", form, probes, 4)
    pixels = RANDOM.integers(256, size=(7, *bundle.manifest.preprocessing.shape), dtype=np.uint8)
    return bundle, pixels, replaced


def plain_logits(bundle, pixels, banks, samples):
    trunk, plain = (
        open_session(bundle.read(name), "cpu", 1) for name in ("trunk.onnx", "head.onnx")
    )
    planes = pixels.transpose(0, 3, 1, 2).astype(np.float32) / 255
    inputs = {"trunk_0": trunk.run(["trunk_0"], {"pixels": planes})[0].repeat(samples, axis=0)}
    inputs |= {b.site.input: np.concatenate([b.masks(0, samples)] * len(pixels)) for b in banks}
    return plain.run(None, inputs)[0].reshape(len(pixels), samples, -1)


@pytest.mark.parametrize("tuning", [ON_CPU, ON_CUDA], ids=["as on a CPU", "as on a GPU"])
@pytest.mark.parametrize("rate", [None, 0, 0.7])
def test_the_running_head_equals_the_stored_one(case, tuning, rate):
    bundle, pixels, _ = case
    source = unchecked(bundle, rate=rate, tuning=tuning).source
    expected, batch = plain_logits(bundle, pixels, source.banks, 11), source.begin(pixels)
    for rows in (400, 50, 4):
        source.trunk.tuning = replace(tuning, rows=rows)
        assert relative_difference(batch.draw(np.arange(len(pixels)), 0, 11), expected) < 1e-5
        some = batch.draw(np.array([5, 0, 2]), 3, 11)
        assert relative_difference(some, expected[[5, 0, 2], 3:]) < 1e-5


def test_the_convolution_is_replaced_only_where_a_cheaper_form_fits(case):
    bundle, _, replaced = case
    graph = rewrite_head(bundle.read("head.onnx"), bundle.manifest.noise, None, True)[0]
    assert (
        "Conv" not in {node.op_type for node in onnx.load_from_string(graph).graph.node}
    ) is replaced


@pytest.mark.parametrize(
    ("size", "taps"), [((4, 4), (3, 3)), ((14, 14), (5, 5)), ((6, 10), (4, 3))]
)
def test_transforms_agree_with_scipy(size, taps):
    kernel, maps = (
        RANDOM.normal(size=(2, 3, *taps)).astype(np.float32),
        RANDOM.normal(size=(3, *size)),
    )
    expected = np.array([signal.correlate(maps, each, "valid").ravel() for each in kernel])
    for form in itertools.chain(
        [fourier(kernel, *size)], [winograd(kernel)] if size == (4, 4) else []
    ):
        values = maps.transpose(1, 2, 0)
        for stage in form:
            values = stage @ values.reshape(len(stage), stage.shape[2], -1)
        assert pytest.approx(expected, abs=1e-5) == values.reshape(-1, 2).T


def test_a_form_that_costs_more_or_takes_much_memory_is_not_used():
    assert cheaper_form(np.ones((8, 8, 3, 3), np.float32), 14, 14) is None
    assert cheaper_form(np.ones((512, 512, 5, 5), np.float32), 14, 14) is None


@pytest.mark.parametrize(
    ("opset", "axis", "is_replaced"),
    [(13, 1, True), (18, 2, True), (18, 3, False), (18, -1, False), (12, 1, False)],
)
def test_a_softmax_across_planes_is_spelled_out_with_the_same_result(opset, axis, is_replaced):
    text = f"""
        <ir_version: 8, opset_import: ["": {opset}]>
        twice (float[N, 4, 16, 9] x) => (float[N, 16, 4, 9] y, float[N, 16, 4, 9] z) {{
            turned = Transpose<perm = [0, 2, 1, 3]>(x)
            y = Softmax<axis = {axis}>(turned)
            z = Softmax<axis = {axis}>(turned)
        }}"""
    plain = onnx.parser.parse_model(text).SerializeToString()
    rewritten = spell_out_softmax(plain)
    onnx.checker.check_model(rewritten)
    assert (b"Softmax" not in rewritten) == is_replaced

    # The second image's powers would overflow, if its largest value were not taken off first.
    values = RANDOM.normal([[[[0]]], [[[500]]]], 3, (2, 4, 16, 9)).astype(np.float32)
    found, expected = (
        open_session(g, "cpu", 1).run(None, {"x": values}) for g in (rewritten, plain)
    )
    np.testing.assert_allclose(found, expected, rtol=1e-5)
