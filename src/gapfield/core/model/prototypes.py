"""A summary of the training table, which explanations use instead of its rows.

The rows of each class are bisected repeatedly along their principal direction, while both halves
have `MIN_SUBJECTS` subjects. A prototype is one part's statistics, and takes its rows' charge.
"""

from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple, Self

import numpy as np

from gapfield.core.arrays import Arrays, Bools, Doubles, Indices, Singles, validate_array
from gapfield.core.errors import DamagedModelError
from gapfield.core.model.marginals import (
    MAX_SCORE,
    MAX_VALUE,
    QUANTILE_COUNT,
    Marginals,
)
from gapfield.core.samples import FeatureSpace, Samples
from gapfield.core.table.disclosure import MIN_SUBJECTS, get_subjects

MAX_PROTOTYPES, MAX_PROTOTYPE_CELLS = 1_024, 250_000
MIN_SAMPLE_ROWS, MAX_SAMPLE_ROWS, MAX_SAMPLE_CELLS = 1_024, 10_240, 500_000
RESOLUTION = 1 / 16
"""Statistics are rounded to this, so that no difference of two of them isolates a row."""
POWER_ITERATIONS = 2
DRAW_OFFSETS = np.array([-1.4, -0.53, 0, 0.53, 1.4]) / 0.9468
"""The means of a standard normal's quintiles, rescaled to unit variance."""


@dataclass(frozen=True)
class Prototypes:
    """The matrices have a row for each prototype, and except `class_shares` a column per feature.

    A cell that too few of a prototype's subjects have describes the smallest enclosing part with
    enough of them. It is NaN if even the whole table has too few.
    """

    marginals: Marginals
    scores: Singles
    """A number's mean score (see `Marginals`), or the most frequent category's code."""
    spreads: Singles
    """The standard deviation of the scores, or the share of the other categories."""
    observed_shares: Singles
    class_shares: Singles
    """All 0 for a prototype of unlabeled rows."""
    charges: Doubles
    """The total weight of each prototype's rows. They sum to the table's row count."""

    @classmethod
    def fit(cls, samples: Samples) -> Self:
        sample = _subsample_rows(samples)
        subjects = get_subjects(sample.groups, len(sample))
        marginals = Marginals.fit(sample, subjects)
        scores = marginals.compute_scores(sample.values)
        parts, statistics = _partition_rows(sample, scores, subjects)
        weights, class_count = sample.row_weights, sample.space.class_count
        charges = np.bincount(parts, weights)
        flat_indices = (parts * class_count + sample.labels)[sample.labeled_mask]
        totals = np.bincount(flat_indices, weights[sample.labeled_mask], len(charges) * class_count)
        centers, spreads, observed_shares = (
            (np.round(array / RESOLUTION) * RESOLUTION).astype(np.float32) for array in statistics
        )
        class_shares = (totals.reshape(-1, class_count) / charges[:, None]).astype(np.float32)
        charges = (charges * len(samples) / charges.sum()).astype(np.float64)
        return cls(marginals, centers, spreads, observed_shares, class_shares, charges)

    @classmethod
    def from_arrays(cls, space: FeatureSpace, arrays: Arrays) -> Self:
        read = partial(validate_array, arrays)
        charges = read("prototypes.charges", np.float64, (None,), bounds=(0, 1e15))
        if not charges.any():
            raise DamagedModelError("The array 'prototypes.charges' has no positive value.")
        shape, class_shape = (len(charges), space.feature_count), (len(charges), space.class_count)
        quantiles = read(
            "prototypes.quantiles",
            np.float64,
            (space.feature_count, QUANTILE_COUNT),
            bounds=(-2 * MAX_VALUE, 2 * MAX_VALUE),
            allow_nan=True,
        )
        scores = read("prototypes.scores", np.float32, shape, allow_nan=True)
        mask = space.categorical_mask
        codes = np.nan_to_num(np.vstack([scores[:, mask], quantiles[mask].T]))
        if ((codes < 0) | (codes >= space.category_counts[mask])).any():
            raise DamagedModelError("The prototypes contain an unknown category code.")
        return cls(
            Marginals(quantiles, mask),
            scores,
            read("prototypes.spreads", np.float32, shape, bounds=(0, 2 * MAX_SCORE)),
            read("prototypes.observed_shares", np.float32, shape, bounds=(0, 1)),
            read("prototypes.class_shares", np.float32, class_shape, bounds=(0, 1)),
            charges,
        )

    @property
    def arrays(self) -> Arrays:
        return {
            "prototypes.quantiles": self.marginals.quantiles,
            "prototypes.scores": self.scores,
            "prototypes.spreads": self.spreads,
            "prototypes.observed_shares": self.observed_shares,
            "prototypes.class_shares": self.class_shares,
            "prototypes.charges": self.charges,
        }

    @cached_property
    def values(self) -> Doubles:
        """The prototypes in the features' own units."""
        return self.marginals.compute_values(self.scores, np.arange(self.scores.shape[1]))

    def expand_scores(self, indices: Indices, feature_indices: Indices) -> Singles:
        """Return offsets x prototypes x features: equally likely scores that have the spread."""
        cells = np.ix_(indices, feature_indices)
        centers, spreads = self.scores[cells], self.spreads[cells]
        offsets = DRAW_OFFSETS.astype(np.float32)[:, None, None]
        scores: Singles = centers + offsets * spreads
        if (mask := self.marginals.categorical_mask[feature_indices]).any():
            # The categories other than the most frequent follow the table's distribution.
            uniform = np.random.default_rng(0).random((2, len(offsets), len(indices), 1))
            ranks = (uniform[0] * QUANTILE_COUNT).astype(np.int64)
            others = self.marginals.quantiles[feature_indices[mask], ranks]
            scores[..., mask] = np.where(uniform[1] < spreads[:, mask], others, centers[:, mask])
        return scores


