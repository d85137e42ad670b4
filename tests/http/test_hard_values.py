"""End-to-end tests of edge-case values in training tables and queries."""

import json

import numpy as np
import pytest

from tests.api_helpers import (
    assert_problem,
    fit_records,
    get_labels,
    get_membership_matrix,
    get_warnings_by_code,
    make_patients,
    parametrize_methods,
    post_fit,
    post_predict,
    request_predictions,
)

pytestmark = parametrize_methods
ROWS = make_patients(700)
ILL_RECORD, WELL_RECORD = {"age": 68, "chol": 265}, {"age": 37, "chol": 185}


@pytest.fixture
def fit_model(client, method):
    return lambda records, **fields: fit_records(client, records, method=method, **fields)


@pytest.fixture
def predict_records(client):
    return lambda card, *records: request_predictions(client, card, list(records))


def test_rows_without_shared_features_rank_last(fit_model, predict_records):
    rows = [row | {"chol" if index % 4 < 2 else "age": None} for index, row in enumerate(ROWS)]
    assert get_labels(predict_records(fit_model(rows), {"age": 68}, {"chol": 185})) == [
        "ill",
        "well",
    ]


def test_empty_record_gets_class_priors(fit_model, predict_records):
    reply = predict_records(fit_model(ROWS + ROWS[::2] + ROWS[::2]), {}, {"age": None})
    assert get_membership_matrix(reply).tolist() == [pytest.approx([0.25, 0.75], abs=1e-15)] * 2
    assert reply["predictions"][0]["observed"] == 0
    assert get_warnings_by_code(reply)["nothing_observed"]["rows"] == [0, 1]


def test_empty_and_constant_columns_are_ignored_but_accepted(fit_model, predict_records):
    card = fit_model([row | {"empty": None, "same": 3} for row in ROWS])
    assert {column["name"] for column in card["ignored"]} == {"empty", "same"}
    expected = predict_records(card, ILL_RECORD)
    assert predict_records(card, ILL_RECORD | {"empty": 1, "same": 9}) == expected


def test_missing_query_feature_is_not_imputed(fit_model, predict_records):
    # Imputing 0 or the mean of `chol` would predict the class `odd`.
    rows = [row | {"chol": row["chol"] - 225} for row in ROWS]
    central_rows = [
        {"age": 10 + index / 9, "chol": index / 9, "outcome": "odd"} for index in range(-9, 9)
    ]
    reply = predict_records(fit_model(rows + central_rows), {"age": 68}, {"age": 37})
    assert get_labels(reply) == ["ill", "well"]


def test_singleton_and_incomplete_classes_are_retained(fit_model, predict_records):
    singleton_rows = [{"age": 5.5, "chol": 500, "sex": "f", "outcome": "singleton"}]
    incomplete_rows = [
        {"age": 110 + index / 2, "chol": None, "outcome": "empty_chol"} for index in range(12)
    ]
    card = fit_model(ROWS + singleton_rows + incomplete_rows)
    reply = predict_records(card, {"age": 113}, singleton_rows[0], ILL_RECORD)
    assert card["classes"] == ["empty_chol", "ill", "singleton", "well"]
    assert get_labels(reply)[0] == "empty_chol"
    assert get_membership_matrix(reply)[1, 2] > get_membership_matrix(reply)[2, 2]


def test_identical_classes_get_equal_memberships(fit_model, predict_records):
    duplicated_rows = [row | {"outcome": outcome} for row in ROWS for outcome in ("ill", "well")]
    reply = predict_records(fit_model(duplicated_rows), ROWS[0], ILL_RECORD)
    assert get_membership_matrix(reply) == pytest.approx(0.5, abs=0.01)


@pytest.mark.parametrize(("scale", "offset"), [(1e298, 0), (1e-300, 0), (1e-2, 1.7e12)])
def test_extreme_magnitudes_retain_precision(fit_model, predict_records, scale, offset):
    rows = [{"age": row["age"] * scale + offset, "outcome": row["outcome"]} for row in ROWS]
    card = fit_model(rows)
    reply = predict_records(card, {"age": 68 * scale + offset}, {"age": 37 * scale + offset})
    assert get_labels(reply) == ["ill", "well"]


def test_extreme_outlier_does_not_change_labels(fit_model, predict_records):
    card = fit_model([*ROWS, {"age": 1e300, "chol": -1e300, "outcome": "ill"}])
    assert get_labels(predict_records(card, ILL_RECORD, WELL_RECORD)) == ["ill", "well"]


