"""A linear discriminant and a Gaussian mixture, marginalized to a query's observed columns.

A component's covariance is L L' + diag(noise). By Woodbury's identity, its density needs only the
sum over observed columns of u u' / noise, where u is the column's row of L followed by its
residual. That sum is a polynomial in the values, so its coefficients are tabulated by column.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np

from gapfield.core.arrays import Bools, Doubles, Indices, Ints, Singles
from gapfield.core.kernels import simd
from gapfield.core.kernels.compiler import inlined, to_unsigned
from gapfield.core.kernels.simd import REGISTER_WIDTH, SimdVector, exp, log
from gapfield.core.kernels.tiles import copy_aligned
from gapfield.core.methods.auto.binning import OneHotLayout, SparseRows
from gapfield.core.methods.auto.prototypes import group_neighbors, select_neighbors
from gapfield.core.table.disclosure import MIN_SUBJECTS

f32 = np.float32

RANK = 6
ENTRY_COUNT = (RANK + 1) * (RANK + 2) // 2
"""In the lower triangle of that sum, of which only the last row depends on the values."""
SLOT_COUNTS = (32, 8, 1)
"""For the constant, linear and quadratic terms. Entries are left-padded with zeros, because only
a vector whose width is a power of two stays in registers."""
GROUP_SIZE = REGISTER_WIDTH
HALF_WIDTH, QUARTER_WIDTH = SLOT_COUNTS[0] // 2 * GROUP_SIZE, SLOT_COUNTS[0] // 4 * GROUP_SIZE
BATCH_SIZE = 4
"""This many rows are summed before any is eliminated, so that their divisions overlap."""
MAX_COMPONENTS, MAX_COMPONENTS_PER_CLASS = 512, 4 * GROUP_SIZE - 1
"""A class within these limits gets a component for each group of `MIN_SUBJECTS` neighbors."""
K_MEANS_CLUSTER_COUNT = 2 * GROUP_SIZE - 1
"""With the discriminant's component, those of a large class then fill two groups."""
MIN_CLASS_SUBJECTS = 3
"""The mean and covariance of a smaller class would reveal its rows."""
K_MEANS_ITERATIONS = 5
MAX_EM_ITERATIONS = 3
NUMERIC_RIDGE = 0.002
CATEGORICAL_RIDGE = 0.3
PARENT_PRIOR_ROWS_PER_COLUMN = 0.05
DIAGONAL_PRIOR_ROWS_PER_COLUMN = 0.6


class Gaussians(NamedTuple):
    """The components, in groups of `GROUP_SIZE`. The discriminant has one per class."""

    constant: Singles
    """Groups x columns x slots x lanes."""
    linear: Singles
    """The same layout, for the entries of the last row."""
    quadratic: Singles
    """The same layout, for the last entry."""
    constant_sums: Singles
    """Each group's `constant`, summed over all features."""
    log_shares: Singles
    labels: Ints
    mixture_mask: Bools


@inlined
def _get_slot(row: int, column: int) -> int:
    return SLOT_COUNTS[0] - ENTRY_COUNT + row * (row + 1) // 2 + column


