import numpy as np

from demur.bundles import Bundle
from demur.core.assessment import Target
from demur.core.settings import Settings
from demur.models.versions import add_version, in_service, rollback
from demur_training.calibration.policies import MAX_ERRORS, with_alternatives
from demur_training.calibration.rules import search_for
from tests.support.data import demur, write_colours
from tests.support.simulated import simulate
from tests.support.toy import toy_policy

RUNS, SLOPE = 60, 0.12


def test_every_target_holds_at_once_although_separate_tests_would_not():
    """So it holds even for an admin who picks whichever target is broken."""
    policy, together, apart = toy_policy(), 0, 0
    for seed in range(RUNS):
        generator = np.random.default_rng(seed)
        guide, seen = (simulate(generator, count, slope=SLOPE) for count in (1_000, 6_000))
        steps = with_alternatives(policy, guide, seen).alternatives
        assert len(steps) >= 3
        together += any(SLOPE * step.threshold / 2 > step.max_error for step in steps)
        search = search_for(policy, guide, seen, policy.score)
        apart += any(
            SLOPE * (search.loosest([Target(kind="error", max=rate)], 0.05) or 0) / 2 > rate
            for rate in MAX_ERRORS
        )
    assert together <= 0.05 * RUNS < apart


def test_calibrating_a_name_with_versions_makes_a_version_with_targets(store, tmp_path):
    settings, data = Settings(model_store=store), write_colours(tmp_path / "data", 400, blur=25)
    add_version("colours", store / "colours", settings)
    options = "--rule", "risk", "--max-error", "10%", "--default", "--model-store", store
    assert demur("calibrate", "colours", data, *options) is None
    name, policy = in_service("colours", settings).policy(None)
    assert (name, policy.alternatives[-1].max_error) == ("risk-10", 0.1)
    assert policy.alternatives[-1].threshold <= policy.threshold
    assert "not in service" in demur("calibrate", "colours@2", data, *options)
    rollback("colours", settings)
    assert in_service("colours", settings).policies == Bundle.open(store / "colours").policies
