import gzip
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from gapfield.core.methods import DEFAULT_METHOD
from tests.api_helpers import (
    assert_problem,
    assert_success,
    fit_records,
    get_labels,
    get_warnings_by_code,
    list_model_ids,
    make_patients,
    parametrize_methods,
    post_fit,
    request_predictions,
    to_csv,
    wait_for_fit,
)


def test_fit_returns_card_and_is_idempotent(each_client):
    records = [row | {"ward": "w"} for row in make_patients(101, missing_rate=0.2)]
    records[0]["outcome"] = None
    response = post_fit(each_client, records, ignore=["ward"])
    card = assert_success(response, 201)
    assert re.fullmatch(rf"{card['dataset_version']}-[0-9a-f]{{12}}", card["id"])
    assert re.fullmatch(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\dZ", card["created_at"])
    assert (card["status"], card["method"], card["rows"]) == ("ready", DEFAULT_METHOD, 60)
    assert card["classes"] == ["ill", "well"]
    assert card["ignored"] == [{"name": "ward", "reason": "requested"}]
    age, _, sex = card["features"]
    assert age["missing_share"] == sum(row["age"] is None for row in records) / 60
    assert (age["kind"], sex["categories"]) == ("numeric", ["f", "m"])
    assert card["validation"]["accuracy"] > 0.8 > card["validation"]["majority_accuracy"]
    assert "unlabelled_rows" in get_warnings_by_code(card)
    assert assert_success(each_client.get(response.headers["location"])) == card
    assert assert_success(post_fit(each_client, records, ignore=["ward"]), 200) == card


def test_model_id_depends_on_options_and_dataset_version_only_on_rows(client):
    records = make_patients(102)
    cards = [
        fit_records(client, records, method="fwpd"),
        fit_records(client, records, method="efc"),
        fit_records(client, records, method="fwpd", options={"k": 3}),
        fit_records(client, records, method="fwpd", missing_values=["-999"]),
        fit_records(client, [row | {"bed": 1} for row in records], method="fwpd", ignore=["bed"]),
    ]
    assert len({card["id"] for card in cards}) == len(cards)
    assert len({card["dataset_version"] for card in cards}) == 1
    assert fit_records(client, records, method="fwpd", options={"k": None})["id"] == cards[0]["id"]


def test_body_query_and_form_parameters_are_equivalent(client):
    records = [
        row | {"a,b": n % 3, "c": n % 4, "d": n % 5} for n, row in enumerate(make_patients(103))
    ]
    card = fit_records(
        client, records, method="fwpd", options={"k": 3}, categorical=["a,b"], ignore=["c", "d"]
    )
    fields = {"target": "outcome", "method": "fwpd", "options": '{"k": 3}', "categorical": "a,b"}
    table = to_csv(records).encode()
    for ignore in ("c,d", ["c", "d"], '["c", "d"]'):
        parameters = fields | {"ignore": ignore}
        responses = [
            client.post("/models", params=parameters, content=table),
            client.post("/models", params=parameters, json=records),
            client.post("/models", params=parameters, json={"records": records}),
            client.post("/models", data=parameters | {"key": ""}, files={"file": ("t.csv", table)}),
            client.post("/models", params=parameters, files={"file": (None, table)}),
            client.post(
                "/models",
                params=parameters,
                content=gzip.compress(table),
                headers={"Content-Encoding": "gzip"},
            ),
        ]
        assert {assert_success(response)["id"] for response in responses} == {card["id"]}


@pytest.mark.slow
def test_spooled_table_is_read_completely(client):
    records = [row | {"notes": "n" * 3000} for row in make_patients(104, row_count=3500)]
    table, query = to_csv(records).encode(), "/models?target=outcome&ignore=notes&method=fwpd"
    card = assert_success(client.post(query, content=table), 201)
    assert card["rows"] == 3500
    assert assert_success(client.post(query, files={"file": table}))["id"] == card["id"]


@pytest.mark.parametrize(
    ("fields", "expected_detail"),
    [
        ({"method": "svm"}, "'svm'"),
        ({"method": "fwpd", "options": {"falloff": 2}}, "options.falloff"),
        ({"method": "fwpd", "options": {"k": 0}}, "options.k"),
        ({"target": "outcom"}, "'outcome'"),
        ({"target": None}, "target"),
        ({"ignor": ["age"]}, "'ignor'"),
        ({"ignore": "age"}, "'ignore'"),
        ({"remove": [1]}, "dataset_version"),
        ({"records": None}, "'records'"),
        ({"records": []}, "no rows"),
        ({"records": "many"}, "'records'"),
    ],
)
def test_invalid_field_returns_422_and_stores_nothing(client, fields, expected_detail):
    initial_ids = list_model_ids(client)
    body = {"records": make_patients(105), "target": "outcome"} | fields
    assert expected_detail in assert_problem(client.post("/models", json=body))["detail"]
    assert list_model_ids(client) == initial_ids


@pytest.mark.parametrize(
    ("query", "expected_detail"),
    [
        ("ignor=age", "'ignor'"),
        ("target=age", "different values"),
        ("method=efc&method=gfc", "more than once"),
        ("options=k", "JSON object"),
        ("wait=perhaps", "'wait'"),
    ],
)
def test_invalid_query_returns_422(client, query, expected_detail):
    response = client.post(
        f"/models?{query}", json={"records": make_patients(), "target": "outcome"}
    )
    assert expected_detail in assert_problem(response)["detail"]


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"{",
        b"null",
        b"\xff\x00",
        b"[" * 5000,
        b'{"records": [NaN], "target": 1e999}',
        b'{"records": [{"\\ud800": 1}], "target": "\\ud800"}',
    ],
    ids=range(7),
)
def test_malformed_body_returns_422(client, pumps, body):
    for path in ("/models", "/models/import", f"/models/{pumps['id']}/predict"):
        assert_problem(
            client.post(path, content=body, headers={"Content-Type": "application/json"})
        )


