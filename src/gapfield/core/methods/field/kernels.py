"""The potential and the force of charged sources, and a query's walk along that force.

Distances use only the observed features of a position. They are stored as logarithms, and
potentials relative to the nearest source, so that no p or falloff can overflow.
"""

from typing import NamedTuple

import numpy as np

from gapfield.core.arrays import Bools, Doubles, Indices, Singles
from gapfield.core.kernels import simd
from gapfield.core.kernels.compiler import inlined, kernel
from gapfield.core.kernels.simd import WIDTH, SimdVector, exp2, log2
from gapfield.core.kernels.tiles import (
    compute_differences,
    find_minimum,
    list_observed_features,
    load_column,
)

f32 = np.float32

MIN_LOG_PULL = f32(-80)
"""log2 of the minimum relative potential; subnormal numbers are slow on many processors."""
MAX_LOG_PULL = f32(60)
GRAVITY = -1.0
"""A sentinel for q: every source attracts, regardless of its class."""
INITIAL_STRIDE_FRACTION = 0.5
"""Of the distance to the nearest source. It is halved whenever the walk reverses."""


class PotentialField(NamedTuple):
    tiles: Singles
    """Complete rows, sorted by class, with the unlabeled rows last."""
    charges: Singles
    """One for each lane of the tiles; 0 for the padding."""
    starts: Indices
    """The offset of each class, then of the unlabeled sources, then the source count."""
    categorical_mask: Bools
    p: float
    falloff: float
    step: float


class FieldBuffers(NamedTuple):
    """Scratch arrays for the field's values at one position."""

    observed_indices: Indices
    log_r: Singles
    pulls: Singles
    """Each source's charge / (r / r of the nearest labeled source)^falloff."""
    memberships: Doubles


@inlined
def _allocate_buffers(field: PotentialField) -> FieldBuffers:
    return FieldBuffers(
        np.empty(len(field.categorical_mask), np.int64),
        np.empty(len(field.charges), f32),
        np.empty(len(field.charges), f32),
        np.empty(len(field.starts) - 2),
    )


@inlined
def _approximate_sqrt(x: SimdVector) -> SimdVector:
    """Return sqrt(x) to a relative error of 1e-6, by two Newton steps."""
    inverse = simd.approximate_rsqrt(x + 1e-30)
    root, half_inverse = x * inverse, inverse * -0.5
    correction = root * half_inverse + 1.50089
    root, half_inverse = root * correction, half_inverse * correction
    return root * (root * half_inverse + 1.5000006)


@inlined
def _sum_powers(
    field: PotentialField, position: Singles, observed_indices: Indices, p: float, out: Singles
) -> None:
    """Write the sum of |delta|^p. `p` must be the compile-time constant 0.5, 1 or 2."""
    for tile in range(len(field.tiles)):
        sums = simd.broadcast(0)
        for index, feature in enumerate(observed_indices):
            j = np.uintp(feature)
            delta = compute_differences(
                field.tiles, tile, feature, position[j], field.categorical_mask[j]
            )
            magnitude = simd.absolute(delta)
            if p == 2:
                sums += delta * delta
            elif p == 1 or field.categorical_mask[j]:
                sums += magnitude
            else:  # Alternating uses the divider and the multipliers in parallel.
                sums += _approximate_sqrt(magnitude) if index % 2 else simd.sqrt(magnitude)
        simd.store(out, tile, sums)


@inlined
def _compute_general_distances(
    field: PotentialField, position: Singles, observed_indices: Indices, log_r: Singles
) -> None:
    """Write log2 r for any p. Differences are divided by their maximum, to prevent underflow."""
    p, values, sums = f32(field.p), np.empty(WIDTH, f32), np.empty(WIDTH, f32)
    for tile in range(len(field.tiles)):
        max_delta = simd.broadcast(1e-30)
        for j in observed_indices:
            delta = compute_differences(
                field.tiles, tile, j, position[j], field.categorical_mask[j]
            )
            max_delta = simd.maximum(max_delta, simd.absolute(delta))
        simd.store(sums, 0, simd.broadcast(0))
        for j in observed_indices:
            delta = compute_differences(
                field.tiles, tile, j, position[j], field.categorical_mask[j]
            )
            simd.store(values, 0, simd.absolute(delta) / max_delta)
            for lane in range(WIDTH):
                sums[lane] += exp2(p * log2(values[lane])) * f32(values[lane] > 0)
        simd.store(values, 0, max_delta)
        for lane in range(WIDTH):
            sums[lane] = log2(values[lane]) + log2(sums[lane]) / p
        simd.store(log_r, tile, simd.load(sums, 0))


