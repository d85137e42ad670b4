"""Learns the kernel density's distance by minimizing the leave-one-subject-out log loss."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gapfield.core.arrays import Ints, Singles
from gapfield.core.kernels import simd
from gapfield.core.kernels.compiler import inlined, kernel
from gapfield.core.kernels.simd import WIDTH, exp
from gapfield.core.methods.auto.binning import (
    BinnedCells,
    BinnedRows,
    OneHotLayout,
    SparseRows,
    sample_keep_masks,
    to_sparse_rows,
)
from gapfield.core.methods.auto.kernel_density import (
    BLOCK_WIDTH,
    MIN_DENSITY,
    PADDING_CHARGE,
    KernelDensity,
    compute_distances,
    evaluate_tiles,
    exponentiate_pulls,
    get_first_block,
    partition_columns,
    sum_offsets,
)
from gapfield.core.methods.auto.row_keys import round_row_count, sample_indices

f32 = np.float32

MIN_GRADIENT = 1e-4
LABEL_NOISE = 0.01
"""A row with a lower membership in its own class is probably mislabeled, and is down-weighted."""
BASE_BATCH_SIZE = 80
"""For 1,000 rows; other tables get from half to twice as many."""
MASK_RATE_RANGE = (-0.3, 0.8)
MIN_UNDAMPED_ROWS = 100
"""With fewer rows, the per-class and per-source parameters would overfit."""
MAX_UNDAMPED_FEATURES = 32
INITIAL_GAMMA = 0.5
OFFSET_PER_LOG_WEIGHT = f32(0.5)
"""A narrower kernel has a higher peak."""
ADAM_BETA_1, ADAM_BETA_2 = 0.8, 0.95


@kernel
def compute_density_gradients(
    density: KernelDensity, rows: SparseRows, labels: Ints, subjects: Ints, slot_subjects: Ints
) -> tuple[Singles, Singles, Singles, Singles]:
    """Return the gradients of the summed log loss, with each row's own subject left out.

    They are with respect to log weights, offsets, charges and log betas.
    """
    starts, _, charges, weights, _, betas = density[3:]
    queries = exact_counts, counts, columns, values = partition_columns(density, rows)
    weight_grads, offset_grads = np.zeros(weights.shape, f32), np.zeros(weights.shape, f32)
    charge_grads, beta_grads = np.zeros(len(charges), f32), np.zeros(len(betas), f32)
    distances, pulls = np.empty(len(charges), f32), np.empty(len(charges), f32)
    scales, sums = np.empty(len(weights), f32), np.empty(len(weights), f32)
    for row, subject in enumerate(subjects):
        for label in range(len(sums)):
            tiles = starts[label], starts[label + 1]
            evaluate_tiles(density, queries, row, label, tiles, distances, pulls)
            for slot in range(np.uintp(tiles[0] * WIDTH), np.uintp(tiles[1] * WIDTH)):
                pulls[slot] = PADDING_CHARGE if slot_subjects[slot] == subject else pulls[slot]
            shift, sums[label] = exponentiate_pulls(pulls, tiles, PADDING_CHARGE)
            scales[label] = shift + sum_offsets(density, queries, row, label)
        max_scale, total = scales.max(), MIN_DENSITY
        for label in range(len(sums)):
            scales[label] = exp(scales[label] - max_scale)
            total += scales[label] * sums[label]
        correct = MIN_DENSITY + scales[labels[row]] * sums[labels[row]]
        row_weight = correct / (correct + f32(LABEL_NOISE) * total)
        for label in range(len(sums)):
            error = f32(scales[label] * row_weight * (1 / total - (label == labels[row]) / correct))
            if abs(error * sums[label]) < MIN_GRADIENT:
                continue
            for tile in range(starts[label], starts[label + 1]):
                simd.add(charge_grads, tile, simd.load(pulls, tile) * error)
            for entry in range(counts[row]):
                column, value = columns[row, entry], values[row, entry]
                if entry < exact_counts[row]:
                    distance = _sum_weighted_distances(density, pulls, label, column, value, False)
                else:
                    distance = _sum_weighted_distances(density, pulls, label, column, value, True)
                gradient = -distance * error * weights[label, column] * betas[counts[row]]
                weight_grads[label, column] += gradient
                beta_grads[counts[row]] += gradient
                offset_grads[label, column] += error * sums[label]
    return weight_grads, offset_grads, charge_grads, beta_grads


@inlined
def _sum_weighted_distances(
    density: KernelDensity, pulls: Singles, label: int, column: int, value: f32, is_imputed: bool
) -> f32:
    """Return the sum of pull x distance in one column, over the slots of a class."""
    total = simd.broadcast(0, BLOCK_WIDTH)
    for tile in range(density.starts[label], density.starts[label + 1]):
        for half in range(2):
            block = get_first_block(density, tile, column) + half
            distance = compute_distances(density, block, value, is_imputed)
            total += distance * simd.load(pulls, 2 * tile + half, BLOCK_WIDTH)
    return f32(simd.reduce_sum(total))


def train_density(
    initial: KernelDensity,
    rows: BinnedRows,
    one_hot: OneHotLayout,
    source_subjects: Ints,
    step_count: int,
) -> KernelDensity:
    """Learn the weights, offsets, charges and betas on masked batches of the rows."""
    batch_size = int(BASE_BATCH_SIZE * np.clip(np.sqrt(round_row_count(len(rows)) / 1000), 0.5, 2))
    sample = rows.select_rows(sample_indices(rows.keys, rows.weights, step_count * batch_size, 0))
    rng = np.random.default_rng(0)
    keep_mask = sample_keep_masks(len(sample), rows.space, MASK_RATE_RANGE, rng)
    cells = BinnedCells(sample.cells.bins * keep_mask, sample.cells.scaled)
    counts, columns, scaled = to_sparse_rows(one_hot, cells)
    slot_subjects = np.full(len(initial.masses), -1, np.int32)
    slot_subjects[initial.masses > 0] = source_subjects
    trainer = _DensityTrainer(initial, one_hot, len(rows), batch_size, step_count)
    for start in range(0, len(sample), batch_size):
        batch = slice(start, start + batch_size)
        queries = SparseRows(counts[batch], columns[batch], scaled[batch])
        targets = sample.labels[batch], sample.subjects[batch], slot_subjects
        trainer.apply_gradients(*compute_density_gradients(trainer.density, queries, *targets))
    return trainer.density


class _DensityTrainer:
    """A weight is the product of a global, a per-feature and a per-class factor.

    The more specific a parameter is, the stronger its ridge penalty.
    beta = (features / observed) ^ gamma, so that a sparse query still favors its neighbors.
    """

    def __init__(
        self,
        initial: KernelDensity,
        one_hot: OneHotLayout,
        row_count: int,
        batch_size: int,
        step_count: int,
    ) -> None:
        feature_count, starts = len(one_hot.features), one_hot.starts
        self._initial, self._starts, self._widths = initial, starts[:-1], np.diff(starts)
        self._log_sparsity = np.log(feature_count / np.arange(feature_count + 1).clip(1), dtype=f32)
        damping = min(1, row_count / MIN_UNDAMPED_ROWS) ** 2
        # A class's updates add up over the features, and could make it diverge.
        class_damping = damping * min(1, MAX_UNDAMPED_FEATURES / feature_count)
        groups = [
            _ParameterGroup(1, rate=0.045, ridge=0),
            _ParameterGroup(1, rate=0.15, ridge=0),
            _ParameterGroup(feature_count, rate=0.15, ridge=2),
            _ParameterGroup(initial.weights.size, rate=0.075 * class_damping, ridge=20),
            _ParameterGroup(initial.offsets.size, rate=0.045 * class_damping, ridge=20),
            _ParameterGroup(initial.charges.size, rate=0.075 * damping, ridge=3),
        ]
        self._optimizer = _Adam(groups, step_count, batch_size / row_count)

    @property
    def density(self) -> KernelDensity:
        gamma, log_scale, per_feature, per_class, offsets, charges = self._optimizer.parameters
        initial, shape = self._initial, self._initial.weights.shape
        log_weights = (log_scale + per_feature).repeat(self._widths) + per_class.reshape(shape)
        return initial._replace(
            charges=initial.charges + charges,
            weights=initial.weights * np.exp(log_weights),
            offsets=(offsets + per_class * OFFSET_PER_LOG_WEIGHT).reshape(shape),
            betas=np.exp((INITIAL_GAMMA + gamma) * self._log_sparsity),
        )

    def apply_gradients(
        self, weights: Singles, offsets: Singles, charges: Singles, betas: Singles
    ) -> None:
        """The arguments are the gradients with respect to the density's arrays."""
        gamma = betas @ self._log_sparsity
        per_feature = np.add.reduceat(weights.sum(0), self._starts)
        per_class = weights + offsets * OFFSET_PER_LOG_WEIGHT
        gradients = [gamma, betas.sum(), per_feature, per_class, offsets, charges]
        self._optimizer.apply_gradients(gradients)


