"""Views and ensembles, on small linear models for which the place of a pixel matters."""

import json
import shutil
from functools import partial

import numpy as np
import onnx
import pytest
from onnx import helper
from PIL import Image, ImageOps
from scipy import ndimage, special

import demur
from demur.bundles import Bundle, View
from demur.core.settings import Settings
from demur.runtime.trunk import Trunk
from demur_training.calibration.observations import observe
from demur_training.calibration.unfamiliar import chosen_share
from demur_training.data import Split, load_dataset
from demur_training.data.history import History
from demur_training.graphs.builder import Builder, float_tensor
from demur_training.make.retraining.origin import Origin
from demur_training.make.views import choose_views, list_views, with_views
from demur_training.tasks import TASKS
from demur_training.tasks.reading import open_source
from tests.support import data
from tests.support.predictors import draws

CLASSES = ("red", "green", "blue")
PIXELS = np.random.default_rng(0).integers(256, size=(5, 8, 8, 3), dtype=np.uint8)
QUICK = ("--sweep-images", 0, "--no-images")


def weights_of(seed):
    """(C, H, W, K): mostly the mean of each channel."""
    wobble = np.random.default_rng(seed).normal(0, 0.25, (3, 8, 8, 3))
    return np.eye(3)[:, None, None] / 5 + wobble - wobble.mean(axis=(1, 2), keepdims=True)


def write_linear(path, weights, classes=CLASSES):
    graph, count = Builder("t"), len(classes)
    flat = graph.add("Flatten", "image")
    graph.add("MatMul", flat, graph.constant(weights.reshape(-1, count)), output="scores")
    ends = [float_tensor("image", "N", *weights.shape[:3])], [float_tensor("scores", "N", count)]
    model = helper.make_model(
        helper.make_graph(graph.nodes, "linear", *ends, graph.weights),
        opset_imports=[helper.make_opsetid("", 17)],
        ir_version=8,
    )
    helper.set_model_props(model, {"names": json.dumps(list(classes))})
    onnx.save(model, path)
    return path


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """Two models, of which the second lists its classes backwards."""
    folder = tmp_path_factory.mktemp("onnx")
    second = write_linear(folder / "b.onnx", weights_of(1)[..., ::-1], CLASSES[::-1])
    return write_linear(folder / "a.onnx", weights_of(0)), second


@pytest.fixture(scope="module")
def colours(tmp_path_factory):
    return data.write_colours(tmp_path_factory.mktemp("colours"), 900, blur=38)


@pytest.fixture(scope="module")
def ensemble(files, colours, tmp_path_factory):
    """Two members with Laplace draws, on three views."""
    out = tmp_path_factory.mktemp("store") / "ensemble"
    flags = ("--data", colours, "--views", 3, "--samples", 20, *QUICK)
    assert data.demur("import", *files, "--out", out, *flags) is None
    return demur.load(out)


@pytest.fixture
def plain_pair(files, tmp_path):
    assert data.demur("import", *files, "--out", tmp_path / "pair") is None
    return Bundle.open(tmp_path / "pair")


@pytest.fixture
def trunk_rows(monkeypatch):
    """How many images each run of any trunk took."""
    counts, run = [], Trunk.run
    monkeypatch.setattr(Trunk, "run", lambda self, p: counts.append(len(p)) or run(self, p))
    return counts


def dataset_for(bundle, folder):
    source = open_source(folder).with_classes(bundle.manifest.classes)
    return load_dataset(source, bundle.manifest.preprocessing)


def test_each_draw_is_one_member_on_one_view(plain_pair):
    views = [View(), View(mirror=True, turns=1), View(right=2, down=-1)]
    model = demur.load(with_views(plain_pair, views, plain_pair.folder).folder)
    turned = [ImageOps.mirror(Image.fromarray(image)).rotate(90) for image in PIXELS]
    shifted = ndimage.shift(PIXELS, (0, -1, 2, 0), order=0, mode="mirror")
    logits = [
        np.einsum("nhwc,chwk->nk", np.array(images) / 255, weights_of(seed))
        for images in (PIXELS, turned, shifted)
        for seed in (0, 1)
    ]
    expected = special.softmax(np.stack(logits, axis=1), axis=2)
    assert draws(model, PIXELS) == pytest.approx(expected, abs=1e-5)
    assert model.predict(PIXELS[0]).uncertainty.mutual_information > 0
    first = model.source.members[0].begin(PIXELS).features
    assert (model.source.begin(PIXELS).features == first).all()


@pytest.mark.parametrize(
    ("kinds", "changes"),
    [
        (["upend"], [np.flipud]),
        (["flip", "upend"], [np.fliplr, np.flipud, lambda image: image[::-1, ::-1]]),
        (["turn"], [partial(np.rot90, k=turns) for turns in (2, 1, 3)]),
    ],
)
def test_views_hold_only_the_changes_that_are_allowed(kinds, changes):
    found = [view.apply(PIXELS)[0] for view in list_views(kinds, 16, 8)]
    assert np.array_equal(found, [PIXELS[0], *(change(PIXELS[0]) for change in changes)])


