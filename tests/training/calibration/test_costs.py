"""`--rule cost`: its optimum, its certificate, and what the command and the report say."""

import csv
import json
from dataclasses import replace
from itertools import combinations_with_replacement

import numpy as np
import pytest
from scipy import stats

from demur.bundles import Bundle
from demur.core.costs import Prices
from demur.core.decision import Summary
from demur.core.policy import Budget
from demur.models.error_targets import alternative_policies
from demur.tasks.classification import Classification, softmax
from demur.tasks.multilabel import Multilabel
from demur.tasks.task import summarise
from demur_training.calibration.costs import Priced
from demur_training.calibration.observations import Observations
from demur_training.calibration.parts import with_parts
from demur_training.calibration.requests import Request
from demur_training.calibration.rules import fit_policy
from tests.support.data import demur
from tests.support.simulated import Screened, asking
from tests.support.toy import toy_policy

WORLD = Screened()
PRICES = Prices(review=1, by_class={"rare": 30}, other=4, audit_rate=0.1)


def cheapest(prices=PRICES, **limits):
    guarantee = asking(**limits).guarantee if limits else None
    return Request("cost", "auto", guarantee, prices=prices)


def by_hand(seen, referred, answers, weights=None):
    """At PRICES, for 1,000 images."""
    error = np.where(seen.labels == 1, 30, 4) * (answers != seen.labels)
    return 1_000 * np.average(np.where(referred, 1, 0.1 + error), weights=weights)


@pytest.mark.parametrize("share", [None, 0.1])
def test_no_band_is_cheaper_than_the_one_found(share):
    seen = WORLD.sample(np.random.default_rng(0), 200)
    prices = PRICES.model_copy(update={"prevalence": share and {"rare": share}})
    policy = fit_policy(cheapest(prices), seen, seen)
    rare, probability = seen.labels == 1, seen.summary.mean[:, 1]
    weights = share and np.where(rare, share / rare.sum(), (1 - share) / (~rare).sum())
    least = min(
        by_hand(seen, (probability > low) & (probability <= high), probability > low, weights)
        for low, high in combinations_with_replacement([0, *np.sort(probability)], 2)
    )
    served = seen.decide(policy)
    assert by_hand(seen, served.referred, served.predicted, weights) == pytest.approx(least)
    costs = Priced(seen, prices).costs(policy)
    assert (costs.policy, costs.reviewing_everything) == pytest.approx((least, 1_000))
    unseen = by_hand(seen, False, served.predicted, weights) - 100
    assert costs.reviewing_nothing == pytest.approx(unseen)
    assert policy.guarantee is None
    assert "promises nothing" in policy.describe()


def test_with_three_classes_it_beats_every_threshold_on_the_models_own_answers():
    generator, task = np.random.default_rng(0), Classification(("a", "rare", "c"))
    labels = generator.integers(3, size=600)
    logits = 2.5 * (generator.normal(size=(600, 3)) + 2.5 * np.eye(3)[labels])
    seen = Observations(task, labels, summarise(task, softmax(logits)[:, None]))
    scores, answers = seen.summary.scores["least_confidence"], seen.summary.predicted
    least = min(by_hand(seen, scores > threshold, answers) for threshold in scores)
    served = seen.decide(fit_policy(cheapest(), seen, seen))
    assert by_hand(seen, served.referred, served.predicted) < least


def test_choosing_by_cost_keeps_the_limit_and_the_cheapest_that_looks_safe_does_not():
    # Errors are so cheap that the limit alone holds the policy back.
    prices, runs = Prices(review=1, by_class={"rare": 2}, other=1), 60
    policies = list(WORLD.calibrations(cheapest(prices, error=0.04), runs, images=800))
    allowed = stats.binom.ppf(0.999, runs, 0.05)
    assert sum(map(WORLD.is_broken, policies)) <= allowed
    assert np.median([WORLD.true_rates(each)["referred"] for each in policies]) < 0.4

    broken = 0
    for seed in range(runs):
        seen = WORLD.sample(np.random.default_rng(seed), 800)
        scores = seen.summary.scores["least_confidence"]
        order = np.argsort(scores)
        looks_safe = seen.wrong[order].cumsum() <= 0.04 * np.arange(1, 801)
        changes = {"thresholds": {"least_confidence": scores[order][looks_safe][-1]}}
        broken += WORLD.is_broken(policies[0].model_copy(update={**changes, "screening": None}))
    assert broken > 2 * allowed


