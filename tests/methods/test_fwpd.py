from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose

from gapfield.core.methods.fwpd import MAX_DIAMETER_ROWS
from gapfield.core.methods.fwpd.kernels import DISJOINT_DELTA, compute_row_votes
from tests import naive
from tests.blobs import fit_classifier, make_blob_samples, make_samples

NAN = np.nan


@pytest.mark.parametrize(
    ("rows", "alpha", "w", "d_max", "deltas"),
    [
        ([[NAN, 5], [2, 3], [3, 6]], 0.25, [2, 3], 10**0.5, [0.1, 0.574342, 0.337171]),
        (
            [[NAN, 3, 2], [1.2, NAN, 4], [NAN, 0, 0.5], [2.1, 3, 1], [-2, NAN, NAN]],
            0.7,
            [3, 3, 4],
            4.1,
            [0.21, 0.566341, 0.455422, 0.283171, 0.7],
        ),
    ],
)
def test_dissimilarities_match_worked_examples(rows, alpha, w, d_max, deltas):
    samples = make_samples(rows, np.arange(len(rows)) % 2)
    model = fit_classifier("fwpd", samples, k=1, alpha=alpha, scale="none")
    query = samples.values[0]
    assert_allclose(model.arrays["w"], w)
    assert_allclose(model.arrays["d_max"], d_max, rtol=1e-6)
    assert_allclose(naive.compute_fwpd(samples.values, query, False, alpha), deltas, atol=1e-6)
    disjoint_mask = np.isnan(samples.values - query).all(axis=1)
    actual = compute_row_votes(model.neighbors, model.scaling.transform(query[None]), 1)[0]
    assert_allclose(actual, np.where(disjoint_mask, DISJOINT_DELTA, deltas), atol=1e-6)


def test_disjoint_row_ranks_last_despite_small_penalty():
    samples = make_samples([[0, NAN], [10, NAN], [NAN, 1], [NAN, 2]], [0, 0, 1, 1])
    model = fit_classifier("fwpd", samples, k=2, alpha=0.01)
    assert_allclose(model.predict_memberships(np.array([[5, NAN]])), [[1, 0]])


def test_ties_at_rank_k_split_vote():
    samples = make_samples([[0.3], [0.2], [0.4], [0.4], [0.9]], [0, 1, 2, 2, 0])
    assert_allclose(
        fit_classifier("fwpd", samples, k=2).predict_memberships(np.array([[0.3]])),
        [[3, 1, 2]] / np.array(6),
    )


def test_distance_weights_are_inverse_dissimilarities():
    model = fit_classifier("fwpd", make_samples([[0], [4]], [0, 1]), k=2, weights="distance")
    assert_allclose(model.predict_memberships(np.array([[1.0]])), [[0.75, 0.25]], rtol=1e-6)


@pytest.mark.parametrize(("scale", "label"), [("none", 1), ("range", 0), ("standard", 0)])
def test_scale_controls_dominance_of_large_units(scale, label):
    model = fit_classifier("fwpd", make_samples([[0, 0], [1, 100]], [0, 1]), k=1, scale=scale)
    assert model.predict_memberships(np.array([[0.0, 60]])).argmax() == label


def test_k_is_clipped_to_labeled_row_count():
    assert (
        fit_classifier("fwpd", make_samples([[0], [1], [2]], [0, 1, -1]), k=50).parameters["k"] == 2
    )


def test_noisy_labels_increase_k():
    clean = make_blob_samples(600, class_count=2)
    noisy = make_samples(clean.values, clean.labels ^ (np.arange(600) % 7 < 2))
    assert fit_classifier("fwpd", noisy).parameters["k"] >= 11


@pytest.mark.slow
def test_d_max_estimate_is_accurate_on_large_table():
    samples = make_blob_samples(MAX_DIAMETER_ROWS + 500, numeric_count=2, missing_rate=0.1)
    estimate = fit_classifier("fwpd", samples, k=1, alpha=0.25, scale="none").arrays["d_max"]
    assert_allclose(estimate, naive.compute_d_max(samples.values, False), rtol=1e-5)


def test_vote_is_multiplied_by_row_weight():
    samples = replace(make_samples([[0], [1], [9]], [0, 1, 1]), weights=np.array([0.5, 1.5, 1]))
    model = fit_classifier("fwpd", samples, k=2)
    assert_allclose(model.predict_memberships(np.array([[0.0]])), [[0.25, 0.75]])
    assert_allclose(model.compute_pulls(np.array([0.0])), [0.25, 0.75, 0])