def test_a_draw_is_the_same_however_it_is_asked_for(ensemble):
    whole = ensemble.source.begin(PIXELS).draw(np.arange(5), 0, 45)
    batch = ensemble.source.begin(PIXELS)
    for images, start, stop in ([3, 1], 5, 6), ([0, 3], 5, 12), ([4], 11, 45), ([2], 0, 9):
        found = batch.draw(np.array(images), start, stop)
        assert found == pytest.approx(whole[images, start:stop], abs=1e-4)
    assert len(np.unique(whole[0, :, 0])) == 45


@pytest.mark.parametrize("source", ["sgld", "dropout"])
@pytest.mark.usefixtures("no_report")
def test_views_combine_with_the_other_sources(files, colours, tmp_path, source):
    flags = ("--data", colours, "--draws", source, "--samples", 6, *QUICK)
    assert data.demur("import", files[0], "--out", tmp_path / "two", "--views", 2, *flags) is None
    two = demur.load(tmp_path / "two")
    one = demur.load(with_views(two.bundle, [View()], tmp_path).folder)
    expected = [draws(one, PIXELS)[:, :3], draws(one, PIXELS[:, :, ::-1])[:, 3:]]
    assert draws(two, PIXELS) == pytest.approx(np.concatenate(expected, axis=1), abs=1e-5)


def test_the_version_covers_views_members_and_their_shares(ensemble):
    manifest = ensemble.bundle.manifest
    changes = [
        {},
        {"further_views": manifest.further_views[::-1]},
        {"further_members": ()},
        {"samples": 21},
        {"files": manifest.files | {"head-2.onnx": "0"}},
    ]
    assert len({manifest.model_copy(update=change).version for change in changes}) == len(changes)


def test_a_fault_in_a_later_pass_stops_the_model_from_loading(ensemble, tmp_path, monkeypatch):
    folder = shutil.copytree(ensemble.bundle.folder, tmp_path / "copy")
    (folder / "trunk-2.onnx").write_bytes(b"")
    with pytest.raises(demur.BundleError, match=r"copy/trunk-2\.onnx is damaged"):
        demur.load(folder)
    monkeypatch.setattr(View, "apply", lambda _, pixels: pixels)
    with pytest.raises(demur.BundleError, match="differ from"):
        demur.load(ensemble.bundle.folder)


def test_a_fast_policy_runs_further_passes_only_in_doubt(ensemble, colours, tmp_path, trunk_rows):
    flags = ("--rule", "risk", "--max-error", "5%", "--fast", "--out", tmp_path / "fast")
    assert data.demur("calibrate", ensemble.bundle.folder, colours, *flags) is None
    model = demur.load(tmp_path / "fast")
    policy, dataset = model.bundle.policies["risk-5-fast"], dataset_for(model.bundle, colours)
    replay = observe(model, dataset, np.arange(900), "", stoppings=[policy.stopping]).decide(policy)
    trunk_rows.clear()
    served = model.assess(dataset.pixels, "risk-5-fast")
    assert [result.referral.refer for result in served] == replay.referred.tolist()
    assert [r.prediction.label for r in served] == [CLASSES[k] for k in replay.predicted]
    assert {result.samples for result in served if result.referral.refer} == {20}
    assert sum(trunk_rows) == np.take([1, 2, 4, 6], replay.look).sum() < 3 * 900


def test_the_report_gives_each_source_without_running_it_again(
    ensemble, colours, trunk_rows, monkeypatch
):
    monkeypatch.setattr("demur.core.stats.bootstrap.RESAMPLES", 200)
    dataset, rows = dataset_for(ensemble.bundle, colours), np.arange(0, 900, 2)
    metrics = (
        TASKS["classification"]
        .measure(ensemble, dataset, rows, sweep_images=5, show_images=False)
        .metrics
    )
    # Six passes of each image and of 5 at 7 levels of noise, and a few of one for the timing.
    assert 0 < sum(trunk_rows) - 6 * (450 + 5 * 7) < 300
    assert [point.level for point in metrics.fewer_samples] == [2, 5, 10, 20]
    found = metrics.sources
    assert {name: (source.passes, source.draws) for name, source in found.items()} == {
        "noise": (1, 4),
        "noise + 3 views": (3, 10),
        "noise + 2 members": (2, 7),
        "noise + 3 views + 2 members": (6, 20),
    }
    of_members = draws(ensemble, dataset.pixels[rows])[:, :7].mean(axis=1)
    nll = -np.log(of_members[np.arange(450), dataset.labels[rows]]).mean()
    gain = found["noise + 2 members"].gains["NLL"]
    assert gain.with_draws == pytest.approx(nll, rel=1e-4)
    logits = np.einsum("nhwc,chwk->nk", dataset.pixels[rows] / 255, weights_of(0))
    plain = -special.log_softmax(logits, axis=1)[np.arange(450), dataset.labels[rows]].mean()
    assert gain.plain == pytest.approx(plain, rel=1e-4)
    assert gain.difference.low < nll - gain.plain < gain.difference.high
    assert "noise + 2 members" in (ensemble.bundle.folder / "report.html").read_text()


