"""Joining two models as a cascade, and choosing which images the first answers alone.

The gate is a `--fast` policy of the first model, whose referrals go to the second and not to a
person. Validation images choose it, so the calibration images can certify the whole.
"""

from dataclasses import replace
from pathlib import Path

import numpy as np

from demur.bundles import EXAMPLES, FAMILIARITY, FORMAT_VERSION, SECOND, Bundle, Cascade
from demur.core.policy import Policy, uncalibrated
from demur.core.settings import Settings
from demur.models.loading import open_predictor
from demur.runtime.familiarity import Familiarity
from demur_training.calibration.observations import Observations, observe
from demur_training.calibration.requests import (
    USUAL_SCORE,
    may_stop_early,
    stops_of,
    usual_stopping,
)
from demur_training.calibration.unfamiliar_limit import limit_for, warn_if_too_few
from demur_training.data import Split
from demur_training.data.dealing import SplitData, independent, some_rows
from demur_training.progress import say, warn
from demur_training.writing import rewrite, write_bundle

MOST_IMAGES = 2_500
# The share of ordinary images that go on because the first model finds them strange, and the
# share that the whole refers as unfamiliar. That is less than for one model, since two unlike
# models are seldom sure of the same class for an image of a new one.
STRANGE_SHARE, UNFAMILIAR_SHARE = 0.15, 0.02
# For this share of the images, the first model alone may accept an error that both would have
# mended, or put among their most doubtful. On CIFAR-10's validation images, less gains nothing.
MOST_LOST, DOUBTFUL_SHARE = 0.002, 0.1
# The shares of the images that may lie under the gate's threshold.
SHARES = np.linspace(0.9, 0.05, 35)


def join_cascade(
    first: Bundle,
    second: Bundle,
    folder: Path,
    data: SplitData,
    settings: Settings,
    max_unfamiliar: float | None,
) -> tuple[Bundle, str]:
    """Write the cascade to `folder`, and return it with a sentence on what its gate does.

    Either bundle may be changed, and `folder` may be that of the first.
    `data` has the pixels that a cascade takes.
    """
    samples = max(each.manifest.samples for each in (first, second))
    first, second = (
        each
        if each.manifest.samples == samples
        else rewrite(each, each.folder, {}, samples=samples)
        for each in (first, second)
    )
    dataset = data.dataset
    rows = some_rows(dataset, independent(dataset, data.rows(Split.VALIDATION)), MOST_IMAGES)
    predictor = open_predictor(first, settings, require_noise=False)
    may_stop = may_stop_early(predictor) and stops_of(first.manifest)
    stopping = usual_stopping(first.manifest) if may_stop else None
    alone = observe(predictor, dataset, rows, "Trying the first model", stoppings=[stopping])
    check = predictor.familiarity if FAMILIARITY in second.manifest.files else None

    ungated = _write(first, second, folder, uncalibrated(USUAL_SCORE), check)
    predictor = open_predictor(ungated, settings, require_noise=False)
    both = observe(predictor, dataset, rows, "Trying both models")
    gate = Policy(rule="none", score=USUAL_SCORE, thresholds={USUAL_SCORE: None}, stopping=stopping)
    if check and alone.unfamiliarity is not None:
        strange = limit_for(np.nan_to_num(alone.unfamiliarity), STRANGE_SHARE)
        gate = gate.model_copy(update={"unfamiliar_above": strange})
    gate = choose_gate(gate, alone, both)
    goes_on = alone.decide(gate).referred
    if check and alone.unfamiliarity is not None and both.unfamiliarity is not None:
        ordinary = np.where(goes_on, both.unfamiliarity, alone.unfamiliarity)
        # As in each model's own check, odd images must not lift a limit to their level.
        ordinary = np.fmin(ordinary, check.ordinary.max(initial=check.threshold))
        if max_unfamiliar:
            warn_if_too_few(len(ordinary), max_unfamiliar)
        limit = limit_for(ordinary, max_unfamiliar or UNFAMILIAR_SHARE)
        check = replace(check, threshold=limit, ordinary=ordinary, share=max_unfamiliar)

    words = (
        f"Of {len(rows):,} validation images, the first model answers {1 - goes_on.mean():.0%} "
        f"alone. It is right on {1 - alone.wrong.mean():.1%} of them all, and both together on "
        f"{1 - both.wrong.mean():.1%}."
    )
    say(words)
    if both.wrong.sum() > alone.wrong.sum():
        warn("The second model makes the answers worse. Compare the cascade with the first alone.")
    return _write(first, second, folder, gate, check), words


def choose_gate(gate: Policy, alone: Observations, both: Observations) -> Policy:
    """The loosest threshold at which the first model hardly errs where both would do better."""
    joint = np.nan_to_num(both.summary.scores[gate.score])
    saved = ~both.wrong | (joint > np.quantile(joint, 1 - DOUBTFUL_SHARE))
    scores = np.nan_to_num(alone.summary.scores[gate.score])
    for threshold in np.quantile(scores, SHARES).tolist():
        tried = gate.model_copy(update={"thresholds": {gate.score: threshold}})
        decision = alone.decide(tried)
        lost = ~decision.referred & alone.judge(decision.predicted) & saved
        if lost.mean() <= MOST_LOST:
            return tried
    return gate


def _write(
    first: Bundle, second: Bundle, folder: Path, gate: Policy, check: Familiarity | None
) -> Bundle:
    """`check` is the first model's, with the limit of the whole. Without it, neither keeps one."""
    left_out = {EXAMPLES} if check else {EXAMPLES, FAMILIARITY}
    kept = {name: digest for name, digest in second.manifest.files.items() if name not in left_out}
    files = {name: first.read(name) for name in first.manifest.files.keys() - left_out}
    files |= {SECOND + name: second.read(name) for name in kept}
    if check:
        files[FAMILIARITY] = check.to_bytes()
    cascade = Cascade(second=second.manifest.model_copy(update={"files": kept}), gate=gate)
    fields = first.manifest.model_dump(exclude={"files", "format_version"})
    fields |= {"format_version": FORMAT_VERSION, "cascade": cascade}
    return write_bundle(folder, dict(sorted(files.items())), **fields)
