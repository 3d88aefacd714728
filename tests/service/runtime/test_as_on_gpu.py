"""Replays and sums on the device, with the CPU standing in for the GPU."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from demur.bundles import View
from demur.core.errors import DeviceError
from demur.core.settings import Settings
from demur.models import loading
from demur.models.loading import open_predictor
from demur.runtime import replays, session
from demur.tasks.totals import ClassSums
from demur_training.make.views import with_views
from tests.support.tasks import mask_bundle, number_bundle
from tests.support.toy import many_classes_bundle, toy_bundle

RANDOM = np.random.default_rng(0)
PIXELS = RANDOM.integers(256, size=(21, 8, 8, 3), dtype=np.uint8)
LARGE = [RANDOM.integers(256, size=(*size, 3), dtype=np.uint8) for size in ((40, 70), (150, 90))]
ON_CPU, AS_ON_GPU = Settings(device="cpu"), Settings(device="cpu", as_on_gpu=True)


def four_views(folder):
    views = [View(), View(mirror=True), View(turns=1), View(right=1)]
    return with_views(toy_bundle(folder, policies={}), views, folder)


CASES = {
    "few classes": (toy_bundle, PIXELS),
    "many classes": (lambda folder: many_classes_bundle(folder, 200), PIXELS),
    "views": (four_views, PIXELS),
    "numbers": (number_bundle, PIXELS),
    "masks": (lambda folder: mask_bundle(folder, tile=128, stride=2), LARGE),
    "fixed tiles": (lambda folder: mask_bundle(folder, tile=128, fixed_tiles=True), LARGE),
}


def scores(predictor, images):
    steps = [step.summary for step in predictor.sample(images)]
    return {name: np.concatenate([s.scores[name] for s in steps]) for name in steps[0].scores}


@pytest.mark.parametrize("case", CASES)
def test_scores_are_the_cpus_and_need_no_plain_run(case, tmp_path, monkeypatch):
    build, images = CASES[case]
    bundle = build(tmp_path / "model")
    expected = scores(open_predictor(bundle, ON_CPU), images)
    predictor = open_predictor(bundle, AS_ON_GPU)
    assert predictor.settings.cuda_graphs == "auto"
    if case != "masks":
        monkeypatch.delattr(session.Graph, "run")
    if case in ("many classes", "masks", "fixed tiles"):
        monkeypatch.delattr(type(predictor.task), "to_draws")
    for count in (1, 2, 3, len(images)):
        for name, values in scores(predictor, images[-count:]).items():
            assert values == pytest.approx(expected[name][-count:], abs=1e-5), name


def test_outputs_in_use_are_not_written_over(tmp_path):
    bundle, one = toy_bundle(tmp_path / "model"), np.arange(1)
    source, exact = (open_predictor(bundle, each).source for each in (AS_ON_GPU, ON_CPU))
    expected = exact.begin(PIXELS).draw(np.arange(len(PIXELS)), 0, 100)
    batches = [source.begin(image[None]) for image in PIXELS[:3]]
    found = np.concatenate([batch.draw(one, 0, 100) for batch in batches])
    assert found == pytest.approx(expected[:3], abs=1e-5)
    del batches
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda image: source.begin(image[None]).draw(one, 0, 100), PIXELS))
    assert np.concatenate(found) == pytest.approx(expected, abs=1e-5)


def test_a_replay_that_ignores_its_inputs_is_given_up_at_the_start(tmp_path, monkeypatch, caplog):
    really_bind = session.Graph.bind

    def stuck(self, *arguments, **options):
        really_bind(self, *arguments, **options)()
        return lambda: None

    monkeypatch.setattr(session.Graph, "bind", stuck)
    monkeypatch.setattr(loading.log, "handlers", [caplog.handler])
    predictor = open_predictor(bundle := toy_bundle(tmp_path / "model"), AS_ON_GPU)
    assert "runs without CUDA graphs. A replayed CUDA graph gives another" in caplog.text
    expected = scores(open_predictor(bundle, ON_CPU), PIXELS)["sigma_pred"]
    assert scores(predictor, PIXELS)["sigma_pred"] == pytest.approx(expected, abs=1e-5)


def test_nothing_is_recorded_after_the_start(tmp_path, monkeypatch):
    predictor = open_predictor(toy_bundle(tmp_path / "model"), AS_ON_GPU)
    monkeypatch.delattr(replays.ReplayingGraph, "_record")
    assert predictor.assess(PIXELS, samples=7)[0].samples == 7


def test_a_device_that_sums_wrongly_is_refused(tmp_path, monkeypatch):
    unpack = ClassSums.unpack

    def skewed(*arguments):
        sums = unpack(*arguments)
        return replace(sums, entropies=sums.entropies * 0.99)

    monkeypatch.setattr(ClassSums, "unpack", skewed)
    with pytest.raises(DeviceError, match="sums up the draws"):
        open_predictor(many_classes_bundle(tmp_path / "model", 200), AS_ON_GPU)
