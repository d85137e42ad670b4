import re

import numpy as np
import pytest
from playwright.sync_api import expect

from tests.api_helpers import fit_records, get_warnings_by_code, request_predictions
from tests.console.page_helpers import (
    PHONE_VIEWPORT,
    click_button,
    copy_curl_command,
    download_scored_rows,
    get_bar_labels,
    get_field,
    get_panel,
    get_row,
    has_horizontal_overflow,
    open_model_page,
    run_shell_command,
    tab_to,
    type_into,
    upload_file,
    wait_for_prediction,
)

pytestmark = pytest.mark.slow


def expect_prediction(page, client, card, record):
    wait_for_prediction(page)
    (prediction,) = request_predictions(client, card, [record], "explain", coverage=0.9)[
        "predictions"
    ]
    memberships = prediction["memberships"]
    assert get_bar_labels(page, "Answer") == sorted(memberships, key=memberships.get, reverse=True)
    displayed_value = get_panel(page, "Answer").locator(".prediction b").text_content()
    assert abs(float(displayed_value.strip(">%")) - 100 * max(memberships.values())) <= 1
    assert {*page.locator(".chip.class").all_text_contents()} == {
        *map(str, prediction["plausible"])
    }
    evidence = sorted(prediction["evidence"], key=lambda item: -abs(item["log_odds"]))
    assert get_bar_labels(page, "Evidence") == [item["feature"] for item in evidence]
    assert get_bar_labels(page, "Ask next") == [
        item["feature"] for item in prediction["ask_next"][:4]
    ]
    return prediction


def test_prediction_updates_on_input(page, server, pumps):
    open_model_page(page, server, pumps["id"])
    get_field(page, "temperature").press_sequentially("71.5")
    get_field(page, "oil").select_option("dark")
    expect_prediction(page, server.client, pumps, {"temperature": 71.5, "oil": "dark"})
    get_field(page, "temperature").clear()
    expect_prediction(page, server.client, pumps, {"oil": "dark"})
    click_button(page, "Clear all")
    expect_prediction(page, server.client, pumps, {})


def test_novelty_and_likely_values(page, server, pumps):
    open_model_page(page, server, pumps["id"])
    novelty = get_panel(page, "Answer").locator(".novelty")
    expect(novelty).to_be_empty()
    type_into(get_field(page, "temperature"), "65")
    wait_for_prediction(page)
    (explanation,) = request_predictions(
        server.client, pumps, [{"temperature": 65}], "explain", novelty=True
    )["predictions"]
    percent = int(re.search(r"(\d+)%", novelty.text_content())[1])
    assert percent / 100 == pytest.approx(explanation["novelty"], abs=0.0101)
    expect(novelty).not_to_contain_text("Check its values")
    likely = {item["feature"]: item["likely"] for item in explanation["ask_next"]}
    suggestions = get_panel(page, "Ask next").get_by_role("listitem")
    expect(suggestions.filter(has_text="vibration")).to_contain_text(
        "Likely {median:g} (80%: {low:g} to {high:g})".format(**likely["vibration"])
    )
    expect(suggestions.filter(has_text="oil")).to_contain_text(
        f"Likely {next(iter(likely['oil']['categories']))} "
    )
    page.keyboard.type("0")
    expect(novelty).to_contain_text(re.compile("(>99|100)% of training records. Check its values"))


def test_stale_response_is_discarded(page, server, pumps):
    open_model_page(page, server, pumps["id"])
    initial_text = get_panel(page, "Answer").text_content()
    pending_routes = []
    page.route("**/predict", lambda route: pending_routes.append(route))
    for text in ("8", "5", "1"):
        get_field(page, "vibration").fill(text)
    expect(get_panel(page, "Ask next")).not_to_contain_text("vibration")
    (first_route,) = pending_routes
    with page.expect_request("**/predict") as second_request:
        first_route.continue_()
    assert second_request.value.post_data_json["records"] == [{"vibration": 1}]
    assert get_panel(page, "Answer").text_content() == initial_text
    pending_routes[1].continue_()
    expect_prediction(page, server.client, pumps, {"vibration": 1})


