"""What the names of folders and files say: splits, classes and groups."""

import posixpath
import re
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from demur.cells import folded, loose_spelling, words
from demur.core.errors import DataError
from demur_training.data.splits import Split

Parts = tuple[str, ...]

SPLIT_SPELLINGS = {
    Split.TRAINING: "train|training",
    Split.VALIDATION: "val|valid|validate|validation|dev",
    Split.CALIBRATION: "cal|calib|calibration",
    Split.TEST: "test|testing|holdout",
}
WRAPPER = re.compile(r"(jpe?g|png)?_?(images?|imgs?)|data")
UNLABELLED = re.compile(r"unknown|unlabell?ed|.*pred(ict(ions?)?)?|inference")


def split_named(name: str) -> Split | None:
    """The split that is the whole of this name, such as `Test_Set`."""
    for split, spellings in SPLIT_SPELLINGS.items():
        if re.fullmatch(rf"({spellings})[ _-]?(set|data|images)?", loose_spelling(name)):
            return split
    return None


@lru_cache(4096)
def split_mentioned(name: str) -> Split | None:
    """The one split that is a word of this name, such as `parts_test`."""
    found = {split_named(word) for word in words(name)} - {None}
    return found.pop() if len(found) == 1 else None


def split_of_file(name: str) -> Split | None:
    """The split that a file's name mentions, or else its folder's."""
    mentioned = map(split_mentioned, reversed(name.split("/")[-2:]))
    return next((split for split in mentioned if split is not None), None)


def splits_among(names: Iterable[str]) -> dict[str, Split]:
    """Which of these sibling folders or files are splits.

    `test_tube` may be a class, so a longer name counts only beside its like for another split, or
    where every sibling mentions a split.
    """
    mentions = {name: split_mentioned(name) for name in set(names)}
    splits = {name: split for name, split in mentions.items() if split is not None}
    if len(splits) == len(mentions) and len(set(splits.values())) > 1:
        return splits
    rest = {name: " ".join(w for w in words(name) if split_named(w) is None) for name in splits}
    alike: dict[str, set[Split]] = {}
    for name, split in splits.items():
        alike.setdefault(rest[name], set()).add(split)
    return {
        name: split
        for name, split in splits.items()
        if len(alike[rest[name]]) > 1 or split_named(name) is not None
    }


def splits_of_paths(paths: set[str]) -> dict[str, Split]:
    """The split that the innermost part of each path names, apart from what all paths share."""
    parts = {path: path.split("/") for path in paths}
    shared = len(posixpath.commonprefix(list(parts.values()))) if len(paths) > 1 else 0
    named = splits_among(part for path in parts.values() for part in path[shared:])
    return {
        path: next((named[p] for p in reversed(own[shared:]) if p in named), Split.UNASSIGNED)
        for path, own in parts.items()
    }


class Place(NamedTuple):
    """What a folder says of the images in it."""

    split: Split
    # Its folders from the classes down: `folder1`, `folder2` and so on.
    levels: Parts


class Tree(NamedTuple):
    # The folders that only wrap the data, with a final slash.
    wrapper: str
    # By folder. One of a split that has no classes, such as a competition's tests, has no levels.
    places: dict[str, Place]


def read_tree(images: Iterable[str]) -> Tree:
    """Find the splits and the class folders among the folders of these images."""
    paths = {name.rpartition("/")[0] for name in images}
    folders = {tuple(filter(None, path.split("/"))) for path in paths}
    depth, splits = _find_splits(folders)
    wrapper = "".join(f"{part}/" for part in max(folders, key=len, default=())[:depth])
    places: dict[Parts, Place] = {}
    for top, members in _by_part(folders, depth).items():
        start = _class_depth(members, depth + 1) if splits else depth
        for folder in members:
            if start is None:
                places[folder] = Place(Split.UNASSIGNED, ())
            elif folder[start:]:
                places[folder] = Place(splits.get(top, Split.UNASSIGNED), folder[start:])
    # Take `cat/train` and `cat/test` for splits, as `train/cat` is.
    inner = {part: split_named(part) for place in places.values() for part in place.levels[1:2]}
    if not splits and len(set(inner.values()) - {None}) > 1:
        for folder, (_, levels) in places.items():
            split = inner[levels[1]] if levels[1:] else None
            if split is not None:
                places[folder] = Place(split, (levels[0], *levels[2:]))
    return Tree(wrapper, {"/".join(folder): place for folder, place in places.items()})


def are_serial(names: Iterable[str]) -> bool:
    """Whether they differ only in a number or a letter, as `batch_1` and `batch_2` do."""
    return len({tuple(word for word in words(name) if len(word) > 1) for name in names}) == 1


def _by_part(folders: set[Parts], depth: int) -> dict[str, set[Parts]]:
    groups: dict[str, set[Parts]] = {}
    for folder in folders:
        if len(folder) > depth:
            groups.setdefault(folder[depth], set()).add(folder)
    return groups


def _find_splits(folders: set[Parts]) -> tuple[int, dict[str, Split]]:
    """How many folders merely wrap the data, and the splits below them if there are any."""
    depth = 0
    while True:
        tops = _by_part(folders, depth)
        splits = splits_among(tops)
        nested = {top for top in tops if _class_depth(tops[top], depth + 1) is not None}
        others = tops.keys() - splits.keys()
        # "train" is a vehicle too, so a split is a folder that holds further folders.
        if nested & splits.keys():
            strays = {o for o in others if len(splits) < 2 and not UNLABELLED.fullmatch(folded(o))}
            strays |= others & nested
            if strays:
                raise DataError(
                    f"The folder '{min(splits)}' looks like a split but '{min(strays)}' does not. "
                    "Name the splits train, val, calibration and test, or pass the folders that "
                    "you want as several DATA arguments."
                )
            return depth, splits
        if len(tops) > 1 and not others:
            return depth, splits
        if len(tops) != 1 or all(len(folder) <= depth + 1 for folder in folders):
            return depth, {}
        depth += 1


def _class_depth(folders: set[Parts], depth: int) -> int | None:
    """Where the classes start inside one split, past folders such as `images`; None if nowhere."""
    inside = _by_part(folders, depth)
    if len(inside) != 1:
        return depth if inside else None
    parent, name = max(folders, key=len)[depth - 1 : depth + 1]
    split = split_mentioned(name)
    repeats = name == parent or (split is not None and split == split_mentioned(parent))
    wraps = repeats or WRAPPER.fullmatch(folded(name)) or UNLABELLED.fullmatch(folded(name))
    return _class_depth(folders, depth + 1) if wraps else depth
