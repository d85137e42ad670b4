"""k nearest neighbors by the feature weighted penalty based dissimilarity (Datta, Misra, Das)."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, Literal, Self

import numpy as np
from pydantic import Field

from gapfield.core.arrays import Arrays, Doubles, Indices, Ints, Singles, validate_array
from gapfield.core.errors import DamagedModelError
from gapfield.core.kernels.tiles import from_tiles, to_tiles
from gapfield.core.methods.fwpd.kernels import (
    Neighbors,
    compute_diameter,
    compute_memberships,
    compute_row_votes,
)
from gapfield.core.methods.model_selection import (
    MAX_WEIGHT,
    MIN_WEIGHT,
    clip_weights,
    compute_brier_scores,
    create_tuning_trials,
    estimate_scan_seconds,
    fit_and_evaluate,
)
from gapfield.core.methods.protocol import FitResult, MethodOptions, Parameters, restore_options
from gapfield.core.methods.scaling import MAX_SCALED, Scale, Scaling
from gapfield.core.progress import ProgressCallback
from gapfield.core.samples import FeatureSpace, Samples

K_GRID = (1, 3, 5, 7, 11, 15, 21, 31)
GROUPED_K_GRID = (*K_GRID, 63, 127, 255)
"""A subject's rows are close together, so spanning several subjects takes a larger k."""
MIN_K_LIMIT = 5
ALPHA_GRID = (0.25, 0.1, 0.5, 0.75)
MAX_DIAMETER_ROWS = 4_096


class FwpdOptions(MethodOptions):
    k: int | None = Field(None, ge=1, le=1_000, description="The number of neighbors.")
    alpha: float | None = Field(None, ge=0, le=1, description="The weight of the penalty.")
    weights: Literal["uniform", "distance"] | None = None
    scale: Scale = "standard"


@dataclass(frozen=True)
class Fwpd:
    options: ClassVar[type[MethodOptions]] = FwpdOptions
    revision: ClassVar[int] = 3

    scaling: Scaling
    scale: Scale
    neighbors: Neighbors
    k_values: Indices
    """k as a one-element array, for the kernel."""
    source_row_indices: Indices

    @classmethod
    def fit(cls, samples: Samples, options: FwpdOptions, progress: ProgressCallback) -> FitResult:
        return fit_and_evaluate(lambda training: cls.train(training, options), samples, progress)

    @classmethod
    def train(cls, samples: Samples, options: FwpdOptions) -> Self:
        """Fit without cross-validation."""
        scaling = Scaling.fit(samples, options.scale)
        k, alpha = _tune_parameters(samples, scaling, options)
        neighbors = _fit_neighbors(samples, scaling, options)._replace(alpha=alpha)
        if options.k is None and options.weights is None:
            # A class with fewer than k / 2 rows could never win a uniform vote.
            min_class_size = _get_min_class_size(samples)
            neighbors = neighbors._replace(is_distance_weighted=2 * min_class_size <= k)
        k_values = np.array([min(k, len(neighbors.labels))])
        return cls(
            scaling, options.scale, neighbors, k_values, np.flatnonzero(samples.labeled_mask)
        )

    @classmethod
    def restore(cls, space: FeatureSpace, parameters: Parameters, arrays: Arrays) -> Self:
        options = restore_options(FwpdOptions, parameters)
        shape, bounds = (None, space.feature_count), (-2 * MAX_SCALED, 2 * MAX_SCALED)
        values = validate_array(arrays, "sources", np.float32, shape, bounds=bounds, allow_nan=True)
        count = len(values)
        labels = validate_array(
            arrays, "labels", np.int32, (count,), bounds=(0, space.class_count - 1)
        )
        row_indices = validate_array(arrays, "source_rows", np.int64, (count,), bounds=(0, np.inf))
        weights = np.ones(count, np.float32)
        if "row_weights" in arrays:
            bounds = (MIN_WEIGHT, MAX_WEIGHT)
            weights = validate_array(arrays, "row_weights", np.float32, (count,), bounds=bounds)
        w = validate_array(arrays, "w", np.float32, (space.feature_count,), bounds=(0, 2**31))
        d_max = float(validate_array(arrays, "d_max", np.float64, (1,), bounds=(1e-15, 1e20))[0])
        k_values = np.array([options.k])
        if k_values[0] > count:
            raise DamagedModelError(
                f"Invalid parameter 'k': expected at most {count} (the row count), got {options.k}."
            )
        neighbors = _build_neighbors(values, labels, weights, space, w, options)
        scaling = Scaling.restore(space, arrays)
        return cls(scaling, options.scale, neighbors._replace(d_max=d_max), k_values, row_indices)

    @property
    def parameters(self) -> Parameters:
        weights = "distance" if self.neighbors.is_distance_weighted else "uniform"
        k = int(self.k_values[0])
        return {"k": k, "alpha": self.neighbors.alpha, "weights": weights, "scale": self.scale}

    @property
    def arrays(self) -> Arrays:
        neighbors = self.neighbors
        return {
            **self.scaling.arrays,
            "sources": from_tiles(neighbors.tiles, np.arange(len(neighbors.labels))),
            "labels": neighbors.labels,
            "source_rows": self.source_row_indices,
            "w": neighbors.w,
            "d_max": np.array([neighbors.d_max]),
            **({"row_weights": neighbors.weights} if (neighbors.weights != 1).any() else {}),
        }

    @cached_property
    def seconds_per_query(self) -> float:
        neighbors, k = self.neighbors, int(self.k_values[0])
        tiles, row_count = neighbors.tiles, len(neighbors.labels)
        seconds_per_cell = 6e-11 if neighbors.is_dense_numeric else 1.4e-10
        scan_seconds = tiles.size * seconds_per_cell + 2e-10 * row_count
        # The tiles that may hold a neighbor are scanned a second time.
        rescan_seconds = max(scan_seconds, estimate_scan_seconds(tiles)) * min(1, k / len(tiles))
        heap_seconds = 6e-9 * k * math.log2(2 * k) * (1 + math.log(min(row_count / k, 64)))
        return 5e-7 + 3e-9 * len(neighbors.w) + scan_seconds + rescan_seconds + heap_seconds

    def predict_memberships(self, queries: Doubles) -> Doubles:
        scaled = self.scaling.transform(queries)
        memberships: Doubles = compute_memberships(self.neighbors, scaled, self.k_values)[0]
        return memberships

    def compute_pulls(self, query: Doubles) -> Doubles:
        scaled = self.scaling.transform(query[np.newaxis])
        _, votes = compute_row_votes(self.neighbors, scaled, int(self.k_values[0]))
        return votes / float(votes.sum())


