"""A naive Bayes estimate of feature relevance, for models too wide to evaluate feature by feature.

It only selects the features that are evaluated individually, and apportions a group's value.
"""

from typing import NamedTuple

import numpy as np

from gapfield.core.arrays import Bytes, Doubles, Singles
from gapfield.core.explanation.background import build_background
from gapfield.core.model.marginals import QUANTILE_COUNT, QUANTILE_SCORES
from gapfield.core.model.predictor import Predictor
from gapfield.core.validation.significance import compute_pearson_terms

BIN_COUNT = 8
"""For observed values. Missing values have an additional bin."""
EDGES = QUANTILE_SCORES[QUANTILE_COUNT // BIN_COUNT :: QUANTILE_COUNT // BIN_COUNT]
MAX_ROWS = 2_000
"""The counts are scaled down to this total, because prototypes only approximate the rows."""


class Screening(NamedTuple):
    log_odds: Doubles
    """Each feature's estimated contribution, relative to the background."""
    association: Doubles
    """Each feature's chi-squared statistic against the class, minus its degrees of freedom."""


def screen_features(predictor: Predictor, query: Doubles, class_code: int) -> Screening:
    prototypes, feature_indices = predictor.prototypes, np.arange(len(query))
    scores = prototypes.expand_scores(np.arange(len(prototypes.charges)), feature_indices)
    flat_bins = _assign_bins(predictor, scores) + feature_indices * (BIN_COUNT + 1)
    charges = prototypes.charges * min(MAX_ROWS / prototypes.charges.sum(), 1)
    shares = prototypes.class_shares[:, class_code]
    other_shares = (prototypes.class_shares.sum(axis=1) - shares).clip(0)
    counts = np.empty((2, len(query), BIN_COUNT + 1))
    for histogram, weights in zip(counts, (charges * shares, charges * other_shares), strict=True):
        indices = np.flatnonzero(weights)
        observed = weights[indices, None] * prototypes.observed_shares[indices]
        draw_weights = np.tile(observed.ravel() / len(scores), len(scores))
        histogram.flat[:] = np.bincount(flat_bins[:, indices].ravel(), draw_weights, histogram.size)
        histogram[:, BIN_COUNT] += (weights.sum() - observed.sum(axis=0)).clip(0)
    class_totals, bin_totals = counts.sum(axis=2, keepdims=True), counts.sum(axis=0)
    expected = class_totals * bin_totals / class_totals.sum(axis=0).clip(1)
    chi_squared = compute_pearson_terms(counts, expected).sum(axis=(0, 2))
    degrees_of_freedom = np.count_nonzero(bin_totals, axis=1) - 1.0
    smoothed_counts = counts + class_totals / class_totals.mean().clip(1) + 1e-9
    class_log_shares, other_log_shares = np.log(smoothed_counts / class_totals.clip(1))
    reliability = (chi_squared / (chi_squared + 2 * degrees_of_freedom).clip(1e-9)) ** 2
    records = np.vstack([query, build_background(prototypes)])
    bins = _assign_bins(predictor, prototypes.marginals.compute_scores(records))
    log_ratios = (class_log_shares - other_log_shares)[feature_indices, bins]
    log_odds = reliability * (log_ratios[0] - log_ratios[1:].mean(axis=0))
    return Screening(log_odds, chi_squared - degrees_of_freedom)


def estimate_seconds(predictor: Predictor) -> float:
    return 1e-7 * predictor.prototypes.scores.size + 4e-6 * predictor.space.feature_count


def _assign_bins(predictor: Predictor, rows: Singles) -> Bytes:
    bins, categorical_mask = np.zeros(rows.shape, np.uint8), predictor.space.categorical_mask
    for edge in EDGES:
        bins += rows > edge
    bins[..., categorical_mask] = (
        np.nan_to_num(rows[..., categorical_mask]).astype(np.int64) % BIN_COUNT
    )
    bins[np.isnan(rows)] = BIN_COUNT
    return bins
