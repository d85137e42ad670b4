import gzip
from dataclasses import replace

import pytest

from gapfield.core.model.model_file import ModelFile
from tests.api_helpers import (
    assert_problem,
    assert_success,
    fit_records,
    list_model_ids,
    make_patients,
    parametrize_methods,
    post_predict,
    request_predictions,
)

QUERIES = make_patients(1, row_count=10, missing_rate=0.3)


def export_model(client, card):
    return client.get(f"/models/{card['id']}/export").raise_for_status().content


def delete_model(client, card):
    assert client.delete(f"/models/{card['id']}").status_code == 204


def test_pagination_lists_each_model_once_newest_first(each_client):
    newest_ids = [
        fit_records(each_client, make_patients(seed, row_count=12))["id"]
        for seed in (301, 302, 303)
    ][::-1]
    listed_ids, page = [], {"next": ""}
    while page["next"] is not None:
        page = assert_success(
            each_client.get("/models", params={"limit": 2, "cursor": page["next"]})
        )
        listed_ids += [card["id"] for card in page["models"]]
    assert listed_ids == list_model_ids(each_client)
    assert listed_ids[:3] == newest_ids
    assert_problem(each_client.get("/models?limit=0"))


def test_delete_removes_model_and_last_delete_removes_dataset(each_client):
    first, last = (
        fit_records(each_client, make_patients(304), method=method) for method in ("efc", "fwpd")
    )
    refit = {"dataset_version": first["dataset_version"], "method": "fwpd"}
    request_predictions(each_client, first, QUERIES)
    delete_model(each_client, first)
    assert_problem(post_predict(each_client, first, QUERIES), 404)
    assert_problem(each_client.get(f"/models/{first['id']}"), 404)
    assert_problem(each_client.delete(f"/models/{first['id']}"), 404)
    assert_success(each_client.post("/models", json=refit))
    delete_model(each_client, last)
    assert_problem(each_client.post("/models", json=refit), 404)


@parametrize_methods
def test_imported_model_predicts_identically(client, keyed_server, method):
    card, other_client = (
        fit_records(client, make_patients(305, missing_rate=0.2), method=method),
        keyed_server.client,
    )
    file = export_model(client, card)
    assert assert_success(other_client.post("/models/import", content=file), 201) == card
    assert assert_success(other_client.post("/models/import", files={"file": file}), 200) == card
    assert (
        assert_success(other_client.post("/models/import", content=gzip.compress(file)), 200)
        == card
    )
    assert request_predictions(other_client, card, QUERIES) == request_predictions(
        client, card, QUERIES
    )
    assert export_model(other_client, card) == file


def test_import_of_identical_fit_returns_200(client, keyed_server):
    card = fit_records(client, make_patients(306))
    fit_records(keyed_server.client, [dict(reversed(row.items())) for row in make_patients(306)])
    assert_success(
        client.post("/models/import", content=export_model(keyed_server.client, card)), 200
    )


def test_import_of_different_content_with_existing_id_returns_409(client):
    card, other_card = (
        fit_records(client, make_patients(307), method="fwpd", options={"k": k}) for k in (1, 9)
    )
    file = ModelFile.from_bytes(export_model(client, other_card))
    file.metadata["card"]["id"] = card["id"]
    assert_problem(client.post("/models/import", content=file.to_bytes()), 409)
    assert assert_success(client.get(f"/models/{card['id']}")) == card


def replace_card_fields(file, **changes):
    return replace(file, metadata=file.metadata | {"card": file.metadata["card"] | changes})


@pytest.mark.parametrize(
    ("corrupt_file", "expected_detail"),
    [
        (lambda file: file.to_bytes()[:-9], "truncated"),
        (lambda file: file.to_bytes()[:-1] + b"?", "corrupt"),
        (lambda file: replace(file, dataset=file.dataset[:-9]).to_bytes(), "dataset is damaged"),
        (lambda file: replace(file, arrays={}).to_bytes(), "is missing"),
        (lambda file: replace(file, metadata={}).to_bytes(), "card"),
        (lambda file: replace_card_fields(file, id="production").to_bytes(), "id"),
        (lambda file: replace_card_fields(file, classes=["a", "b"]).to_bytes(), "disagree"),
        (lambda file: replace_card_fields(file, method="svm").to_bytes(), "'svm'"),
    ],
)
def test_import_of_damaged_file_returns_422(client, keyed_server, corrupt_file, expected_detail):
    card = fit_records(client, make_patients(308))
    content = corrupt_file(ModelFile.from_bytes(export_model(client, card)))
    assert (
        expected_detail
        in assert_problem(keyed_server.client.post("/models/import", content=content))["detail"]
    )
    assert card["id"] not in list_model_ids(keyed_server.client)
