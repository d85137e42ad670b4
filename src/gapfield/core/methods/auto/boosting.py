"""Gradient boosting with early stopping, and target statistics for high-cardinality features."""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from gapfield.core.arrays import Bytes, Doubles, Indices, Ints, Singles
from gapfield.core.kernels.compiler import inlined, kernel
from gapfield.core.kernels.simd import exp
from gapfield.core.methods.auto.binning import MAX_BIN, BinnedRows, compute_starts
from gapfield.core.methods.auto.monotonic import constrain_leaves, list_ordered_leaves
from gapfield.core.methods.auto.naive_bayes import to_probability
from gapfield.core.methods.auto.row_keys import compute_subject_keys, draw_uniform
from gapfield.core.methods.auto.trees import (
    COARSE_BIN_COUNT,
    COLUMN,
    CodeTable,
    TreeConfig,
    Trees,
    find_leaves,
    grow_tree,
)

f32 = np.float32

TABLE_SIZES, LEARNING_RATES = (5000, 30_000, 200_000), (0.03, 0.06, 0.1)
"""The rates are twice as high with more than two classes."""
FINAL_RATE_FACTOR = 1.2
"""On a large table early stopping underestimates the tree count, so the final fit compensates."""
MAX_STEP = 4.0
RIDGE = 5.0
MIN_HESSIAN = 0.7
BASE_LEAF_COUNT = 20
"""For 10,000 rows. Other tables get from 6 to 100."""
MAX_TREES = 600
MAX_LEAF_VALUES = 2_000_000
VALIDATION_INTERVAL = 20
EARLY_STOPPING_ROUNDS = 60
MIN_RELATIVE_IMPROVEMENT = 1e-3
COLUMN_SAMPLE_RATE = 0.5
MAX_CANDIDATE_COLUMNS = 32
SPLIT_ROWS_PER_CLASS = 5_000
"""Splits are chosen on this many rows, or on 1/16 of a larger table. Leaf values use all rows."""
SKETCH_SIZE = 3
"""Splits are chosen on this many random projections of the gradients, for any class count."""
MAX_LOW_CARDINALITY = 8
PRIOR_ROW_COUNT = 10.0
ORDERED_BLOCK_COUNT = 16


class BoostingResult(NamedTuple):
    trees: Trees
    memberships: Singles
    """Of the training rows."""
    gains: Singles
    """Features x bins: the training loss reduction of the splits after each bin."""


class _TreeColumn(NamedTuple):
    feature: int
    bin_codes: Bytes
    training_codes: Bytes
    is_unordered: bool


class TreeSamples(NamedTuple):
    """The random choices for a sequence of trees."""

    first_rows: Indices
    window_size: int
    """A tree chooses its splits on this many rows, starting at its first row."""
    candidates: Ints
    phases: Doubles
    projections: Singles


