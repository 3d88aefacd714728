"""`demur inspect`: what training would make of the data, without training."""

from collections import Counter
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from demur.core.errors import DataError
from demur.core.stats import upper_bound
from demur.core.tags import describe_part
from demur_training.data.dataset import Dataset, load_dataset, report_problems
from demur_training.data.source import Source
from demur_training.data.splits import SPLITS, Split, find_clusters, make_splits
from demur_training.data.survey import choose_preprocessing, file_sizes

# Past these, decoding every image takes minutes, so it is done only on request.
MOST_FILES_READ = 20_000
MOST_ARRAYS_READ = 200_000


@dataclass(frozen=True)
class Inspection:
    # What the table's rows are, such as classes.
    heading: str
    # For each, its images in all and in each of the four splits.
    table: dict[str, list[int]]
    images: int
    splits: dict[str, int]
    findings: list[str]

    @property
    def classes(self) -> dict[str, int]:
        return {name: counts[0] for name, counts in self.table.items()}


def inspect_source(
    source: Source, *, seed: int = 0, skip_unreadable: bool = False, read_all: bool = False
) -> Inspection:
    if read_all or len(source) <= (MOST_ARRAYS_READ if source.in_arrays else MOST_FILES_READ):
        dataset = load_dataset(
            source, choose_preprocessing(source), skip_unreadable=skip_unreadable
        )
        source, rows = dataset.source, dataset.source_rows
        fingerprints, clusters = dataset.fingerprints, dataset.clusters
        copies, masks = _describe_copies(dataset), dataset.masks or ()
    else:
        report_problems(source.problems, skip_unreadable)
        rows, fingerprints = np.arange(len(source)), np.arange(len(source), dtype=np.uint64)
        clusters = find_clusters(fingerprints, source.groups)
        copies = "Duplicates and damaged files: not looked for in so many images; add --read-all."
        masks = ()

    labels, given, reviewed = source.labels[rows], source.given_splits[rows], source.reviewed[rows]
    overview = source.overview(rows, masks)
    findings = [*overview.findings, _describe_sizes(source), _describe_groups(source), copies]
    findings += _describe_tags(source)
    splits = given
    if source.objection_to_training:
        findings.append(source.objection_to_training)
    else:
        try:
            fewest = source.fewest_calibrating
            splits = make_splits(
                labels, fingerprints, clusters, given, seed, None, reviewed, fewest
            )
            findings += _describe_splits(source, given, splits, clusters)
        except DataError as error:
            findings.append(f"Too little to train on: {error}")
    counts = [overview.tally(chosen) for chosen in (rows >= 0, *(splits == s for s in SPLITS))]
    table = dict(zip(overview.names, np.transpose(counts).tolist(), strict=True))
    totals = {split.name.lower(): int((splits == split).sum()) for split in SPLITS}
    return Inspection(overview.heading, table, len(rows), totals, findings)


def _describe_sizes(source: Source) -> str:
    found, sampled = file_sizes(source)
    sizes = sorted(set(found), key=np.prod)
    if not sizes:
        return f"Sizes: none of {sampled} images could be read."
    ends = dict.fromkeys(f"{width} by {height}" for width, height in (sizes[0], sizes[-1]))
    sample = f", in a sample of {sampled}" if sampled < len(source) else ""
    return f"Sizes: {' to '.join(ends)} pixels{sample}."


def _describe_groups(source: Source) -> str:
    sizes = Counter(filter(None, source.groups)).values()
    if not sizes:
        return "Groups: none, so each picture counts as independent."
    alone = len(source) - sum(sizes)
    rest = f"; {alone:,} images have none" if alone else ""
    span = " to ".join(f"{size:,}" for size in sorted({min(sizes), max(sizes)}))
    return f"Groups: {len(sizes):,}, of {span} images each{rest}."


def _describe_tags(source: Source) -> list[str]:
    sizes = [
        f"{describe_part(part)} ({size:,})" for part, size in Counter(source.parts).most_common()
    ]
    return [f"Tags: {'; '.join(sizes)}."] if source.tag_names else []


def _describe_copies(dataset: Dataset) -> str:
    first = dataset.originals
    copies = np.flatnonzero(first != np.arange(len(dataset))).tolist()
    if not copies:
        return "Duplicates: none."
    exact = len(dataset) - len(np.unique(dataset.fingerprints))
    examples = [f"  {dataset.name(row)} = {dataset.name(first[row])}" for row in copies[:3]]
    title = f"Duplicates: {len(copies):,} ({exact:,} exact), each in one split with its original:"
    return "\n".join([title, *examples, *["  ..."] * (len(copies) > 3)])


def _describe_splits(
    source: Source, given: NDArray[np.int8], splits: NDArray[np.int8], clusters: NDArray[np.int64]
) -> list[str]:
    own = [split.name.lower() for split in SPLITS if (given == split).any()]
    lines = [
        f"Splits: the data gives {', '.join(own)}; any other is cut from its training images."
        if own
        else "Splits: the data gives none, so they are cut from it."
    ]
    if left_out := int((splits == Split.LEFT_OUT).sum()):
        lines.append(f"Left out: {left_out:,} images whose duplicate or group is in another split.")
    if source.biased:
        return [*lines, "All are reviewed cases, not a random sample, so nothing can be certified."]
    if source.reviewed.any():
        lines.append(f"Reviewed cases: {int(source.reviewed.sum()):,}, which only train.")
    independent = len(np.unique(clusters[splits == Split.CALIBRATION]))
    return [
        *lines,
        f"With {independent:,} independent calibration images, the strictest error that can be "
        f"certified at 95% confidence is {float(upper_bound(0, independent)):.2%}.",
    ]
