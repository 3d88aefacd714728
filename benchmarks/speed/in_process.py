"""The rows that need no server. Demur is timed from pixels to the finished assessment."""

import copy
import statistics

import numpy as np
import torch
from baal.bayesian.caching_utils import MCCachingModule
from baal.bayesian.dropout import MCDropoutModule
from baal.modelwrapper import mc_inference

import demur
from benchmarks.speed import plain
from benchmarks.speed.timing import Row, fastest, milliseconds, ratio, take_turns
from demur.runtime.threads import usable_cores

T = 100
MANY = 256
LAYOUTS = {"": torch.contiguous_format, ", channels last": torch.channels_last}
torch.set_num_threads(usable_cores())
torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False


def planes(images, number):
    return torch.from_numpy(images[number % len(images)]).permute(2, 0, 1)[None] / 255


def checked(model, images, contenders):
    """Each peer returns (T, K) logits. Make sure that they vary, around Demur's own mean."""
    ours = model.source.begin(images[:1]).draw(np.arange(1), 0, T)[0]
    for name, call in contenders.items():
        theirs = np.asarray(call(0))
        assert theirs.shape == ours.shape, name
        assert 0.6 < theirs.std(axis=0).mean() / ours.std(axis=0).mean() < 1.6, name
        assert (np.abs(theirs.mean(axis=0) - ours.mean(axis=0)) < ours.std(axis=0)).all(), name
    return {"demur": lambda n: model.assess(images[n % len(images)][None]), **contenders}


def torch_contenders(model, images, device, with_baal):
    def sampler(network, layout, run):
        network = network.to(device, memory_format=layout)

        @torch.inference_mode()
        def call(number):
            return run(network, planes(images, number).to(device), layout).cpu()

        return call

    def tiled(network, image, layout):
        return network(image.expand(T, -1, -1, -1).contiguous(memory_format=layout))

    def through_baal(replicate):
        return lambda network, image, _: mc_inference(network, image, T, replicate)[0].T

    contenders = {}
    for suffix, layout in LAYOUTS.items():
        network = plain.torch_network(model.bundle)
        if with_baal:
            sampling = MCDropoutModule(copy.deepcopy(network)).eval()
            cached = MCDropoutModule(MCCachingModule(copy.deepcopy(network))).eval()
            contenders[f"baal 2.1, tiled{suffix}"] = sampler(sampling, layout, through_baal(True))
            contenders[f"baal 2.1, cached{suffix}"] = sampler(cached, layout, through_baal(False))
        for layer in network.layers:
            layer.train(isinstance(layer, torch.nn.Dropout))
        contenders[f"tiled in torch{suffix}"] = sampler(network, layout, tiled)
    return contenders


def compared(measure, times, prefixes):
    for prefix in prefixes:
        best = fastest(times, [name for name in times if name.startswith(prefix)])
        ours, theirs = times["demur"], times[best]
        yield Row(measure, milliseconds(ours), best, milliseconds(theirs), ratio(theirs, ours))


def one_image(images, device):
    model = demur.load("cifar10", device=device)
    times = take_turns(checked(model, images, torch_contenders(model, images, device, True)), 7)
    yield from compared("`cifar10`, one image", times, ("baal", "tiled in torch"))


def lenet(images, device):
    model = demur.load("cifar10-lenet", device=device)
    session = plain.session_with_dropout(model.bundle, usable_cores(), device)
    contenders = torch_contenders(model, images, device, False)
    contenders["tiled in ONNX Runtime, dropout kept"] = lambda number: session.run(
        None, {"pixels": planes(images, number).repeat(T, 1, 1, 1).numpy()}
    )[0]
    times = take_turns(checked(model, images, contenders), 7, seconds=0.4)
    yield from compared("`cifar10-lenet`, one image", times, ("tiled in torch", "tiled in ONNX"))


def many_images(images, device):
    model = demur.load("cifar10", device=device)
    side = 1536 if device == "cpu" else 8192
    matrix = torch.rand(side, side, device=device)
    array = matrix.cpu().numpy()

    def under(policy):
        return lambda n: model.assess(images[n * MANY % (len(images) - MANY) :][:MANY], policy)

    contenders = {
        "full": under("risk-2"),
        "fast": under("risk-2-fast"),
        "torch": lambda _: float((matrix @ matrix)[0, 0]),
        **({"NumPy": lambda _: array @ array} if device == "cpu" else {}),
    }
    times = take_turns(contenders, 9)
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

    # The same threshold on both sides, so that only the stopping differs.
    policies = model.bundle.policies
    policies["unhurried"] = policies["risk-2-fast"].model_copy(update={"stopping": None})
    model.bundle.policy_versions["unhurried"] = ""
    fast, full = (model.assess(images, policy) for policy in ("risk-2-fast", "unhurried"))
    decisions = [
        [(r.referral.refer, r.prediction.label) for r in results] for results in (fast, full)
    ]
    same = np.mean([first == second for first, second in zip(*decisions, strict=True)])
    yield Row(
        f"Stopping early, many images: {np.mean([r.samples for r in fast]):.0f} draws on "
        f"average, the same decision on {same:.2%} of {len(images):,}",
        f"{MANY / statistics.median(times['fast']):.0f} images/s",
        f"all {T} draws",
        f"{MANY / statistics.median(times['full']):.0f} images/s",
        ratio(times["full"], times["fast"], "{:.2f}x"),
    )
