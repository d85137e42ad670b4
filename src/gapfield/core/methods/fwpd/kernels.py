"""Nearest-neighbor search by FWPD. The paper's names stay: w, d, d_max, alpha and delta."""

from typing import NamedTuple

import numpy as np

from gapfield.core.arrays import Bools, Doubles, Indices, Ints, Singles
from gapfield.core.kernels import simd
from gapfield.core.kernels.compiler import inlined, kernel, to_unsigned
from gapfield.core.kernels.simd import WIDTH, SimdVector
from gapfield.core.kernels.tiles import compute_differences, list_observed_features, load_column

f32 = np.float32

DISJOINT_DELTA = f32(1e30)
"""The dissimilarity of a row that has no observed feature in common with the query."""
TIE_RATIO = f32(1 + 4e-6)
"""Dissimilarities within this ratio differ only by float32 rounding."""
MIN_DELTA = 1e-12
"""The lower bound of the dissimilarity in a distance-weighted vote."""
BLOCK_SIZE = 32
"""Queries that are compared with a tile while it is in the L1 cache."""


class Neighbors(NamedTuple):
    tiles: Singles
    """NaN marks a missing value."""
    labels: Ints
    weights: Singles
    """The weight of each row's vote."""
    class_count: int
    categorical_mask: Bools
    is_dense_numeric: bool
    """No missing values and no categories, which halves the arithmetic."""
    w: Singles
    total_w: float
    d_max: float
    alpha: float
    is_distance_weighted: bool


class QueryBlock(NamedTuple):
    """A block of queries, each with its observed features and the sum of their w."""

    queries: Singles
    observed_indices: Indices
    observed_counts: Indices
    w: Singles


@inlined
def _create_query_block(neighbors: Neighbors, queries: Singles) -> QueryBlock:
    observed_indices = np.empty(queries.shape, np.int64)
    counts = np.empty(len(queries), np.int64)
    w = np.empty(len(queries), f32)
    for query in range(len(queries)):
        counts[query] = list_observed_features(queries[query], observed_indices[query])
        total = 0.0
        for feature in observed_indices[query, : counts[query]]:
            total += neighbors.w[feature]
        w[query] = total
    return QueryBlock(queries, observed_indices, counts, w)


@inlined
def _compare_tile(
    neighbors: Neighbors, tile: int, block: QueryBlock, query: int
) -> tuple[SimdVector, SimdVector]:
    """Return d^2 and the sum of w, over the features common to a query and each row of a tile."""
    # Unsigned indices skip numba's check for negative indices.
    squares, common_w = simd.broadcast(0), simd.broadcast(0)
    if neighbors.is_dense_numeric:
        for index in range(block.observed_counts[query]):
            feature = block.observed_indices[query, index]
            values = load_column(neighbors.tiles, tile, feature)
            difference = values - block.queries[query, np.uintp(feature)]
            squares += difference * difference
        return squares, simd.broadcast(block.w[query])
    for index in range(block.observed_counts[query]):
        feature = block.observed_indices[query, index]
        j = np.uintp(feature)
        difference = compute_differences(
            neighbors.tiles, tile, feature, block.queries[query, j], neighbors.categorical_mask[j]
        )
        squares += simd.select_not_nan(difference, difference * difference)
        common_w += simd.select_not_nan(difference, neighbors.w[j])
    return squares, common_w


@inlined
def _compute_deltas(neighbors: Neighbors, tile: int, block: QueryBlock, query: int) -> SimdVector:
    """delta = (1 - alpha) d / d_max + alpha (w of the features not in common) / sum(w)"""
    squares, common_w = _compare_tile(neighbors, tile, block, query)
    distance = simd.sqrt(squares) * ((1 - neighbors.alpha) / neighbors.d_max)
    penalty = simd.absolute(common_w - neighbors.total_w) * (neighbors.alpha / neighbors.total_w)
    return distance + penalty + simd.select_if_zero(common_w, DISJOINT_DELTA)


@inlined
def _replace_root(heap: Singles, size: int, value: np.float32) -> None:
    """Replace the root of the max-heap `heap[:size]` with `value`, and sift it down."""
    parent, child = 0, 1
    while child < size:
        child += child + 1 < size and heap[to_unsigned(child + 1)] > heap[to_unsigned(child)]
        if heap[to_unsigned(child)] <= value:
            break
        heap[to_unsigned(parent)] = heap[to_unsigned(child)]
        parent, child = child, 2 * child + 1
    heap[to_unsigned(parent)] = value


@inlined
def _select_smallest(heap: Singles, values: Singles) -> None:
    """Make `heap` a max-heap of the smallest `values`, padded with infinity."""
    heap[:] = np.inf
    for value in values:
        if value < heap[0]:
            _replace_root(heap, len(heap), value)


