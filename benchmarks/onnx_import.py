"""What does importing an ONNX file cost, and what does each source of draws earn?

Usage: python -m benchmarks.onnx_import DATA WORK [DRAWS...]
DATA has one folder a class and 2,500 images or more. A ResNet-18 at 224 pixels gets a last layer
for them and is exported by torch. It is then imported with 2,000 images that the layer never saw.
"""

import json
import shutil
import sys
import time
from pathlib import Path

import numpy as np
import onnx
import torch
from PIL import Image
from sklearn.linear_model import LogisticRegression
from torch import nn

from benchmarks.results.common import demur
from demur.runtime.session import open_session
from demur_training.networks.resnet import Block, download_weights

IMPORTED, SIDE, BATCH = 2_000, 224, 2
MEAN, STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


def resnet18():
    network, inputs = nn.Sequential(), 64
    network.conv1, network.bn1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64)
    network.relu, network.shrink = nn.ReLU(), nn.MaxPool2d(3, 2, 1)
    for number, width in enumerate((64, 128, 256, 512), start=1):
        stage = nn.Sequential(Block(inputs, width), Block(width, width))
        network.add_module(f"layer{number}", stage)
        inputs = width
    network.pool, network.flatten = nn.AdaptiveAvgPool2d(1), nn.Flatten()
    weights = download_weights()
    network.load_state_dict({name: weights[name] for name in network.state_dict()})
    return network.eval()


def batches(files):
    for start in range(0, len(files), BATCH):
        pictures = [Image.open(file).convert("RGB") for file in files[start : start + BATCH]]
        pixels = np.float32([each.resize((SIDE, SIDE)) for each in pictures]) / 255
        yield np.ascontiguousarray(((pixels - MEAN) / STD).transpose(0, 3, 1, 2))


@torch.no_grad()
def prepare(data, work):
    files = np.random.default_rng(0).permutation(sorted(data.glob("*/*"))).tolist()
    for file in files[:IMPORTED]:
        (work / "images" / file.parent.name).mkdir(parents=True, exist_ok=True)
        shutil.copy(file, work / "images" / file.parent.name)
    network, learned = resnet18(), files[IMPORTED:]
    features = torch.cat([network(torch.from_numpy(batch)) for batch in batches(learned)])
    fitted = LogisticRegression(C=10, max_iter=2_000)
    fitted.fit(features, [file.parent.name for file in learned])
    network.last = nn.Linear(512, len(fitted.classes_))
    network.last.weight.copy_(torch.tensor(fitted.coef_))
    network.last.bias.copy_(torch.tensor(fitted.intercept_))
    example, any_batch = torch.zeros(2, 3, SIDE, SIDE), ({0: torch.export.Dim.DYNAMIC},)
    torch.onnx.export(network.eval(), (example,), work / "resnet18.onnx", dynamic_shapes=any_batch)


def plain_pass(work):
    started = time.perf_counter()
    session = open_session(onnx.load(work / "resnet18.onnx").SerializeToString(), "cpu", None)
    for batch in batches(sorted(work.glob("images/*/*"))):
        session.run(None, {session.get_inputs()[0].name: batch})
    return time.perf_counter() - started


def main(data, work, *methods):
    data, work = Path(data), Path(work)
    if not (work / "resnet18.onnx").exists():
        prepare(data, work)
    print(f"A plain pass: {plain_pass(work):.0f} s", flush=True)
    normalisation = ("--mean", ",".join(map(str, MEAN)), "--std", ",".join(map(str, STD)))
    for method in methods or ("laplace", "sgld", "dropout", "none"):
        out, started = work / method, time.perf_counter()
        shutil.rmtree(out, ignore_errors=True)
        model = ("import", work / "resnet18.onnx", "--out", out, *normalisation)
        print(demur(*model, "--data", work / "images", "--draws", method))
        print(f"{method}: {time.perf_counter() - started:.0f} s")
        print(json.loads((out / "metrics.json").read_text())["gains"], flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
