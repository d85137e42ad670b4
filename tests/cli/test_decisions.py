"""`novelty`, `prices` and `by` give the same results in every interface."""

import csv
import io
import json
from pathlib import Path

import pandas as pd
import pytest

import gapfield
from tests.api_helpers import assert_problem, assert_success, fit_records, to_csv
from tests.applicants import generate_applicants

RECORDS = generate_applicants(120, 31)
PRICES = [{"features": ["debt"], "price": 0.01}, {"features": ["income", "region"], "price": 0}]


@pytest.fixture(scope="module")
def model_path(client):
    return f"/models/{fit_records(client, generate_applicants(400, 30))['id']}"


@pytest.fixture
def estimator(client, model_path, run_cli):
    Path("m.gapfield").write_bytes(client.get(f"{model_path}/export").content)
    return gapfield.load("m.gapfield")


def test_novelty(client, model_path, estimator, run_cli):
    expected, path = estimator.score_novelty(RECORDS).tolist(), f"{model_path}/predict"
    reply = assert_success(client.post(path, json={"records": RECORDS, "novelty": True}))
    assert [prediction["novelty"] for prediction in reply["predictions"]] == expected
    assert "novelty" not in client.post(path, json={"records": RECORDS}).text
    table = client.post(
        f"{path}?novelty=true", content=to_csv(RECORDS), headers={"Accept": "text/csv"}
    )
    assert [float(row["novelty"]) for row in csv.DictReader(io.StringIO(table.text))] == expected
    Path("q.json").write_text(json.dumps(RECORDS))
    assert run_cli("predict", "m.gapfield", "q.json", "--novelty")[:2] == (0, table.text)
    assert "novelty" not in run_cli("predict", "m.gapfield", "q.json")[1]
    tensor = {"name": "debt", "shape": [2], "datatype": "FP64", "data": [0.3, 0.99]}
    body = {"inputs": [tensor], "parameters": {"novelty": True}, "outputs": [{"name": "novelty"}]}
    [output] = assert_success(client.post(f"/v2{model_path}/infer", json=body))["outputs"]
    assert output["data"] == estimator.score_novelty([{"debt": 0.3}, {"debt": 0.99}]).tolist()


def test_prices(client, model_path, estimator, run_cli):
    records, options = [{"arrears": 0}], {"prices": PRICES, "costs": {"bad": 9}, "novelty": True}
    body = {"records": records, **options}
    [reply] = assert_success(client.post(f"{model_path}/explain", json=body))["predictions"]
    assert reply["ask_next"][-1]["value"] > 0.01
    [explanation] = estimator.explain(records, **options)
    assert (explanation["ask_next"], explanation["novelty"]) == (
        reply["ask_next"],
        reply["novelty"],
    )
    Path("q.json").write_text(json.dumps(records))
    flags = ("--prices", json.dumps(PRICES), "--costs", "bad=9")
    stdout = run_cli("explain", "m.gapfield", "q.json", *flags)[1]
    assert json.loads(stdout)["predictions"][0]["ask_next"] == reply["ask_next"]


@pytest.mark.parametrize(
    "entry",
    [
        {"features": ["debt"], "price": -1},
        {"features": ["dept"], "price": 1},
        {"features": ["outcome"], "price": 1},
        {"features": [], "price": 1},
        {"features": ["debt"]},
        {"features": ["debt"], "price": 1, "cost": 1},
    ],
)
def test_invalid_prices_are_rejected(client, model_path, estimator, entry):
    body = {"records": [{"debt": 0.1}], "prices": [entry]}
    assert "'prices" in assert_problem(client.post(f"{model_path}/explain", json=body))["detail"]
    with pytest.raises(ValueError, match="'prices"):
        estimator.explain(body["records"], prices=[entry])


def test_subgroups(client, model_path, estimator, run_cli):
    frame = pd.DataFrame(RECORDS).assign(day=pd.date_range("2024-01-01", periods=len(RECORDS)))
    frame.to_csv("q.csv", index=False)
    reply = client.post(f"{model_path}/evaluate?by=day", content=Path("q.csv").read_bytes())
    expected = assert_success(reply)["subgroups"]
    assert [(item["value"], item["rows"]) for item in expected[:2]] == [
        ("2024-01", 31),
        ("2024-02", 29),
    ]
    assert estimator.evaluate(frame, by="day")["subgroups"] == expected
    assert estimator.evaluate(frame.drop(columns="day"), by=frame["day"])["subgroups"] == expected
    code, stdout, _ = run_cli("evaluate", "m.gapfield", "q.csv", "--by", "day", "--costs", "bad=9")
    assert (code, "2024-04" in stdout, "flagged" in stdout) == (0, True, True)
    schemas = client.get("/openapi.json").json()["components"]["schemas"]
    assert expected[0].keys() <= schemas["Subgroup"]["properties"].keys()
