import gzip
import io
import re

import pandas as pd
import pytest
from playwright.sync_api import expect

from gapfield.core.methods import METHODS
from tests.api_helpers import make_patients, to_csv
from tests.console.page_helpers import (
    build_workbook,
    click_button,
    download_scored_rows,
    get_displayed_card,
    get_field,
    get_panel,
    get_row,
    press_button,
    type_into,
    upload_file,
    wait_for_prediction,
)

pytestmark = pytest.mark.slow


def serialize_table(method):
    file = io.BytesIO()
    getattr(pd.DataFrame(make_patients(900)), method)(file, index=False)
    return file.getvalue()


def test_example_fit_shows_card(page, server):
    request_urls = []
    page.on("request", lambda request: request_urls.append(request.url))
    page.goto(server.url)
    click_button(page, "Try 400 pump inspections")
    validation = get_displayed_card(page, server.client)["validation"]
    curve = get_panel(page, "Accuracy as fields go missing")
    description = curve.get_by_role("img").get_attribute("aria-label")
    accuracies = [int(percent) / 100 for percent in re.findall(r": (\d+)%", description)]
    assert accuracies == pytest.approx(
        [level["accuracy"] for level in validation["levels"]], abs=0.0051
    )
    expect(curve).to_contain_text("Always the commonest class: 50%")
    expect(get_row(get_panel(page, "Features"), "vibration")).to_contain_text("25%")
    expect(get_panel(page, "Details")).to_contain_text("pump_idleft out: identifier")
    assert all(url.startswith(f"{server.url}/") for url in request_urls)


@pytest.mark.parametrize(
    ("name", "build_content"),
    [
        ("table.xlsx", lambda: serialize_table("to_excel")),
        ("table.parquet", lambda: serialize_table("to_parquet")),
        ("table.csv.gz", lambda: gzip.compress(serialize_table("to_csv"))),
    ],
)
def test_file_format_preview_lists_columns(page, server, name, build_content):
    page.goto(server.url)
    upload_file(page, build_content(), name)
    expect(page.get_by_label("Column to predict")).to_have_value("outcome")
    click_button(page, "Fit the model")
    assert get_displayed_card(page, server.client)["classes"] == ["ill", "well"]


def test_dropped_file_fit_uses_form_values(page, server):
    page.goto(server.url)
    data_transfer = page.evaluate_handle(
        "csv => { const d = new DataTransfer(); d.items.add(new File([csv], 'p.csv')); return d }",
        to_csv(make_patients(901)).replace("chol", '"chol, total"'),
    )
    page.locator(".drop-zone").dispatch_event("drop", {"dataTransfer": data_transfer})
    page.get_by_label("Column to predict").select_option("sex")
    page.get_by_label("Read chol, total as").select_option("ignore")
    method = page.get_by_label("Method", exact=True)
    assert set(method.evaluate("select => [...select].map(option => option.value)")) == set(METHODS)
    method.select_option("fwpd")
    page.get_by_text("More options").click()
    page.get_by_label("The method's options").fill('{"k": 3}')
    click_button(page, "Fit the model")
    card = get_displayed_card(page, server.client)
    assert (card["target"], card["method"], card["options"]) == ("sex", "fwpd", {"k": 3})
    assert card["ignored"] == [{"name": "chol, total", "reason": "requested"}]


def test_header_option_none(page, server):
    page.goto(server.url)
    upload_file(page, to_csv(make_patients(902)).partition("\n")[2])
    expect(page.get_by_role("alert")).to_contain_text("no header row")
    expect(page.get_by_role("button", name="Fit the model")).to_be_disabled()
    page.get_by_label("Header").select_option("false")
    click_button(page, "Fit the model")
    card = get_displayed_card(page, server.client)
    assert (card["target"], card["rows"]) == ("4", 60)


