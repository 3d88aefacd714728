"""A store keeps in memory only what is in use and fits its budget."""

import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from demur.core.errors import BundleError
from demur.core.settings import Settings
from demur.models import on_demand
from demur.models.model_store import ModelStore
from demur.runtime import session
from tests.support.review import ok
from tests.support.toy import SURE, UNSURE, toy_bundle

NAMES = ("a", "b", "c", "d")
PIXELS = np.zeros((1, 8, 8, 3), np.uint8)


@pytest.fixture
def several(store):
    for number, name in enumerate(NAMES):
        toy_bundle(store / name, rate=0.1 * (number + 1))
    return store


def open_store(folder, megabytes):
    return ModelStore(Settings(model_store=folder, default_model="colours", memory_mb=megabytes))


def test_the_longest_unused_goes_first_and_its_graphs_are_freed(several, monkeypatch):
    graphs, opening = weakref.WeakSet(), session.Graph.__init__

    def counted(self, *arguments, **options):
        graphs.add(self)
        opening(self, *arguments, **options)

    monkeypatch.setattr(session.Graph, "__init__", counted)
    # Each model has a trunk and a head, so the default and two others fit.
    monkeypatch.setattr(on_demand, "memory_in_use", lambda: len(graphs) * 1e6)
    models = open_store(several, 6)
    assert (models.loaded, len(graphs)) == (["colours"], 2)
    first = {name: models.get(name).predict(UNSURE).probabilities for name in "abac"}
    assert (models.loaded, len(graphs)) == (["a", "c", "colours"], 6)
    assert models.get("b").predict(UNSURE).probabilities == first["b"] != first["a"]
    assert models.loaded == ["b", "c", "colours"]


def test_a_running_model_stays_even_over_the_budget(several):
    models = open_store(several, 1)
    batch = models.get("a").source.begin(PIXELS)
    models.get("b").predict(SURE)
    models.get("c").predict(SURE)
    assert models.loaded == ["a", "c", "colours"]
    del batch
    models.get("d").predict(SURE)
    assert models.loaded == ["colours", "d"]


def test_a_full_device_gets_the_room_of_every_idle_model(several, monkeypatch):
    models, really_open = open_store(several, 1e6), on_demand.open_predictor
    models.get("a").predict(SURE)

    def cramped(*arguments):
        if "a" in models.loaded:
            raise session.OutOfMemoryError("The device has run out of memory.")
        return really_open(*arguments)

    monkeypatch.setattr(on_demand, "open_predictor", cramped)
    assert models.get("b").predict(SURE).prediction.label == "red"
    assert models.loaded == ["b", "colours"]


def test_damage_is_reported_at_the_start_and_at_loading(several):
    (several / "a/head.onnx").write_bytes(b"broken")
    models, whole = open_store(several, 1), (several / "b/trunk.onnx").read_bytes()
    assert list(models.failures) == ["a"]
    (several / "b/trunk.onnx").write_bytes(b"broken")
    with pytest.raises(BundleError, match=r"'b' was not in memory.*trunk\.onnx"):
        models.get("b").predict(SURE)
    assert sorted(models.failures) == ["a", "b"]
    (several / "b/trunk.onnx").write_bytes(whole)
    models.get("b").predict(SURE)
    assert list(models.failures) == ["a"]


def test_a_model_whose_replacement_is_damaged_is_not_unloaded(several):
    models = open_store(several, 1)
    models.get("a").predict(SURE)
    (several / "a/head.onnx").write_bytes(b"broken")
    models.refresh()
    models.refresh()
    models.get("b").predict(SURE)
    assert models.get("a").predict(SURE).prediction.label == "red"


def test_callers_of_many_models_all_get_their_own_answers(several, make_client):
    client = make_client(memory_mb=1)
    versions = {each["name"]: each["version"] for each in ok(client.get("/v1/models"))["models"]}

    def ask(name):
        reply = ok(client.post(f"/v1/predict?model={name}&queue=false", content=UNSURE))
        return name, reply["model"]["version"], reply["probabilities"]["red"]

    with ThreadPoolExecutor(4) as pool:
        answers = set(pool.map(ask, NAMES * 5))
    assert sorted(answer[:2] for answer in answers) == [(name, versions[name]) for name in NAMES]