@inlined
def score_gaussians(
    gaussians: Gaussians,
    queries: SparseRows,
    shortlist_mask: Bools,
    discriminant_scores: Singles,
    mixture_scores: Singles,
) -> None:
    """Write log density plus log share for the shortlisted classes.

    The outer loop is over groups, so that a group's terms stay in the L1 cache.
    """
    log_shares, labels, mixture_mask = gaussians[4:]
    group_count, row_count = len(gaussians.constant), len(discriminant_scores)
    sums = np.empty((BATCH_SIZE, SLOT_COUNTS[0], GROUP_SIZE), f32)
    log_densities = np.empty((group_count, row_count, GROUP_SIZE), f32)
    group_mask = np.zeros((group_count, row_count), np.bool_)
    maxima = np.full(row_count, -np.inf, f32)
    for component, label in enumerate(labels):
        for row in range(row_count):
            group_mask[component // GROUP_SIZE, row] |= shortlist_mask[to_unsigned(label), row]
    for group in range(group_count):
        offset, lane_count = group * GROUP_SIZE, min(GROUP_SIZE, len(labels) - group * GROUP_SIZE)
        rows = np.flatnonzero(group_mask[group]).astype(np.uint32)
        group_log_shares = simd.load_partial(log_shares, offset, lane_count)
        for start in range(0, len(rows), BATCH_SIZE):
            batch_size = min(BATCH_SIZE, len(rows) - start)
            for i in range(batch_size):
                _sum_terms(gaussians, group, queries, rows[to_unsigned(start + i)], sums, i)
            for i in range(batch_size):
                scores = group_log_shares + _compute_log_densities(sums, i)
                simd.store(log_densities, group * row_count + rows[to_unsigned(start + i)], scores)
        for lane in range(lane_count):
            label, is_mixture = to_unsigned(labels[offset + lane]), mixture_mask[offset + lane]
            for query in rows:
                if is_mixture:
                    maxima[query] = max(maxima[query], log_densities[group, query, lane])
                else:
                    discriminant_scores[query, label] = log_densities[group, query, lane]
    if mixture_mask.any():
        _sum_components(gaussians, group_mask, log_densities, maxima, mixture_scores)


@inlined
def _sum_terms(
    gaussians: Gaussians, group: int, queries: SparseRows, row: int, sums: Singles, index: int
) -> None:
    """Write `sums[index]`. The quadratic terms go to slot 0, which is padding."""
    constant, linear, quadratic, constant_sums = gaussians[:4]
    counts, columns, scaled = queries
    offset, observed_count, feature_count = group * constant.shape[1], counts[row], columns.shape[1]
    # For a dense query it is faster to subtract the missing features from `constant_sums`.
    is_dense = 2 * observed_count > feature_count
    end = to_unsigned(feature_count if is_dense else observed_count)
    for half in range(2):
        total = simd.broadcast(0, HALF_WIDTH)
        for entry in range(to_unsigned(observed_count * is_dense), end):
            total += simd.load(constant, 2 * (offset + columns[row, entry]) + half, HALF_WIDTH)
        if is_dense:
            total = simd.load(constant_sums, 2 * group + half, HALF_WIDTH) - total
        simd.store(sums, 2 * index + half, total)
    linear_sum, quadratic_sum = simd.broadcast(0, QUARTER_WIDTH), simd.broadcast(0, GROUP_SIZE)
    for entry in range(observed_count):
        column, value = offset + columns[row, entry], scaled[row, entry]
        linear_sum += simd.load(linear, column, QUARTER_WIDTH) * value
        quadratic_sum += simd.load(quadratic, column, GROUP_SIZE) * (value * value)
    simd.add(sums, 4 * index + 3, linear_sum)
    simd.store(sums, SLOT_COUNTS[0] * index, quadratic_sum)


@inlined
def _compute_log_densities(sums: Singles, index: int) -> SimdVector:
    """Gaussian elimination in place, which leaves the squared distance in the last entry."""
    base = index * SLOT_COUNTS[0]
    # A loop over the pivots would not be unrolled, and would take four times as long.
    determinant = _eliminate_pivot(sums, base, 0) * _eliminate_pivot(sums, base, 1)
    determinant = determinant * _eliminate_pivot(sums, base, 2) * _eliminate_pivot(sums, base, 3)
    determinant = determinant * _eliminate_pivot(sums, base, 4) * _eliminate_pivot(sums, base, 5)
    distance = simd.load(sums, base + _get_slot(RANK, RANK), GROUP_SIZE)
    return (distance + simd.load(sums, base, GROUP_SIZE) + log(determinant)) * -0.5


@inlined
def _eliminate_pivot(sums: Singles, base: int, pivot: int) -> SimdVector:
    diagonal = simd.maximum(simd.load(sums, base + _get_slot(pivot, pivot), GROUP_SIZE), 0) + 1
    inverse = simd.broadcast(-1, GROUP_SIZE) / diagonal
    for row in range(pivot + 1, RANK + 1):
        factor = simd.load(sums, base + _get_slot(row, pivot), GROUP_SIZE) * inverse
        for column in range(pivot + 1, row + 1):
            update = factor * simd.load(sums, base + _get_slot(column, pivot), GROUP_SIZE)
            simd.add(sums, base + _get_slot(row, column), update)
    return diagonal


@inlined
def _sum_components(
    gaussians: Gaussians, group_mask: Bools, logs: Singles, maxima: Singles, scores: Singles
) -> None:
    """Write the log-sum-exp of each class's mixture components."""
    labels, mixture_mask = gaussians[5:]
    group_count, row_count = group_mask.shape
    sums, densities = np.zeros(scores.shape[::-1], f32), np.empty(GROUP_SIZE, f32)
    for group in range(group_count):
        for row in range(row_count):
            if group_mask[group, row]:
                shifted = simd.load(logs, group * row_count + row, GROUP_SIZE) - maxima[row]
                simd.store(densities, 0, exp(shifted))
                for i in range(group * GROUP_SIZE, min((group + 1) * GROUP_SIZE, len(labels))):
                    if mixture_mask[to_unsigned(i)]:
                        sums[to_unsigned(labels[to_unsigned(i)]), row] += densities[i % GROUP_SIZE]
    for label in range(len(sums)):
        for row in range(row_count):
            sums[label, row] = log(sums[label, row])
        for row in range(row_count):
            scores[row, label] = sums[label, row]


@dataclass(frozen=True)
class Covariance:
    """loadings @ loadings.T + diag(noise)."""

    loadings: Doubles
    noise: Doubles

    @classmethod
    def from_scatter(cls, scatter: Doubles, diagonal: Doubles) -> Self:
        """Approximate scatter.T @ scatter + diag(diagonal) by the strongest correlations."""
        variances = np.einsum("ij,ij->j", scatter, scatter) + diagonal
        scaled, column_count = scatter / np.sqrt(variances), len(diagonal)
        is_wide = len(scatter) < column_count
        eigenvalues, axes = np.linalg.eigh(scaled @ scaled.T if is_wide else scaled.T @ scaled)
        rank = min(RANK, len(eigenvalues), max(1, column_count - 1))
        noise_level = eigenvalues[:-rank].sum() / max(1, column_count - rank)
        eigenvalues, axes = np.maximum(eigenvalues[-rank:], 1e-12), axes[:, -rank:]
        if is_wide:
            axes = scaled.T @ axes / np.sqrt(eigenvalues)
        loadings = np.zeros((column_count, RANK))
        signal = np.maximum(eigenvalues - 0.9 * noise_level, 0)
        loadings[:, :rank] = axes * np.sqrt(np.outer(variances, signal))
        return cls(loadings, variances - np.einsum("ij,ij->i", loadings, loadings))

    def impute_residuals(self, residuals: Doubles, missing_mask: Bools) -> tuple[Doubles, Doubles]:
        """Return the mean and variance of every residual, conditional on the observed ones."""
        outer = (self.loadings[:, :, None] * self.loadings[:, None]).reshape(-1, RANK * RANK)
        precisions = ~missing_mask / self.noise
        posterior = np.linalg.inv((precisions @ outer).reshape(-1, RANK, RANK) + np.eye(RANK))
        factors = np.einsum("nij,nj->ni", posterior, (residuals * precisions) @ self.loadings)
        return factors @ self.loadings.T, posterior.reshape(-1, RANK * RANK) @ outer.T + self.noise


class Component(NamedTuple):
    label: int
    log_share: float
    mean: Doubles
    covariance: Covariance


class ClassGaussians(NamedTuple):
    """One Gaussian per class, and the training rows as imputed from them."""

    class_slices: list[slice]
    weights: Doubles
    ridge: Doubles
    """The minimum variance of each column."""
    means: Doubles
    pooled_covariance: Covariance
    covariances: list[Covariance]
    imputed: Doubles
    variances: Doubles
    """Of each imputed cell; 0 for an observed one."""


def fit_class_gaussians(
    table: Doubles, labels: Ints, weights: Doubles, class_count: int, categorical_mask: Bools
) -> ClassGaussians:
    """Alternate between fitting the Gaussians and imputation. Rows must be sorted by class."""
    missing_mask, weights = np.isnan(table), np.maximum(weights, 1e-12)
    weights *= np.bincount(labels)[labels] / np.bincount(labels, weights)[labels]
    bounds = np.searchsorted(labels, np.arange(class_count + 1))
    slices = [slice(*pair) for pair in pairwise(bounds)]
    overall_mean = _compute_means(table, weights, 0)
    means = np.array([_compute_means(table[rows], weights[rows], overall_mean) for rows in slices])
    imputed = np.where(missing_mask, means[labels], table)
    variances = missing_mask * _compute_means((table - means[labels]) ** 2, weights, 1)
    ridge = np.where(categorical_mask, CATEGORICAL_RIDGE, NUMERIC_RIDGE)
    fill_rate = max(1 - missing_mask.mean(), 0.01)
    for _ in range(1 + min(MAX_EM_ITERATIONS, round(10 * (1 - fill_rate)))):
        residuals = imputed - means[labels]
        pooled = _pool_covariance(residuals, variances, weights, class_count, ridge, fill_rate)
        covariances = [
            _fit_covariance(
                residuals[rows], variances[rows], weights[rows], pooled, ridge, fill_rate
            )
            for rows in slices
        ]
        for mean, covariance, rows in zip(means, covariances, slices, strict=True):
            indices = rows.start + np.flatnonzero(missing_mask[rows].any(axis=1))
            if len(indices):
                mask = missing_mask[indices]
                offsets, offset_variances = covariance.impute_residuals(residuals[indices], mask)
                imputed[indices] = np.where(mask, mean + offsets, imputed[indices])
                variances[indices] = mask * offset_variances
                mean[:] = _compute_means(imputed[rows], weights[rows], overall_mean)
    return ClassGaussians(slices, weights, ridge, means, pooled, covariances, imputed, variances)


def _compute_means(table: Doubles, weights: Doubles, prior: Doubles | float) -> Doubles:
    """Return each column's mean over its observed values and half a pseudo-row of `prior`."""
    observed_mask = ~np.isnan(table)
    sums: Doubles = weights @ np.where(observed_mask, table, 0) + prior / 2
    return sums / (weights @ observed_mask + 0.5)


def _pool_covariance(
    residuals: Doubles,
    variances: Doubles,
    weights: Doubles,
    class_count: int,
    ridge: Doubles,
    fill_rate: float,
) -> Covariance:
    """Return the within-class covariance, shrunk toward its diagonal."""
    row_count, column_count = residuals.shape
    prior = DIAGONAL_PRIOR_ROWS_PER_COLUMN * column_count
    shrinkage, dof = prior / (prior + row_count * fill_rate**2), max(row_count - class_count, 1)
    diagonal = weights @ (variances + shrinkage * residuals**2) / dof + ridge + 1 / row_count
    scatter = residuals * np.sqrt(weights * (1 - shrinkage) / dof)[:, None]
    return Covariance.from_scatter(scatter, diagonal)


def _fit_covariance(
    residuals: Doubles,
    variances: Doubles,
    weights: Doubles,
    parent: Covariance,
    ridge: Doubles,
    fill_rate: float,
) -> Covariance:
    """Return the covariance of a subset of rows, shrunk toward that of its parent set."""
    total = weights.sum()
    prior = PARENT_PRIOR_ROWS_PER_COLUMN * (residuals.shape[1] + 2) / fill_rate
    scatter = np.vstack([residuals * np.sqrt(weights)[:, None], np.sqrt(prior) * parent.loadings.T])
    diagonal = weights @ variances + total * ridge + prior * parent.noise
    return Covariance.from_scatter(scatter / np.sqrt(total + prior), diagonal / (total + prior))


def fit_gaussians(
    fitted: ClassGaussians,
    subjects: Indices,
    one_hot: OneHotLayout,
    log_shares: Singles,
    use_mixture: bool,
) -> Gaussians:
    fitted = fitted._replace(means=fitted.means.copy(), covariances=fitted.covariances.copy())
    for label, rows in enumerate(fitted.class_slices):
        if 0 < len(np.unique(subjects[rows])) < MIN_CLASS_SUBJECTS:
            own_mask = np.zeros(len(subjects), bool)
            own_mask[rows] = True
            neighbors = select_neighbors(fitted.imputed, subjects, own_mask)
            fitted.means[label] = fitted.imputed[neighbors].mean(axis=0)
            fitted.covariances[label] = fitted.pooled_covariance
    discriminant = [
        Component(label, log_shares[label], mean, fitted.pooled_covariance)
        for label, mean in enumerate(fitted.means)
    ]
    max_count = int(np.clip(MAX_COMPONENTS // len(discriminant), 1, MAX_COMPONENTS_PER_CLASS))
    parents = discriminant if use_mixture else []
    mixture = [
        child for parent in parents for child in _split_class(parent, fitted, subjects, max_count)
    ]
    return tabulate_components(discriminant, mixture, one_hot)


def _split_class(
    parent: Component, fitted: ClassGaussians, subjects: Indices, max_count: int
) -> Iterator[Component]:
    rows, covariance = fitted.class_slices[parent.label], fitted.covariances[parent.label]
    values, variances, weights = fitted.imputed[rows], fitted.variances[rows], fitted.weights[rows]
    if len(np.unique(subjects[rows])) < 2 * MIN_SUBJECTS:
        clusters = None
    elif len(values) <= MIN_SUBJECTS * max_count:
        clusters = group_neighbors(values, subjects[rows])
    else:
        clusters = _run_k_means(values, subjects[rows], min(max_count, K_MEANS_CLUSTER_COUNT))
    if clusters is None:
        yield parent._replace(covariance=covariance)
        return
    for cluster in np.unique(clusters):
        mask = clusters == cluster
        total = weights[mask].sum()
        mean = weights[mask] @ values[mask] / total
        cluster_covariance = _fit_covariance(
            values[mask] - mean, variances[mask], weights[mask], covariance, fitted.ridge, 1
        )
        log_share = parent.log_share + np.log(total / weights.sum())
        yield Component(parent.label, log_share, mean, cluster_covariance)


def _run_k_means(rows: Doubles, subjects: Indices, cluster_count: int) -> Indices | None:
    """Return two or more clusters of `MIN_SUBJECTS` subjects. The rows are already shuffled."""
    centers = rows[:cluster_count]
    for _ in range(K_MEANS_ITERATIONS):
        clusters: Indices = ((centers**2).sum(axis=1) - 2 * rows @ centers.T).argmin(axis=1)
        member_mask = clusters == np.arange(cluster_count)[:, None]
        centers = member_mask @ rows / np.maximum(member_mask.sum(axis=1, keepdims=True), 1)
    large_mask = np.bincount(np.unique(clusters << 32 | subjects) >> 32) >= MIN_SUBJECTS
    if len(large := np.flatnonzero(large_mask)) < 2:
        return None
    nearest = ((centers[large] ** 2).sum(axis=1) - 2 * rows @ centers[large].T).argmin(axis=1)
    return np.where(large_mask[clusters], clusters, large[nearest])


def build_gaussians(
    terms: list[Singles], one_hot: OneHotLayout, log_shares: Singles, labels: Ints, mask: Bools
) -> Gaussians:
    """`mask` marks the components of the mixture."""
    constant, linear, quadratic = map(copy_aligned, terms)
    constant_sums = copy_aligned(constant[:, one_hot.starts[:-1]].sum(axis=1, dtype=np.float64))
    return Gaussians(constant, linear, quadratic, constant_sums, log_shares, labels, mask)


def build_empty_gaussians(one_hot: OneHotLayout) -> Gaussians:
    terms = [np.empty((0, one_hot.starts[-1], count, GROUP_SIZE), f32) for count in SLOT_COUNTS]
    labels = np.empty(0, np.int32)
    return build_gaussians(terms, one_hot, np.empty(0, f32), labels, np.empty(0, bool))


def tabulate_components(
    discriminant: list[Component], mixture: list[Component], one_hot: OneHotLayout
) -> Gaussians:
    """Sort the components by class, so that a shortlist needs few groups."""
    components = discriminant + mixture
    order = np.argsort([component.label for component in components], kind="stable")
    components = [components[index] for index in order]
    return build_gaussians(
        list(map(group_terms, _compute_terms(components, one_hot.starts), SLOT_COUNTS)),
        one_hot,
        np.array([component.log_share for component in components], f32),
        np.array([component.label for component in components], np.int32),
        order >= len(discriminant),
    )


def group_terms(terms: Singles, slot_count: int) -> Singles:
    """Convert columns x entries x components to groups x columns x slots x lanes."""
    column_count, entry_count, component_count = terms.shape
    padding = (0, 0), (slot_count - entry_count, 0), (0, -component_count % GROUP_SIZE)
    shape = column_count, slot_count, -(-component_count // GROUP_SIZE), GROUP_SIZE
    return np.pad(terms, padding).reshape(shape).transpose(2, 0, 1, 3)


def _compute_terms(components: list[Component], starts: Ints) -> tuple[Singles, Singles, Singles]:
    """Return the coefficients of 1, x and x^2 in each column's u u' / noise."""
    noise = np.array([component.covariance.noise for component in components], f32).T
    loadings = np.array([component.covariance.loadings for component in components], f32)
    means = np.array([component.mean for component in components], f32).T
    intercepts = np.concatenate([loadings.transpose(1, 2, 0), -means[:, None]], axis=1)
    rows, columns = np.tril_indices(RANK + 1)
    constant = intercepts[:, rows] * intercepts[:, columns] / noise[:, None]
    constant[:, -1] += np.log(noise)
    linear = intercepts / noise[:, None]
    linear[:, -1] *= 2
    # Observing one category also observes the other columns of its feature, as 0.
    feature_sums = np.repeat(np.add.reduceat(constant, starts[:-1]), np.diff(starts), axis=0)
    return feature_sums, linear, np.reciprocal(noise[:, None])