@inlined
def _collect_candidates(
    neighbors: Neighbors,
    block: QueryBlock,
    query: int,
    tile_minima: Singles,
    heap: Singles,
    deltas: Singles,
    row_indices: Ints,
) -> int:
    """Fill `heap` with the k smallest deltas. Write the candidate rows, and return their count."""
    _select_smallest(heap, tile_minima)
    # k different tiles each hold a row within this bound, so no other tile holds a neighbor.
    bound, count = heap[0] * TIE_RATIO, 0
    heap[:] = np.inf
    for tile in range(len(tile_minima)):
        if tile_minima[tile] <= bound:
            tile_deltas = deltas[count : count + WIDTH]
            simd.store(tile_deltas, 0, _compute_deltas(neighbors, tile, block, query))
            for lane in range(min(WIDTH, len(neighbors.labels) - tile * WIDTH)):
                delta = tile_deltas[lane]
                if delta <= bound:
                    deltas[count], row_indices[count] = delta, tile * WIDTH + lane
                    count += 1
                    if delta < heap[0]:
                        _replace_root(heap, len(heap), delta)
                        bound = min(bound, heap[0] * TIE_RATIO)
    return count


@inlined
def _compute_vote(
    neighbors: Neighbors, row: int, delta: np.float32, cutoff: np.float32, tied_vote: float
) -> float:
    """`cutoff` is the k-th smallest delta."""
    vote = 1.0 if delta * TIE_RATIO < cutoff else tied_vote if delta <= cutoff * TIE_RATIO else 0.0
    vote *= float(neighbors.weights[row])
    return vote / max(float(delta), MIN_DELTA) if neighbors.is_distance_weighted else vote


@inlined
def _compute_tied_vote(deltas: Singles, cutoff: np.float32, k: int) -> float:
    """The rows tied at rank k divide the votes that remain after the nearer rows."""
    nearer_count, voter_count = 0, 0
    for delta in deltas:
        nearer_count += delta * TIE_RATIO < cutoff
        voter_count += delta <= cutoff * TIE_RATIO
    return (k - nearer_count) / (voter_count - nearer_count)


@kernel
def compute_memberships(neighbors: Neighbors, queries: Singles, k_values: Indices) -> Doubles:
    """Return k_values x queries x classes. `k_values` ascend, up to at most the row count."""
    memberships = np.zeros((len(k_values), len(queries), neighbors.class_count))
    tile_minima = np.empty((min(BLOCK_SIZE, len(queries)), len(neighbors.tiles)), f32)
    heap = np.empty(k_values[-1], f32)
    deltas = np.empty(len(neighbors.labels) + WIDTH, f32)
    row_indices = np.empty(len(neighbors.labels), np.int32)
    for start in range(0, len(queries), BLOCK_SIZE):
        block = _create_query_block(neighbors, queries[start : start + BLOCK_SIZE])
        for tile in range(len(neighbors.tiles)):
            for query in range(len(block.queries)):
                tile_deltas = _compute_deltas(neighbors, tile, block, query)
                tile_minima[query, tile] = simd.reduce_min(tile_deltas)
        for query in range(len(block.queries)):
            minima = tile_minima[query]
            count = _collect_candidates(neighbors, block, query, minima, heap, deltas, row_indices)
            k = len(heap)
            for k_index in range(len(k_values) - 1, -1, -1):
                while k > k_values[k_index]:
                    k -= 1
                    _replace_root(heap, k, heap[k])
                class_votes, total = memberships[k_index, start + query], 0.0
                tied_vote = _compute_tied_vote(deltas[:count], heap[0], k)
                for index in range(count):
                    row = row_indices[index]
                    vote = _compute_vote(neighbors, row, deltas[index], heap[0], tied_vote)
                    class_votes[neighbors.labels[row]] += vote
                    total += vote
                for label in range(neighbors.class_count):
                    class_votes[label] /= total
    return memberships


@kernel
def compute_row_votes(neighbors: Neighbors, query: Singles, k: int) -> tuple[Singles, Doubles]:
    """Return each row's dissimilarity from `query` (1 x features), and its vote."""
    block = _create_query_block(neighbors, query)
    deltas = np.empty(len(neighbors.tiles) * WIDTH, f32)
    for tile in range(len(neighbors.tiles)):
        simd.store(deltas, tile, _compute_deltas(neighbors, tile, block, 0))
    deltas, heap = deltas[: len(neighbors.labels)], np.empty(k, f32)
    _select_smallest(heap, deltas)
    votes, tied_vote = np.empty(len(deltas)), _compute_tied_vote(deltas, heap[0], k)
    for row, delta in enumerate(deltas):
        votes[row] = _compute_vote(neighbors, row, delta, heap[0], tied_vote)
    return deltas, votes


@kernel
def compute_diameter(neighbors: Neighbors, values: Singles) -> float:
    """Return the maximum d between two rows. `values` holds the same rows, untiled."""
    max_square = f32(0)
    for start in range(0, len(values), BLOCK_SIZE):
        block = _create_query_block(neighbors, values[start : start + BLOCK_SIZE])
        for tile in range(start // WIDTH, len(neighbors.tiles)):
            for query in range(len(block.queries)):
                squares, _ = _compare_tile(neighbors, tile, block, query)
                max_square = max(max_square, -simd.reduce_min(squares * -1))
    return float(np.sqrt(max_square))
