"""Drift: how far the distribution of each feature in some records is from that in training.

A feature's values are counted in bins. Its shift is the largest difference between the two
shares of any bin, or of any cumulative share, as in the Kolmogorov-Smirnov test.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from gapfield.core.arrays import Arrays, Bools, Doubles, Indices, validate_array
from gapfield.core.inputs.mapping import InputMapping, TextColumns
from gapfield.core.kernels.compiler import inlined, kernel
from gapfield.core.kernels.query_batch import SECONDS_PER_CELL
from gapfield.core.samples import FeatureSpace
from gapfield.core.table.dataset import Dataset
from gapfield.core.table.encoders.base import MIN_ROWS_PER_CATEGORY
from gapfield.core.table.encoders.numeric import QuantityFeature
from gapfield.core.table.schema import Schema
from gapfield.core.threads import map_chunks
from gapfield.core.validation.significance import compute_log_likelihood_ratio

EDGE_COUNT = 24
"""Edges divide a feature's values into ranges, or list its most frequent categories."""
UNSEEN_BIN, MISSING_BIN, BIN_COUNT = EDGE_COUNT + 1, EDGE_COUNT + 2, EDGE_COUNT + 3
QUANTILES = np.array([0.01, 0.025, *np.arange(1, 19) / 19, 0.975, 0.99])
MIN_ROWS_PER_EDGE = 3
"""An edge is a round number with this many rows on either side, so that it reveals no cell."""
MAX_SORTED_CELLS = 1_000_000
BLOCK_ROWS = 512
NO_EDGE = np.finfo(np.float64).max

MIN_RECORDS = 200
"""The smallest batch that gets a drift warning, or sets the drift gauge."""
FALSE_ALARM_RATE = 0.005
"""Bounds the share of batches from the training distribution in which any feature is flagged."""
MIN_SHIFT = 0.1
MIN_RATIO, MIN_RATIO_SHIFT = 4, 0.01
"""A shift below `MIN_SHIFT` is flagged too, if a share changed by this factor."""
RECENT_RECORDS = 1_000


@dataclass(frozen=True)
class Baseline:
    """The histogram of each feature, and of the classes, in training."""

    categorical: Bools
    edges: Doubles
    """Features x edges. One more bin counts the values beyond the edges, or not listed."""
    counts: Doubles
    """Features x bins."""
    class_counts: Indices

    @classmethod
    def from_dataset(cls, dataset: Dataset, inputs: InputMapping | None = None) -> Self:
        schema, values = dataset.schema, dataset.values
        if inputs and not inputs.is_identity:
            texts = inputs.encode_texts(values.copy(), dataset.texts)
            values = select_drift_values(schema, values, texts)
        features = schema.features
        categorical = dataset.schema.space.categorical_mask
        edges = np.full((len(features), EDGE_COUNT), NO_EDGE)
        step = 1 + values.size // max(MAX_SORTED_CELLS, 2_000 * len(features))
        sample = values[::step, ~categorical]
        ranges = [
            item.rounded_range if isinstance(item, QuantityFeature) else (0, NO_EDGE)
            for item in features
            if not item.category_names
        ]
        edges[~categorical] = _compute_numeric_edges(sample, np.array(ranges).reshape(-1, 2))
        unseen_counts = np.zeros(len(features))
        for index in np.flatnonzero(categorical):
            codes = values[:, index]
            row_counts = np.bincount(codes[~np.isnan(codes)].astype(np.intp))
            top_codes = np.argsort(-row_counts, kind="stable")[:EDGE_COUNT]
            top_codes = top_codes[row_counts[top_codes] >= MIN_ROWS_PER_EDGE]
            edges[index, : len(top_codes)] = top_codes
            # Leave-one-out: how often a row's category is unknown to a model of the other rows.
            min_rows = MIN_ROWS_PER_CATEGORY if features[index].find_masked_codes() else 1
            unseen_counts[index] = row_counts[row_counts <= min_rows].sum()
        counts = _count_bins(np.ascontiguousarray(values), edges, categorical)
        unseen_counts = np.minimum(unseen_counts, counts[:, EDGE_COUNT])
        counts[:, EDGE_COUNT] -= unseen_counts
        counts[:, UNSEEN_BIN] = unseen_counts
        return cls(categorical, edges, counts, dataset.to_samples().class_counts)

    @classmethod
    def from_arrays(cls, space: FeatureSpace, arrays: Arrays) -> Self:
        edges = validate_array(arrays, "drift.edges", np.float64, (space.feature_count, EDGE_COUNT))
        shape = (space.feature_count, BIN_COUNT)
        counts = validate_array(arrays, "drift.counts", np.float64, shape, bounds=(0, 2**53))
        classes = validate_array(
            arrays, "drift.classes", np.int64, (space.class_count,), bounds=(0, 2**53)
        )
        return cls(space.categorical_mask, edges, counts, classes)

    @property
    def arrays(self) -> Arrays:
        return {
            "drift.edges": self.edges,
            "drift.counts": self.counts,
            "drift.classes": self.class_counts,
        }

    def compute_histograms(self, values: Doubles, unseen: Mapping[int, int]) -> Doubles:
        """Bin queries. `unseen` counts, by feature, the NaNs that replaced unseen categories."""
        first_counts, *other_counts = map_chunks(
            lambda chunk: _count_bins(values[chunk], self.edges, self.categorical),
            len(values),
            len(self.edges) * SECONDS_PER_CELL,
        )
        counts = sum(other_counts, first_counts)
        for index, cell_count in unseen.items():
            counts[index, UNSEEN_BIN] += cell_count
            counts[index, MISSING_BIN] -= cell_count
        return counts

    def compute_shifts(self, counts: Doubles) -> Doubles:
        shifts: Doubles = np.abs(_compute_shares(counts) - self._shares).max(axis=1).clip(0, 1)
        return shifts

    def find_drifted_features(self, counts: Doubles) -> Indices:
        """Return the features whose shift is both large and statistically significant."""
        before, after = self._shares, _compute_shares(counts)
        low, high = np.minimum(before, after), np.maximum(before, after)
        shift = high - low
        ratio_mask = (high >= MIN_RATIO * low) | (1 - low >= MIN_RATIO * (1 - high))
        features, bins = np.nonzero(
            (shift >= MIN_SHIFT) | (ratio_mask & (shift >= MIN_RATIO_SHIFT))
        )
        if not len(features):
            return features
        sample_sizes = np.array([[self.counts[0].sum()], [counts[0].sum()]])
        shares = np.array([before, after])[:, features, bins]
        log_ratios = compute_log_likelihood_ratio(shares, sample_sizes)
        # Under the null, each test exceeds x with a probability below exp(-x).
        return np.unique(features[log_ratios > np.log(before.size / FALSE_ALARM_RATE)])

    @cached_property
    def _shares(self) -> Doubles:
        return _compute_shares(self.counts)


