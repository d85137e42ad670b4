"""Column labels, literal classes, groups and sparse input, as scikit-learn's tools supply them."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import sklearn
from numpy.testing import assert_array_equal
from sklearn.calibration import CalibratedClassifierCV
from sklearn.model_selection import GroupKFold, LeaveOneGroupOut, cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

from gapfield import GapfieldWarning, load
from tests.python.helpers import build_classifier, generate_data, get_feature_kinds

pytestmark = pytest.mark.filterwarnings("ignore::gapfield.GapfieldWarning")

COLUMN_LABELS = {
    "years": [2019, 2020, 2021, 2022],
    "tuples": pd.MultiIndex.from_product([["left", "right"], [1, 2]]),
    "dates": pd.date_range("2024-01-01", periods=4),
    "floats": [0.5, 1.0, 1.5, 2.0],
    "from 0": [0, 1, 2, 3],
    "from 1": [1, 2, 3, 4],
    "permuted": [2, 0, 3, 1],
}


def generate_frame(columns=tuple("abcd")):
    """The columns' ranges differ, so that a wrong binding changes the predictions."""
    X, y = generate_data()
    X += 8 * y[:, None] + 100 * np.arange(4)
    return pd.DataFrame(X, columns=columns), y


@pytest.mark.parametrize("labels", COLUMN_LABELS.values(), ids=COLUMN_LABELS)
def test_columns_bind_by_label(labels, tmp_path):
    X, y = generate_frame(labels)
    model = build_classifier().fit(X, y)
    model.save(tmp_path / "model")
    expected = model.predict_proba(X)
    for estimator in (model, load(tmp_path / "model")):
        for queries in (X.iloc[:, ::-1], X.sort_index(axis=1), X.to_numpy()):
            assert_array_equal(estimator.predict_proba(queries), expected)
        assert_array_equal(estimator.predict_proba(X.iloc[:, ::-1].to_dict("records")), expected)


def test_unknown_column_label_is_refused():
    X, y = generate_frame(COLUMN_LABELS["years"])
    with pytest.raises(ValueError, match="does not know '2023'"):
        build_classifier().fit(X, y).predict(X.rename(columns={2019: 2023}))


@pytest.mark.parametrize(
    ("labels", "ignore", "expected"),
    [
        ("years", [2020, 0], ["2021", "2022"]),
        ("years", np.array([2020]), ["2019", "2021", "2022"]),
        ("tuples", [("left", 1), ("right", 2)], ["('left', '2')", "('right', '1')"]),
        ("tuples", ("left", 1), ["('left', '2')", "('right', '1')", "('right', '2')"]),
        ("from 1", [1, "4"], ["1", "3"]),
    ],
)
def test_parameters_take_labels_and_indices(labels, ignore, expected):
    model = build_classifier(ignore=ignore).fit(*generate_frame(COLUMN_LABELS[labels]))
    assert list(get_feature_kinds(model)) == expected


def test_integer_is_index_if_any_label_could_be_one():
    with pytest.raises(ValueError, match=r"index in \[0, 4\), got 4. .*'4'"):
        build_classifier(ignore=[4]).fit(*generate_frame(COLUMN_LABELS["from 1"]))


def test_target_with_tuple_label_is_not_feature():
    X, y = generate_frame(COLUMN_LABELS["tuples"])
    X["right", 2] = y
    assert len(get_feature_kinds(build_classifier().fit(X, X["right", 2]))) == 3


@pytest.mark.parametrize(
    "classes",
    [
        ["B", "b", "c"],
        ["b", "b ", " b"],
        ["1", "1.0", "01"],
        ["", "?", "NA"],
        ["True", "true", "false"],
        ["caf\xe9", "cafe\u0301", "nan"],
        [0, -999, 1],
    ],
    ids=ascii,
)
def test_label_vector_is_literal(classes, tmp_path):
    X, codes = generate_frame()
    y = np.array(classes)[codes]
    model = build_classifier(missing_values=[0, "?"]).fit(X, y)
    model.save(tmp_path / "model")
    for estimator in (model, load(tmp_path / "model")):
        assert estimator.classes_.tolist() == sorted(classes)
        assert estimator.predict(X).tolist() == y.tolist()
        assert estimator.score(X, y) == estimator.evaluate(X, y)["accuracy"] == 1
        assert estimator.score(X, np.roll(y, 1)) == 0
        for label in classes:
            costs = dict.fromkeys(classes, 0) | {label: 1}
            assert set(estimator.decide(X[y == label], costs)) == {label}


def test_calibration_keeps_classes_that_differ_in_case():
    X, codes = generate_frame()
    y = np.array(["B", "b", "c"])[codes]
    assert CalibratedClassifierCV(build_classifier(), cv=2).fit(X, y).score(X, y) == 1


