import numpy as np
import pytest
from numpy.testing import assert_array_equal

from gapfield.core.kernels.decimals import widen_floats


def test_unmasked_float32_equals_shortest_repr():
    rng = np.random.default_rng(0)
    random_bits = rng.integers(2**32, size=20_000, dtype=np.uint32).view(np.float32)
    powers_of_two = np.float32(2.0 ** np.arange(-149, 128))
    numbers = np.concatenate([random_bits[~np.isnan(random_bits)], powers_of_two])
    widened, inexact_mask = widen_floats(numbers)
    assert_array_equal(widened[~inexact_mask], numbers[~inexact_mask].astype(str).astype(float))
    assert_array_equal(widened.astype(np.float32), numbers)


@pytest.mark.parametrize(("dtype", "significand_bits"), [(np.float32, 24), (np.float16, 11)])
def test_short_decimals_round_trip(dtype, significand_bits):
    expected = np.append(np.arange(-999, 1000) / 100, np.nan)
    widened, inexact_mask = widen_floats(expected.astype(dtype), significand_bits)
    assert_array_equal(widened, expected)
    assert not inexact_mask.any()


def test_wide_large_and_non_finite_numbers_are_unchanged():
    numbers = np.array([0, np.nan, np.inf, 0.1234567890123, 16777217, 2.0**100, 1e300, 2.0**-900])
    assert_array_equal(widen_floats(numbers)[0], numbers)
