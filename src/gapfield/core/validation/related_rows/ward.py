"""Ward's agglomerative clustering of incomplete rows, under a learned metric."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from gapfield.core.arrays import Doubles, Indices, Ints, Singles
from gapfield.core.kernels import simd
from gapfield.core.kernels.compiler import inlined, kernel, to_unsigned
from gapfield.core.kernels.simd import SimdVector
from gapfield.core.kernels.tiles import to_tiles
from gapfield.core.samples import Samples

MAX_PAIRS = 250_000_000
"""Per round of merging. A larger table is partitioned into new blocks for each round."""
MAX_ROUNDS = 40
MIN_CLUSTERS = 5
CATEGORY_DIMENSIONS = 3
EPSILON = 1e-9
METRIC_PASS_COUNT = 4
MISSING_COST = 3
"""The cost of a missing value, relative to the squared difference within a subject."""
TILE_WIDTH = 32
"""Clusters per SIMD comparison. More would not fit the registers."""


class Merges(NamedTuple):
    """A dendrogram, in ascending order of cost."""

    costs: Singles
    parent_indices: Indices
    child_indices: Indices
    products: Doubles
    """Merges x targets: the dot product of the two clusters' mean targets."""

    def to_groups(self, row_count: int, merge_count: int | None = None) -> Ints:
        """Return the root row index of each row's cluster after `merge_count` merges."""
        roots = np.arange(row_count)
        roots[self.child_indices[:merge_count]] = self.parent_indices[:merge_count]
        while (roots != roots[roots]).any():
            roots = roots[roots]
        return roots.astype(np.int32)


