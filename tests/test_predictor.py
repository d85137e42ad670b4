"""The parts that all methods share: the prior, serialization and prediction sets."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from gapfield.core.methods import METHODS
from gapfield.core.model import migrations
from gapfield.core.model.predictor import Predictor, fit_predictor
from tests.blobs import make_samples

_ = np.nan


def generate_samples(row_count, seed):
    """Feature 0 is strong, 1 is its near duplicate, 2 is weak and 3 is noise."""
    rng = np.random.default_rng(seed)
    labels = rng.choice(3, size=row_count, p=[0.5, 0.3, 0.2])
    values = rng.normal(size=(row_count, 4)) + np.outer(labels, [1.5, 0, 0.9, 0])
    values[:, 1] = values[:, 0] + 0.05 * values[:, 1]
    return make_samples(values, labels)


@pytest.fixture(scope="module", params=METHODS)
def predictor(request):
    return fit_predictor(generate_samples(900, 0), request.param, METHODS[request.param].options())[
        0
    ]


def test_empty_query_gets_class_shares(predictor):
    queries = np.array([[_, _, _, _], [3, _, _, _]])
    assert_allclose(predictor.predict_memberships(queries)[0], generate_samples(900, 0).class_prior)
    assert_array_equal(
        predictor.predict_memberships(queries)[1:], predictor.predict_memberships(queries[1:])
    )
    assert predictor.predict_memberships(queries[:0]).shape == (0, 3)


def test_restored_predictor_gives_same_memberships(predictor):
    restored = Predictor.from_arrays(
        predictor.method, predictor.space, predictor.classifier.parameters, predictor.arrays
    )
    queries = generate_samples(20, 1).values
    assert_array_equal(
        restored.predict_memberships(queries), predictor.predict_memberships(queries)
    )


@pytest.mark.parametrize("observed_indices", [(0, 1, 2, 3), (0,), (3,), (2, 3)])
def test_prediction_sets_cover_every_class_for_any_feature_subset(predictor, observed_indices):
    test_samples = generate_samples(3000, 1)
    queries = np.where(np.isin(range(4), observed_indices), test_samples.values, np.nan)
    memberships = predictor.predict_memberships(queries)
    sets = predictor.predict_sets(queries, memberships, 0.9)
    covered = sets[np.arange(3000), test_samples.labels]
    assert (np.bincount(test_samples.labels, covered) / test_samples.class_counts).min() > 0.85
    assert sets[np.arange(3000), memberships.argmax(axis=1)].all()


def test_prediction_set_size_grows_with_coverage(predictor):
    queries = generate_samples(1000, 1).values
    memberships = predictor.predict_memberships(queries)
    low, medium, high = (
        predictor.predict_sets(queries, memberships, coverage) for coverage in (0.3, 0.9, 0.995)
    )
    assert (low <= medium).all()
    assert (medium <= high).all()
    assert low.sum(axis=1).mean() < 1.1 < medium.sum(axis=1).mean() < 2.1 < high.sum(axis=1).mean()


@pytest.mark.parametrize("method", METHODS)
def test_prediction_sets_cover_rare_class(method):
    def generate_imbalanced(row_count, seed):
        rng = np.random.default_rng(seed)
        labels = (rng.random(row_count) < 0.04).astype(int)
        return make_samples(rng.normal(size=(row_count, 3)) + labels[:, None], labels)

    predictor = fit_predictor(
        generate_imbalanced(2000, 0), method, METHODS[method].options()
    ).predictor
    test_samples = generate_imbalanced(10_000, 1)
    queries = test_samples.values[test_samples.labels == 1]
    assert (
        predictor.predict_sets(queries, predictor.predict_memberships(queries), 0.9)[:, 1].mean()
        > 0.85
    )


def test_format_1_thresholds_give_full_sets_for_empty_query(predictor):
    arrays = {
        name: array for name, array in predictor.arrays.items() if not name.startswith("sets.")
    }
    arrays |= {"sets.groups": np.zeros(5, np.int32), "sets.floors": np.full((1, 1001), 0.5)}
    arrays = migrations.migrate_format_1("fwpd", predictor.space, {}, arrays)[1]
    arrays |= migrations.cap_set_thresholds("fwpd", predictor.space, arrays)
    migrated = Predictor.from_arrays(
        predictor.method, predictor.space, predictor.classifier.parameters, arrays
    )
    queries = np.full((1, 4), np.nan)
    assert migrated.predict_sets(queries, migrated.predict_memberships(queries), 0.9).all()


def test_balanced_prior_matches_uninformative_query():
    options = METHODS["auto"].options(balanced=True)
    predictor = fit_predictor(generate_samples(900, 0), "auto", options).predictor
    empty, uninformative = predictor.predict_memberships(np.array([[_, _, _, _], [_, _, _, 0]]))
    assert_allclose(empty, 1 / 3)
    assert_allclose(uninformative, empty, atol=0.06)
