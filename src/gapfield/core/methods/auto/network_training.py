"""Lays out, initializes and trains the network, with the trees as its teacher."""

import numpy as np

from gapfield.core.arrays import Doubles, Indices, Singles
from gapfield.core.kernels.tiles import copy_aligned
from gapfield.core.methods.auto.binning import (
    BinnedRows,
    compute_starts,
    sample_keep_masks,
)
from gapfield.core.methods.auto.boosting import BoostingResult
from gapfield.core.methods.auto.monotonic import NetworkConstraints
from gapfield.core.methods.auto.network import (
    BATCH_SIZE,
    DENSE_RATE_FACTOR,
    LARGE_WIDTH,
    SMALL_WIDTH,
    Network,
    Schedule,
    build_empty_network,
    run_sgd,
)
from gapfield.core.methods.auto.row_keys import sample_indices

f32 = np.float32

MIN_LABELS_FOR_LARGE_WIDTH = 50_000
"""With fewer rows x (classes - 1), the large width is no more accurate."""
TABLE_SIZES = (1_000, 10_000)
"""The next two settings are interpolated between these row counts."""
DISTILLATION_WEIGHTS = (0.95, 0.9)
"""The weight of the trees' memberships in the target. The remainder is on the label."""
MIN_MASK_RATES = (0.1, -0.1)
"""A batch's masking rate is uniform from this to `MAX_MASK_RATE`. Below 0, nothing is masked."""
MAX_MASK_RATE = 0.65
MAX_MASKS = 4096
LEARNING_RATE = 0.06
WEIGHT_DECAY = 1.0
"""Relative to the summed loss of the whole table, taken as at least `MIN_DECAY_ROWS` rows."""
MIN_DECAY_ROWS = 500
PHASE_COUNT = 16
PROJECTIONS_PER_PHASE = 24
MAX_FEATURES = 128
BASE_KNOT_COUNT = 4.0
"""For a feature of mean importance in 5,000 rows."""
MAX_KNOTS = 48
MIN_CATEGORY_ROWS = 5
MAX_CATEGORY_EMBEDDINGS = 8192


def fit_network(
    rows: BinnedRows,
    teacher: BoostingResult,
    directions: Indices,
    sample_size: int,
    member_count: int,
) -> Network:
    """Return the mean of `member_count` networks, each trained on `sample_size` sampled rows.

    The trees' memberships for an unmasked row are a less noisy target than its label, and have the
    same mean conditional on the cells that a mask keeps.
    """
    teacher_weight = f32(np.interp(len(rows), TABLE_SIZES, DISTILLATION_WEIGHTS))
    targets = teacher_weight * teacher.memberships
    targets[np.arange(len(rows)), rows.labels] += 1 - teacher_weight
    members = []
    for seed in range(member_count):
        network = _initialize_network(rows, teacher.gains, np.random.default_rng(seed))
        _train_network(network, rows, targets, directions, sample_size, seed)
        if all(np.abs(layer).max() < 1e3 for layer in network[5:]):  # it has not diverged
            members.append(network)
    if not members:
        return build_empty_network(rows.space.class_count)
    embeddings, hidden, output, biases = map(
        np.concatenate, zip(*(member[5:] for member in members), strict=True)
    )
    layers = map(copy_aligned, (embeddings, hidden, output / len(members)))
    bias = biases.reshape(len(members), -1).mean(axis=0) / len(members)
    return Network(*members[0][:5], next(layers), next(layers), next(layers), bias)


def _train_network(
    network: Network,
    rows: BinnedRows,
    targets: Singles,
    directions: Indices,
    sample_size: int,
    seed: int,
) -> None:
    """Train in place, at a decaying rate."""
    rng, constraints = np.random.default_rng([seed, 1]), None
    if directions.any():
        constraints = NetworkConstraints(network, directions)
        constraints.reflect_weights(network)
    mask_rates = float(np.interp(len(rows), TABLE_SIZES, MIN_MASK_RATES)), MAX_MASK_RATE
    step_count = sample_size // (PHASE_COUNT * BATCH_SIZE) * PHASE_COUNT
    masks = sample_keep_masks(min(MAX_MASKS, step_count), rows.space, mask_rates, rng)
    masks = masks.take(network.features, axis=1)
    sample = sample_indices(rows.keys, rows.weights, step_count * BATCH_SIZE, seed)
    for phase, indices in enumerate(sample.reshape(PHASE_COUNT, -1, BATCH_SIZE)):
        rate = LEARNING_RATE * (1 - (phase + 0.7) / PHASE_COUNT)
        decay = WEIGHT_DECAY * rate * indices.size / max(len(rows), MIN_DECAY_ROWS)
        network.embeddings[:] *= f32(np.exp(-decay))
        for layer in (network.hidden, network.output):
            layer *= f32(np.exp(-decay * DENSE_RATE_FACTOR))
        keep_masks = masks[rng.integers(len(masks), size=len(indices))]
        schedule = Schedule(indices, keep_masks, rng.random(indices.shape, f32))
        stride = len(indices) // (PROJECTIONS_PER_PHASE if constraints else 1) + 1
        for start in range(0, len(indices), stride):
            steps = Schedule._make(array[start : start + stride] for array in schedule)
            run_sgd(network, rows.cells, targets, steps, rate)
            if constraints:
                constraints.project_weights(network)


