import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gapfield.app.http.v2.tensors import split_strings
from gapfield.core.kernels.decimals import widen_floats


def split_strings_naive(data, count):
    strings = []
    while len(data) >= 4 and (end := 4 + int.from_bytes(data[:4], "little")) <= len(data):
        strings.append(data[4:end])
        data = data[end:]
    return strings if len(strings) == count and not data else None


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.binary(max_size=300), max_size=4), st.integers(0, 3), st.integers(0, 1))
def test_split_strings_matches_naive(strings, truncated_bytes, extra_count):
    data = b"".join(len(string).to_bytes(4, "little") + string for string in strings)
    data = data[: -truncated_bytes or None]
    buffer, offsets = (
        np.array([*data], np.uint8),
        np.zeros(len(strings) + extra_count + 1, np.int64),
    )
    actual = None
    if split_strings(buffer, offsets):
        actual = [part.tobytes() for part in np.split(buffer, offsets[1:])[:-1]]
    assert actual == split_strings_naive(data, len(strings) + extra_count)


@pytest.mark.parametrize(
    ("dtype", "bit_count", "digit_count"), [(np.float32, 24, 6), (np.float16, 11, 3)]
)
def test_widen_floats_returns_shortest_decimal(dtype, bit_count, digit_count):
    rng = np.random.default_rng(0)
    numbers = rng.uniform(-1, 1, 20_000) * 10.0 ** rng.integers(-1, digit_count, 20_000)
    numbers = numbers[np.abs(numbers) > 1e-3]
    decimals = np.array([float(f"{number:.{digit_count}g}") for number in numbers])
    np.testing.assert_array_equal(widen_floats(decimals.astype(dtype), bit_count)[0], decimals)
    narrowed = numbers.astype(dtype)
    np.testing.assert_array_equal(widen_floats(narrowed, bit_count)[0].astype(dtype), narrowed)


def test_widen_floats_preserves_other_numbers():
    numbers = np.array([0, np.nan, np.inf, 0.1234567890123, 16777217, 2.0**100, 1e300, 2.0**-900])
    np.testing.assert_array_equal(widen_floats(numbers, 24)[0], numbers)
