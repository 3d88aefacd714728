import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import chain

import pytest

from demur.core.assessment import Guarantee, Target
from demur.core.errors import BundleError, ConflictError
from demur.core.policy import Budget, PredictionSets
from demur.core.settings import Settings
from demur.models.discovery import find_bundle, shipped_store
from demur.models.loading import open_predictor
from demur.models.model_store import ModelStore
from demur.models.promotion_checks import objections
from demur.models.version_record import Record
from demur.models.versions import add_version, in_service, promote, rollback
from tests.support.data import demur
from tests.support.review import eventually, ok
from tests.support.toy import UNSURE, toy_bundle, toy_policy


@pytest.fixture
def settings(store):
    return Settings(model_store=store)


@pytest.fixture
def second(tmp_path):
    return toy_bundle(tmp_path / "second", rate=0.2)


def test_the_commands_add_promote_and_roll_back(store, settings, second, capsys):
    def models(*arguments):
        return demur("models", *arguments, "--model-store", store) or capsys.readouterr().out

    first, served = in_service("colours", settings).version, ModelStore(settings)
    assert f"1  {first}  in service  risk-2: With 95%" in models("list")
    assert "only one version" in models("rollback", "colours")
    assert "Version 2 of colours" in models("add", "colours", second.folder)
    shutil.rmtree(second.folder)
    assert find_bundle("colours", settings).version == first
    assert find_bundle("colours@2", settings).version == second.version
    assert "no version '7'" in models("promote", "colours", "7")
    assert "is in service." in models("promote", "colours")
    served.refresh()
    assert (served.get(None).name, served.get(None).bundle.version) == ("colours", second.version)
    assert "no challenger" in models("promote", "colours")
    assert "Version 1 of colours" in models("rollback", "colours")
    served.refresh()
    assert served.get(None).bundle.version == first
    assert "served before" in models("rollback", "colours")
    assert "Version 2 of colours" in models("promote", "colours", second.version)
    assert "(terminal): Rolled back to version 1." in models("list", "colours")
    assert "as a new model" in models("add", "more", store / "colours")
    assert list(ModelStore(settings).predictors) == ["colours", "more"]
    assert "name takes" in models("add", "../up", store / "colours")
    assert "not a bundle" in models("add", "colours", store)


def promising(rate=0.02, confidence=0.95, **fields):
    targets = (Target(kind="error", max=rate),)
    return toy_policy(guarantee=Guarantee(confidence=confidence, targets=targets, **fields))


def budget(rate):
    promise = Budget(max_referred=rate, confidence=0.95)
    return toy_policy(rule="budget", guarantee=None, budget=promise)


def with_sets(coverage, floors):
    return toy_policy(sets=PredictionSets(coverage=coverage, floors=floors))


OLD = {"a": promising(), "b": budget(0.1), "s": with_sets(0.9, (0.1, 0.2, 0.3))}


@pytest.mark.parametrize(
    ("policies", "in_use", "expected"),
    [
        (OLD | {"a": promising(0.01, 0.99), "c": budget(0.5)}, None, ""),
        ({"a": OLD["a"]}, None, "'b' would vanish"),
        ({"a": OLD["a"]}, {"a"}, ""),
        ({"b": OLD["b"]}, {"b"}, "'a' would vanish"),
        ({}, None, "'a' would vanish"),
        (OLD | {"a": toy_policy(None)}, None, "'a' would lose"),
        (OLD | {"a": promising(0.03)}, None, "'a' would lose"),
        (OLD | {"a": promising(confidence=0.9)}, None, "'a' would lose"),
        (OLD | {"a": promising(prevalence={"red": 0.1})}, None, "'a' would lose"),
        (OLD | {"b": budget(0.2)}, None, "'b' would lose"),
        (OLD | {"s": toy_policy()}, None, "'s' would lose"),
        (OLD | {"s": with_sets(0.8, (0.1, 0.2, 0.3))}, None, "'s' would lose"),
        (OLD | {"s": with_sets(0.95, (0.1,))}, None, "'s' would lose"),
        ({"b": OLD["b"], "a": OLD["a"]}, None, "default policy would be 'b'"),
    ],
)
def test_what_stands_against_a_promotion(tmp_path, policies, in_use, expected):
    old = toy_bundle(tmp_path / "old", policies=OLD)
    found = " ".join(objections(old, toy_bundle(tmp_path / "new", policies=policies), in_use))
    assert expected in found
    assert bool(found) == bool(expected)


def test_a_forced_promotion_is_served_and_recorded(store, settings, tmp_path):
    served, classes = ModelStore(settings), ("red", "green", "teal")
    add_version("colours", toy_bundle(tmp_path / "b", classes, policies={}).folder, settings)
    with pytest.raises(ConflictError, match="'teal' is new, 'blue' is gone"):
        promote("colours", settings)
    promote("colours", settings, force=True, by="maria")
    served.refresh()
    assert served.get(None).classes == classes
    change = Record.read(store / ".versions/colours").history[-1]
    assert (change.by, change.note[:26]) == ("maria", "Forced. The classes differ")


