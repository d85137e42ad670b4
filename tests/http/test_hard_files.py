"""End-to-end tests of CSV dialects, encodings and irregular cells."""

import csv
import io
import re

import pytest

from gapfield.core.methods import METHODS
from tests.api_helpers import (
    assert_problem,
    assert_success,
    fit_records,
    get_warnings_by_code,
    make_patients,
    request_predictions,
    to_csv,
)

# Each test fits several models. Reading does not depend on the method, so one covers the fast run.
pytestmark = pytest.mark.parametrize(
    "method",
    [pytest.param(name, marks=() if name == "auto" else pytest.mark.slow) for name in METHODS],
)
ROWS = [row | {"sex": {"f": "féminin", "m": "mâle"}[row["sex"]]} for row in make_patients(800)]
STANDARD_CSV = to_csv(ROWS)


@pytest.fixture
def upload_table(client, method):
    def post_table(content, **fields):
        params = {"target": "outcome", "method": method, **fields}
        return client.post("/models", params=params, content=content)

    return post_table


def get_card(reply):
    return assert_success(reply, 200, 201)


def build_rows_with_column(name, cells):
    return [row | {name: cells[index % len(cells)]} for index, row in enumerate(ROWS)]


def get_feature(card, name):
    return next(feature for feature in card["features"] if feature["name"] == name)


def test_csv_dialects_give_same_model_id(upload_table):
    files = [
        to_csv(ROWS, "\t"),
        to_csv(ROWS, ";").replace(".", ","),
        STANDARD_CSV.replace("\n", "\r\n").encode("utf-8-sig"),
        STANDARD_CSV.encode("utf-16"),
        STANDARD_CSV.encode("cp1252"),
        STANDARD_CSV.replace("\n", "\n\n,,,\n"),
        "Patients of ward 3\n\n" + STANDARD_CSV,
    ]
    expected_id = get_card(upload_table(STANDARD_CSV))["id"]
    assert {get_card(upload_table(file))["id"] for file in files} == {expected_id}


def test_default_missing_markers_apply_until_dropped(client, method, upload_table):
    rows = build_rows_with_column(
        "drug", ["", "NA", " n/a ", "NaN", "NULL", "?", "#N/A", "None", "x", "y"]
    )
    card = get_card(upload_table(to_csv(rows)))
    assert get_feature(card, "drug")["categories"] == ["None", "x", "y"]
    assert "42 cells" in get_warnings_by_code(card)["missing_values"]["message"]
    assert fit_records(client, rows, method=method)["id"] == card["id"]
    for markers in ("x", '{"drug": ["x"]}'):
        card = get_card(upload_table(to_csv(rows), missing_values=markers))
        assert get_feature(card, "drug")["categories"] == ["None", "y"]
        options = {"missing_values": markers, "default_missing_values": "false"}
        card = get_card(upload_table(to_csv(rows), **options))
        categories = get_feature(card, "drug")["categories"]
        assert "NA" in categories
        assert "x" not in categories


def test_words_among_numbers_are_rejected_except_in_short_scale(upload_table):
    rows = [*ROWS[:5], ROWS[5] | {"chol": "~0.5"}, ROWS[6] | {"chol": "n.d."}, *ROWS[7:]]
    errors = assert_problem(upload_table(to_csv(rows)))["errors"]
    assert [(error["row"], error["field"]) for error in errors] == [(5, "chol"), (6, "chol")]
    get_card(upload_table(to_csv(rows), bad_values="missing"))
    card = get_card(upload_table(to_csv(build_rows_with_column("kids", ["1", "2", "3+"]))))
    assert get_feature(card, "kids")["categories"] == ["1", "2", "3+"]


def test_case_variants_of_category_are_merged(upload_table):
    def fit_categories(cells, **fields):
        card = get_card(upload_table(to_csv(build_rows_with_column("c", cells)), **fields))
        return get_feature(card, "c")["categories"]

    assert len(fit_categories(["Male", "male ", "MALE", "female", "other"])) == 3
    assert len(fit_categories(["Male", "male", "female"], categorical="c")) == 3
    assert len(fit_categories(["hAd", "had", "hod"])) == 3
    assert len(fit_categories(["AA", "Aa", "aa"])) == 3
    card = get_card(
        upload_table(to_csv(build_rows_with_column("outcome", ["well", "Ill", "well", "ILL "])))
    )
    assert len(card["classes"]) == 2
    assert get_warnings_by_code(card)["merged_spellings"]["field"] == "outcome"


def test_numeric_dates_are_parsed_unless_ambiguous(upload_table):
    def upload_dates(*cells):
        return upload_table(to_csv(build_rows_with_column("seen", cells)), numeric="seen")

    iso_card = get_card(upload_dates("2024-03-25", "2024-01-02", "2023-12-31"))
    assert get_card(upload_dates("25.03.2024", "02.01.2024", "31.12.2023"))["id"] == iso_card["id"]
    assert get_card(upload_dates("3/25/2024", "1/2/2024", "12/31/2023"))["id"] == iso_card["id"]
    assert (
        "month" in assert_problem(upload_dates("03/04/2024", "01/02/2024", "05/06/2023"))["detail"]
    )


def test_missing_header_requires_header_false(upload_table):
    headerless_csv = STANDARD_CSV.partition("\n")[2]
    assert "header" in assert_problem(upload_table(headerless_csv))["detail"]
    card = get_card(upload_table(headerless_csv, header="false", target="4"))
    assert [feature["name"] for feature in card["features"]] == ["1", "2", "3"]
    assert card["rows"] == 60


def test_duplicate_name_and_ragged_row_are_reported(upload_table):
    assert "'age'" in assert_problem(upload_table(STANDARD_CSV.replace("chol", "age", 1)))["detail"]
    lines = STANDARD_CSV.splitlines()
    lines[8] += ",extra"
    assert assert_problem(upload_table("\n".join(lines)))["errors"][0]["row"] == 7


def test_header_binding_ignores_case_and_spaces(client, upload_table):
    card = get_card(upload_table(STANDARD_CSV))
    reply = client.post(f"/models/{card['id']}/predict", content="Age ,CHOL,Sex\n61,240,\n")
    assert assert_success(reply) == request_predictions(client, card, [{"age": 61, "chol": 240}])


def test_csv_reply_escapes_formulas(client, upload_table):
    card = get_card(upload_table(re.sub(r"\bill\b", "=1+1", STANDARD_CSV)))
    body = {"records": [{"age": 70, "a": "@SUM(A1)", "b": "<script>"}], "keep": ["a", "b"]}
    reply = client.post(f"/models/{card['id']}/predict", json=body, headers={"Accept": "text/csv"})
    (row,) = csv.DictReader(io.StringIO(reply.text))
    assert (row["label"], row["a"], row["b"]) == ("'=1+1", "'@SUM(A1)", "<script>")
    assert reply.headers["x-content-type-options"] == "nosniff"
