"""What Parquet, Feather and pandas' JSON know beyond their cells: types, order and the index."""

import io
from datetime import date, time
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from gapfield.app.formats import columnar, replies
from gapfield.app.formats.replies import serialize_predictions
from gapfield.app.formats.streaming import read_batches
from gapfield.core.errors import InputError, LimitError
from gapfield.core.estimator.frames import read_frame
from gapfield.core.model.fitted_model import Model
from gapfield.core.model.fitting import prepare_fit
from gapfield.core.options import QueryRules, TableRules
from gapfield.core.table.arrow import from_arrow
from gapfield.core.table.binding import Binder
from gapfield.core.table.limits import Limits
from gapfield.core.table.raw_table import count_text_bytes, to_list
from gapfield.core.table.training import revise_dataset
from tests.tables import (
    LIMITS,
    bind_queries,
    get_column_kinds,
    get_feature_values,
    get_warning_codes,
    make_dataset,
    make_raw_table,
    write_to_bytes,
)

FRAME = pd.DataFrame({"x": [0.5, 1.5, 2.5, 3.5], "y": [0, 1, 0, 1]})
SCHEMA = make_dataset(FRAME.to_dict("records")).schema
LEVELS = ("low", "mid", "high")


def write_parquet(columns, **options):
    return write_to_bytes(lambda buffer: pq.write_table(pa.table(columns), buffer, **options))


def test_kept_columns_have_their_types_in_parquet():
    kept = pd.DataFrame(
        {
            "month": pd.period_range("2020-01", periods=4, freq="M"),
            "day": [date(2023, 1, day) for day in range(1, 5)],
            "price": [Decimal("0.50"), Decimal("1.25"), None, Decimal("3.00")],
            "seen": pd.date_range("2024-01-01 08:00", periods=4, tz="Europe/Zurich"),
            "opens": [time(hour) for hour in range(4)],
            "wait": pd.to_timedelta([1, 2, 3, 4], unit="ms"),
            "digest": [b"\xff", b"a", b"b", None],
            "band": pd.Categorical(["low", "high", "low", None], LEVELS, ordered=True),
            "ratio": pd.array([0.1, 0.2, 0.3, 0.4], "float32").to_numpy(),
            "name": list("abcd"),
        }
    )
    model = prepare_fit(FRAME.to_dict("records"), TableRules("y"), LIMITS, method="fwpd").run()
    table = make_raw_table(write_to_bytes(kept.assign(x=1.0).to_parquet))
    batch = model.predict(model.bind_queries(table, QueryRules(keep=list(kept)), LIMITS))
    reply = pd.read_parquet(io.BytesIO(serialize_predictions(batch, "parquet")))
    pd.testing.assert_frame_equal(reply[list(kept)], kept)
    assert b'"month":"2020-01-01"' in serialize_predictions(batch, "json")


@pytest.mark.parametrize(
    "frequency", ["M", "2M", "Q", "Q-MAR", "Y", "Y-JUN", "W", "W-WED", "D", "h", "min", "s"]
)
def test_period_is_the_date_of_its_start(frequency):
    periods = pd.Series([*pd.period_range("1968-05-17", periods=3, freq=frequency), None])
    storage = pa.array(periods).storage
    metadata = {
        "ARROW:extension:name": "pandas.period",
        "ARROW:extension:metadata": pa.array(periods).type.__arrow_ext_serialize__(),
    }
    unregistered = pa.table([storage], pa.schema([pa.field("x", pa.int64(), metadata=metadata)]))
    for table in (pa.table({"x": periods}), unregistered):
        starts = pd.to_datetime(to_list(from_arrow(table).columns["x"]))
        assert starts.tolist() == periods.dt.start_time.tolist()
        sink = io.BytesIO()
        replies.write_parquet([pa.table(from_arrow(table).originals)], sink)
        pd.testing.assert_series_equal(pd.read_parquet(sink)["x"], periods, check_names=False)


def test_kept_column_must_be_in_parquet_file():
    with pytest.raises(InputError, match="'keep' names 'visit'"):
        bind_queries(SCHEMA, write_to_bytes(FRAME.to_parquet), keep=["visit"])


