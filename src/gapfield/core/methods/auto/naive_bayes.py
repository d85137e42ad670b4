"""Naive Bayes on the feature values, and on the pattern of missing values."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from gapfield.core.arrays import Doubles, Indices, Ints, Singles
from gapfield.core.kernels import simd
from gapfield.core.kernels.compiler import inlined, kernel, to_unsigned
from gapfield.core.kernels.simd import REGISTER_WIDTH
from gapfield.core.methods.auto.binning import BinnedRows, compute_starts
from gapfield.core.validation.significance import compute_pearson_terms

MAX_TABLE_CELLS = 1_000_000
"""Bounds groups x classes, and so the memory of a fit and the size of a model."""
SIGNIFICANT_Z_SCORE = 3.0


class NaiveBayes(NamedTuple):
    starts: Ints
    """The offset of each feature's bins in `groups`."""
    groups: Ints
    """The row of `evidence` for each bin. Adjacent bins of a numeric feature share one."""
    evidence: Singles
    """Groups x classes: log likelihood ratios."""


@inlined
def score_naive_bayes(model: NaiveBayes, bins: Ints, scores: Singles) -> None:
    """Write each row's summed evidence for each class."""
    starts, groups, evidence = model
    (row_count, class_count), sums = scores.shape, np.empty(REGISTER_WIDTH, np.float32)
    for first_label in range(0, class_count, REGISTER_WIDTH):
        lane_count = class_count - first_label
        for row in range(row_count):
            total = simd.broadcast(0, REGISTER_WIDTH)
            for feature, start in enumerate(starts):
                group = groups[to_unsigned(start + bins[row, to_unsigned(feature)])]
                total += simd.load_partial(evidence, group * class_count + first_label, lane_count)
            simd.store(sums, 0, total)
            for lane in range(min(REGISTER_WIDTH, lane_count)):
                scores[row, to_unsigned(first_label + lane)] = sums[lane]


@dataclass(frozen=True)
class ContingencyTables:
    """One contingency table per feature, stacked."""

    counts: Doubles
    """Groups x classes."""
    features: Indices
    """The feature of each group, in ascending order."""

    @cached_property
    def group_totals(self) -> Doubles:
        return np.asarray(self.counts.sum(axis=1))

    @cached_property
    def class_totals(self) -> Doubles:
        """Features x classes."""
        return np.add.reduceat(self.counts, self.starts)

    @cached_property
    def starts(self) -> Indices:
        return np.flatnonzero(np.diff(self.features, prepend=-1))

    @cached_property
    def class_dof(self) -> Indices:
        """Each feature's degrees of freedom along the class axis."""
        return np.asarray(np.count_nonzero(self.class_totals, axis=1) - 1).clip(0)

    def compute_chi_squared(self) -> tuple[Doubles, Doubles]:
        """Return each feature's Pearson statistic and degrees of freedom."""
        shares = self.class_totals / np.maximum(self.class_totals.sum(axis=1, keepdims=True), 1)
        expected = np.maximum(self.group_totals[:, None] * shares[self.features], 1e-9)
        terms = compute_pearson_terms(self.counts, expected).sum(axis=1)
        group_counts = np.add.reduceat(self.group_totals > 0, self.starts, dtype=np.float64)
        return np.add.reduceat(terms, self.starts), (group_counts - 1) * self.class_dof


def _compute_relevance(chi_squared: Doubles, dof: Doubles | Indices) -> Doubles:
    """Convert chi-squared to log odds, with the fraction of significant features as the prior."""
    z_scores = (chi_squared - dof) / np.sqrt(2 * np.abs(dof) + 1)
    significant_count = np.count_nonzero(z_scores > SIGNIFICANT_Z_SCORE)
    prior_odds = (significant_count + 1) / (len(z_scores) - significant_count + 1)
    log_odds: Doubles = 1.5 * z_scores - 1 + np.log(prior_odds)
    return log_odds


def to_probability(log_odds: Doubles) -> Doubles:
    """The logistic function, without overflow."""
    return np.exp(-np.logaddexp(0.0, -log_odds), dtype=np.float64)


def fit_naive_bayes(rows: BinnedRows) -> tuple[NaiveBayes, NaiveBayes, Doubles]:
    """Return the value model, the missingness model, and each feature's log odds of relevance."""
    starts, groups, features = _group_bins(rows)
    counts, missing_groups = np.zeros((len(features), rows.space.class_count)), groups[starts]
    _count_groups(rows.cells.bins, starts, groups, rows.labels, rows.weights, counts)

    value_groups = np.delete(np.arange(len(features)), missing_groups)
    value_tables = ContingencyTables(counts[value_groups], features[value_groups])
    value_evidence = np.zeros(counts.shape, np.float32)
    value_evidence[value_groups] = _fit_value_evidence(value_tables)
    presence_groups = 2 * features[groups] + (groups != missing_groups[features[groups]])
    presence_evidence = _fit_presence_evidence(counts[missing_groups], rows).astype(np.float32)
    return (
        NaiveBayes(starts, groups, value_evidence),
        NaiveBayes(starts, presence_groups.astype(np.int32), presence_evidence),
        _compute_relevance(*ContingencyTables(counts, features).compute_chi_squared()),
    )


