"""Chi-squared statistics and their critical values."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

_Doubles = NDArray[np.float64]
_BIN_COUNT = 12


def compute_critical_value(degrees_of_freedom: int, z_score: float, offset: float = 0) -> float:
    """Return the chi-squared mean plus `z_score` standard deviations plus `offset`.

    `offset` compensates for the skew of the distribution at few degrees of freedom.
    """
    return degrees_of_freedom + z_score * math.sqrt(2 * degrees_of_freedom) + offset


def compute_chi_squared(mask: NDArray[np.bool_], labels: NDArray[np.int64]) -> tuple[float, int]:
    """Return Pearson's statistic of `mask` against `labels`, and its degrees of freedom.

    `mask` must hold both values, and `labels` every code from 0 to their maximum.
    """
    class_counts, rate = np.bincount(labels), mask.mean()
    deviations = (np.bincount(labels, mask) - rate * class_counts) ** 2 / class_counts
    # An exact sum does not depend on the order of the classes.
    return math.fsum(deviations / (rate * (1 - rate))), len(class_counts) - 1


def has_informative_missingness(missing_mask: NDArray[np.bool_], labels: NDArray[Any]) -> bool:
    """Return whether being missing depends on the class, at p < 0.001."""
    if missing_mask.all() or not missing_mask.any():
        return False
    codes = np.unique(labels, return_inverse=True)[1]
    statistic, degrees_of_freedom = compute_chi_squared(missing_mask, codes)
    return statistic > compute_critical_value(degrees_of_freedom, 4, offset=4)


def is_associated(values: _Doubles, labels: NDArray[np.int32], z_score: float = 3) -> bool:
    """Test the quantile bins of `values` against the class. Skips NaNs and negative labels."""
    mask = ~np.isnan(values) & (labels >= 0)
    if not mask.any():
        return False
    edges = np.unique(np.quantile(values[mask], np.linspace(0, 1, _BIN_COUNT + 1)))
    bins, class_count = np.searchsorted(edges, values[mask]), labels.max() + 1
    counts = np.bincount(bins * class_count + labels[mask], minlength=len(edges) * class_count)
    observed = counts.reshape(-1, class_count).astype(np.float64)
    expected = np.outer(observed.sum(axis=1), observed.sum(axis=0)) / observed.sum()
    degrees_of_freedom = int((observed.any(axis=0).sum() - 1) * (observed.any(axis=1).sum() - 1))
    statistic = compute_pearson_terms(observed, expected).sum()
    return bool(statistic > compute_critical_value(degrees_of_freedom, z_score, offset=1))


def compute_pearson_terms(observed: _Doubles, expected: _Doubles) -> _Doubles:
    """Return each contingency cell's term of Pearson's statistic."""
    terms: _Doubles = (observed - expected) ** 2 / expected.clip(1e-9)
    return terms


def compute_log_likelihood_ratio(rates: _Doubles, sample_sizes: _Doubles) -> _Doubles:
    """Return half the G statistic of two binomial samples, the rows of `rates`, for each column."""
    pooled = (rates * sample_sizes).sum(axis=0) / sample_sizes.sum()
    observed, expected = np.array([rates, 1 - rates]), np.array([[pooled], [1 - pooled]])
    terms = sample_sizes * observed * np.log(observed.clip(1e-300) / expected.clip(1e-300))
    ratios: _Doubles = terms.sum(axis=(0, 1))
    return ratios
