"""Searches an `auto` model's file, its pickle and every default reply for planted values."""

import pickle

import pandas as pd
import pytest

from gapfield import GapfieldClassifier, load
from tests.api_helpers import assert_problem, assert_success, post_import, post_predict, to_csv
from tests.privacy.planted import FIELDS, find_planted_values, find_row_arrays, generate_loans

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::gapfield.GapfieldWarning")]

LOANS = generate_loans()
QUERIES = [{"income": 990_000}, {"debt": -8, "region": "north"}, {"day": 0}, {}]


def test_saved_file_and_pickle_contain_no_row(tmp_path):
    model = GapfieldClassifier().fit(pd.DataFrame(LOANS), "outcome")
    model.save(path := tmp_path / "model.gapfield")
    assert model.card_["contains_rows"] is False
    assert find_planted_values(path.read_bytes()) == []
    assert find_planted_values(pickle.dumps(model)) == []
    assert find_row_arrays(path.read_bytes(), LOANS) == []
    with pytest.raises(ValueError, match="'sources' requires the training table"):
        load(path).explain(QUERIES, sources=True)


def test_default_replies_and_export_without_rows_contain_no_row(client):
    response = client.post("/models", params=FIELDS, content=to_csv(LOANS))
    card = assert_success(response, 201)
    path, labeled = f"/models/{card['id']}", generate_loans(30, seed=1, first_index=1_000)
    export = client.get(f"{path}/export?include_rows=false")
    responses = [
        response,
        export,
        *map(client.get, [path, f"{path}/openapi.json", f"/v2{path}", "/metrics"]),
        *(post_predict(client, card, QUERIES, name) for name in ("predict", "explain", "drift")),
        post_predict(client, card, labeled, "evaluate"),
    ]
    for item in responses:
        assert find_planted_values(item.raise_for_status().content) == [], item.url
    assert find_row_arrays(export.content, LOANS) == []
    assert len(find_planted_values(client.get(f"{path}/export").content)) == 7

    client.delete(path).raise_for_status()
    assert_success(post_import(client, export.content), 201)
    problem = assert_problem(post_predict(client, card, QUERIES, "explain", sources=True))
    assert (problem["code"], problem["parameter"]) == ("rows_unavailable", "sources")
