"""Labels as classes."""

import re

from demur.core.errors import DataError
from demur_training.data.listings import Inventory
from demur_training.data.opening import Reader
from demur_training.data.source import Sample, Source
from demur_training.data.ticks import looks_like_several

# Grades such as 0, 0.5 and 1 may be meant as classes, but no more of them than this.
MOST_GRADES = 20
FRACTION = re.compile(r"-?\d*[.,]\d*[1-9]\d*")


def read_classes(samples: list[Sample], inventory: Inventory) -> Source:
    findings = inventory.findings
    listed = {sample.truth: sample for sample in reversed(samples) if sample.origin}
    if not inventory.wanted and any(map(FRACTION.fullmatch, listed)):
        doubt = "The labels have fractions. If they are measurements, pass --task regression."
        if len(listed) > MOST_GRADES:
            raise DataError(f"{doubt} If they are {len(listed):,} classes, --task classification.")
        findings.notes.append(doubt)
    are_meant = inventory.wanted and findings.flag("label_column")
    for label, sample in listed.items():
        if not are_meant and looks_like_several(label, listed):
            raise DataError(
                f"{sample.origin}, line {sample.line}: '{label}' looks like several labels for one "
                "image. For several findings, pass --task multilabel. To take each such cell as a "
                "class of its own, pass --task classification and --label-column."
            )
    return Source.of_samples(samples, [sample.truth for sample in samples])


READER = Reader("classes", read_classes, flags=("normal",))