def test_fit_progress_and_failure(page, server, pumps):
    # The card is mocked, since the progress of a real fit is not deterministic.
    card = pumps | {"status": "fitting", "progress": 0.25}
    page.route(f"**/models/{pumps['id']}", lambda route: route.fulfill(json=card))
    page.goto(f"{server.url}/#/models/{pumps['id']}")
    expect(get_panel(page, "Fitting")).to_contain_text("25%")
    card["progress"] = 0.75
    expect(page.get_by_role("progressbar")).to_have_attribute("value", "0.75")
    card |= {"status": "failed", "reason": "The service shut down."}
    expect(page.get_by_role("alert")).to_have_text("The service shut down.")


def submit_fwpd_fit(page, client):
    page.get_by_label("Method", exact=True).select_option("fwpd")
    click_button(page, "Fit the model")
    return get_displayed_card(page, client)


def select_columns(page):
    page.get_by_label("Column to predict").select_option("sex")
    page.get_by_label("Read chol as").select_option("ignore")


def expect_selected_columns(page):
    expect(page.get_by_role("progressbar")).to_have_count(0)
    expect(page.get_by_label("Column to predict")).to_have_value("sex")
    expect(page.get_by_label("Read chol as")).to_have_value("ignore")


def test_form_state_persists_after_decimal_mark_change(page, server):
    records = [
        {
            "mass": f"{3 + index % 2}.{index % 7}50",
            "chol": index % 11,
            "sex": "fm"[index % 2],
            "outcome": index % 3,
        }
        for index in range(60)
    ]
    page.goto(server.url)
    upload_file(page, to_csv(records, ";"))
    select_columns(page)
    expect_selected_columns(page)  # a pending preview would add a second alert
    click_button(page, "Fit the model")
    alert = page.get_by_role("alert")
    expect(alert).to_contain_text("Choose the “Decimal mark”")
    expect(alert.first).not_to_contain_text(re.compile("'(decimal|bad_values|ignore)'"))
    page.get_by_label("Decimal mark").select_option(".")
    expect(alert).to_have_count(0)
    expect_selected_columns(page)
    card = submit_fwpd_fit(page, server.client)
    assert (card["target"], card["ignored"]) == ("sex", [{"name": "chol", "reason": "requested"}])
    assert card["features"][0]["high"] < 10


def test_form_state_persists_after_header_change_new_file_and_back(page, server):
    page.goto(server.url)
    upload_file(page, to_csv(make_patients(904)))
    select_columns(page)
    page.get_by_label("Header").select_option("false")
    expect(page.get_by_label("Column to predict")).to_have_value("3")
    expect(page.get_by_label("Read 2 as")).to_have_value("ignore")
    page.get_by_label("Header").select_option("true")
    expect_selected_columns(page)
    upload_file(page, to_csv(make_patients(905, row_count=62)))
    expect(get_panel(page, "How the file is read")).to_contain_text("62 rows")
    expect_selected_columns(page)
    card = submit_fwpd_fit(page, server.client)
    page.go_back()
    expect_selected_columns(page)
    click_button(page, "Fit the model")
    expect(page.locator("#toast")).to_contain_text("This model exists already")
    assert get_displayed_card(page, server.client) == card
    page.get_by_role("link", name="New model").click()
    expect(page.get_by_text("Drop a table here")).to_be_visible()


def test_absent_column_setting_shows_warning(page, server):
    page.goto(server.url)
    upload_file(page, to_csv(make_patients(906)))
    select_columns(page)
    upload_file(page, to_csv(make_patients(906)).replace("sex", "gender"))
    expect(page.get_by_text("This table has no column 'sex'")).to_be_visible()
    expect(page.get_by_label("Column to predict")).to_have_value("")
    expect(page.get_by_label("Read chol as")).to_have_value("ignore")
    click_button(page, "Start over")
    expect(page.get_by_text("Drop a table here")).to_be_visible()


def test_inferred_target_persists_after_file_without_it(page, server):
    table = pd.DataFrame(make_patients(896))
    target = page.get_by_label("Column to predict")
    page.goto(server.url)
    upload_file(page, table.to_csv(index=False))
    expect(target).to_have_value("outcome")
    upload_file(page, table.drop(columns="outcome").to_csv(index=False))
    expect(page.get_by_text("This table has no column 'outcome'")).to_be_visible()
    expect(target).to_have_value("")
    upload_file(page, table.to_csv(index=False))
    expect(target).to_have_value("outcome")


