"""Exact duplicate rows, caused by an append, a join or oversampling.

Rows can also be equal by chance, and new queries then repeat them too. Chance produces more
near matches (rows that differ in one cell) than equal rows, whereas duplication produces none.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from gapfield.core.arrays import Doubles, Indices, Ints
from gapfield.core.samples import Samples
from gapfield.core.validation.related_rows.statistics import (
    MAX_FEATURES,
    estimate_cardinality,
    select_high_cardinality_features,
)
from gapfield.core.validation.significance import compute_critical_value

Hashes = NDArray[np.uint64]

MIN_DISTINCT_ROWS = 20
MIN_DUPLICATES = 8
MIN_DUPLICATE_FRACTION = 0.05
"""A smaller fraction, in every class, is harmless."""
MAX_CONFLICT_RATE = 0.05
"""Duplicates have equal labels, whereas rows that are equal by chance often do not."""
MAX_CHANCE_COLLISIONS = 0.2
"""A row with fewer expected collisions is isolated: the rows that equal it are duplicates."""
MAX_NEAR_MATCH_FEATURES = 16


def merge_duplicates(samples: Samples) -> tuple[Indices, Doubles | None]:
    """Return the rows to keep, and their weights if the classes were duplicated unequally."""
    if samples.space.feature_count > MAX_FEATURES:  # Avoid hashing every cell of a wide table.
        feature_indices = select_high_cardinality_features(samples)
        hashes = hash_rows([samples.values[:, index] for index in feature_indices])
        if len(samples) - len(np.unique(hashes)) < MIN_DUPLICATES:
            return np.arange(len(samples)), None
    role_columns = (samples.groups, samples.times, samples.weights)
    hashes = hash_rows([*samples.values.T, *(array for array in role_columns if array is not None)])
    labeled_hashes = hashes + samples.labels.astype(np.uint64)
    _, first_indices, inverse, counts = np.unique(
        labeled_hashes, return_index=True, return_inverse=True, return_counts=True
    )
    if len(counts) < MIN_DISTINCT_ROWS or len(samples) - len(counts) < MIN_DUPLICATES:
        return np.arange(len(samples)), None
    counts //= np.gcd.reduce(counts)  # Handles a table that was appended to itself.
    distinct_rows = samples.take(first_indices)
    kept_counts, class_weights = _count_originals(distinct_rows, hashes[first_indices], counts)
    order = np.argsort(inverse, kind="stable")
    occurrence_indices = np.arange(len(order)) - np.searchsorted(inverse[order], inverse[order])
    indices = np.sort(order[occurrence_indices < kept_counts[inverse[order]]])
    return indices, None if class_weights is None else class_weights[samples.labels[indices]]


def _count_originals(
    distinct_rows: Samples, hashes: Hashes, counts: Indices
) -> tuple[Indices, Doubles | None]:
    """Return how many originals each distinct row represents, and the weight of each class."""
    # Unlabeled rows are the last class, which their code of -1 also indexes.
    class_count = distinct_rows.space.class_count + 1
    labels = distinct_rows.labels % class_count
    if not _has_many_duplicates(labels, counts):
        return counts, None
    isolated_mask = _estimate_collisions(distinct_rows.values, hashes) < MAX_CHANCE_COLLISIONS
    isolated_labels, isolated_counts = labels[isolated_mask], counts[isolated_mask]
    if len(isolated_labels) < MIN_DISTINCT_ROWS:
        return counts, None
    if not _has_many_duplicates(isolated_labels, isolated_counts):
        return counts, None
    labeled_mask = isolated_mask & distinct_rows.labeled_mask
    conflict_count = labeled_mask.sum() - len(np.unique(hashes[labeled_mask]))
    if conflict_count > MAX_CONFLICT_RATE * np.count_nonzero(counts[labeled_mask] > 1):
        return counts, None

    sizes = np.bincount(isolated_labels, minlength=class_count)
    overall_mean = isolated_counts.mean()
    totals = np.bincount(isolated_labels, isolated_counts, class_count)
    means = np.where(sizes > 0, totals / np.maximum(sizes, 1), overall_mean)
    kept_counts = np.where(isolated_mask, 1, np.maximum(np.round(counts / means[labels]), 1))
    # Analysis of variance: classes are weighted only if their duplication rates differ.
    between_squares = sizes[:-1] @ (means[:-1] - overall_mean) ** 2
    within_variance = np.var(isolated_counts - means[isolated_labels])
    threshold = compute_critical_value(class_count - 2, z_score=6) * within_variance + 1e-9
    return kept_counts.astype(np.int64), means if between_squares > threshold else None


def _has_many_duplicates(labels: Ints, counts: Indices) -> bool:
    """Whether duplicates are frequent in one class or overall."""
    duplicate_counts, row_counts = np.bincount(labels, counts - 1), np.bincount(labels, counts)
    class_limits = np.maximum(MIN_DUPLICATES, 3 * MIN_DUPLICATE_FRACTION * row_counts)
    total_limit = max(MIN_DUPLICATES, MIN_DUPLICATE_FRACTION * row_counts.sum())
    return bool((duplicate_counts >= class_limits).any() or duplicate_counts.sum() >= total_limit)


def _estimate_collisions(values: Doubles, hashes: Hashes) -> Doubles:
    """Estimate, from its near matches, how often chance would repeat each distinct row."""
    equal_counts, collisions = _count_occurrences(hashes), np.zeros(len(values))
    for index in np.argsort(-estimate_cardinality(values), kind="stable")[:MAX_NEAR_MATCH_FEATURES]:
        cell_hashes = _hash_cells(values[:, index], int(index))
        frequencies = _count_occurrences(cell_hashes) / (len(values) + 1)
        if frequencies.max() > 0.001:
            near_match_counts = _count_occurrences(hashes - cell_hashes) - equal_counts
            collisions = np.maximum(collisions, near_match_counts * frequencies / (1 - frequencies))
    return collisions


def _count_occurrences(hashes: Hashes) -> Indices:
    """Return, for each element, the number of elements that equal it."""
    _, inverse, counts = np.unique(hashes, return_inverse=True, return_counts=True)
    return counts[inverse]


def hash_rows(columns: Sequence[Doubles | Ints]) -> Hashes:
    """A row's hash is the sum of its cells' hashes, so one cell can be subtracted."""
    hashes = np.zeros(len(columns[0]), np.uint64)
    for column_index, column in enumerate(columns):
        hashes += _hash_cells(column, column_index)
    return hashes


def _hash_cells(column: Doubles | Ints, column_index: int) -> Hashes:
    """Apply one round of splitmix64."""
    hashes = np.where(np.isnan(column), np.inf, column + 0.0).view(np.uint64)
    hashes += np.uint64((column_index + 1) * 0x9E3779B97F4A7C15 % 2**64)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        hashes ^= hashes >> np.uint64(shift)
        hashes *= np.uint64(factor)
    return hashes