class _Booster:
    """The state of one fit. In `table` and `logits`, held-out rows follow the training rows."""

    def __init__(
        self,
        rows: BinnedRows,
        held_out: BinnedRows,
        columns: list[_TreeColumn],
        order: Indices,
        directions: Indices,
    ) -> None:
        self.directions = directions[[column.feature for column in columns]]
        row_count, class_count = len(rows), rows.space.class_count
        self.table, self.held_out = _build_code_table(columns, order, held_out), held_out
        self.labels, self.weights = rows.labels[order], rows.weights[order]
        base_logits = np.diff(rows.log_shares) if class_count == 2 else rows.log_shares
        self.logits = np.repeat(base_logits[:, None], row_count + len(held_out), axis=1)
        self.gains = np.zeros((len(columns), MAX_BIN + 1), f32)
        split_row_count = max(SPLIT_ROWS_PER_CLASS * min(class_count, 6), row_count // 16)
        self.window_size = min(row_count, split_row_count)
        scale = float(np.sqrt(min(row_count / 5000, 1)))  # less regularization for a small table
        max_leaves = int(np.clip(BASE_LEAF_COUNT * (row_count / 10_000) ** 0.35, 6, 100))
        self.config = TreeConfig(max_leaves, RIDGE * scale, MIN_HESSIAN * scale)
        rate, ridge = float(np.interp(row_count, TABLE_SIZES, LEARNING_RATES)), RIDGE * scale
        if not len(held_out):
            rate *= float(np.interp(row_count, (5000, 15_000), (1, FINAL_RATE_FACTOR)))
        self.step = (rate, ridge) if class_count == 2 else (2 * rate, ridge / 2)

    def add_trees(
        self, tree_count: int, column_priors: Doubles, streams: list[np.random.Generator]
    ) -> tuple[Ints, Singles]:
        """Return the new nodes and leaf values. Columns are sampled in proportion to the priors.

        With one stream for each kind of draw, a tree's draws do not depend on `tree_count`.
        """
        candidate_count = np.ceil(COLUMN_SAMPLE_RATE * len(column_priors))
        candidate_count = int(np.clip(candidate_count, 2, MAX_CANDIDATE_COLUMNS))
        sort_keys = streams[0].exponential(size=(tree_count, len(column_priors))) / column_priors
        candidates = sort_keys.argsort()[:, :candidate_count].astype(np.int32, order="C")
        first_rows = (
            streams[1].random(tree_count) * (len(self.labels) - self.window_size + 1)
        ).astype(int)
        projections = _sample_projections(tree_count, len(self.logits), streams[2])
        phases = streams[3].random(candidates.shape)
        samples = TreeSamples(first_rows, self.window_size, candidates, phases, projections)
        if not self.directions.any():
            return self._boost(samples, self.logits)
        trees = [self._add_monotonic_tree(samples, index) for index in range(tree_count)]
        nodes, values = map(np.concatenate, zip(*trees, strict=True))
        return nodes, values

    def _boost(self, samples: TreeSamples, logits: Singles) -> tuple[Ints, Singles]:
        data = self.table, self.labels, self.weights
        return _boost_trees(*data, samples, self.config, self.step, logits, self.gains)

    def _add_monotonic_tree(self, samples: TreeSamples, index: int) -> tuple[Ints, Singles]:
        """Grow one tree, and pool the leaves whose values are out of order."""
        one = slice(index, index + 1)
        first_rows, window_size, candidates, phases, projections = samples
        sample = TreeSamples(
            first_rows[one], window_size, candidates[one], phases[one], projections[one]
        )
        nodes, values = self._boost(sample, self.logits.copy())
        leaves = _find_tree_leaves(nodes, self.table.codes)
        memberships = to_probability(self.logits[0, : len(self.labels)].astype(np.float64))
        hessians = self.weights * memberships * (1 - memberships)
        weights = np.bincount(leaves[: len(hessians)], hessians, values.shape[1]) + self.step[1]
        pairs = list_ordered_leaves(nodes[0], self.directions)
        values[0, :, 0] = constrain_leaves(values[0, :, 0], weights.astype(np.float64), *pairs)
        self.logits += values[0, leaves, 0]
        return nodes, values

    def compute_held_out_loss(self) -> float:
        rows = self.held_out
        memberships = _to_memberships(self.logits[:, len(self.labels) :], rows.space.class_count)
        return float(-rows.weights @ np.log(memberships[np.arange(len(rows)), rows.labels] + 1e-9))


def fit_trees(
    rows: BinnedRows, feature_prior: Doubles, directions: Indices, stopping: BinnedRows | int
) -> BoostingResult:
    """`stopping` is the number of trees, or the held-out rows for early stopping."""
    order, class_count = np.argsort(rows.keys), rows.space.class_count
    rng = np.random.default_rng(0)
    used_features = np.flatnonzero(feature_prior).tolist()
    columns = [column for index in used_features for column in _encode_feature(rows, index, rng)]
    features = np.array([column.feature for column in columns])
    if isinstance(stopping, int):
        held_out, max_trees = rows.select_rows(order[:0]), stopping
    else:
        held_out, max_trees = stopping, MAX_TREES
    booster = _Booster(rows, held_out, columns, order, directions)
    max_trees = min(max_trees, MAX_LEAF_VALUES // (booster.config.max_leaves * class_count))

    streams = rng.spawn(4)
    batches, tree_count, logits, gains = [], max_trees, booster.logits, booster.gains
    if isinstance(stopping, int):
        batches.append(booster.add_trees(max_trees, feature_prior[features], streams))
    else:
        best_loss = np.inf
        for start, end in pairwise([0, *range(max_trees, 0, -VALIDATION_INTERVAL)[::-1]]):
            batches.append(booster.add_trees(end - start, feature_prior[features], streams))
            loss = booster.compute_held_out_loss()
            if loss < best_loss * (1 - MIN_RELATIVE_IMPROVEMENT):
                best_loss, tree_count = loss, end
                logits, gains = booster.logits.copy(), booster.gains.copy()
            elif end - tree_count >= EARLY_STOPPING_ROUNDS:
                break

    feature_gains = np.zeros((rows.space.feature_count, MAX_BIN + 1), f32)
    np.add.at(feature_gains, features, gains)
    nodes, values = (np.concatenate(arrays)[:tree_count] for arrays in zip(*batches, strict=True))
    memberships = _to_memberships(logits[:, np.argsort(order)], class_count)
    return BoostingResult(_build_trees(columns, nodes, values), memberships, feature_gains)


def _to_memberships(logits: Singles, class_count: int) -> Singles:
    """Return rows x classes from outputs x rows."""
    logits = np.vstack([np.zeros((class_count - len(logits), logits.shape[1]), f32), logits])
    odds: Singles = np.exp(logits - logits.max(axis=0))
    return np.ascontiguousarray((odds / odds.sum(axis=0)).T)


def _sample_projections(tree_count: int, output_count: int, rng: np.random.Generator) -> Singles:
    """Return trees x outputs x `SKETCH_SIZE`. Orthonormal axes make few outputs lossless."""
    shape = tree_count, max(output_count, SKETCH_SIZE), SKETCH_SIZE
    return np.linalg.qr(rng.standard_normal(shape))[0][:, :output_count].astype(f32, order="C")


@kernel
def _boost_trees(
    table: CodeTable,
    labels: Ints,
    weights: Singles,
    samples: TreeSamples,
    config: TreeConfig,
    step: tuple[float, float],
    logits: Singles,
    gains: Singles,
) -> tuple[Ints, Singles]:
    """Return the nodes and leaf values of the new trees, and add to `logits` and `gains`."""
    first_rows, window_size, candidates, phases, projections = samples
    nodes = np.empty((len(first_rows), config.max_leaves - 1, 5), np.int32)
    values = np.empty((len(first_rows), config.max_leaves, len(logits)), f32)
    gradients = np.empty((len(logits), len(labels)), f32)
    hessians = np.empty((len(logits), len(labels)), f32)
    for tree, start in enumerate(first_rows):
        compute_gradients(logits, labels, weights, gradients, hessians)
        sketch = _sketch_gradients(gradients, hessians, projections[tree], start, window_size)
        grow_tree(table, start, sketch, candidates[tree], phases[tree], config, nodes[tree], gains)
        fit_leaves(nodes, tree, table.codes, gradients, hessians, step, values[tree], logits)
    return nodes, values


@kernel
def _find_tree_leaves(nodes: Ints, codes: Bytes) -> Bytes:
    leaves = np.empty(codes.shape[1], np.uint8)
    find_leaves(nodes, 0, codes, 0, leaves)
    return leaves


@inlined
def compute_gradients(
    logits: Singles, labels: Ints, weights: Singles, gradients: Singles, hessians: Singles
) -> None:
    """Write the gradient and Hessian of the weighted log likelihood for each output and row."""
    first_label = int(len(logits) == 1)
    totals = np.full(len(labels), first_label + 1e-30, f32)
    for output in range(len(logits)):
        for row in range(len(labels)):
            gradients[output, row] = exp(min(logits[output, row], f32(60)))
            totals[row] += gradients[output, row]
    for output in range(len(logits)):
        for row in range(len(labels)):
            p = gradients[output, row] / totals[row]
            gradients[output, row] = weights[row] * (f32(labels[row] == output + first_label) - p)
            hessians[output, row] = weights[row] * p * (f32(1) - p)


@inlined
def _sketch_gradients(
    gradients: Singles, hessians: Singles, projection: Singles, first_row: int, row_count: int
) -> Singles:
    """Return rows x (the projected gradients, and the sum of the Hessians).

    An output with a small Hessian is scaled up, so that a rare class affects the splits.
    """
    totals = np.zeros(len(hessians), f32)
    for output in range(len(hessians)):
        for row in range(row_count):
            totals[output] += hessians[output, np.uintp(first_row + row)]
    mean = totals.sum() / f32(len(totals)) + f32(1e-9)
    sketch = np.zeros((row_count, SKETCH_SIZE + 1), f32)
    for output, total in enumerate(totals):
        scale = f32(1.02) * mean / (total + f32(0.02) * mean)
        x, y, z = projection[output, 0], projection[output, 1], projection[output, 2]
        for row in range(row_count):
            gradient = gradients[output, np.uintp(first_row + row)] * np.sqrt(scale)
            sketch[row, 0] += x * gradient
            sketch[row, 1] += y * gradient
            sketch[row, 2] += z * gradient
            sketch[row, 3] += hessians[output, np.uintp(first_row + row)] * scale
    return sketch


@inlined
def fit_leaves(
    nodes: Ints,
    tree: int,
    codes: Bytes,
    gradients: Singles,
    hessians: Singles,
    step: tuple[float, float],
    values: Singles,
    logits: Singles,
) -> None:
    """Write a damped Newton step for each leaf and output, and add it to the rows' logits."""
    (rate, ridge), leaves = step, np.empty(codes.shape[1], np.uint8)
    for first_row in range(0, len(leaves), 4096):
        find_leaves(nodes, tree, codes, first_row, leaves[first_row : first_row + 4096])
    sums, updates = np.empty((len(values), 2), f32), np.empty(len(values), f32)
    for output in range(len(logits)):
        sums[:] = 0
        for row in range(gradients.shape[1]):
            sums[leaves[row], 0] += gradients[output, row]
            sums[leaves[row], 1] += hessians[output, row]
        for leaf in range(len(sums)):
            newton_step = sums[leaf, 0] / (sums[leaf, 1] + ridge)
            values[leaf, output] = updates[leaf] = rate * min(max(newton_step, -MAX_STEP), MAX_STEP)
        for row in range(len(leaves)):
            logits[output, row] += updates[leaves[row]]


def _build_code_table(
    columns: list[_TreeColumn], order: Indices, held_out: BinnedRows
) -> CodeTable:
    codes, bin_counts = [], []
    for feature, bin_codes, training_codes, _ in columns:
        codes.append(np.append(training_codes[order], bin_codes[held_out.cells.bins[:, feature]]))
        bin_counts.append(max(int(bin_codes.max()), int(training_codes.max())) + 1)
    unordered_mask = np.array([column.is_unordered for column in columns])
    return CodeTable(np.array(codes), np.array(bin_counts, np.int32), unordered_mask)


def _build_trees(columns: list[_TreeColumn], nodes: Ints, leaf_values: Singles) -> Trees:
    """Keep only the columns that some node reads."""
    used_indices, nodes[:, :, COLUMN] = np.unique(nodes[:, :, COLUMN], return_inverse=True)
    features = np.array([columns[index].feature for index in used_indices], np.int32)
    codes = [columns[index].bin_codes for index in used_indices]
    starts = compute_starts(np.array(list(map(len, codes)), np.int32))
    return Trees(features, starts, np.concatenate(codes), nodes, leaf_values)


def _encode_feature(
    rows: BinnedRows, feature: int, rng: np.random.Generator
) -> Iterator[_TreeColumn]:
    """Yield a feature's bins, with its rare categories merged, and then its target statistics."""
    bins = rows.cells.bins[:, feature].astype(np.intp)
    category_count = rows.space.category_counts[feature]
    max_code = COARSE_BIN_COUNT - 1 if category_count else MAX_BIN
    codes = np.minimum(np.arange(rows.bin_counts[feature]), max_code).astype(np.uint8)
    yield _TreeColumn(feature, codes, codes[bins], is_unordered=category_count > 2)
    if category_count > MAX_LOW_CARDINALITY:
        for targets in _compute_class_scores(rows, bins, rng):
            statistics = _compute_target_statistics(rows, bins, len(codes), targets)
            yield _TreeColumn(feature, *statistics, is_unordered=False)


def _compute_class_scores(
    rows: BinnedRows, bins: Indices, rng: np.random.Generator
) -> Iterator[Doubles]:
    """Yield one or two numeric targets per row: its class on the leading correspondence axes.

    Power iteration finds the axes without a table of categories x classes.
    """
    class_count, totals = rows.space.class_count, rows.class_weights + 1e-9
    labels, weights, bins = rows.labels[:50_000], rows.weights[:50_000], bins[:50_000]
    counts, axes = np.bincount(bins, weights) + PRIOR_ROW_COUNT, [np.ones(class_count)]
    for _ in range(min(class_count - 1, 2)):
        scores = rng.standard_normal(class_count)
        for iteration in range(8 if class_count > 2 else 1):
            if iteration:
                means = np.bincount(bins, weights * scores[labels]) / counts
                scores = np.bincount(labels, weights * means[bins], class_count) / totals
            for axis in axes:
                scores -= axis * (totals @ (scores * axis)) / totals.sum()
            scores /= np.sqrt(totals @ scores**2 / totals.sum()) + 1e-12
        axes.append(scores)
        yield scores[rows.labels]


def _compute_target_statistics(
    rows: BinnedRows, bins: Indices, bin_count: int, targets: Doubles
) -> tuple[Bytes, Bytes]:
    """Return the binned mean target of each category, and of each training row.

    As in CatBoost's ordered statistics, a training row's mean is over the subjects that precede it
    in a random order, so it never includes the row's own label.
    """
    draws = draw_uniform(compute_subject_keys(rows.keys, rows.subjects), 0)
    blocks = (ORDERED_BLOCK_COUNT * draws).astype(np.int64)
    cell_indices, cell_count = blocks * bin_count + bins, ORDERED_BLOCK_COUNT * bin_count
    sums, counts = (
        np.bincount(cell_indices, weights, cell_count).reshape(-1, bin_count)
        for weights in (rows.weights * targets, rows.weights)
    )
    prefix_means = (sums.cumsum(axis=0) - sums) / (counts.cumsum(axis=0) - counts + PRIOR_ROW_COUNT)
    overall_means = sums.sum(axis=0) / (counts.sum(axis=0) + PRIOR_ROW_COUNT)
    sample = np.sort(prefix_means[blocks, bins][:: 1 + len(rows) // 5000])
    quantile_count = COARSE_BIN_COUNT - 1
    edges = np.unique(sample[np.arange(1, quantile_count) * len(sample) // quantile_count])
    codes = (np.searchsorted(edges, np.vstack([prefix_means, overall_means])) + 1).astype(np.uint8)
    codes[:, 0] = 0
    return codes[-1], codes[blocks, bins]
