"""Looking into every mask file, to learn what their values mean."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from demur.core.errors import DataError, DemurError
from demur.images import IGNORED
from demur_training.data.files import Files
from demur_training.data.request import Findings
from demur_training.data.segmentation.ignoring import ignored_values
from demur_training.data.segmentation.legend import Census, Legend
from demur_training.data.segmentation.legend_files import LegendFile
from demur_training.data.segmentation.mask_files import (
    COLOUR,
    Contents,
    Drawn,
    read_contents,
    read_mask_file,
)
from demur_training.data.segmentation.source import Annotation
from demur_training.data.threads import for_each


def scan_masks(
    homes: Mapping[str, Files],
    masks: Mapping[str, Sequence[str]],
    listed: LegendFile | None,
    findings: Findings,
    exported: bool,
) -> dict[str, Annotation]:
    """An annotation for each image whose mask files can be read. `homes` hold those files.

    `exported` masks are Demur's own, which the flags about the user's masks do not concern.
    """
    names = sorted({name for own in masks.values() for name in own})
    read = for_each(
        lambda name: read_contents(homes[name].image(name)), names, "Looking at the masks"
    )
    contents = {}
    for name, found in zip(names, read, strict=True):
        if isinstance(found, DemurError):
            findings.problems.append(f"{name}: {found}")
        else:
            contents[name] = found
    if not contents:
        raise DataError(f"No mask can be read. {' '.join(findings.problems[-3:])}")
    if by_colour := _colours_count(list(contents.values()), listed):
        contents = {n: replace(c, values=c.colours or c.values) for n, c in contents.items()}

    declared = _declared(listed, list(contents.values()))
    called = declared.items() or enumerate(listed.classes if listed else ())
    ignored = {IGNORED} if exported else ignored_values(findings.request, called)
    census = Census.of(list(contents.values()), ignored)
    if declared:
        legend = Legend.declared(census, declared).checked()
    else:
        legend = _in_order(census, listed.classes) if listed else Legend.guessed(census)
    origin = f" The classes are named in {listed.name}." if listed else ""
    findings.notes.append(legend.describe() + origin)
    if any(len(own) > 1 for own in masks.values()):
        findings.notes.append("Where an image has several masks, each pixel takes their highest.")
    orientation = "upright" if exported else findings.request.mask_orientation
    return {
        image: Annotation(
            own[0],
            partial(_read, homes[own[0]], own, by_colour),
            tuple({value for name in own for value in contents[name].values}),
            legend,
            orientation,
        )
        for image, own in masks.items()
        if all(name in contents for name in own)
    }


def _colours_count(contents: Sequence[Contents], listed: LegendFile | None) -> bool:
    """A palette's indices are the classes, unless each file has a palette of its own."""
    pairs = {p for c in contents if c.colours for p in zip(c.values, c.colours, strict=True)}
    indices, colours = {index for index, _ in pairs}, {colour for _, colour in pairs}
    return (
        len(pairs) > len(indices)
        or any(max(each.values) >= COLOUR for each in contents)
        or (len(colours) == len(pairs) and all(colour < COLOUR for colour in colours))
        or bool(listed and listed.colours and not listed.values and len(colours) == len(pairs))
    )


def _declared(listed: LegendFile | None, contents: Sequence[Contents]) -> dict[int, str]:
    """The file's colours or its values, whichever the masks hold more of."""
    if listed is None or not (listed.values or listed.colours):
        return {}
    held = {value for each in contents for value in each.values}
    values = max(
        listed.colours,
        listed.values or range(len(listed.classes)),
        key=lambda values: (len(held.intersection(values)), len(values)),
    )
    return dict(zip(values, listed.classes, strict=True))


def _in_order(census: Census, classes: Sequence[str]) -> Legend:
    """A list of names may include that of the value to ignore."""
    legend = Legend.guessed(census)
    if all(0 <= value < len(classes) for value in census.usual):
        return Legend.declared(census, dict(enumerate(classes))).checked()
    return replace(legend.named(classes), numbered=False)


def _read(files: Files, names: Sequence[str], by_colour: bool) -> Drawn:
    drawn = read_mask_file(files.image(names[0]), by_colour)
    for name in names[1:]:
        values = read_mask_file(files.image(name), by_colour).values
        if values.shape != drawn.values.shape:
            raise DataError(f"Its masks {names[0]} and {name} differ in size.")
        drawn = drawn._replace(values=np.maximum(drawn.values, values))
    return drawn
