import numpy as np
import pytest
from playwright.sync_api import expect

from tests.api_helpers import fit_records, request_predictions, to_csv
from tests.console.page_helpers import (
    PHONE_VIEWPORT,
    click_button,
    get_displayed_card,
    get_field,
    get_panel,
    get_row,
    has_horizontal_overflow,
    open_model_page,
    press_button,
    type_into,
    upload_file,
    wait_for_prediction,
)

pytestmark = pytest.mark.slow


def make_tickets(seed):
    rng = np.random.default_rng(seed)
    words = ["export", "login", "invoice", "search", "report", "upload", "mobile", "page"]
    return [
        {
            "summary": f"the {' '.join(rng.choice(words, 4))} is {['slow', 'down'][index % 2]} now",
            "opened": str(np.datetime64("2024-01-01T00:00") + rng.integers(500_000)),
            "plan": str(rng.choice(["free plan", "team plan"])),
            "day": 45_000 + int(rng.integers(300)),
            "outcome": ["normal", "urgent"][index % 2],
        }
        for index in range(120)
    ]


def test_text_and_datetime_fields(page, server):
    card = fit_records(server.client, make_tickets(0), method="fwpd")
    open_model_page(page, server, card["id"])
    for name, label in {"summary": "Text", "opened": "Dates", "plan": "Categories"}.items():
        expect(get_row(get_panel(page, "Features"), name)).to_contain_text(label)
    type_into(get_field(page, "summary"), "login is\ndown")
    type_into(get_field(page, "opened"), "03152024")
    record = {"summary": "login is\ndown", "opened": "2024-03-15"}
    expect(get_panel(page, "Answer")).to_contain_text("2 of 4 fields known")
    expect(get_panel(page, "Call it")).to_contain_text(r'"login is\ndown","opened":"2024-03-15"')
    time_input = get_field(page, "opened: time of day, optional")
    type_into(time_input, "0230P")
    record["opened"] += "T14:30"
    expect(get_panel(page, "Call it")).to_contain_text(record["opened"])

    page.reload()
    wait_for_prediction(page)
    expect(get_field(page, "opened")).to_have_value("2024-03-15")
    expect(time_input).to_have_value("14:30")
    (explanation,) = request_predictions(server.client, card, [record], "explain")["predictions"]
    (terms,) = [item["terms"] for item in explanation["evidence"] if "terms" in item]
    assert terms[0]["term"] == "down"
    expect(page.locator(".term bdi")).to_have_text([item["term"] for item in terms])
    page.set_viewport_size(PHONE_VIEWPORT)
    assert not has_horizontal_overflow(page)
    click_button(page, "Clear all")
    expect(time_input).to_have_value("")
    expect(get_panel(page, "Answer")).to_contain_text("0 of 4 fields known")


def test_fit_with_declared_kinds_and_random_split(page, server):
    page.goto(server.url)
    upload_file(page, to_csv(make_tickets(1)))
    expect(get_row(page, "summary")).to_contain_text("Text (detected)")
    expect(get_row(page, "opened")).to_contain_text("Dates (detected)")
    type_into(page.get_by_label("Method", exact=True), "fwpd")
    type_into(page.get_by_text("Group, time and weight"), "\n")
    type_into(page.get_by_label("Hold rows out"), "At")
    type_into(page.get_by_label("Read plan as"), "Text")
    type_into(page.get_by_label("Read day as"), "Dates")

    press_button(page, "Fit the model")
    card = get_displayed_card(page, server.client)
    assert [feature["kind"] for feature in card["features"]] == ["text", "datetime"] * 2
    fields = {"text": ["plan"], "datetime": ["day"], "split": "rows", "method": "fwpd"}
    assert fit_records(server.client, make_tickets(1), **fields)["id"] == card["id"]
