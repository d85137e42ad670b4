"""Conversion of a flat list of cells to a matrix, by decoding its MessagePack form in a kernel.

With library conversions instead, binding and predicting 2,000 JSON records of 10 to 20 features
takes 12 to 16% longer (`pyarrow.array`) or 18 to 25% longer (`numpy.array`).
"""

from collections.abc import Mapping, Sequence
from operator import getitem, itemgetter
from typing import Any

import msgspec
import numpy as np

from gapfield.core.arrays import Bytes, Doubles, Indices
from gapfield.core.kernels.compiler import inlined, kernel, to_unsigned

_MIN_CELLS_TO_PACK = 100
_FLOAT_64, _STR_8, _STR_32 = 0xCB, 0xD9, 0xDB
_SIZE_BY_TAG = np.ones(256, np.int64)
"""Encoded size in bytes, excluding array items and the payload of str 8, 16 and 32."""
_SIZE_BY_TAG[0xA0:0xC0] += np.arange(32)
_SIZE_BY_TAG[[0xCC, 0xD0, _STR_8]] = 2
_SIZE_BY_TAG[[0xCD, 0xD1, 0xDA, 0xDC]] = 3
_SIZE_BY_TAG[[0xCE, 0xD2, _STR_32, 0xDD]] = 5
_SIZE_BY_TAG[[_FLOAT_64, 0xCF, 0xD3]] = 9

_encode_msgpack = msgspec.msgpack.Encoder().encode


def to_matrix(
    cells: list[Any],
    record_size: int,
    cell_indices: Sequence[int],
    code_maps: Sequence[Mapping[Any, float]],
) -> Doubles:
    """Convert row-major `cells`, with `record_size` cells per record.

    Column j takes the cell `cell_indices[j]` of each record, and `cell_indices` is a permutation
    of the leading indices. The last `len(code_maps)` columns are categorical, and look up their
    cells in `code_maps`. The other columns hold floats and `None`.
    """
    numeric_count = len(cell_indices) - len(code_maps)
    if 0 < len(cells) < _MIN_CELLS_TO_PACK:
        # The extra index makes `itemgetter` return a tuple for a single column too.
        rows, select_cells = [], itemgetter(*cell_indices, 0)
        for start in range(0, len(cells), record_size):
            row = select_cells(cells[start : start + record_size])
            rows.append([*row[:numeric_count], *map(getitem, code_maps, row[numeric_count:])])
        return np.array(rows, np.float64)
    values = np.empty((len(cells) // record_size, len(cell_indices)))
    categories = _unpack_cells(
        _encode_msgpack(cells), record_size, np.argsort(cell_indices), numeric_count, values
    )
    if code_maps:
        codes = [code_maps[map_index][cells[index]] for index, map_index in categories.tolist()]
        _replace_indices(values, numeric_count, np.array(codes, np.float64))
    return values


@kernel
def _unpack_cells(
    packed: bytes, record_size: int, column_indices: Indices, numeric_count: int, values: Doubles
) -> Indices:
    """Fill `values` with numbers, and with indices into the returned distinct categories.

    Each returned row holds the index of a category's first cell and the index of its code map.
    """
    data = np.frombuffer(packed, np.uint8)
    row_count, column_count = values.shape
    capacity = row_count * (column_count - numeric_count)
    categories, category_offsets = np.empty((capacity, 2), np.int64), np.empty(capacity, np.int64)
    bucket_count = 1
    while bucket_count < 2 * capacity:
        bucket_count *= 2
    hash_table = np.full(bucket_count, -1, np.int32)
    bits, category_count, offset = values.view(np.uint64), 0, _SIZE_BY_TAG[data[0]]
    for row in range(row_count):
        for cell_index in range(column_count):
            column = to_unsigned(column_indices[cell_index])
            if column < numeric_count:
                if data[np.uint64(offset)] == _FLOAT_64:
                    bits[row, column] = _read_big_endian(data, offset + 1, 8)
                    offset += 9
                else:
                    values[row, column] = np.nan
                    offset += 1
                continue
            size, map_index = _read_size(data, offset), column - numeric_count
            bucket = _hash_bytes(data, offset, size, cell_index) & (bucket_count - 1)
            index = hash_table[bucket]
            while index >= 0:
                if categories[index, 1] == map_index and _is_same_cell(
                    data, category_offsets[index], offset, size
                ):
                    break
                bucket = (bucket + 1) & (bucket_count - 1)
                index = hash_table[bucket]
            if index < 0:
                hash_table[bucket] = index = category_count
                categories[index, 0] = row * record_size + cell_index
                categories[index, 1] = map_index
                category_offsets[index] = offset
                category_count += 1
            values[row, column] = index
            offset += size
        for _ in range(column_count, record_size):
            offset += _read_size(data, offset)
    return categories[:category_count]


@kernel
def _replace_indices(values: Doubles, numeric_count: int, codes: Doubles) -> None:
    for row in range(len(values)):
        for column in range(numeric_count, values.shape[1]):
            values[row, column] = codes[to_unsigned(values[row, column])]


@inlined
def _read_size(data: Bytes, offset: int) -> int:
    tag = data[offset]
    size: int = _SIZE_BY_TAG[tag]
    if _STR_8 <= tag <= _STR_32:
        size += np.int64(_read_big_endian(data, offset + 1, size - 1))  # type: ignore[assignment]
    return size


@inlined
def _read_big_endian(data: Bytes, offset: int, size: int) -> Any:
    number = np.uint64(0)
    for index in range(size):
        number = number << np.uint64(8) | np.uint64(data[np.uint64(offset + index)])
    return number


@inlined
def _hash_bytes(data: Bytes, offset: int, size: int, seed: int) -> int:
    """FNV-1a, xor-folded so that the low bits depend on the high bits."""
    state = (seed + 1) * 0x1F3D5B79A3C1
    for index in range(offset, offset + size):
        state = (state ^ int(data[np.uint64(index)])) * 0x100000001B3
    return state ^ state >> 32


@inlined
def _is_same_cell(data: Bytes, earlier_offset: int, offset: int, size: int) -> bool:
    """One `size` suffices, because cells of different sizes differ in their headers."""
    difference = 0
    for index in range(size):
        earlier_byte = data[np.uint64(earlier_offset + index)]
        difference |= int(earlier_byte ^ data[np.uint64(offset + index)])
    return difference == 0