class _ParameterGroup(NamedTuple):
    size: int
    rate: float
    ridge: float
    """The L2 penalty, relative to the summed loss of the whole table."""


class _Adam:
    """Adam, for a few dozen steps on several small groups of parameters."""

    def __init__(self, groups: list[_ParameterGroup], step_count: int, batch_share: float) -> None:
        sizes, rates, ridges = zip(*groups, strict=True)
        self._sizes = np.array(sizes)
        self._starts = np.cumsum(sizes) - self._sizes
        self._rates = np.repeat(np.array(rates, f32), sizes)
        self._ridges = np.repeat(np.array(ridges, f32) * batch_share, sizes)
        self._values, self._mean, self._square, self._tail_sum = np.zeros((4, sum(sizes)), f32)
        self._step, self._step_count = 0, step_count
        self.parameters = np.split(self._values, self._starts[1:])
        """One array per group, initially 0 and updated in place."""

    def apply_gradients(self, gradients: Sequence[Singles]) -> None:
        """Take one step. The last one averages the later half of the iterates to reduce noise."""
        self._step += 1
        gradient = np.concatenate(gradients, axis=None) + self._ridges * self._values
        self._mean += (1 - ADAM_BETA_1) * (gradient - self._mean)
        self._square += (1 - ADAM_BETA_2) * (gradient * gradient - self._square)
        # Mixing in the group's second moment keeps a parameter with tiny gradients from drifting.
        group_square = np.add.reduceat(self._square, self._starts) / self._sizes.astype(f32)
        scale = np.sqrt((self._square + group_square.repeat(self._sizes)) / 2) + 1e-6
        bias_correction = (1 - ADAM_BETA_2**self._step) ** 0.5 / (1 - ADAM_BETA_1**self._step)
        self._values -= bias_correction * self._rates * self._mean / scale
        if self._step > self._step_count // 2:
            self._tail_sum += self._values
        if self._step == self._step_count:
            self._values[:] = self._tail_sum / (self._step_count - self._step_count // 2)
