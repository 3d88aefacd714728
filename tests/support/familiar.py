"""The toy bundle with a check for unfamiliar images, fitted on three tight clouds of colour."""

import numpy as np

from demur.core.settings import read_settings
from demur_training.calibration.unfamiliar import add_examples, add_familiarity
from demur_training.data import Split, load_dataset
from demur_training.data.history import History
from demur_training.tasks import TASKS
from demur_training.tasks.reading import open_source
from demur_training.writing import add_policies
from tests.support.data import write_colours
from tests.support.toy import toy_bundle, toy_policy

BLUR = 12


def familiar_bundle(folder, data_folder, keep_examples=True):
    bundle, settings = toy_bundle(folder, policies={}), read_settings()
    source = open_source(write_colours(data_folder, 300, blur=BLUR))
    dataset = load_dataset(
        source.with_classes(bundle.manifest.classes), bundle.manifest.preprocessing
    )
    rows = np.random.default_rng(0).permutation(len(dataset))
    History.empty().adding(Split.TRAINING, dataset, rows).write(folder)
    bundle = add_familiarity(
        bundle, TASKS[bundle.manifest.task].calibration, dataset, rows[:200], rows[200:], settings
    )
    if keep_examples:
        bundle = add_examples(bundle, dataset, rows[:200], settings)
    unchecked = toy_policy(2.0, rule="mean", guarantee=None)
    return add_policies(bundle, {"risk-2": toy_policy(unfamiliar_above=1.5), "mean": unchecked})
