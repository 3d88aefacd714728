"""`demur retrain`: the next version of a bundle, from its original data and its verdicts."""

import hashlib
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from demur.bundles import THRESHOLDS, Bundle
from demur.core.retraining import Verdicts
from demur.core.settings import Settings
from demur.runtime.draws.given import normalise
from demur_training.calibration.evidence import outcome
from demur_training.calibration.inheriting import Succession
from demur_training.calibration.storing import mark_out_of_date
from demur_training.data import DataRequest, Dataset, Source, Split, load_dataset
from demur_training.data.history import History
from demur_training.data.splits import find_clusters
from demur_training.extras import require_extra
from demur_training.make.finishing import calibrate_and_report
from demur_training.make.retraining import verdicts as roles
from demur_training.make.retraining.combined_data import Original, join
from demur_training.make.retraining.last_layer import open_last_layer, refit_last_layer
from demur_training.make.retraining.origin import Origin
from demur_training.make.retraining.verdicts import Dealt
from demur_training.progress import say, warn
from demur_training.writing import copy_files, staging


def retrain(old: Bundle, origin: Origin, verdicts: Verdicts, out: Path, settings: Settings) -> None:
    """Write the new bundle to `out`."""
    if trains := origin.training is not None:
        require_extra("train")
    by_class = bool(old.task.labels)
    opened = open_last_layer(old) if by_class and not trains else None
    learns = trains or opened is not None
    classes = (
        roles.learnable_classes(old, verdicts) if learns and by_class else old.manifest.classes
    )
    dealt = roles.deal(verdicts.examples, classes if by_class else None, learns=learns)
    original, is_fair = _read_original(old, origin, verdicts, classes, learns)
    used = Counter(each.split for each in dealt)
    sizes = used + Counter(map(Split, original.splits.tolist() if original else ()))
    taught = Counter(str(each.example.truth) for each in dealt if each.split == Split.TRAINING)
    alone = taught if trains and by_class and not original else None
    roles.check_enough(old, sizes, alone, verdicts, has_verdicts=bool(dealt))
    source = join(original, dealt, classes, old.manifest.task, verdicts)
    say(
        f"Of {len(verdicts.examples):,} verdicts, {used[Split.TRAINING]:,} teach, "
        f"{used[Split.CALIBRATION]:,} certify, {used[Split.VALIDATION]:,} validate "
        f"and {used[Split.TEST]:,} test."
    )

    if gaps := len(source.unknown) + source.lost:
        warn(
            f"{gaps:,} certifying cases are deleted or lack a usable verdict, and count as errors."
        )
    verdicts.attempts.record_another()
    succeeds = Succession(old, verdicts.attempts.risk_share)
    if trains:
        _train(succeeds, origin, source, out, settings)
    elif opened and sizes[Split.TRAINING]:
        refit_last_layer(succeeds, opened, source, out, settings, origin.show_images)
    else:
        say(f"Fitting only the thresholds, since {_why_nothing_learns(old, learns)}.")
        dataset = load_joined(old, source, original, dealt)
        refit_thresholds(succeeds, dataset, out, settings, origin.show_images)
    changes = {"data_is_fair": is_fair, "fair_since": verdicts.fair_since}
    origin.model_copy(update=changes).write(out)


def outlook(old: Bundle, new: Bundle) -> list[str]:
    """What the new version's default policy does, and what to do next."""
    name, policy = new.policy(None)
    lost = [
        each
        for each, before in old.policies.items()
        if before.certified and not (each in new.policies and new.policies[each].certified)
    ]
    lines = [outcome(name, policy)]
    if lost:
        lines.append(f"These policies could not be certified again: {', '.join(lost)}.")
    if lost or not policy.certified:
        share = roles.SHARES[Split.CALIBRATION]
        lines.append(
            f"Answer more cases and retrain. {share:.0%} of the verdicts on the random share "
            "certify, and those outside it teach. Each attempt needs more of them than the last."
        )
    else:
        lines.append(f"Put it in service at /models, or with: demur models promote {new.name}")
    return lines


