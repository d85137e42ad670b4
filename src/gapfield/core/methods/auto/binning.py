"""Bins and scales every cell. All base learners read a table in this form."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from gapfield.core.arrays import Bools, Doubles, Indices, Ints, Singles
from gapfield.core.kernels import simd
from gapfield.core.kernels.compiler import inlined, kernel, to_unsigned
from gapfield.core.methods.auto.row_keys import Keys, compute_row_keys, round_row_count
from gapfield.core.methods.scaling import MIN_UNIT, Scaling
from gapfield.core.samples import FeatureSpace, Samples
from gapfield.core.table.disclosure import MIN_SUBJECTS, get_subjects

MAX_BIN = 255
RANK_WEIGHT = 0.4
"""A number is scaled to a mix of its rank and its z-score, which compresses long tails."""
MAX_Z_SCORE = 5.0
CATEGORY_DISTANCE = 2.0
"""The distance between two categories, in standard deviations of a numeric feature."""
MIN_DISTINCT_CATEGORY_ROWS = 3
"""Rarer categories share a bin, so that no learner holds the label of one or two rows."""
MAX_SORTED_CELLS = 4_000_000
MAX_SORTED_ROWS = 100_000
BLOCK_ROWS = 256
"""A block of rows stays in the CPU cache while it is binned feature by feature."""

Knots = tuple[Doubles, Doubles, Indices]
"""One feature's knots, their scaled values and their bins."""


class Binning(NamedTuple):
    """The concatenated knots of all features. Scaled values are interpolated between knots."""

    categorical_mask: Bools
    starts: Ints
    knots: Doubles
    scaled: Singles
    bins: Ints
    """From 1 within each feature: numbers in ascending order, categories by frequency."""


class BinnedCells(NamedTuple):
    """Rows x features. Both arrays are 0 for a missing cell."""

    bins: Ints
    """The bin of the nearest knot."""
    scaled: Singles


class OneHotLayout(NamedTuple):
    """The columns of the kernel density and the Gaussians. A categorical feature has several."""

    features: Ints
    starts: Ints


class SparseRows(NamedTuple):
    """The first `counts[row]` entries of a row are its observed one-hot columns and values.

    The remaining entries hold the first column of each missing feature.
    """

    counts: Ints
    columns: Ints
    scaled: Singles


def _bin_cells(binning: Binning, values: Doubles) -> BinnedCells:
    row_count, feature_count = shape = values.shape
    bins, scaled = np.zeros(values.size, np.int32), np.zeros(values.size, np.float32)
    categorical_mask, starts, knots, knot_values, knot_bins = binning
    flat_values, capacity = values.ravel(), min(row_count, BLOCK_ROWS)
    observed, offsets = np.empty(capacity), np.empty(capacity, np.uintp)
    left_knots = np.empty(capacity, np.uint32)
    for first_row in range(0, row_count, BLOCK_ROWS):
        for feature in range(feature_count):
            start, interval_count = starts[feature], starts[feature + 1] - starts[feature] - 1
            observed_count, offset = 0, np.uintp(first_row * feature_count + feature)
            for _ in range(min(BLOCK_ROWS, row_count - first_row)):
                tail, value = to_unsigned(observed_count), flat_values[offset]
                observed[tail], offsets[tail], left_knots[tail] = value, offset, start
                observed_count += not np.isnan(value)
                offset += np.uintp(feature_count)
            if categorical_mask[feature]:
                for i in range(observed_count):
                    knot = to_unsigned(start + int(min(max(observed[i], 0.0), interval_count)))
                    bins[offsets[i]], scaled[offsets[i]] = knot_bins[knot], knot_values[knot]
                continue
            # The binary searches advance in lockstep, so that their loads overlap.
            while interval_count > 1:
                half = interval_count >> 1
                for i in range(observed_count):
                    middle = to_unsigned(left_knots[i] + half)
                    left_knots[i] = middle if knots[middle] <= observed[i] else left_knots[i]
                interval_count -= half
            for i in range(observed_count):
                left, right = left_knots[i], to_unsigned(left_knots[i] + 1)
                fraction = (observed[i] - knots[left]) / (knots[right] - knots[left])
                bins[offsets[i]] = knot_bins[to_unsigned(left + (fraction > 0.5))]
                clamped = simd.minimum(simd.maximum(0, fraction), 1)
                delta = knot_values[right] - knot_values[left]
                scaled[offsets[i]] = knot_values[left] + clamped * delta
    return BinnedCells(bins.reshape(shape), scaled.reshape(shape))