def test_headerless_settings_are_cleared_for_another_file(page, server):
    page.goto(server.url)
    upload_file(page, to_csv(make_patients(895)).partition("\n")[2], "first.csv")
    expect(page.get_by_role("alert")).to_contain_text("no header row")
    type_into(page.get_by_label("Header"), "None")
    type_into(page.get_by_label("Read 2 as"), "Leave")
    expect(page.get_by_label("Read 2 as")).to_have_value("ignore")
    upload_file(page, to_csv(make_patients(894)).partition("\n")[2], "second.csv")
    expect(page.locator("#toast")).to_contain_text("column choices are cleared")
    expect(page.get_by_label("Read 2 as")).to_have_value("")
    expect(page.get_by_label("Column to predict")).to_have_value("4")


def test_preview_matches_fit(page, server):
    records = [record | {"site": "north"} for record in make_patients(903)]
    records[7]["age"] = "old"
    for record in records[:15]:
        record["chol"] = -999
    records[0]["outcome"] = "WELL"
    page.goto(server.url)
    upload_file(page, to_csv(records))
    cell_errors = page.get_by_role("alert").get_by_role("listitem")
    expect(cell_errors).to_have_text(["age: 'old' is not a number (line 9)"])
    expect(page.get_by_role("alert")).to_contain_text("tick “Count unreadable cells as missing”")
    page.get_by_label("Count unreadable cells as missing").check()
    page.get_by_text("More options").click()
    page.get_by_label("Texts that mean missing").fill("-999")
    page.keyboard.press("Tab")
    expect(get_row(page, "chol")).to_contain_text("25%")
    expect(page.get_by_role("alert")).to_have_count(0)
    expect(get_row(page, "age")).to_contain_text("2%")
    expect(get_row(page, "site")).to_contain_text(re.compile("Left out.*constant"))
    expect(get_row(page, "outcome")).to_contain_text("2 classes: ill · well")
    card = submit_fwpd_fit(page, server.client)
    assert (card["classes"], card["ignored"][0]["reason"]) == (["ill", "well"], "constant")
    assert [round(100 * feature["missing_share"]) for feature in card["features"]] == [2, 25, 0]


def test_sheet_selection(page, server):
    codebook = [{"variable": name, "meaning": f"The {name}"} for name in make_patients()[0]]
    workbook = build_workbook(
        codes=codebook, spring=make_patients(907, row_count=40), autumn=make_patients(908)
    )
    page.goto(server.url)
    upload_file(page, workbook, "study.xlsx")
    expect(page.get_by_label("Column to predict")).to_have_value("outcome")
    page.get_by_label("Sheet").select_option("spring")
    card = submit_fwpd_fit(page, server.client)
    assert (card["rows"], card["target"]) == (40, "outcome")


def test_sheet_selection_after_unreadable_sheet(page, server):
    formulas = [record | {"chol": "=1+1"} for record in make_patients(891)]
    workbook = build_workbook(draft=formulas, final=make_patients(892, row_count=40))
    page.goto(server.url)
    upload_file(page, workbook, "study.xlsx")
    expect(page.get_by_role("alert")).to_contain_text("never calculated")
    type_into(page.get_by_label("Sheet"), "2")
    expect(page.get_by_label("Sheet")).to_have_value("final")
    assert submit_fwpd_fit(page, server.client)["rows"] == 40