def select_drift_values(schema: Schema, values: Doubles, texts: TextColumns) -> Doubles:
    """Return what drift compares: a text's rarity, and only whether a datetime is missing.

    New records are always later than training, and a batch often spans one day or one hour.
    """
    values = values.copy()
    values[:, schema.find_features("datetime")] *= 0
    for index, column in texts.items():
        values[:, index] = column.rarities
    return values


def update_recent_histograms(previous: Doubles | None, counts: Doubles) -> Doubles:
    """Add a batch's histograms to those of previous records, which decay exponentially."""
    if previous is None:
        return counts
    recent: Doubles = previous * np.exp(-counts[0].sum() / RECENT_RECORDS) + counts
    return recent


@kernel
def _count_bins(values: Doubles, edges: Doubles, categorical: Bools) -> Doubles:
    """Count edge by edge over a block of one column, which vectorizes, unlike a binary search."""
    counts, buffer = np.zeros((len(edges), BIN_COUNT)), np.empty(BLOCK_ROWS)
    for start in range(0, len(values), BLOCK_ROWS):
        block = values[start : start + BLOCK_ROWS]
        column = buffer[: len(block)]
        for feature in range(len(edges)):
            for row in range(len(column)):
                column[row] = block[row, feature]
            observed_count, binned_count, previous_edge = _count_up_to(column, np.inf), 0, np.nan
            for index in range(EDGE_COUNT):
                edge = edges[feature, index]
                if categorical[feature]:
                    count = 0 if edge == NO_EDGE else _count_equal(column, edge)
                else:
                    count = (
                        0 if edge == previous_edge else _count_up_to(column, edge) - binned_count
                    )
                counts[feature, index] += count
                binned_count, previous_edge = binned_count + count, edge
            counts[feature, EDGE_COUNT] += observed_count - binned_count
            counts[feature, MISSING_BIN] += len(column) - observed_count
    return counts


@inlined
def _count_up_to(column: Doubles, edge: float) -> int:
    count = 0
    for row in range(len(column)):
        count += column[row] <= edge
    return count


@inlined
def _count_equal(column: Doubles, code: float) -> int:
    count = 0
    for row in range(len(column)):
        count += column[row] == code
    return count


def _compute_numeric_edges(values: Doubles, ranges: Doubles) -> Doubles:
    """Return round numbers near each column's quantiles, between the ends of its range."""
    ordered = np.sort(values.T)
    observed_counts = np.count_nonzero(~np.isnan(ordered), axis=1)[:, None]
    ranks = (QUANTILES * observed_counts).astype(int)
    margin = np.maximum(observed_counts // 200, MIN_ROWS_PER_EDGE)
    low, high = (
        np.take_along_axis(ordered, np.clip(ranks + offset, 0, len(values) - 1), axis=1)
        for offset in (-margin, margin)
    )
    with np.errstate(all="ignore"):
        step = 10 ** np.floor(np.log10(high - low))
        # A value that many rows share is an edge itself, with a tolerance for a query's rounding.
        edges = np.where(high > low, np.ceil(low / step) * step, low)
        edges += np.abs(edges) * 1e-13
    usable_mask = (ranks >= margin) & (ranks + margin < observed_counts) & np.isfinite(edges)
    below_range = np.nextafter(ranges[:, :1], -NO_EDGE)
    return np.sort(np.hstack([below_range, np.where(usable_mask, edges, NO_EDGE), ranges[:, 1:]]))


def _compute_shares(counts: Doubles) -> Doubles:
    """Return the share of each bin, followed by the cumulative shares."""
    shares = counts / max(counts[0].sum(), 1)
    return np.hstack([shares, shares[:, :UNSEEN_BIN].cumsum(axis=1)])
