"""The memory layout of sources: tiles of `WIDTH` rows, feature-major within a tile."""

import numpy as np

from gapfield.core.arrays import Indices, Singles
from gapfield.core.kernels import simd
from gapfield.core.kernels.compiler import inlined
from gapfield.core.kernels.simd import WIDTH, SimdVector

CACHE_LINE_BYTES = 64


def to_tiles(rows: Singles, width: int = WIDTH) -> Singles:
    """Return tiles x features x lanes. The last tile is padded with copies of the last row."""
    row_count, feature_count = rows.shape
    full_count = row_count // width
    tiles = _allocate_aligned(-(-row_count // width) * feature_count * width)
    tiles = tiles.reshape(-1, feature_count, width)
    row_major = tiles.transpose(0, 2, 1)
    row_major[:full_count] = rows[: full_count * width].reshape(full_count, width, feature_count)
    row_major[full_count:] = rows[np.minimum(full_count * width + np.arange(width), row_count - 1)]
    return tiles


def from_tiles(tiles: Singles, row_indices: Indices) -> Singles:
    return np.ascontiguousarray(tiles[row_indices // WIDTH, :, row_indices % WIDTH])


def copy_aligned(array: Singles) -> Singles:
    """Return a copy that starts on a cache line."""
    copy = _allocate_aligned(array.size).reshape(array.shape)
    copy[...] = array
    return copy


def _allocate_aligned(size: int) -> Singles:
    """A load that straddles two cache lines takes twice as long."""
    buffer = np.empty(size + CACHE_LINE_BYTES // 4, np.float32)
    start = -buffer.ctypes.data % CACHE_LINE_BYTES // 4
    return buffer[start : start + size]


@inlined
def load_column(tiles: Singles, tile: int, feature: int) -> SimdVector:
    return simd.load(tiles, tile * tiles.shape[1] + feature)


@inlined
def find_minimum(values: Singles) -> np.float32:
    vector_count, minima = len(values) // WIDTH, simd.broadcast(np.inf)
    for index in range(vector_count):
        minima = simd.minimum(minima, simd.load(values, index))
    result = np.float32(simd.reduce_min(minima))
    for value in values[vector_count * WIDTH :]:
        result = min(result, value)
    return result


@inlined
def list_observed_features(query: Singles, feature_indices: Indices) -> int:
    """Write the observed features to the start of `feature_indices`, and return their count."""
    observed_count = 0
    for feature in range(len(query)):
        feature_indices[observed_count] = feature
        observed_count += not np.isnan(query[feature])
    return observed_count


@inlined
def compute_differences(
    tiles: Singles, tile: int, feature: int, value: np.float32, is_categorical: bool
) -> SimdVector:
    """Return each row's signed difference from `value`: 0 or 1 for a category, NaN if missing."""
    difference = load_column(tiles, tile, feature) - value
    return simd.minimum(simd.absolute(difference), 1) if is_categorical else difference
