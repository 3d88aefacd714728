"""One model gives one result in every form, and that result is plain ONNX Runtime's."""

import re

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from onnxruntime import InferenceSession, quantization
from PIL import Image
from scipy import special

import demur
from demur.images import decode_mask
from demur.models.loading import with_noise_rate
from demur_training.graphs.builder import Builder
from tests.support import data, exported_tasks

NAMES = ("bolt", "nut", "washer")
FLOAT = TensorProto.FLOAT
ULTRALYTICS = {"author": "Ultralytics", "task": "classify", "names": str(dict(enumerate(NAMES)))}


@pytest.fixture(autouse=True)
def _no_report(monkeypatch):
    monkeypatch.setenv("DEMUR_WRITE_REPORTS", "false")


def to_bytes(graph, values, step=1 / 255):
    return graph.add("QuantizeLinear", values, graph.constant(step), graph.constant(0, np.uint8))


def rounded(graph, values, step=1 / 255):
    return graph.add("DequantizeLinear", to_bytes(graph, values, step), graph.constant(step))


def times(graph, values, factor):
    return graph.add("Mul", values, graph.constant(factor))


def reversed_less_a_mean(graph, image):
    back, end, axis = (graph.constant([n], np.int64) for n in (-1, -9, 1))
    return graph.add("Sub", graph.add("Slice", image, back, end, axis, back), graph.constant(110))


def from_int8(graph, image):
    return graph.add(
        "DequantizeLinear", image, graph.constant(1 / 255), graph.constant(-128, np.int8)
    )


def stating(pixel_range, order="Rgb8"):
    return {"about": {"Image.NominalPixelRange": pixel_range, "image.bitmappixelformat": order}}


# How each form starts. `gets` is what its first layer then gets for pixels in [0, 1], as a factor
# and an offset, and `write` makes up for that in the weights.
STARTS = {
    "plain": {},
    "rescale": {"start": lambda g, x: times(g, x, 1 / 255)},
    "quantised rescale": {"start": lambda g, x: times(g, rounded(g, x, 1), 1 / 255)},
    "rounded to bytes": {"start": lambda g, x: rounded(g, x, 1), "gets": (255, 0)},
    "quantised unit": {"start": rounded},
    "scaled up": {"start": lambda g, x: times(g, x, 255), "gets": (255, 0)},
    "reverse then subtract": {"start": reversed_less_a_mean, "gets": (255, -110), "bgr": True},
    "int8": {"start": from_int8, "kind": TensorProto.INT8},
    "int32": {
        "start": lambda g, x: g.add("Cast", x, to=FLOAT),
        "kind": TensorProto.INT32,
        "gets": (255, 0),
    },
    "says bgr": {**stating("NominalRange_0_255", "Bgr8"), "gets": (255, 0), "bgr": True},
    "says signed": {**stating("normalized_1_1"), "gets": (2, -1)},
    "says video": {**stating("NominalRange_16_235"), "gets": (219, 16)},
}


def softmax(graph, logits):
    return graph.add("Softmax", logits)


def sigmoid(graph, logits):
    return graph.add("Sigmoid", logits)


def spelled_sigmoid(graph, logits):
    powers = graph.add("Exp", graph.add("Neg", logits))
    return graph.add("Reciprocal", graph.add("Add", powers, graph.constant(1)))


def zipmap(graph, logits):
    labelled = graph.add(
        "ZipMap", softmax(graph, logits), domain="ai.onnx.ml", classlabels_strings=NAMES
    )
    return [graph.add("ArgMax", logits, axis=1), labelled]


def twice_reordered(graph, logits):
    order = graph.constant([2, 1, 0], np.int64)
    return graph.add(
        "Gather", softmax(graph, graph.add("Gather", logits, order, axis=1)), order, axis=1
    )


# Each ending, and the number of values that it is for.
ENDINGS = {
    "logits": (lambda g, z: z, 3),
    "quantised softmax": (lambda g, z: rounded(g, softmax(g, z)), 3),
    "bytes": (lambda g, z: to_bytes(g, softmax(g, z)), 3),
    "percentages": (lambda g, z: times(g, softmax(g, z), 100), 3),
    "reordered": (twice_reordered, 3),
    "zipmap": (zipmap, 3),
    "beside others": (lambda g, z: ["maps", "features", softmax(g, z), z], 3),
    "one logit": (lambda g, z: z, 1),
    "quantised sigmoid": (lambda g, z: rounded(g, sigmoid(g, z)), 1),
    "spelled sigmoid": (spelled_sigmoid, 1),
    "cast sigmoid": (
        lambda g, z: g.add("Cast", times(g, sigmoid(g, z), 255), to=TensorProto.UINT8),
        1,
    ),
    "one logit and its sigmoid": (lambda g, z: [z, sigmoid(g, z)], 1),
}


