"""Where the benchmarks keep what they prepare. `BENCH` names another folder."""

import os
from pathlib import Path

WORK = Path(os.environ.get("BENCH", "runs/bench"))
STORE = WORK / "store"
TEST_IMAGES = WORK / "cifar10.npz"
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def plain_resnet(classes):
    return WORK / f"resnet50-{classes}.onnx"
