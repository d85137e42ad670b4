"""Subjects with a counter: a column that rises by one from each row to the next, as age does.

The counter's histogram over independent rows has Poisson noise, within any stratum. A subject adds
one row to each of several adjacent bins, so the histogram is far smoother, and stays so within the
strata of the columns that are constant for a subject.
"""

import numpy as np

from gapfield.core.arrays import Doubles, Indices, Ints
from gapfield.core.samples import Samples
from gapfield.core.validation.related_rows.statistics import (
    MAX_SUBJECT_FRACTION,
    RankedColumns,
    factorize_ids,
)

MIN_COUNTER_VALUES = 12
MAX_DISTINCT_VALUES = 120
"""The maximum cardinality of a counter or a constant. A column above it is detected as a key."""
MAX_ROWS = 50_000
"""The search needs all rows. In a larger table, coarse constants identify no subject."""
MAX_SEARCHES = 4
MAX_BINS_PER_ROW = 40
MAX_STRATUM_COLUMNS = 10
MAX_ROUGHNESS = 0.6
MIN_Z_SCORE = 5.0
TARGET_RUN_FRACTION = 0.025
"""A run of this size may hold several subjects. That is harmless, whereas each further column
splits the subjects in which it changes."""
MAX_STEP = 2
"""A run continues over one missing row."""


def find_counter_runs(samples: Samples, columns: RankedColumns) -> Ints | None:
    """Return each row's subject: a run of consecutive counts, in a stratum of stable columns."""
    if len(samples) > MAX_ROWS:
        return None
    distinct_counts, remaining_searches = columns.distinct_counts, MAX_SEARCHES
    coarse_mask = (distinct_counts > 1) & (distinct_counts <= MAX_DISTINCT_VALUES)
    stepped_mask = coarse_mask & columns.consecutive_mask & ~columns.categorical_mask
    coarse, stepped = columns.feature_indices[coarse_mask], columns.feature_indices[stepped_mask]
    for index in stepped[distinct_counts[stepped_mask] >= MIN_COUNTER_VALUES]:
        rows = np.flatnonzero(~np.isnan(samples.values[:, index]))
        counter = samples.values[rows, index]
        counts = _encode_column(counter)
        if _compute_roughness(np.zeros_like(counts), counts) > MAX_ROUGHNESS:
            continue
        constants = [samples.values[rows, other] for other in coarse if other != index]
        # Another counter, such as the year, has a constant offset. Halving prevents an overflow.
        constants += [samples.values[rows, other] / 2 - counter / 2 for other in stepped]
        strata = _find_strata(counts, [_encode_column(column) for column in constants])
        if _has_subjects(strata, counts):
            groups = np.full(len(samples), -1)
            groups[rows] = _number_runs(strata, counts)
            return factorize_ids(groups, groups < 0)
        if not (remaining_searches := remaining_searches - 1):
            break
    return None


def _encode_column(column: Doubles) -> Indices:
    """Return dense ranks. A missing value gets the mode's, so that few subjects are split."""
    observed_mask = ~np.isnan(column)
    _, inverse = np.unique(column[observed_mask], return_inverse=True)
    codes = np.full(len(column), np.bincount(inverse, minlength=1).argmax())
    codes[observed_mask] = inverse
    return codes


def _find_strata(counts: Indices, candidates: list[Indices]) -> Indices:
    """Greedily split by the candidate that keeps the histograms smoothest."""
    strata = np.zeros_like(counts)
    candidates = [codes for codes in candidates if 0 < codes.max() < 2 * MAX_DISTINCT_VALUES]
    for _ in range(min(MAX_STRATUM_COLUMNS, len(candidates))):
        scores = [_compute_roughness(_split_strata(strata, codes), counts) for codes in candidates]
        if min(scores) > MAX_ROUGHNESS:
            break
        strata = _split_strata(strata, candidates.pop(int(np.argmin(scores))))
        if _compute_run_fraction(strata, counts) < TARGET_RUN_FRACTION:
            break
    return strata


def _split_strata(strata: Indices, codes: Indices) -> Indices:
    combined = strata * (codes.max() + 1) + codes
    ranks: Indices = (np.cumsum(np.bincount(combined) > 0) - 1)[combined]
    return ranks


def _compute_roughness(strata: Indices, counts: Indices) -> float:
    """Return the histograms' squared second differences, relative to those of Poisson noise."""
    height, width = strata.max() + 1, counts.max() + 1
    if height * width > MAX_BINS_PER_ROW * len(counts):
        return np.inf
    sizes = np.bincount(strata * width + counts, minlength=height * width).reshape(height, width)
    totals = sizes.sum(axis=0)
    variance = (totals[:-2] + 4 * totals[1:-1] + totals[2:]).sum()
    return float((np.diff(sizes, 2) ** 2).sum() / variance)


def _has_subjects(strata: Indices, counts: Indices) -> bool:
    """Whether the histograms are significantly smooth, and consist of short runs."""
    width = counts.max() + 1
    bin_strata, bin_counts = np.divmod(np.unique(strata * width + counts), width)
    # Over n occupied bins, the roughness of independent rows has a variance of about 4 / n.
    z_score = (1 - _compute_roughness(strata, counts)) * np.sqrt(len(bin_strata) / 4)
    starts = np.flatnonzero(np.diff(bin_strata, prepend=-1))
    spans = np.maximum.reduceat(bin_counts, starts) - bin_counts[starts]
    # A designed grid is smooth too, but each of its strata spans the counter's range.
    return bool(
        z_score > MIN_Z_SCORE
        and np.quantile(spans, 0.25) < width / 2
        and _compute_run_fraction(strata, counts) < MAX_SUBJECT_FRACTION
    )


def _number_runs(strata: Indices, counts: Indices) -> Indices:
    bins, inverse = np.unique(strata * (counts.max() + MAX_STEP + 1) + counts, return_inverse=True)
    runs: Indices = np.cumsum(np.diff(bins, prepend=bins[0]) > MAX_STEP)
    return runs[inverse]


def _compute_run_fraction(strata: Indices, counts: Indices) -> float:
    """Return the fraction of the rows that is in a random row's run."""
    sizes = np.bincount(_number_runs(strata, counts))
    return float(sizes @ sizes / len(counts) ** 2)
