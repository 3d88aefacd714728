"""Finding each image's mask among files: in a parallel folder, or by a suffix of its name."""

import posixpath
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from demur.cells import folded
from demur.core.errors import DataError
from demur_training.data.files import Files
from demur_training.data.folders import SPLIT_SPELLINGS, split_mentioned

MASK_WORDS = (
    "masks?|labels?|label(?:train)?ids|annot(?:ation)?s?|anns?|gt(?:fine)?|ground[ _-]?truths?"
    "|segmentations?|segs?|trimaps?"
)
IMAGE_WORDS = "(?:jpe?g|png)?(?:images?|imgs?)|leftimg8bit|inputs?|originals?|photos?|rgb|sat|raw"
SPLIT_WORDS = "|".join(SPLIT_SPELLINGS.values())
# Also glued to a split or a kind, as in `trainannot` and `SegmentationClass`.
FOLDER = rf"(?<![a-z])({SPLIT_WORDS})?(?:{{}})(?:class|object|raw|aug)?(?![a-z])"
MASK_FOLDER, IMAGE_FOLDER = (re.compile(FOLDER.format(w)) for w in (MASK_WORDS, IMAGE_WORDS))
# A word that ends or starts a name, or is all of it: `a_mask`, `a_mask_2`, `a_L`, `mask_7`.
MASK_STEM = re.compile(
    rf"(?:[ _.-](?:{MASK_WORDS}|l))+(?:[ _-]?\d{{1,2}})?$|^(?:{MASK_WORDS})(?![a-z])[ _.-]?"
)
ANY_MASK_WORD = re.compile(r"mask|label|ann|gt|truth|seg|trimap|[ _.-]l[^a-z]", re.IGNORECASE)
IMAGE_STEM = re.compile(rf"[ _.-](?:{IMAGE_WORDS})$|^(?:{IMAGE_WORDS})(?![a-z])[ _.-]?")


class MaskFiles(NamedTuple):
    """An image's mask, or the several files that hold its objects."""

    home: Files
    names: list[str]


@dataclass(frozen=True)
class Pairs:
    masks: dict[str, list[str]]
    lone_images: list[str]
    lone_masks: list[str]
    # Whether most masks are beside their images, or in folders that are named alike.
    are_plain: bool

    def check_one_mask_each(self) -> None:
        """Several files are one mask only if they lie together, numbered or named freely."""
        for image, own in self.masks.items():
            if len({re.sub(r"[ _-]?\d+(?=\.\w+$)", "", name) for name in own}) > 1 and (
                len({name.rpartition("/")[0] for name in own}) > 1 or _stem(own[0]) == _stem(image)
            ):
                raise DataError(
                    f"Both {own[0]} and {own[-1]} could be the mask of {image}. Name the folder of "
                    "the masks, or what their names end in, with --masks."
                )


def without_masks(names: list[str]) -> list[str]:
    """Leave out `masks/` beside `images/`, and `a_mask.png` beside `a.png`."""
    pairs = pair_by_name(names)
    return sorted([*pairs.masks, *pairs.lone_images]) if pairs.are_plain else names


def pair_by_name(names: Sequence[str]) -> Pairs:
    """Of two files that are named alike, the mask is the one with more words for a mask."""
    if not any(map(ANY_MASK_WORD.search, names)):
        return Pairs({}, list(names), [], False)
    namesakes: dict[str, list[str]] = {}
    for name in names:
        namesakes.setdefault(_stem(name), []).append(name)
    masks = {
        name
        for group in namesakes.values()
        for least in [min(map(mask_marks, group))]
        for name in group
        if mask_marks(name) > least
    }
    # A mask whose image is missing, or is named otherwise, is marked as the others are.
    least = min(map(mask_marks, masks or names), default=0) + (not masks)
    for group in namesakes.values():
        if masks.isdisjoint(group):
            masks.update(name for name in group if mask_marks(name) >= least)
    return pair([name for name in names if name not in masks], sorted(masks))


def pair(images: Sequence[str], masks: Sequence[str], suffix: str = "") -> Pairs:
    """`suffix` is what the masks' names have more, besides the usual words."""

    def stem(name: str) -> str:
        root, ending = posixpath.splitext(name)
        return _stem(root.removesuffix(suffix) + ending)

    found: dict[str, list[str]] = {}
    left = _match(found, images, masks, lambda name: (*place_of(name), _whole_stem(name)))
    left = _match(found, images, left, lambda name: (*place_of(name), stem(name)))
    plain = len(found)
    left = _match(found, [name for name in images if name not in found], left, stem)
    if not found:
        # A folder for each image, with a file for each of its objects.
        left = _match(found, images, left, place_of)
        plain = len(found)
    lone_images = [name for name in images if name not in found]
    return Pairs(found, lone_images, left, 2 * plain > len(left) + len(found))


def _match(
    found: dict[str, list[str]],
    images: Iterable[str],
    masks: Iterable[str],
    key: Callable[[str], object],
) -> list[str]:
    """Give each mask to the only image with its key, and return the masks that have none."""
    keys = {name: key(name) for name in images}
    counts = Counter(keys.values())
    owners = {each: name for name, each in keys.items() if counts[each] == 1}
    left = []
    for mask in masks:
        owner = owners.get(key(mask))
        if owner is None or len({_split_of(owner), _split_of(mask)} - {""}) > 1:
            left.append(mask)
        else:
            found.setdefault(owner, []).append(mask)
    return left


def mask_marks(name: str) -> int:
    """How many parts of this path have a word for a mask."""
    return _folder_marks(name.rpartition("/")[0]) + bool(MASK_STEM.search(_whole_stem(name)))


def place_of(name: str) -> tuple[str, ...]:
    """A file's folders, without those that only say whether it is an image or a mask."""
    return _place(name.rpartition("/")[0])


def _split_of(name: str) -> str:
    return next((part for part in reversed(place_of(name)) if part.startswith("/")), "")


@lru_cache(4096)
def _folder_marks(folder: str) -> int:
    return sum(MASK_FOLDER.search(folded(part)) is not None for part in folder.split("/"))


@lru_cache(4096)
def _place(folder: str) -> tuple[str, ...]:
    """A split is written with a slash before it, which no folder's name holds."""
    place = []
    for part in map(folded, filter(None, folder.split("/"))):
        bare = IMAGE_FOLDER.sub(r" \1 ", MASK_FOLDER.sub(r" \1 ", part))
        if (split := split_mentioned(bare)) is not None:
            place.append(f"/{split.name}{re.sub('[^0-9]', '', bare)}")
        elif bare == part or re.search("[0-9]", bare):
            place.append(" ".join(re.findall(r"[^\W_]+", bare)))
    return tuple(place)


def _whole_stem(name: str) -> str:
    return folded(posixpath.splitext(name.rpartition("/")[2])[0])


def _stem(name: str) -> str:
    stem = _whole_stem(name)
    # Some tools keep the image's ending: a.jpg.png.
    return IMAGE_STEM.sub("", re.sub(r"\.(jpe?g|png|tiff?|bmp)$", "", MASK_STEM.sub("", stem)))
