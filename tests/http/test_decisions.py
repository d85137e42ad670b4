"""Model names, costs, explanations, drift and comparisons over HTTP."""

import csv
import io
import math

import pytest

from tests.api_helpers import (
    assert_problem,
    assert_success,
    fit_records,
    get_warnings_by_code,
    post_fit,
    post_predict,
    request_predictions,
    to_csv,
)
from tests.applicants import generate_applicants

TRAINING_RECORDS, NEW_RECORDS = generate_applicants(600, 20), generate_applicants(300, 21)


@pytest.fixture(scope="module")
def card(client):
    return fit_records(client, TRAINING_RECORDS)


def test_card_reports_ranking_metrics_and_importance(card):
    validation = card["validation"]
    assert (validation["positive"], validation["split"]) == ("bad", {"by": "rows"})
    assert validation["roc_auc"] > 0.7
    assert sum(scores["rows"] for scores in validation["per_class"]) == len(TRAINING_RECORDS)
    flagged = [step["flagged"] for step in validation["thresholds"]]
    assert flagged == sorted(flagged, reverse=True)
    assert max(card["features"], key=lambda feature: feature["importance"])["name"] == "debt"


def test_costs_add_decision_to_json_and_csv(client, card):
    result = request_predictions(client, card, NEW_RECORDS, costs={"bad": 9})
    expected = ["bad" if p["memberships"]["bad"] > 0.1 else "good" for p in result["predictions"]]
    assert [prediction["decision"] for prediction in result["predictions"]] == expected
    table = client.post(
        f"/models/{card['id']}/predict",
        params={"costs": '{"bad": 9}'},
        content=to_csv(NEW_RECORDS),
        headers={"Accept": "text/csv"},
    )
    assert [row["decision"] for row in csv.DictReader(io.StringIO(table.text))] == expected
    assert (
        "'ugly'"
        in assert_problem(post_predict(client, card, NEW_RECORDS, costs={"ugly": 9}))["detail"]
    )


@pytest.mark.parametrize("about", [None, "bad"])
def test_evidence_sums_to_log_odds_of_requested_class(client, card, about):
    [prediction] = request_predictions(client, card, [{"debt": 0.1}], "explain", about=about)[
        "predictions"
    ]
    membership = prediction["memberships"][about or prediction["label"]]
    total = prediction["base_log_odds"] + sum(item["log_odds"] for item in prediction["evidence"])
    assert total == pytest.approx(math.log(membership / (1 - membership)))
    missing_features = {item["feature"] for item in prediction["evidence"] if item.get("missing")}
    assert missing_features == {"income", "arrears", "region"}


def test_drift_endpoint_matches_drift_warning(client, card):
    drifted_records = [record | {"debt": None} for record in NEW_RECORDS]
    assert assert_success(post_predict(client, card, NEW_RECORDS, "drift"))["drifted"] == []
    assert assert_success(post_predict(client, card, drifted_records, "drift"))["drifted"] == [
        "debt"
    ]
    assert (
        get_warnings_by_code(request_predictions(client, card, drifted_records))["drift"]["field"]
        == "debt"
    )
    assert_problem(post_predict(client, card, [], "drift"))


def test_refit_records_parent_and_supports_comparison(client, card):
    dataset_fields = {"dataset_version": card["dataset_version"]}
    refit_card = fit_records(client, NEW_RECORDS, like=card["id"], **dataset_fields)
    assert refit_card["parent"] == card["id"]
    assert (
        fit_records(client, NEW_RECORDS[:200], **dataset_fields)["parent"]
        == card["dataset_version"]
    )
    records = TRAINING_RECORDS + NEW_RECORDS + generate_applicants(100, 22)
    response = assert_success(
        post_predict(client, refit_card, records, "evaluate", against=card["id"])
    )
    assert (response["comparison"]["model_id"], response["comparison"]["rows"]) == (card["id"], 100)
    assert "900" in get_warnings_by_code(response)["training_rows"]["message"]
    assert_problem(post_predict(client, card, NEW_RECORDS, "evaluate", against="absent"), 404)


def test_predict_key_cannot_detect_training_rows(keyed_server):
    card = fit_records(keyed_server.client, TRAINING_RECORDS)
    with keyed_server.create_client("predict-key") as predict_client:
        assert not get_warnings_by_code(
            assert_success(post_predict(predict_client, card, TRAINING_RECORDS[:1], "evaluate"))
        )
        assert_problem(
            post_predict(predict_client, card, NEW_RECORDS, "evaluate", against=card["id"]), 403
        )
        assert_problem(predict_client.patch(f"/models/{card['id']}", json={"name": "mine"}), 403)


def test_model_name_defaults_to_file_name_and_survives_rename_and_export(each_client):
    client, records = each_client, generate_applicants(80, 23)
    files = {"file": ("spring loans.csv", to_csv(records))}
    card = assert_success(client.post("/models?target=outcome", files=files), 201)
    path = f"/models/{card['id']}"
    assert card["name"] == "spring loans.csv"
    assert assert_success(post_fit(client, records, name="another"))["id"] == card["id"]
    request_predictions(client, card, [{}])  # so that the card is read from memory

    name = 'Prêts "Q2"/\r\nX: 1'
    assert assert_success(client.patch(path, json={"name": name}))["name"] == name
    assert assert_success(client.get(path))["name"] == name
    export = client.get(f"{path}/export")
    assert export.headers["content-disposition"].endswith(
        f"Pr%C3%AAts-Q2-X-1-{card['id']}.gapfield"
    )
    client.delete(path).raise_for_status()
    assert (
        assert_success(client.post("/models/import", content=export.content), 201)["name"] == name
    )
    for change in ({}, {"name": " "}, {"name": "x" * 201}, {"name": "x", "method": "efc"}):
        assert_problem(client.patch(path, json=change))


def test_unknown_option_error_names_the_option(client):
    problem = assert_problem(
        post_fit(client, TRAINING_RECORDS, options={"class_weight": {"bad": 9}})
    )
    assert (problem["code"], problem["parameter"]) == ("unknown_parameter", "options.class_weight")
    assert "'options.class_weight'" in problem["detail"]
