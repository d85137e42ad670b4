import pytest

from tests.api_helpers import (
    assert_problem,
    assert_success,
    get_warnings_by_code,
    make_patients,
    to_csv,
)
from tests.pumps import PUMPS


def test_preview_needs_no_target(client, pumps):
    preview = assert_success(client.post("/tables/preview", content=PUMPS.read_bytes()))
    columns = {column["name"]: column for column in preview["columns"]}
    assert preview["rows"] == pumps["rows"]
    assert columns["pump_id"]["ignored"] == "identifier"
    assert sorted(columns["condition"]["examples"]) == pumps["classes"]
    for feature in pumps["features"]:
        column = columns[feature["name"]]
        assert column["kind"] == feature["kind"]
        assert round(column["missing_share"], 9) == feature["missing_share"]


def test_preview_shows_invalid_cells(client):
    records = [{"a": [1], "b": None, "c": 2**70}, {"a": {"x": 1}, "c": "old"}]
    a, b, c = assert_success(client.post("/tables/preview", json={"records": records}))["columns"]
    assert (a["distinct"], b["ignored"], c["examples"]) == (2, "all missing", [str(2**70), "old"])


def build_dirty_csv():
    records = [
        item | {"site": "north", "grade": index % 3}
        for index, item in enumerate(make_patients(880))
    ]
    records[0]["outcome"], records[1]["outcome"], records[2]["age"] = "WELL", None, "old"
    for record in records[:6]:
        record["chol"] = -999
    return to_csv(records)


@pytest.mark.parametrize(
    "fields",
    [{}, {"missing_values": "-999"}, {"categorical": "grade", "ignore": "sex"}, {"target": "SEX"}],
)
def test_preview_matches_fit(client, fields):
    fields = {"target": "outcome", "bad_values": "missing"} | fields
    preview = assert_success(
        client.post("/tables/preview", params=fields, content=build_dirty_csv())
    )
    fitted = client.post("/models", params=fields | {"method": "fwpd"}, content=build_dirty_csv())
    card = assert_success(fitted, 201)
    columns = preview["columns"]
    assert (preview["rows"], preview["classes"]) == (card["rows"], card["classes"])
    assert [(c["name"], c["kind"], c["missing_share"]) for c in columns if "kind" in c] == [
        (item["name"], item["kind"], item["missing_share"]) for item in card["features"]
    ]
    ignored = [{"name": c["name"], "reason": c["ignored"]} for c in columns if "ignored" in c]
    assert ignored == card["ignored"]
    assert "bad_values" in get_warnings_by_code(preview)
    assert all(warning in card["warnings"] for warning in preview["warnings"])
    assert "problem" not in preview


@pytest.mark.parametrize(
    "fields",
    [
        {"target": "outcome"},
        {"target": "chol"},
        {"target": "absent"},
        {"target": "sex", "ignore": "x"},
    ],
)
def test_preview_includes_fit_error(client, fields):
    preview = assert_success(
        client.post("/tables/preview", params=fields, content=build_dirty_csv())
    )
    problem = assert_problem(client.post("/models", params=fields, content=build_dirty_csv()))
    assert preview["problem"] == {"errors": []} | {
        name: problem[name] for name in ("detail", "code", "parameter", "errors") if name in problem
    }
    assert len(preview["columns"]) == 6
    assert "bad_values" not in get_warnings_by_code(preview)


def test_records_preview_classifies_columns(client, pumps):
    table = ",PUMP_ID,Vibration,presure,batch,condition\n0,P1,5,6,a,worn\n1,P2,4,5,a,sound\n"
    path = f"/models/{pumps['id']}"
    preview = assert_success(client.post(f"{path}/preview", content=table))
    problem = assert_problem(client.post(f"{path}/predict", content=table))
    assert preview["problem"]["detail"] == problem["detail"]
    assert preview["unknown"] == ["presure", "batch"]
    assert preview["absent"] == ["site", "age_years", "temperature", "pressure", "oil"]
    assert get_warnings_by_code(preview)["misspelt_feature"]["field"] == "pressure"

    fields = {"unknown_fields": "ignore"}
    preview = assert_success(client.post(f"{path}/preview", params=fields, content=table))
    assert "problem" not in preview
    fields["keep"] = preview["keep"]
    first = assert_success(client.post(f"{path}/predict", params=fields, content=table))[
        "predictions"
    ][0]
    assert [*first["kept"].values()] == ["0", "P1", "6", "a", "worn"]


def test_preview_needs_rows_and_header(client):
    for table in (b"", b"a,b\n", b"[]", b"1,2\n3,4\n5,6\n"):
        assert_problem(client.post("/tables/preview", content=table))
    preview = assert_success(client.post("/tables/preview?header=false", content=b"1,2\n3,4\n"))
    assert [column["name"] for column in preview["columns"]] == ["1", "2"]


def test_access_returns_scope(client, keyed_server):
    with keyed_server.create_client("predict-key") as reader:
        scopes = [
            assert_success(item.get("/access")) for item in (client, keyed_server.client, reader)
        ]
    assert scopes == [{"scope": "admin"}, {"scope": "admin"}, {"scope": "predict"}]
