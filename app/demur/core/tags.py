"""Tags, such as `site:north`, divide a model's traffic into parts that each have their promise."""

import re
from collections.abc import Collection, Iterable, Mapping

from demur.core.errors import OptionError

MOST_NAMES = 4
# Each part needs its own calibration images and its own audits.
MOST_PARTS = 100
TAG = re.compile(r"([^:\x00-\x1f]{1,64}):([^\x00-\x1f]{1,64})")
# No tag can hold it.
SEPARATOR = "\n"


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


def part_of(tags: Mapping[str, str]) -> str:
    """The name of the part of the traffic that has exactly these tags. With none, it is empty."""
    return SEPARATOR.join(f"{name}:{value}" for name, value in sorted(tags.items()))


def tags_of(part: str) -> dict[str, str]:
    return dict(tag.split(":", 1) for tag in part.split(SEPARATOR) if tag)


def narrowed(part: str, names: Collection[str]) -> str:
    """The part by those of its tags that have these names."""
    return part_of({name: value for name, value in tags_of(part).items() if name in names})


def describe_tags(tags: Mapping[str, str]) -> str:
    return ", ".join(f"{name}:{value}" for name, value in tags.items())
