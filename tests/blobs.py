"""Factories for samples and fitted classifiers."""

import numpy as np

from gapfield.core.methods import METHODS
from gapfield.core.progress import ignore_progress
from gapfield.core.samples import UNLABELED, FeatureSpace, Samples


def make_blob_samples(
    row_count=150,
    numeric_count=4,
    categorical_count=0,
    class_count=3,
    missing_rate=0.0,
    unlabeled_rate=0.0,
    seed=0,
):
    """Return Gaussian and four-category features. The classes do not depend on `seed`."""
    centers = 2 * np.random.default_rng(99).normal(size=(class_count, numeric_count))
    rng = np.random.default_rng(seed)
    labels = np.arange(row_count) % class_count
    codes = (labels[:, None] + rng.integers(2, size=(row_count, categorical_count))) % 4
    values = np.hstack([centers[labels] + rng.normal(size=(row_count, numeric_count)), codes])
    values[rng.random(values.shape) < missing_rate] = np.nan
    labels[rng.random(row_count) < unlabeled_rate] = UNLABELED
    return make_samples(values, labels, [0] * numeric_count + [4] * categorical_count)


def make_samples(values, labels, category_counts=None):
    values, labels = np.array(values, np.float64), np.array(labels, np.int32)
    category_counts = np.array(category_counts or [0] * values.shape[1], np.int32)
    return Samples(values, labels, FeatureSpace(category_counts, int(labels.max()) + 1))


def fit_method(method, samples, **options):
    return METHODS[method].fit(samples, METHODS[method].options(**options), ignore_progress)


def fit_classifier(method, samples, **options):
    return fit_method(method, samples, **options).classifier
