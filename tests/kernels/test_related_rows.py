"""The related-row kernels, compared with naive implementations."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import rankdata

from gapfield.core.samples import FeatureSpace, Samples
from gapfield.core.validation.related_rows.keys import _grow_key
from gapfield.core.validation.related_rows.statistics import RankedColumns
from gapfield.core.validation.related_rows.ward import _find_min_cost_merges


@pytest.mark.parametrize("point_count", [2, 32, 70, 200])
@pytest.mark.parametrize("missing_rates", [[0] * 5, [0.1, 0, 0.3, 0, 0], [0.1] * 5])
def test_min_cost_merges_match_ward_cost(point_count, missing_rates):
    rng = np.random.default_rng(0)
    points = rng.normal(size=(5, point_count)).astype("f4")
    points[:, point_count // 2 :: 9] = points[:, :1]  # Creates ties.
    points[rng.random(points.shape) < np.c_[missing_rates]] = np.nan
    sizes, missing_costs = rng.integers(1, 5, point_count).astype("f4"), rng.random(5, "f4") + 1
    squares = (points[:, :, None] - points[:, None]) ** 2
    costs = np.where(np.isnan(squares), missing_costs[:, None, None], squares).sum(axis=0)
    costs *= np.outer(sizes, sizes) / np.add.outer(sizes, sizes)
    np.fill_diagonal(costs, np.inf)
    neighbors, min_costs = _find_min_cost_merges(points, sizes, missing_costs)
    assert_array_equal(neighbors, costs.argmin(axis=1))
    assert_allclose(min_costs, costs.min(axis=1), rtol=1e-5)


def test_ranked_columns_match_scipy():
    rng = np.random.default_rng(0)
    values = np.column_stack([rng.normal(size=90), rng.integers(9, size=90), np.full(90, np.nan)])
    values[rng.random(values.shape) < 0.2] = np.nan
    samples = Samples(values, np.zeros(90, np.int32), FeatureSpace(np.zeros(3, np.int32), 2))
    columns = RankedColumns.from_samples(samples, np.arange(3))
    dense, mean = (
        rankdata(values.T, method, axis=1, nan_policy="omit") for method in ("dense", "average")
    )
    observed_counts = np.isfinite(values).sum(axis=0)[:, None]
    assert_array_equal(columns.codes, np.nan_to_num(dense) - 1)
    assert_allclose(columns.ranks, np.nan_to_num((2 * mean - 1) / observed_counts - 1), atol=1e-6)
    assert columns.consecutive_mask.tolist() == [False, True, False]


def compute_naive_agreement(codes, residuals):
    total = variance = 0
    for key in {tuple(row) for row in codes.T if min(row) >= 0}:
        members = residuals[(key == codes.T).all(axis=1)]
        if (size := len(members)) > 1:
            total += ((members @ members.T).sum() - (members**2).sum()) / (size - 1)
            variance += 2 * (members**2).sum() ** 2 / (size * (size - 1))
    return total - 2 * variance**0.5, total / variance**0.5


def test_grow_key_selects_identifying_columns():
    rng = np.random.default_rng(0)
    subjects = rng.integers(100, size=500)
    codes = np.array([subjects % 10, rng.integers(9, size=500), subjects // 10], np.int32)
    codes[rng.random(codes.shape) < 0.05] = -1
    residuals = rng.normal(size=(100, 2))[subjects] + rng.normal(size=(500, 2))
    *actual, bitset = _grow_key(codes, residuals, 0)
    assert bitset == 0b101
    assert actual == pytest.approx(compute_naive_agreement(codes[[0, 2]], residuals))
