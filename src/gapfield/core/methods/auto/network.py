"""A small neural network, trained by SGD on randomly masked rows to tolerate missing cells.

The first layer sums embeddings: one per category or missing cell, and for a number a linear term
plus an interpolation between two knots. A second hidden layer and a softmax follow.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gapfield.core.arrays import Bools, Indices, Ints, Singles
from gapfield.core.kernels import simd
from gapfield.core.kernels.compiler import inlined, kernel, to_unsigned
from gapfield.core.kernels.simd import REGISTER_WIDTH, exp
from gapfield.core.methods.auto.binning import (
    BinnedCells,
)

f32 = np.float32
SlotEnds = tuple[int, int]
"""The ends of the unmasked numeric and the unmasked categorical features in `Batch.slots`."""

SMALL_WIDTH, LARGE_WIDTH = 32, 64
"""Units per hidden layer. A step at the small width takes less than half the time."""
BATCH_SIZE = REGISTER_WIDTH
"""The forward pass interleaves this many rows, to hide instruction latency."""
DENSE_RATE_FACTOR = f32(0.6)
"""The learning rate of the dense layers, relative to that of the embeddings."""
DAMPING = 0.25
"""Shortens the step of a row with large activations, to prevent divergence."""
SKIP_THRESHOLD = f32(0.1)


class Network(NamedTuple):
    """`embeddings`, `hidden` and `output` concatenate those of an ensemble's members."""

    features: Ints
    slopes: Singles
    """Multiplies a feature's scaled value, to give the weight of its linear embedding."""
    starts: Ints
    lookup: Ints
    """From a feature's start: the first of two adjacent embeddings for each of its bins."""
    lookup_weights: Singles
    """The weights of those two embeddings."""
    embeddings: Singles
    """The first layer's bias, each feature's linear embedding, and then those in `lookup`."""
    hidden: Singles
    """The second layer's weights from each unit of the first, and then its bias."""
    output: Singles
    bias: Singles


class Batch(NamedTuple):
    """The state that the forward pass saves for the backward pass. All rows share one mask."""

    rows: NDArray[np.uint32]
    slots: NDArray[np.uint32]
    """The features in order: unmasked numeric, unmasked categorical, masked."""
    inputs: NDArray[np.uint32]
    """Slots x rows: the first of the cell's two adjacent embeddings."""
    weights: Singles
    """Slots x rows x the weights of those two embeddings and of the linear one."""
    layer1: Singles
    layer2: Singles
    logits: Singles
    """Classes x rows."""


@inlined
def _allocate_batch(network: Network) -> Batch:
    feature_count, width = len(network.features), network.hidden.shape[1]
    return Batch(
        np.empty(BATCH_SIZE, np.uint32),
        np.empty(feature_count + 1, np.uint32),
        np.empty((feature_count, BATCH_SIZE), np.uint32),
        np.empty((feature_count, BATCH_SIZE, 3), f32),
        np.empty((BATCH_SIZE, width), f32),
        np.empty((BATCH_SIZE, width), f32),
        np.zeros((len(network.bias), BATCH_SIZE), f32),
    )


@inlined
def _order_slots(slopes: Singles, masks: Bools, step: int, slots: NDArray[np.uint32]) -> SlotEnds:
    numeric_end = 0
    for slot in range(len(slopes)):
        slots[to_unsigned(numeric_end)] = slot
        numeric_end += masks[step, slot] & (slopes[slot] != 0)
    unmasked_end = numeric_end
    for slot in range(len(slopes)):
        slots[to_unsigned(unmasked_end)] = slot
        unmasked_end += masks[step, slot] & (slopes[slot] == 0)
    end = unmasked_end
    for slot in range(len(slopes)):
        slots[to_unsigned(end)] = slot
        end += not masks[step, slot]
    return to_unsigned(numeric_end), to_unsigned(unmasked_end)


