"""A bundle for a model that runs elsewhere, with the toy's classes and policy."""

from demur.bundles import TABLE
from demur_training.writing import add_policies, write_bundle
from tests.support.toy import CLASSES, toy_policy

SURE_SCORES = {"red": 0.98, "green": 0.01, "blue": 0.01}
UNSURE_SCORES = {"blue": 0.2, "red": 0.35, "green": 0.45}


def scores_bundle(folder, samples=1, policies=None, classes=CLASSES, **fields):
    folder.mkdir(parents=True)
    bundle = write_bundle(
        folder,
        {TABLE: b"{}"},
        classes=classes,
        preprocessing=None,
        draws="given",
        noise=[],
        samples=samples,
        seed=0,
        feature_groups=[],
        **fields,
    )
    return add_policies(bundle, policies or {"risk-2": toy_policy()})
