"""Feature importance: the increase in held-out log loss when a feature is masked."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gapfield.core.arrays import Bools, Doubles, Indices
from gapfield.core.samples import Lineage, Samples
from gapfield.core.validation.cross_validation import PredictFunction

TARGET_SECONDS, MAX_SECONDS = 0.25, 2.0
MIN_ROWS, MAX_ROWS = 150, 1_000
MIN_SLOW_MODEL_ROWS = 30
"""Replaces `MIN_ROWS` as the lower bound where that many rows would exceed `MAX_SECONDS`."""
MAX_BLOCKS = 64
"""In a wider table, the weakest features are masked together in blocks."""
MAX_BATCH_CELLS = 4_000_000
MIN_MEMBERSHIP = 1e-4
"""Prevents one membership of zero from dominating a feature's importance."""


class FoldModel(NamedTuple):
    predict: PredictFunction
    test_indices: Indices
    """Shuffled labeled rows that the model was not fitted on."""


def compute_feature_importance(
    samples: Samples, folds: Sequence[FoldModel], seconds_per_query: float
) -> Doubles:
    """Return each table feature's mean increase in log loss, which is negative if it harms."""
    space = samples.space
    lineage = space.lineage or Lineage(space.parent_columns, space.parent_columns[0])
    parents, feature_count = lineage.parents, len(lineage.columns)
    blocks = _group_features(samples, parents[0])
    seconds_per_row = seconds_per_query * (len(blocks) + 1)
    min_rows = np.clip(MAX_SECONDS / seconds_per_row, MIN_SLOW_MODEL_ROWS, MIN_ROWS)
    row_count = int(np.clip(TARGET_SECONDS / seconds_per_row, min_rows, MAX_ROWS))
    masks = np.zeros((len(blocks) + 1, feature_count), bool)
    for mask, block in zip(masks[1:], blocks, strict=True):
        mask[block] = True
    losses, total_weight = np.zeros(len(masks)), 0.0
    for predict, test_indices in folds:
        test_set = samples.take(test_indices[: row_count // len(folds) + 1])
        batch_count = min(len(masks), 1 + len(masks) * test_set.values.size // MAX_BATCH_CELLS)
        batches = np.array_split(masks[:, parents].any(axis=1), batch_count)
        losses += np.concatenate([_sum_log_losses(predict, test_set, batch) for batch in batches])
        total_weight += test_set.row_weights.sum()
    increases = (losses[1:] - losses[0]) / total_weight
    importance: Doubles = (increases / masks[1:].sum(axis=1)) @ masks[1:]
    return importance


def _sum_log_losses(predict: PredictFunction, samples: Samples, masks: Bools) -> Doubles:
    """Return the total log loss of `samples` under each mask."""
    queries = np.where(masks[:, None], np.nan, samples.values).reshape(
        -1, samples.space.feature_count
    )
    memberships = predict(queries)[np.arange(len(queries)), np.tile(samples.labels, len(masks))]
    losses: Doubles = -np.log(np.maximum(memberships, MIN_MEMBERSHIP)).reshape(len(masks), -1)
    return losses @ samples.row_weights


def _group_features(samples: Samples, parents: Indices) -> list[Indices]:
    """Return the blocks of features to mask together: singletons, unless the table is wide."""
    indices = np.unique(parents)
    if len(indices) <= MAX_BLOCKS:
        return list(indices[:, None])
    scores = np.bincount(parents, _score_association(samples))[indices]
    order = indices[np.argsort(-scores, kind="stable")]
    singleton_count = MAX_BLOCKS * 3 // 4
    strong, weak = np.split(order, [singleton_count])
    return [*strong[:, None], *np.array_split(weak, MAX_BLOCKS - singleton_count)]


def _score_association(samples: Samples, bin_count: int = 5) -> Doubles:
    """Return a smoothed chi-squared score of each binned feature. NaN has its own bin."""
    labeled = samples.take(np.flatnonzero(samples.labeled_mask)[:MAX_ROWS])
    values = labeled.values
    one_hot = np.eye(labeled.space.class_count, dtype=np.float32)[labeled.labels]
    edges = np.sort(values, axis=0)[np.arange(1, bin_count) * len(values) // bin_count]
    bins = np.where(np.isnan(values), bin_count, sum(values > edge for edge in edges))
    scores = np.zeros(labeled.space.feature_count)
    for bin_index in range(bin_count + 1):
        counts = (bins == bin_index).T.astype(np.float32) @ one_hot
        expected = counts.sum(axis=1, keepdims=True) * one_hot.mean(axis=0)
        scores += (((counts - expected) ** 2 - expected) / (expected + 1)).sum(axis=1)
    return scores
