"""Telling segmentation masks, which come with many data sets, from the images themselves."""

import posixpath
import re

from demur_training.data.names import squashed

IMAGE_FOLDER = re.compile(r"(jpe?g|png)?(images?|imgs?)")
MASK_WORDS = "masks?|gt|ground_?truth|segmentations?|seg"
MASK_FOLDER = re.compile(rf".*masks?|{MASK_WORDS}|labels?|annotations?")
MASK_SUFFIX = re.compile(rf"[ _.-]({MASK_WORDS})([ _-]?\d+)?(?=\.\w+$)", re.IGNORECASE)


def without_masks(names: list[str]) -> list[str]:
    """Leave out `masks/` beside `images/`, and `a_mask.png` beside `a.png`.

    The name alone is not enough: `mask` beside `no_mask` is a class.
    """
    folders = {name.rpartition("/")[0] for name in names}
    places = {place for folder in folders for place in _with_parents(folder)}
    with_images = {_parent(p) for p in places if IMAGE_FOLDER.fullmatch(_squashed_name(p))}
    # Also a class folder that holds its images directly, and their masks in a folder.
    with_images |= folders - {""}
    roots = {
        place
        for place in places
        if _parent(place) in with_images and MASK_FOLDER.fullmatch(_squashed_name(place))
    }
    if roots:
        masked = {folder for folder in folders if not roots.isdisjoint(_with_parents(folder))}
        others = [name for name in names if name.rpartition("/")[0] not in masked]
        stems = {_stem(name) for name in others}
        if any(_stem(name) in stems for name in names if name.rpartition("/")[0] in masked):
            names = others
    suspects = set(filter(MASK_SUFFIX.search, names))
    if not suspects:
        return names
    stems = {posixpath.splitext(name)[0] for name in names if name not in suspects}
    masks = {n for n in suspects if posixpath.splitext(MASK_SUFFIX.sub("", n))[0] in stems}
    return [name for name in names if name not in masks]


def _stem(name: str) -> str:
    return posixpath.splitext(MASK_SUFFIX.sub("", name.rpartition("/")[2]))[0]


def _with_parents(folder: str) -> list[str]:
    parts = folder.split("/")
    return ["/".join(parts[:end]) for end in range(1, len(parts) + 1)]


def _parent(place: str) -> str:
    return place.rpartition("/")[0]


def _squashed_name(place: str) -> str:
    return squashed(place.rpartition("/")[2])