@inlined
def _run_forward_pass(
    network: Network, cells: BinnedCells, batch: Batch, ends: SlotEnds, row_count: int, width: int
) -> None:
    """Fill `batch` for its first `row_count` rows. `width` is a compile-time constant."""
    features, slopes, starts, lookup, lookup_weights, embeddings, hidden, output, bias = network
    rows, slots, inputs, weights, layer1, layer2, logits = batch
    (bins, scaled), (numeric_end, unmasked_end) = cells, ends
    for entry in range(unmasked_end):
        slot = slots[entry]
        feature, start, slope = to_unsigned(features[slot]), starts[slot], slopes[slot]
        for i in range(row_count):
            index = to_unsigned(start + bins[rows[i], feature])
            inputs[entry, i] = lookup[index]
            pair = lookup_weights[index, 0], lookup_weights[index, 1]
            weights[entry, i, 0], weights[entry, i, 1] = pair
            weights[entry, i, 2] = scaled[rows[i], feature] * slope
    shared = simd.load(embeddings, 0, width)
    for entry in range(unmasked_end, to_unsigned(len(features))):
        missing_bin = to_unsigned(starts[slots[entry]])
        shared += simd.load(embeddings, lookup[missing_bin], width) * lookup_weights[missing_bin, 0]
    for i in range(row_count):
        total = shared
        for entry in range(numeric_end):
            left = simd.load(embeddings, inputs[entry, i], width) * weights[entry, i, 0]
            right = simd.load(embeddings, inputs[entry, i] + 1, width) * weights[entry, i, 1]
            linear = simd.load(embeddings, slots[entry] + 1, width) * weights[entry, i, 2]
            total += left + right + linear
        for entry in range(numeric_end, unmasked_end):
            total += simd.load(embeddings, inputs[entry, i], width) * weights[entry, i, 0]
        simd.store(layer1, i, total)
    # The ReLU zeroes about half of the first layer's units, which are skipped.
    for i in range(row_count):
        total = simd.load(hidden, width, width)
        active_bits = simd.get_positive_bits(simd.load(layer1, i, width))
        while active_bits:
            unit = simd.count_trailing_zeros(active_bits)
            active_bits &= active_bits - np.uint64(1)
            total += simd.load(hidden, unit, width) * layer1[i, unit]
        simd.store(layer2, i, simd.maximum(total, 0))
    for label in range(len(bias)):
        for i in range(row_count):
            products = simd.load(output, label, width) * simd.load(layer2, i, width)
            logits[label, i] = bias[label] + simd.reduce_sum(products)


