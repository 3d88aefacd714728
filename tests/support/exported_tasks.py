"""A small segmentation network and a small regression network in ONNX, with data for them."""

import numpy as np
import onnx
from onnx import TensorProto, helper
from PIL import Image

from demur_training.graphs.builder import Builder

UNITS = 8


def save(path, graph, shape, outputs, opset=17):
    pixels = helper.make_tensor_value_info("image", TensorProto.FLOAT, shape)
    ends = [helper.make_tensor_value_info(n, TensorProto.FLOAT, s) for n, s in outputs.items()]
    whole = helper.make_graph(graph.nodes, "exported", [pixels], ends, graph.weights)
    onnx.save(
        helper.make_model(whole, opset_imports=[helper.make_opsetid("", opset)], ir_version=8), path
    )
    return path


def write_segmenter(
    path,
    *,
    side=None,
    batch="N",
    outputs=2,
    kernel=1,
    ending=None,
    enlarge="half_pixel",
    last=False,
):
    """It calls bright pixels cells, on a grid half as fine, which it then may `enlarge`."""
    graph, generator = Builder("t"), np.random.default_rng(0)
    image = graph.add("Transpose", "image", perm=[0, 3, 1, 2]) if last else "image"
    small = graph.add("AveragePool", image, kernel_shape=[2, 2], strides=[2, 2])
    spread = generator.normal(1 / 3, 0.02, (UNITS, 3, 1, 1))
    hidden = graph.add("Conv", small, graph.constant(spread), graph.constant([-0.5] * UNITS))
    weights = np.full((2, UNITS, kernel, kernel), 1 / kernel**2) * np.reshape([-1, 2], (2, 1, 1, 1))
    constants = map(graph.constant, (weights[-outputs:], [0.1, -0.1][-outputs:]))
    scores = graph.add("Conv", graph.add("Tanh", hidden), *constants, pads=[kernel // 2] * 4)
    if enlarge:
        how = {"mode": "linear", "coordinate_transformation_mode": enlarge}
        scores = graph.add("Resize", scores, "", graph.constant([1, 1, 2, 2]), **how)
    scores = graph.add("Transpose", scores, perm=[0, 2, 3, 1]) if last else scores
    axis = {"axis": -1 if last else 1} if ending == "Softmax" else {}
    graph.add(ending or "Identity", scores, output="scores", **axis)
    sides = [side or "H", side or "W"]
    shapes = [[batch, *sides, n] if last else [batch, n, *sides] for n in (3, outputs)]
    return save(path, graph, shapes[0], {"scores": shapes[1] if enlarge else None})


def write_regressor(path, *, second=None, squash=False, opset=17):
    """Ten times the redness. `second` is the form in which it gives `deviation` too."""
    graph = Builder("t")
    means = graph.add("Flatten", graph.add("GlobalAveragePool", "image"))
    hidden = graph.add("Relu", graph.add("MatMul", means, graph.constant(np.tile(np.eye(3), 4))))
    value = graph.add("MatMul", hidden, graph.constant(np.tile([[0.25], [0], [0]], (4, 1))))
    value = graph.add("Tanh", value) if squash else value
    graph.add("Mul", value, graph.constant(10), output="value")
    if second is None:
        return save(path, graph, ["N", 3, 8, 8], {"value": None}, opset)
    power = {"log-variance": 2, "variance": 2, "deviation": 1}[second]
    log = graph.add(
        "Gemm", means, graph.constant([[0], [0], [3 * power]]), graph.constant([-3 * power])
    )
    graph.add("Identity" if second == "log-variance" else "Exp", log, output="noise")
    return save(path, graph, ["N", 3, 8, 8], {"value": None, "noise": None}, opset)


def deviation(blue):
    """Of the labels' noise, for a blueness in [0, 1]."""
    return np.exp(3 * blue - 3)


def write_values(folder, count, seed=0):
    generator, rows = np.random.default_rng(seed), ["path;value"]
    folder.mkdir(parents=True)
    for number in range(count):
        pixels = (generator.uniform(10, 245, 3) + generator.uniform(-9, 9, (8, 8, 3))).astype(
            np.uint8
        )
        red, _, blue = pixels.mean(axis=(0, 1)) / 255
        Image.fromarray(pixels).save(folder / f"{number}.png")
        value = generator.normal(10 * red, deviation(blue))
        rows.append(f"{number}.png;" + f"{value:.4f}".replace(".", ","))
    (folder / "labels.csv").write_text("\n".join(rows))
    return folder


def cell(generator, size=(40, 48)):
    """A picture of a bright box, and its mask."""
    mask = np.zeros(size, np.uint8)
    top, left = 2 * generator.integers(8, size=2)
    mask[top : top + 20, left : left + 24] = 1
    grey = 40 + generator.uniform(100, 200) * mask
    return (grey[..., None] + generator.uniform(-15, 15, (*size, 3))).astype(np.uint8), mask


def write_cells(folder, count, seed=0):
    generator = np.random.default_rng(seed)
    for number in range(count):
        pixels, mask = cell(generator)
        for kind, content in {"images": pixels, "masks": mask * np.uint8(255)}.items():
            (folder / kind).mkdir(parents=True, exist_ok=True)
            Image.fromarray(content).save(folder / kind / f"{number}.png")
    return folder
