"""How often promises break over many calibrations of simulated models whose true rates are known.

python -m benchmarks.calibration [RUNS]
"""

import sys

import numpy as np

from demur.core.policy import Budget, Policy
from demur_training.calibration.requests import Request, risk_request
from demur_training.calibration.risk import Search, make_grid
from demur_training.calibration.sweep import Sweep
from demur_training.data.dealing import import_shares
from tests.support.simulated import (
    MOST_ACCEPTABLE,
    Screened,
    asking,
    certified_sites,
    imported_search,
    simulate,
)

SCORE = "least_confidence"
OPEN_POLICY = Policy(rule="risk", score=SCORE, thresholds={SCORE: None})
BALANCED = Budget(max_referred=0.1, confidence=0.95, prevalence={"rare": 0.5})

# The labels before they are dealt, and whether a network is fitted to some.
IMPORTS = (
    ("An import, target 2%", 2_000, True),
    ("The same, with fewer labels", 800, True),
    ("A table of scores, target 2%", 2_000, False),
)
# Images, target, the chance of an error at the lowest score, and its rise to the highest.
PLAIN = {
    "3% error, target 2%": (3_000, 0.02, 0.0, 0.06),
    "20% error, target 15%": (400, 0.15, 0.0, 0.4),
    "20% error, half of it at any score, target 19%": (400, 0.19, 0.1, 0.2),
    "20% error, half of it at any score, target 25%": (400, 0.25, 0.1, 0.2),
    "20.1% error at every score, target 20%": (400, 0.2, 0.201, 0.0),
}
SCREENED = {
    "Sensitivity 97%": asking(false_negative=0.03),
    "Specificity 97%": asking(false_positive=0.03),
    "Sensitivity 95%, specificity 90%": asking(false_negative=0.05, false_positive=0.1),
    "Sensitivity 95%, error 5%": asking(false_negative=0.05, error=0.05),
    "Error 5%, prevalence 60%": asking(prevalence=0.6, error=0.05),
    "Budget 10%, prevalence 50%": Request("budget", SCORE, budget=BALANCED),
}


def show(name: str, images: int, broken: list[bool], accepted: list[float]) -> None:
    figures = np.mean(broken), np.mean(np.equal(accepted, 0)), np.median(accepted)
    print(f"| {name} | {images:,} | {' | '.join(f'{each:.1%}' for each in figures)} |", flush=True)


def main(runs: int) -> None:
    print("| Case | Images | Broken | Not certified | Median accepted |\n|---|---|---|---|---|")
    for name, labels, fits in IMPORTS:
        shares = import_shares(labels, classes=2, fits=fits)
        searches = (imported_search(seed, labels, shares) for seed in range(runs))
        accepted = [search.loosest(risk_request(0.02).targets, 0.05) or 0 for search in searches]
        show(name, labels, [share > MOST_ACCEPTABLE for share in accepted], accepted)

    for name, (images, rate, floor, slope) in PLAIN.items():
        accepted = []
        for seed in range(runs):
            generator = np.random.default_rng(seed)
            guide, seen = (
                Sweep.of(simulate(generator, count, slope, floor=floor), OPEN_POLICY, SCORE)
                for count in (images // 4, images)
            )
            search = Search(guide, seen, make_grid(guide.bounds))
            # Scores are uniform, so a threshold is also the share that it accepts.
            accepted.append(search.loosest(risk_request(rate).targets, 0.05) or 0)
        broken = [share > 0 and floor + slope * share / 2 > rate for share in accepted]
        show(name, images, broken, accepted)

    world = Screened()
    for name, request in SCREENED.items():
        policies = list(world.calibrations(request, runs))
        accepted = [1 - world.true_rates(p)["referred"] if p.certified else 0 for p in policies]
        show(name, 2_000, [world.is_broken(policy) for policy in policies], accepted)

    false = [bool(certified_sites(seed, [0.201] * 6, 400, 0.2)) for seed in range(runs)]
    print(f"\nSix sites just over the limit: {np.mean(false):.1%} of runs certify any.")


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 1_000)
