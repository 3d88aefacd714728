"""Verdicts for retraining, with files in place of a database."""

import random
from pathlib import Path

from demur.core.retraining import Attempts, Example, Verdicts


def example(file, truth, *, kept_apart, fair=True, group=None, **fields):
    lot = random.Random(group or Path(file).name).random()
    return Example(str(file), group, truth, lot, kept_apart, fair, **fields)


def verdicts_of(examples, **fields):
    """A case's id is the path of its image, and a mask is its own name."""
    usual = {
        "read_image": lambda each: Path(each.case).read_bytes(),
        "read_attachment": lambda each: each.truth,
        "attempts": Attempts([], {}, lambda: None),
        **dict.fromkeys(["waiting", "held_back", "lost", "fair_since"], 0),
    }
    return Verdicts(examples, added_classes=(), shift=None, **usual | fields)