def test_damage_is_refused_and_never_brings_back_the_plain_folder(store, settings, second):
    add_version("colours", second.folder, settings)
    (second.folder / "head.onnx").write_bytes(b"broken")
    with pytest.raises(BundleError, match=r"head\.onnx"):
        add_version("colours", second.folder, settings)
    promote("colours", settings)
    toy_bundle(store / "other")
    served, home = ModelStore(settings), store / ".versions/colours"
    (home / "1/colours/head.onnx").write_bytes(b"broken")
    with pytest.raises(BundleError, match=r"head\.onnx"):
        rollback("colours", settings)
    (home / "versions.json").write_text("{")
    served.refresh()
    assert served.get("colours").bundle.version == second.version
    assert "versions.json is damaged" in str(served.failures["colours"])
    assert list(ModelStore(settings).predictors) == ["other"]


def test_a_kill_at_any_write_leaves_a_store_that_serves(
    store, settings, second, tmp_path, monkeypatch
):
    left = []

    def copying_the_store_first(step):
        def run(*arguments):
            left.append(shutil.copytree(store, tmp_path / f"left-{len(left)}"))
            return step(*arguments)

        return run

    first = in_service("colours", settings).version
    with monkeypatch.context() as patch:
        for step in ("fsync", "rename", "replace"):
            patch.setattr(os, step, copying_the_store_first(getattr(os, step)))
        add_version("colours", second.folder, settings)
        promote("colours", settings)
    served = []
    for each in (Settings(model_store=folder) for folder in left):
        served.append(ModelStore(each).get(None).bundle.version)
        promote("colours", each, str(add_version("colours", second.folder, each).number))
        assert rollback("colours", each).model_version == served[-1]
    assert served == [first] * (len(left) - 1) + [second.version]


def test_a_change_to_a_folder_that_is_no_longer_served_is_pointed_out(
    store, settings, second, caplog
):
    add_version("colours", second.folder, settings)
    served = ModelStore(settings)
    served.refresh()
    (store / "colours/thresholds.json").unlink()
    served.refresh()
    assert "its changed folder is ignored" in caplog.text
    assert served.get(None).bundle.default_policy == "risk-2"
    assert "no longer served" in demur("calibrate", store / "colours", store, "--rule", "mean")


def test_changes_at_once_are_all_kept(store, settings, second):
    with ThreadPoolExecutor(4) as pool:
        added = pool.map(lambda _: add_version("colours", second.folder, settings), range(4))
    assert sorted(version.number for version in added) == [2, 3, 4, 5]
    assert len(Record.read(store / ".versions/colours").history) == 5


@pytest.mark.parametrize("order", [1, -1])
def test_a_store_may_be_given_as_the_bundle_or_as_the_folder_above(store, second, order):
    one, other = (Settings(model_store=each) for each in (store, store / "colours")[::order])
    add_version("colours", second.folder, one)
    assert add_version("colours", second.folder, other).number == 3
    promote("colours", other)
    for settings in (one, other):
        assert ModelStore(settings).get(None).bundle.version == second.version


def test_versions_can_live_outside_the_store(store, second, tmp_path):
    (store / ".versions").touch()
    with pytest.raises(ConflictError, match="DEMUR_VERSIONS_DIR"):
        add_version("colours", second.folder, Settings(model_store=store))
    apart = Settings(model_store=store, versions_dir=tmp_path / "versions")
    add_version("colours", second.folder, apart)
    assert promote("colours", apart).model_version == in_service("colours", apart).version

    shipped = Settings(data_dir=tmp_path / "data")
    add_version("mine", second.folder, shipped)
    assert in_service("mine", shipped).folder.is_relative_to(tmp_path / "data")
    assert not (shipped_store() / ".versions").exists()
    with pytest.raises(ConflictError, match="stay on this machine"):
        add_version("mine", second.folder, Settings(database="postgresql://user@host/name"))


def test_replicas_follow_under_load_and_each_reply_names_its_maker(make_client, settings, second):
    """`benchmarks/promotions.py` does this with real servers, and kills them."""
    replicas = [make_client(reload_seconds=0.02) for _ in range(2)]
    first, replies, done = in_service("colours", settings), ([], []), threading.Event()
    add_version("colours", second.folder, settings)

    def call(index):
        while not done.is_set():
            replies[index].append(ok(replicas[index].post("/v1/predict", content=UNSURE)))

    def all_serve(bundle):
        return all(each and each[-1]["model"]["version"] == bundle.version for each in replies)

    with ThreadPoolExecutor(2) as pool:
        callers = pool.map(call, range(2))
        try:
            for replica, action, bundle in zip(
                replicas, ("promote", "rollback"), (second, first), strict=True
            ):
                ok(replica.post(f"/v1/models/colours/{action}"))
                eventually(partial(all_serve, bundle))
        finally:
            done.set()
        list(callers)
    expected = {
        bundle.version: open_predictor(bundle, settings).predict(UNSURE).probabilities
        for bundle in (first, second)
    }
    assert expected[first.version] != pytest.approx(expected[second.version])
    for reply in chain(*replies):
        assert reply["probabilities"] == pytest.approx(expected[reply["model"]["version"]])
        ok(replicas[0].get(f"/v1/cases/{reply['referral']['case']}"))