def test_invalid_value_marks_field(page, server, pumps):
    open_model_page(page, server, pumps["id"])
    pressure = get_field(page, "pressure")
    pressure.fill("high")
    expect(pressure).to_have_attribute("aria-invalid", "true")
    expect(pressure).to_have_accessible_description("'high' is not a number")
    pressure.fill("5")
    expect_prediction(page, server.client, pumps, {"pressure": 5})
    expect(page.get_by_role("alert")).to_have_count(0)


def test_keyboard_navigation(page, server, pumps):
    def activate_with_keyboard(control):
        tab_to(control, max_presses=30)
        page.keyboard.press("Enter")

    page.goto(server.url)
    activate_with_keyboard(page.get_by_role("button", name="Try 400"))
    wait_for_prediction(page)
    expect(page.get_by_role("heading", level=1)).to_be_focused()
    activate_with_keyboard(get_panel(page, "Ask next").get_by_role("button", name="vibration"))
    page.keyboard.type("7")
    prediction = expect_prediction(page, server.client, pumps, {"vibration": 7})
    expect(get_panel(page, "Answer").get_by_role("status")).to_contain_text(prediction["label"])


def test_names_and_labels_are_escaped_in_page_and_command(page, server):
    names = ["<img src=x>", "__proto__", 'it\'s "$(exit)" `exit` \\ !']
    labels = ["<script>", "constructor"]
    records = [
        {
            names[0]: index % 7 + index % 2,
            names[1]: index % 5,
            names[2]: names[index % 3],
            "outcome": labels[index % 2],
        }
        for index in range(60)
    ]
    card = fit_records(server.client, records)
    page.set_viewport_size(PHONE_VIEWPORT)
    open_model_page(page, server, card["id"])
    record = {names[0]: 7, names[1]: 2, names[2]: names[2]}
    get_field(page, names[0]).fill("7")
    get_field(page, names[1]).fill("2")
    get_field(page, names[2]).select_option(names[2])
    prediction = expect_prediction(page, server.client, card, record)
    expect(page.locator("main :is(img, script)")).to_have_count(0)
    assert not has_horizontal_overflow(page)
    (curl_prediction,) = run_shell_command(copy_curl_command(page))["predictions"]
    assert (curl_prediction["memberships"], curl_prediction["observed"]) == (
        prediction["memberships"],
        3,
    )


def test_large_integer_labels_keep_precision(page, server):
    labels = [2**53 + 1, 2**53 + 3]
    records = [
        {"x": index % 2 * 9 + index % 3, "outcome": labels[index % 2]} for index in range(40)
    ]
    card = fit_records(server.client, records)
    open_model_page(page, server, card["id"])
    get_field(page, "x").fill("1")
    expect_prediction(page, server.client, card, {"x": 1})
    expect(get_panel(page, "Answer").locator(".prediction .name")).to_have_text(str(labels[0]))


def test_form_with_2000_features(page, server):
    rows = np.random.default_rng(0).normal(size=(20, 2000)).round(2).tolist()
    records = [
        {f"f{index}": cell for index, cell in enumerate(values)} | {"outcome": values[0] > 0}
        for values in rows
    ]
    open_model_page(page, server, fit_records(server.client, records, method="fwpd")["id"])
    assert page.locator("main *").count() < 1000
    suggested_name = get_bar_labels(page, "Ask next")[0]
    click_button(get_panel(page, "Ask next"), suggested_name)
    expect(get_field(page, suggested_name)).to_be_focused()
    assert get_panel(page, "Try a record").get_by_role("textbox").count() >= 14
    page.keyboard.type("1")
    page.get_by_label("Search 2,000 fields").fill("f1999")
    get_field(page, "f1999").fill("0")
    expect(get_panel(page, "Answer")).to_contain_text("2 of 2,000 fields known")
    page.reload()
    expect(get_field(page, "f1999")).to_have_value("0")