def test_cell_that_is_not_utf8_leaves_the_others_readable():
    cells = [b"Bern", "Zürich".encode("latin-1"), "Genève".encode()]
    table = read_frame(pd.DataFrame({"x": cells, "mixed": [b"Bern", 1, 2]})).to_table()
    assert to_list(table.columns["x"]) == ["Bern", "Z\\xfcrich", "Genève"]
    assert table.columns["mixed"][0] == "Bern"


def build_ordered_sources():
    cells, labels = ["mid", "high", "low"] * 4, [0, 1] * 6
    frame = pd.DataFrame({"x": pd.Categorical(cells, [*LEVELS, "top"], ordered=True), "y": labels})
    polars_frame = pl.DataFrame({"x": pl.Series(cells, dtype=pl.Enum(LEVELS)), "y": labels})
    return [
        *(read_frame(X).to_table() for X in (frame, polars_frame, pa.table(frame))),
        *map(write_to_bytes, (frame.to_parquet, frame.to_feather)),
        *map(write_to_bytes, (polars_frame.write_parquet, polars_frame.write_ipc)),
        write_to_bytes(frame.to_parquet, row_group_size=2),
    ]


def test_ordered_categories_keep_their_order():
    datasets = [*map(make_dataset, build_ordered_sources())]
    assert {dataset.schema.features[0].categories for dataset in datasets} == {LEVELS}
    assert len({dataset.version for dataset in datasets}) == 1
    numbers = pd.DataFrame({"x": pd.Categorical([5, 10, 1] * 4, ordered=True), "y": [0, 1] * 6})
    assert make_dataset(write_to_bytes(numbers.to_parquet)).schema.features[0].levels


@pytest.mark.parametrize("method", ["efc", "fwpd"])
def test_method_sees_ordered_categories_as_their_ranks(method):
    ranks = np.random.default_rng(0).integers(0, 3, 60)
    labels = (ranks + np.arange(60) % 3 > 2) * 1
    memberships = []
    for cells in (ranks, pd.Categorical.from_codes(ranks, LEVELS, ordered=True)):
        table = read_frame(pd.DataFrame({"x": cells, "y": labels})).to_table()
        model = prepare_fit(table, TableRules("y"), LIMITS, method=method).run()
        restored = Model.from_file(model.to_file())
        queries = restored.bind_queries(table, QueryRules(), LIMITS)
        memberships.append(restored.predict_memberships(queries))
    assert (model.card.features[0].kind, model.card.features[0].categories) == (
        "categorical",
        [*LEVELS],
    )
    np.testing.assert_allclose(*memberships, atol=1e-6)


def test_appended_category_needs_a_position_in_the_order():
    dataset = make_dataset(build_ordered_sources()[0])

    def append_category(category):
        return revise_dataset(dataset, make_raw_table([{"x": category}]), (), TableRules(), LIMITS)

    assert append_category("top").schema.features[0].categories == (*LEVELS, "top")
    unordered = append_category("other")
    assert unordered.schema.features[0].levels == ()
    assert "unordered_categories" in get_warning_codes(unordered)


@pytest.mark.parametrize("index", [pd.RangeIndex(100, 108, 2), pd.Index([7, 3, 9, 1]), [*"abcd"]])
@pytest.mark.parametrize("orient", ["parquet", "columns", "index", "split", "table"])
def test_pandas_index_can_be_kept_or_be_the_key(index, orient):
    frame = FRAME.set_axis(index)
    data = write_to_bytes(frame.to_parquet) if orient == "parquet" else frame.to_json(orient=orient)
    kept = bind_queries(SCHEMA, data, keep=["Unnamed: 0"]).kept
    assert to_list(kept["Unnamed: 0"]) == list(index)
    assert sorted(make_dataset(data, key="Unnamed: 0").keys) == sorted(map(str, index))


