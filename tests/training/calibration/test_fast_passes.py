"""The promise of a policy that skips views, in a simulated world whose true risk is known."""

from dataclasses import replace

import numpy as np
import pytest

from demur.bundles import Bundle, View
from demur.models.discovery import shipped_store
from demur.tasks.classification import Classification, softmax
from demur.tasks.task import Sampled, summarise
from demur_training.calibration.observations import Collector
from demur_training.calibration.requests import risk_request, usual_stopping
from demur_training.calibration.rules import fit_policy

POPULATION, VIEWS, DRAWS = 20_000, 4, 12
# At 95% confidence, 100 runs break 5 promises at most on average; this is its 99.9th percentile.
RUNS, MOST_BROKEN = 100, 13


def world(stopping, view_spread):
    """Two classes. Each view sees the true log odds with an error of its own."""
    generator, task = np.random.default_rng(0), Classification(("a", "b"))
    odds = generator.normal(0, 9, POPULATION)
    labels = (generator.logistic(size=POPULATION) < odds).astype(int)
    by_view = odds[:, None] + generator.normal(0, view_spread, (POPULATION, VIEWS))
    seen = by_view.repeat(DRAWS // VIEWS, axis=1) + generator.normal(0, 0.3, (POPULATION, DRAWS))
    draws = softmax(np.stack([np.zeros_like(seen), seen], axis=2))
    collector = Collector(task, [stopping])
    collector.add(Sampled(summarise(task, draws), np.full(POPULATION, DRAWS), draws, None))
    return collector.observations(labels)


@pytest.mark.parametrize(("view_spread", "most_passes"), [(0.7, 1.6), (4, 3)])
def test_the_promise_holds_however_much_views_differ(view_spread, most_passes):
    changes = {"further_views": (View(mirror=True),) * (VIEWS - 1), "samples": DRAWS}
    manifest = Bundle.open(shipped_store() / "cifar10").manifest.model_copy(update=changes)
    stopping = usual_stopping(manifest)
    request = replace(risk_request(0.03), score="least_confidence", stopping=stopping)
    everyone, generator = world(stopping, view_spread), np.random.default_rng(1)
    passes_by_look = np.array([*stopping.after, DRAWS]) * VIEWS / DRAWS
    errors, passes = [], []
    for _ in range(RUNS):
        guide, seen = (everyone.take(generator.integers(POPULATION, size=n)) for n in (500, 3_000))
        decision = everyone.decide(fit_policy(request, guide, seen))
        wrong = (decision.predicted != everyone.labels)[~decision.referred]
        errors.append(wrong.mean() if len(wrong) else 0)
        passes.append(passes_by_look[decision.look].mean())
    assert np.sum(np.array(errors) > 0.03) <= MOST_BROKEN
    assert np.median(errors) > 0.02, "The threshold should come close to what is allowed."
    assert 1 < np.median(passes) <= most_passes