@kernel
def _count_groups(
    bins: Ints, starts: Ints, groups: Ints, labels: Ints, weights: Singles, counts: Doubles
) -> None:
    for row, label in enumerate(labels):
        for feature, start in enumerate(starts):
            counts[groups[start + bins[row, feature]], label] += weights[row]


def _group_bins(rows: BinnedRows) -> tuple[Ints, Ints, Indices]:
    """Return the offset of each feature's bins, each bin's group, and each group's feature.

    A feature's first group is its missing bin. Adjacent numeric bins share a group, and so do the
    categories beyond the size limit.
    """
    bin_counts, space, starts = rows.bin_counts, rows.space, compute_starts(rows.bin_counts)
    features = np.repeat(np.arange(len(bin_counts)), bin_counts)
    bins = np.arange(len(features)) - starts[features]
    max_groups = max(MAX_TABLE_CELLS // (space.class_count * space.feature_count), 3)
    numeric_group_count = min(int(np.cbrt(len(rows))) + 2, max_groups)
    numeric_bins = (bins - 1) * numeric_group_count // (bin_counts[features] - 1)
    coarse_bins = np.where(
        space.categorical_mask[features], np.minimum(bins, max_groups), numeric_bins
    )
    start_mask = (bins == 0) | (np.diff(coarse_bins, prepend=0) != 0)
    return starts, np.cumsum(start_mask, dtype=np.int32) - 1, features[start_mask]


def _fit_presence_evidence(missing_counts: Doubles, rows: BinnedRows) -> Doubles:
    """Return two rows of evidence per feature: for a missing value, then for an observed one."""
    observed_counts = np.maximum(rows.class_weights - missing_counts, 0)
    counts = np.hstack([missing_counts, observed_counts]).reshape(-1, rows.space.class_count)
    tables = ContingencyTables(counts, np.arange(len(missing_counts)).repeat(2))
    weights = to_probability(_compute_relevance(*tables.compute_chi_squared()))
    # A feature that was never missing in training gives no evidence when it is missing.
    return _fit_group_evidence(tables) * (weights * missing_counts.any(axis=1)).repeat(2)[:, None]


def _fit_value_evidence(tables: ContingencyTables) -> Doubles:
    """A linear fit needs less data, so per-group evidence is used only where that fit is poor."""
    linear, explained = _fit_linear_evidence(tables)
    chi_squared, dof = tables.compute_chi_squared()
    weights = to_probability(_compute_relevance(chi_squared - explained, dof - tables.class_dof))
    return linear + weights[tables.features][:, None] * (_fit_group_evidence(tables) - linear)


def _fit_group_evidence(tables: ContingencyTables) -> Doubles:
    """log P(group | class) / P(group), smoothed with one pseudo-row per class and group."""
    group_counts = np.bincount(tables.features)[tables.features, None]
    class_totals = tables.class_totals[tables.features]
    feature_totals = class_totals.sum(axis=1, keepdims=True)
    marginals = (tables.group_totals[:, None] + 0.5) / (feature_totals + group_counts / 2)
    ratios: Doubles = (tables.counts / marginals + group_counts) / (class_totals + group_counts)
    return np.log(ratios)


def _fit_linear_evidence(tables: ContingencyTables) -> tuple[Doubles, Doubles]:
    """Return Gaussian evidence in each group's rank, and the chi-squared that it explains.

    Class means are shrunk by their between-class variance: the feature's own if it is significant,
    and otherwise the pooled variance of all weak features, which may be informative together.
    """
    features, group_totals = tables.features, tables.group_totals
    totals = tables.class_totals.sum(axis=1)
    row_counts = np.maximum(totals, 1)
    midpoints = np.cumsum(group_totals) - group_totals / 2 - (np.cumsum(totals) - totals)[features]
    ranks = midpoints / row_counts[features] - 0.5
    ranks /= np.sqrt(np.bincount(features, group_totals * ranks**2) / row_counts + 1e-12)[features]
    sums = np.add.reduceat(tables.counts * ranks[:, None], tables.starts)
    explained = (sums**2 / np.maximum(tables.class_totals, 1)).sum(axis=1)
    excess = explained - tables.class_dof
    weights = to_probability(_compute_relevance(explained, tables.class_dof))
    pooled_variance = (1 - weights) @ excess / ((1 - weights) @ row_counts + 1)
    variances = np.maximum(weights * excess / row_counts + (1 - weights) * pooled_variance, 1e-9)
    means = (sums / (tables.class_totals + 1 / variances[:, None]))[features]
    return means * (ranks[:, None] - means / 2), explained
