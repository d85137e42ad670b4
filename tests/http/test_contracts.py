"""Released public names, on which generated clients and dashboards depend.

contracts.json lists them. Additions pass; a rename or removal fails.
"""

import json
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.api_helpers import assert_success, fit_records, make_patients, post_predict

CONTRACTS = json.loads(Path(__file__).with_name("contracts.json").read_text())


@pytest.fixture(scope="module")
def document(client):
    return assert_success(client.get("/openapi.json"))


def test_operation_ids_keep_their_methods_and_paths(document):
    actual = {
        operation["operationId"]: f"{method.upper()} {path}"
        for path, operations in document["paths"].items()
        for method, operation in operations.items()
    }
    assert {name: actual.get(name) for name in CONTRACTS["operations"]} == CONTRACTS["operations"]


def test_schemas_keep_their_properties(document):
    schemas = document["components"]["schemas"]
    for name, expected_properties in CONTRACTS["schemas"].items():
        assert set(expected_properties) <= set(schemas[name].get("properties", ())), name


def test_metrics_keep_their_labels(client):
    # The per-alias series exist only after an alias has received records.
    records = make_patients(701, row_count=300)
    assert_success(
        client.put("/aliases/contracts", json={"model_id": fit_records(client, records)["id"]})
    )
    assert_success(post_predict(client, {"id": "contracts"}, records))
    families = text_string_to_metric_families(client.get("/metrics").text)
    client.delete("/aliases/contracts").raise_for_status()
    actual = {
        sample.name.removesuffix("_bucket"): set(sample.labels)
        for family in families
        for sample in family.samples
    }
    for name, expected_labels in CONTRACTS["metrics"].items():
        assert set(expected_labels) <= actual[name], name