def test_invalid_form_or_content_encoding_is_rejected(client):
    assert "'file'" in assert_problem(client.post("/models", files={"table": b"a,b\n"}))["detail"]
    assert_problem(
        client.post("/models", content=b"x", headers={"Content-Type": "multipart/form-data"})
    )
    assert_problem(client.post("/models", content=b"x", headers={"Content-Encoding": "br"}), 415)


@parametrize_methods
def test_background_fit_returns_final_id(each_client, method):
    records = make_patients(106)
    accepted = assert_success(
        each_client.post(f"/models?target=outcome&wait=false&method={method}", json=records), 202
    )
    assert (accepted["status"], accepted["progress"]) == ("fitting", 0)
    card = wait_for_fit(each_client, accepted)
    assert card["status"] == "ready"
    assert get_labels(request_predictions(each_client, card, [{"age": 70}, {"chol": 170}])) == [
        "ill",
        "well",
    ]
    assert assert_success(post_fit(each_client, records, method=method, wait=False), 200) == card


def test_concurrent_identical_fits_run_once(server):
    with ThreadPoolExecutor(4) as executor:
        responses = list(
            executor.map(lambda _: post_fit(server.client, make_patients(107)), range(4))
        )
    assert sorted(response.status_code for response in responses) == [200, 200, 200, 201]
    fitted_ids = [event["model_id"] for event in server.get_events("fit_ready")]
    assert fitted_ids.count(responses[0].json()["id"]) == 1


def test_like_inherits_schema_method_and_options(client):
    def make_graded_records(seed):
        return [row | {"grade": n % 3} for n, row in enumerate(make_patients(seed))]

    first = fit_records(
        client, make_graded_records(108), method="fwpd", options={"k": 3}, categorical=["grade"]
    )
    assert_success(client.put("/aliases/like", json={"model_id": first["id"]}))
    second = fit_records(client, make_graded_records(109), like="like", target=None)
    assert (second["method"], second["options"]) == ("fwpd", {"k": 3})
    assert second["features"][3]["kind"] == "categorical"
    assert (
        fit_records(client, make_graded_records(109), like=first["id"], method="efc")["options"]
        == {}
    )
    assert (
        "'grade'"
        in assert_problem(post_fit(client, make_patients(109), like=first["id"]))["detail"]
    )
    assert_problem(post_fit(client, make_patients(109), like="unknown"), 404)


def test_refit_appends_replaces_and_removes_stored_rows(each_client):
    rows = [row | {"mrn": f"m{n}"} for n, row in enumerate(make_patients(110))]
    version = fit_records(each_client, rows[:50], key="mrn")["dataset_version"]

    def post_refit(**fields):
        return each_client.post("/models", json={"dataset_version": version, **fields})

    assert assert_success(post_refit(method="fwpd"), 201)["dataset_version"] == version
    changed_row = rows[0] | {"age": 50.5}
    refit_card = assert_success(post_refit(records=[changed_row, *rows[50:]], remove=["m1"]), 201)
    assert refit_card["id"] == fit_records(each_client, [changed_row, *rows[2:]], key="mrn")["id"]
    assert_problem(post_refit(dataset_version="0" * 20), 404)
    assert_problem(post_refit(dataset_version="{*}"), 404)
