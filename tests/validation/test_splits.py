from dataclasses import replace

import numpy as np
import pytest

from gapfield.core.validation.splits import (
    create_holdout_split,
    create_splits,
    create_stratified_folds,
    draw_stratified_sample,
)
from tests.blobs import make_samples


def make_random_samples(seed, has_groups, has_times, row_count=None):
    """Return random labels, subjects and times, with ties and missing labels."""
    rng = np.random.default_rng(seed)
    row_count = row_count or int(rng.integers(30, 300))
    samples = make_samples(np.zeros((row_count, 1)), rng.integers(-1, 3, row_count))
    groups = rng.integers(rng.integers(6, row_count), size=row_count, dtype=np.int32)
    times = rng.integers(rng.integers(2, row_count), size=row_count).astype(float)
    return replace(
        samples, groups=groups if has_groups else None, times=times if has_times else None
    )


@pytest.mark.parametrize("has_groups", [False, True])
@pytest.mark.parametrize("has_times", [False, True])
def test_splits_do_not_leak_rows_subjects_or_future(has_groups, has_times):
    for seed in range(60):
        samples, rng = make_random_samples(seed, has_groups, has_times), np.random.default_rng(seed)
        splits = create_splits(samples, 3, rng, max_test_rows=40 if seed % 2 else None)
        test_indices = np.concatenate([split.test for split in splits])
        assert len(set(test_indices)) == len(test_indices) <= (40 if seed % 2 else len(samples))
        if not has_times and not seed % 2:
            assert len(test_indices) == samples.labeled_mask.sum()
        for train, test in [*splits, create_holdout_split(samples, 0.2, rng)]:
            assert samples.labeled_mask[test].all()
            assert samples.labeled_mask[train].any()
            assert not set(train) & set(test)
            assert not has_groups or not set(samples.groups[train]) & set(samples.groups[test])
            assert not has_times or samples.times[train].max() < samples.times[test].min()


def test_rare_class_subjects_are_stratified():
    groups = np.repeat(np.arange(60, dtype=np.int32), 4)
    samples = replace(make_samples(np.zeros((240, 1)), groups < 3), groups=groups)
    splits = create_splits(samples, 3, np.random.default_rng(0))
    assert [samples.labels[split.test].sum() for split in splits] == [4, 4, 4]


def test_all_subjects_are_tested_in_large_table():
    groups = np.arange(9000, dtype=np.int32) % 9
    samples = replace(make_random_samples(0, False, False, row_count=9000), groups=groups)
    splits = create_splits(samples, 3, np.random.default_rng(0), max_test_rows=300)
    assert {*np.concatenate([groups[split.test] for split in splits])} == {*range(9)}


def test_single_subject_and_time_falls_back_to_row_splits():
    samples = make_random_samples(0, False, False, row_count=30)
    samples = replace(samples, groups=np.zeros(30, np.int32), times=np.zeros(30))
    assert len(create_splits(samples, 3, np.random.default_rng(0))) == 3


def test_folds_partition_labeled_rows_evenly_by_class():
    labels = np.array([0] * 30 + [1] * 6 + [2, -1])
    folds = create_stratified_folds(labels, 3, np.random.default_rng(0))
    assert sorted(np.concatenate(folds)) == list(range(37))
    assert all(np.bincount(labels[fold])[:2].tolist() == [10, 2] for fold in folds)


def test_sample_keeps_proportions_and_rarest_class():
    labels = np.array([0] * 900 + [1] * 99 + [2])
    indices = draw_stratified_sample(labels, 100, np.random.default_rng(0))
    assert np.bincount(labels[indices]).tolist() == [90, 10, 1]
