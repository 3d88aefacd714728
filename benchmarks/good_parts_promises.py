"""How often the promises of `--normal` are false, on simulated lines whose true rates are known.

Usage: python -m benchmarks.good_parts_promises [RUNS]
"""

import sys

import numpy as np

from demur_training.calibration.requests import risk_request
from tests.support.simulated_line import USUAL, Line

MISLEADING = Line(good=1_000, defects=1_000, gap=12, look_alikes=0.14)
CASES = {
    "1,000 good, 60 defects, `escapes-10`": (Line(1_000, 60), USUAL["escapes-10"], "escapes", 0.1),
    "1,000 good, no defect, `budget-10`": (
        Line(1_000, 0),
        USUAL["budget-10"],
        "good referred",
        0.1,
    ),
    "7% wrong, all good parts; target 6.5%": (MISLEADING, risk_request(0.065), "error", 0.065),
}

if __name__ == "__main__":
    runs = int(sys.argv[1]) if sys.argv[1:] else 1_000
    for name, (line, *promise) in CASES.items():
        broken, certified, rates = line.share_broken(*promise, runs)
        referred = np.median([each["good referred"] for each in rates])
        print(
            f"{name}: {broken:.1%} broken, {certified:.1%} certified, {referred:.1%} good referred"
        )
    line, *promise = CASES["7% wrong, all good parts; target 6.5%"]
    broken, *_ = line.share_broken(*promise, runs, names_the_mix=False)
    print(f"The last, on all certifying images whatever their mix: {broken:.1%} broken")
