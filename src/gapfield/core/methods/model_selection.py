"""Tuning, evaluation and cost estimation shared by `efc`, `gfc` and `fwpd`."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from gapfield.core.arrays import Doubles, Ints, Singles
from gapfield.core.methods.protocol import Classifier, FitResult
from gapfield.core.progress import ProgressCallback, scale_progress
from gapfield.core.samples import Samples
from gapfield.core.validation.cross_validation import (
    CARD_LEVELS,
    PredictFunction,
    Trial,
    ValidationPlan,
    add_prior_fallback,
    cross_validate,
    generate_trials,
)
from gapfield.core.validation.importance import MAX_BLOCKS, FoldModel, compute_feature_importance
from gapfield.core.validation.missingness import mask_cells

MAX_CELLS = 2_000_000
"""Validation subsamples a larger training set."""
TEST_SECONDS = 0.3
MIN_TEST_ROWS, MAX_TEST_ROWS = 300, 2_000
MAX_TUNING_ROWS = 10_000
TUNING_QUERY_COUNT = 600
TUNING_LEVELS = (0.0, 0.0, 0.25, 0.5, 0.75, 0.9, 1.0)
MIN_WEIGHT, MAX_WEIGHT = 2.0**-30, 2.0**40
"""Within these bounds, a weight times any potential is representable as a float32."""


def fit_and_evaluate(
    train: Callable[[Samples], Classifier], samples: Samples, progress: ProgressCallback
) -> FitResult:
    """Train on all rows, then cross-validate `train`, including its tuning and imputation."""
    classifier = train(samples)
    progress(0.3)
    max_rows = min(50_000, MAX_CELLS // samples.space.feature_count)
    seconds_per_query = classifier.seconds_per_query * min(1, max_rows / len(samples))
    query_budget = TEST_SECONDS / seconds_per_query / len(CARD_LEVELS)
    max_queries = int(np.clip(query_budget, MIN_TEST_ROWS, MAX_TEST_ROWS))
    plan, predictors = ValidationPlan(max_queries=max_queries, max_rows=max_rows), []

    def fit_fold(training: Samples) -> PredictFunction:
        predictors.append(
            add_prior_fallback(train(training).predict_memberships, training.class_prior)
        )
        return predictors[-1]

    held_out = cross_validate(samples, fit_fold, plan, scale_progress(progress, 0.3, 0.8))
    # Feature importance gets the same prediction budget as cross-validation.
    block_count = min(samples.space.feature_count, MAX_BLOCKS)
    rows_per_fold = max_queries * len(CARD_LEVELS) // block_count // len(predictors)
    test_sets = [split.test[:rows_per_fold] for split in plan.create_splits(samples)]
    fold_models = list(map(FoldModel, predictors, test_sets))
    importance = compute_feature_importance(samples, fold_models, seconds_per_query)
    progress(1)
    return FitResult(classifier, held_out, importance)


def create_tuning_trials(samples: Samples) -> list[Trial]:
    """Return folds whose queries are masked at mixed levels. A very small table may have none."""
    if np.count_nonzero(samples.labeled_mask) < 2:
        return []
    plan = ValidationPlan(
        levels=(0.0,),
        min_queries=TUNING_QUERY_COUNT,
        max_queries=TUNING_QUERY_COUNT,
        max_rows=min(MAX_TUNING_ROWS, MAX_CELLS // 4 // samples.space.feature_count),
        seed=1,
    )
    rng = np.random.default_rng(plan.seed)
    masked_trials = (_mask_queries(trial, rng) for trial in generate_trials(samples, plan))
    return [trial for trial in masked_trials if len(trial.labels)]


def _mask_queries(trial: Trial, rng: np.random.Generator) -> Trial:
    """Mask each query at a random level, and drop the queries that become empty."""
    queries = mask_cells(
        trial.queries, rng.choice(TUNING_LEVELS, (len(trial.labels), 1)), rng, trial.training.space
    )
    nonempty_mask = ~np.isnan(queries).all(axis=1)
    return replace(
        trial,
        queries=queries[nonempty_mask],
        labels=trial.labels[nonempty_mask],
        weights=trial.weights[nonempty_mask],
        row_indices=trial.row_indices[nonempty_mask],
    )


def compute_brier_scores(scores: Doubles, labels: Ints) -> Doubles:
    """Return candidates x queries, from unnormalized candidates x queries x classes."""
    totals, squares = scores.sum(axis=2), np.einsum("cqk,cqk->cq", scores, scores)
    errors: Doubles = squares / totals**2 - 2 * scores[:, np.arange(len(labels)), labels] / totals
    return errors + 1


def clip_weights(samples: Samples) -> Doubles:
    return samples.row_weights.clip(MIN_WEIGHT, MAX_WEIGHT)


def estimate_scan_seconds(tiles: Singles) -> float:
    """Estimate one pass over `tiles`, which is slower once they exceed the CPU cache."""
    return tiles.size * float(np.interp(tiles.nbytes, (1e6, 8e6, 64e6), (4e-11, 1e-10, 2e-10)))