def write(
    path,
    weights=None,
    ending=softmax,
    *,
    start=lambda graph, image: image,
    gets=(1, 0),
    bgr=False,
    kind=FLOAT,
    about=None,
    side=8,
):
    """Its logits are the mean colour times `weights`. By default it names the strongest channel."""
    graph, weights = Builder("t"), 8 * np.eye(3) if weights is None else weights
    factor, offset = (np.broadcast_to(np.ravel(each), 3) for each in gets)
    kernel = np.diag(1 / factor)[:, :: -1 if bgr else 1, None, None]
    constants = graph.constant(kernel), graph.constant(-offset / factor)
    maps = graph.add("Conv", start(graph, "image"), *constants)
    graph.add("Relu", maps, output="maps")
    graph.add("Flatten", graph.add("GlobalAveragePool", "maps"), output="features")
    ends = ending(graph, graph.add("MatMul", "features", graph.constant(weights)))
    image = helper.make_tensor_value_info("image", kind, [1, 3, side, side])
    outputs = [onnx.ValueInfoProto(name=name) for name in np.atleast_1d(ends)]
    model = helper.make_model(
        helper.make_graph(graph.nodes, "parts", [image], outputs, graph.weights),
        opset_imports=[helper.make_opsetid("", 13), helper.make_opsetid("ai.onnx.ml", 1)],
        ir_version=8,
    )
    helper.set_model_props(model, about or {})
    onnx.save(onnx.shape_inference.infer_shapes(model), path)
    return path


def run_import(file, *flags):
    return data.demur("import", file, "--out", file.parent / "out", *flags)


def imported(file, *flags):
    assert run_import(file, *flags) is None
    return demur.load(file.parent / "out")


def tints(generator, count=6):
    colours = generator.uniform(30, 225, (count, 1, 1, 3))
    return (colours + generator.uniform(-30, 30, (count, 8, 8, 3))).astype(np.uint8)


def planes_of(pixels, top=1):
    return [np.float32(each.transpose(2, 0, 1)[None] / 255 * top) for each in pixels]


def plain_answers(file, planes):
    session = InferenceSession(file)
    return np.concatenate([session.run(None, {"image": each})[0] for each in planes])


def served(model, pixels, count):
    return np.array([list(r.probabilities.values())[-count:] for r in model.assess(pixels)])


