"""Exact (Clopper-Pearson) statements about a rate that was seen as `hits` in `trials`."""

import math

import numpy as np
import scipy  # It loads `scipy.special`, which is slow to import, on first use.
from numpy.typing import ArrayLike

from demur.core.arrays import Floats


def p_value(hits: ArrayLike, trials: ArrayLike, rate: float) -> Floats:
    """The chance of so few hits if the true rate were `rate`; 1 with no trials."""
    k, n = np.asarray(hits, dtype=np.float64), np.asarray(trials, dtype=np.float64)
    # SciPy's `betaincc` would need no `1 - rate`, but is ten times slower.
    return np.where(k < n, scipy.special.betainc(np.maximum(n - k, 1e-9), k + 1, 1 - rate), 1.0)


def upper_bound(hits: ArrayLike, trials: ArrayLike, confidence: float = 0.95) -> Floats:
    k, n = np.asarray(hits, dtype=np.float64), np.asarray(trials, dtype=np.float64)
    bound = scipy.special.betaincinv(k + 1, np.maximum(n - k, 1e-9), confidence)
    return np.where(k < n, bound, 1.0)


def lower_bound(hits: int, trials: int, confidence: float = 0.95) -> float:
    return 1 - float(upper_bound(trials - hits, trials, confidence))


def exact_interval(hits: int, trials: int, confidence: float = 0.95) -> tuple[float, float]:
    """The two-sided interval: each end takes half of the risk."""
    one_sided = (1 + confidence) / 2
    return lower_bound(hits, trials, one_sided), float(upper_bound(hits, trials, one_sided))


def fewest_trials(rate: float, confidence: float) -> int:
    """How many trials certify `rate` when none is a hit."""
    return math.ceil(math.log(1 - confidence) / math.log(1 - rate))
