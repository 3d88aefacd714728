"""What doubt costs over the plain network, for an imported ResNet-50 and for masks."""

import io
import warnings
from pathlib import Path

import numpy as np
import torch
from baal.bayesian.caching_utils import MCCachingModule
from PIL import Image

import demur
from benchmarks.speed import plain
from benchmarks.speed.answers import answers
from benchmarks.speed.in_process import (
    BY_HAND,
    JUDGED,
    T,
    caching_the_trunk,
    in_batches,
    load,
    on_images,
    through_baal,
)
from benchmarks.speed.load import jpeg
from benchmarks.speed.places import MEAN, STD, WORK, plain_resnet
from benchmarks.speed.timing import Row, best_of, compared, cost, take_turns
from demur.core.settings import read_settings
from demur.monitor.guard.guards import Guards
from demur.monitor.ledger.counts import ALL_TRAFFIC
from demur.monitor.webhooks.outbox import Outbox
from demur.storage.database import Database

PLAIN = "one plain pass in ONNX Runtime"
NUCLEI = Path("model_store/nuclei")
SAMPLE = Path("app/demur/web/static/samples/nuclei.jpg")
RESNET_JUDGED = 1_000


def jpegs(images):
    return [jpeg(image, (224, 224)) for image in images[:16]]


def from_bytes(model, files):
    return lambda n: model.predict(files[n % len(files)])


def with_the_guard(model, files):
    """As the service answers an upload, without HTTP and the record."""
    settings = read_settings(data_dir=WORK / "data")
    database = Database(settings)
    guards = Guards(database, Outbox(database, enabled=False))

    def answer(n):
        guards.admit(model.bundle, ALL_TRAFFIC)
        reply = model.predict(files[n % len(files)])
        return guards.apply(model.bundle, [reply], settings.audit_rate)[0]

    assert answer(0).referral.guard.state != "unwatched"
    return answer


def decoded(file):
    return np.array(Image.open(io.BytesIO(file)))


def resnet(images, device):
    files = jpegs(images)
    planes = np.float32((decoded(files[0]) / 255 - MEAN) / STD).transpose(2, 0, 1)[None].copy()
    for classes in (10, 1000):
        model = load(f"resnet50-{classes}", device)
        session = plain.session(plain_resnet(classes), device)
        feed = {session.get_inputs()[0].name: planes}
        logits = model.source.begin(model.read(files[0])[None]).plain()[0]
        assert np.allclose(session.run(None, feed)[0], logits, atol=1e-3)
        assert model.predict(files[0]).novelty.value is not None
        bare = {PLAIN: lambda _, session=session, feed=feed: session.run(None, feed)}
        times = take_turns({"demur": with_the_guard(model, files), **bare}, 25, seconds=0.4)
        measure = f"ResNet-50, {classes:,} classes, from a 224-pixel JPEG through the guard"
        yield cost(measure, times, "demur", PLAIN)


def through_laplace(images, device):
    from laplace import Laplace

    peers = {}
    planes = torch.from_numpy(images).permute(0, 3, 1, 2) / 255
    data = torch.utils.data.TensorDataset(planes, torch.arange(len(planes)) % 10)
    for structure in ("kron", "diag"):
        network = plain.torch_classifier(plain_resnet(10)).to(device)
        posterior = Laplace(network, "classification", "last_layer", structure)
        posterior.fit(torch.utils.data.DataLoader(data, 4))
        for kind in ("glm", "nn"):

            def run(_, image, posterior=posterior, kind=kind):
                return posterior.predictive_samples(image, kind, T)[:, 0]

            name = f"laplace-torch 0.5, {structure}, {kind}, channels last"
            peers[name] = plain.sampler(network, device, torch.channels_last, run)
    return peers


def resnet_peers(images, device):
    """The peers get decoded pixels, and are spared normalising them."""
    files = jpegs(images)
    pixels = np.array([decoded(file) for file in files])
    with_dropout = plain.torch_classifier(plain_resnet(10), dropout=0.1)
    by_layer = through_baal(with_dropout, device, "baal 2.1, cached", MCCachingModule)
    with warnings.catch_warnings(action="ignore"):
        tools = [
            through_laplace(pixels[:4], device),
            through_baal(with_dropout, device, BY_HAND, caching_the_trunk),
            # It takes seconds, so only its usually faster layout is tried.
            dict([by_layer.popitem()]),
        ]
        for name, call in (each for tool in tools for each in tool.items()):
            draws = call(pixels[-1])
            assert draws.shape == (T, 10), name
            assert draws.std(dim=0).max() > 0, name
        peers = {name: f for tool in tools for name, f in best_of(on_images(pixels, tool)).items()}
        ours = {"float32": from_bytes(load("resnet50-10", device), files)}
        if device == "cpu":
            ours["int8"] = from_bytes(load("resnet50-10-int8", device), files)
        times = take_turns(ours | peers, 5, seconds=0.4)
    for precision in ours:
        for peer in list(peers)[: 3 if precision == "float32" else 2]:
            measure = f"ResNet-50, 10 classes, {precision}, from bytes"
            yield compared(measure, times, precision, peer, "{:.2f}x")


def nuclei(images, device):
    model = demur.load(NUCLEI, device=device)
    sample, rows = model.read(SAMPLE), np.arange(512)
    image = sample.take(rows, 0, mode="wrap").take(rows, 1, mode="wrap")
    planes = image.transpose(2, 0, 1)[None] / np.float32(255)
    bare = plain.without_noise(model.bundle, device)
    contenders = {
        "demur": lambda _: model.assess([image], include=("mask", "maps")),
        PLAIN: lambda _: bare(planes),
    }
    measure = f"`nuclei`, 512 by 512, T = {model.bundle.manifest.samples}, with its mask and maps"
    yield cost(measure, take_turns(contenders, 9, seconds=0.5), *contenders)


def int8(images, device):
    if device != "cpu":
        return
    files = jpegs(images)
    cases = [
        ("ResNet-50, from bytes", "resnet50-10", RESNET_JUDGED, lambda m: from_bytes(m, files)),
        ("`cifar10`, 128 images", "cifar10", JUDGED, lambda m: in_batches(m, images, "risk-2")),
    ]
    for work, name, count, timed in cases:
        names = {"int8": f"{name}-int8", "float32": name}
        times = take_turns({kind: timed(load(each, device)) for kind, each in names.items()}, 7)
        yield compared(f"{work}, int8", times, *names, "{:.2f}x")
        rounded, exact = (100.0 * answers(each, count)["right"] for each in names.values())
        change = rounded - exact
        margin = 1.96 * change.std(ddof=1) / np.sqrt(count)
        yield Row(
            f"Its accuracy on {count:,} of CIFAR-10's test images",
            f"{rounded.mean():.2f}%",
            "float32",
            f"{exact.mean():.2f}%",
            f"**{change.mean():+.2f} points** (±{margin:.2f} at 95%)",
        )
