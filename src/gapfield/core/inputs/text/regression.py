"""Multinomial logistic regression on sparse rows, by stochastic dual coordinate ascent.

Eight models train at once, one in each lane of a vector, each with its own row weights. That
makes the cross-validation folds nearly free.
"""

import numpy as np

from gapfield.core.arrays import Indices, Ints, Singles
from gapfield.core.inputs.text.terms import SparseRows
from gapfield.core.kernels import simd
from gapfield.core.kernels.compiler import inlined, kernel

LANE_COUNT = simd.REGISTER_WIDTH
EPOCH_COUNT = 8
MAX_CURVATURE = np.float32(0.5)
"""Of the softmax loss. It gives a step that always increases the dual objective."""


def fit_regressions(
    rows: SparseRows, labels: Ints, costs: Singles, term_count: int, class_count: int
) -> Singles:
    """Minimize sum(cost x log loss) + |weights|^2 / 2. Return terms x classes x lanes.

    `costs` is rows x lanes. Each lane's logits are offset by the log of its class priors.
    """
    totals = np.array([np.bincount(labels, lane_costs, class_count) for lane_costs in costs.T]).T
    log_priors = np.log(totals + 0.5 * costs.sum() / max(costs.size, 1) + 1e-12).astype(
        np.float32, order="C"
    )
    weights = np.zeros((term_count, class_count, LANE_COUNT), np.float32)
    duals = np.zeros((len(labels), class_count, LANE_COUNT), np.float32)
    rng = np.random.default_rng(0)
    for _ in range(EPOCH_COUNT):
        _run_epoch(rows, labels, costs, log_priors, rng.permutation(len(labels)), duals, weights)
    return weights


@kernel
def _run_epoch(
    rows: SparseRows,
    labels: Ints,
    costs: Singles,
    log_priors: Singles,
    order: Indices,
    duals: Singles,
    weights: Singles,
) -> None:
    """Move each row's dual variables toward its residuals. weights = sum(cost x dual x row)."""
    class_count = len(log_priors)
    odds = np.empty((class_count, LANE_COUNT), np.float32)
    for row in order:
        max_logit = simd.broadcast(-1e30, LANE_COUNT)
        for label in range(class_count):
            logit = simd.load(log_priors, label, LANE_COUNT) + _multiply_row(
                rows, row, weights, label
            )
            simd.store(odds, label, logit)
            max_logit = simd.maximum(max_logit, logit)
        total = simd.broadcast(0, LANE_COUNT)
        for label in range(class_count):
            simd.store(odds, label, simd.exp(simd.load(odds, label, LANE_COUNT) - max_logit))
            total += simd.load(odds, label, LANE_COUNT)
        cost = simd.load(costs, row, LANE_COUNT)
        for label in range(class_count):
            target = simd.broadcast(1.0 if label == labels[row] else 0.0, LANE_COUNT)
            residual = target - simd.load(odds, label, LANE_COUNT) / total
            dual = simd.load(duals, row * class_count + label, LANE_COUNT)
            step = (residual - dual) / (cost * MAX_CURVATURE + 1)
            simd.store(duals, row * class_count + label, dual + step)
            step = step * cost
            for index in range(rows.offsets[row], rows.offsets[row + 1]):
                simd.add(
                    weights, rows.columns[index] * class_count + label, step * rows.values[index]
                )


@inlined
def _multiply_row(rows: SparseRows, row: int, weights: Singles, label: int) -> simd.SimdVector:
    total, class_count = simd.broadcast(0, LANE_COUNT), weights.shape[1]
    for index in range(rows.offsets[row], rows.offsets[row + 1]):
        term_weights = simd.load(weights, rows.columns[index] * class_count + label, LANE_COUNT)
        total += term_weights * rows.values[index]
    return total


@kernel
def compute_logits(rows: SparseRows, weights: Singles, lanes: Indices) -> Singles:
    """Return rows x classes, each row by the model in its lane of terms x classes x lanes."""
    logits = np.zeros((len(lanes), weights.shape[1]), np.float32)
    for row, lane in enumerate(lanes):
        for index in range(rows.offsets[row], rows.offsets[row + 1]):
            for label in range(weights.shape[1]):
                logits[row, label] += weights[rows.columns[index], label, lane] * rows.values[index]
    return logits
