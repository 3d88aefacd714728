"""Four disjoint splits, stratified and seeded, that no group or duplicate straddles."""

import hashlib
import math
from collections import Counter
from collections.abc import Sequence
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from demur.core.errors import DataError


class Split(IntEnum):
    LEFT_OUT = -2
    UNASSIGNED = -1
    TRAINING = 0
    VALIDATION = 1
    CALIBRATION = 2
    TEST = 3


SPLITS = (Split.TRAINING, Split.VALIDATION, Split.CALIBRATION, Split.TEST)
# Each held-out split's share of the data, and the size past which more would be wasted on it.
HELD_OUT = {
    Split.VALIDATION: (0.10, 2_500),
    Split.CALIBRATION: (0.15, 5_000),
    Split.TEST: (0.15, 10_000),
}
TINY_CLASS = 10
# Of images that could all certify, a job that only chooses gets this share, or at least so many.
CHOOSING_SHARE, FEWEST_CHOOSING = 0.075, 150
MOST_GUIDING = 0.2


def find_clusters(
    fingerprints: NDArray[np.uint64],
    groups: Sequence[str],
    copies: NDArray[np.int64] | None = None,
) -> NDArray[np.int64]:
    """Number the sets of images tied together by equal pixels, a group, or a pair in `copies`."""
    count = len(fingerprints)
    _, first, inverse = np.unique(fingerprints, return_index=True, return_inverse=True)
    first_of_group: dict[str, int] = {}
    mates = [
        first_of_group.setdefault(name, row) if name else row for row, name in enumerate(groups)
    ]
    pairs = np.empty((0, 2), dtype=np.int64) if copies is None else copies
    starts = np.concatenate([np.arange(count), np.arange(count), pairs[:, 0]])
    ends = np.concatenate([first[inverse], mates, pairs[:, 1]])
    links = coo_array((np.ones(len(starts), dtype=bool), (starts, ends)), shape=(count, count))
    return np.asarray(connected_components(links, directed=False)[1], dtype=np.int64)


def shuffle_keys(fingerprints: NDArray[np.uint64], seed: int) -> NDArray[np.uint64]:
    """Random sort keys that depend on the pixels and the seed, never on the order of files."""
    salt = str(seed).encode()
    digests = bytearray()
    for value in fingerprints.tolist():
        digests += hashlib.blake2b(value.to_bytes(8, "little"), digest_size=8, key=salt).digest()
    return np.frombuffer(digests, dtype="<u8")


def shuffled(
    rows: NDArray[np.int64], fingerprints: NDArray[np.uint64], seed: int = 0
) -> NDArray[np.int64]:
    """`rows` in a random order that is the same in every run."""
    return rows[np.argsort(shuffle_keys(fingerprints[rows], seed), kind="stable")]


def most_protected(clusters: NDArray[np.int64], splits: NDArray[np.int8]) -> NDArray[np.int8]:
    """For each cluster, the latest of its images' splits: test outranks training."""
    of_cluster = np.full(clusters.max() + 1, Split.UNASSIGNED, dtype=np.int8)
    np.maximum.at(of_cluster, clusters, splits)
    return of_cluster


def make_splits(
    labels: NDArray[np.int64],
    fingerprints: NDArray[np.uint64],
    clusters: NDArray[np.int64],
    given: NDArray[np.int8],
    seed: int,
    earlier: NDArray[np.int8] | None = None,
    reviewed: NDArray[np.bool_] | None = None,
    fewest_calibrating: int = 0,
) -> NDArray[np.int8]:
    """Assign every image a `Split`.

    `given` is the data's own assignment; the splits that it lacks are cut from its training
    images. `earlier` is that of a run being continued, which outranks it.

    `reviewed` rows train, unless there are no others. One whose group or duplicate is held out is
    left out: moving that group to training would rid the held-out splits of their hard images.
    """
    if reviewed is None or reviewed.all() or not reviewed.any():
        return _split_sample(
            labels, fingerprints, clusters, given, seed, earlier, fewest_calibrating
        )
    sample = ~reviewed
    if earlier is not None:
        seen = np.isin(clusters, clusters[earlier == Split.TRAINING])
        earlier = np.where(seen, Split.TRAINING, earlier).astype(np.int8)[sample]
    splits = np.full(len(labels), Split.TRAINING, dtype=np.int8)
    splits[sample] = _split_sample(
        labels[sample],
        fingerprints[sample],
        clusters[sample],
        given[sample],
        seed,
        earlier,
        fewest_calibrating,
    )
    splits[reviewed & np.isin(clusters, clusters[splits > Split.TRAINING])] = Split.LEFT_OUT
    return splits


