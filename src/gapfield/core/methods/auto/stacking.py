"""Weights the base learners by their out-of-fold log loss, which also calibrates the memberships.

The weights depend on a query's completeness: the sum of the `points` of its observed features.
"""

from typing import NamedTuple

import numpy as np

from gapfield.core.arrays import Bools, Doubles, Ints, Singles
from gapfield.core.kernels import simd
from gapfield.core.kernels.compiler import kernel, to_unsigned
from gapfield.core.kernels.simd import exp
from gapfield.core.methods.auto.learners import (
    BAYES,
    DENSITY_LEARNERS,
    DISCRIMINANT,
    LEARNER_COUNT,
    MIXTURE,
    TREES,
)

f32 = np.float32

TOTAL_POINTS = 100
UNIFORM_SHARE = 0.3
FILL_RATE_EXPONENT = 4
KNOTS = (0.0, 0.35, 0.75, 1.0)
"""Weights are fitted at these fractions of the mean completeness, and interpolated in between."""
TABLE_SIZES = (1_000, 20_000)
PRIOR_WEIGHTS = np.array(
    [
        [[0.18, 0.06, 0.25, 0.12, 0.62, 0, 0.04, 0], [0.08, 0, 0.15, 0.03, 0.44, 0.26, 0, 0.03]],
        [[0.25, 0.05, 0.06, 0.08, 0.76, 0, 0.08, 0], [0.18, 0.03, 0, 0.03, 0.62, 0.28, 0, 0.02]],
    ]
)
"""`TABLE_SIZES` x (sparse query, complete query) x learners."""
MIN_WEIGHTS = np.array([0, 0, -0.3, 0, 0, 0, -0.3, 0])
"""The least flexible learners may have negative weights, which sharpens the others."""
FULL_SAMPLE_SIZE = 500
"""Below this effective sample size, `MIN_WEIGHTS` shrink toward 0."""
RIDGES = np.array([4.0, 10, 18, 12, 18, 45, 40, 8])
"""Penalize each weight's distance from its prior, as `SUM_RIDGE` does for their sum."""
SUM_RIDGE = 25.0
SMOOTHNESS_PENALTY = 25.0
MAX_ITERATIONS = 8
MIN_GAINS_PER_SECOND = ((DENSITY_LEARNERS, 7000.0), ([MIXTURE], 7000.0), ([DISCRIMINANT], 2000.0))
"""A learner is kept if it saves this fraction of the log loss per second of query time.

Flexible learners must save more, because their small gains are often noise.
"""
MAX_REQUIRED_GAIN = 0.006
GATE_RAMP = (1.0, 2.5)
"""A gate opens from 0 to 1 between these multiples of the required gain."""
GATE_RIDGE_PER_ROW = 0.005


class OutOfFoldLogits(NamedTuple):
    """The base learners' logits for queries from rows that they were not fitted to."""

    logits: Singles
    completeness: Ints
    labels: Ints
    sample_weights: Doubles
    """The number of independent rows that each query is equivalent to."""

    def select_queries(self, mask: Bools) -> "OutOfFoldLogits":
        logits, completeness, labels, weights = self
        return OutOfFoldLogits(logits[mask], completeness[mask], labels[mask], weights[mask])


def compute_feature_points(gains: Doubles, fill_rates: Doubles) -> Ints:
    """Give many points to an important feature, and few to one that is often missing in training.

    A record with the table's typical missing values then counts as complete.
    """
    importance = UNIFORM_SHARE / len(gains) + (1 - UNIFORM_SHARE) * gains / (gains.sum() + 1e-12)
    weights = importance * fill_rates**FILL_RATE_EXPONENT + 1e-30
    points: Ints = np.ceil(TOTAL_POINTS * weights / weights.sum() - 1e-3).astype(np.int32)
    return points


@kernel
def compute_completeness(queries: Doubles, points: Ints) -> Ints:
    completeness = np.empty(len(queries), np.int32)
    for row in range(len(queries)):
        total = 0
        for feature in range(len(points)):
            total += points[feature] * (not np.isnan(queries[row, feature]))
        completeness[row] = total
    return completeness


