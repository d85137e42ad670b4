"""Ranked columns, label residuals and within-group agreement, for detecting related rows."""

import math
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from gapfield.core.arrays import Bools, Doubles, Indices, Ints, Singles
from gapfield.core.kernels.compiler import kernel
from gapfield.core.samples import Samples

MAX_FEATURES = 48
MAX_LOW_CARDINALITY = 24
"""A categorical feature with more values may be an id, so the additive model excludes it."""
MAX_TARGET_DIMENSIONS = 4
ROWS_PER_COEFFICIENT = 25
MIN_SUBJECTS = 20
MAX_SUBJECT_FRACTION = 0.08
"""A value that occurs in a larger fraction of the rows does not identify a subject."""
MIN_OVERSIZED_ROWS = 25


@dataclass(frozen=True)
class RankedColumns:
    """Selected features, in arrays of features x rows."""

    feature_indices: Indices
    categorical_mask: Bools
    consecutive_mask: Bools
    """Features whose values are mostly consecutive integers, as codes are."""
    codes: Ints
    """Dense ranks from 0, with -1 for a missing value."""
    ranks: Singles
    """Mean ranks scaled to [-1, 1], with 0 for a missing value."""
    class_count: int
    """The number of classes that occur."""

    @classmethod
    def from_samples(cls, samples: Samples, feature_indices: Indices) -> Self:
        values = np.ascontiguousarray(samples.values.T[feature_indices])
        values[np.isnan(values)] = np.inf  # NaN disables numpy's SIMD sort.
        codes, ranks, consecutive_mask = _rank_columns(values, values.argsort(axis=1))
        categorical_mask = samples.space.categorical_mask[feature_indices]
        class_count = int(np.count_nonzero(samples.class_counts))
        return cls(feature_indices, categorical_mask, consecutive_mask, codes, ranks, class_count)

    @property
    def distinct_counts(self) -> Ints:
        counts: Ints = self.codes.max(axis=1) + 1
        return counts

    @property
    def high_cardinality_mask(self) -> Bools:
        return self.categorical_mask & (self.distinct_counts > MAX_LOW_CARDINALITY)

    @property
    def min_subjects(self) -> int:
        """Fewer groups than this may be just the clusters of the classes."""
        return max(MIN_SUBJECTS, 3 * self.class_count)


@kernel
def _rank_columns(values: Doubles, orders: Indices) -> tuple[Ints, Singles, Bools]:
    """Return `codes`, `ranks` and `consecutive_mask`. `orders` sort `values`; inf is missing."""
    codes, ranks = np.full(values.shape, -1, np.int32), np.zeros(values.shape, np.float32)
    consecutive_mask = np.zeros(len(values), np.bool_)
    for column in range(len(values)):
        cells, order = values[column], orders[column]
        count = int(np.count_nonzero(cells < np.inf))
        code = start = unit_step_count = 0
        for end in range(1, count + 1):
            value = cells[order[start]]
            if end == count or cells[order[end]] != value:
                for row in order[start:end]:
                    codes[column, row], ranks[column, row] = code, (start + end) / count - 1
                unit_step_count += int(end < count and cells[order[end]] == value + 1)
                code, start = code + 1, end
        consecutive_mask[column] = unit_step_count > code / 2
    return codes, ranks, consecutive_mask


def select_high_cardinality_features(samples: Samples) -> Indices:
    """Return the indices of up to `MAX_FEATURES` features with the most distinct values."""
    if samples.space.feature_count <= MAX_FEATURES:
        return np.arange(samples.space.feature_count)
    return np.sort(np.argsort(-estimate_cardinality(samples.values), kind="stable")[:MAX_FEATURES])


def estimate_cardinality(values: Doubles, max_rows: int = 300) -> Indices:
    """Count the distinct values of each feature in at most `max_rows` evenly spaced rows."""
    sorted_values = np.sort(values[:: math.ceil(len(values) / max_rows)], axis=0)
    counts: Indices = 1 + (sorted_values[1:] > sorted_values[:-1]).sum(axis=0)
    return counts


def encode_labels(labels: Ints) -> Doubles:
    """Return the one-hot labels, or random projections of them, with mean 0 and mean square 1."""
    class_count = int(labels.max()) + 1
    if class_count == 2:
        encoding = np.array([[0.0], [1.0]])
    elif class_count <= MAX_TARGET_DIMENSIONS:
        encoding = np.eye(class_count)
    else:
        encoding = np.random.default_rng(0).normal(size=(class_count, MAX_TARGET_DIMENSIONS))
    targets: Doubles = encoding[labels] - encoding[labels].mean(axis=0)
    return targets / float(np.sqrt((targets**2).sum(axis=1).mean()) + 1e-9)