@inlined
def _compute_distances(field: PotentialField, position: Singles, buffers: FieldBuffers) -> None:
    """Write log2 of r = (sum of |delta|^p)^(1 / p) for each source to `buffers.log_r`."""
    indices = buffers.observed_indices[: list_observed_features(position, buffers.observed_indices)]
    log_r, inverse_p = buffers.log_r, f32(1 / field.p)
    if field.p == 2:
        _sum_powers(field, position, indices, 2.0, log_r)
    elif field.p == 1:
        _sum_powers(field, position, indices, 1.0, log_r)
    elif field.p == 0.5:
        _sum_powers(field, position, indices, 0.5, log_r)
    else:
        _compute_general_distances(field, position, indices, log_r)
        return
    for source in range(len(log_r)):
        log_r[source] = log2(log_r[source]) * inverse_p


@inlined
def _compute_potentials(
    field: PotentialField, buffers: FieldBuffers, falloff: float, step: float
) -> None:
    """Write `buffers.pulls` and `buffers.memberships` (Eq. 5)."""
    log_r, pulls, charges, starts = buffers.log_r, buffers.pulls, field.charges, field.starts
    floor, power = log2(f32(step)), f32(falloff)
    min_log_r = max(find_minimum(log_r[: starts[-2]]), floor)
    for source in range(len(pulls)):
        exponent = (min_log_r - max(log_r[source], floor)) * power
        pulls[source] = charges[source] * exp2(min(max(exponent, MIN_LOG_PULL), MAX_LOG_PULL))

    memberships, total = buffers.memberships, 0.0
    for label in range(len(memberships)):
        class_pulls, potential = pulls[starts[label] : starts[label + 1]], 0.0
        for source in range(len(class_pulls)):
            potential += class_pulls[source]
        memberships[label] = potential
        total += potential
    for label in range(len(memberships)):
        memberships[label] /= total


@kernel
def compute_memberships(field: PotentialField, positions: Singles, laws: Doubles) -> Doubles:
    """Return laws x positions x classes, where each law is a (falloff, step)."""
    buffers = _allocate_buffers(field)
    result = np.empty((len(laws), len(positions), len(buffers.memberships)))
    for row in range(len(positions)):
        _compute_distances(field, positions[row], buffers)
        for law in range(len(laws)):
            _compute_potentials(field, buffers, laws[law, 0], laws[law, 1])
            for label, membership in enumerate(buffers.memberships):
                result[law, row, label] = membership
    return result


@kernel
def compute_log_pulls(field: PotentialField, position: Singles) -> Doubles:
    """Return log2 of s / r^falloff for each source."""
    buffers, log_pulls = _allocate_buffers(field), np.empty(field.starts[-1])
    _compute_distances(field, position, buffers)
    floor = log2(f32(field.step))
    for source in range(len(log_pulls)):
        log_r = max(buffers.log_r[source], floor)
        log_pulls[source] = log2(field.charges[source]) - field.falloff * log_r
    return log_pulls


@kernel
def redistribute_charges(field: PotentialField, positions: Singles, charges: Doubles) -> Doubles:
    """Divide the charge at each position among the sources, in proportion to their pulls."""
    buffers, gains = _allocate_buffers(field), np.zeros(field.starts[-1])
    for row in range(len(positions)):
        _compute_distances(field, positions[row], buffers)
        _compute_potentials(field, buffers, field.falloff, field.step)
        pulls, total = buffers.pulls, 0.0
        for source in range(len(gains)):
            total += pulls[source]
        for source in range(len(gains)):
            gains[source] += charges[row] * pulls[source] / total
    return gains


@inlined
def _is_movable(field: PotentialField, position: Singles, feature: int) -> bool:
    return not (field.categorical_mask[feature] or np.isnan(position[feature]))


@inlined
def _compute_force(
    field: PotentialField, position: Singles, buffers: FieldBuffers, q: float, force: Doubles
) -> None:
    """F = sum of s c (y - x) / r^(falloff + 2), up to a positive factor (Eqs. 4 and 7).

    c = 1 - q (membership of the source's class), or -1 under gravity. Overwrites `buffers.pulls`.
    """
    log_r, weights, starts = buffers.log_r, buffers.pulls, field.starts
    floor = log2(f32(field.step))
    min_log_r = max(find_minimum(log_r), floor)
    for source in range(len(weights)):
        weights[source] *= exp2(max(f32(2) * (min_log_r - max(log_r[source], floor)), f32(-24)))
    for label in range(len(starts) - 1):
        is_gravity = q == GRAVITY or label == len(buffers.memberships)
        coefficient = f32(-1 if is_gravity else 1 - q * buffers.memberships[label])
        class_weights = weights[starts[label] : starts[label + 1]]
        for source in range(len(class_weights)):
            class_weights[source] *= coefficient

    for feature in range(len(position)):
        sums = simd.broadcast(0)
        if _is_movable(field, position, feature):
            for tile in range(len(field.tiles)):
                delta = load_column(field.tiles, tile, feature) - position[feature]
                sums += delta * simd.load(weights, tile)
        force[feature] = -simd.reduce_sum(sums)


