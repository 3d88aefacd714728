"""The exact chance that a rule ever shows a status, when someone looks after every audit."""

import numpy as np

from demur.core.stats import Tally, exact_interval, judge


def sequence_rule(failures, trials, limit):
    return judge(Tally(failures, trials), limit).status


def one_look_rule(failures, trials, limit):
    """Right if one looks once, and wrong if one looks again and again."""
    low, high = exact_interval(failures, trials)
    return "kept" if high <= limit else "broken" if low > limit else "undecided"


def boundary(rule, status, limit, audits):
    """For each count of failures: the fewest audits that are `kept`, or that are not `broken`."""
    found, low = [], 0
    while low <= audits:
        failures = len(found)
        low, high = max(low, failures), max(low, failures) + 512
        while low < high:
            middle = (low + high) // 2
            if (rule(failures, middle, limit) == status) == (status == "kept"):
                high = middle
            else:
                low = middle + 1
        found.append(low)
    return np.array(found)


def chance_shown(status, edge, rate, audits):
    """After each audit, the chance that `status` has been shown by then. `edge` is a boundary."""
    running = np.zeros(audits + 2)
    running[0] = 1
    edge = np.append(edge, np.full(len(running) - len(edge), audits + 1))
    shown = []
    for trials in range(1, audits + 1):
        running[1:] = running[1:] * (1 - rate) + running[:-1] * rate
        running[0] *= 1 - rate
        running[edge <= trials if status == "kept" else edge > trials] = 0
        shown.append(1 - running.sum())
    return np.array(shown)
