"""Seeded train/test splits. All code that holds out rows uses this module.

With `groups`, no subject is on both sides of a split. With `times`, the test rows are later than
the training rows. Otherwise the split is stratified by class.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from gapfield.core.arrays import Bools, Doubles, Indices, Ints
from gapfield.core.samples import UNLABELED, Samples

TEMPORAL_TEST_FRACTION = 0.4
"""Temporal splits test only the latest rows, so that each has earlier rows to train on."""
MIN_TEST_GROUPS = 300
"""A truncated test set still spans this many subjects."""
MIN_KEYED_SUBJECTS = 30


class Split(NamedTuple):
    train: Indices
    """In ascending order, including unlabeled rows."""
    test: Indices
    """Labeled rows, shuffled."""


def create_splits(
    samples: Samples, fold_count: int, rng: Generator, max_test_rows: int | None = None
) -> list[Split]:
    """Return up to `fold_count` splits, with disjoint test sets of `max_test_rows` rows in total.

    Temporal splits start with the latest rows. Times or groups are ignored if they have too few
    distinct values.
    """
    max_rows = len(samples) if max_test_rows is None else max_test_rows
    splits = []
    if samples.times is not None:
        splits = _split_by_time(samples, samples.times, fold_count, max_rows, rng)
    if not splits and samples.groups is not None:
        splits = _split_by_group(samples, samples.groups, fold_count, max_rows, rng)
    return splits or _split_by_row(samples, fold_count, max_rows, rng)


def create_holdout_split(samples: Samples, test_fraction: float, rng: Generator) -> Split:
    """Return one split that tests up to about `test_fraction` of the rows."""
    eligible_fraction = 1.0 if samples.times is None else TEMPORAL_TEST_FRACTION
    fold_count = max(2, round(eligible_fraction / test_fraction))
    max_test_rows = math.ceil(samples.class_counts.sum() / fold_count)
    return create_splits(samples, fold_count, rng, max_test_rows)[0]


def _split_by_row(
    samples: Samples, fold_count: int, remaining_rows: int, rng: Generator
) -> list[Split]:
    splits = []
    for fold in create_stratified_folds(samples.labels, fold_count, rng):
        if remaining_rows > 0:
            test = fold[:remaining_rows]
            splits.append(Split(np.delete(np.arange(len(samples)), test), test))
        remaining_rows -= len(fold)
    return splits


def _split_by_group(
    samples: Samples, groups: Ints, fold_count: int, remaining_rows: int, rng: Generator
) -> list[Split]:
    folds = _create_group_folds(samples, groups, fold_count, rng)
    if len(folds) < 2:
        return []
    sizes = np.bincount(groups[samples.labeled_mask], minlength=groups.max() + 1)
    # With few subjects, all folds are subsampled equally, so that every subject is tested.
    fraction = 1 if len(folds[0]) >= MIN_TEST_GROUPS else remaining_rows / sizes.sum()
    splits = []
    for fold in folds:
        if (test_count := min(math.ceil(fraction * sizes[fold].sum()), remaining_rows)) > 0:
            group_count = int(np.searchsorted(np.cumsum(sizes[fold]), test_count)) + 1
            test_mask = _get_group_mask(groups, fold[: max(group_count, MIN_TEST_GROUPS)])
            test = rng.permutation(np.flatnonzero(test_mask & samples.labeled_mask))[:test_count]
            splits.append(Split(np.flatnonzero(~test_mask), test))
            remaining_rows -= len(test)
    return splits


def _create_group_folds(
    samples: Samples, groups: Ints, fold_count: int, rng: Generator
) -> list[Indices]:
    """Partition the subjects into folds, stratified by their rarest class and their size."""
    sizes = np.bincount(groups[samples.labeled_mask])
    min_ranks = _get_rarest_class_ranks(samples, groups)
    subjects = rng.permutation(np.flatnonzero(sizes))
    subjects = subjects[np.lexsort((sizes[subjects], min_ranks[subjects]))]
    return _partition_round_robin(subjects, fold_count, rng)


def _split_by_time(
    samples: Samples, times: Doubles, fold_count: int, remaining_rows: int, rng: Generator
) -> list[Split]:
    """Each split tests one period or, with groups, all late rows of one fold of subjects."""
    times = np.where(np.isnan(times), -np.inf, times)
    labeled_mask, groups = samples.labeled_mask, samples.groups
    sorted_times = np.sort(times[labeled_mask])
    quantiles = 1 - TEMPORAL_TEST_FRACTION * np.arange(1, fold_count + 1) / fold_count
    # Equal times stay on one side, and the earliest time is never tested.
    min_index = np.searchsorted(sorted_times, sorted_times[0], side="right")
    if min_index == len(sorted_times):
        return []
    start_indices = np.maximum((quantiles * len(sorted_times)).astype(int), min_index)
    starts = np.unique(sorted_times[start_indices])[::-1]
    if groups is None:
        periods = zip(starts, [np.inf, *starts[:-1]], strict=True)
        test_masks = [(times >= start) & (times < end) for start, end in periods]
    else:
        folds = _create_group_folds(samples, groups, fold_count, rng)
        test_masks = [(times >= starts[-1]) & _get_group_mask(groups, fold) for fold in folds]
    splits = []
    for test_mask in test_masks:
        test = rng.permutation(np.flatnonzero(test_mask & labeled_mask))[:remaining_rows]
        train_mask = times < times[test].min(initial=np.inf)
        if groups is not None:
            train_mask &= ~_get_group_mask(groups, groups[test])
        if len(test) and labeled_mask[train_mask].any():
            splits.append(Split(np.flatnonzero(train_mask), test))
            remaining_rows -= len(test)
    return splits


def _get_group_mask(groups: Ints, subjects: Indices | Ints) -> Bools:
    return np.isin(groups, subjects, kind="table")


def _partition_round_robin(indices: Indices, count: int, rng: Generator) -> list[Indices]:
    return [rng.permutation(indices[start::count]) for start in range(min(count, len(indices)))]


def create_stratified_folds(labels: Ints, fold_count: int, rng: Generator) -> list[Indices]:
    """Partition the labeled rows into up to `fold_count` shuffled, non-empty folds."""
    indices = rng.permutation(np.flatnonzero(labels != UNLABELED))
    indices = indices[np.argsort(labels[indices], kind="stable")]
    return _partition_round_robin(indices, fold_count, rng)


def draw_stratified_sample(labels: Ints, max_rows: int, rng: Generator) -> Indices:
    """Return about `max_rows` ascending row indices, stratified, with every class present."""
    if len(labels) <= max_rows:
        return np.arange(len(labels))
    indices, ranks, counts = shuffle_by_class(labels, rng)
    return np.sort(indices[ranks < np.repeat(counts * max_rows / len(indices), counts)])


def shuffle_by_class(labels: Ints, rng: Generator) -> tuple[Indices, Indices, Indices]:
    """Return row indices grouped by class, each one's rank in its class, and the class counts."""
    indices = rng.permutation(len(labels))
    indices = indices[np.argsort(labels[indices], kind="stable")]
    _, starts, counts = np.unique(labels[indices], return_index=True, return_counts=True)
    return indices, np.arange(len(indices)) - np.repeat(starts, counts), counts


