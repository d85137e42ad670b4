"""Decision trees over uint8 columns: scoring, and the growth of one tree."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gapfield.core.arrays import Bools, Bytes, Doubles, Ints, Singles
from gapfield.core.kernels import simd
from gapfield.core.kernels.compiler import inlined, to_unsigned
from gapfield.core.kernels.simd import REGISTER_WIDTH

f32 = np.float32
u8 = np.uint8

STAT_COUNT = 4
"""The statistics of a row or a set of rows: three sketched gradients and a Hessian."""
FIRST_LEAF = 128
"""A child index below this is a later node of the tree; any other is a leaf."""
COLUMN, LOW, SPAN, INSIDE, OUTSIDE = range(5)
MIN_VECTORIZED_ROWS = 6
BYTE_VECTOR_WIDTH = 128
TREES_PER_PASS = 8
"""The number of trees whose leaf values are added in one pass over the rows."""
COARSE_BIN_COUNT = 32
HESSIAN_EPSILON = f32(1e-5)
"""A smaller Hessian is rounding error from the subtraction of two histograms."""


class Trees(NamedTuple):
    features: Ints
    """The source feature of each column."""
    starts: Ints
    codes: Bytes
    """From a column's start: the code for each bin of its feature. 0 means missing."""
    nodes: Ints
    """Trees x nodes x fields. A code from `LOW` to `LOW + SPAN` leads to the child `INSIDE`."""
    leaf_values: Singles
    """Trees x leaves x outputs. Two classes have one output, the logit of the second."""


