"""The classes of an answer or a truth as one text, for a cell and for the database."""

from collections import Counter
from collections.abc import Collection, Mapping

# An empty cell means that nothing is known, so the empty set has words of its own.
NO_FINDING = "no findings"
# A key is a class's name; or a set's names, each between two of these; or empty, for no class.
MARK = "\x1f"
# PostgreSQL can index about 2,700 bytes.
LONGEST_KEY_BYTES = 1_500


def in_a_cell(labels: Collection[str]) -> str:
    return "|".join(labels) or NO_FINDING


def in_words(truth: str | float | tuple[str, ...]) -> str:
    if isinstance(truth, tuple):
        return ", ".join(truth) or NO_FINDING
    return truth if isinstance(truth, str) else f"{truth:.15g}"


def as_key(answer: object) -> str:
    """Names that do not fit are left out, so that no answer is ever too large to store."""
    if not isinstance(answer, tuple):
        return answer if isinstance(answer, str) else ""
    key = MARK + "".join(name + MARK for name in sorted(answer))
    fitting = key.encode()[:LONGEST_KEY_BYTES].decode(errors="ignore")
    return fitting[: fitting.rindex(MARK) + 1]


def classes_in(key: str) -> tuple[str, ...]:
    return tuple(filter(None, key.split(MARK)))


def from_key(key: str) -> str | tuple[str, ...]:
    return classes_in(key) if key.startswith(MARK) else key


def by_class(by_key: Mapping[str, int]) -> Counter[str]:
    """A set counts for each of its classes."""
    counts = Counter[str]()
    for key, amount in by_key.items():
        counts.update(dict.fromkeys(classes_in(key), amount))
    return counts
