"""Fits the base learners, and stacks them on their out-of-fold predictions."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import ClassVar, Self

import numpy as np

from gapfield.core.arrays import Arrays, Bools, Doubles, Ints, Singles, validate_array
from gapfield.core.kernels.compiler import compile_for_signature
from gapfield.core.methods.auto.binning import fit_binning
from gapfield.core.methods.auto.folds import extrapolate_tree_count
from gapfield.core.methods.auto.learners import (
    ALL_LEARNERS_MASK,
    LEARNER_COUNT,
    LEARNER_NAMES,
    Learners,
    compute_base_logits,
    estimate_learner_seconds,
)
from gapfield.core.methods.auto.monotonic import expand_directions
from gapfield.core.methods.auto.options import AutoOptions, StoredOptions
from gapfield.core.methods.auto.selection import fit_stack
from gapfield.core.methods.auto.stacking import compute_completeness, stack_logits
from gapfield.core.methods.auto.storage import restore_learners, serialize_learners
from gapfield.core.methods.auto.training import TrainingConfig, compute_size_gates, fit_learners
from gapfield.core.methods.protocol import FitResult, MethodOptions, Parameters, restore_options
from gapfield.core.progress import ProgressCallback
from gapfield.core.samples import FeatureSpace, Samples
from gapfield.core.validation.cross_validation import add_prior_fallback
from gapfield.core.validation.importance import FoldModel, compute_feature_importance

IMPORTANCE_TIME_SHARE = 0.08
"""The fraction of the default time budget for importance, which would dominate a small fit."""
MAX_BATCH_ROWS = 1000
MAX_BATCH_CELLS = 250_000


@dataclass(frozen=True)
class Auto:
    options: ClassVar[type[MethodOptions]] = AutoOptions
    revision: ClassVar[int] = 4

    balanced: bool
    learners: Learners
    points: Ints
    """Each observed feature's contribution to a query's completeness."""
    weights: Singles
    """Completeness levels x learners."""
    log_prior: Doubles

    @classmethod
    def fit(cls, samples: Samples, options: AutoOptions, progress: ProgressCallback) -> FitResult:
        # Unlabeled rows are left out: self-training raised the log loss, and misled validation.
        labeled_indices = np.flatnonzero(samples.labeled_mask)
        labeled = samples if len(labeled_indices) == len(samples) else samples.take(labeled_indices)
        directions = expand_directions(samples.space, options.directions)
        gates = compute_size_gates(labeled, directions)
        config = TrainingConfig(fit_binning(labeled), gates > 0, directions)
        stack = fit_stack(labeled, config, gates, options.balanced, progress)
        progress(0.8)

        config, folds = config._replace(enabled_mask=np.any(stack.weights, axis=0)), stack.folds
        learners = fit_learners(labeled, config, extrapolate_tree_count(labeled, folds)).learners
        learners = learners.lower_thresholds(float(np.mean([fold.margin for fold in folds])))
        model = cls(options.balanced, learners, stack.points, stack.weights, stack.log_prior)

        fold_models = []
        for fold in folds:
            predict = replace(model, learners=fold.learners).predict_memberships
            predict_or_prior = add_prior_fallback(predict, model.prior)
            fold_models.append(FoldModel(predict_or_prior, fold.test_indices))
        seconds_per_query = model.seconds_per_query / IMPORTANCE_TIME_SHARE
        importance = compute_feature_importance(labeled, fold_models, seconds_per_query)
        progress(1)
        held_out = replace(stack.held_out, row_indices=labeled_indices[stack.held_out.row_indices])
        return FitResult(model, held_out, importance)

    @classmethod
    def restore(cls, space: FeatureSpace, parameters: Parameters, arrays: Arrays) -> Self:
        options = restore_options(StoredOptions, {"balanced": parameters.get("balanced", "absent")})
        learners = restore_learners(space, arrays)
        read_array = partial(validate_array, arrays)
        points = read_array("stacking.points", np.int32, (space.feature_count,), bounds=(0, 1000))
        shape = (int(points.sum()) + 1, LEARNER_COUNT)
        return cls(
            options.balanced,
            learners,
            points,
            read_array("stacking.weights", np.float32, shape, bounds=(-1e3, 1e3)),
            read_array("stacking.log_prior", np.float64, (space.class_count,), bounds=(-1e3, 0)),
        )

    @property
    def parameters(self) -> Parameters:
        weights = (self.weights[-1].astype(float).round(2) + 0).tolist()  # + 0 turns -0.0 into 0.0
        return {
            "balanced": self.balanced,
            "sources": int(np.count_nonzero(self.learners.density.masses)),
            "trees": len(self.learners.trees.nodes),
            **{f"{name}_weight": weights[index] for index, name in enumerate(LEARNER_NAMES)},
        }

    @property
    def arrays(self) -> Arrays:
        return {
            **serialize_learners(self.learners),
            "stacking.points": self.points,
            "stacking.weights": self.weights,
            "stacking.log_prior": self.log_prior,
        }

    @cached_property
    def prior(self) -> Doubles:
        odds: Doubles = np.exp(self.log_prior - self.log_prior.max())
        return odds / float(odds.sum())

    @cached_property
    def seconds_per_query(self) -> float:
        overhead = 2e-8 * (len(self.points) + len(self.log_prior))
        return overhead + float(estimate_learner_seconds(self.learners) @ self._enabled_mask)

    @cached_property
    def _batch_size(self) -> int:
        """The number of queries whose intermediate arrays fit in the CPU cache."""
        return min(MAX_BATCH_ROWS, 1 + MAX_BATCH_CELLS // (len(self.points) + len(self.log_prior)))

    @cached_property
    def _enabled_mask(self) -> Bools:
        return np.asarray(np.any(self.weights, axis=0))

    @cached_property
    def _logit_kernel(self) -> Callable[[Learners, Bools, Doubles], Singles]:
        arguments = self.learners, self._enabled_mask, np.empty((0, 0))
        return compile_for_signature(compute_base_logits, *arguments)

    def predict_memberships(self, queries: Doubles) -> Doubles:
        if len(queries) > (size := self._batch_size):
            batches = np.split(queries, range(size, len(queries), size))
            return np.concatenate([self.predict_memberships(batch) for batch in batches])
        if queries.dtype != np.float64 or not queries.flags.carray:
            queries = np.array(queries, np.float64, order="C")  # the kernel does not check types
        logits = self._logit_kernel(self.learners, self._enabled_mask, queries)
        completeness = compute_completeness(queries, self.points)
        return stack_logits(logits, completeness, self.weights, self.log_prior)


def warm_up(samples: Samples) -> None:
    """Compile or load every learner's kernels, including those that a small table disables."""
    labeled = samples.take(samples.labeled_mask)
    binning, increasing = fit_binning(labeled), (~samples.space.categorical_mask).astype(np.int64)
    for directions in (np.zeros_like(increasing), increasing):
        fit_learners(labeled, TrainingConfig(binning, ALL_LEARNERS_MASK, directions), 1)
