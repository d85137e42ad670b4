"""The contract of every method: unbiased validation, determinism and a validating `restore`."""

from contextlib import suppress
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pydantic import ValidationError

from gapfield.core.errors import DamagedModelError
from gapfield.core.methods import METHODS
from gapfield.core.validation.metrics import (
    compute_accuracy,
    compute_level_scores,
    compute_log_loss,
)
from tests.blobs import fit_classifier, fit_method, make_blob_samples, make_samples

parametrize_methods = pytest.mark.parametrize("method", METHODS)
parametrize_paper_methods = pytest.mark.parametrize("method", ["efc", "gfc", "fwpd"])
MIXED = make_blob_samples(200, categorical_count=2, missing_rate=0.2, unlabeled_rate=0.1)
QUERIES = make_blob_samples(300, categorical_count=2, missing_rate=0.2, seed=1)


def assert_distribution(memberships):
    assert (memberships >= 0).all()
    assert_allclose(memberships.sum(axis=-1), 1)


@parametrize_methods
def test_held_out_accuracy_matches_test_accuracy(method):
    result = fit_method(method, MIXED)
    test_accuracy = compute_accuracy(
        result.classifier.predict_memberships(QUERIES.values), QUERIES.labels
    )
    assert test_accuracy > 0.85
    assert compute_level_scores(result.held_out)[0].accuracy == pytest.approx(
        test_accuracy, abs=0.06
    )


@pytest.mark.slow
@parametrize_methods
def test_validation_is_unbiased_on_sparse_noise(method):
    rng, accuracies = np.random.default_rng(0), []
    for _ in range(12):
        values = np.where(rng.random((80, 30)) < 0.7, np.nan, rng.normal(size=(80, 30)))
        accuracies.append(
            compute_level_scores(fit_method(method, make_samples(values, [0, 1] * 40)).held_out)[
                0
            ].accuracy
        )
    assert np.mean(accuracies) < 0.57


@parametrize_paper_methods
def test_duplicated_subjects_do_not_inflate_accuracy(method):
    rng, subjects = np.random.default_rng(0), np.repeat(np.arange(200, dtype=np.int32), 5)
    values, labels = rng.normal(size=(1_200, 5)), rng.integers(2, size=1_200)
    result = fit_method(
        method, replace(make_samples(values[subjects], labels[subjects]), groups=subjects)
    )
    assert compute_level_scores(result.held_out)[0].accuracy < 0.6
    assert (
        compute_log_loss(result.classifier.predict_memberships(values[200:]), labels[200:]) < 0.74
    )


@parametrize_paper_methods
def test_weights_affect_tuning_and_predictions(method):
    """The low-weight rows have random labels, which would require strong smoothing."""
    samples, noisy_mask = make_blob_samples(900, class_count=2), np.arange(900) % 3 > 0
    labels = np.where(noisy_mask, np.random.default_rng(0).integers(2, size=900), samples.labels)
    noisy, queries = make_samples(samples.values, labels), make_blob_samples(class_count=2, seed=1)
    unweighted, weighted = (
        compute_log_loss(
            fit_classifier(method, training).predict_memberships(queries.values), queries.labels
        )
        for training in (noisy, replace(noisy, weights=np.where(noisy_mask, 1e-3, 3)))
    )
    assert weighted < unweighted / 3


@parametrize_paper_methods
def test_extreme_weights_give_valid_restorable_model(method):
    weighted = replace(MIXED, weights=np.where(np.arange(200) % 50, 1e-300, 50))
    classifier = fit_classifier(method, weighted)
    restored = METHODS[method].restore(MIXED.space, classifier.parameters, classifier.arrays)
    assert_distribution(restored.predict_memberships(QUERIES.values))
    assert_array_equal(
        restored.predict_memberships(QUERIES.values), classifier.predict_memberships(QUERIES.values)
    )


@parametrize_paper_methods
def test_informative_feature_has_highest_importance(method):
    rng, labels = np.random.default_rng(0), np.arange(600) % 2
    values = rng.normal(size=(600, 4)) + np.outer(labels, [0, 0, 2, 0])
    importance = fit_method(method, make_samples(values, labels)).importance
    assert importance[2] > 0.15 > np.delete(importance, 2).max()


