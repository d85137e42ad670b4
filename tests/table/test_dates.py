import math

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from gapfield.core.errors import InputError
from gapfield.core.table.parsing.dates import parse_date, parse_iso_dates, parse_serial_dates
from tests.tables import bind_queries, get_error_cells, get_feature_values, make_column_dataset

ISO_DATES = ["2024-01-31", "2024-02-03"]


@pytest.mark.parametrize(
    "cells",
    [
        ISO_DATES,
        ["31/01/2024", "03/02/2024"],
        ["1/31/2024", "2/3/2024"],
        ["31.01.24", "03.02.24"],
        ["2024/01/31", "2024/2/3"],
        ["31 Jan 2024", "February 3rd, 2024"],
        ["2024-01-31T01:00:00+01:00", "2024-02-03 00:00:00.000Z"],
    ],
)
def test_numeric_date_column_accepts_common_formats(cells):
    assert get_feature_values(make_column_dataset(cells, numeric=["x"]), "x") == ISO_DATES


@pytest.mark.parametrize("cells", [["01/02/2024", "03/04/2024"], ["13/1/24", "1/13/24", "2/3/24"]])
def test_ambiguous_day_order_raises(cells):
    with pytest.raises(InputError, match="day and month order"):
        make_column_dataset(cells, numeric=["x"])


@pytest.mark.parametrize("cell", ["03/02/2024", "2024-02-31", 19_753])
def test_query_date_is_validated_independently_of_batch(cell):
    schema = make_column_dataset(ISO_DATES, numeric=["x"]).schema
    with pytest.raises(InputError) as exc_info:
        bind_queries(schema, [{"x": "31/01/2024"}, {"x": cell}])
    assert get_error_cells(exc_info) == [(1, "x")]


@pytest.mark.parametrize("suffix", ["", " 06:07", "T06:07:08.123456Z", "T06:07:08-03:30"])
def test_vectorized_list_matches_cell_parser(suffix):
    cells = [f"{year}-02-28{suffix}" for year in range(1960, 2030)]
    days = parse_iso_dates([None, *cells, math.nan])
    assert_array_equal(days, [math.nan, *(parse_date(cell, None) for cell in cells), math.nan])


@pytest.mark.parametrize("cell", ["2024-02-31", "2024-02-03T00:00Z", "3 Feb 2024", "\ud800", 5, []])
def test_irregular_list_is_not_vectorized(cell):
    assert parse_iso_dates([*ISO_DATES * 10, cell]) is None


def test_unix_time_is_read_by_its_own_magnitude():
    days = parse_serial_dates(np.array([1_700_006_400, 1_700_006_400_000, 86_400_000, 2021.0]))
    np.testing.assert_array_equal(days, [19_676, 19_676, 1, np.nan])