class Clusters:
    """Centroids as coordinates x clusters, with NaN for a missing value."""

    def __init__(self, points: Singles, missing_costs: Singles) -> None:
        self.points, self.missing_costs = np.ascontiguousarray(points), missing_costs
        self.sizes = np.ones(points.shape[1], np.float32)
        self.rng = np.random.default_rng(0)

    def find_nearest(self) -> tuple[Indices, Singles]:
        """Return each cluster's nearest neighbor within its block, and the cost of that merge."""
        nearest, costs = np.empty(len(self.sizes), np.int64), np.empty_like(self.sizes)
        for block in self._partition_blocks():
            points, sizes = self.points.take(block, axis=1), self.sizes[block]
            neighbors, costs[block] = _find_min_cost_merges(points, sizes, self.missing_costs)
            nearest[block] = block[neighbors]
        return nearest, costs

    def merge_nearest(self, max_cost: float, targets: Doubles | None = None) -> Merges:
        """Merge mutually nearest clusters in rounds, while the cost is below `max_cost`.

        `targets` are rows x targets x components, and are averaged as their rows merge.
        """
        roots = np.arange(len(self.sizes))
        targets = np.zeros((len(roots), 0, 0)) if targets is None else targets.copy()
        rounds: list[tuple[NDArray[Any], ...]] = []
        while len(rounds) < MAX_ROUNDS:
            nearest, costs = self.find_nearest()
            indices = np.arange(len(roots))
            mutual_mask = (nearest[nearest] == indices) & (nearest > indices)
            parents = np.flatnonzero(mutual_mask & (costs < max_cost))
            children = nearest[parents]
            products = (targets[parents] * targets[children]).sum(axis=2)
            rounds.append((costs[parents], roots[parents], roots[children], products))
            if len(parents) <= len(roots) // 500 or len(roots) - len(parents) < MIN_CLUSTERS:
                break
            weights = self.sizes[children] / (self.sizes[parents] + self.sizes[children])
            targets[parents] += weights[:, None, None] * (targets[children] - targets[parents])
            left, right = self.points[:, parents], self.points[:, children]
            means = left + weights * (right - left)
            self.points[:, parents] = np.where(np.isnan(means), np.fmax(left, right), means)
            self.sizes[parents] += self.sizes[children]
            remaining = np.delete(indices, children)
            self.points, self.sizes = self.points.take(remaining, axis=1), self.sizes[remaining]
            roots, targets = roots[remaining], targets[remaining]
        arrays = list(map(np.concatenate, zip(*rounds, strict=True)))
        order = np.argsort(arrays[0], kind="stable")
        return Merges(*(array[order] for array in arrays))

    def _partition_blocks(self) -> list[Indices]:
        """Bisect the clusters along random directions, until the pairs fit `MAX_PAIRS`."""
        blocks = [np.arange(len(self.sizes))]
        imputed = np.where(np.isnan(self.points), 0, self.points)
        while len(blocks[0]) > max(MAX_PAIRS // len(self.sizes), 128):
            projected = self.rng.standard_normal(len(self.points), np.float32) @ imputed
            blocks = [block[np.argpartition(projected[block], len(block) // 2)] for block in blocks]
            blocks = [half for block in blocks for half in np.split(block, [len(block) // 2])]
        return blocks


@dataclass(frozen=True)
class Metric:
    """An embedding in which within-subject differences are similar in every coordinate."""

    feature_indices: Indices
    centers: Doubles
    spreads: Doubles
    scales: Singles
    missing_costs: Singles
    """The squared difference that is assumed where either value is missing."""

    @classmethod
    def fit(cls, samples: Samples, region: Samples, feature_indices: Indices) -> Self:
        """Standardize on `samples`, then weight by the nearest-neighbor differences in `region`."""
        values = np.sort(samples.values[:, feature_indices], axis=0)
        ranks = np.outer([0, 0.1, 0.5, 0.9, 1], np.isfinite(values).sum(axis=0) - 1).astype(int)
        minima, low, centers, high, maxima = np.take_along_axis(values, ranks, 0) / 2
        spreads = np.where(high > low, high - low, maxima - minima)
        points = _embed_rows(samples, feature_indices, centers, spreads)
        variances = np.nanvar(points, axis=1) + EPSILON
        widths = np.where(samples.space.categorical_mask[feature_indices], CATEGORY_DIMENSIONS, 1)
        scales = initial_scales = (variances * np.repeat(widths, widths)).astype(np.float32) ** -0.5
        points, mean_squares = _embed_rows(region, feature_indices, centers, spreads), variances / 3
        for _ in range(METRIC_PASS_COUNT):
            missing_costs = MISSING_COST * mean_squares * scales**2
            nearest, costs = Clusters(points * scales[:, None], missing_costs).find_nearest()
            indices = np.argsort(costs)[: len(costs) * 2 // 3]
            squares = (points[:, indices] - points[:, nearest[indices]]) ** 2
            pair_counts = np.isfinite(squares).sum(axis=1, dtype=np.float32)
            mean_squares = (np.nansum(squares, axis=1) + variances) / (pair_counts + 1)
            ratios = mean_squares / variances
            # Regularized, because a larger weight shrinks a feature's differences in the next pass.
            scales = initial_scales / np.sqrt(ratios + 0.2 * ratios.mean())
        missing_costs = MISSING_COST * mean_squares * scales**2
        return cls(feature_indices, centers, spreads, scales, missing_costs)

    def create_clusters(self, samples: Samples) -> Clusters:
        points = _embed_rows(samples, self.feature_indices, self.centers, self.spreads)
        points *= self.scales[:, None]
        return Clusters(points, self.missing_costs)


def _embed_rows(
    samples: Samples, feature_indices: Indices, centers: Doubles, spreads: Doubles
) -> Singles:
    """Return coordinates x rows: the arcsinh of numbers, and random unit vectors for categories."""
    coordinates, values = [], samples.values.T[feature_indices]
    with np.errstate(over="ignore"):
        scaled = 2 * (values / 2 - centers[:, None]) / (spreads[:, None] + 1e-300)
    numbers = np.arcsinh(np.clip(scaled, -1e6, 1e6).astype(np.float32))
    rng = np.random.default_rng(0)
    for index, count in enumerate(samples.space.category_counts[feature_indices]):
        if count:
            vectors = rng.standard_normal((CATEGORY_DIMENSIONS, count + 1), np.float32)
            vectors /= np.linalg.norm(vectors, axis=0)
            vectors[:, count] = np.nan
            coordinates.append(vectors.take(np.fmin(values[index], count).astype(np.intp), 1))
        else:
            coordinates.append(numbers[index])
    return np.vstack(coordinates)


def _find_min_cost_merges(
    points: Singles, sizes: Singles, missing_costs: Singles
) -> tuple[Indices, Singles]:
    """Ward's cost is the centroids' squared distance, times a b / (a + b) for sizes a and b."""
    incomplete_mask = np.isnan(points).any(axis=1)
    rows = np.ascontiguousarray(points[np.argsort(incomplete_mask, kind="stable")].T)
    inverse_sizes = to_tiles(np.reciprocal(sizes)[:, None], TILE_WIDTH).ravel()
    tiles, missing_costs = to_tiles(rows, TILE_WIDTH), missing_costs[incomplete_mask]
    neighbors, costs = _compare_pairs(rows, tiles, inverse_sizes, missing_costs)
    return neighbors[: len(sizes)].astype(np.int64), costs[: len(sizes)]


@kernel
def _compare_pairs(
    rows: Singles, tiles: Singles, inverse_sizes: Singles, missing_costs: Singles
) -> tuple[Singles, Singles]:
    """Compare each tile with its own rows and all later rows. Ties go to the lowest index."""
    neighbors = np.zeros(len(inverse_sizes), np.float32)
    min_costs, costs = neighbors + np.float32(np.inf), np.empty(TILE_WIDTH, np.float32)
    for tile in range(len(tiles)):
        start = tile * TILE_WIDTH
        for row in range(start, len(rows)):
            squares = _compute_squared_distances(rows, to_unsigned(row), tiles, tile, missing_costs)
            divisors = simd.load(inverse_sizes, tile, TILE_WIDTH) + inverse_sizes[to_unsigned(row)]
            cost = squares / divisors
            if row >= start + TILE_WIDTH:
                old = simd.load(min_costs, tile, TILE_WIDTH)
                new = simd.minimum(old, cost)
                offsets = simd.select_if_zero(
                    old - new, simd.load(neighbors, tile, TILE_WIDTH) - row
                )
                simd.store(min_costs, tile, new)
                simd.store(neighbors, tile, offsets + row)
            if simd.reduce_min(cost) < min_costs[to_unsigned(row)]:
                simd.store(costs, 0, cost)
                for other in range(start, min(start + TILE_WIDTH, len(rows))):
                    if costs[to_unsigned(other - start)] < min_costs[row] and other != row:
                        neighbors[row], min_costs[row] = other, costs[other - start]
    return neighbors, min_costs


@inlined
def _compute_squared_distances(
    rows: Singles, row: int, tiles: Singles, tile: int, missing_costs: Singles
) -> SimdVector:
    """Only the last `len(missing_costs)` axes may contain NaN."""
    squares, axis_count = simd.broadcast(0, TILE_WIDTH), rows.shape[1]
    complete_count = axis_count - len(missing_costs)
    for axis in range(complete_count):
        delta = simd.load(tiles, tile * axis_count + axis, TILE_WIDTH) - rows[row, axis]
        squares += delta * delta
    for index in range(len(missing_costs)):
        axis = complete_count + index
        delta = (
            simd.load(tiles, tile * axis_count + axis, TILE_WIDTH) - rows[row, to_unsigned(axis)]
        )
        missing_cost = simd.broadcast(missing_costs[index], TILE_WIDTH)
        penalty = missing_cost - simd.select_not_nan(delta, missing_cost)
        squares += simd.maximum(penalty, delta * delta)
    return squares
