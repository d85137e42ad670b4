"""Accuracy and robustness of `auto`, on generated tables with a known Bayes accuracy."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from gapfield.core.errors import DamagedModelError
from gapfield.core.methods.auto import Auto
from gapfield.core.methods.auto.binning import bin_cells, fit_binning
from gapfield.core.methods.auto.learners import (
    NETWORK,
    compute_default_thresholds,
    compute_log_memberships,
    compute_margin,
)
from gapfield.core.methods.auto.row_keys import compute_row_keys, sample_indices
from gapfield.core.validation.metrics import (
    compute_accuracy,
    compute_balanced_accuracy,
    compute_calibration_error,
    compute_log_loss,
)
from gapfield.core.validation.missingness import mask_cells
from tests.blobs import fit_classifier, fit_method, make_blob_samples, make_samples


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def score_holdout(
    values, labels, training_count, category_counts=None, metric=compute_accuracy, **options
):
    """Fit to the first `training_count` rows, and score the others."""
    samples = make_samples(values, labels, category_counts)
    classifier = fit_classifier("auto", samples.take(np.arange(training_count)), **options)
    memberships = classifier.predict_memberships(samples.values[training_count:])
    return metric(memberships, samples.labels[training_count:])


def test_class_dependent_missingness_is_learned(rng):
    labels, values = rng.integers(2, size=3000), rng.normal(size=(3000, 10))
    values[rng.random(values.shape) < np.where(labels, 0.45, 0.15)[:, None]] = np.nan
    assert score_holdout(values, labels, 1000) > 0.8


def test_missingness_absent_from_training_gives_no_evidence(rng):
    labels = np.arange(1000) % 2
    values = np.column_stack([rng.normal(size=1000) + 3 * labels, rng.normal(size=1000)])
    queries = np.column_stack([np.full(50, np.nan), rng.normal(size=50)])
    memberships = fit_classifier("auto", make_samples(values, labels)).predict_memberships(queries)
    assert_allclose(memberships.mean(axis=0), 0.5, atol=0.05)


def test_accuracy_with_many_noise_features(rng):
    values = rng.normal(size=(1500, 400))
    assert score_holdout(values, values[:, -3:].sum(axis=1) > 0, 400) > 0.88


@pytest.mark.slow
def test_accuracy_with_many_weak_features(rng):
    labels = np.arange(1200) % 40
    values = rng.normal(size=(1200, 1000)) + rng.normal(size=(40, 1000))[labels] / 4
    assert score_holdout(values, labels, 800) > 0.97


def test_feature_interaction_is_learned(rng):
    values = rng.normal(size=(2000, 30))
    assert score_holdout(values, values[:, 0] * values[:, 1] > 0, 800) > 0.9


def test_accuracy_with_high_cardinality_feature(rng):
    codes, effects = rng.integers(200, size=5000), rng.integers(2, size=200)
    values = np.column_stack([codes, rng.normal(size=5000)])
    assert score_holdout(values, effects[codes], 3000, [200, 0]) > 0.98


def test_balanced_option_improves_balanced_accuracy(rng):
    labels = (rng.random(8000) < 0.03).astype(int)
    values = rng.normal(size=(8000, 4)) + 0.8 * labels[:, None]
    assert score_holdout(values, labels, 3000) > 0.96
    metric = compute_balanced_accuracy
    assert score_holdout(values, labels, 3000, metric=metric) < 0.6
    assert score_holdout(values, labels, 3000, metric=metric, balanced=True) > 0.74


def test_duplicate_of_training_row_gets_same_label(rng):
    rows = rng.integers(100, size=400)
    values, labels = rng.integers(20, size=(100, 5)), rng.integers(3, size=100)
    assert score_holdout(values[rows], labels[rows], 250) > 0.88


def test_accuracy_with_ten_training_rows():
    samples = make_blob_samples(300, class_count=2)
    assert score_holdout(samples.values, samples.labels, 10) > 0.9


@pytest.mark.parametrize("level", [0, 0.5, 1])
def test_memberships_are_calibrated(level, rng):
    labels = rng.integers(3, size=6000)
    samples = make_samples(rng.normal(size=(6000, 8)) + rng.normal(size=(3, 8))[labels] / 2, labels)
    memberships = fit_classifier("auto", samples.take(np.arange(1000))).predict_memberships(
        mask_cells(samples.values[1000:], level, rng)
    )
    assert compute_calibration_error(memberships, samples.labels[1000:]) < 0.04


def test_restore_rejects_missing_truncated_or_mistyped_array():
    samples = make_blob_samples(450, categorical_count=2, missing_rate=0.2)
    classifier = fit_classifier("auto", samples)
    arrays = classifier.arrays
    for name, array in arrays.items():
        other_arrays = {key: value for key, value in arrays.items() if key != name}
        truncated = [{name: array[:0]}] if len(array) else []
        for damaged in ({}, *truncated, {name: array.astype(np.int8)}):
            with pytest.raises(DamagedModelError):
                Auto.restore(samples.space, classifier.parameters, other_arrays | damaged)


def test_restore_rejects_cyclic_tree():
    samples = make_blob_samples()
    classifier = fit_classifier("auto", samples)
    nodes = classifier.arrays["trees.nodes"].copy()
    nodes[0, 0, 3:] = 0
    with pytest.raises(DamagedModelError, match="nodes"):
        Auto.restore(
            samples.space, classifier.parameters, classifier.arrays | {"trees.nodes": nodes}
        )


def test_accuracy_with_high_cardinality_and_numeric_features(rng):
    codes, numbers = rng.integers(2000, size=32_000), rng.normal(size=32_000)
    labels = numbers + rng.choice([-1, 1], 2000)[codes] > 0
    assert score_holdout(np.column_stack([codes, numbers]), labels, 30_000, [2000, 0]) > 0.94


def test_correlated_feature_compensates_for_missing_column(rng):
    latent = rng.normal(size=6000)
    values = np.column_stack([latent, latent + rng.normal(size=6000) / 4, rng.normal(size=6000)])
    samples = make_samples(values, np.abs(latent) + rng.normal(size=6000) / 4 > 0.7)
    training, queries = samples.take(np.arange(4000)), samples.values[4000:] * [np.nan, 1, 1]
    retrained = fit_classifier("auto", replace(training, values=training.values * [np.nan, 1, 1]))
    actual_loss, retrained_loss = (
        compute_log_loss(model.predict_memberships(queries), samples.labels[4000:])
        for model in (fit_classifier("auto", training), retrained)
    )
    assert actual_loss < 1.03 * retrained_loss


@pytest.mark.slow
def test_model_size_per_category_is_independent_of_class_count(rng):
    def measure_bytes(category_count):
        values, labels = rng.integers(category_count, size=(3000, 2)), np.arange(3000) % 200
        arrays = fit_classifier("auto", make_samples(values, labels, [category_count] * 2)).arrays
        names = [name for name in arrays if not name.startswith(("density", "gaussians"))]
        return sum(arrays[name].nbytes for name in names)

    # 50 bytes per added category is far less than one value for each of the 200 classes.
    assert measure_bytes(50_000) - measure_bytes(5_000) < 2 * 45_000 * 50


def test_weights_are_equivalent_to_repeated_rows(rng):
    values, labels = rng.normal(size=(3000, 3)), rng.integers(2, size=3000)
    weights = np.where(labels == (values[:, 0] > 0), 1.6, 0.4)
    classifier = fit_classifier("auto", replace(make_samples(values, labels), weights=weights))
    queries = rng.normal(size=(200, 3))
    queries[:, 0] = np.repeat([-1, 1], 100)
    memberships = classifier.predict_memberships(queries)[:, 1].reshape(2, -1).mean(axis=1)
    assert_allclose(memberships, [0.2, 0.8], atol=0.05)


def test_random_subject_labels_do_not_leak(rng):
    groups = np.arange(300, dtype=np.int32).repeat(6)
    values = rng.normal(size=(300, 6))[groups] + rng.normal(size=(1800, 6)) / 20
    samples = replace(make_samples(values, rng.integers(2, size=300)[groups]), groups=groups)
    result = fit_method("auto", samples)
    held_out, level_mask = result.held_out, result.held_out.levels == 0
    assert compute_accuracy(held_out.memberships[level_mask], held_out.labels[level_mask]) < 0.58
    memberships = result.classifier.predict_memberships(rng.normal(size=(1000, 6)))
    assert -np.log(memberships).mean() < np.log(2) + 0.02


def test_useless_kernel_density_is_not_stored(rng):
    values = rng.normal(size=(6000, 20))
    labels = (values[:, 0] > 0.5) ^ (rng.random(6000) < 0.2)
    classifier = fit_classifier("auto", make_samples(values, labels))
    assert not classifier.weights[:, :2].any()
    assert classifier.parameters["sources"] == classifier.arrays["density.positions"].size == 0


def test_useful_kernel_density_gets_weight(rng):
    centers, labels = rng.normal(size=(150, 6)), rng.integers(2, size=150)
    rows = rng.integers(150, size=3000)
    samples = make_samples(centers[rows] + rng.normal(size=(3000, 6)) / 5, labels[rows])
    assert fit_classifier("auto", samples).parameters["exponential_kernel_weight"] > 0.2


def test_shortlists_are_short_and_contain_true_class(rng):
    labels = rng.integers(20, size=6000)
    values = rng.normal(size=(6000, 8)) + 1.5 * rng.normal(size=(20, 8))[labels]
    learners = fit_classifier("auto", make_samples(values[:2000], labels[:2000])).learners
    queries = mask_cells(values[2000:], 0.3, rng)
    listed_mask = compute_log_memberships(learners, NETWORK, queries) >= learners.thresholds
    assert listed_mask.mean() < 0.5
    assert listed_mask[np.arange(4000), labels[2000:]].mean() > 0.99


def test_margin_is_positive_only_above_max_miss_rate():
    thresholds, labels = np.float32([-5, -6]), np.arange(1000, dtype=np.int32) % 2
    assert compute_margin(thresholds, labels, np.where(np.arange(1000) < 2, -9.0, -1)) == 0
    assert compute_margin(thresholds, labels, np.where(np.arange(1000) < 20, -9.0, -1)) == 4
    assert compute_margin(thresholds, labels[:0], np.empty(0)) == 0


def test_rare_class_threshold_is_below_class_share():
    class_shares = np.float32([0.9, 0.0999, 0.0001])
    assert (compute_default_thresholds(np.log(class_shares)) < np.log(class_shares / 5)).all()


def test_importance_ranks_informative_features_first(rng):
    values = rng.normal(size=(2000, 4))
    samples = make_samples(values, 2 * values[:, 1] + values[:, 3] > 0)
    importance = fit_method("auto", samples).importance
    assert importance[1] > importance[3] > 0.1 > np.abs(importance[[0, 2]]).max()


@pytest.mark.parametrize("class_count", [2, 5])
def test_single_and_batch_memberships_match(class_count):
    shape = {"numeric_count": 2, "categorical_count": 2, "class_count": class_count}
    predict = fit_classifier("auto", make_blob_samples(600, **shape)).predict_memberships
    queries = make_blob_samples(300, **shape, missing_rate=0.2, seed=1).values
    single_memberships = np.concatenate([predict(query[None]) for query in queries])
    assert_allclose(single_memberships, predict(queries), atol=1e-6)


@pytest.mark.parametrize("rows_per_subject", [1, 6])
def test_no_array_holds_a_training_cell(rows_per_subject, rng):
    centers, center_labels = rng.normal(size=(25, 4)), rng.integers(2, size=25)
    clusters, groups = rng.integers(25, size=250), np.arange(250).repeat(rows_per_subject)
    values, labels = centers[clusters] + rng.normal(size=(250, 4)) / 5, center_labels[clusters]
    values[0], values[1], labels[1] = 9.87654321, -7.654321, 2  # an outlier, and a class of one
    samples = replace(make_samples(values[groups], labels[groups]), groups=groups.astype(np.int32))
    classifier = fit_classifier("auto", samples)
    binning, _, density, gaussians, *_ = classifier.learners
    assert not np.isin(binning.knots, values).any()
    assert density.masses[density.masses > 0].size >= 30
    assert np.sort(density.masses[density.masses > 0])[1] > 4.99
    assert density.masses.sum() == pytest.approx(len(samples))
    means = (-gaussians.linear[:, :, -1] / 2 / gaussians.quadratic[:, :, 0].clip(1e-9))[..., None]
    scaled = bin_cells(binning, values).scaled
    for points in (density.positions[..., None], means):
        assert np.abs(points - scaled.T[:, None]).max(axis=1).min() > 1e-3


def test_rare_categories_share_a_bin():
    codes = np.repeat(np.arange(5), [20, 1, 3, 2, 1])
    bins = fit_binning(make_samples(codes[:, None], np.arange(27) % 2, [5])).bins
    assert_array_equal(bins, [1, 3, 2, 3, 3])


@pytest.mark.parametrize(
    "column", [[0] * 30 + [1234.5], [1.1, 2.2, 3.3], [-1.7e308, 1.7e308] * 2, [0, 5e-324, 1e-323]]
)
def test_tiny_or_nearly_constant_column_keeps_its_order(column):
    samples = make_samples(np.array(column)[:, None], np.arange(len(column)) % 2)
    binning = fit_binning(samples)
    assert np.isfinite(binning.scaled).all()
    assert binning.knots[0] < binning.knots[-1]
    assert not np.isin(binning.knots, [1234.5, 1.1, 2.2, 3.3, 1.7e308]).any()


@pytest.mark.slow
def test_removing_one_row_barely_moves_memberships(rng):
    values = rng.normal(size=(2500, 8))
    labels = values[:, 0] + values[:, 1] * values[:, 2] + rng.logistic(size=2500) > 0
    samples = make_samples(values[:1500], labels[:1500])
    expected = fit_classifier("auto", samples).predict_memberships(values[1500:])
    refits = [fit_classifier("auto", samples.take(np.arange(1500) != row)) for row in range(3)]
    moves = [np.abs(refit.predict_memberships(values[1500:]) - expected) for refit in refits]
    assert np.quantile(moves, 0.99) < 0.08


def test_sample_is_weighted_and_stable_without_one_row():
    samples, weights = make_blob_samples(1000), np.float32([0.5, 1.5] * 500)
    indices = sample_indices(compute_row_keys(samples), weights, 20_000, 0)
    assert np.mean(indices % 2) == pytest.approx(0.75, abs=0.01)
    keys = compute_row_keys(samples.take(np.arange(1, 1000)))
    assert np.mean(sample_indices(keys, weights[1:], 20_000, 0) + 1 == indices) > 0.75


@pytest.mark.parametrize("row_count", [201, 400])
def test_network_fades_in_with_row_count(row_count):
    samples = make_blob_samples(row_count, missing_rate=0.3)
    before, after = (
        fit_classifier("auto", samples.take(np.arange(count))).parameters["network_weight"]
        for count in (row_count - 1, row_count)
    )
    assert abs(after - before) < 0.05


def test_unlabeled_rows_do_not_change_the_model(rng):
    values = rng.normal(size=(2400, 6))
    labeled = make_samples(values, values[:, 0] + 2 * rng.logistic(size=2400) > 1)
    samples = replace(labeled, labels=np.where(np.arange(2400) % 8, np.int32(-1), labeled.labels))
    result = fit_method("auto", samples)
    expected = fit_classifier("auto", samples.take(samples.labeled_mask))
    assert_array_equal(
        result.classifier.predict_memberships(values), expected.predict_memberships(values)
    )
    assert_array_equal(samples.labels[result.held_out.row_indices], result.held_out.labels)


def test_stacking_weights_of_a_period_use_no_later_period(rng, monkeypatch):
    values, times = rng.normal(size=(1500, 4)), np.arange(1500.0)
    samples = make_samples(values, values[:, 0] + rng.logistic(size=1500) > 0)
    # The last period starts at row 1300. The points pool the gains of all folds' trees.
    monkeypatch.setattr(
        "gapfield.core.methods.auto.selection.compute_feature_points",
        lambda gains, _: np.full(len(gains), 25, np.int32),
    )
    shuffled = replace(samples, labels=np.append(samples.labels[:1300], samples.labels[:1299:-1]))
    first, second = (
        fit_method("auto", replace(table, times=times)).held_out for table in (samples, shuffled)
    )
    earlier_mask = first.row_indices < 1290
    assert earlier_mask.any()
    assert_array_equal(first.memberships[earlier_mask], second.memberships[earlier_mask])
