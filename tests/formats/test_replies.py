import csv
import io
from types import SimpleNamespace

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from gapfield.app.formats.replies import (
    _to_arrow,
    build_prediction_table,
    serialize_prediction_list,
    write_csv,
    write_parquet,
)
from gapfield.core.errors import InputError
from gapfield.core.model.fitted_model import PredictionBatch
from gapfield.core.model.fitting import prepare_fit
from gapfield.core.model.predictions import build_predictions
from gapfield.core.options import QueryRules, TableRules
from gapfield.core.table.limits import Limits
from tests.api_helpers import make_patients
from tests.tables import bind_queries, make_dataset


def write_batches(write, *batches):
    tables = [
        pa.table({name: _to_arrow(cells) for name, cells in batch.items()}) for batch in batches
    ]
    write(tables, sink := io.BytesIO())
    return sink.getvalue()


def round_trip_csv(*batches):
    return list(csv.reader(io.StringIO(write_batches(write_csv, *batches).decode(), newline="")))


def round_trip_parquet(*batches):
    return pq.read_table(pa.BufferReader(write_batches(write_parquet, *batches)))


def test_prediction_table_has_one_row_per_record():
    schema = make_dataset({"x": [1.5, 2.5], "y": [7, 8]}).schema
    queries = bind_queries(schema, [{"x": 2, "label": "mine"}], keep=["label"])
    memberships, plausible = np.array([[0.25, 0.75]]), np.array([[False, True]])
    batch = PredictionBatch(
        SimpleNamespace(schema=schema), queries, memberships, (), plausible, np.array([0])
    )
    columns = build_prediction_table(batch).to_pydict()
    expected = {
        "kept_label": "mine",
        "label": 8,
        "membership_7": 0.25,
        "membership_8": 0.75,
        "observed": 1,
        "plausible": "[8]",
        "decision": 7,
    }
    assert round_trip_parquet(columns).to_pylist() == [expected]
    assert round_trip_csv(columns) == [list(expected), [str(cell) for cell in expected.values()]]


@pytest.mark.parametrize("text", ["=1+1", "+A1", "-1+2", "@SUM(A1)", " =1", "\xa0=1", "\t1"])
def test_csv_escapes_formulas(text):
    assert round_trip_csv({text: [text]}) == [[f"'{text}"]] * 2


@pytest.mark.parametrize("text", ["-", "+", "-1", "+2.5", "<script>", 'a,"b"\nc', "001"])
def test_csv_leaves_other_text_unchanged(text):
    assert round_trip_csv({"kept": [text]})[1] == [text]


def test_mixed_types_and_big_integers_become_strings():
    rows = round_trip_csv({"mixed": [1, "a", True], "huge": [2**64 - 1, None, 1]})
    assert rows[1:] == [["1", str(2**64 - 1)], ["a", ""], ["true", "1"]]


def test_csv_batches_share_one_header():
    assert round_trip_csv({"a": [1]}, {"a": ["x"]}) == [["a"], ["1"], ["x"]]


@pytest.mark.parametrize(
    ("batches", "expected_type", "cells"),
    [
        ([[None], [1], [None]], pa.int64(), [None, 1, None]),
        ([[1], [2.5], [3]], pa.float64(), [1, 2.5, 3]),
        ([[None], [1], [2.5], ["a"], [True]], pa.string(), [None, "1", "2.5", "a", "true"]),
        ([[None], [None]], pa.string(), [None, None]),
    ],
)
def test_parquet_promotes_types_across_batches(batches, expected_type, cells):
    column = round_trip_parquet(*({"a": batch} for batch in batches))["a"]
    assert (column.type, column.to_pylist()) == (expected_type, cells)


def test_parquet_rejects_inexact_integer_promotion():
    with pytest.raises(InputError, match="Write CSV"):
        round_trip_parquet({"a": [2**60 + 1]}, {"a": [0.5]})


@pytest.mark.parametrize("classes", [[True, False], [1, 2.5, 30], ['a,"b"', "é\\", "%s]", "d"]])
def test_kernel_output_equals_orjson_output(classes):
    rows = [
        row | {"outcome": classes[index % len(classes)]}
        for index, row in enumerate(make_patients())
    ]
    model = prepare_fit(rows, TableRules(target="outcome"), Limits(), method="fwpd").run()
    queries = [row | {"outcome": None} for row in make_patients(1, row_count=300, missing_rate=0.4)]
    batch = model.predict(model.bind_queries(queries, QueryRules(), Limits()))
    batch.memberships[0, :2] = 1e-300, 1.0
    assert serialize_prediction_list(batch) == orjson.dumps(build_predictions(batch))
