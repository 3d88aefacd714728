"""One image with T = 100, from pixels to the decision, against the image tiled in torch."""

import numpy as np

from benchmarks.gpu.material import disc
from benchmarks.gpu.models import SHIPPED, TINY, existing, imported
from benchmarks.speed import plain
from benchmarks.speed.timing import best_of, compared, take_turns
from demur.models.loading import open_predictor
from demur_training.make.views import with_views

T = 100


def _rows(measure, bundle, network, settings, rounds):
    """Without a network for torch, it is compared only with itself without CUDA graphs."""
    model = open_predictor(bundle, settings)
    without = open_predictor(bundle, settings.model_copy(update={"cuda_graphs": "off"}))
    pixels = disc(np.random.default_rng(0), bundle.manifest.preprocessing.width, 0)[0]
    peers = {}
    if network:
        tiled = plain.tiled_in_torch(network, settings.device, T)
        peers = best_of({name: lambda _, call=call: call(pixels) for name, call in tiled.items()})
    peers["Demur without CUDA graphs"] = lambda _: without.assess(pixels[None])
    times = take_turns({"demur": lambda _: model.assess(pixels[None]), **peers}, rounds)
    return [compared(measure, times, "demur", peer) for peer in peers]


def time_cifar10(work, settings):
    shipped = existing(SHIPPED / "cifar10")
    (work / "one-view").mkdir()
    bundle = with_views(shipped, shipped.manifest.views[:1], work / "one-view")
    rounds = 1 if settings.as_on_gpu else 7
    rows = _rows("`cifar10`, one view", bundle, plain.torch_network(bundle), settings, rounds)
    return rows + _rows("`cifar10`, as shipped", shipped, None, settings, rounds)


def time_resnet(work, settings):
    """A CPU would need many minutes for ResNet-50 in batches of 64, so it gets a tiny one."""
    name, form, rounds = ("A tiny ResNet", TINY, 1) if settings.as_on_gpu else ("ResNet-50", {}, 7)
    rows = []
    for classes in (10,) if settings.as_on_gpu else (10, 1000):
        out = work / f"resnet-{classes}"
        bundle = imported(classes, "--draws laplace", work, out, settings.device, form)
        network = plain.torch_classifier(out.with_suffix(".onnx"), dropout=0.1)
        rows += _rows(f"{name}, imported, {classes:,} classes", bundle, network, settings, rounds)
    return rows


TIMINGS = {"time-cifar10": time_cifar10, "time-resnet": time_resnet}
