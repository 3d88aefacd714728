"""The GPU path's logic on the CPU provider, and the path itself where there is a GPU."""

import json
import platform
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

import demur
from demur.bundles.bundle import Bundle
from demur.models.discovery import shipped_store
from demur.models.loading import warm_up
from demur.runtime import session
from demur.runtime.draws.reference import probe, reference_file
from demur.runtime.gpu_graph import on_host
from demur.runtime.threads import usable_cores
from demur.runtime.tuning import ON_CPU, ON_CUDA
from demur_training.writing import add_file, copy_files
from tests.support import data
from tests.support.predictors import draws, unchecked

PIXELS = np.random.default_rng(0).integers(256, size=(70, 8, 8, 3), dtype=np.uint8)


@pytest.fixture
def toy(store):
    return Bundle.open(store / "colours")


def test_padding_leaves_only_the_warmed_shapes_and_masks_are_uploaded_once(toy, monkeypatch):
    shapes, uploads, run, upload = set(), [], session.Graph.run, session.Graph.upload

    def watched_run(self, inputs, to_host):
        on_host = {name: value for name, value in inputs.items() if isinstance(value, np.ndarray)}
        assert set(on_host) in ({"pixel_bytes"}, {"images", "draws"})
        shapes.add(tuple(value.shape for value in on_host.values()))
        return run(self, inputs, to_host)

    expected = draws(unchecked(toy), PIXELS)
    monkeypatch.setattr(session.Graph, "run", watched_run)
    monkeypatch.setattr(session.Graph, "upload", lambda *args: uploads.append(1) or upload(*args))
    predictor = unchecked(toy, tuning=ON_CUDA)
    warm_up(predictor)
    warmed = set(shapes)
    for count in (1, 2, 5, 17, 64, 70):
        assert np.abs(draws(predictor, PIXELS[:count]) - expected[:count]).max() < 1e-5
    assert (shapes, len(warmed), len(uploads)) == (warmed, 8, 1)


@pytest.mark.parametrize("tuning", [ON_CPU, ON_CUDA])
def test_runs_shrink_when_memory_runs_out(toy, monkeypatch, tuning):
    expected, run, room = draws(unchecked(toy), PIXELS), session.Graph.run, 30

    def cramped(self, inputs, to_host):
        with session.naming_memory_errors():
            if "images" in inputs and len(inputs["images"]) * inputs["draws"][0] > room:
                raise RuntimeError("bfc_arena.cc: Failed to allocate memory for requested buffer")
        return run(self, inputs, to_host)

    monkeypatch.setattr(session.Graph, "run", cramped)
    predictor = unchecked(toy, tuning=tuning)
    assert np.abs(draws(predictor, PIXELS) - expected).max() < 1e-5
    room = 0
    with pytest.raises(demur.DeviceError, match="out of memory"):
        draws(predictor, PIXELS)


def test_resident_masks_stay_within_their_budget(toy):
    predictor = unchecked(toy, tuning=replace(ON_CPU, cache_bytes=50_000))
    for samples in range(2, 100, 3):
        predictor.assess(PIXELS[:1], samples=samples)
    assert 0 < predictor.source.cache.size <= 50_000


def test_draws_that_differ_from_the_reference_are_refused(tmp_path, capsys):
    bundle = copy_files(Bundle.open(shipped_store() / "cifar10"), tmp_path)
    assert data.demur("doctor", "--model-store", tmp_path) is None
    assert "matches its reference draws" in capsys.readouterr().out
    add_file(bundle, "reference.npy", reference_file(np.load(tmp_path / "reference.npy") + 0.01))
    assert "No device can serve" in data.demur("doctor", "--model-store", tmp_path)
    assert "reference.npy by" in capsys.readouterr().out


@pytest.mark.parametrize(("size", "row"), [(1, 0), (4, 3), (16, 7), (64, 63)])
def test_every_row_of_every_batch_size_is_compared_with_the_reference(toy, monkeypatch, size, row):
    exact = unchecked(toy).source.begin(probe(toy)).draw(np.arange(1), 0, 4)[0]
    bundle, run = add_file(toy, "reference.npy", reference_file(exact)), session.Graph.run
    warm_up(unchecked(bundle, tuning=ON_CUDA))

    def imprecise_in_one_shape(self, inputs, to_host):
        outputs = run(self, inputs, to_host)
        if len(inputs.get("images", ())) == size:
            logits = outputs["logits"].numpy().copy()
            # TF32 keeps ten bits of a number.
            logits.reshape(size, -1)[row] *= 1 + 2**-10
            outputs["logits"] = on_host(self.upload(logits))
        return outputs

    monkeypatch.setattr(session.Graph, "run", imprecise_in_one_shape)
    with pytest.raises(demur.DemurError, match=f"in a batch of {size},"):
        warm_up(unchecked(bundle, tuning=ON_CUDA))


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"cpu.max": "max 100000"}, 8),
        ({"cpu.max": "250000 100000"}, 2),
        ({"cpu.max": "50000 100000"}, 1),
        ({"pod/cpu.max": "300000 100000", "pod/app/cpu.max": "max 100000"}, 3),
        ({"cpu/cpu.cfs_quota_us": "400000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 4),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 8),
        ({"cpu.max": "6400000 100000"}, 8),
    ],
)
def test_threads_follow_quota_and_affinity(tmp_path, monkeypatch, files, expected):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(range(8)), raising=False)
    for name, content in (files | {"self": "0::/pod/app\n"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    assert usable_cores(tmp_path, tmp_path / "self") == expected


@pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64") or not shutil.which("gcc"),
    reason="it needs gcc, and ONNX Runtime's CUDA provider for Linux",
)
def test_the_real_cuda_provider_takes_every_graph_replays_a_batch_and_frees_it_all():
    command = [sys.executable, "-m", "tests.support.cuda_stand_ins"]
    run = subprocess.run(command, capture_output=True, text=True, cwd=shipped_store().parent)
    assert run.returncode == 0, run.stderr
    found = json.loads(run.stdout)
    assert found["on the CPU"]["cifar10 trunk"] == []
    # Arithmetic on shapes stays on the CPU on purpose.
    assert set().union(*found["on the CPU"].values()) <= {"Concat", "Mul"}
    one_of_each = {"allocations": 0, "uploads": 1, "downloads": 2, "kernels": 0, "replays": 2}
    assert found["few classes"] == one_of_each
    assert found["many classes"] == one_of_each | {"replays": 3}
    assert found["without CUDA graphs"]["replays"] == 0 < found["without CUDA graphs"]["kernels"]
    for name in ("an upload", "models", "a model that failed"):
        assert found[name]["bytes taken"] > 0 == found[name]["bytes kept"], name
    assert found["frees"] > 0 == found["frees off the GPU's thread"]
