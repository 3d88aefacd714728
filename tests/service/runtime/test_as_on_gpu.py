"""Replays and sums on the device, with the CPU standing in for the GPU."""

import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from demur.bundles import View
from demur.core.errors import DeviceError
from demur.core.settings import Settings
from demur.models import loading
from demur.models.loading import open_predictor
from demur.runtime import gpu_graph, replays, session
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
        monkeypatch.delattr(gpu_graph.GpuGraph, "run")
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
    really_bind = gpu_graph.GpuGraph.bind

    def stuck(self, *arguments, **options):
        really_bind(self, *arguments, **options)()
        return lambda: None

    monkeypatch.setattr(gpu_graph.GpuGraph, "bind", stuck)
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


@pytest.fixture
def plannings(monkeypatch):
    """Each run for which cuDNN would plan again: its session last ran another shape."""
    found, last, run = [], weakref.WeakKeyDictionary(), session.Graph._run_once

    def watched(self, opened, inputs, place):
        shapes = gpu_graph._shapes(inputs)
        if "pixel_bytes" in inputs and last.get(opened) != shapes:
            found.append(shapes)
        last[opened] = shapes
        return run(self, opened, inputs, place)

    monkeypatch.setattr(session.Graph, "_run_once", watched)
    return found


def tiles_of(heights):
    return [RANDOM.integers(256, size=(height, 32, 3), dtype=np.uint8) for height in heights]


def test_shapes_that_take_turns_stop_being_planned(tmp_path, plannings):
    bundle, images = mask_bundle(tmp_path / "model", tile=128, stride=2), tiles_of((32, 64, 96))
    predictor = open_predictor(bundle, AS_ON_GPU)
    for _ in range(3):
        scores(predictor, images)
    assert plannings
    plannings.clear()
    found = scores(predictor, images)
    assert plannings == []
    for name, values in scores(open_predictor(bundle, ON_CPU), images).items():
        assert found[name] == pytest.approx(values, abs=1e-5), name


def test_further_sessions_are_few_and_go_to_the_commonest_shapes():
    opened = []
    plans = gpu_graph.Plans("first", lambda: opened.append(1) or "further", 2, lambda: None)
    for shape in "abcdefgh" * 20:
        plans.session_for(shape)
    assert len(opened) == 2
    assert [plans.session_for(shape) for shape in "xyz" * 50][-3:] == [*["further"] * 2, "first"]
    assert len(opened) == 4


def test_further_sessions_give_way_when_memory_runs_out(tmp_path, monkeypatch):
    predictor = open_predictor(mask_bundle(tmp_path / "model", tile=128, stride=2), AS_ON_GPU)
    images, run = tiles_of((32, 64, 96)), session.Graph._run_once
    expected = scores(predictor, images * 3)

    def cramped(*arguments):
        if any(plans._further for plans in gpu_graph.Plans.everyone):
            raise RuntimeError("Failed to allocate memory")
        return run(*arguments)

    assert any(plans._further for plans in gpu_graph.Plans.everyone)
    monkeypatch.setattr(session.Graph, "_run_once", cramped)
    for name, values in scores(predictor, images * 3).items():
        assert values == pytest.approx(expected[name], abs=1e-5), name
