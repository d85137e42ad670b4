"""Fits a `Mixture`: k-means clusters within each class, and a factor analysis of each cluster."""

from typing import Any

import numpy as np

from gapfield.core.arrays import Bools, Doubles, Indices, Singles
from gapfield.core.density.mixture import MAX_RANK, OTHER_CATEGORIES, CategoryBins, Mixture
from gapfield.core.samples import Samples
from gapfield.core.table.disclosure import MIN_SUBJECTS

MAX_COMPONENTS, MAX_PARAMETERS = 48, 100_000
ROWS_PER_COMPONENT = 30
MIN_COMPONENT_SUBJECTS = 2 * MIN_SUBJECTS
MAX_CATEGORIES = 64
CLUSTERING_ITERATIONS, FACTOR_ITERATIONS = 4, 5
PRIOR_ROWS = 8
"""A component's covariance is shrunk towards the pooled one, as if by this many rows."""
PRIOR_CATEGORY_ROWS = 3
MIN_NOISE = 0.003


def fit_mixture(samples: Samples, subjects: Indices) -> Mixture:
    """`samples.values` are scores (see `Marginals`)."""
    scores, mask = samples.values.astype(np.float32), samples.space.categorical_mask
    numbers, weights = scores[:, ~mask], samples.row_weights / samples.row_weights.mean()
    bins = _select_bins(scores[:, mask], subjects)
    indicators = np.zeros((len(scores), len(bins.codes) + 1), np.float32)
    np.put_along_axis(indicators, bins.find_bins(scores[:, mask]), 1, axis=1)
    indicators = indicators[:, :-1]
    rank = min(MAX_RANK, numbers.shape[1] * 2 // 3)
    max_count = MAX_PARAMETERS // (numbers.shape[1] * (rank + 2) + len(bins.codes))
    points = np.hstack([np.nan_to_num(numbers), indicators])
    clusters = _cluster_rows(points, samples, subjects, min(max(max_count, 1), MAX_COMPONENTS))
    memberships = np.zeros((clusters.max() + 1, len(scores)), np.float32)
    memberships[clusters, np.arange(len(scores))] = weights

    observed_mask = ~np.isnan(numbers)
    enough_mask = _count_subjects(clusters, subjects, observed_mask) >= MIN_SUBJECTS
    counts = (memberships @ observed_mask) * enough_mask
    means = (memberships @ np.nan_to_num(numbers)) * enough_mask / counts.clip(1e-9)
    residuals = (
        np.nan_to_num(numbers - means[clusters]) * np.sqrt(weights, dtype=np.float32)[:, None]
    )
    loadings, noise = _fit_factors(residuals, clusters, counts, rank)

    bin_counts = (memberships @ indicators).astype(np.float64)
    prior = _normalize_bins(bin_counts.sum(axis=0, keepdims=True) + 0.5, bins)
    shares = _normalize_bins(bin_counts + PRIOR_CATEGORY_ROWS * prior, bins)
    component_weights = np.bincount(clusters, weights).clip(1e-9)
    component_weights /= component_weights.sum()
    # Single precision halves the time of the calibration, and a model file stores no more.
    arrays: list[Any] = [array.astype(np.float32) for array in (means, loadings, noise, shares)]
    return Mixture(mask, component_weights, arrays[0], arrays[1], arrays[2], bins, arrays[3])


def _select_bins(codes: Singles, subjects: Indices) -> CategoryBins:
    """Give a bin to each of a feature's most frequent categories, and one to all others."""
    features: list[int] = []
    bin_codes: list[int] = []
    for index, column in enumerate(codes.T):
        mask = ~np.isnan(column)
        counts = np.bincount(np.unique(column[mask].astype(np.int64) << 32 | subjects[mask]) >> 32)
        frequent = np.sort(np.argsort(-counts, kind="stable")[:MAX_CATEGORIES])
        bin_codes += [OTHER_CATEGORIES, *frequent[counts[frequent] >= MIN_SUBJECTS].tolist()]
        features += [index] * (len(bin_codes) - len(features))
    return CategoryBins(np.array(features, np.int64), np.array(bin_codes, np.int64))


def _normalize_bins(counts: Doubles, bins: CategoryBins) -> Doubles:
    if not len(bins.codes):
        return counts
    totals = np.add.reduceat(counts, np.flatnonzero(bins.codes == OTHER_CATEGORIES), axis=1)
    return counts / totals[:, bins.features]


def _count_subjects(clusters: Indices, subjects: Indices, observed_mask: Bools) -> Indices:
    """Return clusters x columns: the number of subjects with an observed cell."""
    keys = clusters << 32 | subjects
    order = np.argsort(keys, kind="stable")
    starts = np.flatnonzero(np.diff(keys[order], prepend=-1))
    subject_mask = observed_mask[order]
    if len(starts) < len(keys):
        subject_mask = np.logical_or.reduceat(subject_mask, starts)
    cluster_starts = np.flatnonzero(np.diff(clusters[order[starts]], prepend=-1))
    return np.add.reduceat(subject_mask, cluster_starts, dtype=np.int64)


def _cluster_rows(points: Singles, samples: Samples, subjects: Indices, max_count: int) -> Indices:
    """Return each row's cluster. The rows of one with too few subjects join the nearest others."""
    rng, row_count = np.random.default_rng(0), len(points)
    count = min(max(row_count // ROWS_PER_COMPONENT, 1), max_count)
    _, labels, class_sizes = np.unique(samples.labels, return_inverse=True, return_counts=True)
    # Seeds at equal steps of a weight that favors the small classes.
    order = np.lexsort((rng.random(row_count), labels))
    cumulative = np.cumsum(class_sizes[labels[order]] ** -0.25)
    count = min(max(count, int(np.count_nonzero(class_sizes >= MIN_COMPONENT_SUBJECTS))), max_count)
    seeds = order[np.searchsorted(cumulative, (np.arange(count) + 0.5) / count * cumulative[-1])]
    centers, center_labels = points[seeds], labels[seeds]
    all_mask = np.ones((row_count, 1), bool)
    for iteration in range(CLUSTERING_ITERATIONS + 1):
        distances = (centers**2).sum(axis=1) - 2 * points @ centers.T
        # A row prefers its own class's clusters, whatever their distance.
        distances += (labels[:, None] != center_labels) * (np.ptp(distances) + 1)
        used, clusters = np.unique(distances.argmin(axis=1), return_inverse=True)
        if iteration >= CLUSTERING_ITERATIONS - 1:
            sizes = _count_subjects(clusters, subjects, all_mask)[:, 0]
            used = used[
                (sizes >= MIN_COMPONENT_SUBJECTS) | (np.arange(len(used)) == sizes.argmax())
            ]
            clusters = distances[:, used].argmin(axis=1)
        memberships = (clusters == np.arange(len(used))[:, None]).astype(np.float32)
        centers = memberships @ points / memberships.sum(axis=1, keepdims=True)
        center_labels = center_labels[used]
    return clusters


def _fit_factors(
    residuals: Singles, clusters: Indices, counts: Singles, rank: int
) -> tuple[Doubles, Doubles]:
    """Return each cluster's loadings and noise, by expectation maximization.

    `counts` is clusters x features: the weight of the observed cells, or 0 if there are too few.
    The covariances are applied without being formed, so the cost is linear in the features.
    """
    sizes = np.bincount(clusters)
    blocks = [residuals[clusters == cluster] for cluster in range(len(sizes))]
    pooled = residuals / np.sqrt((counts.sum(axis=0) - len(sizes)).clip(1))
    pooled *= counts.any(axis=0)
    if len(pooled) > pooled.shape[1]:
        eigenvalues, vectors = np.linalg.eigh(pooled.T @ pooled)
        pooled = (vectors * np.sqrt(eigenvalues.clip(0))).T
    totals = (counts - 1).clip(0) + PRIOR_ROWS
    pooled_scales = np.sqrt(PRIOR_ROWS / totals)[..., None]
    blocks = [
        block * scale for block, scale in zip(blocks, (counts > 0) / np.sqrt(totals), strict=True)
    ]
    variances = np.array([(block**2).sum(axis=0) for block in blocks], np.float64)
    variances += pooled_scales[..., 0] ** 2 * (pooled**2).sum(axis=0) + MIN_NOISE
    variances[counts == 0] = 1

    def apply_covariances(matrices: Doubles) -> Doubles:
        singles = matrices.astype(np.float32)
        own = [block.T @ (block @ matrix) for block, matrix in zip(blocks, singles, strict=True)]
        shared = pooled_scales * (pooled.T @ (pooled @ (pooled_scales * singles)))
        products: Doubles = np.add(own, shared, dtype=np.float64)
        return products

    # Subspace iteration on the correlations gives the starting point.
    deviations = np.sqrt(variances)[..., None]
    basis = np.random.default_rng(0).standard_normal((*variances.shape, rank))
    for _ in range(2):
        basis = np.linalg.qr(apply_covariances(basis / deviations) / deviations).Q
    loadings, noise = basis * deviations, variances / 4
    for _ in range(FACTOR_ITERATIONS):
        weighted = loadings / noise[..., None]
        covariances = np.linalg.inv(np.eye(rank) + loadings.transpose(0, 2, 1) @ weighted)
        regressions = weighted @ covariances
        products = apply_covariances(regressions)
        moments = covariances + regressions.transpose(0, 2, 1) @ products
        # Parameter expansion: absorbing the factors' covariance converges in a few iterations.
        loadings = products @ np.linalg.inv(np.linalg.cholesky(moments)).transpose(0, 2, 1)
        noise = (variances - (loadings**2).sum(axis=2)).clip(MIN_NOISE)
    return loadings, noise