def test_group_time_and_weight_options(page, server):
    records = [
        record | {"patient": f"p{index // 3}", "day": index // 2, "share": 1 + index % 3}
        for index, record in enumerate(make_patients(909))
    ]
    page.goto(server.url)
    upload_file(page, to_csv(records))
    page.get_by_text("Group, time and weight").click()
    page.get_by_label("Group", exact=True).select_option("patient")
    page.get_by_label("Weight", exact=True).select_option("share")
    page.get_by_label("Name", exact=True).fill("Ward 3")
    card = submit_fwpd_fit(page, server.client)
    assert (card["group"], card["weight"]) == ("patient", "share")
    expect(page.get_by_role("heading", level=1)).to_have_text("Ward 3")
    expect(page.get_by_text("Scored on new subjects: all rows of one patient")).to_be_visible()
    page.go_back()
    page.get_by_label("Group", exact=True).select_option("")
    page.get_by_label("Time", exact=True).select_option("day")
    click_button(page, "Fit the model")
    expect(page.get_by_text("Scored on later rows than it learned from, by day")).to_be_visible()


def test_stalled_or_failed_upload_retry(page, server):
    page.clock.install()
    page.goto(server.url)
    page.route("**/tables/preview", lambda route: None, times=2)
    for seed in (897, 899):  # the second upload aborts the first
        with page.expect_request("**/tables/preview"):
            upload_file(page, to_csv(make_patients(seed)))
    page.clock.fast_forward(10_000)
    click_button(page, "Stop waiting")
    click_button(page, "Try again")
    page.route("**/models?wait=false", lambda route: route.abort(), times=1)
    click_button(page, "Fit the model")
    click_button(page, "Try again")
    wait_for_prediction(page)


def test_finished_upload_does_not_navigate_from_another_page(page, server):
    pending_routes = []
    page.goto(server.url)
    page.route("**/models?wait=false", lambda route: pending_routes.append(route))
    upload_file(page, to_csv(make_patients(893)), "slow.csv")
    with page.expect_request("**/models?wait=false"):
        press_button(page, "Fit the model")
    page.get_by_role("link", name="Models").click()
    expect(page.get_by_role("heading", level=1)).to_have_text("Models")
    pending_routes[0].continue_()
    expect(page.locator("#toast")).to_have_text("slow.csv is now under “Models”.")
    assert page.url.endswith("#/models")


def test_units_multi_select_and_repeated_ids_end_to_end(page, server):
    channel_lists = [
        "Chat;Text",
        "Chat",
        "Mail;Text",
        "Mail",
        "Text",
        "Chat;Mail;Text",
        "Chat;Mail",
    ]
    records = [
        {
            "shop_id": f"S{index % 30}",
            "mass": f"{50 + index % 37}.5 kg",
            "channels": channel_lists[index % 7],
            "outcome": "yes" if index % 30 < 15 else "no",
        }
        for index in range(210)
    ]
    page.goto(server.url)
    upload_file(page, to_csv(records))
    expect(get_row(page, "mass")).to_contain_text("in kg")
    expect(get_row(page, "channels")).to_contain_text("option by option")
    expect(get_row(page, "shop_id")).to_contain_text("ids that repeat")
    submit_fwpd_fit(page, server.client)
    get_field(page, "shop_id").fill("S1")
    expect(get_field(page, "mass")).to_have_attribute("placeholder", "50 to 90 kg")
    get_field(page, "mass").fill("60 kg")
    get_field(page, "channels: Chat").select_option("true")
    expect(get_panel(page, "Answer")).to_contain_text("3 of 5 fields known")
    scoring_panel = get_panel(page, "Score a file")
    upload_file(scoring_panel, to_csv(records[:3]))
    assert [*download_scored_rows(page)[0]][:3] == ["shop_id", "outcome", "label"]
    expect(scoring_panel).not_to_contain_text("missing in every record")


def test_error_names_control_and_clears_on_change(page, server):
    page.goto(server.url)
    upload_file(page, to_csv(make_patients(898)))
    page.get_by_text("Group, time and weight").click()
    page.get_by_text("More options").click()
    alert = page.get_by_role("alert")
    for options, cause in [("{k", "JSON object"), ('{"depth": 1}', "options.depth")]:
        page.get_by_label("The method's options").fill(options)
        expect(alert).to_have_count(0)
        click_button(page, "Fit the model")
        expect(alert).to_contain_text(re.compile(f"{cause}.*“The method's options”"))
    page.get_by_label("Weight", exact=True).select_option("outcome")
    expect(alert).to_have_text("'outcome' cannot have both the roles target and weight.")
