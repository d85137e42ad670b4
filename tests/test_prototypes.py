"""The prototypes and quantiles that stand in for a model's training rows."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from gapfield.core.errors import DamagedModelError
from gapfield.core.explanation.background import build_background
from gapfield.core.model.prototypes import MAX_PROTOTYPES, Prototypes
from tests.blobs import make_blob_samples


@pytest.mark.parametrize("row_count", [12, 300, 30_000])
def test_each_prototype_has_five_rows_and_charge_is_conserved(row_count):
    samples = make_blob_samples(row_count, 4, 2, missing_rate=0.3, unlabeled_rate=0.2)
    prototypes = Prototypes.fit(samples)
    assert prototypes.charges.min() >= 5
    assert len(prototypes.charges) <= MAX_PROTOTYPES
    assert prototypes.charges.sum() == pytest.approx(row_count)
    totals = prototypes.charges @ prototypes.class_shares
    assert_allclose(totals, samples.class_counts, rtol=0.05)


def test_each_prototype_has_five_subjects():
    samples = make_blob_samples(40)
    groups = np.repeat(np.arange(40, dtype=np.int32), 10)
    assert Prototypes.fit(replace(samples.take(groups), groups=groups)).charges.min() >= 50


def test_no_value_is_a_cell_of_a_row():
    samples = make_blob_samples(200, missing_rate=0.6)
    prototypes = Prototypes.fit(samples)
    assert not np.isin(prototypes.marginals.quantiles, samples.values).any()
    assert np.isfinite(prototypes.values).all()


def test_feature_of_four_subjects_is_suppressed():
    samples = make_blob_samples(100)
    samples.values[4:, 0] = np.nan
    prototypes = Prototypes.fit(samples)
    assert np.isnan(prototypes.values[:, 0]).all()
    assert np.isnan(prototypes.marginals.quantiles[0]).all()


def test_arrays_are_restored_and_validated():
    samples = make_blob_samples(100, 2, 1)
    prototypes = Prototypes.fit(samples)
    restored = Prototypes.from_arrays(samples.space, prototypes.arrays)
    assert_array_equal(build_background(restored), build_background(prototypes))
    damaged = {**prototypes.arrays, "prototypes.scores": prototypes.scores + 4}
    with pytest.raises(DamagedModelError, match="category code"):
        Prototypes.from_arrays(samples.space, damaged)
