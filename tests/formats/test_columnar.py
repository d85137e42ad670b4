from datetime import date, datetime
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from gapfield.core.errors import InputError, LimitError
from gapfield.core.table.limits import Limits
from tests.tables import (
    get_error_cells,
    get_feature_values,
    make_dataset,
    make_raw_table,
    write_to_bytes,
)


def to_parquet(cells, **options):
    table = pa.table({"x": cells, "y": [row % 2 for row in range(len(cells))]})
    return write_to_bytes(lambda buffer: pq.write_table(table, buffer, **options))


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (pa.array([5.1, None, 0.3], pa.float32()), [0.3, 5.1]),
        (pa.array([Decimal("1.50"), Decimal("2.25")]), [1.5, 2.25]),
        (pa.array([1, 2**64 - 1], pa.uint64()), [1, 2.0**64]),
        (pa.array(["41", None, "7"]).dictionary_encode(), [7, 41]),
        (pa.array([date(2024, 2, 3), date(2024, 3, 4)]), ["2024-02-03", "2024-03-04"]),
        (pa.array([datetime(2024, 2, 3), datetime(2024, 3, 4)]), ["2024-02-03", "2024-03-04"]),
    ],
)
@pytest.mark.parametrize("options", [{}, {"row_group_size": 1}, {"use_dictionary": False}])
def test_arrow_types_are_converted(cells, expected, options):
    assert (
        get_feature_values(make_dataset(to_parquet(cells, **options), numeric=["x"]), "x")
        == expected
    )


@pytest.mark.parametrize("cells", [[["a"], ["b"]], [{"a": 1}] * 2, [float("inf")] * 2])
def test_nested_or_infinite_cell_error_has_row_and_field(cells):
    with pytest.raises(InputError) as exc_info:
        make_dataset(to_parquet(cells))
    assert get_error_cells(exc_info) == [(0, "x"), (1, "x")]


def test_delta_encoded_strings_are_read():
    data = to_parquet(["a", "b"], use_dictionary=False, column_encoding={"x": "DELTA_BYTE_ARRAY"})
    assert get_feature_values(make_dataset(data), "x") == ["a", "b"]


@pytest.mark.parametrize("cells", [["a", None, "b"], [["a"], None, ["a", "b"]]])
def test_corrupt_footer_does_not_abort_process(cells):
    data = to_parquet(cells, store_schema=False)
    messages = set()
    for offset in range(4, len(data)):
        try:
            make_dataset(data[:offset] + b"\0" + data[offset + 1 :])
        except InputError as error:
            messages.add(error.detail)
    assert "The Parquet file is corrupt or truncated. Send it again." in messages


def test_decompressed_size_counts_toward_byte_limit():
    data = to_parquet(["w" * 10_000] * 200, use_dictionary=False, compression="zstd")
    assert len(data) < 10**5
    with pytest.raises(LimitError, match="bytes in a table to fit"):
        make_raw_table(data, Limits(max_fit_bytes=10**6).training)


def test_repeated_string_is_stored_once():
    assert make_raw_table(to_parquet(["w" * 10_000] * 1_000)).columns["x"].nbytes < 10**5
