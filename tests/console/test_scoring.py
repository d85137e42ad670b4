import re

import pandas as pd
import pytest
from playwright.sync_api import expect

from tests.api_helpers import assert_success
from tests.console.page_helpers import (
    build_workbook,
    download_scored_rows,
    get_panel,
    get_row,
    open_model_page,
    press_button,
    type_into,
    upload_file,
)
from tests.pumps import NEW_PUMPS, PUMPS

pytestmark = pytest.mark.slow


@pytest.fixture
def scoring_panel(page, server, pumps):
    open_model_page(page, server, pumps["id"])
    return get_panel(page, "Score a file")


def read_new_pumps():
    return pd.read_csv(NEW_PUMPS)


@pytest.mark.parametrize(
    ("build_content", "column"),
    [
        (lambda: NEW_PUMPS.read_text(), "pump_id"),
        (lambda: NEW_PUMPS.read_text().replace("pump_id", "PUMP_ID"), "PUMP_ID"),
        (lambda: NEW_PUMPS.read_text().replace("pump_id", ""), "Unnamed: 0"),
        (
            lambda: build_workbook(
                notes=[{"by": "lab", "on": "Monday"}] * 90, pumps=read_new_pumps()
            ),
            "pump_id",
        ),
    ],
    ids=["as trained", "another case", "unnamed index", "notes first"],
)
def test_scored_file_keeps_id_column(page, scoring_panel, pumps, build_content, column):
    upload_file(scoring_panel, build_content(), "new")
    rows = download_scored_rows(page)
    assert [record[column] for record in rows] == [*read_new_pumps()["pump_id"]]
    assert {record["label"] for record in rows} <= set(pumps["classes"])
    scoring_panel.get_by_label(f"Copy {column} into the result").uncheck()
    assert column not in download_scored_rows(page)[0]


def test_misspelled_feature_is_rejected_or_warned(page, scoring_panel):
    upload_file(scoring_panel, NEW_PUMPS.read_text().replace("pressure", "presure"))
    expect(scoring_panel.get_by_role("alert")).to_contain_text("tick “Accept columns")
    expect(scoring_panel.get_by_role("alert")).not_to_contain_text("unknown_fields")
    expect(scoring_panel.get_by_role("button", name="Score and download")).to_be_disabled()
    scoring_panel.get_by_label("Accept columns that the model does not know").check()
    assert "presure" in download_scored_rows(page)[0]
    expect(scoring_panel.get_by_role("alert")).to_have_count(0)
    expect(scoring_panel).to_contain_text("'presure' looks like a misspelling of 'pressure'")


def test_warnings_name_column_and_clear_with_new_file(page, scoring_panel):
    upload_file(
        scoring_panel, read_new_pumps().drop(columns="oil").replace("north", "west").to_csv()
    )
    expect(scoring_panel).to_contain_text("missing in every record: 'oil'")
    expect(scoring_panel.get_by_role("listitem").filter(has_text="too rare")).to_contain_text(
        "'site'"
    )
    upload_file(scoring_panel, NEW_PUMPS.read_text())
    download_scored_rows(page)
    expect(scoring_panel.get_by_role("listitem")).to_have_count(0)


def test_labelled_file_is_scored_by_subgroup(page, client, scoring_panel, pumps):
    table = pd.read_csv(PUMPS)
    content = table.assign(shift=["day", "night", "night", None] * 100).to_csv(index=False)
    upload_file(scoring_panel, content)
    type_into(scoring_panel.get_by_label("Accept columns"), " ")
    type_into(scoring_panel.get_by_label("Accuracy by"), "shift")
    press_button(scoring_panel, "Check against the labels")
    expect(scoring_panel).to_contain_text("right on 400 labelled records")
    expect(scoring_panel).to_contain_text("Evaluate on new rows")
    expect(scoring_panel.get_by_role("rowheader")).to_have_text(["day", "night", "(missing)"])
    report = assert_success(
        client.post(f"/models/{pumps['id']}/evaluate?by=shift", content=content)
    )
    night = report["subgroups"][1]
    text = " ".join(get_row(scoring_panel, "night").get_by_role("cell").all_text_contents()[:3])
    expected = [200, *(100 * night[name] for name in ("accuracy", "low", "high"))]
    assert [*map(int, re.findall(r"\d+", text))] == pytest.approx(expected, abs=0.51)
    upload_file(scoring_panel, NEW_PUMPS.read_text())
    expect(scoring_panel).to_contain_text("10 rows")
    expect(scoring_panel.get_by_label("Accuracy by")).to_be_hidden()


def test_selected_feature_is_copied(page, scoring_panel):
    upload_file(scoring_panel, "temperature,pressure\n61.5,5\n72.5,4\n")
    type_into(scoring_panel.get_by_text("Copy features too"), "\n")
    expect(scoring_panel.get_by_role("checkbox", name="oil")).to_have_count(0)
    type_into(scoring_panel.get_by_role("checkbox", name="temperature"), " ")
    rows = download_scored_rows(page)
    assert [record["temperature"] for record in rows] == ["61.5", "72.5"]
    assert "pressure" not in rows[0]


def test_stalled_or_failed_drift_does_not_affect_scoring(page, scoring_panel):
    pending_routes = []
    page.route("**/drift", lambda route: pending_routes.append(route), times=1)
    upload_file(scoring_panel, NEW_PUMPS.read_text())
    with page.expect_request("**/drift"):
        rows = download_scored_rows(page)
    assert download_scored_rows(page) == rows
    pending_routes[0].abort()
    expect(scoring_panel).to_contain_text("The file was scored, but the check for drift failed.")
    press_button(scoring_panel, "Try again")
    expect(scoring_panel).to_contain_text("From the training table to this file")


def test_drift_report_after_scoring(page, scoring_panel):
    table = pd.read_csv(PUMPS)
    upload_file(scoring_panel, table.to_csv(index=False))
    download_scored_rows(page)
    expect(scoring_panel).to_contain_text("No drift shows in these 400 records")
    drifted_table = table.assign(temperature=table["temperature"] * 1.8 + 32, oil=None)
    upload_file(scoring_panel, drifted_table.to_csv(index=False))
    expect(scoring_panel).not_to_contain_text("No drift")
    download_scored_rows(page)
    drifted_names = scoring_panel.get_by_text("differ from the training table").locator(".name")
    expect(drifted_names).to_have_count(2)
    assert sorted(drifted_names.all_text_contents()) == ["oil", "temperature"]
    expect(get_row(scoring_panel, "oil")).to_contain_text("30% → 100%")