@inlined
def score_trees(trees: Trees, bins: Ints, scores: Singles) -> None:
    """Write the sum of each row's leaf values."""
    features, starts, codes, nodes, leaf_values = trees
    row_count, class_count = scores.shape
    is_vectorized = row_count >= MIN_VECTORIZED_ROWS
    # Padding to whole vectors is faster than a scalar remainder loop.
    vector_count = -(-row_count // BYTE_VECTOR_WIDTH)
    padded_count = vector_count * BYTE_VECTOR_WIDTH if is_vectorized else row_count
    columns = np.zeros((len(features), padded_count), u8)
    for column, feature in enumerate(features):
        for row in range(row_count):
            index = to_unsigned(starts[column] + bins[row, to_unsigned(feature)])
            columns[column, row] = codes[index]
    output_count, leaves = leaf_values.shape[2], np.empty((len(nodes), padded_count), u8)
    sums = np.zeros((-(-output_count // REGISTER_WIDTH), row_count, REGISTER_WIDTH), f32)
    if not is_vectorized:
        _traverse_trees(nodes, columns, leaves)
    for start in range(0, len(nodes), TREES_PER_PASS):
        tree_count = min(TREES_PER_PASS, len(nodes) - start)
        if is_vectorized:
            for tree in range(start, start + tree_count):
                find_leaves(nodes, tree, columns, 0, leaves[tree])
        # Constant arguments let the compiler specialize the loops.
        if tree_count < TREES_PER_PASS:
            _add_leaves(leaf_values, leaves, start, tree_count, output_count, sums)
        elif output_count == 1:
            _add_leaves(leaf_values, leaves, start, TREES_PER_PASS, 1, sums)
        else:
            _add_leaves(leaf_values, leaves, start, TREES_PER_PASS, output_count, sums)
    for output in range(output_count):
        block, lane = output // REGISTER_WIDTH, output % REGISTER_WIDTH
        label = to_unsigned(class_count - output_count + output)
        for row in range(row_count):
            scores[row, label] = sums[block, row, lane]


@inlined
def _add_leaves(
    values: Singles, leaves: Bytes, start: int, tree_count: int, output_count: int, sums: Singles
) -> None:
    tree_stride, row_count = values.shape[1] * output_count, sums.shape[1]
    for block in range(-(-output_count // REGISTER_WIDTH)):
        for row in range(row_count):
            total = simd.load(sums, block * row_count + row, REGISTER_WIDTH)
            for i in range(tree_count):
                offset = (start + i) * tree_stride + block * REGISTER_WIDTH
                offset += leaves[np.uintp(start + i), row] * output_count
                total += simd.load_partial(values, offset, output_count - block * REGISTER_WIDTH)
            simd.store(sums, block * row_count + row, total)


@inlined
def _traverse_trees(nodes: Ints, columns: Bytes, leaves: Bytes) -> None:
    """Advance a row through all trees in lockstep, so that their loads overlap."""
    pending = np.empty(len(nodes), np.uint32)
    for row in range(leaves.shape[1]):
        pending_count = len(nodes)
        for i in range(pending_count):
            leaves[i, row], pending[i] = 0, i
        while pending_count:
            next_count = 0
            for i in range(pending_count):
                tree, node = pending[i], leaves[pending[i], row]
                code = columns[to_unsigned(nodes[tree, node, COLUMN]), row]
                is_outside = u8(code - nodes[tree, node, LOW]) > u8(nodes[tree, node, SPAN])
                child = nodes[tree, node, to_unsigned(INSIDE + is_outside)]
                leaves[tree, row], pending[to_unsigned(next_count)] = child % FIRST_LEAF, tree
                next_count += child < FIRST_LEAF
            pending_count = next_count


@inlined
def find_leaves(nodes: Ints, tree: int, columns: Bytes, first_row: int, leaves: Bytes) -> None:
    """Write the leaf of each row from `first_row`.

    All rows visit every node, because one instruction then advances 32 rows or more.
    """
    leaves[:] = 0
    for node in range(nodes.shape[1]):
        current, column = u8(node), to_unsigned(nodes[tree, node, COLUMN])
        low, span = u8(nodes[tree, node, LOW]), u8(nodes[tree, node, SPAN])
        outside = u8(nodes[tree, node, OUTSIDE])
        toggle_bits = u8(nodes[tree, node, INSIDE] ^ outside)
        for row in range(len(leaves)):
            code = columns[column, np.uintp(first_row) + np.uintp(row)]
            # Bit masks keep the arithmetic in uint8; a conditional expression would be widened.
            child = outside ^ (toggle_bits & u8(255 * (u8(code - low) <= span)))
            leaves[row] = u8(child) if leaves[row] == current else leaves[row]
    for row in range(len(leaves)):
        leaves[row] -= FIRST_LEAF


class CodeTable(NamedTuple):
    """The training table, encoded for the trees."""

    codes: Bytes
    """Columns x rows."""
    bin_counts: Ints
    unordered_mask: Bools


class TreeConfig(NamedTuple):
    max_leaves: int
    ridge: float
    min_hessian: float


@inlined
def grow_tree(
    table: CodeTable,
    first_row: int,
    sketch: Singles,
    candidates: Ints,
    phases: Doubles,
    config: TreeConfig,
    nodes: Ints,
    gains: Singles,
) -> None:
    """Write the nodes of one tree, grown by always splitting the leaf with the highest gain.

    `sketch` holds the statistics of each row from `first_row`. A leaf selects its column among
    `candidates` on coarse bins, then its threshold on all bins. Each gain is added to
    `gains[column, threshold]`.
    """
    codes, bin_counts, unordered_mask = table
    coarse_codes, coarse_counts = _coarsen_bins(table, first_row, len(sketch), candidates, phases)
    max_leaves, candidate_mask = config.max_leaves, unordered_mask[candidates]
    nodes[:, :INSIDE], nodes[:, INSIDE:] = 0, FIRST_LEAF
    histograms = np.empty((max_leaves, len(candidates), COARSE_BIN_COUNT, STAT_COUNT), f32)
    fine_histogram, splits = np.empty((1, 256, STAT_COUNT), f32), _allocate_splits(len(candidates))
    # Each leaf has a range of `rows`, a histogram, a parent (node, field), and a best split.
    rows, scratch = np.arange(len(sketch)).astype(np.uint32), np.empty(len(sketch), np.uint32)
    starts, ends = np.zeros(max_leaves, np.int64), np.full(max_leaves, len(sketch))
    histogram_indices, parents = np.arange(max_leaves), np.zeros((max_leaves, 2), np.int64)
    best_gains, best_splits = np.zeros(max_leaves, f32), np.zeros(max_leaves, np.int64)
    smaller = larger = 0
    for node in range(max_leaves - 1):
        leaf_rows = rows[starts[smaller] : ends[smaller]]
        _fill_histogram(histograms[node], coarse_codes, sketch, leaf_rows)
        if node:  # the larger child's histogram is its parent's minus its sibling's
            parent = histograms[histogram_indices[larger]].ravel()
            sibling = histograms[node].ravel()
            for i in range(len(parent)):
                parent[i] -= sibling[i]
        for side in range(min(node + 1, 2)):
            leaf = larger if side else smaller
            histogram = histograms[histogram_indices[leaf]]
            best = _find_best_split(histogram, coarse_counts, candidate_mask, config, splits)
            best_gains[leaf], best_splits[leaf] = best

        leaf, new_leaf = 0, node + 1
        for other_leaf in range(new_leaf):
            leaf = other_leaf if best_gains[other_leaf] > best_gains[leaf] else leaf
        if best_gains[leaf] <= 0:
            break
        gain, split = best_gains[leaf], best_splits[leaf]
        column, leaf_rows = candidates[split >> 16], rows[starts[leaf] : ends[leaf]]
        column_codes, selection = codes[column, first_row:], slice(column, column + 1)
        if bin_counts[column] > coarse_counts[split >> 16]:
            fine_histogram[:] = 0
            for row in leaf_rows:
                simd.add(fine_histogram, column_codes[row], simd.load(sketch, row, STAT_COUNT))
            gain, split = _find_best_split(
                fine_histogram, bin_counts[selection], unordered_mask[selection], config, splits
            )
        low, high = split >> 8 & 255, split & 255
        gains[column, high] += gain
        outside_count = _partition_rows(leaf_rows, scratch, column_codes, low, high)

        if node:
            nodes[parents[leaf, 0], parents[leaf, 1]] = node
        nodes[node, COLUMN], nodes[node, LOW], nodes[node, SPAN] = column, low, high - low
        for child, field in ((new_leaf, INSIDE), (leaf, OUTSIDE)):
            nodes[node, field] = FIRST_LEAF + child
            parents[child, 0], parents[child, 1] = node, field
        boundary = starts[leaf] + outside_count
        starts[new_leaf], ends[new_leaf], ends[leaf] = boundary, ends[leaf], boundary
        is_smaller = 2 * outside_count < len(leaf_rows)
        smaller, larger = (leaf, new_leaf) if is_smaller else (new_leaf, leaf)
        histogram_indices[larger], histogram_indices[smaller] = histogram_indices[leaf], new_leaf


@inlined
def _coarsen_bins(
    table: CodeTable, first_row: int, row_count: int, candidates: Ints, phases: Doubles
) -> tuple[Bytes, Ints]:
    """Merge adjacent bins. `phases` shift the bin edges, so that they differ between trees."""
    coarse_codes = np.empty((len(candidates), row_count), u8)
    bin_counts = np.empty(len(candidates), np.int32)
    for slot, column in enumerate(candidates):
        max_code, shift = table.bin_counts[column] - 1, 0
        while (max_code + (2 << shift) - 2) >> shift >= COARSE_BIN_COUNT:
            shift += 1
        offset = np.uint16((1 << shift) - 1 + int(phases[slot] * (1 << shift)))
        scale, codes = np.uint16((1 << 16) >> shift), table.codes[column, first_row:]
        bin_counts[slot] = ((max_code + offset) >> shift) + 1
        for row in range(row_count):
            merged = u8(np.uint16(codes[row] + offset) * scale >> 16 if shift else codes[row])
            coarse_codes[slot, row] = merged if codes[row] else u8(0)
    return coarse_codes, bin_counts


@inlined
def _fill_histogram(
    histogram: Singles, codes: Bytes, sketch: Singles, rows: NDArray[np.uint32]
) -> None:
    histogram.ravel()[:] = 0
    for row in rows:
        stats = simd.load(sketch, row, STAT_COUNT)
        for slot in range(len(codes)):
            simd.add(histogram, slot * COARSE_BIN_COUNT + codes[slot, row], stats)


@inlined
def _partition_rows(
    rows: NDArray[np.uint32], scratch: NDArray[np.uint32], codes: Bytes, low: int, high: int
) -> int:
    """Move the rows with a code from `low` to `high` to the end, and count the other rows."""
    outside_count = inside_count = 0
    for row in rows:
        is_inside = bool(u8(codes[row] - low) <= u8(high - low))
        rows[to_unsigned(outside_count)] = scratch[to_unsigned(inside_count)] = row
        outside_count, inside_count = outside_count + (not is_inside), inside_count + is_inside
    for i in range(inside_count):
        rows[to_unsigned(outside_count + i)] = scratch[i]
    return outside_count


class _SplitBuffer(NamedTuple):
    """All candidate splits of one leaf, so that one vectorized loop can score them."""

    stats: Singles
    """The summed statistics of the rows inside each split."""
    codes: Ints
    """One byte each for the column's slot, the lowest bin inside, and the highest."""
    scores: Singles


@inlined
def _allocate_splits(column_count: int) -> _SplitBuffer:
    capacity = 3 * max(column_count * COARSE_BIN_COUNT, 256)
    stats = np.empty(capacity * STAT_COUNT, f32)
    return _SplitBuffer(stats, np.empty(capacity, np.int32), np.empty(capacity, f32))


@inlined
def _list_splits(
    histogram: Singles, bin_counts: Ints, unordered_mask: Bools, splits: _SplitBuffer
) -> int:
    """List each prefix of the bins, without and with the missing bin, and each single category."""
    stats, codes, _ = splits
    split_count = 0
    for slot, bin_count in enumerate(bin_counts):
        start = slot * histogram.shape[1]
        has_missing = histogram[slot, 0, STAT_COUNT - 1] >= HESSIAN_EPSILON
        for low in range(1, -1 if has_missing else 0, -1):
            prefix_sum = simd.load(histogram, start, STAT_COUNT) * (1 - low)
            for high in range(1, bin_count):
                prefix_sum += simd.load(histogram, start + high, STAT_COUNT)
                simd.store(stats, split_count, prefix_sum)
                codes[to_unsigned(split_count)] = slot << 16 | low << 8 | high
                split_count += 1
        for category in range(1, bin_count * unordered_mask[slot]):
            simd.store(stats, split_count, simd.load(histogram, start + category, STAT_COUNT))
            codes[to_unsigned(split_count)] = slot << 16 | category << 8 | category
            split_count += 1
    return split_count


@inlined
def _score_leaf(g0: f32, g1: f32, g2: f32, hessian: f32, ridge: float) -> f32:
    """Return twice the loss reduction of a Newton step, for these summed gradients and Hessian."""
    return (g0 * g0 + g1 * g1 + g2 * g2) / (hessian + f32(ridge))


@inlined
def _find_best_split(
    histogram: Singles,
    bin_counts: Ints,
    unordered_mask: Bools,
    config: TreeConfig,
    splits: _SplitBuffer,
) -> tuple[f32, int]:
    """Return the gain and the code of the best split. `histogram` is columns x bins x stats."""
    stats, codes, scores = splits
    total = simd.broadcast(0, STAT_COUNT)
    for bin_index in range(bin_counts[0]):
        total += simd.load(histogram, bin_index, STAT_COUNT)
    simd.store(stats, 0, total)
    sum0, sum1, sum2, hessian_sum = stats[0], stats[1], stats[2], stats[3]
    if hessian_sum < 2 * config.min_hessian:
        return f32(0), 0
    split_count = _list_splits(histogram, bin_counts, unordered_mask, splits)
    for i in range(split_count):
        g0, g1, g2, hessian = stats[4 * i], stats[4 * i + 1], stats[4 * i + 2], stats[4 * i + 3]
        score = _score_leaf(g0, g1, g2, hessian, config.ridge)
        score += _score_leaf(sum0 - g0, sum1 - g1, sum2 - g2, hessian_sum - hessian, config.ridge)
        scores[i] = score if min(hessian, hessian_sum - hessian) >= f32(config.min_hessian) else 0
    # Positive floats sort like their bit patterns, and only an integer maximum vectorizes.
    max_key = 0
    for i in range(split_count):
        max_key = max(max_key, int(f32(scores[i]).view(np.int32)) << 16 | 0xFFFF - i)
    if not max_key:
        return f32(0), 0
    best_index = 0xFFFF - (max_key & 0xFFFF)
    gain = scores[best_index] - _score_leaf(sum0, sum1, sum2, hessian_sum, config.ridge)
    return max(gain, f32(0)), int(codes[best_index])
