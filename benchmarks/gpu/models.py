"""A bundle of every task and source of draws, made by the commands that a user would run."""

import shlex
from functools import partial

import numpy as np

from benchmarks.gpu.material import COLOURS, disc, write_resnet
from demur import load
from demur.bundles import Bundle
from demur.cli import main
from demur.models.discovery import shipped_store

SHIPPED = shipped_store()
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
        model, generator = load(out, device="cpu"), np.random.default_rng(3)
        replies = model.assess([disc(generator, 32, number % 3)[0] for number in range(30)])
        accuracy = np.mean([each.label == COLOURS[n % 3] for n, each in enumerate(replies)])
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


def cascade(work, out, device):
    """Its second model takes another size."""
    first = made("imported-laplace", work, device)
    second = imported(3, "--draws dropout", work, work / "second", device, TINY | {"side": 48})
    common = ("--data", work / "colours", "--device", device)
    _demur("import", first.folder, "--then", second.folder, "--out", out, *common)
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
    "findings": partial(trained, "radii/findings.csv", "--net small --task multilabel"),
    "cascade": cascade,
    "int8": partial(imported, 3, "--int8"),
    # A kit holds only `cifar10`.
    **{folder.name: partial(existing, folder) for folder in sorted(SHIPPED.iterdir())},
}


def made(name, work, device):
    out = work / name
    return Bundle.open(out) if out.is_dir() else MODELS[name](work, out, device)
