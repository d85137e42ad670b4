"""Kernel density estimates of each class, with a learned distance.

Over the observed columns j, source i of class k lies at r_i = beta sum of weight_kj distance_ij.
The exponential kernel sums exp(charge_i + sum of offset_kj - r_i) over a class's sources.
The inverse-power kernel sums mass_i / (r_i + CORE_RADIUS)^3, which has a sharper peak.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gapfield.core.arrays import Bools, Doubles, Indices, Ints, Singles
from gapfield.core.kernels import simd
from gapfield.core.kernels.compiler import inlined, to_unsigned
from gapfield.core.kernels.simd import MIN_EXP, WIDTH, SimdVector, exp, log
from gapfield.core.kernels.tiles import copy_aligned
from gapfield.core.methods.auto.binning import OneHotLayout, SparseRows

f32 = np.float32
TileRange = tuple[int, int]
"""A half-open range of tile indices."""

PADDING_CHARGE = f32(-1e6)
"""The charge of a slot without a source."""
CORE_RADIUS = 0.1
MIN_DENSITY = f32(1e-30)
BLOCK_WIDTH = WIDTH // 2
"""A tile is processed as two blocks, because its sums would not stay in registers."""
L1_CACHE_COLUMNS = 96
"""The number of tile columns that fit in the L1 cache."""
SPREAD_PER_STD = 0.5
INITIAL_WEIGHT_SCALE = 4.0


class KernelDensity(NamedTuple):
    """Sources in tiles of `WIDTH` slots. Each tile holds one class."""

    positions: Singles
    spreads: Singles
    """The uncertainty of each position: its rows' variation, and that of imputed values."""
    imputed_mask: Bools
    """The columns with a nonzero spread. The others need half as many loads."""
    starts: Ints
    """The first tile of each class, followed by the tile count."""
    masses: Singles
    """The number of training rows that each source represents; 0 for a padding slot."""
    charges: Singles
    weights: Singles
    offsets: Singles
    betas: Singles


class Sources(NamedTuple):
    """Rows or prototypes, sorted by class."""

    labels: Ints
    positions: Doubles
    variances: Doubles
    masses: Doubles
    charges: Doubles


class PartitionedRows(NamedTuple):
    """Like `SparseRows`, but the `exact_counts` columns without imputed sources come first."""

    exact_counts: NDArray[np.uint32]
    counts: NDArray[np.uint32]
    columns: NDArray[np.uint32]
    values: Singles


@inlined
def partition_columns(density: KernelDensity, queries: SparseRows) -> PartitionedRows:
    """Separate loops over exact and imputed columns keep their sums in registers."""
    counts, columns, scaled = queries
    exact_counts, reordered = np.empty(len(counts), np.uint32), np.empty(columns.shape, np.uint32)
    values, imputed_mask = np.empty_like(scaled), density.imputed_mask
    for row, observed_count in enumerate(counts):
        head, tail = 0, observed_count - 1
        for entry in range(observed_count):
            is_imputed = imputed_mask[to_unsigned(columns[row, entry])]
            index = to_unsigned(head + (tail - head) * is_imputed)
            reordered[row, index], values[row, index] = columns[row, entry], scaled[row, entry]
            head, tail = head + (not is_imputed), tail - is_imputed
        exact_counts[row] = head
    return PartitionedRows(exact_counts, counts.astype(np.uint32), reordered, values)


@inlined
def compute_distances(
    density: KernelDensity, block: int, value: f32, is_imputed: bool
) -> SimdVector:
    """Approximate the mean distance from uncertain positions, without a square root."""
    distance = simd.absolute(simd.load(density.positions, block, BLOCK_WIDTH) - value)
    if not is_imputed:
        return distance
    return simd.maximum(distance, distance * 0.5 + simd.load(density.spreads, block, BLOCK_WIDTH))


@inlined
def get_first_block(density: KernelDensity, tile: int, column: int) -> int:
    return 2 * (tile * len(density.imputed_mask) + column)