@kernel
def stack_logits(
    logits: Singles, completeness: Ints, weights: Singles, log_prior: Doubles
) -> Doubles:
    """softmax(log prior + sum of weight x logit), with the weights of the query's completeness."""
    row_count, class_count, _ = logits.shape
    scores, memberships = np.empty(row_count * class_count, f32), np.empty((row_count, class_count))
    for row in range(row_count):
        max_score, row_weights = f32(-np.inf), simd.load(weights, completeness[row], LEARNER_COUNT)
        for label in range(class_count):
            i = to_unsigned(row * class_count + label)
            prior = f32(log_prior[label])
            scores[i] = prior + simd.reduce_sum(simd.load(logits, i, LEARNER_COUNT) * row_weights)
            max_score = max(max_score, scores[i])
        for i in range(to_unsigned(row * class_count), to_unsigned((row + 1) * class_count)):
            scores[i] -= max_score
    for i in range(len(scores)):
        scores[i] = exp(scores[i])
    for row in range(row_count):
        total = 0.0
        for i in range(to_unsigned(row * class_count), to_unsigned((row + 1) * class_count)):
            total += scores[i]
        for label in range(class_count):
            memberships[row, label] = scores[to_unsigned(row * class_count + label)] / total
    return memberships


@kernel
def compute_derivatives(
    data: OutOfFoldLogits, memberships: Doubles, level_count: int
) -> tuple[Singles, Singles]:
    """Return the gradient and Hessian of the log loss in the weights, per completeness level."""
    logits, completeness, labels, sample_weights = data
    gradients = np.zeros((level_count, LEARNER_COUNT), f32)
    hessians = np.zeros((level_count, LEARNER_COUNT, LEARNER_COUNT), f32)
    class_count, weighted = memberships.shape[1], np.empty(LEARNER_COUNT, f32)
    for row, level in enumerate(completeness):
        if sample_weights[row] == 0:
            continue
        start, mean = row * class_count, simd.broadcast(0, LEARNER_COUNT)
        for label in range(class_count):
            mean += simd.load(logits, start + label, LEARNER_COUNT) * memberships[row, label]
        error = (mean - simd.load(logits, start + labels[row], LEARNER_COUNT)) * sample_weights[row]
        simd.add(gradients, level, error)
        for label in range(class_count):
            if memberships[row, label] >= 1e-4:
                centered = simd.load(logits, start + label, LEARNER_COUNT) - mean
                simd.store(weighted, 0, centered * (sample_weights[row] * memberships[row, label]))
                for i in range(LEARNER_COUNT):
                    simd.add(hessians, level * LEARNER_COUNT + i, centered * weighted[i])
    return gradients, hessians


class Solution(NamedTuple):
    weights: Doubles
    """Knots x learners, flattened."""
    loss: float
    """Including the penalty."""


