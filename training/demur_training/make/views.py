"""Giving a bundle further views and members, and choosing the views that suit its images.

Mirrors and turns come first, and then shifts of a 32nd or a 16th of the side. Each kind is tried on
up to 500 validation images, and left out if it makes more errors than chance explains. So is one
that lets over 70% of the images be told from their changed copy.
"""

from collections.abc import Collection, Sequence
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from demur.bundles import FORMAT_VERSION, UNCHANGED, Bundle, View, member_file
from demur.core.arrays import Flags, Indices
from demur.core.settings import Settings
from demur.core.stats import FEWEST_IMAGES, p_value
from demur.images import Pixels
from demur.runtime.draws import open_draws
from demur.tasks.task import summarise
from demur_training.data.dataset import Dataset, Rows
from demur_training.data.dealing import some_rows
from demur_training.progress import progress, say, warn
from demur_training.writing import rewrite

# Named as in `--augment`.
KINDS = {
    "flip": "mirrors",
    "upend": "mirrors from top to bottom",
    "turn": "turns",
    "shift": "shifts",
}
MOST_IMAGES = 500
# A change is harmful if chance would give so many more errors less often than this.
HARM_LEVEL = 0.01
# Of images that can be told from their changed copy; guessing gives one half.
MOST_TOLD_APART = 0.7
COMPARED_SIDE = 32
# (right, down), in steps of a 32nd of the side.
SHIFTS = ((0, 0), (1, 1), (-1, -1), (2, -2), (-2, 2), (1, -1), (-1, 1), (2, 2), (-2, -2))


def list_views(kinds: Collection[str], count: int, side: int) -> list[View]:
    """The first `count` views made of those kinds of change, or all that there are."""
    step = max(1, round(side / 32))
    ways = [(0, False), (0, True)] if "flip" in kinds else [(0, False)]
    if "upend" in kinds:
        ways += [(2, not mirror) for _, mirror in ways]
    if "turn" in kinds:
        ways = list(product((0, 2, 1, 3), sorted({mirror for _, mirror in ways})))
    views = [
        View(mirror=mirror, turns=turns, right=step * right, down=step * down)
        for right, down in (SHIFTS if "shift" in kinds else SHIFTS[:1])
        for turns, mirror in ways
    ]
    return views[:count]


def choose_views(
    bundle: Bundle,
    dataset: Dataset,
    validation: Rows,
    count: int,
    settings: Settings,
    augmentations: Collection[str] = KINDS,
) -> list[View]:
    """Up to `count` views. `augmentations` are those of the model's training, where known."""
    if count == 1:
        return [UNCHANGED]
    rows = some_rows(dataset, validation, MOST_IMAGES)
    height, width, _ = bundle.manifest.preprocessing.shape
    side, source = min(height, width), open_draws(bundle, settings)
    manifest = bundle.manifest
    task = manifest.open_task()

    def wrong(view: View) -> Flags:
        steps = np.split(rows, range(source.batch_size, len(rows), source.batch_size))
        outputs = [
            source.begin(view.apply(dataset.pixels[some])).plain()
            for some in progress(steps, "Trying views")
        ]
        answers = summarise(task, task.to_draws(np.concatenate(outputs))).predicted
        return task.is_wrong(answers, dataset.truths(rows))

    usually_wrong = wrong(UNCHANGED)

    def objection(kind: str) -> str | None:
        if kind not in augmentations:
            return "training used none"
        if kind == "turn" and width != height:
            return "the images are not square"
        tried = View(turns=1) if kind == "turn" else list_views([kind], 2, side)[1]
        if kind != "shift" and not could_occur(tried, dataset.pixels[rows], dataset.labels[rows]):
            return "the images seem to have a right way round"
        now_wrong = wrong(tried)
        mended, spoiled = (usually_wrong & ~now_wrong).sum(), (now_wrong & ~usually_wrong).sum()
        if p_value(mended, mended + spoiled, 0.5) < HARM_LEVEL:
            return f"they raise the error from {usually_wrong.mean():.1%} to {now_wrong.mean():.1%}"
        return None

    objections = {kind: objection(kind) for kind in KINDS}
    say(f"Views, judged on {len(rows):,} validation images:")
    for kind, reason in objections.items():
        words = KINDS[kind]
        say(f"  No {words}: {reason}." if reason else f"  {words.capitalize()} suit them.")
    views = list_views([kind for kind in KINDS if not objections[kind]], count, side)
    if len(views) < count:
        warn(f"Of the {count} views that were asked for, these images allow only {len(views)}.")
    return views


def could_occur(view: View, pixels: Pixels, labels: Indices) -> bool:
    """Whether the changed images look like more of the same. Mirrored digits do not.

    Each image is told from its changed copy by the way that the others of its class differ from
    theirs. No model takes part, since training may have taught it to ignore the change.
    """
    stride = max(1, min(pixels.shape[1:3]) // COMPARED_SIDE)
    before, after = (each[:, ::stride, ::stride] for each in (pixels, view.apply(pixels)))
    differences = (before.astype(np.float64) - after).reshape(len(pixels), -1)
    agreement = np.zeros(len(pixels))
    for label in np.unique(labels):
        own = differences[labels == label]
        agreement[labels == label] = (own * (own.sum(axis=0) - own)).sum(axis=1)
    compared = agreement[agreement != 0]
    return len(compared) >= FEWEST_IMAGES and bool((compared > 0).mean() <= MOST_TOLD_APART)


def join_members(first: Bundle, others: Sequence[Bundle]) -> Bundle:
    """Add single networks to the one in `first`'s folder. They share its classes and pixels."""
    if not others:
        return first
    graphs = {
        member_file(name, number): other.read(name)
        for number, other in enumerate(others, start=1)
        for name in other.manifest.model_files
    }
    manifests = [bundle.manifest for bundle in (first, *others)]
    methods = dict.fromkeys(manifest.method for manifest in manifests if manifest.method)
    return _with_passes(
        first,
        first.folder,
        graphs,
        further_members=tuple(manifest.members[0] for manifest in manifests[1:]),
        method=" and ".join(methods) or None,
        samples=max(manifest.samples for manifest in manifests),
    )


def with_views(bundle: Bundle, views: Sequence[View], folder: Path) -> Bundle:
    """Write the model to `folder`, which may be its own, with these views in place of its own."""
    return _with_passes(bundle, folder, {}, further_views=tuple(views[1:]))


def _with_passes(bundle: Bundle, folder: Path, graphs: dict[str, bytes], **changes: Any) -> Bundle:
    """`rewrite`, with enough draws for every pass."""
    changed = bundle.manifest.model_copy(update=changes)
    passes = len(changed.members) * len(changed.views)
    # Without noise, a pass has just one answer to give.
    changes["samples"] = passes if changed.method == "none" else max(changed.samples, passes)
    return rewrite(bundle, folder, graphs, format_version=FORMAT_VERSION, **changes)