@inlined
def evaluate_tiles(
    density: KernelDensity,
    queries: PartitionedRows,
    row: int,
    label: int,
    tiles: TileRange,
    distances: Singles,
    log_pulls: Singles,
) -> None:
    """Write each slot's distance, and its log exponential kernel without the class offset."""
    exact_counts, counts, columns, values = queries
    weights, beta = density.weights, density.betas[counts[row]]
    for tile in range(*tiles):
        left = right = simd.broadcast(0, BLOCK_WIDTH)
        for entry in range(exact_counts[row]):
            column, value = columns[row, entry], values[row, entry]
            block, weight = get_first_block(density, tile, column), weights[label, column]
            left += compute_distances(density, block, value, False) * weight
            right += compute_distances(density, block + 1, value, False) * weight
        for entry in range(exact_counts[row], counts[row]):
            column, value = columns[row, entry], values[row, entry]
            block, weight = get_first_block(density, tile, column), weights[label, column]
            left += compute_distances(density, block, value, True) * weight
            right += compute_distances(density, block + 1, value, True) * weight
        for block, distance in ((2 * tile, left * beta), (2 * tile + 1, right * beta)):
            simd.store(distances, block, distance)
            simd.store(log_pulls, block, simd.load(density.charges, block, BLOCK_WIDTH) - distance)


@inlined
def sum_offsets(density: KernelDensity, queries: PartitionedRows, row: int, label: int) -> f32:
    offset = f32(0)
    for entry in range(queries.counts[row]):
        offset += density.offsets[label, queries.columns[row, entry]]
    return offset


@inlined
def exponentiate_pulls(log_pulls: Singles, tiles: TileRange, min_shift: f32) -> tuple[f32, f32]:
    """Replace x by exp(x - shift), where shift = max(x, min_shift). Return shift and the sum."""
    maxima, total = simd.broadcast(min_shift, BLOCK_WIDTH), simd.broadcast(0, BLOCK_WIDTH)
    for block in range(2 * tiles[0], 2 * tiles[1]):
        maxima = simd.maximum(maxima, simd.load(log_pulls, block, BLOCK_WIDTH))
    shift = -simd.reduce_min(maxima * -1)
    for block in range(2 * tiles[0], 2 * tiles[1]):
        pulls = exp(simd.load(log_pulls, block, BLOCK_WIDTH) - shift)
        simd.store(log_pulls, block, pulls)
        total += pulls
    return shift, simd.reduce_sum(total)


@inlined
def _sum_inverse_powers(masses: Singles, distances: Singles, tiles: TileRange) -> f32:
    total = simd.broadcast(0, BLOCK_WIDTH)
    for block in range(2 * tiles[0], 2 * tiles[1]):
        r = simd.load(distances, block, BLOCK_WIDTH) + CORE_RADIUS
        total += simd.load(masses, block, BLOCK_WIDTH) / (r * r * r)
    return f32(simd.reduce_sum(total))


