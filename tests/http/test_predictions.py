import csv
import io
import json

import pyarrow.parquet as pq
import pytest

from gapfield.app.service.requests import EvaluateRequest, FitRequest, PredictRequest
from tests.api_helpers import (
    assert_problem,
    assert_success,
    fit_records,
    get_labels,
    get_membership_matrix,
    get_warnings_by_code,
    make_patients,
    parametrize_methods,
    post_predict,
    request_predictions,
    to_csv,
)


@pytest.fixture(scope="module")
def card(client):
    return fit_records(
        client, [row | {"bed": 1} for row in make_patients(200, row_count=200)], ignore=["bed"]
    )


def test_prediction_response_structure(client, card):
    result = request_predictions(
        client, card, [{"visit": "a17", "age": 70, "chol": None}], keep=["visit"]
    )
    (prediction,) = result.pop("predictions")
    assert result == {"model_id": card["id"], "warnings": []}
    assert [*prediction.pop("memberships")] == ["ill", "well"]
    assert prediction == {"label": "ill", "observed": 1, "kept": {"visit": "a17"}}


def test_null_absent_key_and_nan_are_equivalent(client, card):
    body = '{"records": [{"age": 50, "chol": null}, {"age": 50}, {"age": 50, "chol": NaN}]}'
    result = assert_success(client.post(f"/models/{card['id']}/predict", content=body))
    assert result["predictions"][1:] == result["predictions"][:2]


def test_misspelled_feature_returns_422(client, card):
    records = [{"age": 50, "bed": 3, "outcome": "ill"}, {"chool": 200}]
    (error,) = assert_problem(post_predict(client, card, records))["errors"]
    assert (error["row"], error["field"]) == (1, "chool")
    assert "'chol'" in error["message"]
    request_predictions(client, card, records, unknown_fields="ignore")


def test_bad_cells_are_listed_up_to_20_or_treated_as_missing(client, card):
    records = [{"age": "old", "chol": 300}] * 30
    assert len(assert_problem(post_predict(client, card, records))["errors"]) == 20
    result = request_predictions(client, card, records, bad_values="missing")
    assert (get_warnings_by_code(result)["bad_values"]["field"], get_labels(result)[0]) == (
        "age",
        "ill",
    )


def test_unseen_category_is_treated_as_missing(client, card):
    result = request_predictions(client, card, [{"age": 50}, {"age": 50, "sex": "x"}])
    assert result["predictions"][0] == result["predictions"][1]
    assert get_warnings_by_code(result)["unseen_category"]["rows"] == [1]


def test_coverage_adds_plausible_classes(client, card):
    result = request_predictions(client, card, [{"age": 75, "chol": 290}, {}], coverage=0.9)
    assert [sorted(prediction["plausible"]) for prediction in result["predictions"]] == [
        ["ill"],
        ["ill", "well"],
    ]
    assert_problem(post_predict(client, card, [{}], coverage=1))


@pytest.mark.parametrize(
    "body", [{"records": [{"age": 61}]}, {"records": [{"agee": 1}]}, {"age": 61}]
)
def test_fast_path_matches_asgi_response(client, card, body):
    path, headers = f"/models/{card['id']}/predict", {"X-Request-ID": "one"}
    fast_response = client.post(path, json=body, headers=headers)
    asgi_response = client.post(path, json=body, headers=headers | {"Content-Encoding": "identity"})
    assert (fast_response.status_code, fast_response.content) == (
        asgi_response.status_code,
        asgi_response.content,
    )
    for name in ("content-type", "x-request-id"):
        assert fast_response.headers[name] == asgi_response.headers[name]


def test_body_may_arrive_in_chunks(client, card):
    records = make_patients(1, row_count=1500)
    body = json.dumps({"records": records}).encode()
    headers = {"Content-Type": "application/json", "Content-Length": str(len(body))}
    chunks = (body[start : start + 100] for start in range(0, len(body), 100))
    response = client.post(f"/models/{card['id']}/predict", content=chunks, headers=headers)
    assert assert_success(response) == request_predictions(client, card, records)


def test_accept_header_selects_format(client, card):
    records = make_patients(2, row_count=5)
    records[0]["sex"] = "x"
    expected = get_membership_matrix(request_predictions(client, card, records))[:, 0].tolist()

    def post_csv(accept):
        path = f"/models/{card['id']}/predict?keep=outcome"
        return client.post(path, content=to_csv(records), headers={"Accept": accept})

    table = post_csv("application/json;q=0.5, text/csv")
    rows = list(csv.DictReader(io.StringIO(table.text)))
    assert [float(row["membership_ill"]) for row in rows] == expected
    assert [row["outcome"] for row in rows] == [row["outcome"] for row in records]
    assert table.headers["gapfield-model-id"] == card["id"]
    assert table.headers["gapfield-warnings"] == "unseen_category"
    parquet = pq.read_table(io.BytesIO(post_csv("application/vnd.apache.parquet").content))
    assert parquet["membership_ill"].to_pylist() == expected
    assert post_csv("text/html, text/csv;q=0, */*").headers["content-type"] == "application/json"


@pytest.mark.parametrize("reference", ["0" * 20 + "-" + "0" * 12, "nobody", "%7B%00%7D"])
@pytest.mark.parametrize("operation", ["predict", "explain", "evaluate"])
def test_unknown_model_returns_404(client, reference, operation):
    assert_problem(post_predict(client, {"id": reference}, [{}], operation), 404)


