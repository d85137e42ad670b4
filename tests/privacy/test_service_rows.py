"""Training rows in the service's replies, exports and imports."""

import pytest

from gapfield.core.model.model_file import ModelFile
from tests.api_helpers import (
    assert_problem,
    assert_success,
    fit_records,
    get_warnings_by_code,
    make_patients,
    post_import,
    post_predict,
    query_memberships,
    to_csv,
)
from tests.privacy.planted import FIELDS, generate_loans

pytestmark = pytest.mark.slow


def export_model(client, card, **parameters):
    return client.get(f"/models/{card['id']}/export", params=parameters)


def test_file_without_rows_imports_and_backup_restores_rows(client):
    records = generate_loans(200, seed=1)
    card, queries = fit_records(client, records, **FIELDS), [{"debt": 1, "region": "east"}]
    memberships = query_memberships(client, card["id"], queries)
    backup, file = (export_model(client, card, **p).content for p in ({}, {"include_rows": False}))
    assert ModelFile.from_bytes(file).dataset is None
    client.delete(f"/models/{card['id']}").raise_for_status()

    assert_success(post_import(client, file), 201)
    assert query_memberships(client, card["id"], queries) == memberships
    for operation in ("explain", "drift", "evaluate"):
        assert_success(post_predict(client, card, records[:20], operation))
    assert export_model(client, card).content == file
    refit = {"dataset_version": card["dataset_version"], "remove": ["loan-00001"]}
    for response in (
        client.post("/models", json=refit),
        export_model(client, card, include_rows=True),
    ):
        assert assert_problem(response)["code"] == "rows_unavailable"

    assert_success(post_import(client, backup))
    assert assert_success(client.post("/models", json=refit), 201)["rows"] == 199
    explanation = assert_success(post_predict(client, card, queries, "explain", sources=True))
    assert len(explanation["predictions"][0]["sources"]) == 5

    client.delete(f"/models/{card['id']}").raise_for_status()
    assert assert_success(post_import(client, backup), 201) == card
    assert export_model(client, card).content == backup


def test_export_warns_that_sources_are_rows(client):
    card = fit_records(client, make_patients(801), method="fwpd")
    headers = export_model(client, card, include_rows=False).headers
    assert (card["contains_rows"], headers["Gapfield-Warnings"]) == (True, "contains_rows")


def test_absent_column_is_reported_for_tables_only(client):
    card, queries = fit_records(client, make_patients(801), method="fwpd"), [{"age": 40}] * 2
    path = f"/models/{card['id']}"
    tensor = {"name": "age", "datatype": "FP64", "shape": [2], "data": [40, 41]}
    for operation in ("predict", "explain", "drift"):
        body = assert_success(client.post(f"{path}/{operation}", content=to_csv(queries)))
        assert "'chol', 'sex'" in get_warnings_by_code(body)["absent_columns"]["message"]
    assert "absent_columns" in client.post(f"/v2{path}/infer", json={"inputs": [tensor]}).text
    assert not assert_success(post_predict(client, card, queries))["warnings"]
