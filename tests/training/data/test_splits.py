import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from demur.core.errors import DataError
from demur_training.data.dealing import import_shares
from demur_training.data.splits import SPLITS, Split, find_clusters, make_splits


def split(labels, fingerprints=None, groups=None, given=None, seed=0, earlier=None):
    count = len(labels)
    fingerprints = np.array(range(count) if fingerprints is None else fingerprints, np.uint64)
    given = np.array([Split.UNASSIGNED] * count if given is None else given, np.int8)
    clusters = find_clusters(fingerprints, groups or [""] * count)
    return make_splits(np.array(labels), fingerprints, clusters, given, seed, earlier)


def test_unbalanced_classes_are_each_split_in_proportion():
    labels = np.repeat([0, 1, 2], [2000, 200, 20])
    splits = split(labels)
    for label, count in enumerate([2000, 200, 20]):
        shares = np.bincount(splits[labels == label]) / count
        assert shares == pytest.approx([0.6, 0.1, 0.15, 0.15])


def test_cifar_sizes():
    given = [Split.TRAINING] * 50_000 + [Split.TEST] * 10_000
    splits = split(np.arange(60_000) % 10, given=given)
    assert np.bincount(splits).tolist() == [42_500, 2_500, 5_000, 10_000]
    assert (splits[50_000:] == Split.TEST).all()


def test_the_seed_decides_and_the_order_of_files_does_not():
    labels, order = np.arange(300) % 3, np.random.default_rng(0).permutation(300)
    assert np.array_equal(split(labels[order], order), split(labels)[order])
    assert not np.array_equal(split(labels, seed=1), split(labels))


@given(st.integers(0, 10_000), st.integers(12, 60))
def test_no_group_or_duplicate_straddles_splits(seed, group_count):
    generator = np.random.default_rng(seed)
    groups = generator.integers(group_count, size=200)
    fingerprints = np.arange(200)
    fingerprints[:4] = generator.integers(200, size=4)
    splits = split(generator.integers(3, size=200), fingerprints, list(map(str, groups)), seed=seed)
    assert set(splits) == set(SPLITS)
    for ties in (groups, fingerprints):
        assert all(len(set(splits[ties == value])) == 1 for value in ties)


def test_a_training_copy_of_a_test_image_is_left_out():
    given = [Split.TRAINING] * 90 + [Split.TEST] * 10
    splits = split(np.arange(100) % 2, [99, *range(1, 100)], given=given)
    assert (splits[0], splits[99]) == (Split.LEFT_OUT, Split.TEST)
    assert (splits == Split.TEST).sum() == 10


def test_what_an_earlier_run_trained_on_is_never_held_out():
    earlier = np.full(100, Split.UNASSIGNED, np.int8)
    earlier[85:95] = Split.TRAINING
    given = [Split.TRAINING] * 90 + [Split.TEST] * 10
    assert set(split(np.arange(100) % 2, given=given, earlier=earlier)[85:95]) == {Split.TRAINING}


def test_many_classes_with_few_images_fill_every_split():
    labels = np.arange(5_000) % 1_000
    splits = split(labels)
    assert np.bincount(splits) / 5_000 == pytest.approx([0.6, 0.1, 0.15, 0.15], abs=0.03)
    assert len(set(labels[splits == Split.TRAINING])) == 1_000


def test_too_few_groups_are_named():
    with pytest.raises(DataError, match="3 independent groups"):
        split(np.arange(90) % 2, groups=list("abc") * 30)


@pytest.mark.parametrize(
    ("images", "classes", "fits", "sizes"),
    [
        (200, 2, True, [50, 30, 120]),
        (2_000, 2, True, [150, 150, 1_700]),
        (2_000, 40, True, [400, 150, 1_450]),
        (2_000, 2, False, [150, 1_850]),
        (10_000, 2, True, [750, 750, 6_500, 2_000]),
    ],
)
def test_an_import_certifies_with_what_its_other_jobs_can_spare(images, classes, fits, sizes):
    shares = import_shares(images, classes, fits=fits)
    assert [share * images for share in shares.values()] == pytest.approx(sizes)
