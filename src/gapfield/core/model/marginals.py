"""Each feature's distribution, as quantiles that are no single subject's cell.

A number's *score* is the standard normal quantile of its rank. Scores make features comparable,
and are unaffected by skew and outliers. A category's score is its code.
"""

from dataclasses import dataclass
from functools import cached_property
from statistics import NormalDist
from typing import Self

import numpy as np

from gapfield.core.arrays import Bools, Doubles, Indices, Singles
from gapfield.core.samples import Samples
from gapfield.core.table.disclosure import MIN_SUBJECTS, count_subjects

QUANTILE_COUNT = 96
"""An odd multiple of the background's size, so that its quantiles are among these."""
PROBABILITIES = (np.arange(QUANTILE_COUNT) + 0.5) / QUANTILE_COUNT
QUANTILE_SCORES = np.array([NormalDist().inv_cdf(p) for p in PROBABILITIES.tolist()])
MAX_SCORE = 8.0
MAX_KNOT_SCORE = 50.0
MAX_VALUE = 1e300


@dataclass(frozen=True)
class Marginals:
    quantiles: Doubles
    """Features x `QUANTILE_COUNT`, ascending. NaN if too few subjects have the feature."""
    categorical_mask: Bools

    @classmethod
    def fit(cls, samples: Samples, subjects: Indices) -> Self:
        mask, weights = samples.space.categorical_mask, samples.row_weights
        columns = np.ascontiguousarray(samples.values.T).clip(-MAX_VALUE, MAX_VALUE)
        quantiles = [
            _compute_quantiles(column, weights, subjects, is_categorical)
            for column, is_categorical in zip(columns, mask.tolist(), strict=True)
        ]
        return cls(np.array(quantiles), mask)

    @cached_property
    def knots(self) -> list[tuple[Doubles, Doubles]]:
        """Each feature's distinct quantiles and their scores, extended linearly to `MAX_SCORE`."""
        return [_build_knots(quantiles) for quantiles in self.quantiles]

    def compute_scores(self, values: Doubles) -> Singles:
        """Convert rows x features to scores. A missing value stays NaN."""
        scores = np.empty(values.shape[::-1], np.float32)
        for index, column in enumerate(values.T):
            is_code = self.categorical_mask[index]
            scores[index] = column if is_code else np.interp(column, *self.knots[index])
        # The slope between two subnormal knots overflows.
        numeric_mask = ~self.categorical_mask[:, None]
        np.clip(scores, -MAX_KNOT_SCORE, MAX_KNOT_SCORE, out=scores, where=numeric_mask)
        scores[np.isnan(self.quantiles[:, 0])] = np.nan
        return np.where(np.isnan(values), np.float32(np.nan), scores.T)

    def compute_values(self, scores: Doubles | Singles, feature_indices: Indices) -> Doubles:
        """Convert scores, whose last axis is `feature_indices`, to the nearest quantiles."""
        boundaries = (QUANTILE_SCORES[1:] + QUANTILE_SCORES[:-1]) / 2
        values = self.quantiles[feature_indices, np.searchsorted(boundaries, scores)]
        return np.where(self.categorical_mask[feature_indices] | np.isnan(scores), scores, values)


def sample_systematically(weights: Doubles, count: int) -> Indices:
    """Return `count` indices at equal steps of cumulative weight. An index may repeat."""
    cumulative = np.cumsum(weights)
    indices: Indices = np.searchsorted(
        cumulative, (np.arange(count) + 0.5) / count * cumulative[-1]
    )
    return indices


def _compute_quantiles(
    column: Doubles, weights: Doubles, subjects: Indices, is_categorical: bool
) -> Doubles:
    """Replace each quantile that too few subjects share by the mean of the values around it."""
    order = np.argsort(column)[: np.count_nonzero(~np.isnan(column))]
    values, subjects = column[order], subjects[order]
    if count_subjects(subjects) < MIN_SUBJECTS:
        return np.full(QUANTILE_COUNT, np.nan)
    indices = sample_systematically(weights[order], QUANTILE_COUNT)
    quantiles = values[indices]
    if is_categorical:
        return quantiles
    # A subject counts once for each of its distinct values.
    ranks = np.cumsum(np.append(False, values[1:] != values[:-1]))
    first_indices = np.sort(np.unique(ranks << 32 | subjects, return_index=True)[1])
    common_mask = np.bincount(ranks[first_indices])[ranks[indices]] >= MIN_SUBJECTS
    distinct = values[first_indices]
    # Disjoint windows, because the difference of two overlapping means would be one value.
    window_count = len(distinct) // MIN_SUBJECTS
    starts = np.arange(window_count) * len(distinct) // window_count
    trimmed = distinct.clip(distinct[1], distinct[-2])  # An outlier would dominate its mean.
    means = np.add.reduceat(trimmed, starts) / np.diff(starts, append=len(distinct))
    windows = np.searchsorted(starts, np.searchsorted(distinct, quantiles), "right") - 1
    return np.sort(np.where(common_mask, quantiles, means[windows]))


def _build_knots(quantiles: Doubles) -> tuple[Doubles, Doubles]:
    values, starts, counts = np.unique(quantiles, return_index=True, return_counts=True)
    scores = np.add.reduceat(QUANTILE_SCORES, starts) / counts
    if len(values) == 1:
        return np.nan_to_num(values), np.zeros(1)
    slope = (values[-1] - values[0]) / (scores[-1] - scores[0])
    low, high = values[[0, -1]] + slope * ([-MAX_SCORE, MAX_SCORE] - scores[[0, -1]])
    return np.r_[low, values, high], np.r_[-MAX_SCORE, scores, MAX_SCORE]
