"""How often is one of two equal models called better or worse, and when does a real gain show?

Run from the top of the checkout: python -m benchmarks.comparisons
"""

import sys

import numpy as np

from tests.support.simulated_comparisons import Model, ever_found, one_look_rule

RUNS, CASES, EVERY = 200, 20_000, 100
# Each with the cases that a run goes on for.
GAINS = [
    ("error", Model(wrongly_accepted=0.04), Model(), 6_000),
    ("error", Model(), Model(wrongly_accepted=0.01), 10_000),
    ("workload", Model(), Model(referred=0.1), 3_000),
    ("workload", Model(), Model(referred=0.13), 15_000),
]


def main():
    found = ever_found(RUNS, Model(), Model(), CASES, EVERY)
    naive = ever_found(RUNS, Model(), Model(), CASES, EVERY, one_look_rule)
    print(f"{RUNS} trials of equal models, with a look after every {EVERY} of {CASES:,} cases")
    for key, runs in found.items():
        print(f"  {' ever '.join(key)}: {len(runs)}; by a plain sign test, {len(naive[key])}")
    for measure, old, new, cases in GAINS:
        took = ever_found(RUNS, old, new, cases, cases // 60)[measure, "better"]
        took += [np.inf] * (RUNS - len(took))
        half, most = np.quantile(took, [0.5, 0.9], method="higher")
        print(f"{old} to {new}: half settle by {half:,.0f} cases, nine in ten by {most:,.0f}")
    sys.exit(any(len(runs) > 0.05 * RUNS for runs in found.values()))


if __name__ == "__main__":
    main()
