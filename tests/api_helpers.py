"""Generated tables, and helpers that call a running service."""

import csv
import io

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

from gapfield.core.methods import METHODS
from tests.redis_servers import wait_until

parametrize_methods = pytest.mark.parametrize("method", METHODS)
FAST_FIT = {"method": "fwpd", "options": {"k": 5, "alpha": 0.25}}
"""Request fields that skip hyperparameter tuning."""
PATIENT_QUERIES = [{"age": 45, "chol": None, "sex": "f"}, {"chol": 170}, {"age": 70, "chol": 250}]


def make_patients(seed=0, row_count=60, missing_rate=0.0):
    """Return two classes, for which `age` and `chol` are informative and `sex` is noise."""
    rng = np.random.default_rng(seed)
    records = []
    for index in range(row_count):
        is_ill = index % 2
        features = {
            "age": round(rng.normal(40 + 25 * is_ill, 7), 1),
            "chol": round(rng.normal(190 + 70 * is_ill, 20), 1),
            "sex": str(rng.choice(["f", "m"])),
        }
        features = {
            name: None if rng.random() < missing_rate else cell for name, cell in features.items()
        }
        records.append(features | {"outcome": "ill" if is_ill else "well"})
    return records


def to_csv(records, delimiter=","):
    text = io.StringIO()
    writer = csv.DictWriter(text, [*records[0]], delimiter=delimiter, lineterminator="\n")
    writer.writeheader()
    writer.writerows(records)
    return text.getvalue()


def assert_success(response, *statuses):
    assert response.status_code in (statuses or (200,)), response.text
    return response.json()


def assert_problem(response, status=422):
    assert response.status_code == status, response.text
    assert response.headers["content-type"] == "application/problem+json"
    assert response.json()["status"] == status
    return response.json()


def post_fit(client, records, **fields):
    return client.post("/models", json={"records": records, "target": "outcome", **fields})


def fit_records(client, records, **fields):
    return assert_success(post_fit(client, records, **fields), 200, 201)


def post_fast_fit(client, records):
    return post_fit(client, records, **FAST_FIT)


def fit_fast_model(client, records):
    """Fit a model with `FAST_FIT`, and return its id."""
    return fit_records(client, records, **FAST_FIT)["id"]


def post_import(client, data):
    headers = {"Content-Type": "application/octet-stream"}
    return client.post("/models/import", content=data, headers=headers)


def move_alias(client, name, model_id):
    return client.put(f"/aliases/{name}", json={"model_id": model_id})


def get_card(client, reference):
    return assert_success(client.get(f"/models/{reference}"))


def post_queries(client, reference, records=PATIENT_QUERIES):
    return client.post(f"/models/{reference}/predict", json={"records": records})


def query_model(client, reference, records=PATIENT_QUERIES):
    return assert_success(post_queries(client, reference, records))


def query_memberships(client, reference, records=PATIENT_QUERIES):
    predictions = query_model(client, reference, records)["predictions"]
    return [prediction["memberships"] for prediction in predictions]


def is_stale(client, reference):
    return "stale" in get_warnings_by_code(query_model(client, reference))


def post_predict(client, card, records, operation="predict", **fields):
    return client.post(f"/models/{card['id']}/{operation}", json={"records": records, **fields})


def request_predictions(client, card, records, operation="predict", **fields):
    """Return the response body, after asserting the invariants of every prediction."""
    body = assert_success(post_predict(client, card, records, operation, **fields))
    assert len(body["predictions"]) == len(records)
    for prediction in body["predictions"]:
        values = list(prediction["memberships"].values())
        assert sum(values) == pytest.approx(1)
        assert min(values) >= 0
        assert prediction["label"] == card["classes"][np.argmax(values)]
    return body


def get_labels(body):
    return [prediction["label"] for prediction in body["predictions"]]


def get_membership_matrix(body):
    return np.array([[*prediction["memberships"].values()] for prediction in body["predictions"]])


def get_warnings_by_code(body):
    return {warning["code"]: warning for warning in body["warnings"]}


def wait_for_fit(client, card):
    """Wait for a background fit to end, and return the card."""

    def get_final_card():
        current_card = get_card(client, card["id"])
        return current_card["status"] != "fitting" and current_card

    return wait_until(get_final_card, 300)


def list_statuses(client):
    """Return the status of every model by id, newest first."""
    statuses, parameters = {}, {}
    while True:
        page = assert_success(client.get("/models", params=parameters))
        statuses |= {card["id"]: card["status"] for card in page["models"]}
        if page["next"] is None:
            return statuses
        parameters = {"cursor": page["next"]}


def list_model_ids(client):
    return list(list_statuses(client))


def get_metric(client, name, **expected_labels):
    families = text_string_to_metric_families(client.get("/metrics").raise_for_status().text)
    samples = (sample for family in families for sample in family.samples)
    return sum(
        sample.value
        for sample in samples
        if sample.name == f"gapfield_{name}" and expected_labels.items() <= sample.labels.items()
    )