def test_named_range_index_is_a_column_in_every_batch(tmp_path, monkeypatch):
    monkeypatch.setattr(columnar, "_MAX_STREAM_BATCH_ROWS", 3)
    path = tmp_path / "queries.parquet"
    FRAME.set_axis(pd.RangeIndex(100, 104, name="customer_id")).to_parquet(path)
    tables = (table for table, _ in read_batches(path, LIMITS.queries))
    batches = Binder(SCHEMA).bind_batches(tables, QueryRules(keep=["customer_id"]))
    assert [to_list(batch.kept["customer_id"]) for batch in batches] == [[100, 101, 102], [103]]
    assert len(bind_queries(SCHEMA, path.read_bytes())) == 4
    assert get_column_kinds(make_dataset(path.read_bytes()))["customer_id"] == "identifier"


def test_128_bit_integers_are_read_from_frame_and_named_in_file():
    frame = pl.DataFrame({"x": pl.Series([1, -2, None, 4], dtype=pl.Int128), "y": [0, 1, 0, 1]})
    assert get_feature_values(make_dataset(read_frame(frame).to_table()), "x") == [-2, 1, 4]
    for write in (frame.write_parquet, frame.write_ipc):
        with pytest.raises(InputError, match=r"128-bit integers.*Cast it"):
            make_raw_table(write_to_bytes(write))


def test_struct_does_not_hide_column_with_dotted_name():
    data = write_parquet({"a": [{"b": 1}, {"b": 2}], "a.b": [3.5, 4.5], "y": [0, 1]})
    assert get_feature_values(make_dataset(data, ignore=["a"]), "a.b") == [3.5, 4.5]


@pytest.mark.parametrize(
    ("data", "advice"),
    [
        *((write_to_bytes(FRAME.to_stata, version=v), "Stata.*read_stata") for v in (114, 118)),
        (b"$FL2@(#) IBM SPSS STATISTICS" + bytes(200), "SPSS.*read_spss"),
        (bytes(12) + b"\xc2\xea\x81\x60" + bytes(200), "SAS.*read_sas"),
        (b"HEADER RECORD*******LIBRARY HEADER RECORD!!!!!!!", "SAS.*read_sas"),
    ],
    ids=["stata-114", "stata-118", "spss", "sas", "sas-transport"],
)
def test_statistics_file_is_named_with_its_loader(data, advice):
    with pytest.raises(InputError, match=advice):
        make_raw_table(data)


def repeat_text(length, row_count):
    return pa.DictionaryArray.from_arrays([0] * row_count, ["w" * length])


@pytest.mark.parametrize("store_schema", [True, False])
def test_repeated_long_text_counts_toward_byte_limit(store_schema):
    bounds, columns = Limits(max_predict_bytes=10**6).queries, {"note": repeat_text(20_000, 100)}
    feather = write_to_bytes(pa.table(columns).to_pandas().to_feather)
    for data in (write_parquet(columns, store_schema=store_schema), feather):
        with pytest.raises(LimitError, match="bytes in a table to predict"):
            make_raw_table(data, bounds)


@pytest.mark.parametrize(("name", "length"), [("note", 60), ("n" * 60, 1)])
def test_kept_columns_count_toward_byte_limit(name, length):
    bounds = Limits(max_predict_bytes=10**5).queries
    table = make_raw_table(write_parquet({name: repeat_text(length, 2_000)}), bounds)
    Binder(SCHEMA).bind_table(table, QueryRules(unknown_fields="ignore"), bounds)
    with pytest.raises(LimitError, match="bytes in a table to predict"):
        Binder(SCHEMA).bind_table(table, QueryRules(keep=[name]), bounds)


def test_streamed_batches_bound_their_expansion(tmp_path, monkeypatch):
    monkeypatch.setattr(columnar, "_MAX_STREAM_BATCH_BYTES", 10**5)
    path = tmp_path / "queries.parquet"
    path.write_bytes(write_parquet({"note": repeat_text(20_000, 50)}, store_schema=False))
    sizes = [count_text_bytes(t.columns["note"]) for t, _ in read_batches(path, LIMITS.queries)]
    assert (sum(sizes), max(sizes) <= 10**5) == (10**6, True)
