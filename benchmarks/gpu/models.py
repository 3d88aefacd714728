"""A bundle of every task and source of draws, made by the commands that a user would run."""

import json
import shlex
from functools import partial
from pathlib import Path

from benchmarks.gpu.material import write_resnet
from demur.bundles import Bundle
from demur.cli import main

SHIPPED = Path(__file__).parents[2] / "model_store"
TINY = {"side": 32, "blocks": (1, 1), "width": 8}
LEAST_ACCURACY = 0.8


def _demur(*words):
    try:
        main([*map(str, words), "--sweep-images", "0", "--no-images"])
    except SystemExit as ending:
        if ending.code:
            raise RuntimeError(ending.code) from None


def trained(data, flags, work, out, device):
    common = ("--epochs", 6, "--batch-size", 16, "--size", 32, "--augment", "flip,shift")
    _demur("train", work / data, "--out", out, *common, *shlex.split(flags), "--device", device)
    if data == "colours":
        accuracy = json.loads((out / "metrics.json").read_text())["accuracy"]
        if accuracy < LEAST_ACCURACY:
            raise RuntimeError(f"Training on {device} reached an accuracy of only {accuracy:.0%}.")
    return Bundle.open(out)


def imported(classes, flags, work, out, device, form=TINY):
    file = write_resnet(out.with_suffix(".onnx"), classes, **form)
    names = ",".join(f"class {number}" for number in range(classes))
    common = ("--data", work / "colours", "--classes", names, "--mean", 0, "--std", 1)
    # A GPU is not expected to reproduce int8.
    device = "cpu" if "--int8" in flags else device
    _demur("import", file, "--out", out, *common, *shlex.split(flags), "--device", device)
    return Bundle.open(out)


def existing(folder, *_):
    return Bundle.open(folder)


# Each is called with the folder of the data, that of the bundle, and the device.
MODELS = {
    "bernoulli-dropout": partial(trained, "colours", "--net compact"),
    **{
        noise: partial(trained, "colours", f"--net small --noise {noise} --rate 0.1")
        for noise in (
            "gaussian-dropout",
            "bernoulli-dropconnect",
            "gaussian-dropconnect",
            "spike-and-slab",
        )
    },
    "views-and-members": partial(trained, "colours", "--net small --views 2 --members 2"),
    "segmentation": partial(trained, "outlines", "--net compact"),
    "regression": partial(trained, "radii/radii.csv", "--net small --task regression"),
    **{
        f"imported-{draws}": partial(imported, 3, f"--draws {draws}")
        for draws in ("laplace", "sgld", "dropout", "none")
    },
    "1000-classes": partial(imported, 1000, "--draws laplace"),
    "int8": partial(imported, 3, "--int8"),
    **{name: partial(existing, SHIPPED / name) for name in ("cifar10", "cifar10-lenet", "nuclei")},
}
