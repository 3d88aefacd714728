"""Images whose findings are their strong colours, and a network that has a sigmoid for each."""

import numpy as np
import onnx
from PIL import Image

from tests.support import exported

COLOURS = ("red", "green", "blue")


def write_findings(folder, count, seed=0):
    """Returns a table of the images, and their (N, 3) truths. Some are too close to tell."""
    folder.mkdir()
    generator, lines = np.random.default_rng(seed), ["path,labels"]
    present = generator.random((count, 3)) < 0.3
    for number, row in enumerate(present):
        colour = generator.normal(60 + 130 * row, 25)
        pixels = generator.normal(colour, 8, (8, 8, 3)).clip(0, 255).astype(np.uint8)
        Image.fromarray(pixels).save(folder / f"{seed}-{number}.png")
        lines.append(f"{seed}-{number}.png,{'|'.join(np.compress(row, COLOURS))}")
    (folder / "findings.csv").write_text("\n".join(lines))
    return folder / "findings.csv", present


def logits_of(pixels, bias=-4):
    return exported.hidden(pixels) @ exported.WEIGHTS + bias


def write_sigmoids(path, ending="Sigmoid", bias=-4):
    model = onnx.load(exported.write_onnx(path, ending=ending))
    (gemm,) = (node for node in model.graph.node if node.op_type == "Gemm")
    (tensor,) = (each for each in model.graph.initializer if each.name == gemm.input[2])
    tensor.CopyFrom(onnx.numpy_helper.from_array(np.full(3, bias, np.float32), tensor.name))
    onnx.save(model, path)
    return path