def create_keyed_splits(samples: Samples, fold_count: int, keys: NDArray[np.uint64]) -> list[Split]:
    """Return stratified splits of labeled rows, or none if there are too few subjects.

    A subject's rows share one random key. A fold is a range of each class's keys, so adding or
    removing a row moves only subjects at the ends of those ranges.
    """
    subjects = np.unique(keys, return_inverse=True)[1]
    if subjects.max() + 1 < MIN_KEYED_SUBJECTS:
        return []
    strata = _get_rarest_class_ranks(samples, subjects)
    order, counts = np.argsort(strata, kind="stable"), np.bincount(strata)
    ranks = np.argsort(order) - (np.cumsum(counts) - counts)[strata]
    folds = ((fold_count * ranks // counts[strata] + strata) % fold_count)[subjects]
    rows = np.argsort(keys, kind="stable")
    return [Split(np.flatnonzero(folds != fold), rows[folds[rows] == fold]) for fold in set(folds)]


def _get_rarest_class_ranks(samples: Samples, groups: Ints | Indices) -> Indices:
    """Return, for each subject, the lowest rank by row count among its classes."""
    mask = samples.labeled_mask
    min_ranks = np.full(groups[mask].max() + 1, samples.space.class_count)
    class_ranks = np.argsort(np.argsort(samples.class_counts, kind="stable"))
    np.minimum.at(min_ranks, groups[mask], class_ranks[samples.labels[mask]])
    return min_ranks
