"""Selection of the potential law and the calibration on held-out rows, and of the paper's q."""

from dataclasses import dataclass
from itertools import product

import numpy as np

from gapfield.core.arrays import Doubles, Indices, Ints, Singles
from gapfield.core.kernels.tiles import from_tiles
from gapfield.core.methods.field.kernels import (
    GRAVITY,
    PotentialField,
    apply_powers,
    compute_forces,
    compute_log_pulls,
    compute_memberships,
    walk_queries,
)
from gapfield.core.methods.field.options import MAX_Q, EfcOptions, GfcOptions
from gapfield.core.methods.field.sources import PotentialLaw, Sources
from gapfield.core.methods.model_selection import compute_brier_scores, create_tuning_trials
from gapfield.core.methods.scaling import Scaling
from gapfield.core.samples import Samples

P_GRID = (1.0, 0.5, 2.0)
FALLOFF_GRID = (2.0, 4.0, 8.0, 16.0, 32.0)
STEP_GRID = (0.003, 0.03, 0.1, 0.2)
LAW_POWER_COUNT = 4
"""Each law is scored at its best of the powers 1, 1/2, 1/4..., because it will be calibrated."""
MAX_RARE_CLASS_SIZE = 3
MAX_RARE_CLASSES = 32
MAX_MEASURED_WALKS = 32

POWER_GRID = np.geomspace(0.005, 1, 24)
"""Memberships at the end of a walk are nearly 0 or 1. Calibration raises them to one of these."""
BAND_COUNT = 4
POOLED_PSEUDOCOUNT = 30
"""Each band's power is shrunk toward the overall optimum, with the weight of this many queries."""
LOSS_SMOOTHING = 1e-4
"""Added to the true class's membership, so that one confident error cannot determine the power."""

MAX_CORNERS = 64
MAX_BALANCE_SOURCES = 256
Q_MARGIN = 1.01
"""Exactly at the bound, the force at one corner would be zero and not point inward."""
DEFAULT_Q = 2.0
"""The value in Eq. 7."""


@dataclass(frozen=True)
class FieldFold:
    """Sources fitted to one fold's training rows, and that fold's queries."""

    sources: Sources
    positions: Singles
    labels: Ints
    weights: Doubles
    observed_counts: Indices


def create_field_folds(samples: Samples, scaling: Scaling, options: GfcOptions) -> list[FieldFold]:
    folds = []
    for trial in create_tuning_trials(samples):
        sources = Sources.fit(trial.training, scaling, options)
        positions = sources.impute_queries(scaling.transform(trial.queries), options)
        observed_counts = np.isfinite(trial.queries).sum(axis=1)
        folds.append(FieldFold(sources, positions, trial.labels, trial.weights, observed_counts))
    return folds


def select_law(sources: Sources, folds: list[FieldFold], options: GfcOptions) -> PotentialLaw:
    """Tune the unset p, falloff and step on the memberships at the initial positions."""
    # With many numeric features, a low falloff lets the many distant sources outweigh the near
    # ones. Validation on sparse rows cannot detect that, so the grid excludes it.
    min_falloff = min(int((~sources.categorical_mask).sum()) / 4, FALLOFF_GRID[-2])
    falloff_grid = [falloff for falloff in FALLOFF_GRID if falloff >= min_falloff]
    falloffs = falloff_grid if options.falloff is None else [options.falloff]
    grid = np.array(list(product(falloffs, STEP_GRID if options.step is None else [options.step])))
    losses = {
        PotentialLaw(p, *falloff_and_step): loss
        for p in (P_GRID if options.p is None else [options.p])
        for falloff_and_step, *loss in zip(
            grid.tolist(),
            _count_rare_class_errors(sources, p, grid),
            _sum_brier_scores(folds, p, grid),
            strict=True,
        )
    }
    return min(losses, key=losses.__getitem__)


def _sum_brier_scores(folds: list[FieldFold], p: float, grid: Doubles) -> Doubles:
    """Score each (falloff, step). A query is weighted by its number of observed features."""
    errors = np.zeros((LAW_POWER_COUNT, len(grid), BAND_COUNT))
    for fold in folds:
        field = fold.sources.to_field(PotentialLaw(p, 1.0, 1.0))
        memberships = compute_memberships(field, fold.positions, grid)
        weights = _compute_band_weights(fold.observed_counts, fold.positions.shape[1])
        weights *= (fold.observed_counts * fold.weights)[:, np.newaxis]
        for power_errors in errors:
            power_errors += compute_brier_scores(memberships, fold.labels) @ weights
            np.sqrt(memberships, out=memberships)
    totals: Doubles = errors.min(axis=0).sum(axis=1)
    return totals


def _count_rare_class_errors(sources: Sources, p: float, grid: Doubles) -> Indices:
    """Count the classes, too small to validate, that are misclassified at their own source."""
    sizes = np.diff(sources.starts[:-1])
    rare_classes = np.flatnonzero((sizes > 0) & (sizes <= MAX_RARE_CLASS_SIZE))[:MAX_RARE_CLASSES]
    positions = from_tiles(sources.tiles, sources.starts[rare_classes])
    memberships = compute_memberships(sources.to_field(PotentialLaw(p, 1.0, 1.0)), positions, grid)
    error_counts: Indices = (memberships.argmax(axis=2) != rare_classes).sum(axis=1)
    return error_counts


