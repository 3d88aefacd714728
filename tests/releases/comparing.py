"""Comparing today's answers with frozen ones. A new field passes; a lost or changed one fails."""

import math
from fnmatch import fnmatchcase
from typing import NamedTuple

TOLERANCE = 1e-5


class Difference(NamedTuple):
    path: str
    problem: str
    lost: bool = False


def lost(path):
    return Difference(path, "is gone", lost=True)


def changed(path, frozen, today):
    return Difference(path, f"was {frozen!r:.200}, and is {today!r:.200}")


def differences(frozen, today, path):
    """Yield each place in the JSON value `frozen` that `today` lacks or gives otherwise."""
    if isinstance(frozen, dict) and isinstance(today, dict):
        for key, value in frozen.items():
            if key in today:
                yield from differences(value, today[key], f"{path}/{key}")
            else:
                yield lost(f"{path}/{key}")
    elif isinstance(frozen, list) and isinstance(today, list) and len(frozen) == len(today):
        for index, pair in enumerate(zip(frozen, today, strict=True)):
            yield from differences(*pair, f"{path}/{index}")
    elif not _same(frozen, today):
        yield changed(path, frozen, today)


def _same(frozen, today):
    if type(frozen) is float and type(today) in (int, float):
        return math.isclose(frozen, today, rel_tol=0, abs_tol=TOLERANCE)
    return type(frozen) is type(today) and frozen == today


def unexplained(found, corrected):
    """A line for each difference that no pattern in the text of a corrected.txt excuses.

    A pattern lets the value at its path change in any way, but the field itself must stay.
    """
    patterns = [line.partition("#")[0].strip() for line in corrected.splitlines()]
    patterns = [pattern for pattern in patterns if pattern]

    def excused(difference):
        place = difference.path.rpartition("/")[0] if difference.lost else difference.path
        return any(fnmatchcase(f"{place}/", f"{pattern}/*") for pattern in patterns)

    return [f"{each.path} {each.problem}" for each in found if not excused(each)]