@pytest.mark.parametrize("seed", range(2 * len(STARTS)))
def test_every_form_gives_the_answers_of_the_plain_one(tmp_path, seed):
    """Each start and each ending comes up twice, with other weights and another partner."""
    generator = np.random.default_rng(seed)
    start = list(STARTS.values())[seed // 2]
    ending, count = list(ENDINGS.values())[5 * seed % len(ENDINGS)]
    weights, pixels = generator.normal(0, 4, (3, count)), tints(generator)
    plain = write(tmp_path / "plain.onnx", weights, softmax if count > 1 else sigmoid)
    model = imported(write(tmp_path / "m.onnx", weights, ending, **start), "--draws", "dropout")
    assert model.bundle.manifest.method == "dropout"
    assert (model.classes == NAMES) == (ending is zipmap)
    answers = served(with_noise_rate(model, 0), pixels, count)
    assert answers == pytest.approx(plain_answers(plain, planes_of(pixels)), abs=1e-4)


class Calibration(quantization.CalibrationDataReader):
    def __init__(self, planes):
        self.feeds = ({"image": each} for each in planes)

    def get_next(self):
        return next(self.feeds, None)


@pytest.mark.parametrize("tool", ["QDQ", "QOperator", "dynamic"])
@pytest.mark.parametrize(
    ("ending", "count", "top"), [(softmax, 3, 255), (sigmoid, 1, 1), (lambda g, z: z, 1, 255)]
)
def test_what_onnx_runtime_quantised_keeps_its_answers(tmp_path, tool, ending, count, top):
    generator, file = np.random.default_rng(count), tmp_path / "m.onnx"
    weights = np.array([[6.0, 0, 1], [-6, 5, 0], [0, -5, -1]])[:, :count]
    floats = write(tmp_path / "f.onnx", weights, ending, start=lambda g, x: times(g, x, 1 / top))
    if tool == "dynamic":
        quantization.quantize_dynamic(floats, file, weight_type=quantization.QuantType.QUInt8)
    else:
        examples = Calibration(planes_of(tints(generator, 30), top))
        form, kind = quantization.QuantFormat[tool], quantization.QuantType.QUInt8
        quantization.quantize_static(floats, file, examples, form, activation_type=kind)
    pixels = tints(generator)
    expected = plain_answers(file, planes_of(pixels, top))
    expected = expected if ending in (softmax, sigmoid) else special.expit(expected)
    assert served(imported(file), pixels, count) == pytest.approx(expected, abs=0.02)


def test_logits_that_happen_to_lie_between_0_and_1_are_logits(tmp_path, capsys):
    file, pixels = (
        write(tmp_path / "m.onnx", np.eye(3), lambda g, z: z),
        tints(np.random.default_rng(0)),
    )
    expected = special.softmax(plain_answers(file, planes_of(pixels)), axis=1)
    assert served(imported(file), pixels, 3) == pytest.approx(expected, abs=1e-5)
    assert "Assuming one class an image" in capsys.readouterr().err


def test_probabilities_without_their_logits_are_kept(tmp_path):
    def merging_two(graph, logits):
        return graph.add("MatMul", softmax(graph, logits), graph.constant([[1, 0], [0, 1], [0, 1]]))

    file, pixels = write(tmp_path / "m.onnx", ending=merging_two), tints(np.random.default_rng(0))
    expected = plain_answers(file, planes_of(pixels))
    assert served(imported(file), pixels, 2) == pytest.approx(expected, abs=1e-5)


def test_values_settles_what_the_numbers_are(tmp_path):
    file, pixels = write(tmp_path / "m.onnx", ending=sigmoid), tints(np.random.default_rng(0))
    own = plain_answers(file, planes_of(pixels))
    answers = served(imported(file, "--values", "probabilities"), pixels, 3)
    assert answers == pytest.approx(own / own.sum(axis=1, keepdims=True), abs=1e-5)


def test_ultralytics_gets_the_centre_at_the_size_that_it_states(tmp_path):
    model = imported(write(tmp_path / "m.onnx", about=ULTRALYTICS | {"imgsz": "[8, 8]"}, side="S"))
    nut, bolt = (np.full((16, 16, 3), tint, np.uint8) for tint in ((40, 190, 40), (190, 40, 40)))
    assert model.predict(np.hstack([nut, bolt, nut])).probabilities["bolt"] > 0.97


def test_a_flag_comes_before_the_metadata(tmp_path):
    file = write(tmp_path / "m.onnx", **stating("NominalRange_0_255", "Bgr8"))
    pixels = tints(np.random.default_rng(0))
    answers = served(imported(file, "--rgb", "--std", 1), pixels, 3)
    assert answers == pytest.approx(plain_answers(file, planes_of(pixels)), abs=1e-5)


def with_boxes(graph, logits):
    corners = graph.add("MatMul", "features", graph.constant(np.ones((3, 12))))
    return [graph.reshape(corners, 1, 3, 4), logits]


def two_heads(graph, logits):
    return [logits, graph.add("MatMul", "features", graph.constant(np.eye(3)))]


@pytest.mark.parametrize(
    ("form", "cause"),
    [
        ({"ending": lambda g, z: rounded(g, sigmoid(g, z))}, "several labels an image"),
        ({"ending": lambda g, z: [z, spelled_sigmoid(g, z)]}, "several labels an image"),
        ({"ending": lambda g, z: g.add("ArgMax", z, axis=1)}, "gives int64"),
        ({"ending": with_boxes}, "as a detector"),
        ({"ending": two_heads}, "as --output"),
        ({"ending": lambda g, z: [z, g.add("ReduceMax", z, axes=[1])]}, "as --output"),
        ({"weights": np.ones((3, 1))}, "always gives 1"),
        ({"kind": TensorProto.UINT16}, "takes pixels as UINT16"),
        ({"about": {"names": "['a', 'b', 'c\\0']"}}, "NUL"),
    ],
)
def test_what_stays_unclear_stops_with_its_cause(tmp_path, form, cause):
    assert cause in run_import(write(tmp_path / "m.onnx", **form))


@pytest.mark.parametrize("filter_", ["linear", "cubic"])
def test_a_map_of_probabilities_may_be_rounded_and_enlarged(tmp_path, filter_):
    graph = Builder("t")
    small = graph.add("AveragePool", "image", kernel_shape=[2, 2], strides=[2, 2])
    logits = graph.add(
        "Conv", small, graph.constant(np.full((1, 3, 1, 1), 4)), graph.constant([-5])
    )
    doubled = graph.constant([1, 1, 2, 2])
    graph.add(
        "Resize", rounded(graph, sigmoid(graph, logits)), "", doubled, output="p", mode=filter_
    )
    file = exported_tasks.save(tmp_path / "m.onnx", graph, [1, 3, 64, 64], {"p": [1, 1, 64, 64]})
    pixels, _ = exported_tasks.cell(np.random.default_rng(1), (64, 64))
    mask = decode_mask(imported(file).predict(pixels, include=["mask"]).mask)
    assert (mask == (plain_answers(file, planes_of([pixels]))[0, 0] > 0.5)).all()


@pytest.fixture(scope="module")
def parts(tmp_path_factory):
    """Wide images, whose class shows in the centre. The sides have the next class's tint."""
    folder, generator = tmp_path_factory.mktemp("parts"), np.random.default_rng(0)
    for number in range(120):
        pixels = generator.integers(0, 90, (8, 24, 3), np.uint8)
        pixels[:, 8:16, number % 3] += 60
        pixels[:, :8, (number + 1) % 3] += 120
        (folder / NAMES[number % 3]).mkdir(exist_ok=True)
        Image.fromarray(pixels).save(folder / NAMES[number % 3] / f"{number}.png")
    return folder


def flags_in(message):
    return re.search(r"images, (--.*) would cut", message)[1].split()


CROP = ("--resize", "crop")
QUICK = ("--sweep-images", 0, "--draws", "none")


@pytest.mark.parametrize(
    ("form", "given", "wanted"),
    [
        ({"bgr": True}, CROP, "--bgr"),
        (stating("Normalized_0_1", "Bgr8"), CROP, "--rgb"),
        ({"gets": (255, (-20, -10, -10))}, CROP, "--mean 0 --std 0.003922"),
        ({}, (), "--resize crop"),
    ],
)
def test_data_stops_a_wrong_assumption_and_names_the_flags(tmp_path, parts, form, given, wanted):
    file, flags = write(tmp_path / "m.onnx", **form), ("--data", parts, *QUICK, *given)
    advised = flags_in(run_import(file, *flags))
    assert advised == wanted.split()
    assert not (tmp_path / "out").exists()
    model = imported(file, *flags, *advised)
    assert {model.predict(image).prediction.label for image in parts.glob("bolt/*")} == {"bolt"}


@pytest.mark.parametrize("flag", ["--rgb", "--allow-odd-data"])
def test_what_the_user_insists_on_only_gets_a_warning(tmp_path, parts, capsys, flag):
    imported(write(tmp_path / "m.onnx", bgr=True), "--data", parts, *QUICK, *CROP, flag)
    assert flags_in(capsys.readouterr().err) == ["--bgr"]


def test_masks_and_numbers_are_tried_too(tmp_path):
    def expecting_bytes(file):
        model = onnx.load(file)
        weights = next(each for each in model.graph.initializer if len(each.dims) > 1)
        weights.raw_data = (onnx.numpy_helper.to_array(weights) / 255).tobytes()
        onnx.save(model, file)
        return file

    segmenter = expecting_bytes(exported_tasks.write_segmenter(tmp_path / "s.onnx", side=32))
    regressor = expecting_bytes(exported_tasks.write_regressor(tmp_path / "r.onnx"))
    cells = exported_tasks.write_cells(tmp_path / "cells", 40)
    values = exported_tasks.write_values(tmp_path / "values", 60)
    for file, flags in ((segmenter, [cells]), (regressor, [values, "--tolerance", 1])):
        message = run_import(file, *QUICK, "--data", *flags)
        assert flags_in(message) == ["--mean", "0", "--std", "0.003922"]
