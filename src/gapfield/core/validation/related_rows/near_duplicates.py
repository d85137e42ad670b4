"""Subjects whose rows are close but have no constant column: jittered copies, repeated visits.

Ward's method merges the rows, nearest first. Subjects cause a sudden increase in the merge cost,
at which the labels of merged rows also stop agreeing. In a table that is only clustered, both
change gradually.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import cycle
from typing import NamedTuple, Self

import numpy as np

from gapfield.core.arrays import Doubles, Indices, Ints
from gapfield.core.samples import Samples
from gapfield.core.validation.related_rows.duplicates import hash_rows
from gapfield.core.validation.related_rows.statistics import (
    MAX_LOW_CARDINALITY,
    MIN_SUBJECTS,
    RankedColumns,
    compute_feature_agreement,
    compute_residuals,
    encode_labels,
    estimate_cardinality,
)
from gapfield.core.validation.related_rows.ward import Merges, Metric

MAX_SCREENING_ROWS = 1_200
MAX_TEST_ROWS = 4_000
"""The test uses one neighborhood of the table, after a screening on a smaller one."""
MIN_MERGES = 15
MIN_AGREEMENT = 0.16
WINDOW_WIDTH = 0.55
"""Merges are compared in windows of this width, in the log odds of the merged fraction."""


def find_near_duplicates(samples: Samples, feature_indices: Indices) -> Ints | None:
    """Return each row's subject, if the labeled rows form compact clusters whose labels agree."""
    subsample = samples.take(np.arange(0, len(samples), len(samples) // MAX_SCREENING_ROWS + 1))
    distinct_counts = estimate_cardinality(subsample.values, len(subsample))
    feature_indices = feature_indices[distinct_counts[feature_indices] > 1]
    if len(feature_indices) < 2:
        return None
    if not (region := _Neighborhood.from_samples(samples, feature_indices, MAX_SCREENING_ROWS)):
        return None
    metric = Metric.fit(subsample, region.samples, feature_indices)
    if not region.has_label_agreement(metric):
        return None
    if len(samples) > MAX_SCREENING_ROWS:
        region = _Neighborhood.from_samples(samples, feature_indices, MAX_TEST_ROWS) or region
    merges = metric.create_clusters(region.samples).merge_nearest(np.inf, region.targets)
    if (max_cost := _find_max_cost(merges, region.columns)) is None:
        return None
    unique_indices, inverse = _find_unique_rows(samples.values, feature_indices)
    merges = metric.create_clusters(samples.take(unique_indices)).merge_nearest(max_cost)
    return merges.to_groups(len(unique_indices))[inverse]


@dataclass(frozen=True)
class _Neighborhood:
    """Distinct rows of one region. A random sample would rarely hold two rows of one subject."""

    samples: Samples
    columns: RankedColumns
    targets: Doubles
    """Rows x 2 x components: the residuals of the encoded labels, and the encoded labels."""

    @classmethod
    def from_samples(cls, samples: Samples, feature_indices: Indices, max_rows: int) -> Self | None:
        """Return `None` if the features are too few or too coarse to separate subjects."""
        indices, rng = np.flatnonzero(samples.labeled_mask), np.random.default_rng(0)
        counts = estimate_cardinality(samples.values)[feature_indices]
        for feature_index in cycle(rng.permutation(feature_indices[counts >= counts.max() / 8])):
            if len(indices) <= max_rows:
                break
            size, values = max(len(indices) // 2, max_rows), samples.values[indices, feature_index]
            order = indices[np.argpartition(values, (len(indices) - size, size))]
            # The half with more mixed labels is more informative.
            halves = (np.sort(order[:size]), np.sort(order[-size:]))
            indices = min(halves, key=lambda half: np.bincount(samples.labels[half]).max())
        unique_indices, _ = _find_unique_rows(samples.values[indices], feature_indices)
        region = samples.take(indices[unique_indices])
        columns = RankedColumns.from_samples(region, feature_indices)
        min_rows = max(2 * MIN_SUBJECTS, len(indices) / 2)
        if len(region) < min_rows or (columns.distinct_counts > 1).sum() < 2:
            return None
        targets = encode_labels(region.labels)
        residuals = compute_residuals(columns, targets)
        return cls(region, columns, np.stack([residuals, targets], axis=1))

    def has_label_agreement(self, metric: Metric) -> bool:
        """Whether nearest neighbors' labels agree more than an additive model explains."""
        nearest, costs = metric.create_clusters(self.samples).find_nearest()
        products = (self.targets[:, 0] * self.targets[nearest, 0]).sum(axis=1)[np.argsort(costs)]
        return bool(max(products.mean(), products[: len(products) // 4].mean()) > MIN_AGREEMENT / 2)


def _find_unique_rows(values: Doubles, feature_indices: Indices) -> tuple[Indices, Indices]:
    """Return the first index of each distinct row, and the inverse mapping."""
    hashes = hash_rows([values[:, index] for index in feature_indices])
    return np.unique(hashes, return_index=True, return_inverse=True)[1:]


class Cut(NamedTuple):
    """Statistics of the merges around one cut of the dendrogram.

    The thresholds were tuned on generated panel data and on public tables of independent rows.
    """

    merge_count: int
    cluster_count: int
    slopes: Doubles
    """Increase of the log cost in four windows: two before the cut, one across and one after."""
    inner_agreement: float
    """Of the residuals, in the merges before the cut."""
    last_agreement: float
    """Of the residuals, in only the last merges before the cut."""
    outer_agreement: float
    """Of the residuals, in the next merges after the cut."""
    z_score: float
    """Of `inner_agreement` - `outer_agreement`."""
    label_gain: float
    """The same difference for the encoded labels."""

    @property
    def slope_ratio(self) -> float:
        return float(self.slopes[2] / (self.slopes[1] + 0.05))

    @property
    def has_cost_jump(self) -> bool:
        has_agreement = self.last_agreement > max(self.inner_agreement / 3, MIN_AGREEMENT / 2)
        return bool(self.slope_ratio > 2.5 and self.slopes[2] > self.slopes[3] and has_agreement)

    @property
    def has_confirmed_jump(self) -> bool:
        """Close duplicates: the cost jumps, so weak evidence from the labels suffices."""
        inner, outer = self.inner_agreement, self.outer_agreement
        has_drop = outer < inner / 2 and self.z_score > 2.5 and self.label_gain > 0.1
        return self.has_cost_jump and has_drop and inner > MIN_AGREEMENT

    @property
    def has_large_jump(self) -> bool:
        """Duplicates of one class: the next merges join other classes' rows, which also agree."""
        is_large = self.slope_ratio > 3 and self.slopes[2] > 1
        return self.has_cost_jump and is_large and self.inner_agreement > 0.25

    @property
    def has_agreement_drop(self) -> bool:
        """Varying measurements: the cost rises gradually, so the labels need strong evidence."""
        inner, outer = self.inner_agreement, self.outer_agreement
        has_knee = self.slopes[2] > max(1.2 * (self.slopes[0] + 0.05), 0.75 * self.slopes[3])
        has_drop = self.last_agreement - outer > 0.09 and outer < 0.15 * inner
        is_significant = self.z_score > 4.5 and self.label_gain > 0.22
        is_strong = inner - outer > MIN_AGREEMENT and (inner > 0.24 or self.slope_ratio > 1.6)
        return all((has_knee, has_drop, is_significant, is_strong, self.cluster_count > 30))


def _generate_cuts(merges: Merges, row_count: int, min_clusters: int) -> Iterator[Cut]:
    log_costs, (residual_products, label_products) = np.log(merges.costs + 1e-12), merges.products.T
    offsets = WINDOW_WIDTH * np.array([0, -2.5, -1.5, -0.5, 0.5, 1.5])
    for log_odds in np.arange(-2.6, 5, WINDOW_WIDTH / 3):
        fractions = 1 / (1 + np.exp(-log_odds - offsets))
        count, *edges = (row_count * fractions).astype(int).tolist()
        if count >= MIN_MERGES and row_count - count >= min_clusters and edges[-1] < len(log_costs):
            inner, outer = residual_products[:count], residual_products[count : edges[-1]]
            inner_mean, outer_mean = float(inner.mean()), float(outer.mean())
            standard_error = np.sqrt(inner.var() / len(inner) + outer.var() / len(outer)) + 1e-9
            label_gain = label_products[:count].mean() - label_products[count : edges[-1]].mean()
            yield Cut(
                merge_count=count,
                cluster_count=row_count - count,
                slopes=np.diff(log_costs[edges]),
                inner_agreement=inner_mean,
                last_agreement=float(inner[max(0, 2 * count - row_count) :].mean()),
                outer_agreement=outer_mean,
                z_score=(inner_mean - outer_mean) / standard_error,
                label_gain=float(label_gain),
            )


def _find_max_cost(merges: Merges, columns: RankedColumns) -> float | None:
    """Return the cost up to which merges join rows of one subject, if there is one."""
    feature_count, row_count = columns.codes.shape
    continuous_mask = ~columns.categorical_mask & (columns.distinct_counts > MAX_LOW_CARDINALITY)
    continuous_indices = np.flatnonzero(continuous_mask)

    def is_subject_cut(cut: Cut) -> bool:
        """Combinations of a few categories resemble subjects, except in continuous features."""
        if not (cut.has_cost_jump or cut.has_agreement_drop):
            return False
        groups = merges.to_groups(row_count, cut.merge_count)
        agreement = compute_feature_agreement(groups, columns, continuous_indices)
        if len(continuous_indices) < 3:
            is_compact = agreement > 0.7 if len(continuous_indices) else feature_count >= 10
            return cut.has_confirmed_jump and is_compact
        return (
            cut.has_confirmed_jump
            or (cut.has_large_jump and agreement > 0.7)
            or (cut.has_agreement_drop and agreement > 0.4)
        )

    cuts = list(filter(is_subject_cut, _generate_cuts(merges, row_count, columns.min_subjects)))
    if not cuts:
        return None
    best = max(
        cuts, key=lambda cut: (cut.slopes[2], 0) if cut.has_cost_jump else (0, cut.merge_count)
    )
    # Splitting a subject does more harm than merging two, so the limit is biased upward.
    start = max(best.merge_count - best.cluster_count // 4, 0)
    end = best.merge_count + best.cluster_count // 6 + 1
    log_costs = np.log(merges.costs[start:end] + 1e-12)
    index = np.argmax(np.diff(log_costs))
    has_jump = log_costs[index + 1] - log_costs[index] > best.slopes[2] / 4
    return float(np.exp(log_costs[index : index + 2].mean() if has_jump else log_costs[-1]))
