import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gapfield.core.table.unpacking import to_matrix

NUMBERS = st.none() | st.floats()
LONG_TEXTS = st.sampled_from([31, 32, 255, 256, 70_000]).map("x".__mul__)
CATEGORIES = (
    NUMBERS | st.booleans() | st.integers(-(2**63), 2**64 - 1) | st.text(max_size=2) | LONG_TEXTS
)


class SequentialCodes(dict):
    """Assigns codes by `repr`, so that equal cells of different types, like 1 and True, differ."""

    def __getitem__(self, cell):
        return self.setdefault(repr(cell), float(len(self)))


@pytest.mark.parametrize("copy_count", [1, 40])
@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    st.lists(st.tuples(NUMBERS, NUMBERS, CATEGORIES, CATEGORIES, CATEGORIES), max_size=10),
    st.integers(0, 2),
)
def test_matrix_matches_python_conversion(copy_count, records, numeric_count):
    rows = [record[2 - numeric_count :] for record in records] * copy_count
    code_maps = [SequentialCodes(), SequentialCodes()]
    order = [numeric_count + 1, *range(numeric_count + 1), numeric_count + 2]
    cells = [row[index] for row in rows for index in order]
    actual = to_matrix(
        cells,
        numeric_count + 3,
        [order.index(index) for index in range(numeric_count + 2)],
        code_maps,
    )
    expected = [
        [math.nan if cell is None else cell for cell in row[:numeric_count]]
        + [code_maps[index][row[numeric_count + index]] for index in range(2)]
        for row in rows
    ]
    np.testing.assert_array_equal(actual, np.reshape(expected, (len(rows), numeric_count + 2)))