def _split_sample(
    labels: NDArray[np.int64],
    fingerprints: NDArray[np.uint64],
    clusters: NDArray[np.int64],
    given: NDArray[np.int8],
    seed: int,
    earlier: NDArray[np.int8] | None,
    fewest_calibrating: int,
) -> NDArray[np.int8]:
    # A cluster that the data spreads over several splits stays in the most protected one.
    of_cluster = most_protected(clusters, given)
    straddling = (given >= Split.TRAINING) & (given != of_cluster[clusters])
    of_cluster[of_cluster == Split.TRAINING] = Split.UNASSIGNED
    if earlier is not None:
        # What the weights have already seen can never be held out.
        for split in reversed(SPLITS):
            of_cluster[clusters[earlier == split]] = split
        straddling &= earlier != of_cluster[clusters]

    splits = of_cluster[clusters]
    splits[straddling] = Split.LEFT_OUT
    shares = np.zeros(len(SPLITS))
    for split, (share, most) in HELD_OUT.items():
        if not (given == split).any():
            shares[split] = min(share * len(labels), most)
    pool = splits >= Split.UNASSIGNED
    pool[pool] = (splits[pool] <= Split.TRAINING) | (shares[splits[pool]] > 0)
    shares /= max(pool.sum(), shares.sum() / 0.4, 1)
    if shares[Split.CALIBRATION]:
        wanted = min(0.25, fewest_calibrating / max(len(np.unique(clusters[pool])), 1))
        shares[Split.CALIBRATION] = max(shares[Split.CALIBRATION], wanted)
    shares[Split.TRAINING] = 1 - shares.sum()
    keys = shuffle_keys(fingerprints, seed)
    _deal(splits, _pool_tiny_classes(splits, labels, clusters, keys), clusters, keys, shares)

    for split in SPLITS:
        if not (splits == split).any():
            groups = len(np.unique(clusters))
            raise DataError(
                f"{len(labels):,} images in {groups:,} independent groups leave the "
                f"{split.name.lower()} split empty. Add images, or use smaller groups."
            )
    return splits


def _pool_tiny_classes(
    splits: NDArray[np.int8],
    labels: NDArray[np.int64],
    clusters: NDArray[np.int64],
    keys: NDArray[np.uint64],
) -> NDArray[np.int64]:
    """Give each tiny class a training image, and return labels in which they are all one class.

    Split one by one they would all round the same way, and leave a split nearly empty.
    """
    tiny = np.bincount(labels)[labels] < TINY_CLASS
    for label in np.unique(labels[tiny]):
        free = np.flatnonzero((labels == label) & (splits == Split.UNASSIGNED))
        if len(free) and not (splits[labels == label] == Split.TRAINING).any():
            cluster = clusters[free[keys[free].argmin()]]
            splits[(clusters == cluster) & (splits == Split.UNASSIGNED)] = Split.TRAINING
    return np.where(tiny, labels.max() + 1, labels)


def _deal(
    splits: NDArray[np.int8],
    labels: NDArray[np.int64],
    clusters: NDArray[np.int64],
    keys: NDArray[np.uint64],
    shares: NDArray[np.float64],
) -> None:
    """Hand each unassigned cluster, largest first, to the split that most lacks its classes."""
    counts = np.zeros((labels.max() + 1, len(SPLITS)), dtype=np.int64)
    np.add.at(counts, (labels[splits >= 0], splits[splits >= 0]), 1)
    rows = np.argsort(keys, kind="stable")
    rows = rows[splits[rows] == Split.UNASSIGNED]
    _, first, cluster, sizes = np.unique(
        clusters[rows], return_index=True, return_inverse=True, return_counts=True
    )
    rows = rows[np.lexsort((first[cluster], -sizes[cluster]))]
    sizes = np.sort(sizes)[::-1]

    # Plain lists, since NumPy's overhead on four numbers would be most of the time.
    filled, classes, wanted = counts.tolist(), labels[rows].tolist(), shares.tolist()
    chosen, start = [], 0
    for dealt, size in enumerate(sizes.tolist()):
        hand = classes[start : start + size]
        start += size
        # Sainte-Laguë's rule for seats, which keeps every class in proportion at any size.
        claims = [share / seats for share, seats in zip(wanted, _seats(hand, filled), strict=True)]
        if (left := len(sizes) - dealt) <= len(SPLITS):
            empty = (np.sum(filled, axis=0) == 0) & (shares > 0)
            if empty.sum() >= left:
                claims = (claims * empty).tolist()
        split = claims.index(max(claims))
        chosen.append(split)
        for label in hand:
            filled[label][split] += 1
    splits[rows] = np.repeat(chosen, sizes)


def _seats(hand: list[int], filled: list[list[int]]) -> list[float]:
    """For each split, its images of a typical class of this cluster, plus half the cluster's."""
    size = len(hand)
    if hand.count(hand[0]) == size:
        return [count + 0.5 * size for count in filled[hand[0]]]
    same_class = sum(count**2 for count in Counter(hand).values()) / size
    totals = map(sum, zip(*(filled[label] for label in hand), strict=True))
    return [total / size + 0.5 * same_class for total in totals]


def one_per_cluster(
    rows: NDArray[np.int64], clusters: NDArray[np.int64], fingerprints: NDArray[np.uint64]
) -> NDArray[np.int64]:
    """One of `rows` at random from each cluster, since only those are independent."""
    rows = shuffled(rows, fingerprints, seed=-1)
    return np.sort(rows[np.unique(clusters[rows], return_index=True)[1]])


def choosing_share(images: int, most: float, fewest: int = 0) -> float:
    """The share of so many images that one job may keep from certifying."""
    return min(most, max(CHOOSING_SHARE, max(FEWEST_CHOOSING, fewest) / max(images, 1)))


def guide_flags(
    rows: NDArray[np.int64], clusters: NDArray[np.int64], fingerprints: NDArray[np.uint64]
) -> NDArray[np.bool_]:
    """Mark some random clusters among `rows`, to stand in for a validation split."""
    leaders = shuffled(one_per_cluster(rows, clusters, fingerprints), fingerprints, seed=-2)
    count = math.ceil(round(len(leaders) * choosing_share(len(leaders), MOST_GUIDING), 6))
    return np.isin(clusters[rows], clusters[leaders[:count]])