def test_out_of_range_query_returns_warning(fit_model, predict_records):
    reply = predict_records(fit_model(ROWS), {"age": 1.7e308}, {"age": -1e9, "chol": 200})
    assert get_warnings_by_code(reply)["out_of_range"]["rows"] == [0, 1]


@pytest.mark.parametrize("cell", ["Infinity", "-1e999", '{"a": 1}', "[1]", '"old"'])
def test_bad_cell_error_has_row_and_field(client, fit_model, method, cell):
    records = json.dumps([*ROWS[:3], ROWS[3] | {"age": "@"}, *ROWS[4:]]).replace('"@"', cell)
    body = f'{{"records": {records}}}'
    for path in (
        f"/models?target=outcome&method={method}",
        f"/models/{fit_model(ROWS)['id']}/predict",
    ):
        (error,) = assert_problem(client.post(path, content=body))["errors"]
        assert (error["row"], error["field"]) == (3, "age")


@pytest.mark.parametrize(
    "pair", [(1, 0), (True, False), ("001", "01"), (2**53 + 1, 2**53), (0.5, 2)], ids=str
)
def test_label_types_round_trip(fit_model, predict_records, pair):
    rows = [row | {"outcome": pair[row["outcome"] == "well"]} for row in ROWS]
    reply = predict_records(fit_model(rows), ILL_RECORD, WELL_RECORD)
    assert json.dumps(get_labels(reply)) == json.dumps(pair)


def test_equal_int_and_float_labels_are_one_class(fit_model):
    rows = [row | {"outcome": [0, 1, 0.0, 1.0][index % 4]} for index, row in enumerate(ROWS)]
    assert fit_model(rows)["classes"] == [0, 1]


@pytest.mark.parametrize(
    ("get_label", "message"),
    [
        (lambda row: "ill", "one class"),
        (lambda row: None, "label"),
        (lambda row: row["age"] * 1.01, "measurement"),
    ],
)
def test_invalid_target_is_rejected(client, method, get_label, message):
    rows = [row | {"outcome": get_label(row)} for row in ROWS]
    assert message in assert_problem(post_fit(client, rows, method=method))["detail"]


def test_query_cells_are_coerced_to_feature_types(fit_model, predict_records):
    rows = [row | {"ward": str(7 + index % 2)} for index, row in enumerate(ROWS)]
    card = fit_model(rows, categorical=["ward"])
    expected = predict_records(card, {"age": 41, "ward": "7"})
    assert predict_records(card, {"age": "41", "ward": 7}) == expected


def test_batch_equals_individual_predictions(fit_model, predict_records):
    card = fit_model(ROWS)
    batch = [{"age": None, "sex": None}, {"age": 55}, {"sex": "f", "age": 52.5}]
    individual_predictions = [predict_records(card, record)["predictions"][0] for record in batch]
    assert predict_records(card, *batch)["predictions"] == individual_predictions


def test_empty_batch_returns_no_predictions(client, fit_model):
    card = fit_model(ROWS)
    for operation in ("predict", "explain"):
        assert post_predict(client, card, [], operation).json()["predictions"] == []


def test_identifiers_are_ignored_but_text_and_dates_are_features(fit_model):
    order = np.random.default_rng(0).permutation(len(ROWS)).tolist()
    extra_fields = [
        {
            "patient_id": f"p{index}",
            "v": 1000 + index,
            "story": f"came in {index} times and was sent home again",
            "seen": f"2024-{1 + index % 12:02}-{1 + index % 28:02}",
        }
        for index in order
    ]
    rows = [row | fields for row, fields in zip(ROWS, extra_fields, strict=True)]
    assert {column["name"] for column in fit_model(rows)["ignored"]} == {"patient_id", "v"}
    declared_card = fit_model(rows, numeric=["v", "seen"], categorical=["patient_id"])
    assert declared_card["ignored"] == []


@pytest.mark.parametrize("cells", [("yes", "no"), (None, "varies")])
def test_leaking_column_is_retained_with_warning(fit_model, cells):
    rows = [row | {"billed": cells[index % 2]} for index, row in enumerate(ROWS)]
    rows = [row | {"billed": row["age"] % 7} if row["billed"] == "varies" else row for row in rows]
    card = fit_model(rows)
    assert "billed" in [feature["name"] for feature in card["features"]]
    assert ("possible_leak", "billed") in [
        (warning["code"], warning.get("field")) for warning in card["warnings"]
    ]


def test_two_row_table_can_be_fitted(fit_model, predict_records):
    predict_records(fit_model(ROWS[:2]), ILL_RECORD, WELL_RECORD)
