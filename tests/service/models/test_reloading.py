import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from demur.bundles.bundle import Bundle
from demur.core.errors import NotFoundError
from demur.core.settings import Settings
from demur.models.model_store import ModelStore
from demur_training.writing import add_policies
from tests.support.review import eventually, ok
from tests.support.server import metric
from tests.support.toy import SURE, toy_bundle, toy_policy


def test_changes_go_live_under_load_and_a_broken_one_does_not(make_client, store, tmp_path):
    client, folder, done = make_client(reload_seconds=0.02), store / "colours", threading.Event()
    first, second = Bundle.open(folder), toy_bundle(tmp_path / "next", rate=0.2)

    def ask():
        reply = ok(client.post("/v1/predict", content=SURE))
        return reply["model"]["version"], reply["referral"]["policy_version"]

    def keep_asking():
        seen = set()
        while not done.is_set():
            seen.add(ask())
        return seen

    with ThreadPoolExecutor(2) as pool:
        callers = [pool.submit(keep_asking) for _ in range(2)]
        try:
            stricter = add_policies(first, {"risk-2": toy_policy(0.4)})
            eventually(lambda: ask()[1] == stricter.policy_versions["risk-2"])
            (folder / "head.onnx").write_bytes(b"broken")
            eventually(lambda: metric(client.get("/metrics"), "bundle_refused"))
            assert "head.onnx" in ok(client.get("/v1/models"))["unavailable"]["colours"]["detail"]
            assert ask()[0] == first.version
            shutil.rmtree(folder)
            shutil.copytree(second.folder, folder)
            eventually(lambda: ask()[0] == second.version)
        finally:
            done.set()
    whole = {(b.version, b.policy_versions["risk-2"]) for b in (first, stricter, second)}
    assert all(caller.result() and caller.result() <= whole for caller in callers)
    eventually(lambda: not ok(client.get("/v1/models"))["unavailable"])


def settle(models):
    models.refresh()
    models.refresh()


def test_models_come_and_go_but_the_default_stays(store):
    models = ModelStore(Settings(model_store=store))
    toy_bundle(store / "more")
    models.refresh()
    assert list(models.predictors) == ["colours"], "It may still be being copied."
    models.refresh()
    assert (models.get("more").name, models.get(None).name) == ("more", "colours")
    shutil.rmtree(store / "colours")
    shutil.rmtree(store / "more")
    toy_bundle(store / "other")
    settle(models)
    assert models.get(None).name == "colours"
    with pytest.raises(NotFoundError, match="has colours, other"):
        models.get("more")


def test_a_copy_that_lacks_its_thresholds_does_not_replace_a_calibrated_model(store):
    models = ModelStore(Settings(model_store=store))
    (store / "colours/thresholds.json").unlink()
    settle(models)
    assert models.get(None).bundle.default_policy == "risk-2"
    assert "thresholds.json" in str(models.failures["colours"])


def test_a_link_can_be_pointed_at_the_next_version(store, tmp_path):
    link, second = store / "colours", toy_bundle(tmp_path / "2", rate=0.2)
    link.symlink_to(link.rename(tmp_path / "1"))
    models = ModelStore(Settings(model_store=store))
    link.unlink()
    link.symlink_to(second.folder)
    settle(models)
    assert (models.get(None).name, models.get(None).bundle.version) == ("colours", second.version)
