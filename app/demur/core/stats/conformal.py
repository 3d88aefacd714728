"""Split conformal prediction: a floor that the next value reaches with a stated chance."""

import math
from fractions import Fraction

import numpy as np

from demur.core.arrays import Floats


def conformal_floor(values: Floats, coverage: float) -> float:
    """The highest floor that one more probability like these reaches with a chance of `coverage`.

    Each of the n + 1 ranks is equally likely for the new value, so it lies under the k-th smallest
    with a chance of at most k / (n + 1). With too few values, the floor is 0.
    """
    rank = math.floor((len(values) + 1) * _chance_of_a_miss(coverage))
    return float(np.sort(values)[rank - 1]) if rank else 0.0


def fewest_for_floor(coverage: float) -> int:
    """How many values it takes for a floor above 0."""
    return math.ceil(1 / _chance_of_a_miss(coverage)) - 1


def _chance_of_a_miss(coverage: float) -> Fraction:
    # In floats, 10 * (1 - 0.9) is just under 1.
    return 1 - Fraction(str(coverage))