@inlined
def score_network(network: Network, cells: BinnedCells, scores: Singles) -> None:
    """Add the logits of all members to each row's scores."""
    batch, keep_mask = _allocate_batch(network), np.ones((1, len(network.features)), np.bool_)
    rows, logits, width = batch.rows, batch.logits, network.hidden.shape[1]
    ends = _order_slots(network.slopes, keep_mask, 0, batch.slots)
    member_count = len(network.output) // len(logits)
    for index in range(member_count):
        member = Network(
            *network[:5],
            network.embeddings[index * len(network.embeddings) // member_count :],
            network.hidden[index * (width + 1) :],
            network.output[index * len(logits) :],
            network.bias,
        )
        for start in range(0, len(scores), BATCH_SIZE):
            row_count = min(BATCH_SIZE, len(scores) - start)
            for i in range(row_count):
                rows[i] = start + i
            if width == SMALL_WIDTH:
                _run_forward_pass(member, cells, batch, ends, row_count, SMALL_WIDTH)
            else:
                _run_forward_pass(member, cells, batch, ends, row_count, LARGE_WIDTH)
            for i in range(row_count):
                for label in range(len(logits)):
                    scores[rows[i], label] += logits[label, i]


class Schedule(NamedTuple):
    """The random choices for a sequence of SGD steps."""

    rows: Indices
    """Steps x `BATCH_SIZE`."""
    keep_masks: Bools
    """Steps x features."""
    skip_draws: Singles
    """Steps x `BATCH_SIZE`, uniform from 0 to 1."""


@kernel
def run_sgd(
    network: Network, cells: BinnedCells, targets: Singles, schedule: Schedule, rate: float
) -> None:
    """Take one gradient step on the log loss of each masked batch."""
    if network.hidden.shape[1] == SMALL_WIDTH:
        _run_sgd(network, cells, targets, schedule, f32(rate), SMALL_WIDTH)
    else:
        _run_sgd(network, cells, targets, schedule, f32(rate), LARGE_WIDTH)


@inlined
def _run_sgd(
    network: Network, cells: BinnedCells, targets: Singles, steps: Schedule, rate: f32, width: int
) -> None:
    rows, keep_masks, skip_draws = steps
    batch, max_errors = _allocate_batch(network), np.empty(BATCH_SIZE, f32)
    errors, deltas = np.empty_like(batch.logits), np.empty_like(batch.layer1)
    for step in range(len(rows)):
        for i in range(BATCH_SIZE):
            batch.rows[i] = row = to_unsigned(rows[step, i])
            for label in range(len(errors)):
                errors[label, i] = targets[row, label]
        ends = _order_slots(network.slopes, keep_masks, step, batch.slots)
        _run_forward_pass(network, cells, batch, ends, BATCH_SIZE, width)
        _subtract_softmax(errors, batch.logits, max_errors)
        for i in range(BATCH_SIZE):
            simd.store(deltas, i, simd.broadcast(0, width))
            # Importance sampling: a row with a small error is often skipped, and else up-weighted.
            if max_errors[i] > skip_draws[step, i] * SKIP_THRESHOLD:
                row_weight = max(SKIP_THRESHOLD / max_errors[i], f32(1))
                _update_dense_layers(network, batch, errors, i, rate, row_weight, deltas, width)
            else:
                max_errors[i] = 0
        _update_embeddings(network, batch, ends, max_errors, deltas, width)


@inlined
def _subtract_softmax(targets: Singles, logits: Singles, max_errors: Singles) -> None:
    """Replace the targets by the errors, and write each row's maximum error."""
    maxima, total = simd.load(logits, 0, BATCH_SIZE), simd.broadcast(0, BATCH_SIZE)
    for label in range(len(logits)):
        maxima = simd.maximum(maxima, simd.load(logits, label, BATCH_SIZE))
    for label in range(len(logits)):
        odds = exp(simd.load(logits, label, BATCH_SIZE) - maxima)
        simd.store(logits, label, odds)
        total += odds
    maxima = simd.broadcast(0, BATCH_SIZE)
    for label in range(len(logits)):
        error = simd.load(targets, label, BATCH_SIZE) - simd.load(logits, label, BATCH_SIZE) / total
        simd.store(targets, label, error)
        maxima = simd.maximum(maxima, error)
    simd.store(max_errors, 0, maxima)


@inlined
def _update_dense_layers(
    network: Network,
    batch: Batch,
    errors: Singles,
    index: int,
    rate: f32,
    row_weight: f32,
    deltas: Singles,
    width: int,
) -> None:
    """Take the step of the row at `index`, and write its first-layer update to `deltas`."""
    hidden, output, bias, layer1 = network.hidden, network.output, network.bias, batch.layer1
    layer2, delta = simd.load(batch.layer2, index, width), simd.broadcast(0, width)
    squared_norm = simd.reduce_sum(layer2 * layer2)
    step_size = rate * row_weight / (f32(1) + rate * squared_norm * f32(DAMPING))
    for label in range(len(bias)):
        weights, error = simd.load(output, label, width), errors[label, index] * step_size
        delta += weights * error
        simd.store(output, label, weights + layer2 * (error * DENSE_RATE_FACTOR))
        bias[label] += error * DENSE_RATE_FACTOR
    delta = delta - simd.select_if_zero(layer2, delta)
    simd.store(hidden, width, simd.load(hidden, width, width) + delta * DENSE_RATE_FACTOR)
    active_bits = simd.get_positive_bits(simd.load(layer1, index, width))
    while active_bits:
        unit = simd.count_trailing_zeros(active_bits)
        active_bits &= active_bits - np.uint64(1)
        weights = simd.load(hidden, unit, width)
        deltas[index, unit] = simd.reduce_sum(weights * delta)
        simd.store(hidden, unit, weights + delta * (layer1[index, unit] * DENSE_RATE_FACTOR))


@inlined
def _update_embeddings(
    network: Network, batch: Batch, ends: SlotEnds, max_errors: Singles, deltas: Singles, width: int
) -> None:
    """`max_errors` is 0 for a skipped row."""
    starts, lookup, lookup_weights, embeddings = network[2:6]
    _, slots, inputs, weights = batch[:4]
    (numeric_end, unmasked_end), total = ends, simd.broadcast(0, width)
    for i in range(BATCH_SIZE):
        if max_errors[i]:
            delta = simd.load(deltas, i, width)
            for entry in range(numeric_end):
                simd.add(embeddings, inputs[entry, i], delta * weights[entry, i, 0])
                simd.add(embeddings, inputs[entry, i] + 1, delta * weights[entry, i, 1])
            for entry in range(numeric_end, unmasked_end):
                simd.add(embeddings, inputs[entry, i], delta * weights[entry, i, 0])
    # The embeddings that all rows share are updated once per batch.
    for entry in range(numeric_end):
        linear = simd.broadcast(0, width)
        for i in range(BATCH_SIZE):
            linear += simd.load(deltas, i, width) * weights[entry, i, 2]
        simd.add(embeddings, slots[entry] + 1, linear)
    for i in range(BATCH_SIZE):
        total += simd.load(deltas, i, width)
    simd.add(embeddings, 0, total)
    for entry in range(unmasked_end, to_unsigned(len(starts))):
        missing_bin = to_unsigned(starts[slots[entry]])
        simd.add(embeddings, lookup[missing_bin], total * lookup_weights[missing_bin, 0])


def build_empty_network(class_count: int) -> Network:
    """Return a network without features, whose logits are all 0."""
    return Network(
        features=np.empty(0, np.int32),
        slopes=np.empty(0, f32),
        starts=np.empty(0, np.int32),
        lookup=np.empty(0, np.int32),
        lookup_weights=np.empty((0, 2), f32),
        embeddings=np.zeros((1, SMALL_WIDTH), f32),
        hidden=np.zeros((SMALL_WIDTH + 1, SMALL_WIDTH), f32),
        output=np.zeros((class_count, SMALL_WIDTH), f32),
        bias=np.zeros(class_count, f32),
    )
