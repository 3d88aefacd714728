"""Choosing each finding's cut on the validation images, or on their studies."""

import numpy as np

from demur.bundles import Bundle
from demur.core.arrays import Floats
from demur.core.settings import Settings
from demur.core.stats import p_value
from demur.models.loading import open_predictor
from demur.tasks.multilabel import PRESENT, UNKNOWN, USUAL_CUT, Marks, Multilabel
from demur_training.calibration.observations import observe
from demur_training.calibration.studies import in_units
from demur_training.data import Split
from demur_training.data.dealing import SplitData, some_rows
from demur_training.progress import say
from demur_training.writing import with_fields

MOST_IMAGES = 2_500
# Another cut is taken if chance would mend so many more answers than it spoils less often.
LEVEL = 0.05
CUTS = np.arange(1, 100) / 100


def with_cuts(bundle: Bundle, data: SplitData, settings: Settings) -> Bundle:
    """The bundle with a cut for each finding, unless it has them already."""
    own, task = bundle.manifest.task_settings, Multilabel(bundle.manifest.classes)
    if own.get("cuts"):
        return bundle
    opened = open_predictor(bundle, settings, require_noise=False)
    predictor, units, _ = in_units(opened, data.dataset)
    rows = some_rows(units, units.leaders(data.rows(Split.VALIDATION)), MOST_IMAGES)
    seen = observe(predictor, units, rows, "Choosing the cuts")
    cuts = list(map(best_cut, seen.summary.mean.T, task.marks_of(seen.labels).T))
    moved = [f"{n} {cut:g}" for n, cut in zip(task.classes, cuts, strict=True) if cut != USUAL_CUT]
    if moved:
        say(f"Cuts that make fewer errors than {USUAL_CUT:g}: {', '.join(moved)}.")
    return with_fields(bundle, task_settings={**own, "cuts": cuts})


def best_cut(probabilities: Floats, marks: Marks) -> float:
    """The cut with the fewest errors, if it is clearly better than the usual one."""
    known = marks != UNKNOWN
    probabilities, present = probabilities[known], marks[known] == PRESENT
    if present.all() or not present.any():
        return USUAL_CUT
    wrong = (probabilities > CUTS[:, None]) != present
    errors = wrong.sum(axis=1)
    fewest = np.flatnonzero(errors == errors.min())
    best = fewest[len(fewest) // 2]
    before, after = (probabilities > USUAL_CUT) != present, wrong[best]
    mended, spoiled = (before & ~after).sum(), (after & ~before).sum()
    return float(CUTS[best]) if p_value(spoiled, mended + spoiled, 0.5) < LEVEL else USUAL_CUT
