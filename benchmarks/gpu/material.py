"""Pictures and networks for the check of a GPU, which downloads nothing."""

import numpy as np
import onnx
from onnx import helper
from PIL import Image

from demur_training.graphs.builder import Builder, float_tensor

COLOURS = ("class 0", "class 1", "class 2")


def disc(generator, side, colour):
    """A red, green or blue disc on a noisy ground; its mask; and its radius."""
    down, across = np.ogrid[:side, :side]
    (y, x), radius = generator.uniform(0.3, 0.7, 2) * side, generator.uniform(0.1, 0.3) * side
    mask = np.hypot(down - y, across - x) < radius
    ground = generator.integers(0, 100, (side, side, 3))
    return np.uint8(ground + 150 * mask[..., None] * np.eye(3)[colour]), mask, radius


def write_discs(folder, count=300):
    """The same images, labelled by colour, by mask, by radius and by findings."""
    generator, radii, findings = np.random.default_rng(0), ["file,radius"], ["file,red,large"]
    for number in range(count):
        image, mask, radius = disc(generator, 32, number % 3)
        places = (f"colours/{COLOURS[number % 3]}", "outlines/images", "outlines/masks", "radii")
        for place, pixels in zip(places, (image, image, mask * np.uint8(255), image), strict=True):
            (folder / place).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(folder / place / f"{number}.png")
        radii.append(f"{number}.png,{radius:.3f}")
        findings.append(f"{number}.png,{number % 3 == 0:d},{int(radius > 6)}")
    (folder / "radii/findings.csv").write_text("\n".join(findings))
    (folder / "radii/radii.csv").write_text("\n".join(radii))


def write_resnet(path, classes, side=224, blocks=(3, 4, 6, 3), width=64):
    """ResNet-50 by default. Its weights are random, which changes nothing about its speed."""
    graph, generator = Builder("resnet"), np.random.default_rng(0)

    def weights(*shape, gain=1.0):
        deviation = gain * np.sqrt(2 / np.prod(shape[1:]))
        return graph.constant(deviation * generator.standard_normal(shape, np.float32))

    def convolve(maps, inputs, outputs, size=1, stride=1, gain=1.0):
        kernel, bias = weights(outputs, inputs, size, size, gain=gain), np.zeros(outputs)
        window = {"strides": [stride] * 2, "pads": [size // 2] * 4}
        return graph.add("Conv", maps, kernel, graph.constant(bias), **window)

    maps, channels = graph.add("Relu", convolve("image", 3, width, 7, 2)), width
    maps = graph.add("MaxPool", maps, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for stage, count in enumerate(blocks):
        for block in range(count):
            narrow, stride = width * 2**stage, 2 if stage and not block else 1
            inner = graph.add("Relu", convolve(maps, channels, narrow))
            inner = graph.add("Relu", convolve(inner, narrow, narrow, 3, stride))
            inner = convolve(inner, narrow, 4 * narrow, gain=0.2)
            shortcut = maps if block else convolve(maps, channels, 4 * narrow, 1, stride)
            maps, channels = graph.add("Relu", graph.add("Add", inner, shortcut)), 4 * narrow
    pooled = graph.add("ReduceMean", maps, graph.constant([2, 3], np.int64))
    last = weights(classes, channels), graph.constant(np.zeros(classes))
    graph.add("Gemm", graph.reshape(pooled, -1, channels), *last, transB=1, output="logits")
    ends = [float_tensor("image", "N", 3, side, side)], [float_tensor("logits", "N", classes)]
    whole = helper.make_graph(graph.nodes, "resnet", *ends, graph.weights)
    opsets = [helper.make_opsetid("", 18)]
    onnx.save(helper.make_model(whole, opset_imports=opsets, ir_version=8), path)
    return path
