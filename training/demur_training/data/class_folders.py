"""Classes and splits from the folders that images lie in."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from demur.core.errors import DataError
from demur_training.data.matching import Matcher
from demur_training.data.names import folded, split_mentioned, split_named, splits_among, words
from demur_training.data.request import DataRequest, Findings, some
from demur_training.data.splits import Split

Parts = tuple[str, ...]

WRAPPER = re.compile(r"(jpe?g|png)?_?(images?|imgs?)|data")
UNLABELLED = re.compile(r"unknown|unlabell?ed|.*pred(ict(ions?)?)?|inference")


class Place(NamedTuple):
    """What a folder says of the images in it."""

    label: str
    split: Split
    group: str


@dataclass(frozen=True)
class Layout:
    # The folders that only wrap the data, with a final slash.
    wrapper: str
    places: dict[str, Place]
    # Folders of a split that has no classes, such as a competition's test images.
    unlabelled: set[str]
    # Folders below the classes that may be patients, or the real classes.
    subfolders: dict[str, set[str]]

    def place_of(self, name: str) -> Place | None:
        return self.places.get(name.rpartition("/")[0])

    @property
    def classes(self) -> set[str]:
        return {place.label for place in self.places.values()}


def layout_of(matcher: Matcher, names: list[str], findings: Findings) -> Layout:
    request = findings.request
    layout = _read_layout(str(matcher.files.place), names, request)
    if request.folder_level("label") and layout.places:
        findings.flags_used.add("label")
    if any(place.group for place in layout.places.values()):
        findings.flags_used.add("group")
    return layout


def layout_if_any(matcher: Matcher, names: list[str], findings: Findings) -> Layout:
    """Beside a table, folders may be arranged in any way."""
    try:
        return layout_of(matcher, names, findings)
    except DataError:
        return Layout("", {}, set(), {})


def _read_layout(where: str, names: Iterable[str], request: DataRequest) -> Layout:
    """Find the class folders among the folders of these images. There may be none."""
    folders = {tuple(filter(None, f.split("/"))) for f in {n.rpartition("/")[0] for n in names}}
    depth, splits = _find_splits(where, folders)
    wrapper = "".join(f"{part}/" for part in max(folders, key=len, default=())[:depth])
    levels: dict[Parts, tuple[Split, Parts]] = {}
    unlabelled: set[str] = set()
    if splits is None:
        levels = {folder: (Split.UNASSIGNED, folder[depth:]) for folder in folders}
    else:
        for top, members in _by_part(folders, depth).items():
            start = _class_depth(members, depth + 1)
            if start is None:
                unlabelled.update(map("/".join, members))
            else:
                levels |= {folder: (splits[top], folder[start:]) for folder in members}
    levels = _with_inner_splits({folder: level for folder, level in levels.items() if level[1]})

    label_level, group_level = request.folder_level("label") or 1, request.folder_level("group")
    places: dict[str, Place] = {}
    subfolders: dict[str, set[str]] = {}
    for folder, (split, parts) in levels.items():
        if len(parts) >= label_level:
            group = "".join(parts[group_level - 1 : group_level]) if group_level else ""
            places["/".join(folder)] = Place(parts[label_level - 1], split, group)
            subfolders.setdefault(parts[0], set()).update(parts[1:2])
    return Layout(wrapper, places, unlabelled, subfolders)


def check_subfolders(where: str, layout: Layout) -> str | None:
    """Stop if the folders below the classes look more like the classes; else return a note."""
    outer, shared = sorted(layout.subfolders), set.intersection(*layout.subfolders.values())
    inner = sorted(set.union(*layout.subfolders.values()))
    if all(len(names) < 2 for names in layout.subfolders.values()):
        return None
    recur = len(shared) > 1 and 2 * len(shared) >= len(inner)
    if recur and not are_serial(inner) and (are_serial(outer) or len(inner) > len(outer)):
        raise DataError(
            f"In {where}, the classes could be {some(outer)} or, inside each of those, "
            f"{some(inner)}. Choose with --label-column folder1 or --label-column folder2."
        )
    return (
        f"The folders inside the classes ({some(inner)}) are ignored. If each is one patient or "
        "object, pass --group-column folder2; if they are the classes, --label-column folder2."
    )


def are_serial(names: Iterable[str]) -> bool:
    """Whether they differ only in a number or a letter, as `batch_1` and `batch_2` do."""
    return len({tuple(word for word in words(name) if len(word) > 1) for name in names}) == 1


def _by_part(folders: set[Parts], depth: int) -> dict[str, set[Parts]]:
    groups: dict[str, set[Parts]] = {}
    for folder in folders:
        if len(folder) > depth:
            groups.setdefault(folder[depth], set()).add(folder)
    return groups


def _find_splits(where: str, folders: set[Parts]) -> tuple[int, dict[str, Split] | None]:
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
            if strays := strays | (others & nested):
                raise DataError(
                    f"In {where}, '{min(splits)}' looks like a split but '{min(strays)}' does not. "
                    "Name the splits train, val, calibration and test, or pass the folders that "
                    "you want as several DATA arguments."
                )
            return depth, splits
        if len(tops) > 1 and not others:
            return depth, splits
        if len(tops) != 1 or all(len(folder) <= depth + 1 for folder in folders):
            return depth, None
        depth += 1


def _class_depth(folders: set[Parts], depth: int) -> int | None:
    """Where the classes start inside one split, past folders such as `images`; None if nowhere."""
    while len(inside := _by_part(folders, depth)) == 1:
        name, parent = next(iter(inside)), next(iter(*inside.values()))[depth - 1]
        split = split_mentioned(name)
        repeats = name == parent or (split is not None and split == split_mentioned(parent))
        if not (repeats or WRAPPER.fullmatch(folded(name)) or UNLABELLED.fullmatch(folded(name))):
            break
        depth += 1
    return depth if inside else None


def _with_inner_splits(
    levels: dict[Parts, tuple[Split, Parts]],
) -> dict[Parts, tuple[Split, Parts]]:
    """Take `cat/train` and `cat/test` for splits, as `train/cat` is."""
    inner = {part: split_named(part) for _, parts in levels.values() for part in parts[1:2]}
    if len(set(inner.values()) - {None}) < 2:
        return levels
    for folder, (split, parts) in levels.items():
        if split is Split.UNASSIGNED and parts[1:] and (named := inner[parts[1]]) is not None:
            levels[folder] = named, (parts[0], *parts[2:])
    return levels
