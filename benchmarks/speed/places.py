"""Where the benchmarks keep what they prepare. `BENCH` names another folder."""

import os
from pathlib import Path

WORK = Path(os.environ.get("BENCH", "runs/bench"))
STORE = WORK / "store"
TEST_IMAGES = WORK / "cifar10.npz"


def plain_resnet(classes):
    return WORK / f"resnet50-{classes}.onnx"