class Stacker:
    """Fits the weights by Newton's method, with ridge and smoothness penalties."""

    def __init__(
        self,
        points: Ints,
        fill_rates: Doubles,
        log_prior: Doubles,
        row_count: int,
        is_monotonic: bool,
    ) -> None:
        self._min_weights = MIN_WEIGHTS.copy()
        if is_monotonic:
            self._min_weights[BAYES] = 0
        fractions = np.arange(points.sum() + 1) / max(points @ fill_rates, 1)
        identity = np.eye(len(KNOTS))
        self._basis = np.array([np.interp(fractions, KNOTS, row) for row in identity]).T
        self._log_prior = log_prior
        self._prior_weights = _interpolate_prior_weights(row_count).ravel()
        steps = np.diff(identity, axis=0)
        ridge = np.kron(identity, np.diag(RIDGES) + SUM_RIDGE)
        self._penalty = ridge + np.kron(steps.T @ steps, SMOOTHNESS_PENALTY * np.eye(LEARNER_COUNT))

    def interpolate_weights(self, weights: Doubles) -> Singles:
        """Return completeness levels x learners."""
        table: Singles = (self._basis @ weights.reshape(-1, LEARNER_COUNT)).astype(f32)
        return table

    def fit_weights(
        self, data: OutOfFoldLogits, gates: Doubles, initial: Doubles | None = None
    ) -> Solution:
        """As a learner's gate falls from 1 to 0, a growing ridge shrinks its weights to 0."""
        basis, prior_weights, penalty = self._basis, self._prior_weights, self._penalty
        weight_mask, knot_count = np.tile(gates > 0, len(KNOTS)), len(KNOTS)
        gate_ridge = SUM_RIDGE + GATE_RIDGE_PER_ROW * data.sample_weights.sum()
        ridges = np.tile(gate_ridge * (1 / gates.clip(1e-6) - 1), knot_count)
        shrinkage = min(1, data.sample_weights.sum() / FULL_SAMPLE_SIZE) ** 2
        lower_bounds = np.tile(self._min_weights, knot_count) * shrinkage
        products = (basis[:, :, None] * basis[:, None]).reshape(len(basis), -1).T
        weights = prior_weights if initial is None else initial
        weights = np.maximum(weights, lower_bounds) * weight_mask
        loss, memberships = self._compute_loss(data, weights, ridges)
        for _ in range(MAX_ITERATIONS):
            gradients, hessians = compute_derivatives(data, memberships, len(basis))
            gradient = (basis.T @ gradients).ravel() + penalty @ (weights - prior_weights)
            gradient += ridges * weights
            blocks = products @ hessians.reshape(len(basis), -1)
            blocks = blocks.reshape(knot_count, knot_count, LEARNER_COUNT, LEARNER_COUNT)
            hessian = (
                blocks.transpose(0, 2, 1, 3).reshape(penalty.shape) + penalty + np.diag(ridges)
            )
            step = _solve_bounded_step(hessian, gradient, weights - lower_bounds, weight_mask)
            if step @ gradient < 0.1:
                break
            for step_size in 0.5 ** np.arange(6):
                candidate = self._compute_loss(data, weights - step_size * step, ridges)
                if candidate[0] < loss:
                    weights, (loss, memberships) = weights - step_size * step, candidate
                    break
        return Solution(weights, loss)

    def select_learners(
        self, data: OutOfFoldLogits, gates: Doubles, seconds: Doubles
    ) -> tuple[Doubles, Doubles]:
        """Return gates, narrowed for learners that gain little for their time, and weights."""
        best = self.fit_weights(data, gates)
        for indices, min_gain_per_second in MIN_GAINS_PER_SECOND:
            if not gates[indices].any():
                continue
            mask = np.isin(np.arange(LEARNER_COUNT), indices)
            reduced = self.fit_weights(data, gates * ~mask, best.weights)
            min_gain = min(min_gain_per_second * seconds[indices].sum(), MAX_REQUIRED_GAIN)
            ratio = (reduced.loss - best.loss) / (min_gain * best.loss + 1e-12)
            gate = np.interp(ratio, GATE_RAMP, (0, 1))
            gates = np.where(mask, gates * gate, gates)
            if gate < 1:
                best = self.fit_weights(data, gates, reduced.weights) if gate else reduced
        return gates, best.weights

    def compute_memberships(self, data: OutOfFoldLogits, weights: Doubles) -> Doubles:
        table = self.interpolate_weights(weights)
        return stack_logits(data.logits, data.completeness, table, self._log_prior)

    def _compute_loss(
        self, data: OutOfFoldLogits, weights: Doubles, ridges: Doubles
    ) -> tuple[float, Doubles]:
        """Return the penalized log loss, and the memberships."""
        memberships = self.compute_memberships(data, weights)
        likelihoods = memberships[np.arange(len(memberships)), data.labels]
        loss = -data.sample_weights @ np.log(likelihoods + 1e-300)
        deviation = weights - self._prior_weights
        loss += ridges @ weights**2 / 2
        return loss + deviation @ self._penalty @ deviation / 2, memberships


def _interpolate_prior_weights(row_count: int) -> Doubles:
    """Return knots x learners."""
    small, large = PRIOR_WEIGHTS
    fraction = np.interp(np.log(row_count), np.log(TABLE_SIZES), (0, 1))
    sparse, complete = small + fraction * (large - small)
    weights = np.array([sparse, sparse, (sparse + complete) / 2, complete])
    weights[2, TREES] = complete[TREES] / 5  # the trees are not trained on masked rows
    return weights


def _solve_bounded_step(
    hessian: Doubles, gradient: Doubles, slack: Doubles, enabled_mask: Bools
) -> Doubles:
    """Return a Newton step, to be subtracted, that lowers no weight by more than its `slack`."""
    step, free_mask = np.zeros(len(gradient)), enabled_mask & ((slack > 0) | (gradient < 0))
    while True:
        residual = gradient[free_mask] - hessian[free_mask][:, ~free_mask] @ step[~free_mask]
        step[free_mask] = np.linalg.solve(hessian[free_mask][:, free_mask], residual)
        if not (violation_mask := free_mask & (step > slack)).any():
            return step
        step[violation_mask], free_mask = slack[violation_mask], free_mask & ~violation_mask
