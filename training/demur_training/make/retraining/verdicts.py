"""What each verdict is used for, and whether there are enough of them."""

import hashlib
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime

from demur.bundles import Bundle
from demur.core.errors import DataError
from demur.core.retraining import SCOUTS, Attempts, Example, Verdicts
from demur.core.stats import FEWEST_IMAGES, fewest_trials
from demur_training.data import Split
from demur_training.progress import warn
from demur_training.tasks import TASKS
from demur_training.tasks.task import OfflineTask

# How the random share is divided. Live audits will test the model, so most of it certifies.
VERDICT_SHARES = {Split.VALIDATION: 0.15, Split.TEST: SCOUTS - 0.15, Split.CALIBRATION: 1 - SCOUTS}
GROUPS_HELD_OUT = 0.5
FEWEST_A_CLASS = 5
FEWEST_HELD_OUT = 40


@dataclass(frozen=True)
class DealtVerdict:
    """A case with its job. Its truth is None if the new version will not have its class."""

    example: Example
    split: Split


def learnable_classes(bundle: Bundle, verdicts: Verdicts) -> tuple[str, ...]:
    """The bundle's classes, and the added ones that have enough verdicts to learn from."""
    known = bundle.manifest.classes
    task = TASKS[bundle.manifest.task]
    dealt = deal_verdicts(verdicts.examples, task, (*known, *verdicts.added_classes), learns=True)
    counts = classes_taught(dealt, task)
    added = [name for name in verdicts.added_classes if name not in known]
    for name in added:
        lacking = FEWEST_A_CLASS - counts[name]
        if lacking > 0:
            warn(f"The new class '{name}' is left out until {lacking} more verdicts can teach it.")
    return (*known, *(name for name in added if counts[name] >= FEWEST_A_CLASS))


def classes_taught(dealt: Sequence[DealtVerdict], task: OfflineTask) -> Counter[str]:
    """How many training verdicts there are of each class."""
    training = [each.example for each in dealt if each.split == Split.TRAINING]
    return Counter(name for example in training for name in task.classes_in(example))


def deal_verdicts(
    examples: Sequence[Example], task: OfflineTask, classes: Sequence[str], *, learns: bool
) -> list[DealtVerdict]:
    """The verdicts that a version with these classes can use, each with its job.

    A job depends only on a case's id or group, so it is the same in every retraining. Those whose
    truth is not known come last.
    """
    dealt = []
    for example in examples:
        example = task.as_known_to(example, classes)
        split = _split_of(example, learns)
        if split != Split.CALIBRATION:
            # A verdict that may not confirm a promise is still the best truth to learn from.
            example = replace(example, is_known=True)
        # Nothing can be learned without a truth, but accepting such an image counts as an error.
        if split is not None and (example.truth is not None or split == Split.CALIBRATION):
            dealt.append(DealtVerdict(example, split))
    held_out = {each.example.group for each in dealt if each.split != Split.TRAINING} - {None}
    apart = [d for d in dealt if d.split != Split.TRAINING or d.example.group not in held_out]
    return sorted(apart, key=lambda each: not each.example.is_known)


def without_a_tiny_test(dealt: Sequence[DealtVerdict]) -> list[DealtVerdict]:
    """A handful of verdicts would make a poor report, so they validate instead."""
    if sum(each.split == Split.TEST for each in dealt) >= FEWEST_IMAGES:
        return list(dealt)
    return [replace(d, split=Split.VALIDATION) if d.split == Split.TEST else d for d in dealt]


def _split_of(example: Example, learns: bool) -> Split | None:
    # Any large group has a case in the random share, so some groups must be given to training.
    is_for_training = (
        example.group and _chance(f"held out group {example.group}") >= GROUPS_HELD_OUT
    )
    if not example.kept_apart or (learns and is_for_training):
        return Split.TRAINING if learns else None
    if example.lot < VERDICT_SHARES[Split.VALIDATION]:
        return Split.VALIDATION
    if not example.fair:
        return None
    return Split.TEST if example.lot < SCOUTS else Split.CALIBRATION


def _chance(key: str) -> float:
    return int.from_bytes(hashlib.sha256(key.encode()).digest()[:8]) / 2**64


def check_enough(
    bundle: Bundle,
    sizes: Counter[Split],
    taught: Counter[str] | None,
    verdicts: Verdicts,
    *,
    has_verdicts: bool,
) -> None:
    """Raise a `DataError` that says what is lacking.

    `taught` counts the training images by class, for a network that has no other data.
    """
    needs = []
    if taught is not None:
        lacking = FEWEST_A_CLASS * len(bundle.manifest.classes) - taught.total()
        if lacking > 0:
            needs.append(f"{lacking:,} more verdicts to learn from")
        elif len(taught) < 2:
            needs.append(f"verdicts of another class than '{next(iter(taught))}'")
    lacking = _lacking_held_out(bundle, sizes, verdicts.attempts)
    if lacking:
        needs.append(f"about {lacking:,} more verdicts on the random share, which certifies")
    if not needs and not has_verdicts:
        needs.append("a verdict that it can use")
    if not needs:
        return
    advice = (
        f"{verdicts.waiting:,} cases are waiting; answer them in the order 'What teaches most'."
        if verdicts.waiting
        else "No case is waiting; send more images, or raise DEMUR_AUDIT_RATE."
    )
    if verdicts.held_back:
        advice += f" {verdicts.held_back:,} verdicts wait for other sampled cases to get one."
    if verdicts.fair_since:
        moment = datetime.fromtimestamp(verdicts.fair_since, UTC)
        advice += f" Only images since the change of {moment:%Y-%m-%d %H:%M} UTC can certify."
    raise DataError(
        f"Retraining '{bundle.name}' needs {' and '.join(needs)}. {advice}", code="too_few_verdicts"
    )


def _lacking_held_out(bundle: Bundle, sizes: Counter[Split], attempts: Attempts) -> int:
    least = {Split.VALIDATION: 1, Split.CALIBRATION: 1}
    name, policy = bundle.policy(None)
    if policy.certified and policy.guarantee:
        # With fewer, even a model that made no error would lose the promise in service.
        strictest = min(target.max for target in policy.guarantee.targets)
        risk = (1 - policy.guarantee.confidence) * attempts.risk_share(name)
        least[Split.CALIBRATION] = fewest_trials(strictest, 1 - risk)
    by_split = [math.ceil((least[split] - sizes[split]) / VERDICT_SHARES[split]) for split in least]
    return max(0, FEWEST_HELD_OUT - sum(sizes[split] for split in VERDICT_SHARES), *by_split)