def _compute_band_weights(observed_counts: Indices, feature_count: int) -> Doubles:
    """Interpolate each count between bands that are log-spaced from 1 to `feature_count`."""
    positions = np.log(observed_counts.clip(1)) / np.log(max(feature_count, 2)) * (BAND_COUNT - 1)
    weights: Doubles = (1 - np.abs(positions[:, np.newaxis] - np.arange(BAND_COUNT))).clip(0)
    return weights


def estimate_mean_steps(
    folds: list[FieldFold], law: PotentialLaw, q: float, max_steps: int
) -> float:
    """Return the mean step count of the most complete queries, whose walks are the longest."""
    if not folds:
        return min(max_steps, 1)
    indices = np.argsort(-folds[0].observed_counts, kind="stable")[:MAX_MEASURED_WALKS]
    field, positions = folds[0].sources.to_field(law), folds[0].positions[indices]
    return walk_queries(field, positions, q, max_steps)[1] / len(positions)


def fit_calibration_powers(
    folds: list[FieldFold], law: PotentialLaw, q: float, max_steps: int
) -> Doubles:
    """Return the power that minimizes log loss for each count of observed features, from 0."""
    feature_count = folds[0].positions.shape[1]
    pooled_weight = POOLED_PSEUDOCOUNT / sum(len(fold.labels) for fold in folds)
    losses = np.zeros((len(POWER_GRID), BAND_COUNT))
    for fold in folds:
        field, indices = fold.sources.to_field(law), np.arange(len(fold.labels))
        memberships, _ = walk_queries(field, fold.positions.copy(), q, max_steps)
        true_memberships = [
            apply_powers(memberships, np.full(len(indices), power))[indices, fold.labels]
            for power in POWER_GRID
        ]
        band_weights = _compute_band_weights(fold.observed_counts, feature_count)
        weights = (band_weights + pooled_weight) * fold.weights[:, np.newaxis]
        losses -= np.log(np.array(true_memberships) + LOSS_SMOOTHING) @ weights
    band_weights = _compute_band_weights(np.arange(feature_count + 1), feature_count)
    powers: Doubles = np.exp(band_weights @ np.log(POWER_GRID[losses.argmin(axis=0)]))
    return powers


def select_q(
    field: PotentialField, samples: Samples, row_indices: Indices, options: GfcOptions
) -> float:
    """Return q, which balances attraction and repulsion. `row_indices` are the sources' rows."""
    if not isinstance(options, EfcOptions):
        return GRAVITY
    match options.q:
        case "corners":
            return _solve_corner_q(field)
        case "balance":
            groups = row_indices if samples.groups is None else samples.groups[row_indices]
            return _solve_balance_q(field, groups, samples.row_weights[row_indices])
        case number:
            return number


def _solve_corner_q(field: PotentialField) -> float:
    """Return the minimum q for which the force at each corner of the unit box points inward."""
    numeric_mask = ~field.categorical_mask
    corners = _sample_corners(int(numeric_mask.sum()))
    positions = np.full((len(corners), len(numeric_mask)), np.nan, np.float32)
    positions[:, numeric_mask] = corners
    # The force is linear in q, so its outward component at two values determines the root.
    outward_0, outward_1 = (
        (compute_forces(field, positions, q)[:, numeric_mask] * (corners - 0.5)).sum(axis=1)
        for q in (0.0, 1.0)
    )
    solvable_mask = outward_0 > outward_1
    if not solvable_mask.any():
        return DEFAULT_Q
    roots = outward_0[solvable_mask] / (outward_0 - outward_1)[solvable_mask]
    return float(np.clip(Q_MARGIN * roots.max(), 1, MAX_Q))


def _sample_corners(dimension_count: int) -> Singles:
    if 2**dimension_count <= MAX_CORNERS:
        bits = np.arange(2**dimension_count)[:, np.newaxis] >> np.arange(dimension_count) & 1
    else:
        bits = np.random.default_rng(0).integers(2, size=(MAX_CORNERS, dimension_count))
    return bits.astype(np.float32)


def _solve_balance_q(field: PotentialField, groups: Ints | Indices, weights: Doubles) -> float:
    """Solve Eq. 8, q = sum(s / r) / sum(s p / r), at sources, each excluding its own group."""
    labeled_count = int(field.starts[-2])
    groups = groups[:labeled_count]
    if (groups == groups[0]).all():
        return DEFAULT_Q
    labels = np.repeat(np.arange(len(field.starts) - 2), np.diff(field.starts[:-1]))
    indices = np.unique(np.linspace(0, labeled_count - 1, MAX_BALANCE_SOURCES).astype(np.int64))
    log_potentials, agreements = [], []
    for index, position in zip(indices, from_tiles(field.tiles, indices), strict=True):
        log_pulls = compute_log_pulls(field, position)[:labeled_count]
        log_pulls[groups == groups[index]] = -np.inf
        log_potentials.append(np.logaddexp2.reduce(log_pulls))
        memberships = np.bincount(labels, np.exp2(log_pulls - log_potentials[-1]))
        agreements.append(memberships @ memberships)
    potentials = np.exp2(np.array(log_potentials) - max(log_potentials)) * weights[indices]
    return max(DEFAULT_Q, float(potentials.sum() / (potentials @ agreements)))
