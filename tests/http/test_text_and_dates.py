import pytest

from tests.api_helpers import assert_success, post_import, request_predictions
from tests.pumps import TICKETS

RECORD = {"summary": "The checkout is down for all customers", "opened": "2031-03-01 10:00"}


@pytest.fixture(scope="module")
def card(client):
    response = client.post("/models?target=priority", content=TICKETS.read_bytes())
    return assert_success(response, 200, 201)


def test_text_and_date_are_one_feature_each(client, card):
    kinds = {"opened": "datetime", "summary": "text", "plan": "categorical", "seats": "numeric"}
    assert {feature["name"]: feature["kind"] for feature in card["features"]} == kinds
    preview = assert_success(client.post("/tables/preview", content=TICKETS.read_bytes()))
    assert kinds.items() <= {(item["name"], item.get("kind")) for item in preview["columns"]}
    document = assert_success(client.get(f"/models/{card['id']}/openapi.json"))
    assert document["components"]["schemas"]["Record"]["properties"]["summary"]["type"] == [
        "string",
        "null",
    ]

    body = request_predictions(client, card, [RECORD], "explain")
    (prediction,) = body["predictions"]
    assert (prediction["label"], prediction["observed"], body["warnings"]) == ("urgent", 2, [])
    assert prediction["evidence"][0]["feature"] == "summary"
    assert "down" in [item["term"] for item in prediction["evidence"][0]["terms"][:3]]


def test_inference_protocol_agrees_with_rest(client, card):
    expected = request_predictions(client, card, [RECORD])["predictions"][0]["memberships"]
    inputs = [
        {"name": name, "shape": [1], "datatype": "BYTES", "data": [cell]}
        for name, cell in RECORD.items()
    ]
    body = assert_success(client.post(f"/v2/models/{card['id']}/infer", json={"inputs": inputs}))
    outputs = {output["name"]: output["data"] for output in body["outputs"]}
    assert outputs["memberships"] == pytest.approx([*expected.values()])


def test_export_and_refit_keep_texts(client, card):
    export = client.get(f"/models/{card['id']}/export").content
    assert assert_success(post_import(client, export), 200, 201)["id"] == card["id"]
    refit = client.post(
        "/models", json={"dataset_version": card["dataset_version"], "method": "fwpd"}
    )
    assert assert_success(refit, 200, 201)["validation"]["accuracy"] > 0.75
