"""Fits the base learners without each validation fold, and predicts the held-out rows."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from typing import NamedTuple

import numpy as np

from gapfield.core.arrays import Bools, Doubles, Indices, Ints
from gapfield.core.methods.auto.binning import BinnedRows
from gapfield.core.methods.auto.learners import (
    NETWORK,
    Learners,
    compute_base_logits,
    compute_log_memberships,
    compute_margin,
)
from gapfield.core.methods.auto.row_keys import (
    compute_row_keys,
    compute_subject_keys,
    draw_uniform,
    round_row_count,
)
from gapfield.core.methods.auto.stacking import OutOfFoldLogits, Stacker, compute_completeness
from gapfield.core.methods.auto.training import (
    TrainingConfig,
    fit_learners,
    get_max_rows,
)
from gapfield.core.samples import Samples
from gapfield.core.validation.cross_validation import (
    CARD_LEVELS,
    HeldOutPredictions,
    Trial,
    ValidationPlan,
    generate_trials,
)
from gapfield.core.validation.missingness import mask_cells
from gapfield.core.validation.splits import Split, create_keyed_splits

QUERY_BATCH_SIZE = 1000
HELD_OUT_SHARE = 0.2
HELD_OUT_ROW_RANGE = (2000, 8000)
MAX_FULLY_TESTED_ROWS = 4000
MAX_MASKED_ROWS = 2000
"""This many held-out rows are also queried with masked cells."""
MAX_HELD_OUT_LOGITS = 150_000
MAX_HELD_OUT_CELLS = 400_000
UNMASKED_QUERY_WEIGHT = 2
"""Unmasked queries have more weight, because most real queries resemble them."""
EFFECTIVE_QUERIES_PER_ROW = 2
"""A row's queries at all masking levels are equivalent to this many independent rows."""
EFFECTIVE_ROWS_PER_SUBJECT = 3
FOLD_ROWS_PER_CLASS = 8_000
"""A fold trains on this many rows, or on a third of a larger table."""
MARGIN_LEVELS = (0, 0.5)
MASK_POOL_SIZE = 2048
PARTITION_COUNT = 3


