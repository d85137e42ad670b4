"""The types of X and y that the estimator accepts, and its errors for others."""

import datetime
import warnings
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal

from gapfield import GapfieldClassifier, GapfieldWarning, load
from gapfield.core.estimator.frames import read_frame
from tests.python.helpers import build_classifier, generate_data, get_feature_kinds

pytestmark = pytest.mark.filterwarnings("ignore::gapfield.GapfieldWarning")

CONTAINERS = {
    "nullable pandas": lambda X: X.convert_dtypes(),
    "pandas on Arrow": lambda X: X.convert_dtypes(dtype_backend="pyarrow"),
    "objects": lambda X: X.astype(object),
    "categories": lambda X: X.astype({"site": "category", "oil": "category"}),
    "float32": lambda X: X.astype({"vibration": "float32", "pressure": "float32"}),
    "another order and index": lambda X: X[X.columns[::-1]].set_axis([7] * len(X)),
    "polars": pl.from_pandas,
    "polars categories": lambda X: pl.from_pandas(X).cast({"oil": pl.Categorical}),
    "Arrow": pa.Table.from_pandas,
    "Arrow batch": pa.RecordBatch.from_pandas,
    "records": lambda X: X.to_dict("records"),
    "columns": lambda X: X.to_dict("list"),
}


@pytest.mark.parametrize("container", CONTAINERS.values(), ids=CONTAINERS)
def test_containers_give_same_model_and_memberships(container, model, X, y):
    assert_array_equal(model.predict_proba(container(X)), model.predict_proba(X))
    assert (
        build_classifier().fit(container(X), y).card_["dataset_version"]
        == model.card_["dataset_version"]
    )


@pytest.mark.parametrize("convert", [pd.DataFrame.to_numpy, lambda X: X.to_numpy().tolist()])
def test_unnamed_columns_match_by_index(convert, model, X):
    assert_array_equal(model.predict_proba(convert(X)), model.predict_proba(X))


def test_masked_cells_are_missing():
    X, y = generate_data()
    model = build_classifier().fit(X, y)
    masked, with_nan = np.ma.masked_greater(X, 7), np.where(X > 7, np.nan, X)
    with warnings.catch_warnings(action="ignore"):
        assert_array_equal(model.predict_proba(masked), model.predict_proba(with_nan))


def test_mixed_type_column(model):
    mixed = pd.DataFrame(
        {"vibration": [np.float32(5.1), "5.1", Decimal("5.1"), pd.NA], "oil": "dark"}
    )
    with pytest.warns(GapfieldWarning, match="lacks 'site'"):
        memberships = model.predict_proba(mixed)
    records = [{"vibration": cell, "oil": "dark"} for cell in (5.1, 5.1, 5.1, None)]
    assert_array_equal(memberships, model.predict_proba(records))


def test_empty_input_returns_empty_output(model, X):
    assert model.predict_proba(X[:0]).shape == model.predict_proba([]).shape == (0, 3)
    assert model.predict(X[:0]).shape == (0,)


def test_every_array_column_is_feature():
    X, y = generate_data()
    rows = np.arange(len(y))
    dates = [f"2024-03-{row % 28 + 1:02}" for row in rows]
    array = np.array([X[:, 0], rows, [f"P{row}" for row in rows], dates], object).T
    kinds = ["numeric", "numeric", "categorical", "datetime"]
    assert get_feature_kinds(build_classifier().fit(array, y)) == {
        f"x{index}": kind for index, kind in enumerate(kinds)
    }
    assert (
        get_feature_kinds(build_classifier(categorical=[1], ignore=[2, 3]).fit(array, y))["x1"]
        == "categorical"
    )


def test_loaded_array_model_keeps_width(tmp_path):
    X, y = generate_data()
    X = np.column_stack([np.ones(len(X)), X, X**2, -X])
    model = build_classifier().fit(X, y)
    model.save(tmp_path / "model")
    assert_array_equal(load(tmp_path / "model").predict_proba(X), model.predict_proba(X))


@pytest.mark.parametrize(
    "classes",
    [
        np.array([30, 10, 200], np.uint8),
        np.array([2.0, -1.0, 0.0], np.float32),
        np.array(["b", "10", "9"]),
        np.array(["a", "A", "NA"], object),
        np.array([True, False, True]),
        np.array(["2024-02-01", "2023-01-01", "2025-01-01"], "datetime64[D]"),
    ],
    ids=lambda classes: str(classes.dtype),
)
def test_labels_keep_dtype_and_sort_order(classes):
    X, codes = generate_data()
    y = classes[codes]
    model = build_classifier().fit(X, y)
    assert_array_equal(model.classes_, np.unique(y), strict=True)
    assert_array_equal(model.predict(X), y, strict=True)
    assert_array_equal(model.decide(X, {classes[0]: 1.01}), y, strict=True)
    assert_array_equal(model.classes_[model.predict_proba(X).argmax(axis=1)], y)


@pytest.mark.parametrize(
    ("convert", "classes"),
    [
        (list, [0, 1, 2]),
        (lambda y: np.array(y, float), [0.0, 1.0, 2.0]),
        (lambda y: pd.Series(y, dtype="Int64"), [0, 1, 2]),
        (lambda y: pd.Series(y, dtype="Int64").astype("category"), [0, 1, 2]),
        (lambda y: pl.Series(y).cast(pl.String).cast(pl.Categorical), ["0", "1", "2"]),
        (lambda y: pa.chunked_array([y[:9], y[9:]]), [0, 1, 2]),
        (
            lambda y: [code if code is None else datetime.date(2020 + code, 1, 1) for code in y],
            None,
        ),
    ],
)
def test_missing_labels_mark_unlabeled_rows(convert, classes):
    X, y = generate_data()
    with pytest.warns(GapfieldWarning, match="5 of 60 rows have no"):
        model = build_classifier().fit(X, convert([None] * 5 + y[5:].tolist()))
    expected = classes or [datetime.date(2020 + code, 1, 1) for code in range(3)]
    assert repr(model.classes_.tolist()) == repr(expected)


