from datetime import datetime

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from gapfield.core.errors import InputError
from gapfield.core.table.arrow import from_arrow
from gapfield.core.table.parsing.dates import parse_date, parse_iso_dates
from tests.tables import bind_queries, make_dataset, make_patient_frame


def test_float32_widens_to_shortest_decimal():
    rng = np.random.default_rng(0)
    random_bits = rng.integers(0, 2**32, 200_000).astype(np.uint32).view(np.float32)
    typical = [rng.normal(size=200_000), np.arange(50_000) / 100, 2.0 ** np.arange(-149, 128)]
    singles = pa.array(
        np.concatenate([random_bits, *(values.astype(np.float32) for values in typical)])
    )
    cells = from_arrow(pa.table({"x": singles})).columns["x"]
    np.testing.assert_array_equal(cells, singles.cast(pa.string()).cast(pa.float64()))


def test_arrow_tables_match_records():
    frame = make_patient_frame().astype({"city": "category"})
    dataset = make_dataset(frame.to_dict("records"))
    expected = bind_queries(dataset.schema, frame.to_dict("records")).values
    table = pa.Table.from_pandas(frame)
    chunked = pa.concat_tables([table[:7], table[7:]])
    for source in (table, chunked, table.to_batches()[0], pa.table(pl.from_arrow(table))):
        assert make_dataset(from_arrow(source)).version == dataset.version
        np.testing.assert_array_equal(
            bind_queries(dataset.schema, from_arrow(source)).values, expected
        )


@pytest.mark.parametrize("unit", ["s", "ms", "us", "ns"])
def test_durations_convert_to_seconds(unit):
    durations = pd.to_timedelta([520, None], unit="s").as_unit(unit)
    assert from_arrow(pa.table({"x": durations})).columns["x"].to_pylist() == [520, None]


@pytest.mark.parametrize("index", [-1, 3, 1_000_000])
def test_out_of_range_dictionary_index_raises(index):
    corrupt = pa.DictionaryArray.from_arrays([0, index], ["a", "b"], safe=False)
    with pytest.raises(IndexError):
        from_arrow(pa.RecordBatch.from_arrays([corrupt], ["x"]))


def test_duplicate_column_names_raise():
    with pytest.raises(InputError, match="same name"):
        from_arrow(pa.table([[1], [2]], names=["x", "x"]))


@pytest.mark.parametrize("dtype", [pa.timestamp("ns"), pa.timestamp("us", "UTC"), pa.date32()])
def test_vectorized_dates_match_cell_parser(dtype):
    timestamps = pa.array([datetime(1961, 4, 12, 6, 7, 8, 123_456), datetime(2024, 2, 29)])
    texts = from_arrow(pa.table({"x": timestamps.cast(dtype, safe=False)})).columns["x"]
    assert parse_iso_dates(texts).tolist() == [parse_date(text, None) for text in texts.to_pylist()]
