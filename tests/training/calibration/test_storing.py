"""Storing a policy: with the right model, beside the others, and without harming a service."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

from demur.bundles import Bundle
from demur_training.calibration import policies as run
from demur_training.calibration.storing import store_policy
from demur_training.data import Split
from demur_training.data.history import History
from tests.support.data import demur, write_colours
from tests.support.toy import toy_bundle, toy_policy

BUDGET = ("--rule", "budget", "--max-referred", "30%")
HOPELESS = ("--rule", "risk", "--max-error", "0.1%")


@pytest.fixture(scope="module")
def colours(tmp_path_factory):
    return write_colours(tmp_path_factory.mktemp("colours"), 60)


def while_fitting(monkeypatch, action):
    fit = run.fit_policies
    monkeypatch.setattr(run, "fit_policies", lambda *given: (action(), fit(*given))[1])


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def test_a_link_that_is_repointed_meanwhile_does_not_move_the_policy(
    tmp_path, colours, monkeypatch
):
    first, other = toy_bundle(tmp_path / "first"), toy_bundle(tmp_path / "other", rate=0.5)
    link, before = tmp_path / "current", contents(other.folder)
    link.symlink_to(first.folder)
    while_fitting(monkeypatch, lambda: (link.unlink(), link.symlink_to(other.folder)))
    assert demur("calibrate", link, colours, *BUDGET) is None
    assert "budget-30" in Bundle.open(first.folder).policies
    assert contents(other.folder) == before


def test_a_model_that_is_replaced_meanwhile_gets_nothing(tmp_path, colours, monkeypatch):
    first, other = toy_bundle(tmp_path / "first"), toy_bundle(tmp_path / "other", rate=0.5)
    while_fitting(
        monkeypatch, lambda: shutil.copytree(other.folder, first.folder, dirs_exist_ok=True)
    )
    assert "was replaced meanwhile" in demur("calibrate", first.folder, colours, *BUDGET)
    assert contents(first.folder) == contents(other.folder)


def test_concurrent_calibrations_keep_every_policy_and_every_record(tmp_path):
    bundle = toy_bundle(tmp_path / "toy")

    hashes = np.arange(6, dtype=np.uint64)
    dataset = SimpleNamespace(fingerprints=hashes, group_hashes=hashes)

    def store(number):
        store_policy(bundle, f"p{number}", toy_policy(), False, dataset, [number])

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(store, range(6)))
    assert len(Bundle.open(bundle.folder).policies) == len(bundle.policies) + 6
    assert History.of(bundle).used[Split.CALIBRATION].tolist() == list(range(6))


@pytest.mark.parametrize(
    ("options", "stored_as", "cause"),
    [
        (("--default",), "risk-0.1", "not made the default"),
        (("--name", "risk-2"), "risk-2-uncertified", "the working 'risk-2' was kept"),
    ],
)
def test_an_uncertified_policy_replaces_no_working_one(
    tmp_path, colours, options, stored_as, cause
):
    before = toy_bundle(tmp_path / "toy")
    assert cause in demur("calibrate", before.folder, colours, *HOPELESS, *options)
    after = Bundle.open(before.folder)
    assert after.policy(None) == before.policy(None)
    assert "cannot certify" in after.policies[stored_as].describe()


def test_the_served_report_and_the_card_say_that_they_are_out_of_date(store, colours, make_client):
    folder = store / "colours"
    (folder / "report.html").write_text("<body><main><h1>Old figures</h1></main></body>")
    (folder / "MODEL_CARD.md").write_text("# colours\n\nOld figures\n")
    assert demur("calibrate", folder, colours, *BUDGET, "--default") is None
    assert demur("calibrate", folder, colours, *BUDGET, "--name", "again") is None
    served = make_client().get("/v1/models/colours/report").text
    for text in (served, (folder / "MODEL_CARD.md").read_text()):
        notice, _ = text.split("Old figures")
        assert notice.count("out of date") == 1
        assert "budget-30 (default): With 95% confidence" in notice
        assert "again: With" in notice
