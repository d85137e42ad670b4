import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from gapfield.core.validation.cross_validation import (
    ValidationPlan,
    add_prior_fallback,
    cross_validate,
    generate_trials,
)
from gapfield.core.validation.metrics import summarize_validation
from gapfield.core.validation.missingness import Deficiency, Scenario
from tests.blobs import make_blob_samples, make_samples


def make_indexed_samples(labels):
    return make_samples(np.arange(len(labels))[:, None], labels)


def fit_prior(training):
    return lambda queries: np.tile(training.class_prior, (len(queries), 1))


@pytest.mark.parametrize("labels", [[0, 1], [0, 1, -1], [0] * 9 + [1], [0, 1] * 40])
def test_queries_are_disjoint_from_training_rows(labels):
    queried_indices = set()
    for trial in generate_trials(make_indexed_samples(labels), ValidationPlan(levels=(0.0,))):
        assert {*trial.queries.flat} == {*range(len(labels))} - {*trial.training.values.flat}
        queried_indices |= {*trial.queries.flat}
    assert len(queried_indices) == sum(label >= 0 for label in labels)


def test_large_table_is_subsampled_to_one_fold():
    (trial,) = generate_trials(
        make_indexed_samples([0, 1] * 5000), ValidationPlan((0.0,), max_queries=500, max_rows=1000)
    )
    assert len(trial.queries) == 500
    assert len(trial.training) == pytest.approx(1000, abs=2)


@pytest.mark.parametrize(("scenario", "fit_count"), [(Scenario.QUERIES, 3), (Scenario.BOTH, 18)])
def test_fold_is_refitted_only_when_training_rows_change(scenario, fit_count):
    training_sets, fractions = [], []
    plan = ValidationPlan(deficiency=Deficiency(scenario))
    cross_validate(
        make_blob_samples(),
        lambda training: training_sets.append(training) or fit_prior(training),
        plan,
        fractions.append,
    )
    assert len(training_sets) == fit_count
    assert_allclose(fractions, np.arange(1, 19) / 18)


def test_empty_query_gets_prior():
    samples = make_samples([[np.nan]] * 12, [0, 0, 0, 1] * 3)
    held_out = cross_validate(
        samples, lambda training: add_prior_fallback(pytest.fail, training.class_prior)
    )
    assert_allclose(held_out.memberships[:, 0], 0.75)
    assert_array_equal(held_out.observed_counts, 0)


def test_summary_has_all_levels_and_majority_accuracy():
    summary = summarize_validation(
        cross_validate(make_indexed_samples([0, 0, 0, 1] * 30), fit_prior), "ab", [90, 30]
    )
    assert summary.accuracy == summary.majority_accuracy == 0.75
    assert summary.log_loss == pytest.approx(0.5623, abs=1e-4)
    assert [scores.level for scores in summary.levels] == [0, 0.25, 0.5, 0.75, 0.9, 1]