@inlined
def _compute_nearest_distance(
    field: PotentialField, position: Singles, buffers: FieldBuffers
) -> float:
    """Return the Euclidean distance to the nearest source, over the movable features."""
    min_log_r, source, squares = find_minimum(buffers.log_r), 0, 0.0
    while buffers.log_r[source] > min_log_r:
        source += 1
    for feature in range(len(position)):
        if _is_movable(field, position, feature):
            delta = field.tiles[source // WIDTH, feature, source % WIDTH] - position[feature]
            squares += delta * delta
    return float(np.sqrt(squares))


@inlined
def _compute_dot_product(a: Doubles, b: Doubles) -> float:
    total = 0.0
    for index in range(len(a)):
        total += a[index] * b[index]
    return total


@inlined
def _advance_position(position: Singles, force: Doubles, stride: float, force_norm: float) -> bool:
    """Move `position` by `stride` along `force`, and return whether it changed."""
    has_moved = False
    for feature in range(len(position)):
        if force[feature] != 0:
            # Clip to the unit box, extended to the current position if that is outside.
            current = position[feature]
            target = current + stride * force[feature] / force_norm
            position[feature] = min(max(target, min(current, 0)), max(current, 1))
            has_moved |= position[feature] != current
    return has_moved


@inlined
def _walk_query(
    field: PotentialField, position: Singles, buffers: FieldBuffers, q: float, max_steps: int
) -> int:
    """Update `position` and `buffers` to the end of the walk, and return the step count."""
    force, previous_force = np.zeros(len(position)), np.zeros(len(position))
    fraction, step_count = INITIAL_STRIDE_FRACTION, 0
    while True:
        _compute_distances(field, position, buffers)
        _compute_potentials(field, buffers, field.falloff, field.step)
        if step_count == max_steps:
            return step_count
        distance = _compute_nearest_distance(field, position, buffers)
        if distance <= field.step:
            return step_count
        _compute_force(field, position, buffers, q, force)
        force_norm = np.sqrt(_compute_dot_product(force, force))
        is_reversed = _compute_dot_product(force, previous_force) < 0
        if force_norm == 0 or (is_reversed and fraction * distance <= field.step):
            return step_count
        if is_reversed:
            fraction /= 2
        # A position fixed by clipping or by float32 rounding would repeat the same step.
        if not _advance_position(position, force, max(fraction * distance, field.step), force_norm):
            return step_count
        force, previous_force, step_count = previous_force, force, step_count + 1


@kernel
def walk_queries(
    field: PotentialField, positions: Singles, q: float, max_steps: int
) -> tuple[Doubles, int]:
    """Move `positions` in place. Return the final memberships, and the total step count."""
    buffers, step_count = _allocate_buffers(field), 0
    result = np.empty((len(positions), len(buffers.memberships)))
    for row in range(len(positions)):
        step_count += _walk_query(field, positions[row], buffers, q, max_steps)
        for label, membership in enumerate(buffers.memberships):
            result[row, label] = membership
    return result, step_count


@kernel
def compute_forces(field: PotentialField, positions: Singles, q: float) -> Doubles:
    """Return the force at each position, up to a positive factor that does not depend on q."""
    buffers, result = _allocate_buffers(field), np.empty(positions.shape)
    for row in range(len(positions)):
        _compute_distances(field, positions[row], buffers)
        _compute_potentials(field, buffers, field.falloff, field.step)
        _compute_force(field, positions[row], buffers, q, result[row])
    return result


@kernel
def apply_powers(memberships: Doubles, powers: Doubles) -> Doubles:
    """Raise each row to its power and renormalize it, which preserves its order."""
    result = np.empty(memberships.shape)
    for row in range(len(result)):
        total = 0.0
        for label in range(memberships.shape[1]):
            result[row, label] = memberships[row, label] ** powers[row]
            total += result[row, label]
        for label in range(memberships.shape[1]):
            result[row, label] /= total
    return result
