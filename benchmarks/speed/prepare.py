"""Usage: python -m benchmarks.speed.prepare CIFAR10 [MODEL...]

Makes the images and models that the benchmarks time, as far as they are missing.
"""

import shutil
import sys
import tempfile
from functools import cache, partial
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper
from PIL import Image

from benchmarks.speed.places import MEAN, STD, STORE, TEST_IMAGES, WORK, plain_resnet
from demur.bundles import Bundle
from demur.cli import main
from demur.core.settings import read_settings
from demur.models.discovery import shipped_store
from demur.models.loading import open_predictor
from demur.runtime.session import open_session
from demur_training.calibration.policies import fit_policies
from demur_training.calibration.requests import usual_requests
from demur_training.calibration.unfamiliar import add_familiarity
from demur_training.data import Split, load_dataset
from demur_training.data.history import History
from demur_training.graphs.builder import cut_model, float_tensor
from demur_training.make.int8 import to_int8
from demur_training.make.views import with_views
from demur_training.tasks import TASKS
from demur_training.tasks.reading import open_source
from demur_training.writing import add_policies, staging

SHIPPED = Bundle.open(shipped_store() / "cifar10")
# ImageNet's nearest class to each of CIFAR-10's.
IN_IMAGENET = (404, 817, 10, 281, 351, 207, 31, 339, 510, 867)
LAST_LAYER_IMAGES, IMPORT_IMAGES = 500, 240


@cache
def cifar10():
    """The data, and the rows of each split of the shipped model."""
    dataset = load_dataset(open_source(sys.argv[1]), SHIPPED.manifest.preprocessing)
    splits = History.of(SHIPPED).splits_of(dataset)
    return dataset, {split: np.flatnonzero(splits == split) for split in Split}


def cifar10_with(out, views, int8=False):
    """As `demur tune` would make it, but without the report."""
    (dataset, rows), settings = cifar10(), read_settings(device="cpu")
    validation, task = rows[Split.VALIDATION], TASKS[SHIPPED.manifest.task].calibration
    with staging(out) as folder:
        bundle = with_views(SHIPPED, SHIPPED.manifest.views[:views], folder)
        if int8:
            bundle = to_int8(bundle, folder, dataset, validation, settings)
            training = rows[Split.TRAINING]
            bundle = add_familiarity(bundle, task, dataset, training, validation, settings)
        predictor = open_predictor(bundle, settings)
        usual = usual_requests(predictor, task, may_promise=True)
        requests = {name: usual[name] for name in ("risk-2", "risk-2-fast")}
        policies, _ = fit_policies(
            predictor, task, dataset, validation, rows[Split.CALIBRATION], requests
        )
        add_policies(bundle, policies)


def write_plain_resnets():
    """ResNet-50 as its owner would have it: with ImageNet's classes, and with CIFAR-10's."""
    from sklearn.linear_model import LogisticRegression

    from demur_training.make.importing.hub import open_hub
    from demur_training.options import ImportOptions

    whole = open_hub(ImportOptions("hf:microsoft/resnet-50", WORK), None).graph
    nodes = whole.graph.node
    first, last = next(node for node in nodes if node.op_type == "Conv"), nodes[-1]
    # The caller normalises, as is usual.
    normalised = [float_tensor(first.input[0], "batch", 3, 224, 224)]
    model = cut_model(whole, nodes, normalised, [float_tensor("logits", "batch", 1000)])
    onnx.save(model, plain_resnet(1000))

    backbone = cut_model(whole, nodes, whole.graph.input, [float_tensor(last.input[0], "N", 2048)])
    session, (dataset, rows) = open_session(backbone.SerializeToString(), "cpu", None), cifar10()
    chosen = rows[Split.TRAINING][:LAST_LAYER_IMAGES]
    enlarged = (Image.fromarray(each).resize((224, 224)) for each in dataset.pixels[chosen])
    planes = (np.transpose(each, (2, 0, 1))[None] / np.float32(255) for each in enlarged)
    features = [session.run(None, {"pixels": each})[0][0] for each in planes]
    fitted = LogisticRegression(max_iter=500).fit(features, dataset.labels[chosen])
    weights = {tensor.name: tensor for tensor in model.graph.initializer}
    for name, values in zip(last.input[1:], (fitted.coef_, fitted.intercept_), strict=True):
        weights[name].CopyFrom(numpy_helper.from_array(values.astype(np.float32), name))
    model.graph.output[0].CopyFrom(float_tensor("logits", "batch", 10))
    onnx.save(model, plain_resnet(10))


def import_resnet(out, classes, *flags):
    if not plain_resnet(10).exists():
        write_plain_resnets()
    dataset, rows = cifar10()
    with tempfile.TemporaryDirectory() as folder:
        for row in rows[Split.VALIDATION][:IMPORT_IMAGES]:
            label = dataset.labels[row] if classes == 10 else IN_IMAGENET[dataset.labels[row]]
            Path(folder, f"class {label}").mkdir(exist_ok=True)
            Image.fromarray(dataset.pixels[row]).save(Path(folder, f"class {label}", f"{row}.png"))
        options = {
            "--data": folder,
            "--out": out,
            "--classes": ",".join(f"class {number}" for number in range(classes)),
            "--mean": ",".join(map(str, MEAN)),
            "--std": ",".join(map(str, STD)),
            "--sweep-images": 0,
            "--device": "cpu",
        }
        words = [f"{flag}={value}" for flag, value in options.items()]
        try:
            main(["import", str(plain_resnet(classes)), *words, "--no-images", *flags])
        except SystemExit as ending:
            if ending.code:
                raise


MODELS = {
    # The peers draw from one view of an image, so Demur gets a copy of its model that does too.
    "cifar10": partial(cifar10_with, views=1),
    "resnet50-10": lambda out: import_resnet(out, 10),
    "resnet50-1000": lambda out: import_resnet(out, 1000),
    "resnet50-10-int8": lambda out: import_resnet(out, 10, "--int8"),
    "cifar10-int8": partial(cifar10_with, views=1, int8=True),
    "cifar10-4-views": partial(cifar10_with, views=4),
    "cifar10-lenet": partial(shutil.copytree, shipped_store() / "cifar10-lenet"),
}

if __name__ == "__main__":
    STORE.mkdir(parents=True, exist_ok=True)
    if not TEST_IMAGES.exists():
        data, test = cifar10()[0], cifar10()[1][Split.TEST]
        np.savez(TEST_IMAGES, images=data.pixels[test], labels=data.labels[test])
    for name in sys.argv[2:] or MODELS:
        if not (STORE / name).exists():
            print(f"Making {name}.", file=sys.stderr)
            MODELS[name](STORE / name)
