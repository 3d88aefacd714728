"""Tags, such as `site:north`, divide a model's traffic into parts that each have their promise."""

import re
from collections.abc import Collection, Iterable, Mapping
from functools import lru_cache
from itertools import combinations

from demur.core.errors import OptionError

MOST_NAMES = 4
# Each part needs its own calibration images and its own audits.
MOST_PARTS = 100
TAG = re.compile(r"([^:\x00-\x1f\ud800-\udfff]{1,64}):([^\x00-\x1f\ud800-\udfff]{1,64})")
# No tag can hold it.
SEPARATOR = "\n"

# From name to value, or as texts with NAME:VALUE on each line. So a part is such a text.
GivenTags = Mapping[str, str] | Iterable[str] | None


def parse_tags(tags: Iterable[str]) -> dict[str, str]:
    """From texts of the form NAME:VALUE."""
    found: dict[str, str] = {}
    for tag in tags:
        match = TAG.fullmatch(tag)
        if match is None or not (match[1].strip() and match[2].strip()):
            raise OptionError(
                f"A tag is NAME:VALUE, with up to 64 characters each, and not {tag[:140]!r}.",
                code="invalid_tag",
            )
        name, value = match[1].strip(), match[2].strip()
        if found.setdefault(name, value) != value:
            raise OptionError(f"The tag '{name}' is given with two values.", code="invalid_tag")
    if len(found) > MOST_NAMES:
        raise OptionError(f"An image takes at most {MOST_NAMES} tags.", code="too_many_tags")
    return found


def read_part(tags: GivenTags) -> str:
    """The part that a caller's tags name. An empty text, as a form sends it, is no tag."""
    if isinstance(tags, Mapping):
        if any(":" in name for name in tags):
            raise OptionError("A tag's name cannot hold a colon.", code="invalid_tag")
        tags = [f"{name}:{value}" for name, value in tags.items()]
    elif isinstance(tags, str):
        tags = [tags]
    return part_of(parse_tags(tag for text in tags or () for tag in text.split(SEPARATOR) if tag))


def part_of(tags: Mapping[str, str]) -> str:
    """The name of the part of the traffic that has exactly these tags. With none, it is empty."""
    return SEPARATOR.join(f"{name}:{value}" for name, value in sorted(tags.items()))


def tags_of(part: str) -> dict[str, str]:
    return dict(tag.split(":", 1) for tag in part.split(SEPARATOR) if tag)


def narrowed(part: str, names: Collection[str]) -> str:
    """The part by those of its tags that have these names."""
    return part_of({name: value for name, value in tags_of(part).items() if name in names})


@lru_cache(maxsize=4_096)
def enclosing(part: str) -> tuple[str, ...]:
    """The parts that some of its tags name, from itself to that of all traffic."""
    tags = part.split(SEPARATOR) if part else []
    sizes = range(len(tags), -1, -1)
    return tuple(SEPARATOR.join(some) for size in sizes for some in combinations(tags, size))


def single_tags(parts: Iterable[str]) -> list[str]:
    """Each NAME:VALUE that any of these parts has, in order."""
    return sorted({tag for part in parts for tag in part.split(SEPARATOR) if tag})


def describe_part(part: str) -> str:
    return describe_tags(tags_of(part)) or "images without tags"


def describe_tags(tags: Mapping[str, str]) -> str:
    return ", ".join(f"{name}:{value}" for name, value in tags.items())