@parametrize_methods
def test_explanation_matches_prediction(client, method):
    rows = make_patients(201, row_count=200)
    card = fit_records(client, rows, method=method)
    records = [{"age": 68, "sex": "f"}, {"sex": "f"}]
    predict_result = request_predictions(client, card, records)
    with_age, without_age = request_predictions(client, card, records, "explain")["predictions"]
    assert predict_result["predictions"][0].items() <= with_age.items()
    age = next(item for item in with_age["evidence"] if item["feature"] == "age")
    assert (with_age["about"], with_age["evidence"][0]) == ("ill", age)
    assert age["effect"] == age["changes"]["ill"] == pytest.approx(-age["changes"]["well"])
    assert min(age["effect"], age["log_odds"]) > 0
    assert [question["feature"] for question in with_age["ask_next"]] == ["chol"]
    gains = [question["gain"] for question in without_age["ask_next"]]
    assert gains == sorted(gains, reverse=True)
    assert gains[-1] > 0.1
    assert "sources" not in with_age
    body = request_predictions(client, card, records, "explain", sources=True)
    source = body["predictions"][0]["sources"][0]
    assert source["record"] | {"outcome": source["label"]} in rows


@parametrize_methods
def test_evaluation_matches_predictions(client, method):
    card = fit_records(client, make_patients(201, row_count=200), method=method)
    records = make_patients(202, row_count=100, missing_rate=0.4)
    pairs = [
        *zip(
            (row["outcome"] for row in records),
            get_labels(request_predictions(client, card, records)),
            strict=True,
        )
    ]
    sent_records = [*records, {"age": 50, "outcome": None}]
    evaluation = assert_success(post_predict(client, card, sent_records, "evaluate", levels=[1, 0]))
    classes = card["classes"]
    assert evaluation["confusion_matrix"] == [
        [pairs.count((a, b)) for b in classes] for a in classes
    ]
    assert (evaluation["rows"], evaluation["accuracy"]) == (
        100,
        sum(a == b for a, b in pairs) / 100,
    )
    complete, sparse = evaluation["curve"]
    assert (complete["level"], complete["log_loss"]) == (0, evaluation["log_loss"])
    assert sparse["accuracy"] < complete["accuracy"]
    path = f"/models/{card['id']}/evaluate?levels=0,1"
    assert (
        assert_success(client.post(path, content=to_csv(records)))["curve"] == evaluation["curve"]
    )


@pytest.mark.parametrize("records", [[], [{"age": 50}], [{"age": 50, "outcome": "cured"}]])
def test_evaluation_requires_known_labels(client, card, records):
    assert "'outcome'" in assert_problem(post_predict(client, card, records, "evaluate"))["detail"]


def test_small_body_with_many_cells_succeeds(client, card):
    records = [{"age": 70} | {f"x{n}": 1 for n in range(200)}, *[{}] * 200]
    assert (
        get_labels(request_predictions(client, card, records, unknown_fields="ignore"))[0] == "ill"
    )


@pytest.mark.parametrize("value", [None, True, -1, "x", [None], {"a": None}], ids=str)
def test_arbitrary_field_values_never_return_500(client, card, value):
    request_types = {
        "/models": FitRequest,
        f"/models/{card['id']}/predict": PredictRequest,
        f"/models/{card['id']}/evaluate": EvaluateRequest,
    }
    for path, request_type in request_types.items():
        body = {"records": make_patients(row_count=6)} | (
            {"target": "outcome"} if request_type is FitRequest else {}
        )
        for name in request_type.model_fields:
            response = client.post(path, json=body | {name: value})
            assert response.status_code in (200, 201, 404, 422), name


@pytest.mark.parametrize(
    ("body", "status"),
    [
        (b'{"vibration": 7.7}\n{"vibration": null}\r\n{}\n', 200),
        (b'{"vibration": 7.7}\n\n{"vibration": 1}', 200),
        (b'{"vibration": 7.7}\n{"vibration": 1e999}', 422),
        (b'{"vibration": 7.7}\n{"vibration": 1} {"vibration": 2}', 422),
        (b'{"vibration": 7.7}', 422),
        (b'{"records": [{"vibration": 7.7}], "coverage": 0.9, "costs": {}}', 200),
        (b'{"records": [{"vibration": 7.7}], "coverage": null}', 200),
        (b'{"records": [{"vibration": 7.7}], "coverage": 1.5}', 422),
        (b'{"records": [{"vibration": 7.7}], "costs": {"undefined": 2}}', 422),
    ],
)
def test_typed_reader_matches_general_reader(client, pumps, body, status):
    path = f"/models/{pumps['id']}/predict"
    typed_response = client.post(path, content=body)
    general_response = client.post(f"{path}?bad_values=error", content=body)
    assert (typed_response.status_code, typed_response.json()) == (status, general_response.json())


def test_json_lines_apply_missing_values(client):
    card = fit_records(client, make_patients(), missing_values=["-1"])
    categorical_name = next(
        feature["name"] for feature in card["features"] if feature["kind"] == "categorical"
    )
    lines = [json.dumps({"age": 50}), json.dumps({"age": -1}), json.dumps({categorical_name: "-1"})]
    path = f"/models/{card['id']}/predict"
    response = assert_success(client.post(path, content="\n".join(lines)))
    assert [prediction["observed"] for prediction in response["predictions"]] == [1, 0, 0]
