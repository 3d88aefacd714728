"""Trying the usual ways to prepare an image, since a wrong one runs well and answers badly."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import get_args

import numpy as np

from demur.core.arrays import Floats
from demur.core.errors import OptionError
from demur.core.settings import Settings
from demur.images import Pixels, Preprocessing, Resize, cut_tiles
from demur.runtime.session import open_session
from demur.runtime.trunk import PIXELS
from demur_training.data import Split
from demur_training.data.dataset import read_again
from demur_training.data.dealing import SplitData, independent, some_rows
from demur_training.graphs.importer import NEAR_CHANCE, Importer
from demur_training.graphs.network import USUAL_LEVELS, Feed
from demur_training.options import ImportOptions
from demur_training.progress import say

MOST_IMAGES = 200
# Another way is clearly better if it leaves at most this share of the error, and if its gain is
# this many standard errors.
ERROR_LEFT, STANDARD_ERRORS = 0.75, 3


def check_preprocessing(importer: Importer, data: SplitData, settings: Settings) -> None:
    """Stop if another way is clearly better on the images that fit and validate."""
    network, options, dataset = importer.network, importer.options, data.dataset
    own, form = network.feed, network.preprocessing
    if own is None:
        return
    say("Trying other ways to prepare the images.")
    rows = np.concatenate([data.rows(Split.TRAINING), data.rows(Split.VALIDATION)])
    rows = some_rows(dataset, independent(dataset, rows), MOST_IMAGES)
    session = open_session(network.graph.SerializeToString(), settings.device, settings.threads)

    def error_of(feed: Feed, image: Pixels, row: int) -> float:
        pixels = next(cut_tiles(image, form)).pixels if form.tiled else image
        planes = own.imitate(feed, pixels / 255).transpose(2, 0, 1)[None]
        logits = session.run(None, {PIXELS: planes.repeat(network.fixed_batch or 1, axis=0)})[0]
        return importer.error_of(logits[0], dataset, row)

    own_errors = np.array([error_of(own, dataset.pixels[row], row) for row in rows])
    # The hardest images come first, so that a way that is no better soon uses up the allowance.
    rows, own_errors = rows[np.argsort(-own_errors)], np.sort(own_errors)[::-1]
    allowance, best = ERROR_LEFT * own_errors.sum(), None
    if network.classes:
        guessing = len(rows) * (1 - 1 / len(network.classes))
        allowance = min(allowance, (1 - NEAR_CHANCE) * guessing)
    for feed, resize in _other_ways(own, form):
        images: Iterable[Pixels] = (dataset.pixels[row] for row in rows)
        if resize != form.resize and allowance:
            images = read_again(dataset, rows, form.model_copy(update={"resize": resize}))[0]
        errors = np.full(len(rows), np.inf)
        for place, (image, row) in enumerate(zip(images, rows, strict=True)):
            if not errors[:place].sum() < allowance:
                break
            errors[place] = error_of(feed, image, row)
        if errors.sum() < allowance and _is_beyond_luck(own_errors - errors):
            allowance, best = errors.sum(), (feed, resize)
    if best is None:
        return
    flags, overrules_a_flag = _flags_for(*best, own, form, options)
    finding = (
        f"On {len(rows)} images, {flags} would cut the mean error of {network.origin} from "
        f"{own_errors.mean():.3g} to {allowance / len(rows):.3g}."
    )
    if not (overrules_a_flag or options.allow_odd_data):
        raise OptionError(
            f"{finding} Add that, or the flags for how it was trained if you know them. To go on "
            "as it is, pass --allow-odd-data."
        )
    importer.advise(finding)


def _flags_for(
    feed: Feed, resize: Resize, own: Feed, form: Preprocessing, options: ImportOptions
) -> tuple[str, bool]:
    """The flags that ask for this way, and whether one replaces a flag that was given."""
    was_given = {}
    if feed.levels != own.levels:
        was_given[feed.levels.flags] = bool(options.mean or options.std)
    if feed.bgr != own.bgr:
        was_given["--bgr" if feed.bgr else "--rgb"] = options.bgr is not None
    if resize != form.resize:
        was_given[f"--resize {resize}"] = bool(options.resize)
    return " ".join(was_given), any(was_given.values())


def _other_ways(own: Feed, form: Preprocessing) -> Iterator[tuple[Feed, Resize]]:
    """Smaller changes come first, since the first of equals is kept."""
    usual = [each for each in USUAL_LEVELS if len(each.mean) <= form.shape[2]]
    for bgr in (own.bgr, not own.bgr) if form.colour == "rgb" else (own.bgr,):
        for levels in dict.fromkeys([own.levels, *([] if own.takes_integers else usual)]):
            if (levels, bgr) != (own.levels, own.bgr):
                yield replace(own, levels=levels, bgr=bgr), form.resize
    for resize in () if form.tiled else get_args(Resize):
        if resize != form.resize:
            yield own, resize


def _is_beyond_luck(gains: Floats) -> bool:
    """McNemar's test, for gains of any size."""
    return bool(gains.sum() > STANDARD_ERRORS * np.sqrt(np.square(gains).sum()))