@parametrize_methods
def test_memberships_are_bit_identical_unbatched_refitted_and_restored(method):
    classifier = fit_classifier(method, MIXED)
    batch = classifier.predict_memberships(QUERIES.values)
    restored = METHODS[method].restore(MIXED.space, classifier.parameters, classifier.arrays)
    assert_distribution(batch)
    assert_array_equal(
        [classifier.predict_memberships(query[None])[0] for query in QUERIES.values], batch
    )
    assert_array_equal(restored.predict_memberships(QUERIES.values), batch)
    assert_array_equal(fit_classifier(method, MIXED).predict_memberships(QUERIES.values), batch)


@parametrize_paper_methods
def test_pulls_are_distribution_over_sources(method):
    classifier = fit_classifier(method, MIXED)
    for query in (QUERIES.values[0], np.full(6, np.nan)):
        assert len(classifier.compute_pulls(query)) == len(classifier.source_row_indices)
        assert_distribution(classifier.compute_pulls(query))


@parametrize_methods
def test_progress_increases_to_1(method):
    fractions = []
    METHODS[method].fit(MIXED, METHODS[method].options(), fractions.append)
    assert fractions == sorted(fractions)
    assert fractions[-1] == pytest.approx(1)


@parametrize_paper_methods
def test_restore_rejects_missing_or_malformed_input(method):
    classifier = fit_classifier(method, MIXED)
    parameters, arrays = classifier.parameters, classifier.arrays
    damaged = [
        *((parameters | {name: value}, arrays) for name in parameters for value in (None, -1, "x")),
        *((parameters, arrays | {name: arrays[name][:-1]}) for name in arrays),
        *((parameters, arrays | {name: arrays[name].astype(bool)}) for name in arrays),
        *((parameters, {key: arrays[key] for key in arrays if key != name}) for name in arrays),
    ]
    for arguments in damaged:
        with pytest.raises(DamagedModelError):
            METHODS[method].restore(MIXED.space, *arguments)


@parametrize_methods
@pytest.mark.parametrize("value", [-1e300, -1e9, -1, 0, 1e-300, 1e9, 1e300])
def test_corrupt_array_is_rejected_or_gives_valid_memberships(method, value):
    classifier = fit_classifier(method, MIXED)
    for name, array in classifier.arrays.items():
        with np.errstate(all="ignore"):
            arrays = classifier.arrays | {name: np.full(array.shape, value).astype(array.dtype)}
        with suppress(DamagedModelError):
            restored = METHODS[method].restore(MIXED.space, classifier.parameters, arrays)
            assert_distribution(restored.predict_memberships(QUERIES.values))


@pytest.mark.parametrize(
    ("method", "options"),
    [
        *(("efc", {"p": p, "falloff": falloff}) for p in (0.01, 1e3) for falloff in (1e-9, 1e3)),
        *(("efc", {"step": step, "max_steps": 1000, "falloff": 1e3}) for step in (1e-9, 1e3)),
        ("efc", {"q": 1e6, "falloff": 1e3, "missing_labels": "gravity"}),
        ("efc", {"q": "balance", "falloff": 1e3, "p": 0.01}),
        *(("fwpd", {"k": 1000, "alpha": alpha, "weights": "distance"}) for alpha in (0, 1)),
    ],
)
def test_boundary_options_give_valid_memberships(method, options):
    result = fit_method(method, MIXED, **options)
    assert_distribution(result.classifier.predict_memberships(QUERIES.values))
    assert_distribution(result.held_out.memberships)


@pytest.mark.parametrize(
    ("method", "options"),
    [
        *(("efc", {name: 0}) for name in ("p", "falloff", "step", "q")),
        *(("efc", {name: 10**9}) for name in ("p", "falloff", "step", "q", "max_steps")),
        *(("fwpd", {"k": k}) for k in (0, 2.5, 10**9)),
        ("efc", {"p": float("nan")}),
        ("efc", {"k": 3}),
        ("gfc", {"q": 2}),
        ("fwpd", {"alpha": 1.5}),
    ],
)
def test_invalid_options_are_rejected(method, options):
    with pytest.raises(ValidationError):
        METHODS[method].options(**options)
