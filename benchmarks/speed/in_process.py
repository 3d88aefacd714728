"""The rows of the 32-pixel models. Demur is timed from pixels to the finished assessment."""

import copy
import statistics

import numpy as np
import torch
from baal.bayesian.caching_utils import LRUCacheModule, MCCachingModule
from baal.bayesian.dropout import MCDropoutModule
from baal.modelwrapper import mc_inference

import demur
from benchmarks.speed import plain
from benchmarks.speed.answers import answers
from benchmarks.speed.places import STORE
from benchmarks.speed.timing import Row, best_of, compared, cost, fastest, ratio, take_turns

T = 100
MANY = 128
JUDGED = 5_000
BY_HAND = "baal 2.1, trunk cached by hand"


def load(name, device):
    return demur.load(STORE / name, device=device)


def one_at_a_time(model, images, policy=None):
    return lambda n: model.assess(images[n % len(images)][None], policy)


def in_batches(model, images, policy):
    return lambda n: model.assess(images[n * MANY % (len(images) - MANY) :][:MANY], policy)


def on_images(images, peers):
    return {name: lambda n, f=call: f(images[n % len(images)]) for name, call in peers.items()}


def through_baal(network, device, name, prepare, replicate=False):
    def run(network, image):
        return mc_inference(network, image, T, replicate)[0].T

    return {
        name + suffix: plain.sampler(
            MCDropoutModule(prepare(copy.deepcopy(network))).eval(), device, layout, run
        )
        for suffix, layout in plain.LAYOUTS.items()
    }


def caching_the_trunk(network):
    """baal's own switch caches each layer. Someone who knows the network can do better."""
    network[0] = LRUCacheModule(network[0])
    return network


def best_peer(model, images, peers):
    """Each peer returns (T, K) logits. Make sure that they vary, around Demur's own mean."""
    ours = model.source.begin(images[:1]).draw(np.arange(1), 0, T)[0]
    for name, call in peers.items():
        theirs = np.asarray(call(images[0]))
        assert theirs.shape == ours.shape, name
        assert 0.6 < theirs.std(axis=0).mean() / ours.std(axis=0).mean() < 1.6, name
        assert (np.abs(theirs.mean(axis=0) - ours.mean(axis=0)) < ours.std(axis=0)).all(), name
    return best_of(on_images(images, peers))


def one_image(images, device):
    model = load("cifar10", device)
    network = plain.torch_network(model.bundle)
    tools = [
        through_baal(network, device, "baal 2.1, tiled", lambda same: same, replicate=True)
        | through_baal(network, device, "baal 2.1, cached", MCCachingModule),
        through_baal(network, device, BY_HAND, caching_the_trunk),
        plain.tiled_in_torch(network, device, T),
    ]
    peers = {name: f for tool in tools for name, f in best_peer(model, images, tool).items()}
    ours = {"float32, all 100 draws": one_at_a_time(model, images)}
    if device == "cpu":
        hurried = one_at_a_time(load("cifar10-int8", device), images, "risk-2-fast")
        ours["int8 and stopping early"] = hurried
    times = take_turns(ours | peers, 7, seconds=0.6)
    for setting in ours:
        for peer in list(peers)[: 3 if "float32" in setting else 2]:
            yield compared(f"`cifar10`, one image, {setting}", times, setting, peer)


def lenet(images, device):
    model = load("cifar10-lenet", device)
    session = plain.session_with_dropout(model.bundle, device)

    def in_onnx_runtime(pixels):
        planes = np.tile(pixels.transpose(2, 0, 1) / np.float32(255), (T, 1, 1, 1))
        return session.run(None, {"pixels": planes})[0]

    tiled = plain.tiled_in_torch(plain.torch_network(model.bundle), device, T)
    peers = best_peer(model, images, tiled)
    peers |= best_peer(model, images, {"tiled in ONNX Runtime, dropout kept": in_onnx_runtime})
    times = take_turns({"demur": one_at_a_time(model, images), **peers}, 5)
    for peer in peers:
        yield compared("`cifar10-lenet`, one image", times, "demur", peer)


def many_images(images, device):
    model = load("cifar10", device)
    side = 1536 if device == "cpu" else 8192
    matrix = torch.rand(side, side, device=device)
    array = matrix.cpu().numpy()
    contenders = {
        "full": in_batches(model, images, "risk-2"),
        "fast": in_batches(model, images, "risk-2-fast"),
        "torch": lambda _: float((matrix @ matrix)[0, 0]),
        **({"NumPy": lambda _: array @ array} if device == "cpu" else {}),
    }
    times = take_turns(contenders, 7)
    best = fastest(times, contenders.keys() - {"full", "fast"})
    work = sum(plain.flops(plain.torch_network(model.bundle), T))
    ours, peak = (
        [flop / t for t in times[name]]
        for flop, name in ((work * MANY, "full"), (2 * side**3, best))
    )
    yield Row(
        f"`cifar10`, many images, at {work / 1e9:.2f} plain GFLOP each",
        f"{statistics.median(ours) / 1e9:.0f} GFLOP/s",
        f"float32 matrix product in {best}",
        f"{statistics.median(peak) / 1e9:.0f} GFLOP/s",
        ratio(ours, peak, "{:.0%}"),
    )
    yield Row(
        "`cifar10`, many images, stopping early",
        f"{MANY / statistics.median(times['fast']):.0f} images/s",
        f"all {T} draws",
        f"{MANY / statistics.median(times['full']):.0f} images/s",
        ratio(times["full"], times["fast"], "{:.2f}x"),
    )


def four_views(images, device):
    fast = answers("cifar10-4-views", JUDGED, "risk-2-fast")
    accepted = ~fast["referred"]
    contenders = {
        "fast": in_batches(load("cifar10-4-views", device), images, "risk-2-fast"),
        f"one view, all {T} draws": in_batches(load("cifar10", device), images, "risk-2"),
    }
    times = {name: np.divide(each, MANY) for name, each in take_turns(contenders, 7).items()}
    measure = (
        f"`cifar10` with four views, `risk-2-fast`: **{fast['samples'].mean() * 4 / T:.2f}** views "
        f"an image on {JUDGED:,}, {accepted.mean():.1%} accepted, "
        f"{1 - fast['right'][accepted].mean():.2%} of those wrong"
    )
    yield cost(measure, times, *contenders)