def _build_neighbors(
    values: Singles,
    labels: Ints,
    weights: Singles,
    space: FeatureSpace,
    w: Singles,
    options: FwpdOptions,
) -> Neighbors:
    return Neighbors(
        tiles=to_tiles(values),
        labels=labels,
        weights=weights,
        class_count=int(space.class_count),
        categorical_mask=space.categorical_mask,
        is_dense_numeric=not (space.categorical_mask.any() or np.isnan(values).any()),
        w=w,
        total_w=float(w.sum(dtype=np.float64)) or 1.0,
        d_max=1.0,
        alpha=ALPHA_GRID[0] if options.alpha is None else options.alpha,
        is_distance_weighted=options.weights == "distance",
    )


def _fit_neighbors(samples: Samples, scaling: Scaling, options: FwpdOptions) -> Neighbors:
    """Only labeled rows vote, but all rows contribute to w and d_max."""
    values, mask = scaling.transform(samples.values), samples.labeled_mask
    labels, row_weights, space = samples.labels, clip_weights(samples), samples.space
    w = np.einsum("r,rf->f", row_weights, ~np.isnan(values)).astype(np.float32)
    weights, outermost_values = (
        row_weights.astype(np.float32),
        values[_select_outermost_rows(values, space)],
    )
    d_max = compute_diameter(
        _build_neighbors(outermost_values, labels, weights, space, w, options), outermost_values
    )
    neighbors = _build_neighbors(values[mask], labels[mask], weights[mask], space, w, options)
    return neighbors._replace(d_max=d_max if d_max > 1e-15 else 1.0)


def _select_outermost_rows(values: Singles, space: FeatureSpace) -> Indices:
    """Return the rows farthest from the mean, which nearly always include the farthest pair."""
    if len(values) <= MAX_DIAMETER_ROWS:
        return np.arange(len(values))
    numeric = values[:, ~space.categorical_mask]
    mean = np.nansum(numeric, axis=0, dtype=np.float64) / np.isfinite(numeric).sum(axis=0).clip(1)
    squares = np.nansum((numeric - mean.astype(np.float32)) ** 2, axis=1)
    squares += np.isfinite(values[:, space.categorical_mask]).sum(axis=1) / 4
    return np.argsort(squares, kind="stable")[-MAX_DIAMETER_ROWS:]


def _get_min_class_size(samples: Samples) -> int:
    counts = samples.class_counts
    return int(counts[counts > 0].min())


def _tune_parameters(samples: Samples, scaling: Scaling, options: FwpdOptions) -> tuple[int, float]:
    """Return k and alpha. Unset ones minimize the Brier score on held-out rows."""
    if options.k is not None and options.alpha is not None:
        return options.k, options.alpha
    # A larger k would outvote the smallest class, or predict the prior for every query.
    max_k = max(MIN_K_LIMIT, 2 * _get_min_class_size(samples) - 1)
    max_k = max(min(max_k, samples.class_counts.sum() // 3), 1)
    k_grid = K_GRID if samples.groups is None else GROUPED_K_GRID
    k_values = np.array([k for k in k_grid if k <= max_k] if options.k is None else [options.k])
    # With complete rows, the penalty is the same for each row, so alpha has no effect.
    alpha_grid = ALPHA_GRID if np.isnan(samples.values).any() else ALPHA_GRID[:1]
    alphas = alpha_grid if options.alpha is None else (options.alpha,)
    errors = np.zeros((len(alphas), len(k_values)))
    for trial in create_tuning_trials(samples):
        neighbors = _fit_neighbors(trial.training, scaling, options)
        queries = scaling.transform(trial.queries)
        clipped_k = np.minimum(k_values, len(neighbors.labels))
        for index, alpha in enumerate(alphas):
            memberships = compute_memberships(neighbors._replace(alpha=alpha), queries, clipped_k)
            errors[index] += compute_brier_scores(memberships, trial.labels) @ trial.weights
    alpha_index, k_index = np.unravel_index(errors.argmin(), errors.shape)
    return int(k_values[k_index]), alphas[alpha_index]
