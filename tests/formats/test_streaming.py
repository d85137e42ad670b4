import gzip
import json

import numpy as np
import pytest

from gapfield.app.formats import columnar, streaming
from gapfield.app.formats.streaming import read_batches
from gapfield.core.errors import InputError
from gapfield.core.options import QueryRules
from gapfield.core.table import binding
from gapfield.core.table.binding import Binder
from gapfield.core.table.limits import Limits
from gapfield.core.table.raw_table import to_list
from tests.tables import bind_queries, make_dataset, make_patient_frame, write_to_bytes

FRAME = make_patient_frame(row_count=300).assign(note=['15" screen', "two\nlines", None] * 100)
SCHEMA = make_dataset(
    FRAME[:20].to_dict("records"), ignore=["note"], missing_values=["Köln"]
).schema
WRITERS = {
    "csv": lambda: write_to_bytes(FRAME.to_csv),
    "titled": lambda: b"Ward report\r\n\r\n" + write_to_bytes(FRAME.to_csv, lineterminator="\r\n"),
    "german": lambda: FRAME.to_csv(sep=";", decimal=",").encode("cp1252"),
    "utf-16": lambda: FRAME.to_csv(sep="\t").encode("utf-16"),
    "gzip": lambda: gzip.compress(write_to_bytes(FRAME.to_csv)),
    "lines": lambda: "\n".join(map(json.dumps, FRAME.to_dict("records"))).encode(),
    "parquet": lambda: write_to_bytes(FRAME.to_parquet),
}


@pytest.fixture(autouse=True)
def use_small_batches(monkeypatch):
    monkeypatch.setattr(streaming, "BLOCK_CHARACTERS", 1_000)
    monkeypatch.setattr(columnar, "_MAX_STREAM_BATCH_ROWS", 32)
    monkeypatch.setattr(binding, "_BATCH_CELLS", 200)


@pytest.fixture
def bind_stream(tmp_path):
    def bind(data, schema=SCHEMA, limits=Limits(max_records=9, max_predict_bytes=9), **rules):  # noqa: B008
        path, binder = tmp_path / "queries", Binder(schema)
        path.write_bytes(data)
        tables, progress = zip(
            *read_batches(path, limits.queries, expected=binder.names), strict=True
        )
        assert list(progress) == sorted(progress)
        assert progress[-1] == 1
        return list(binder.bind_batches(tables, QueryRules(**rules)))

    return bind


@pytest.mark.parametrize("writer", WRITERS)
def test_batches_equal_whole_file(bind_stream, writer):
    data = WRITERS[writer]()
    whole, batches = bind_queries(SCHEMA, data, keep=["note"]), bind_stream(data, keep=["note"])
    assert len(batches) > 5
    np.testing.assert_array_equal(np.concatenate([batch.values for batch in batches]), whole.values)
    kept = [cell for batch in batches for cell in to_list(batch.kept["note"])]
    assert kept == to_list(whole.kept["note"])
    assert len(whole.notices) > 1
    assert set(batches[-1].notices) == set(whole.notices)


def test_xlsx_is_read_whole_within_limits(bind_stream):
    data = write_to_bytes(FRAME.to_excel, index=False)
    assert sum(map(len, bind_stream(data, limits=Limits()))) == 300
    with pytest.raises(InputError, match="The limit is"):
        bind_stream(data)


@pytest.mark.parametrize("data", [b"age,dose\n", write_to_bytes(FRAME[:0].to_parquet)])
def test_file_without_records_yields_one_empty_batch(bind_stream, data):
    assert [*map(len, bind_stream(data))] == [0]


@pytest.mark.parametrize(
    ("header", "line", "bad_line", "message"),
    [
        ("age,dose\n\n", "41,2\n", "old,2\n", "In line 903, 'old'"),
        ("age,city\n", '41,"a\nb"\n', "old,c\n", "In line 1802, 'old'"),
        ("age,dose\n", "41,2\n", "41,2,3\n", "line 902 has 3 fields"),
        ("", '{"age": 41}\n', '{"age": "old"}\n', "In line 901, 'old'"),
        ("", '{"age": 41}\n', '{"age": \n', "Line 901"),
    ],
)
def test_late_error_has_absolute_row_and_line(bind_stream, header, line, bad_line, message):
    data = (header + line * 900 + bad_line + line * 300).encode()
    for bind in (bind_stream, lambda data: bind_queries(SCHEMA, data)):
        with pytest.raises(InputError, match=message) as exc_info:
            bind(data)
        assert exc_info.value.cells[0].row == 900


def test_decimal_mark_applies_to_all_batches(bind_stream):
    data = b"age;dose;income\n" + b"1,5;2,5;0.5\n" * 300 + b"1,5;1.234;1.234\n" * 600
    assert bind_stream(data)[-1].values[-1, :3].tolist() == [1.5, 1234, 1.234]


def test_late_date_determines_day_order(bind_stream):
    schema = make_dataset("seen,y\n2024-01-01,0\n2024-12-01,1\n", numeric=["seen"]).schema
    batches = bind_stream(b"seen,y\n" + b"03/02/2024,0\n" * 500 + b"13/02/2024,0\n", schema)
    assert schema.features[0].decode(batches[0].values[0, 0]) == "2024-02-03"


def test_totals_row_and_truncated_gzip_are_rejected(bind_stream):
    data = b"age,dose\n" + b"41,2\n" * 900
    with pytest.raises(InputError, match="row of totals"):
        bind_stream(data + b"Total,1800\n")
    with pytest.raises(InputError, match="truncated"):
        bind_stream(gzip.compress(data)[:-6])