def _to_sparse_rows(one_hot: OneHotLayout, cells: BinnedCells) -> SparseRows:
    features, starts = one_hot
    bins, cell_values = cells
    counts = np.zeros(len(bins), np.int32)
    columns = np.empty((len(bins), len(features)), np.int32)
    scaled = np.empty((len(bins), len(features)), np.float32)
    for row in range(len(bins)):
        observed_count, last_entry = 0, len(features) - 1
        for slot, feature in enumerate(features):
            bin_index, entry = bins[row, to_unsigned(feature)], to_unsigned(observed_count)
            columns[row, to_unsigned(last_entry)] = starts[slot]
            # A feature's last column holds all of its rarer categories.
            columns[row, entry] = min(starts[slot] + max(bin_index, 1), starts[slot + 1]) - 1
            scaled[row, entry] = cell_values[row, to_unsigned(feature)]
            observed_count += bin_index > 0
            last_entry -= bin_index == 0
        counts[row] = observed_count
    return SparseRows(counts, columns, scaled)


# Fitting calls these from Python, and prediction calls them from another kernel.
bin_cells, bin_cells_inline = kernel(_bin_cells), inlined(_bin_cells)
to_sparse_rows, to_sparse_rows_inline = kernel(_to_sparse_rows), inlined(_to_sparse_rows)


@dataclass(frozen=True)
class BinnedRows:
    """Labeled and binned rows, to which the base learners are fitted."""

    cells: BinnedCells
    labels: Ints
    weights: Singles
    """Normalized to a mean of 1, so that a sum of weights is comparable to a row count."""
    subjects: Ints
    """Rows with the same code are left out together. Without groups, every row has its own."""
    keys: Keys
    space: FeatureSpace
    bin_counts: Ints
    """Per feature, including the bin for missing values."""

    @classmethod
    def from_samples(cls, samples: Samples, binning: Binning) -> Self:
        weights, groups = samples.row_weights, samples.groups
        return cls(
            bin_cells(binning, np.ascontiguousarray(samples.values)),
            samples.labels,
            (weights / weights.mean()).astype(np.float32),
            np.arange(len(samples), dtype=np.int32) if groups is None else groups,
            compute_row_keys(samples),
            samples.space,
            np.diff(binning.starts) + 1,
        )

    def __len__(self) -> int:
        return len(self.labels)

    @cached_property
    def class_weights(self) -> Doubles:
        return np.bincount(self.labels, self.weights, self.space.class_count).astype(np.float64)

    @property
    def log_shares(self) -> Singles:
        smoothed = self.class_weights + 0.1
        log_shares: Singles = np.log(smoothed / smoothed.sum(), dtype=np.float32)
        return log_shares

    def select_rows(self, indices: Indices) -> Self:
        return replace(
            self,
            cells=BinnedCells(self.cells.bins[indices], self.cells.scaled[indices]),
            labels=self.labels[indices],
            weights=self.weights[indices],
            subjects=self.subjects[indices],
            keys=self.keys[indices],
        )


def compute_starts(lengths: Ints) -> Ints:
    """Return the offset of each segment when segments of these lengths are concatenated."""
    return np.cumsum(lengths, dtype=np.int32) - lengths


def sample_keep_masks(
    row_count: int, space: FeatureSpace, rate_range: tuple[float, float], rng: np.random.Generator
) -> Bools:
    """Return the cells to keep. Each row's masking rate of columns is uniform in `rate_range`."""
    draws = rng.random((row_count, space.column_count), np.float32)
    return ~space.expand_mask(draws < rng.uniform(*rate_range, (row_count, 1)))


