"""How often is a status wrong when someone looks after every audit, and how soon is it right?

Run from the top of the checkout: python -m benchmarks.audits
The figures for independent images are exact. Those for groups are simulated.
"""

import random
from collections import Counter, deque

import numpy as np

from demur.core.stats import Tally, judge
from demur.monitor.ledger.counts import Unit
from demur.monitor.ledger.groups import GROWING_GROUPS, GroupUnit
from tests.support.audits import entry
from tests.support.simulated_audits import boundary, chance_shown, one_look_rule, sequence_rule

LIMIT = 0.02
AUDITS = 20_000
RUNS = 200
GROUPS = 1_000
LOTS = 300


def independent_images():
    for rule in (sequence_rule, one_look_rule):
        print(f"{rule.__name__}, a promise of {LIMIT:.0%}, {AUDITS:,} audits")
        for status, rates in (("kept", (0, 0.005, 0.01, 0.015)), ("broken", (0.03, 0.04, 0.1))):
            edge = boundary(rule, status, LIMIT, AUDITS)
            print(f"  wrongly {status}: {chance_shown(status, edge, LIMIT, AUDITS)[-1]:.1%}")
            for rate in rates:
                shown = chance_shown(status, edge, rate, AUDITS)
                half, most = np.searchsorted(shown, [0.5, 0.9]) + 1
                print(f"  {status} at {rate:.1%}: half by {half:,} audits, 9 in 10 by {most:,}")


def half_risk_rule(failures, trials, limit):
    return judge(Tally(failures, trials), limit, promises=2).status


def group_status(edges, failures, trials, unknown):
    """What `judge` says, looked up in its boundaries."""
    kept, broken = edges
    if failures + unknown < len(kept) and trials + unknown >= kept[failures + unknown]:
        return "kept"
    return "broken" if failures >= len(broken) or trials + unknown < broken[failures] else None


def shown_statuses(images, audit_rate, chance, edges):
    """Every status shown over these (group, wrong) pairs, with a look after every image."""
    groups, counts, shown = {}, Counter(), set()
    newest = deque(maxlen=GROWING_GROUPS)

    def count(group, sign):
        outcome = group.entry_id if group.lottery < audit_rate else "unknown"
        counts[outcome] += sign
        counts["fair", outcome] += sign * (group.unit == Unit.GROUP)

    for name, wrong in images:
        if name in groups:
            if name not in newest:
                continue
            count(groups[name], -1)
        else:
            newest.append(name)
        group = groups.setdefault(name, GroupUnit("", "", 0, ""))
        outcome = "wrong" if wrong else "right"
        group.add(entry(chance.random(), audit_rate, id=outcome))
        count(group, 1)
        for wrongs, rights, unknown in (
            (counts["wrong"], counts["right"], counts["unknown"]),
            (counts["fair", "wrong"], counts["fair", "right"], 0),
        ):
            shown.add(group_status(edges, wrongs, wrongs + rights, unknown))
    return shown


def group_error(chance, mean):
    """A fifth of the groups have all the errors."""
    return 5 * mean if chance.random() < 0.2 else 0


def slides(chance):
    """Five at a time. The errors of the small ones are 19 times those of the large ones."""
    for first in range(0, GROUPS, 5):
        images = []
        for name in range(first, first + 5):
            size, mean = chance.choice([(3, 1.9 * LIMIT), (30, 0.1 * LIMIT)])
            error = group_error(chance, mean)
            images += [(name, chance.random() < error) for _ in range(size)]
        chance.shuffle(images)
        yield from images


def lots(chance):
    """All growing at once."""
    errors = [group_error(chance, LIMIT) for _ in range(LOTS)]
    for name in chance.choices(range(LOTS), k=30 * LOTS):
        yield name, chance.random() < errors[name]


def grouped_images():
    chance = random.Random(0)
    edges = [boundary(half_risk_rule, s, LIMIT, GROUPS).tolist() for s in ("kept", "broken")]
    for traffic in (slides, lots):
        for rate in (1, 0.3):
            runs = [shown_statuses(traffic(chance), rate, chance, edges) for _ in range(RUNS)]
            kept, broken = (sum(s in shown for shown in runs) / RUNS for s in ("kept", "broken"))
            print(f"{traffic.__name__}, audit rate {rate}: kept {kept:.1%}, broken {broken:.1%}")


if __name__ == "__main__":
    independent_images()
    grouped_images()
