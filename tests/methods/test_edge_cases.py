"""Edge-case tables and queries, for every method."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose

from gapfield.core.methods import METHODS
from gapfield.core.validation.metrics import compute_accuracy
from tests.blobs import fit_classifier, make_blob_samples, make_samples

pytestmark = [pytest.mark.parametrize("method", METHODS), pytest.mark.filterwarnings("error")]

NAN = np.nan
SAMPLES, QUERIES = make_blob_samples(), make_blob_samples(seed=1)


def fit_and_predict(method, samples, queries):
    memberships = fit_classifier(method, samples).predict_memberships(np.array(queries, np.float64))
    assert_allclose(memberships.sum(axis=1), 1)
    return memberships


def append_rows(rows, label):
    return make_samples([*SAMPLES.values, *rows], [*SAMPLES.labels, *[label] * len(rows)])


def test_query_disjoint_from_all_rows_gets_prior(method):
    samples = make_samples([[row % 4, NAN] for row in range(40)], [0, 0, 0, 1] * 10)
    assert_allclose(fit_and_predict(method, samples, [[NAN, 3]]), [[0.75, 0.25]], atol=0.02)


def test_missing_feature_is_not_imputed_as_zero_or_mean(method):
    jitter = np.random.default_rng(0).normal(scale=0.1, size=(90, 2))
    values = np.tile([[0, 0], [-50, 5], [50, -5]], (30, 1)) + jitter
    samples = make_samples(values, [0, 1, 2] * 30)
    assert fit_and_predict(method, samples, [[NAN, 5], [NAN, -5]]).argmax(axis=1).tolist() == [1, 2]


@pytest.mark.parametrize(
    "rows",
    [
        [[9, -9, 9, 1]],
        [[9, -9, 9, NAN], [NAN, -9, 9, 1], [9, NAN, NAN, 1]],
        [[9, -9, 9, NAN], [9.5, -9, 8, NAN], [8, -8, 9, NAN]],
    ],
    ids=["one row", "no complete row", "unobserved feature"],
)
def test_rare_class_is_predictable(method, rows):
    labels = fit_and_predict(method, append_rows(rows, 3), [[9, -9, 9, 1], [9, -9, 9, NAN]]).argmax(
        axis=1
    )
    assert labels.tolist() == [3, 3]


def test_conflicting_duplicates_get_equal_memberships(method):
    samples = make_samples([[0, 0]] * 20 + [[5, 5]] * 10, [0, 1] * 10 + [2] * 10)
    first, second, third = fit_and_predict(method, samples, [[0, 0]])[0]
    # auto's kernel density learns from random batches, which add a small asymmetry.
    assert first == pytest.approx(second, abs=0.02 if method == "auto" else 0.005)
    assert first > third


@pytest.mark.parametrize(("offset", "unit"), [(0, 1e300), (0, 1e-300), (1.7e12, 1)])
def test_extreme_magnitudes_keep_resolution(method, offset, unit):
    rescaled = replace(SAMPLES, values=SAMPLES.values * unit + offset)
    assert (
        compute_accuracy(
            fit_and_predict(method, rescaled, QUERIES.values * unit + offset), QUERIES.labels
        )
        > 0.9
    )


def test_outlier_row_preserves_accuracy(method):
    samples = append_rows([[1e300, -1e300, 1e12, 1e9]], 0)
    assert compute_accuracy(fit_and_predict(method, samples, QUERIES.values), QUERIES.labels) > 0.9


def test_extreme_queries_get_finite_memberships(method):
    queries = [[1e308, -1e308, 1e308, NAN], [1e6, NAN, NAN, NAN], [5e-324, 0, 0, 0]]
    assert np.isfinite(fit_and_predict(method, SAMPLES, queries)).all()


@pytest.mark.parametrize(
    ("values", "labels"),
    [
        ([[0], [1]], [0, 1]),
        ([[0], [1], [NAN]], [0, 1, -1]),
        ([[0, NAN], [1, NAN], [NAN, 2]], [0, 1, 1]),
    ],
)
def test_minimal_tables_separate_classes(method, values, labels):
    memberships = fit_and_predict(method, make_samples(values, labels), values[:2])
    assert memberships[0, 0] > memberships[1, 0]


def test_empty_rows_preserve_accuracy(method):
    samples = append_rows([[NAN] * 4] * 10, 1)
    assert compute_accuracy(fit_and_predict(method, samples, QUERIES.values), QUERIES.labels) > 0.9
