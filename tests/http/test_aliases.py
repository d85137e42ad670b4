from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.api_helpers import (
    assert_problem,
    assert_success,
    fit_fast_model,
    fit_records,
    make_patients,
    post_predict,
)


def put_alias(client, name, card, **fields):
    return client.put(f"/aliases/{name}", json={"model_id": card["id"], **fields})


def test_alias_rollout_rollback_and_delete(each_client):
    client, alias_reference = each_client, {"id": "live"}
    old, new = fit_records(client, make_patients(401)), fit_records(client, make_patients(402))
    for card in (old, new, old):
        alias = assert_success(put_alias(client, "live", card))
        assert assert_success(post_predict(client, alias_reference, [{}]))["model_id"] == card["id"]
    assert alias["previous"] == [new["id"], old["id"]]
    assert assert_success(client.get("/aliases/live")) == alias
    assert alias in assert_success(client.get("/aliases"))["aliases"]
    assert assert_success(client.get("/models/live")) == old
    assert "'live'" in assert_problem(client.delete(f"/models/{old['id']}"), 409)["detail"]
    assert client.delete("/aliases/live").status_code == 204
    assert_problem(post_predict(client, alias_reference, [{}]), 404)
    assert_problem(client.get("/aliases/live"), 404)
    assert_problem(client.delete("/aliases/live"), 404)
    assert client.delete(f"/models/{old['id']}").status_code == 204


@pytest.mark.parametrize(
    ("change", "expected_detail"),
    [
        ({"ignore": ["chol"]}, "loses numeric feature 'chol'"),
        ({"categorical": ["age"]}, "gains categorical feature 'age'"),
        ({"target": "sex", "ignore": ["outcome"]}, "class 'ill'"),
    ],
)
def test_alias_move_to_incompatible_schema_requires_force(client, change, expected_detail):
    old, new = (
        fit_records(client, make_patients(403)),
        fit_records(client, make_patients(403), **change),
    )
    assert_success(put_alias(client, "guarded", old, force=True))
    assert expected_detail in assert_problem(put_alias(client, "guarded", new), 409)["detail"]
    assert assert_success(client.get("/aliases/guarded"))["model_id"] == old["id"]
    assert assert_success(put_alias(client, "guarded", new, force=True))["model_id"] == new["id"]


@pytest.mark.parametrize("name", ["import", "a b", "x" * 65, "0" * 20 + "-" + "0" * 12])
def test_invalid_alias_name_returns_422(client, pumps, name):
    assert_problem(put_alias(client, name, pumps))


def test_alias_requires_existing_model_and_valid_body(client, pumps):
    assert_problem(put_alias(client, "dangling", {"id": "0" * 20 + "-" + "0" * 12}), 404)
    assert_problem(put_alias(client, "dangling", pumps, force="no"))
    assert_problem(client.put("/aliases/dangling"))
    assert_problem(client.put("/aliases/dangling", json=[]))


def test_json_body_allows_leading_whitespace(client, pumps):
    assert_success(
        client.put("/aliases/whitespace", content=f'\n  {{"model_id": "{pumps["id"]}"}}')
    )


def test_expected_model_id_admits_one_of_concurrent_moves(each_client):
    client = each_client
    old, *candidates = ({"id": fit_fast_model(client, make_patients(410 + n))} for n in range(4))

    def move_from_old(card, **fields):
        return put_alias(client, "conditional", card, expected_model_id=old["id"], **fields)

    assert "does not exist" in assert_problem(move_from_old(old), 409)["detail"]
    assert_success(put_alias(client, "conditional", old))
    with ThreadPoolExecutor() as pool:
        responses = sorted(pool.map(move_from_old, candidates), key=lambda item: item.status_code)
    alias = assert_success(responses[0])
    for response in (*responses[1:], move_from_old(old, force=True)):
        problem = assert_problem(response, 409)
        assert (problem["code"], problem["parameter"]) == ("conflict", "expected_model_id")
        assert alias["model_id"] in problem["detail"]
    assert assert_success(client.get("/aliases/conditional")) == alias
    assert_problem(put_alias(client, "conditional", old, expected_model_id="conditional"))
    client.delete("/aliases/conditional").raise_for_status()