def compute_residuals(
    columns: RankedColumns, targets: Doubles, train_indices: Indices | slice = slice(None)
) -> Doubles:
    """Return the residuals of all rows under an additive ridge fit to `train_indices`."""
    ranks = columns.ranks[~columns.categorical_mask]
    terms = [ranks, ranks**2]
    for codes in columns.codes[columns.categorical_mask & ~columns.high_cardinality_mask]:
        terms.append(codes == np.arange(codes.max() + 1)[:, None])
    design = np.concatenate(terms, dtype=np.float32)
    design -= design[:, train_indices].mean(axis=1, keepdims=True)
    train_design, centered = design[:, train_indices], targets - targets[train_indices].mean(axis=0)
    gram = (train_design @ train_design.T).astype(np.float64)
    # With few rows per coefficient, a small penalty would let the fit memorize the subjects.
    penalty = 0.01 + (ROWS_PER_COEFFICIENT * len(design) / train_design.shape[1]) ** 2 / 4
    gram += np.diag(penalty * np.diag(gram) + 1e-3)
    coefficients = np.linalg.solve(gram, train_design @ centered[train_indices].astype(np.float32))
    residuals: Doubles = centered - design.T @ coefficients.astype(np.float32)
    return residuals


class Agreement(NamedTuple):
    """The mean product of a row's residuals with those of the other rows of its group.

    It resembles an intraclass correlation, as a fraction of the label's variance.
    """

    mean: float
    """Over the rows in groups of two or more."""
    z_score: float
    coverage: float
    """The fraction of rows in groups of two or more."""


def compute_agreement(groups: Ints, residuals: Doubles) -> Agreement:
    """Rows of group -1 are ignored."""
    sizes = np.bincount(groups + 1)[groups + 1]
    mask = (groups >= 0) & (sizes > 1)
    if not mask.any():
        return Agreement(0, 0, 0)
    groups, residuals, peer_counts = groups[mask], residuals[mask], sizes[mask] - 1
    sums = np.column_stack([np.bincount(groups, column) for column in residuals.T])
    products = ((sums[groups] - residuals) * residuals).sum(axis=1) / peer_counts
    squares = (residuals**2).sum(axis=1)
    variance = 2 * squares @ ((np.bincount(groups, squares)[groups] - squares) / peer_counts**2)
    z_score = products.sum() / np.sqrt(variance + 1e-9)
    return Agreement(float(products.mean()), float(z_score), float(mask.mean()))


def compute_feature_agreement(groups: Ints, columns: RankedColumns, indices: Indices) -> float:
    """Return the mean within-group rank correlation of the columns at `indices`."""
    if not len(indices):
        return 0.0
    ranks = columns.ranks[indices].astype(np.float64)
    ranks /= ranks.std(axis=1, keepdims=True) * len(indices) ** 0.5 + 1e-9
    return compute_agreement(groups, ranks.T).mean


def factorize_rows(codes: Ints) -> Ints:
    """Number the distinct rows of features x rows in sorted order. An incomplete row gets -1."""
    keys = np.zeros(codes.shape[1], np.int64)
    for column in codes:
        if keys.max() > 2**31:
            keys = np.unique(keys, return_inverse=True)[1]
        keys = keys * (int(column.max()) + 2) + column
    keys = np.unique(keys, return_inverse=True)[1]
    return np.where((codes < 0).any(axis=0), -1, keys).astype(np.int32)


def factorize_ids(ids: NDArray[np.integer], singleton_mask: Bools | None = None) -> Ints:
    """Number the distinct ids from 0. Each row in `singleton_mask` gets a unique number."""
    groups = np.unique(ids, return_inverse=True)[1]
    if singleton_mask is not None and singleton_mask.any():
        groups[singleton_mask] = len(groups) + np.flatnonzero(singleton_mask)
        return factorize_ids(groups)
    return groups.astype(np.int32)


def compute_oversized_mask(groups: Ints) -> Bools:
    """Mark the rows of the groups that are too large to be subjects."""
    sizes = np.bincount(groups + 1)[groups + 1]
    return sizes > max(MAX_SUBJECT_FRACTION * len(groups), MIN_OVERSIZED_ROWS)


def compute_repeated_fraction(groups: Ints) -> float:
    """Return the fraction of rows in groups of two or more."""
    return float(np.mean(np.bincount(groups)[groups] > 1))
