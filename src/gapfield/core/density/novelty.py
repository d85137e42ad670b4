"""Converts a record's surprise to its rank among held-out records with as many features."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from gapfield.core.arrays import Arrays, Doubles, Indices, Singles, validate_array
from gapfield.core.density.mixture import Mixture
from gapfield.core.errors import DamagedModelError

QUANTILE_COUNT = 201
GEOMETRIC_COUNTS = 5
MIN_ROW_SHARE = 0.25
"""The largest calibrated count is one that this share of the held-out rows reach."""
DECIMALS = 4


@dataclass(frozen=True)
class NoveltyCalibration:
    counts: Indices
    """Ascending numbers of observed features."""
    quantiles: Doubles
    """Counts x `QUANTILE_COUNT`: the surprise of held-out rows that keep that many features."""

    @classmethod
    def fit(cls, folds: Sequence[tuple[Mixture, Singles, Doubles]]) -> Self:
        """Each fold has a mixture, and the scores and weights of rows that it was not fitted to."""
        observed_counts = [np.isfinite(scores).sum(axis=1) for _, scores, _ in folds]
        all_counts = np.concatenate([[0], *observed_counts])
        if not all_counts.any():
            return cls(np.ones(1, np.int64), np.full((1, QUANTILE_COUNT), 1e6))
        max_count = np.quantile(all_counts[all_counts > 0], 1 - MIN_ROW_SHARE, method="lower")
        steps = [*np.geomspace(1, max_count, GEOMETRIC_COUNTS), 0.75 * max_count]
        counts = np.unique(np.rint(steps).astype(np.int64))
        rng, results = np.random.default_rng(0), []
        for (mixture, scores, weights), row_counts in zip(folds, observed_counts, strict=True):
            ranks = (rng.random(scores.shape) + np.isnan(scores)).argsort(axis=1).argsort(axis=1)
            levels, rows = np.nonzero(counts[:, None] <= row_counts)
            queries = np.where(ranks[rows] < counts[levels, None], scores[rows], np.float32("nan"))
            results.append(np.stack([levels, mixture.compute_surprise(queries), weights[rows]]))
        table = np.hstack(results)
        table = table[:, np.argsort(table[1], kind="stable")]
        blocks = (table[1:, table[0] == level] for level in range(len(counts)))
        return cls(counts, np.array([_compute_quantiles(*block) for block in blocks]))

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> Self:
        counts = validate_array(arrays, "novelty.counts", np.int64, (None,), bounds=(1, 2**31))
        shape = (len(counts), QUANTILE_COUNT)
        quantiles = validate_array(
            arrays, "novelty.quantiles", np.float64, shape, bounds=(-1e9, 1e9)
        )
        if not len(counts) or (np.diff(counts) <= 0).any() or (np.diff(quantiles) < 0).any():
            raise DamagedModelError("The arrays 'novelty.*' are empty or not in ascending order.")
        return cls(counts, quantiles)

    @property
    def arrays(self) -> Arrays:
        return {"novelty.counts": self.counts, "novelty.quantiles": self.quantiles}

    def compute_novelty(self, surprise: Doubles, observed_counts: Indices) -> Doubles:
        """Return the share of held-out rows with less surprise. It is 0 without any feature."""
        novelty, shares = np.zeros(len(surprise)), np.linspace(0, 1, QUANTILE_COUNT)
        for count in np.unique(observed_counts[observed_counts > 0]).tolist():
            weights = [np.interp(count, self.counts, row) for row in np.eye(len(self.counts))]
            # Surprise is a sum over features, which extends the table beyond its last count.
            quantiles = weights @ self.quantiles * max(count / self.counts[-1], 1)
            mask = observed_counts == count
            # Rounding errors must not lift a record above the rows that tie with it.
            novelty[mask] = np.interp(surprise[mask] - 1e-9, quantiles, shares)
        return novelty.round(DECIMALS)


def _compute_quantiles(values: Doubles, weights: Doubles) -> Doubles:
    """Interpolate the sorted `values`. A new row exceeds the k-th of n with chance 1 - k/(n+1)."""
    weights = weights / weights.mean()
    positions = (np.cumsum(weights) + (1 - weights) / 2) / (len(values) + 1)
    quantiles: Doubles = np.interp(np.linspace(0, 1, QUANTILE_COUNT), positions, values)
    return np.maximum.accumulate(quantiles)
