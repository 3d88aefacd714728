"""Whether one of two methods fails less often on the same cases, however often someone looks.

Only the cases where just one fails say anything. If the methods are equally good, each such case
is a fair coin, so this is a sign test with the evidence that `status.py` explains.
"""

import math
from typing import Literal

import numpy as np

from demur.core.arrays import Indices
from demur.core.stats.status import LOWER_ODDS, RISK, log_evidence

Finding = Literal["better", "worse", "not settled"]
# The evidence is read after each of the first hundred differences, and then at every 1% more.
LOOKS = np.unique((1.01 ** np.arange(2_000)).astype(np.int64))


def compare_pairs(least: Indices, most: Indices) -> Finding:
    """Judge the new method by its failure (0 or 1) minus the old one's, in order of arrival.

    `least` and `most` bound that difference for each case, and are equal once it is known. What is
    unknown counts against the finding being tested, so the order of reviewing cannot bias it. Each
    wrong finding has a chance of at most half of `RISK`, over all looks together.
    """
    better_at, worse_at = _last_shown(most), _last_shown(-least)
    if better_at == worse_at:
        return "not settled"
    return "better" if better_at > worse_at else "worse"


def _last_shown(differences: Indices) -> int:
    """The latest case at which the differences so far were shown to lean below 0, or else -1."""
    differing = np.flatnonzero(differences)
    counts = LOOKS[: np.searchsorted(LOOKS, len(differing), "right")]
    losses = np.cumsum(differences[differing] > 0)[counts - 1]
    shown = counts[log_evidence(losses, counts, 0.5, LOWER_ODDS) >= -math.log(RISK / 2)]
    return int(differing[shown[-1] - 1]) if len(shown) else -1
