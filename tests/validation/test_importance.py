from dataclasses import replace

import numpy as np
from numpy.testing import assert_allclose

from gapfield.core.validation.importance import FoldModel, compute_feature_importance
from gapfield.core.validation.metrics import compute_log_loss
from tests.blobs import make_samples


def make_logistic_problem(slopes, row_count):
    """Return samples and the model that generated their labels, which treats NaN as 0."""
    rng = np.random.default_rng(0)
    values = rng.normal(size=(row_count, len(slopes)))

    def predict(queries):
        probabilities = 1 / (1 + np.exp(-np.nan_to_num(queries) @ slopes))
        return np.column_stack([1 - probabilities, probabilities])

    return make_samples(values, rng.random(row_count) < predict(values)[:, 1]), predict


def test_importance_is_increase_in_weighted_log_loss():
    samples, predict = make_logistic_problem(np.array([1.5, 0.5, 0]), 200)
    samples = replace(samples, weights=np.linspace(0.5, 1.5, 200))
    folds = [FoldModel(predict, indices) for indices in np.split(np.arange(200), 2)]
    masked_tables = [
        np.where(np.arange(3) == index, np.nan, samples.values) for index in (-1, 0, 1, 2)
    ]
    baseline, *masked_losses = (
        compute_log_loss(predict(table), samples.labels, samples.weights) for table in masked_tables
    )
    assert_allclose(
        compute_feature_importance(samples, folds, 1e-6),
        np.array(masked_losses) - baseline,
        atol=1e-12,
    )


def test_wide_table_ranks_strong_features_with_few_queries():
    slopes = np.zeros(2000)
    slopes[[7, 1500]] = 2
    samples, predict = make_logistic_problem(slopes, 600)
    batch_sizes = []
    fold_model = FoldModel(
        lambda queries: batch_sizes.append(len(queries)) or predict(queries), np.arange(600)
    )
    importance = compute_feature_importance(samples, [fold_model], 1e-4)
    assert sum(batch_sizes) < 10_000
    assert np.flatnonzero(importance > 0.05).tolist() == [7, 1500]