def fit_binning(samples: Samples) -> Binning:
    """Labels are not used, so one binning serves every fold."""
    space, rng = samples.space, np.random.default_rng(0)
    max_rows = np.clip(MAX_SORTED_CELLS // space.feature_count, 2000, MAX_SORTED_ROWS)
    subset = samples.take(np.sort(rng.permutation(len(samples))[:max_rows]))
    z_scores = Scaling.fit(subset, "standard").transform(subset.values)
    z_scores = z_scores.T.clip(-MAX_Z_SCORE, MAX_Z_SCORE, order="C", dtype=float)
    max_knots = int(np.clip(1.5 * np.sqrt(round_row_count(len(subset))), 16, MAX_BIN))
    subjects = None if subset.groups is None else get_subjects(subset.groups, len(subset))
    feature_knots = [
        _fit_categorical_knots(samples.values[:, feature], category_count)
        if category_count
        else _fit_numeric_knots(subset.values[:, feature], z_scores[feature], subjects, max_knots)
        for feature, category_count in enumerate(space.category_counts)
    ]
    knots, scaled, bins = map(np.concatenate, zip(*feature_knots, strict=True))
    starts = np.cumsum([0, *(len(values) for values, _, _ in feature_knots)], dtype=np.int32)
    return Binning(
        space.categorical_mask, starts, knots, scaled.astype(np.float32), bins.astype(np.int32)
    )


def _fit_categorical_knots(codes: Doubles, category_count: int) -> Knots:
    """Two categories become one column with two values; more become one column each."""
    frequencies = np.bincount(codes[~np.isnan(codes)].astype(int), minlength=max(category_count, 2))
    ranks = np.argsort(np.argsort(-frequencies, kind="stable"))
    ranks = ranks.clip(max=max(int(np.count_nonzero(frequencies >= MIN_DISTINCT_CATEGORY_ROWS)), 1))
    scaled = ranks.astype(float) if category_count <= 2 else np.ones(category_count)
    return np.arange(len(frequencies), dtype=float), CATEGORY_DISTANCE * scaled, ranks + 1


def _fit_numeric_knots(
    column: Doubles, z_scores: Doubles, subjects: Indices | None, max_knots: int
) -> Knots:
    observed_mask = ~np.isnan(column)
    values, z_scores = np.sort(column[observed_mask]), np.sort(z_scores[observed_mask])
    if not len(values) or values[0] == values[-1]:
        return np.array([0.0, 1.0]), np.zeros(2), np.full(2, min(len(values), 1))
    edges = np.flatnonzero(np.concatenate([[True], values[1:] != values[:-1], [True]]))
    starts, counts = edges[:-1], np.diff(edges)
    ranks = _standardize_values(starts + counts / 2, counts)
    scaled = _standardize_values(RANK_WEIGHT * ranks + (1 - RANK_WEIGHT) * z_scores[starts], counts)
    distinct = values[starts]
    if subjects is not None:
        pairs = np.searchsorted(distinct, column[observed_mask]) << 32 | subjects[observed_mask]
        counts = np.bincount(np.unique(pairs) >> 32)
    knots = _replace_rare_knots(distinct, counts, _select_knots(starts, len(values), max_knots))
    # `np.interp` overflows for huge and for subnormal values.
    right = np.searchsorted(distinct, knots).clip(1, len(distinct) - 1)
    low, high = distinct[right - 1] / 2, distinct[right] / 2
    fractions = ((knots / 2 - low) / np.maximum(high - low, MIN_UNIT)).clip(0, 1)
    knot_values = scaled[right - 1] + fractions * (scaled[right] - scaled[right - 1])
    return knots, knot_values, np.arange(len(knots)) + 1


def _replace_rare_knots(distinct: Doubles, subject_counts: Indices, indices: Indices) -> Doubles:
    """Return the knots at `indices`. One that few subjects share becomes a mean of such values."""
    rare_mask = subject_counts < MIN_SUBJECTS
    rare_counts = subject_counts * rare_mask
    knots, rare_values = distinct[indices[~rare_mask[indices]]], distinct.repeat(rare_counts)
    if block_count := len(rare_values) // MIN_SUBJECTS:
        blocks = np.arange(len(rare_values)) * block_count // len(rare_values)
        means = np.bincount(blocks, rare_values / np.bincount(blocks)[blocks])
        positions = (np.cumsum(rare_counts) - rare_counts)[indices[rare_mask[indices]]]
        knots = np.unique(np.append(knots, means[blocks[positions]].clip(*distinct[[0, -1]])))
    if len(knots) > 1:
        return knots
    # A tiny or nearly constant column keeps its order, between two round numbers.
    half_range = max(distinct[-1] / 2 - distinct[0] / 2, MIN_UNIT)
    step = 2 ** np.floor(np.log2(half_range))
    steps = np.array([np.ceil(distinct[0] / step), np.floor(distinct[-1] / step)])
    return steps * step if steps[0] < steps[1] else distinct[[0, -1]]


def _standardize_values(values: Doubles, counts: Indices) -> Doubles:
    centered: Doubles = values - values @ counts / counts.sum()
    return centered / float(np.sqrt(centered**2 @ counts / counts.sum()))


def _select_knots(starts: Indices, row_count: int, max_knots: int) -> Indices:
    """Select distinct values: evenly by row and by value rank, and more densely in the tails."""
    distinct_count = len(starts)
    if distinct_count <= max_knots:
        return np.arange(distinct_count)
    quantiles = (starts / row_count + np.arange(distinct_count) / distinct_count) / 2
    buckets = np.floor(np.arccos(1 - 2 * quantiles / quantiles[-1]) / np.pi * (max_knots - 3))
    knot_mask = np.concatenate([[True], buckets[1:] != buckets[:-1]])
    knot_mask[[1, -2]] = True  # so that an extreme outlier does not compress the other values
    return np.flatnonzero(knot_mask)