def test_under_a_loose_limit_it_is_as_strict_as_the_prices_ask():
    guide, seen = (WORLD.sample(np.random.default_rng(n), n) for n in (1_000, 4_000))
    priced, limited = Priced(seen, PRICES), cheapest(error=0.1)
    free, kept, loosest = (
        priced.costs(fit_policy(request, guide, seen)).policy
        for request in (cheapest(), limited, asking(error=0.1))
    )
    assert free <= kept < 1.05 * free < 0.6 * loosest

    sites = np.array(["site:a", "site:b"], dtype=object)
    guide, seen = (replace(each, parts=np.resize(sites, len(each))) for each in (guide, seen))
    limited = replace(limited, tags=("site",))
    policy = with_parts(fit_policy(limited, guide, seen), limited, guide, seen)
    assert set(policy.parts) == set(sites)
    assert Priced(seen, PRICES).costs(policy).policy < 1.1 * free


@pytest.mark.parametrize("limits", [{}, {"error": 0.001}])
def test_reviewing_everything_wins_where_errors_are_dear(limits):
    seen = WORLD.sample(np.random.default_rng(0), 500)
    policy = fit_policy(cheapest(Prices(review=1, other=5_000), **limits), seen, seen)
    assert policy.certified
    assert seen.decide(policy).referred.all()
    assert policy.describe().startswith("Refers every image")
    assert not fit_policy(cheapest(error=0.001), seen, seen).certified


def test_an_answer_with_findings_costs_the_dearest_that_it_misses():
    pairs = [(("a",), ("a", "b", "c")), (("a", "b"), ("b",)), (("c",), ("c",)), ((), ("a",))]
    answers, truths = (np.fromiter(each, dtype=object) for each in zip(*pairs, strict=True))
    summary = Summary(answers, np.zeros((4, 3)), {"predictive_entropy": np.zeros(4)})
    seen = Observations(Multilabel(("a", "b", "c")), truths, summary)
    prices = Prices(review=1, by_class={"a": 1, "b": 100, "c": 1_000}, other=10)
    policy = toy_policy(guarantee=None, budget=Budget(max_referred=0.1, confidence=0.9))
    assert Priced(seen, prices).costs(policy).policy == 1_000 * (1_000 + 10 + 1) / 4


def write_table(path, seed, count):
    seen = Screened(distance=4).sample(np.random.default_rng(seed), count)
    with path.open("w", newline="") as file:
        rows = zip(np.array(seen.classes)[seen.labels], *seen.summary.mean.T, strict=True)
        csv.writer(file).writerows([("label", *seen.classes), *rows])
    return path


def test_the_command_prices_every_policy_and_the_report_names_a_loss(tmp_path, capsys):
    folder, table = tmp_path / "m", write_table(tmp_path / "held.csv", 1, 1_500)
    assert demur("import", write_table(tmp_path / "a.csv", 0, 2_000), "--out", folder) is None
    before, start = Bundle.open(folder), ("calibrate", folder, table, "--rule", "cost")
    for flags, words in [
        (("--review-cost", "1"), "needs --review-cost and --error-cost"),
        (("--review-cost", "1", "--error-cost", "rare=9"), "true 'common' has no price"),
        (("--review-cost", "1", "--error-cost", "odd=9"), "no class 'odd'"),
        (("--review-cost", "1", "--error-cost", "1,200"), "no comma"),
        (("--review-cost", "nan", "--error-cost", "1"), "takes a price"),
        (("--review-cost", "0", "--error-cost", "1"), "above 0"),
        (("--review-cost", "1", "--error-cost", "1", "--error-cost", "2"), "twice"),
    ]:
        assert words in demur(*start, *flags)

    prices = ("--review-cost", "1", "--error-cost", "rare=200", "--error-cost", "5")
    assert demur(*start, *prices) is None
    bundle = Bundle.open(folder)
    assert bundle.default_policy == before.default_policy
    assert bundle.policy_versions.items() > before.policy_versions.items()
    costs = {name: bundle.costs_of(policy).policy for name, policy in bundle.policies.items()}
    assert min(costs, key=costs.get) == "cost"
    assert all(map(bundle.costs_of, alternative_policies(bundle).values()))

    capsys.readouterr()
    assert (
        demur(
            "evaluate", folder, write_table(tmp_path / "t.csv", 2, 2_000), "--out", tmp_path / "r"
        )
        is None
    )
    assert "a LOSS of" in next(
        line for line in capsys.readouterr().out.split("\n") if "alone" in line
    )
    found = json.loads((tmp_path / "r/metrics.json").read_text())["policies"]
    assert found["cost"]["costs"]["saved_against_everything"] > 0
    assert found[bundle.default_policy]["costs"]["saved_against_everything"] < 0

    assert demur(*start, *prices[:4], "--error-cost", "7", "--max-error", "5%", "--default") is None
    bundle = Bundle.open(folder)
    assert (bundle.default_policy, bundle.default_was_asked_for) == ("cost", False)
    assert (bundle.prices.other, bundle.policy(None)[1].guarantee.targets[0].max) == (7, 0.05)
