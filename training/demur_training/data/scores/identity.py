"""Telling which rows of a table of scores a bundle has used before.

Equal pixels mean one image, but equal scores do not: rounded or saturated probabilities repeat, and
mostly in the surest rows. Taking those for images already used would leave out a biased sample. So
single rows are recognised only in a table where chance cannot explain a match. Any other table is
recognised as a whole or not at all.
"""

import hashlib
from collections import Counter
from collections.abc import Sequence

import numpy as np

from demur.core.arrays import Flags, Indices
from demur.runtime.draws.given import FULL_DECIMALS
from demur_training.data.history import Fingerprints
from demur_training.data.scores.table import ScoreTable
from demur_training.data.scores.values import usual_decimals

# In a table of distinctive rows, a smaller share than this repeats.
MOST_REPEATED = 0.01


def table_digest(table: ScoreTable) -> str:
    """The same for the same scores, in any order of rows."""
    return hashlib.sha256(b"".join(sorted(_row_digests(table)))).hexdigest()


def fingerprints_of(table: ScoreTable, used: Fingerprints) -> Fingerprints:
    """A different number for each row, which is among `used` if the bundle has used that image."""
    digests = _row_digests(table)
    counts = Counter(digests)
    repeats = np.array([counts[digest] - 1 for digest in digests])
    is_precise = usual_decimals(table.probabilities[:, 0]) == FULL_DECIMALS
    if is_precise and (repeats > 0).mean() < MOST_REPEATED:
        return _numbered(digests, table)
    if all(table.ids):
        keys = [digest + name.encode() for digest, name in zip(digests, table.ids, strict=True)]
        by_id = _numbered(keys, table)
        if not _is_coincidence(np.isin(by_id, used), repeats):
            return by_id
    whole = table_digest(table).encode()
    return _numbered([whole + digest for digest in digests], table)


def _row_digests(table: ScoreTable) -> list[bytes]:
    return [hashlib.sha256(row.tobytes()).digest() for row in table.probabilities]


def _numbered(keys: Sequence[bytes], table: ScoreTable) -> Fingerprints:
    """Hash each key with the number of equal ones before it, in an order that sorting keeps."""

    def order(row: int) -> tuple[object, ...]:
        return table.labels[row], table.groups[row], table.splits[row], table.ids[row]

    before: Counter[bytes] = Counter()
    fingerprints = np.empty(len(keys), dtype=np.uint64)
    for row in sorted(range(len(keys)), key=order):
        digest = hashlib.blake2b(b"%d %b" % (before[keys[row]], keys[row]), digest_size=8).digest()
        fingerprints[row] = int.from_bytes(digest)
        before[keys[row]] += 1
    return fingerprints


def _is_coincidence(matched: Flags, repeats: Indices) -> bool:
    """Whether rows match used ones only as often as ids that start afresh in each table would.

    Such an id meets equal scores about as often as those scores occur, so the rarest tenth tell.
    """
    if matched.all() or not matched.any():
        return False
    rare = repeats <= np.quantile(repeats, 0.1)
    expected = (repeats[rare] + 1).sum() / len(repeats)
    return bool(matched[rare].sum() <= expected + 4 * np.sqrt(expected))