class _Statistics(NamedTuple):
    centers: Singles
    spreads: Singles
    observed_shares: Singles


def _subsample_rows(samples: Samples) -> Samples:
    """Bound the work. Small classes keep a larger share of their rows, with smaller weights."""
    max_rows = MAX_SAMPLE_CELLS // samples.space.feature_count
    max_rows = min(max(max_rows, MIN_SAMPLE_ROWS), MAX_SAMPLE_ROWS)
    if len(samples) <= max_rows:
        return samples
    counts = np.bincount(samples.labels + 1)
    quotas = max_rows * (0.8 * counts / len(samples) + 0.2 / np.count_nonzero(counts))
    rates = np.minimum(quotas / counts.clip(1), 1)[samples.labels + 1]
    indices = np.flatnonzero(np.random.default_rng(0).random(len(samples)) < rates)
    sample = samples.take(indices)
    weights = sample.row_weights / rates[indices]
    return Samples(sample.values, sample.labels, sample.space, weights, sample.groups)


def _partition_rows(
    samples: Samples, scores: Singles, subjects: Indices
) -> tuple[Indices, _Statistics]:
    """Return each row's part, and the statistics of the parts."""
    mask, rng = samples.space.categorical_mask, np.random.default_rng(0)
    max_parts = min(MAX_PROTOTYPES, max(MAX_PROTOTYPE_CELLS // len(mask), 16))
    parts = np.zeros(len(samples), np.int64)
    empty = np.full((1, len(mask)), np.nan, np.float32)
    statistics = _summarize_parts(scores, mask, subjects, parts, empty, np.nan_to_num(empty))
    children = _split_classes(samples, subjects, max_parts)
    while True:
        parents = np.zeros(children.max() + 1, np.int64)
        parents[children] = parts
        inherited = statistics.centers[parents], statistics.spreads[parents]
        parts, statistics = children, _summarize_parts(scores, mask, subjects, children, *inherited)
        # A category becomes a random sign, drawn again at each level.
        signs = rng.choice(np.array([-1, 1], np.float32), 1_021)
        points = np.nan_to_num(scores - statistics.centers[parts])
        points[:, mask] = signs[np.nan_to_num(scores[:, mask]).astype(np.int64) % len(signs)]
        children = _bisect_parts(points, subjects, parts, 2 * len(parts) / max_parts, rng)
        if children.max() == parts.max():
            return parts, statistics


def _split_classes(samples: Samples, subjects: Indices, max_parts: int) -> Indices:
    """Give each class a part. Small classes share one, with as many others as it needs."""
    labels = np.unique(samples.labels, return_inverse=True)[1]
    counts = _count_part_subjects(labels, subjects)
    order = np.argsort(counts, kind="stable")
    pooled_count = max(int(np.count_nonzero(counts < MIN_SUBJECTS)), len(counts) - max_parts)
    while 0 < pooled_count < len(counts):
        if len(np.unique(subjects[np.isin(labels, order[:pooled_count])])) >= MIN_SUBJECTS:
            break
        pooled_count += 1
    parts: Indices = (order.argsort()[labels] - max(pooled_count - 1, 0)).clip(0)
    return parts


def _count_part_subjects(parts: Indices, subjects: Indices, part_count: int = 0) -> Indices:
    return np.bincount(np.unique(parts << 32 | subjects) >> 32, minlength=part_count)


def _bisect_parts(
    points: Singles, subjects: Indices, parts: Indices, min_rows: float, rng: np.random.Generator
) -> Indices:
    """Split each part of at least `min_rows` rows at the median of its principal component."""
    order, sizes = np.argsort(parts, kind="stable"), np.bincount(parts)
    points, sorted_parts, starts = points[order], parts[order], np.cumsum(sizes) - sizes
    points -= (np.add.reduceat(points, starts) / sizes[:, None].astype(np.float32))[sorted_parts]
    projections = rng.standard_normal(len(points), np.float32)
    for _ in range(POWER_ITERATIONS):
        directions = np.add.reduceat(points * projections[:, None], starts)
        directions /= np.abs(directions).max(axis=1, keepdims=True) + np.float32(1e-12)
        projections = (points * directions[sorted_parts]).sum(axis=1)
    ranks = np.empty(len(parts), np.int64)
    ranks[order[np.lexsort((projections, sorted_parts))]] = np.arange(len(parts))
    # A multiple of `MIN_SUBJECTS` on one side leaves the fewest rows over at the last level.
    lower_sizes = np.round(sizes // MIN_SUBJECTS / 2 + 0.1) * MIN_SUBJECTS
    halves = 2 * parts + (ranks >= (starts + lower_sizes)[parts])
    counts = _count_part_subjects(halves, subjects, 2 * len(sizes)).reshape(-1, 2)
    split_mask = (counts.min(axis=1) >= MIN_SUBJECTS) & (sizes >= min_rows)
    return np.unique(np.where(split_mask[parts], halves, 2 * parts), return_inverse=True)[1]


def _summarize_parts(
    scores: Singles,
    categorical_mask: Bools,
    subjects: Indices,
    parts: Indices,
    parent_centers: Singles,
    parent_spreads: Singles,
) -> _Statistics:
    order, sizes = np.lexsort((subjects, parts)), np.bincount(parts)
    scores, parts, starts = scores[order], parts[order], np.cumsum(sizes) - sizes
    observed_mask = ~np.isnan(scores)
    counts = subject_counts = np.add.reduceat(observed_mask, starts, dtype=np.float32)
    subject_starts = np.flatnonzero(np.diff(parts << 32 | subjects[order], prepend=-1))
    if len(subject_starts) < len(parts):
        subject_mask = np.logical_or.reduceat(observed_mask, subject_starts)
        part_starts = np.searchsorted(subject_starts, starts)
        subject_counts = np.add.reduceat(subject_mask, part_starts, dtype=np.float32)
    filled = np.where(observed_mask, scores, np.float32(0))
    centers = np.add.reduceat(filled, starts) / counts.clip(1)
    variances = np.add.reduceat(filled**2, starts) / counts.clip(1) - centers**2
    spreads = np.sqrt(variances.clip(0))
    if categorical_mask.any():
        modes, mode_counts = _find_modes(scores[:, categorical_mask], parts, starts)
        centers[:, categorical_mask] = modes
        spreads[:, categorical_mask] = 1 - mode_counts / counts[:, categorical_mask].clip(1)
    enough_mask = subject_counts >= MIN_SUBJECTS
    return _Statistics(
        np.where(enough_mask, centers, parent_centers),
        np.where(enough_mask, spreads, parent_spreads),
        (counts / sizes[:, None]).astype(np.float32),
    )


def _find_modes(codes: Singles, parts: Indices, starts: Indices) -> tuple[Indices, Indices]:
    """Return each part's most frequent code in each column, and its count. `parts` is sorted."""
    keys = np.sort(parts << 32 | np.nan_to_num(codes.T + 1).astype(np.int64, order="C"))
    positions, shifted_codes = np.arange(len(parts)), keys & 0xFFFFFFFF
    run_starts = np.maximum.accumulate(np.where(np.diff(keys, prepend=-1), positions, 0), axis=1)
    run_lengths = np.where(shifted_codes, positions - run_starts + 1, 0)
    best = np.maximum.reduceat(run_lengths << 32 | shifted_codes, starts, axis=1).T
    return (best & 0xFFFFFFFF) - 1, best >> 32
