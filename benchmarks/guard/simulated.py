"""Usage: python -m benchmarks.guard.simulated [--runs N]

A promise of 2% over 20,000 simulated images, with verdicts 200 images late: the guard beside a
fixed threshold and Dodge's CSP-1. Before each change, 4,000 usual images have come.
"""

import argparse

import numpy as np

from tests.support.simulated_guard import (
    AUDIT_RATE,
    LAG,
    LIMIT,
    Run,
    calibrated,
    guarded,
    usual_images,
)

BEFORE, IMAGES, LOT, PASSING, SITES = 4_000, 20_000, 500, 3_000, 5
# With audits of 2%, this clearance number limits the average outgoing error to 2%.
CLEARANCE = 105


def lots(generator, count):
    """Each lot has another mix of the easy classes, which moves the low scores and no error."""
    scores, chances = usual_images(generator, count)
    factors = np.exp(generator.normal(size=count // LOT)).repeat(LOT)
    return np.where(scores < 0.02, np.minimum(scores * factors, 0.05), scores), chances


def harder(generator, count):
    scores, chances = usual_images(generator, count, harder=1.5)
    return scores, np.minimum(2.15 * chances, 0.8)


def unnoticed(generator, count):
    scores, chances = usual_images(generator, count)
    return scores, chances + 0.093


def passing(generator, count):
    scores, chances = usual_images(generator, count)
    return scores, chances + 0.093 * (np.arange(count) < PASSING)


STREAMS = {
    "Nothing changes": usual_images,
    "The class mix changes lot by lot": lots,
    "Harder images": harder,
    "The same scores, more errors": unnoticed,
    "That passes after 3,000 images": passing,
}


def fixed(generator, scores, wrong, stored, *_, **__):
    alone = scores <= stored
    return Run(alone, ~alone | (generator.random(len(scores)) < AUDIT_RATE), np.zeros_like(alone))


def csp1(generator, scores, wrong, stored, *_, lag=LAG):
    """After an error, accepted images go to a person until `CLEARANCE` in a row are right."""
    accepted, lottery = scores <= stored, generator.random(len(scores))
    held, flawless = np.zeros_like(accepted), CLEARANCE
    for now in range(len(scores)):
        judged = now - lag
        if judged >= 0 and accepted[judged] and (held[judged] or lottery[judged] < AUDIT_RATE):
            flawless = 0 if wrong[judged] else flawless + 1
        held[now] = flawless < CLEARANCE
    alone = accepted & ~held
    return Run(alone, ~alone | (lottery < AUDIT_RATE), held)


METHODS = {"Fixed threshold": fixed, "CSP-1": csp1, "Guard": guarded}


def measure(method, stream, seed, sites=1):
    """One of so many sites has a share of the images, and its verdicts are as late in time."""
    generator = np.random.default_rng(seed)
    stored, evidence = calibrated(generator)
    before = 0 if stream is usual_images else BEFORE // sites
    parts = usual_images(generator, before), stream(generator, IMAGES // sites)
    scores, chances = np.concatenate(parts, axis=1)
    wrong = generator.random(len(scores)) < chances
    run = method(generator, scores, wrong, stored, evidence, lag=LAG // sites)
    scores, wrong, alone, seen, held = (
        each[before:] for each in (scores, wrong, run.alone, run.seen, run.held)
    )
    errors = np.cumsum(wrong[np.argsort(scores)])
    could_accept = np.flatnonzero(errors <= LIMIT * np.arange(1, len(errors) + 1)).max(initial=0)
    later = seen[2 * PASSING // sites :][: 1_000 // sites]
    return (
        wrong[scores <= stored].mean(),
        np.cumsum(alone * (wrong - LIMIT)).max(initial=0),
        seen.mean(),
        1 - could_accept / len(scores),
        later.mean(),
        held.any(),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=60)
    runs = range(parser.parse_args().runs)
    rows = [(name, stream, 1) for name, stream in STREAMS.items()]
    rows += [("One site in five: that site", unnoticed, SITES)]
    rows += [("One site in five: each other site", usual_images, SITES)]
    print(
        "| Stream | Method | Wrong under the stored threshold | Most wrong beyond the promise "
        "| Seen by people | Least possible | Seen of images 6,000 to 7,000 | Runs that held |"
    )
    print("|---" * 8 + "|")
    for name, stream, sites in rows:
        for label, method in METHODS.items():
            results = np.array([measure(method, stream, seed, sites) for seed in runs])
            error, beyond, seen, least, later, _ = np.median(results, axis=0)
            cells = (
                f"{error:.1%}",
                f"{beyond:,.0f}",
                f"{seen:.1%}",
                f"{least:.1%}",
                f"{later:.1%}",
            )
            held = results[:, -1].mean()
            print(f"| {name} | {label} | {' | '.join(cells)} | {held:.0%} |", flush=True)


if __name__ == "__main__":
    main()