@inlined
def score_density(
    density: KernelDensity,
    sparse_rows: SparseRows,
    shortlist_mask: Bools,
    exponential_scores: Singles,
    inverse_power_scores: Singles,
) -> None:
    """Write the log densities of the shortlisted classes, for both kernels.

    All rows visit a few tiles at a time, so that those tiles stay in the L1 cache.
    """
    starts, masses = density.starts, density.masses
    queries = partition_columns(density, sparse_rows)
    distances, log_pulls = np.empty(len(masses), f32), np.empty(len(masses), f32)
    class_count, row_count = shortlist_mask.shape
    stride = max(L1_CACHE_COLUMNS // (queries.columns.shape[1] + density.imputed_mask.sum() + 1), 1)
    max_log_pulls, rows = np.full(row_count, PADDING_CHARGE), np.empty(row_count, np.uint32)
    shifts, pull_sums = np.empty(row_count, f32), np.empty(row_count, f32)
    power_sums = np.empty(row_count, f32)
    for label in range(class_count):
        listed_count = 0
        for row in range(row_count):
            rows[to_unsigned(listed_count)] = row
            listed_count += shortlist_mask[label, row]
        for i in range(listed_count):
            shifts[i], pull_sums[i], power_sums[i] = PADDING_CHARGE, 0, MIN_DENSITY
        for start in range(starts[label], starts[label + 1], stride):
            tiles = start, min(start + stride, starts[label + 1])
            for i in range(listed_count):
                evaluate_tiles(density, queries, rows[i], label, tiles, distances, log_pulls)
                shift, pull_sum = exponentiate_pulls(log_pulls, tiles, shifts[i])
                shifts[i], pull_sums[i] = shift, pull_sum + pull_sums[i] * exp(shifts[i] - shift)
                power_sums[i] += _sum_inverse_powers(masses, distances, tiles)
        for i in range(listed_count):
            row, shift = rows[i], shifts[i] + sum_offsets(density, queries, rows[i], label)
            max_log_pulls[row] = max(max_log_pulls[row], shift)
            exponential_scores[row, label] = shift + log(pull_sums[i])
            inverse_power_scores[row, label] = log(power_sums[i])
    for label in range(class_count):
        # Every source contributes at least `MIN_EXP` times the strongest pull.
        log_floor = log(MIN_DENSITY + MIN_EXP * f32(WIDTH * (starts[label + 1] - starts[label])))
        for row in range(row_count):
            score = exponential_scores[row, label]
            exponential_scores[row, label] = max(score, max_log_pulls[row] + log_floor)


def tile_sources(
    sources: Sources, weights: Singles, offsets: Singles, betas: Singles
) -> KernelDensity:
    """Lay out the sources, of which there may be none."""
    slots = _assign_slots(sources.labels)
    slot_count = (slots.max(initial=-1) // WIDTH + 1) * WIDTH
    indices = np.searchsorted(slots, np.arange(slot_count), "right") - 1
    masses, charges = np.zeros(slot_count, f32), np.full(slot_count, PADDING_CHARGE)
    masses[slots], charges[slots] = sources.masses, sources.charges
    positions, variances = (
        cells[indices.reshape(-1, WIDTH)].astype(f32).transpose(0, 2, 1)
        for cells in (sources.positions, sources.variances)
    )
    return KernelDensity(
        positions=copy_aligned(positions),
        spreads=copy_aligned((SPREAD_PER_STD * np.sqrt(variances)).astype(f32)),
        imputed_mask=np.any(sources.variances, axis=0),
        starts=compute_class_starts(sources.labels[indices[::WIDTH]], len(weights)),
        masses=masses,
        charges=charges,
        weights=weights,
        offsets=offsets,
        betas=betas,
    )


def build_empty_density(one_hot: OneHotLayout, class_count: int) -> KernelDensity:
    weights = np.zeros((class_count, one_hot.starts[-1]), f32)
    cells, totals = np.empty((0, weights.shape[1])), np.empty(0)
    sources = Sources(np.empty(0, np.int32), cells, cells, totals, totals)
    return tile_sources(sources, weights, weights, np.ones(len(one_hot.features) + 1, f32))


def initialize_weights(importance: Doubles, one_hot: OneHotLayout, class_count: int) -> Singles:
    """Return classes x columns, from the importance of each feature of the table."""
    shares = importance[one_hot.features] / importance[one_hot.features].sum()
    weights = INITIAL_WEIGHT_SCALE * np.sqrt(shares).repeat(np.diff(one_hot.starts))
    return np.tile(weights.astype(f32), (class_count, 1))


def compute_class_starts(labels: Ints, class_count: int) -> Ints:
    return np.searchsorted(labels, np.arange(class_count + 1)).astype(np.int32)


def _assign_slots(labels: Ints) -> Indices:
    """Return the slot of each source when every class starts a new tile."""
    padding = -np.bincount(labels) % WIDTH
    return np.arange(len(labels)) + (np.cumsum(padding) - padding)[labels]