class Fold(NamedTuple):
    learners: Learners
    feature_gains: Doubles
    enabled_mask: Bools
    margin: float
    """The amount by which the shortlist thresholds were lowered."""
    trials: list[Trial]
    """One per level of deficiency."""
    test_indices: Indices
    trained_class_mask: Bools

    def predict_logits(self, samples: Samples, points: Ints, balanced: bool) -> OutOfFoldLogits:
        queries = np.concatenate([trial.queries for trial in self.trials])
        rows = np.concatenate([trial.row_indices for trial in self.trials])
        levels = np.concatenate([np.full(len(trial.labels), trial.level) for trial in self.trials])
        labels, weights = samples.labels[rows], samples.row_weights[rows]
        if balanced:
            weights = weights / samples.class_weights[labels]
        # The learners cannot predict a class absent from training, and never get an empty query.
        valid_mask = self.trained_class_mask[labels] & ~np.isnan(queries).all(axis=1)
        level_weights = np.where(levels == 0, UNMASKED_QUERY_WEIGHT, 1)
        weights = valid_mask * weights / weights.mean() * level_weights
        effective_count = len(self.test_indices)
        if samples.groups is not None:
            subject_count = len(np.unique(samples.groups[self.test_indices]))
            effective_count = min(effective_count, EFFECTIVE_ROWS_PER_SUBJECT * subject_count)
        weights *= min(1, EFFECTIVE_QUERIES_PER_ROW * effective_count / max(weights.sum(), 1))
        batches = np.array_split(queries, 1 + len(queries) // QUERY_BATCH_SIZE)
        logits = [compute_base_logits(self.learners, self.enabled_mask, batch) for batch in batches]
        completeness = compute_completeness(queries, points)
        return OutOfFoldLogits(np.concatenate(logits), completeness, labels, weights)


@dataclass(frozen=True)
class _KeyedPlan(ValidationPlan):
    """Keeps each row in its fold when other rows are added or removed, if all rows are tested."""

    def create_splits(self, samples: Samples) -> list[Split]:
        splits = []
        if samples.times is None and len(samples) <= self.max_queries:
            subjects = np.arange(len(samples)) if samples.groups is None else samples.groups
            keys = compute_subject_keys(compute_row_keys(samples), subjects)
            splits = create_keyed_splits(samples, self.fold_count, keys)
        return splits or super().create_splits(samples)


def fit_folds(samples: Samples, config: TrainingConfig) -> Iterator[Fold]:
    """Fit the learners without each fold of the labeled `samples`. A large table needs only one."""
    space, row_count = samples.space, len(samples)
    size_limit = min(
        MAX_HELD_OUT_LOGITS // space.class_count, MAX_HELD_OUT_CELLS // space.feature_count
    )
    held_out_count = int(np.clip(HELD_OUT_SHARE * row_count, *HELD_OUT_ROW_RANGE))
    if row_count <= MAX_FULLY_TESTED_ROWS:
        held_out_count = MAX_FULLY_TESTED_ROWS
    max_queries, max_rows = min(max(size_limit, 500), held_out_count), get_max_rows(space)
    training_count = max(FOLD_ROWS_PER_CLASS * space.class_count, min(row_count, max_rows) // 3)
    plan = _KeyedPlan((0.0,), max_queries=max_queries, max_rows=min(training_count, max_rows))
    for unmasked in generate_trials(samples, plan):
        test_count = len(np.unique(unmasked.row_indices))  # a small fold is repeated
        test_indices = unmasked.row_indices[:test_count]
        held_out = BinnedRows.from_samples(samples.take(test_indices), config.binning)
        learners, gains = fit_learners(unmasked.training, config, held_out)
        fold_trials = [_truncate_trial(unmasked, test_count)]
        fold_trials += _mask_trial(_truncate_trial(unmasked, MAX_MASKED_ROWS), samples)
        class_mask = unmasked.training.class_counts > 0
        margin = _measure_margin(learners, fold_trials, class_mask)
        learners = learners.lower_thresholds(margin)
        yield Fold(
            learners, gains, config.enabled_mask, margin, fold_trials, test_indices, class_mask
        )


def _mask_trial(unmasked: Trial, samples: Samples) -> Iterator[Trial]:
    """Yield the trial at each level of deficiency. A row's key selects its mask from a pool."""
    keys = compute_row_keys(samples.take(unmasked.row_indices))
    cells = np.zeros((min(MASK_POOL_SIZE, 4 * round_row_count(len(keys))), samples.values.shape[1]))
    for seed, level in enumerate(CARD_LEVELS[1:]):
        pool = mask_cells(cells, level, np.random.default_rng(seed), samples.space)
        indices = (len(pool) * draw_uniform(keys, seed)).astype(np.int64)
        yield replace(unmasked, level=level, queries=unmasked.queries + pool[indices])


def _measure_margin(learners: Learners, fold_trials: list[Trial], class_mask: Bools) -> float:
    selected = [trial for trial in fold_trials if trial.level in MARGIN_LEVELS]
    queries = np.concatenate([trial.queries[:QUERY_BATCH_SIZE] for trial in selected])
    labels = np.concatenate([trial.labels[:QUERY_BATCH_SIZE] for trial in selected])
    logs = compute_log_memberships(learners, NETWORK, queries)[np.arange(len(labels)), labels]
    valid_mask = class_mask[labels]
    return compute_margin(learners.thresholds, labels[valid_mask], logs[valid_mask])


def _truncate_trial(trial: Trial, query_count: int) -> Trial:
    """Keep the first `query_count` queries, and release the training rows."""
    return replace(
        trial,
        training=trial.training.take(np.arange(0)),
        queries=trial.queries[:query_count],
        labels=trial.labels[:query_count],
        weights=trial.weights[:query_count],
        row_indices=trial.row_indices[:query_count],
    )


def extrapolate_tree_count(samples: Samples, folds: list[Fold]) -> int:
    """Scale up the folds' tree counts for the final fit, which has more rows."""
    row_count = min(len(samples), get_max_rows(samples.space))
    tree_counts = [
        len(fold.learners.trees.nodes) * (row_count / len(fold.trials[0].training_indices)) ** 0.3
        for fold in folds
    ]
    return int(np.round(np.mean(tree_counts)))


def predict_held_out(
    samples: Samples,
    folds: list[Fold],
    logits: OutOfFoldLogits,
    stacker: Stacker,
    gates: Doubles,
    prior: Doubles,
) -> HeldOutPredictions:
    """Stack each third of the subjects with weights from the others, to avoid optimistic bias.

    With times, a period's weights are fitted to its other subjects and to earlier periods only.
    """
    all_trials = [trial for fold in folds for trial in fold.trials]
    rows = np.concatenate([trial.row_indices for trial in all_trials])
    subjects = rows if samples.groups is None else samples.groups[rows]
    partitions = np.unique(subjects, return_inverse=True)[1] % PARTITION_COUNT
    periods = np.zeros(len(samples))
    if samples.times is not None and samples.groups is None:
        for fold in folds:
            periods[fold.test_indices] = np.nan_to_num(samples.times[fold.test_indices]).min()
    periods, memberships = periods[rows], np.empty(logits.logits.shape[:2])
    for period, partition in product(np.unique(periods), range(PARTITION_COUNT)):
        test_mask = (periods == period) & (partitions == partition)
        training = logits.select_queries((periods <= period) & ~test_mask)
        weights = stacker.fit_weights(training, gates).weights
        memberships[test_mask] = stacker.compute_memberships(
            logits.select_queries(test_mask), weights
        )
    empty_mask = np.concatenate([np.isnan(trial.queries).all(axis=1) for trial in all_trials])
    memberships[empty_mask] = prior
    batches = np.split(memberships, np.cumsum([len(trial.labels) for trial in all_trials])[:-1])
    return HeldOutPredictions.concatenate(list(map(Trial.to_predictions, all_trials, batches)))
