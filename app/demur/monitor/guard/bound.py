"""A limit on the wrong answers given alone, which assumes nothing about the images.

An accepted image is audited with a chance p that is fixed before its lottery. Let W count all the
wrong ones, and let each that an audit finds cost c(p) = -log(1 - (1 - exp(-h)) / p). Whatever the
images are, exp(h W - the sum of the costs) is then a martingale that starts at 1. By Ville's
inequality it ever reaches 20 with a chance of at most 5%. So with 95% confidence, at all times,
W is at most (the sum of the costs + log 20) / h.
"""

import math
from collections.abc import Mapping

RISK = 0.05
# h, as a part of the lowest audit rate. A larger one lowers the constant, and raises the costs.
STEP = 0.3


def most_wrong(answers: int, lowest_rate: float, suspects: Mapping[float, int]) -> int:
    """Of so many answers given alone, of which none had a lower chance of an audit than that.

    `suspects` counts, by their chance, the audits that were wrong or confirm nothing as yet.
    """
    if lowest_rate == 0:
        return answers
    step = STEP * lowest_rate
    costs = sum(-math.log1p(math.expm1(-step) / rate) * count for rate, count in suspects.items())
    return min(answers, math.floor((costs - math.log(RISK)) / step))