def test_integer_classes_are_not_measurements():
    X, _ = generate_data(120)
    ages = pd.Series(np.arange(120) % 30 + 20, name="age")
    assert len(build_classifier().fit(X, ages).classes_) == 30
    for y in (X[:, 0], np.arange(120) ** 2):
        with pytest.raises(ValueError, match="continuous"):
            build_classifier().fit(X, y)


def test_score_reads_named_target_by_table_rules():
    X, codes = generate_frame()
    X["grade"] = np.array(["a", "b", "c"], object)[codes]
    X.loc[:5, "grade"] = ["A", " b", "unknown", None, "unknown", "C"]
    model = build_classifier(missing_values=["unknown"]).fit(X, "grade")
    assert model.classes_.tolist() == ["a", "b", "c"]
    assert model.score(X, "grade") == model.score(X.drop(columns="grade"), X["grade"]) == 1


def test_score_skips_unlabeled_rows_and_counts_unknown_labels():
    X, y = generate_frame()
    model = build_classifier().fit(X, y)
    labels = [None, np.nan, 7, *y[3:6]]
    assert model.score(X[:6], labels) == 3 / 4
    assert model.score(X[:6], labels, sample_weight=[9, 9, 3, 1, 1, 1]) == 1 / 2
    with pytest.raises(ValueError, match="no labeled row"):
        model.score(X[:2], labels[:2])
    with pytest.raises(ValueError, match=r"does not know.*got 7"):
        model.evaluate(X[:6], labels)


def cross_validate_groups(model, X, y, splitter, groups):
    with sklearn.config_context(enable_metadata_routing=True):
        options = {"return_estimator": True, "error_score": "raise"}
        return cross_validate(model, X, y, cv=splitter, params={"groups": groups}, **options)


@pytest.mark.parametrize("rows_per_group", [3, 15])
def test_group_parameter_overrides_routed_groups(rows_per_group):
    X, y = generate_frame()
    X["patient"] = X.index // 3
    model, groups = build_classifier(group="patient"), X.index // rows_per_group
    for fitted in cross_validate_groups(model, X, y, GroupKFold(2), groups)["estimator"]:
        assert fitted.card_["validation"]["split"] == {"by": "group", "column": "patient"}
    assert model.fit(X, y, groups=X["patient"]).card_["group"] == "patient"


def test_split_by_rows_overrides_routed_groups():
    X, y = generate_frame()
    model = build_classifier(split="rows")
    for fitted in cross_validate_groups(model, X, y, GroupKFold(2), X.index // 3)["estimator"]:
        assert fitted.card_["validation"]["split"] == {"by": "rows"}


@pytest.mark.parametrize(
    "parameters", [{}, {"group": "site"}, {"group": "site", "categorical": ["site"]}]
)
def test_leave_one_of_two_groups_out(parameters):
    X, y = generate_frame()
    sites = np.where(X.index < 30, "north", "south")
    X = X.assign(site=sites) if parameters else X
    model = build_classifier(**parameters)
    with pytest.warns(GapfieldWarning, match="fewer than 2 subjects"):
        results = cross_validate_groups(model, X, y, LeaveOneGroupOut(), sites)
    assert results["test_score"].tolist() == [1, 1]
    assert list(get_feature_kinds(results["estimator"][0])) == [*"abcd"]


@pytest.mark.parametrize(
    "convert",
    [
        scipy.sparse.csr_matrix,
        scipy.sparse.coo_array,
        scipy.sparse.dok_array,
        lambda X: pd.DataFrame(X).astype(pd.SparseDtype(float, 0)),
    ],
)
def test_sparse_input_equals_dense(convert):
    X, y = generate_data()
    X[X < 0.5], X[5, 0] = 0, np.nan
    dense, sparse = build_classifier().fit(X, y), build_classifier().fit(convert(X), y)
    assert sparse.card_["id"] == dense.card_["id"]
    assert_array_equal(sparse.predict_proba(convert(X)), dense.predict_proba(X))


def test_one_hot_pipeline():
    y = np.arange(60) % 3
    X = np.column_stack([y, np.arange(60) % 20])
    assert make_pipeline(OneHotEncoder(), build_classifier()).fit(X, y).score(X, y) == 1


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ((2, 5_001), "5,000 columns.*got 2 x 5,001"),
        ((10**6, 101), "100,000,000 cells"),
        ((9,), "2D"),
    ],
)
def test_sparse_shape_is_limited(shape, message):
    with pytest.raises(ValueError, match=message):
        build_classifier().fit(scipy.sparse.coo_array(shape), [0, 1])
