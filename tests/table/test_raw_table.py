import numpy as np
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal

from gapfield.core.table.raw_table import factorize_cells, to_doubles

NUMBERS = [None if row % 3 == 0 or row % 7 == 0 else row % 5 - 2 for row in range(50)]
LAYOUTS = {
    "contiguous": lambda array: array,
    "unaligned slice": lambda array: array[11:37],
    "empty": lambda array: array[5:5],
    "no nulls": lambda array: array.drop_null()[3:],
    "only nulls": lambda array: pa.nulls(9, array.type),
    "chunks": lambda array: pa.chunked_array([array[:13], array[20:]]),
    "no chunks": lambda array: pa.chunked_array([], array.type),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [pa.float64(), pa.int8(), pa.string()])
def test_nulls_become_nan(layout, dtype):
    cells = LAYOUTS[layout](pa.array(NUMBERS).cast(dtype))
    assert_array_equal(to_doubles(cells), np.array(cells.to_pylist(), np.float64))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("is_dictionary", [False, True])
def test_factorization_round_trips(layout, is_dictionary):
    texts = pa.array(NUMBERS).cast(pa.string())
    cells = LAYOUTS[layout](texts.dictionary_encode() if is_dictionary else texts)
    values, indices, counts = factorize_cells(cells)
    assert [values[index] for index in indices] == cells.to_pylist()
    assert counts.tolist() == [cells.to_pylist().count(value) for value in values]
