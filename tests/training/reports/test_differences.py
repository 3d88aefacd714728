import pytest

from demur_training.make import evaluating as run
from demur_training.reports.differences import differences
from tests.support.data import demur, write_colours
from tests.support.toy import toy_bundle, toy_policy


def test_compare_pairs_the_images_under_the_policy_asked_for(store, tmp_path, capsys, monkeypatch):
    evaluations = []
    # Drawing the report is slow, and has tests of its own.
    monkeypatch.setattr(run, "write_report", lambda measured, _: evaluations.extend(measured))
    policies = {"risk-2": toy_policy(), "mean": toy_policy(0.05, rule="mean", guarantee=None)}
    other, data = toy_bundle(tmp_path / "strict", policies=policies), tmp_path / "data"
    write_colours(data, 90)
    given = "compare", store / "colours", other.folder, data, "--out", tmp_path / "out"
    assert "has no policy 'x'" in demur(*given, "--policy", "x")
    assert demur(*given, "--policy", "mean", "--sweep-images", 0, "--no-images") is None
    assert "strict minus colours" in capsys.readouterr().out

    figures = differences(evaluations)[0].figures
    referred = (evaluations[1].seen.summary.scores["predictive_entropy"] > 0.05).mean()
    assert figures["referred"].value == pytest.approx(referred)
    assert 0 < figures["referred"].low < referred < figures["referred"].high
    # One network gave both answers, which intervals that were not paired would not show.
    assert evaluations[0].metrics.accuracy < 1
    assert (figures["error"].low, figures["error"].high) == (0, 0)