def _initialize_network(rows: BinnedRows, bin_gains: Singles, rng: np.random.Generator) -> Network:
    """Return a network with random weights. `bin_gains` are the trees' gains, features x bins.

    An embedding's weight in the sum sets its effective learning rate, so features with higher
    gains get larger weights, and more knots. Both also grow with the row count.
    """
    label_count = len(rows) * (rows.space.class_count - 1)
    width = LARGE_WIDTH if label_count >= MIN_LABELS_FOR_LARGE_WIDTH else SMALL_WIDTH
    gains = bin_gains.sum(axis=1, dtype=np.float64) + 1e-9
    features = np.sort(np.argsort(-gains, kind="stable")[:MAX_FEATURES])
    importance, relative_size = gains[features] / gains[features].mean(), len(rows) / 5000
    scales = (0.1 + 0.9 * importance) ** 0.35 * min(1, 24 / len(features)) ** 0.25
    category_counts, bin_counts = rows.space.category_counts[features], rows.bin_counts[features]
    knot_counts = np.round(BASE_KNOT_COUNT * relative_size**0.55 * importance**0.5)
    knot_counts = knot_counts.clip(1, np.minimum(bin_counts - 2, MAX_KNOTS))
    max_categories = MAX_CATEGORY_EMBEDDINGS // max(int(np.count_nonzero(category_counts > 32)), 1)
    feature_positions = [
        _compute_category_positions(rows, feature, max_categories)
        if category_counts[slot]
        else _compute_knot_positions(
            bin_gains[feature, 1 : bin_counts[slot] - 1], knot_counts[slot]
        )
        for slot, feature in enumerate(features)
    ]
    # Each feature has an embedding for missing values at position -1, and padding after its last.
    positions = np.concatenate([np.append(-1.0, values) for values in feature_positions])
    starts = compute_starts(bin_counts)
    embedding_counts = np.maximum.reduceat(positions, starts).astype(int) + 3
    offsets = 1 + len(features) + np.cumsum(embedding_counts) - embedding_counts
    knot_scales = np.clip(1.2 * relative_size**0.3, 0.5, 2) * (bin_counts > 3)
    bin_scales = (scales * np.where(category_counts, 1, knot_scales)).repeat(bin_counts)
    lookup_weights = np.column_stack([1 - positions % 1, positions % 1]) * bin_scales[:, None]
    lookup_weights[starts, 0] = scales

    # Knots and high-cardinality features start at 0, because their random noise decays slowly.
    low_cardinality_mask = ((category_counts > 0) & (category_counts <= 12)).repeat(
        embedding_counts
    )
    random_mask = np.concatenate([[0], np.ones(len(features)), low_cardinality_mask])
    random_mask[offsets] = 0
    hidden = np.vstack([rng.standard_normal((width, width)), np.zeros(width)])
    output = rng.standard_normal((rows.space.class_count, width))
    # Drawing only these keeps the weights when a refit changes the number of knots.
    embeddings = np.zeros((len(random_mask), width))
    embeddings[random_mask > 0] = rng.standard_normal((np.count_nonzero(random_mask), width))
    return Network(
        features=features.astype(np.int32),
        slopes=(scales * (category_counts == 0)).astype(f32),
        starts=starts,
        lookup=(offsets.repeat(bin_counts) + 1 + np.floor(positions)).astype(np.int32),
        lookup_weights=lookup_weights.astype(f32),
        embeddings=copy_aligned((embeddings * 0.7 / np.sqrt(len(features))).astype(f32)),
        hidden=copy_aligned((hidden * np.sqrt(2 / width)).astype(f32)),
        output=copy_aligned((output / np.sqrt(width)).astype(f32)),
        bias=rows.log_shares,
    )


def _compute_category_positions(rows: BinnedRows, feature: int, max_categories: int) -> Doubles:
    """Number the frequent categories from 1. The others share position 0."""
    frequencies = np.bincount(rows.cells.bins[:, feature], minlength=rows.bin_counts[feature])[1:]
    mask = (frequencies >= MIN_CATEGORY_ROWS) & (np.arange(len(frequencies)) < max_categories)
    return np.cumsum(mask, dtype=np.float64) * mask


def _compute_knot_positions(gains: Singles, knot_count: float) -> Doubles:
    """Return each bin's position from 0 to `knot_count`. Knots are dense where gains are high."""
    cumulative = np.append(0, np.cumsum(gains / (gains.sum() + 1e-9) + 0.15 / len(gains)))
    positions: Doubles = cumulative / cumulative[-1] * knot_count
    return positions
