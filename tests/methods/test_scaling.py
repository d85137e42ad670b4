import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from gapfield.core.methods.scaling import Scaling
from tests.blobs import make_samples


def scale_column(column, scale, category_count=0):
    samples = make_samples(np.array(column)[:, None], [0] * len(column), [category_count])
    return Scaling.fit(samples, scale).transform(samples.values)[:, 0]


@pytest.mark.parametrize(("offset", "unit"), [(0, 1), (1.7e12, 1), (0, 1e300), (0, 1e-300)])
def test_scaling_is_invariant_to_offset_and_unit(offset, unit):
    column = offset + unit * np.array([0, 1, np.nan, 4])
    assert_allclose(scale_column(column, "range"), [0, 0.25, np.nan, 1])
    assert_allclose(
        scale_column(column, "standard"), np.array([-5, -2, np.nan, 7]) / 26**0.5, atol=1e-4
    )


@pytest.mark.parametrize("row_count", [3, 5, 30, 1000])
def test_outlier_preserves_resolution_of_other_values(row_count):
    assert np.ptp(scale_column([*range(row_count), 1e300], "range")[:-1]) > 0.015


@pytest.mark.parametrize("column", [[0, 5, 5.1, 10], [0, 1, 1.1, 1.2, 9], [0] * 999 + [7]])
def test_inliers_are_not_clipped(column):
    assert_allclose(scale_column(column, "range"), np.array(column) / max(column), rtol=1e-6)


@pytest.mark.parametrize("scale", ["standard", "range", "none"])
def test_largest_doubles_stay_finite(scale):
    assert np.isfinite(scale_column([-1.79e308, 0, 1.79e308], scale)).all()


def test_category_codes_are_unchanged():
    assert_array_equal(scale_column([0, 7, np.nan], "standard", category_count=9), [0, 7, np.nan])