def test_intervals_as_categories_and_classes():
    X, y = generate_data()
    bands = pd.cut(pd.Series(y), [-1, 0, 1, 2])
    model = build_classifier().fit(pd.DataFrame({"band": bands, "x": X[:, 0]}), bands)
    assert model.card_["features"][0]["categories"] == ["(-1, 0]", "(0, 1]", "(1, 2]"]
    assert model.predict(pd.DataFrame({"band": bands, "x": X[:, 0]})).tolist() == bands.tolist()


def test_boolean_sample_weight():
    X, y = generate_data()
    masked = build_classifier().fit(X, y, sample_weight=y < 2)
    assert set(masked.predict(X)) == {0, 1}


def test_target_column_in_frame_is_not_feature(model, X, y):
    encoded = y.map({"sound": 0, "worn": 1})
    for column in (y, encoded):
        for labels in (column, "condition"):
            assert get_feature_kinds(
                build_classifier().fit(X.assign(condition=column), labels)
            ) == get_feature_kinds(model)


def test_feature_may_be_named_target():
    X, y = generate_data()
    assert [*get_feature_kinds(build_classifier().fit(pd.DataFrame({"target": X[:, 0]}), y))] == [
        "target"
    ]


def test_input_is_not_modified():
    X, y = generate_data()
    X[0, 0], X[1, 1] = np.nan, -999
    before = X.copy()
    frame = pd.DataFrame(np.asfortranarray(X), columns=[*"abcd"], copy=False)
    with warnings.catch_warnings(action="ignore"):
        build_classifier(missing_values=[-999]).fit(frame, y).predict(frame)
    assert_array_equal(frame, before)


def test_warning_has_code_field_and_caller(model, table):
    with pytest.warns(GapfieldWarning) as caught:
        model.predict([{"site": "north"}, {"site": "moon", "oil": "dark"}])
    (warning,) = caught
    instance = warning.message
    assert (instance.code, instance.field, instance.rows) == ("unseen_category", "site", (1,))
    assert warning.filename == __file__
    with pytest.warns(GapfieldWarning, match="'pump_id' is not used"):
        build_classifier().fit(table, "condition")


@pytest.mark.parametrize(
    ("queries", "message"),
    [
        (np.ones((2, 5)), "X has 5 features, but GapfieldClassifier is expecting 6"),
        (np.ones((2, 7)), "X has 7 features"),
        (np.ones(6), "Expected 2D array"),
        (np.ones((2, 6, 1)), "dim 3"),
        ([[1] * 6, [1] * 5], "differ in length"),
        (np.ones((2, 6), complex), "Complex data"),
        ([{"vibration": np.inf}], "not a finite number"),
        ([{"vibration": "loud"}], "'loud' is not a number"),
        ([{"vibration": [1, 2]}], "not a single value"),
        ([{"vibration": object()}], "not a single value"),
        ([{"vibraton": 1}], "the closest is 'vibration'"),
        ({"vibration": 1}, "Put a record in a list"),
        (pd.DataFrame([[1, 2]], columns=["oil", "oil"]), "more than one column"),
        (pl.LazyFrame({"oil": ["dark"]}), "collect"),
        ("pumps.csv", "Expected 2D array"),
        (None, "Expected 2D array"),
    ],
)
def test_invalid_queries_raise(model, queries, message):
    with pytest.raises((ValueError, TypeError), match=message):
        model.predict(queries)


@pytest.mark.parametrize(
    ("parameters", "arguments", "message"),
    [
        ({"method": "svm"}, {}, "'method'.*got 'svm'"),
        ({"options": {"depth": 3}}, {}, "options.depth"),
        ({"bad_values": "skip"}, {}, "bad_values must be one of"),
        ({"ignore": [9]}, {}, "index in \\[0, 4\\), got 9"),
        ({"group": 0}, {"groups": range(60)}, "not both"),
        ({}, {"groups": [1, 2]}, "60 rows, but groups has 2"),
        ({}, {"sample_weight": [-1] * 60}, "weight"),
    ],
)
def test_invalid_parameters_raise(parameters, arguments, message):
    with pytest.raises(ValueError, match=message):
        GapfieldClassifier(**parameters).fit(*generate_data(), **arguments)


@pytest.mark.parametrize(
    "values",
    [
        ["b", None, "a"],
        [2, None, 1],
        [0.5, None, 1.5],
        [True, None, False],
        [None, None, None],
        [],
        pd.array(["b", None, "a"], object),
        pd.to_datetime(["2024-01-02", None, "2024-01-01"]),
        pd.to_datetime(["2024-01-02", None, "2024-01-01"]).tz_localize("Asia/Tokyo"),
        pd.to_timedelta([2, None, 1], "h"),
        pd.period_range("2024-01", periods=3, freq="M"),
    ],
)
def test_pandas_categorical_matches_arrow_conversion(values):
    frame = pd.DataFrame({"x": pd.Categorical(values)})[::-1]
    actual, expected = read_frame(frame).columns["x"], pa.array(frame["x"])
    assert actual.to_pylist() == expected.to_pylist()
    assert actual.dictionary.equals(expected.dictionary)
