"""Labels as classes."""

import re

from demur.core.errors import DataError
from demur_training.data.listings import Inventory
from demur_training.data.opening import Reader
from demur_training.data.source import Sample, Source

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
    for label, sample in listed.items():
        if _holds_several(label, listed) and not findings.flag("label_column"):
            raise DataError(
                f"{sample.origin}, line {sample.line}: '{label}' looks like several labels for one "
                "image, and Demur gives each image one class. To take each such cell as a class "
                "of its own, name its column with --label-column."
            )
    return Source.of_samples(samples, [sample.truth for sample in samples])


def _holds_several(label: str, classes: dict[str, Sample]) -> bool:
    parts = [part.strip(" '\"[]{}") for part in re.split("[|;,+/]", label)]
    if len(parts) > 1 and ("|" in label or label.startswith(("[", "{"))):
        return True
    return any(len(set(cut)) > 1 and set(cut) <= classes.keys() for cut in (parts, label.split()))


READER = Reader("classes", read_classes)