def _read_original(
    old: Bundle, origin: Origin, verdicts: Verdicts, classes: tuple[str, ...], learns: bool
) -> tuple[Original | None, bool]:
    """The original data, and whether its held-out images are still a fair sample of the traffic."""
    objections = {
        "the traffic has changed since": not origin.data_is_fair,
        "a policy was since calibrated on other images": origin.was_calibrated_since(old),
        "it lacks a new class": classes != old.manifest.classes,
        verdicts.shift: verdicts.shift is not None,
    }
    objection = next((words for words, holds in objections.items() if holds), None)
    if origin.request is None:
        return None, objection is None
    original = Original.read(old, origin.request)
    if objection:
        warn(f"The original data will certify nothing: {objection}.")
        # A run that continues another would put its held-out images back where they were.
        continues = "earlier_run" in (origin.training or {})
        held_out = original.splits > Split.TRAINING
        original = original.moving(held_out, Split.LEFT_OUT if continues else Split.TRAINING)
    if not learns:
        original = original.moving(np.equal(original.splits, Split.TRAINING), Split.LEFT_OUT)
    return original, objection is None


def _train(
    succeeds: Succession, origin: Origin, source: Source, out: Path, settings: Settings
) -> None:
    from demur_training.make.training.train import train

    names = origin.request.paths if origin.request else ()
    options = origin.train_options(
        data=DataRequest((*names, "verdicts"), source=source),
        out=out,
        skip_unreadable=True,
        device=settings.device,
        succeeds=succeeds,
    )
    train(options)


def _why_nothing_learns(old: Bundle, could_learn: bool) -> str:
    if could_learn:
        return "every verdict is in the random share"
    if not old.manifest.takes_images:
        return "the model runs elsewhere"
    if old.manifest.method and not old.task.labels:
        return f"Demur cannot train an imported network for {old.manifest.task}"
    if old.manifest.method:
        return "the model has no one last layer to fit"
    return "it is not known what the model was trained on (--data would say)"


def refit_thresholds(
    succeeds: Succession, dataset: Dataset, out: Path, settings: Settings, show_images: bool
) -> None:
    old = succeeds.bundle
    history = History.of(old)
    # A group that is spread over several splits stays in the most protected one.
    of_cluster = np.full(dataset.clusters.max() + 1, Split.UNASSIGNED, dtype=np.int8)
    np.maximum.at(of_cluster, dataset.clusters, dataset.given_splits)
    splits = of_cluster[dataset.clusters]
    seen = history.touches(dataset, Split.TRAINING, Split.VALIDATION)
    splits[seen] = np.where(
        dataset.given_splits[seen] == Split.VALIDATION, Split.VALIDATION, Split.LEFT_OUT
    )
    with staging(out) as folder:
        copy_files(old, folder)
        (folder / THRESHOLDS).unlink(missing_ok=True)
        history.adding_splits(dataset, splits).write(folder)
        calibrate_and_report(
            Bundle.open(folder),
            dataset,
            splits,
            settings,
            sweep_images=0,
            show_images=show_images and old.manifest.takes_images,
            succeeds=succeeds,
        )
        mark_out_of_date(Bundle.open(folder), report=False)


def load_joined(
    old: Bundle, source: Source, original: Original | None, dealt: Sequence[Dealt]
) -> Dataset:
    """`source` is what `join` made of the other two."""
    if old.manifest.takes_images:
        return load_dataset(source, old.manifest.preprocessing, skip_unreadable=True)
    shape = (len(dealt), old.manifest.samples, len(source.classes))
    scores = normalise(np.array([each.example.scores for each in dealt]).reshape(shape))
    # Equal scores need not be one image, so a case is known by its id.
    digests = (hashlib.blake2b(each.example.case.encode(), digest_size=8) for each in dealt)
    fingerprints = np.frombuffer(b"".join(each.digest() for each in digests), dtype="<u8")
    pictures = fingerprints
    if original:
        rows = original.splits != Split.LEFT_OUT
        scores = np.concatenate([original.dataset.pixels[rows], scores])
        pictures = np.concatenate([original.dataset.pictures[rows].astype(np.uint64), fingerprints])
        fingerprints = np.concatenate([original.dataset.fingerprints[rows], fingerprints])
    return Dataset(
        source,
        np.arange(len(source)),
        scores,
        source.labels,
        source.given_splits,
        fingerprints,
        clusters=find_clusters(pictures, source.groups),
        pictures=find_clusters(pictures, [""] * len(source)),
    )
