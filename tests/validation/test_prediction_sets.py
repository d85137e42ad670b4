"""The size and coverage of prediction sets, with exact posteriors as memberships."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from gapfield.core.validation.cross_validation import cross_validate
from gapfield.core.validation.prediction_sets import COVERAGES, PredictionSets
from tests.blobs import make_samples


def generate_samples(shifts, share, seed):
    """Class 1 has the given share, and its features are shifted by `shifts`."""
    rng = np.random.default_rng(seed)
    labels = (rng.random(20_000) < share).astype(int)
    return make_samples(rng.normal(size=(20_000, len(shifts))) + np.outer(labels, shifts), labels)


def compute_posteriors(queries, shifts, share):
    log_ratios = np.nansum(queries * shifts - np.square(shifts) / 2, axis=1)
    odds = np.exp(log_ratios) * share / (1 - share)
    return np.column_stack([np.ones(len(odds)), odds]) / (1 + odds[:, None])


def calibrate_sets(shifts, share):
    samples = generate_samples(shifts, share, seed=0)
    held_out = cross_validate(
        samples, lambda _: lambda queries: compute_posteriors(queries, shifts, share)
    )
    return PredictionSets.calibrate(held_out, samples, np.array([1 - share, share]))


def measure_pattern(shifts, share, observed_count):
    """Return the worst class's coverage, and the size relative to sets calibrated on the test."""
    test = generate_samples(shifts, share, seed=1)
    queries = np.where(np.arange(len(shifts)) < observed_count, test.values, np.nan)
    memberships, counts = compute_posteriors(queries, shifts, share), np.isfinite(queries).sum(1)
    mask = calibrate_sets(shifts, share).compute_plausible_mask(counts, memberships, 0.9)
    quantiles = [np.quantile(memberships[test.labels == label, label], 0.1) for label in (0, 1)]
    reference = memberships >= np.minimum(quantiles, memberships.max(axis=1)[:, None])
    coverage = min(mask[test.labels == label, label].mean() for label in (0, 1))
    return coverage, mask.sum() / reference.sum()


@pytest.mark.parametrize("share", [0.5, 0.15])
def test_sets_are_near_the_size_of_sets_calibrated_on_the_pattern(share):
    shifts = np.array([0.6, 0.5, 0.9, 0.3, 0.7, 0.4])
    coverages, ratios = np.transpose([measure_pattern(shifts, share, n) for n in range(2, 7)])
    assert coverages.min() > 0.85
    assert ratios.mean() < 1.05


@pytest.mark.parametrize("observed_count", [0, 1, 10, 19, 20])
def test_sets_cover_each_class_without_the_only_informative_feature(observed_count):
    shifts = np.array([0.02] * 19 + [5])
    assert measure_pattern(shifts, 0.3, observed_count)[0] > 0.85


def test_complete_queries_of_separable_classes_get_only_their_label():
    assert measure_pattern(np.full(4, 2.0), 0.1, 4)[1] == pytest.approx(1, abs=0.002)


def test_thresholds_decrease_with_coverage_and_reach_zero():
    thresholds = calibrate_sets(np.array([0.5, 1, 2]), 0.2).thresholds
    assert (np.diff(thresholds, axis=0) <= 0).all()
    assert_array_equal(thresholds[COVERAGES == 1], 0)
