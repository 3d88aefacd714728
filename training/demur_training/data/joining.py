"""Several DATA arguments as one source."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from demur.core.errors import DataError
from demur.images import ImageInput
from demur_training.data.names import splits_among
from demur_training.data.request import Findings, some
from demur_training.data.source import Source
from demur_training.data.splits import Split


def join(sources: Mapping[str, Source], findings: Findings) -> Source:
    """Classes and groups are matched by name. An argument named as a split is that split."""
    parts = list(sources.values())
    if len(parts) == 1:
        return parts[0]
    if other := next((path for path, p in sources.items() if p.task != parts[0].task), None):
        raise DataError(
            f"{next(iter(sources))} has {parts[0].truth_noun} and {other} has "
            f"{sources[other].truth_noun}, so they cannot be joined. Say which task is meant "
            "with --task."
        )
    classes = parts[0].shared_classes(parts)
    if len({part.classes for part in parts}) > 1:
        findings.notes += [
            f"{path} has {len(part.classes)} of the {len(classes)} classes: "
            f"{some(list(part.classes), 10)}."
            for path, part in sources.items()
        ]

    alike = [part.with_classes(classes) for part in parts]
    stems = [Path(path).resolve().name.partition(".")[0] for path in sources]
    named = splits_among(stems)
    splits = [
        np.where(part.given_splits < 0, named.get(stem, Split.UNASSIGNED), part.given_splits)
        for stem, part in zip(stems, parts, strict=True)
    ]
    starts = np.cumsum([0, *map(len, parts)])

    def fetch(row: int) -> ImageInput:
        part = int(np.searchsorted(starts, row, side="right")) - 1
        return parts[part].fetch(row - int(starts[part]))

    images = Source(
        classes,
        [f"{Path(path).name}/{name}" for path, part in sources.items() for name in part.names],
        np.concatenate([part.labels for part in alike]),
        np.concatenate(splits).astype(np.int8),
        [group for part in parts for group in part.groups],
        np.concatenate([part.reviewed for part in parts]),
        fetch,
        in_arrays=all(part.in_arrays for part in parts),
        numbered=all(part.numbered for part in parts),
        unknown=[
            start + row
            for start, part in zip(starts[:-1].tolist(), parts, strict=True)
            for row in part.unknown
        ],
        lost=sum(part.lost for part in parts),
        classes_fixed=any(part.classes_fixed for part in parts),
        can_flip=all(part.can_flip for part in parts),
        credit="; ".join(part.credit or Path(path).name for path, part in sources.items())
        if any(part.credit for part in parts)
        else None,
    )
    return alike[0].joining(images, alike)