def test_search_accepts_keys_and_filled_field_stays_visible(page, server):
    rows = np.random.default_rng(1).normal(size=(30, 20)).round(2).tolist()
    records = [
        {f"f{index}": cell for index, cell in enumerate(values)} | {"outcome": values[0] > 0}
        for values in rows
    ]
    open_model_page(page, server, fit_records(server.client, records, method="fwpd")["id"])
    search_input = page.get_by_label("Search 20 fields")
    type_into(search_input, "f19\n")
    page.keyboard.press("Tab")
    expect(get_field(page, "f19")).to_be_focused()
    page.keyboard.type("0.5")
    page.keyboard.press("Shift+Tab")
    page.keyboard.press("ControlOrMeta+a")
    page.keyboard.press("Backspace")
    expect(get_field(page, "f0")).to_be_visible()
    expect(get_field(page, "f19")).to_have_value("0.5")
    expect(get_panel(page, "Answer")).to_contain_text("1 of 20 fields known")


def test_prediction_with_500_classes_is_collapsed(page, server):
    records = [
        {"x": index // 3 + index % 3 / 10, "outcome": f"c{index // 3}"} for index in range(1500)
    ]
    open_model_page(page, server, fit_records(server.client, records, method="fwpd")["id"])
    get_field(page, "x").fill("321.1")
    wait_for_prediction(page)
    names = get_bar_labels(page, "Answer")
    assert (names[0], len(names)) == ("c321", 6)
    expect(page.get_by_role("button", name="494 others")).to_be_visible()
    expect(page.locator(".chip.class").first).to_have_text("c321")


def test_collapsed_lists_expand(page, server):
    rng = np.random.default_rng(0)
    records = [
        {f"f{index}": cell for index, cell in enumerate(rng.normal(size=16).round(2).tolist())}
        | {"outcome": chr(ord("A") + row_index % 26)}
        for row_index in range(260)
    ]
    card = fit_records(server.client, records, method="fwpd")
    open_model_page(page, server, card["id"])
    (prediction,) = request_predictions(server.client, card, [{}], "explain", coverage=0.9)[
        "predictions"
    ]
    page.get_by_role("button", name="20 others").click()
    click_button(get_panel(page, "Answer"), f"and {len(prediction['plausible']) - 6} more")
    click_button(page, "9 weaker fields")
    click_button(get_panel(page, "Ask next"), "and 12 more")
    assert sorted(get_bar_labels(page, "Answer")) == card["classes"]
    expect(page.locator(".chip.class")).to_have_count(len(prediction["plausible"]))
    click_button(get_panel(page, "Ask next"), "f15")
    page.keyboard.type("1")
    expect(get_panel(page, "Answer")).to_contain_text("1 of 16 fields known")
    wait_for_prediction(page)
    expect(get_panel(page, "Try a record").get_by_role("textbox")).to_have_count(15)
    assert (len(get_bar_labels(page, "Answer")), len(get_bar_labels(page, "Evidence"))) == (26, 16)


def test_evidence_marks_missing_fields_for_selected_class(page, server, pumps):
    open_model_page(page, server, pumps["id"])
    get_field(page, "vibration").fill("8")
    evidence = get_panel(page, "Evidence")
    evidence.get_by_label("For").select_option(label="sound")
    wait_for_prediction(page)
    response = request_predictions(
        server.client, pumps, [{"vibration": 8}], "explain", about="sound"
    )
    for item in response["predictions"][0]["evidence"]:
        bar = evidence.get_by_role("listitem").filter(has_text=item["feature"])
        displayed_value = float(
            bar.locator(".bar-value").text_content().replace("\N{MINUS SIGN}", "-")
        )
        assert abs(displayed_value - item["log_odds"]) <= 0.0051
        expect(bar.get_by_text("missing")).to_have_count(int(item["feature"] != "vibration"))


def test_record_persists_after_reload(page, server, pumps):
    open_model_page(page, server, pumps["id"])
    get_field(page, "temperature").fill("71.5")
    get_field(page, "oil").select_option("dark")
    page.reload()
    expect_prediction(page, server.client, pumps, {"temperature": 71.5, "oil": "dark"})
    expect(get_field(page, "oil")).to_have_value("dark")


def test_stalled_or_failed_prediction_retry(page, server, pumps):
    page.clock.install()
    open_model_page(page, server, pumps["id"])
    page.route("**/predict", lambda route: route.abort(), times=1)
    get_field(page, "vibration").fill("2")
    click_button(page, "Try again")
    expect_prediction(page, server.client, pumps, {"vibration": 2})
    page.route("**/predict", lambda route: None, times=1)
    with page.expect_request("**/predict"), page.expect_response("**/explain"):
        get_field(page, "vibration").fill("8")
    page.clock.fast_forward(60_000)
    click_button(get_panel(page, "Answer"), "Try again")
    expect_prediction(page, server.client, pumps, {"vibration": 8})
    expect(page.get_by_role("alert")).to_have_count(0)


def test_warnings_are_in_phone_viewport(page, server):
    records = [
        {"age": 30 + index % 7, "discharged": index % 2 == 0, "outcome": index % 2}
        for index in range(80)
    ]
    card = fit_records(server.client, records, method="fwpd")
    leak_warning = get_warnings_by_code(card)["possible_leak"]
    page.set_viewport_size(PHONE_VIEWPORT)
    open_model_page(page, server, card["id"])
    expect(page.get_by_text(leak_warning["message"][:30])).to_be_in_viewport()
    get_field(page, "age").fill("900")
    expect(get_field(page, "age")).to_have_accessible_description(re.compile("far outside"))
    expect(page.locator(".sticky-header").get_by_text("far outside")).to_be_in_viewport()
    assert not has_horizontal_overflow(page)


def test_ranking_scores_and_threshold_decision(page, server):
    rng = np.random.default_rng(1)
    records = [
        {"debt": round(rng.normal(1.5 * (index % 8 == 0)), 2), "noise": round(rng.normal(), 2)}
        | {"outcome": "good" if index % 8 else "bad"}
        for index in range(400)
    ]
    card = fit_records(server.client, records)
    scores = card["validation"]
    open_model_page(page, server, card["id"])
    expect(page.locator(".statistics")).to_contain_text(f"ROC AUC{scores['roc_auc']:.3f}")
    features = get_panel(page, "Features")
    expect(features.get_by_role("rowheader")).to_have_text(["debt", "noise"])
    expect(get_row(features, "debt")).to_contain_text(f"{card['features'][0]['importance']:.3f}")
    expect(get_row(get_panel(page, "Classes"), "bad").get_by_role("cell").first).to_have_text("50")

    threshold_index = [item["threshold"] for item in scores["thresholds"]].index(0.1)
    page.get_by_role("slider", name="Threshold").fill(str(threshold_index))
    bar_values = get_panel(page, "Threshold").locator(".bar-value").all_text_contents()
    expected = [
        scores["thresholds"][threshold_index][name] for name in ("flagged", "precision", "recall")
    ]
    assert [int(text[:-1]) / 100 for text in bar_values] == pytest.approx(expected, abs=0.0051)
    get_field(page, "debt").fill("1")
    wait_for_prediction(page)
    expect(get_panel(page, "Answer")).to_contain_text("Decision at 10%bad")
    (prediction,) = run_shell_command(copy_curl_command(page))["predictions"]
    assert (prediction["label"], prediction["decision"]) == ("good", "bad")
    upload_file(get_panel(page, "Score a file"), "debt\n1\n-2\n")
    assert [record["decision"] for record in download_scored_rows(page)] == ["bad", "good"]
    click_button(page, "Use no threshold")
    expect(get_panel(page, "Answer")).not_to_contain_text("Decision")