def test_digits_are_never_mirrored_or_turned_even_if_the_model_does_not_mind(digits, tmp_path):
    file = write_linear(tmp_path / "blind.onnx", np.ones((1, 8, 8, 10)) / 9, "0123456789")
    assert data.demur("import", file, "--out", tmp_path / "blind") is None
    bundle = Bundle.open(tmp_path / "blind")
    dataset = dataset_for(bundle, digits)
    for rows in (np.arange(0, 1_797, 6), np.arange(0, 1_797, 50), np.arange(0, 1_797, 180)):
        views = choose_views(bundle, dataset, rows, 4, Settings())
        assert views == list_views(["shift"], 4, 8)


def test_changes_that_harm_the_model_or_that_training_left_out_are_not_used(
    plain_pair, colours, tmp_path, capsys
):
    dataset, rows = dataset_for(plain_pair, colours), np.arange(0, 900, 2)
    assert choose_views(plain_pair, dataset, rows, 4, Settings(), ["flip", "noise"]) == [
        View(),
        View(mirror=True),
    ]
    assert "allow only 2" in capsys.readouterr().err

    # It answers by the left half, and the right half of these images is another's.
    left = np.eye(3)[:, None, None] * (np.arange(8) < 4)[:, None] * np.ones((8, 1, 1))
    data.demur("import", write_linear(tmp_path / "left.onnx", left), "--out", tmp_path / "left")
    halves = np.array(dataset.pixels)
    halves[:, :, 4:] = halves[np.random.default_rng(0).permutation(900), :, 4:]
    object.__setattr__(dataset, "pixels", halves)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("demur_training.make.views.could_occur", lambda *_: True)
        views = choose_views(Bundle.open(tmp_path / "left"), dataset, rows, 4, Settings(), ["flip"])
    assert views == [View()]
    assert "No mirrors: they raise the error" in capsys.readouterr().err


@pytest.mark.usefixtures("no_report")
def test_tune_gives_views_to_a_bundle_and_certifies_it_again(ensemble, colours, tmp_path):
    flags = ("--views", 2, *QUICK, "--out")
    first = (ensemble.bundle.folder, colours, "--max-unfamiliar", "3%")
    assert data.demur("tune", *first, *flags, tmp_path / "two") is None
    tuned = demur.load(tmp_path / "two").bundle
    assert (len(tuned.manifest.passes), tuned.policies["risk-5"].evidence.images) == (4, 615)
    assert chosen_share(tuned) == 0.03
    card = (tmp_path / "two" / "MODEL_CARD.md").read_text()
    assert all(words in card for words in (tuned.version, "2 views and 2 networks", "a.onnx"))
    assert card.count("## Figures") == card.count("## Limits") == 1
    assert Origin.of(tuned).request.paths == (str(colours),)

    others = data.write_colours(tmp_path / "others", 90, seed=1)
    assert data.demur("tune", tuned.folder, others, *flags, tmp_path / "raw") is None
    raw = Bundle.open(tmp_path / "raw")
    assert list(raw.policies) == ["uncalibrated"]
    assert len(History.of(raw).used[Split.VALIDATION]) == 135 + 90


def test_what_cannot_be_an_ensemble_is_named(files, tmp_path):
    def refusal(*arguments):
        return data.demur("import", files[0], *arguments, "--out", tmp_path / "out")

    small = write_linear(tmp_path / "small.onnx", weights_of(0)[:, :4, :4])
    pink = write_linear(tmp_path / "pink.onnx", weights_of(1), ("pink", "green", "blue"))
    (tmp_path / "labels.csv").write_text("path,label\n")
    assert "takes 8 by 8 by 3 and the ONNX file small.onnx takes 4 by 4" in refusal(small)
    assert "has 'pink'" in refusal(pink)
    assert "would add nothing" in refusal(files[0])
    assert "labels go with --data" in refusal(tmp_path / "labels.csv")
    assert "--views needs labelled images" in refusal("--views", 2)
    assert not (tmp_path / "out").exists()


@pytest.mark.usefixtures("no_report")
def test_training_gives_members_of_their_own_seeds_and_views_that_suit(tmp_path):
    from demur_training.make.training.checkpoints import EarlierRun

    colours, out = data.write_colours(tmp_path / "colours", 240), tmp_path / "pair"
    flags = ("--net", "compact", "--epochs", 1, "--augment", "shift", "--samples", 3, *QUICK)
    assert data.demur("train", colours, "--out", out, "--members", 2, "--views", 2, *flags) is None
    manifest = demur.load(out).bundle.manifest
    assert (manifest.views, manifest.samples) == ((View(), View(right=1, down=1)), 4)
    assert manifest.files["trunk.onnx"] != manifest.files["trunk-2.onnx"]
    assert "--views 2 --members 2" in (out / "MODEL_CARD.md").read_text()
    assert [EarlierRun.open(out, member).settings["seed"] for member in range(3)] == [0, 1, 0]
    frozen = ("--net", "hf:any", "--freeze", "--members", 2, "--out", tmp_path / "frozen")
    assert "try --views" in data.demur("train", colours, *frozen)
