import re

import pytest
from playwright.sync_api import expect

from gapfield.core.model.model_file import ModelFile
from tests.api_helpers import assert_success, fit_records, make_patients, to_csv
from tests.console.page_helpers import (
    PHONE_VIEWPORT,
    click_button,
    click_download,
    copy_curl_command,
    download_scored_rows,
    get_displayed_card,
    get_field,
    get_panel,
    get_row,
    has_horizontal_overflow,
    open_model_page,
    press_button,
    run_shell_command,
    submit_dialog,
    tab_to,
    type_into,
    upload_file,
    wait_for_prediction,
)

pytestmark = pytest.mark.slow


def fit_named_model(client, seed, name, **fields):
    return fit_records(client, make_patients(seed), method="fwpd", name=name, **fields)


def force_alias(client, name, card):
    assert_success(client.put(f"/aliases/{name}", json={"model_id": card["id"], "force": True}))


def enter_api_key(page, key):
    page.get_by_label("Key", exact=True).fill(key)
    page.keyboard.press("Enter")


def test_alias_set_force_rollback_and_delete(page, server):
    client = server.client
    old_card, new_card = (
        fit_records(client, make_patients(910)),
        fit_records(client, make_patients(911), ignore=["sex"]),
    )
    dialog = page.get_by_role("dialog")

    def get_alias_model_id():
        return client.get("/aliases/clinic").json().get("model_id")

    def force_move(button_name):
        click_button(dialog, button_name)
        expect(dialog.get_by_role("alert")).to_contain_text("categorical feature 'sex'")
        expect(dialog.get_by_role("alert")).not_to_contain_text("'force'")
        dialog.get_by_label("Force the move").check()
        submit_dialog(page, button_name)

    open_model_page(page, server, old_card["id"])
    get_field(page, "age").fill("50")
    click_button(page, "Set alias")
    dialog.get_by_label("Alias").fill("clinic")
    submit_dialog(page, "Set alias")
    expect(page.get_by_role("link", name="clinic")).to_be_visible()
    expect(get_field(page, "age")).to_have_value("50")

    click_button(page, "Delete")
    click_button(dialog, "Delete")
    expect(dialog.get_by_role("alert")).to_contain_text("in use as 'clinic'")
    page.keyboard.press("Escape")

    page.get_by_role("link", name="Models").click()
    click_button(page, "Move clinic")
    dialog.get_by_label("To the model").select_option(new_card["id"])
    force_move("Move")
    assert get_alias_model_id() == new_card["id"]
    click_button(page, "Roll back clinic")
    force_move("Roll back")
    assert get_alias_model_id() == old_card["id"]
    expect(get_panel(page, "Aliases").locator(f"a[href$='{old_card['id']}']")).to_be_visible()
    click_button(page, "Delete clinic")
    submit_dialog(page, "Delete")
    assert get_alias_model_id() is None


def test_model_export_delete_and_import(page, server):
    card = fit_records(server.client, make_patients(912), name="Größe 1")
    open_model_page(page, server, card["id"])
    click_button(page, "Export")
    download = click_download(page, page.get_by_role("dialog"), "Export")
    assert download.suggested_filename.startswith("Größe-1")
    model_file = download.path().read_bytes()
    click_button(page, "Delete")
    submit_dialog(page, "Delete")
    expect(page.get_by_role("heading", level=1)).to_have_text("Models")
    assert server.client.get(f"/models/{card['id']}").status_code == 404
    upload_file(page, b"not a model")
    expect(page.get_by_role("alert")).to_be_visible()
    upload_file(page, model_file)
    wait_for_prediction(page)
    assert assert_success(server.client.get(f"/models/{card['id']}")) == card


@pytest.mark.parametrize(("method", "contains_rows"), [("auto", False), ("fwpd", True)])
def test_export_with_and_without_rows(page, server, method, contains_rows):
    card = fit_records(server.client, make_patients(917), method=method)
    dialog = page.get_by_role("dialog")
    open_model_page(page, server, card["id"])
    expect(get_panel(page, "Details")).to_contain_text(
        f"Training rows in the model{'Yes' if contains_rows else 'None'}"
    )
    for keys, has_table in [("", True), (" ", False)]:
        press_button(page, "Export")
        type_into(dialog.get_by_label("Include the training table"), keys)
        expect(dialog.get_by_text("holds them either way")).to_have_count(int(contains_rows))
        with page.expect_download() as download:
            press_button(dialog, "Export")
        file = ModelFile.from_bytes(download.value.path().read_bytes())
        assert (file.dataset is not None) == has_table
        expect(dialog).to_have_count(0)


def test_model_list_empty_state_pagination_and_network_error(page, dedicated_server):
    page.goto(f"{dedicated_server.url}/#/models")
    expect(page.get_by_text("No models yet")).to_be_visible()
    cards = [
        fit_records(dedicated_server.client, make_patients(index, row_count=10), method="fwpd")
        for index in range(27)
    ]
    force_alias(dedicated_server.client, "oldest", cards[0])
    page.reload()
    click_button(page, "Move oldest")
    expect(page.get_by_label("To the model").get_by_role("option")).to_have_count(26)
    click_button(page, "Cancel")
    rows = get_panel(page, "All models").get_by_role("rowheader")
    expect(rows).to_have_count(25)
    click_button(page, "Show older models")
    expect(rows).to_have_count(27)
    get_panel(page, "All models").get_by_role("button", name="Rename").last.click()
    page.keyboard.type("Winter\n")
    expect(rows.last).to_contain_text("Winter")
    expect(rows).to_have_count(27)
    type_into(page.get_by_label("Search by name"), "wint")
    expect(rows).to_have_text([re.compile("^Winter")])
    dedicated_server.kill()
    rows.first.get_by_role("link", name="Winter").click()
    expect(page.get_by_role("alert")).to_contain_text("Check that the service is running")


def test_admin_key_prompt_and_sign_out(page, keyed_server):
    page.goto(keyed_server.url)
    enter_api_key(page, "wrong-kéy-鍵")
    expect(page.get_by_role("alert")).to_contain_text("API key is invalid")
    enter_api_key(page, "admin-key")
    upload_file(page, to_csv(make_patients(913)))
    click_button(page, "Fit the model")
    wait_for_prediction(page)
    page.reload()
    click_button(page, "Forget admin key")
    expect(page.get_by_label("Key", exact=True)).to_be_focused()
    assert page.evaluate("sessionStorage.length + localStorage.length") == 0


def test_predict_key_hides_admin_actions(page, keyed_server):
    card = fit_records(keyed_server.client, make_patients(914))
    page.goto(keyed_server.url)
    enter_api_key(page, "predict-key")
    page.locator(f"a[href$='{card['id']}']").click()
    wait_for_prediction(page)
    expect(page.get_by_text("New model")).to_have_count(0)
    expect(page.get_by_role("button", name="Delete")).to_have_count(0)
    command = copy_curl_command(page)
    assert "predict-key" not in command
    assert run_shell_command(command, GAPFIELD_KEY="predict-key")["model_id"] == card["id"]
    scoring_panel = get_panel(page, "Score a file")
    upload_file(scoring_panel, "age\n70\n")
    assert download_scored_rows(page)[0]["label"] == "ill"


def test_default_model_name_and_rename(page, server):
    page.goto(server.url)
    upload_file(page, to_csv(make_patients(915)), "march.csv")
    click_button(page, "Fit the model")
    card = get_displayed_card(page, server.client)
    expect(page.get_by_role("heading", level=1)).to_have_text("march.csv")
    force_alias(server.client, "renamed", card)
    click_button(page, "Rename")
    page.get_by_role("dialog").get_by_label("Name").fill("<b>Spring</b>")
    submit_dialog(page, "Rename")
    expect(page.get_by_role("heading", level=1)).to_have_text("<b>Spring</b>")
    page.get_by_role("link", name="Models").click()
    for title in ("Aliases", "All models"):
        expect(get_panel(page, title).get_by_role("link", name="<b>Spring</b>")).to_be_visible()
    page.set_viewport_size(PHONE_VIEWPORT)
    assert not has_horizontal_overflow(page)


def test_fitting_row_polls_and_stop_keeps_ready_model(page, server):
    card = fit_named_model(server.client, 916, "slow")
    # The card is mocked, since the progress of a real fit is not deterministic.
    fitting_card = card | {"status": "fitting", "progress": 0.4}
    page.route(
        "**/models?*", lambda route: route.fulfill(json={"models": [fitting_card], "next": None})
    )
    page.route(f"**/models/{card['id']}", lambda route: route.fulfill(json=fitting_card))
    page.goto(f"{server.url}/#/models")
    expect(get_panel(page, "All models")).to_contain_text("fitting, 40%")
    click_button(page, "Stop slow")
    page.unroute(f"**/models/{card['id']}")
    expect(get_panel(page, "All models")).to_contain_text("% right")
    click_button(page, "Stop the fit")
    expect(page.get_by_role("alert")).to_contain_text("has ended")
    assert assert_success(server.client.get(f"/models/{card['id']}"))["status"] == "ready"


def test_repeated_rollback_skips_deleted_models(page, server):
    client = server.client
    cards = [fit_named_model(client, 930 + index, f"v{index}") for index in range(4)]
    for card in cards:
        force_alias(client, "staging", card)
    client.delete(f"/models/{cards[1]['id']}").raise_for_status()
    page.goto(f"{server.url}/#/models")
    for expected_names in (["v2", "v0"], ["v0"]):
        click_button(page, "Roll back staging")
        options = page.get_by_label("To the earlier model").get_by_role("option")
        expect(options).to_have_text([re.compile(f"^{name} ") for name in expected_names])
        submit_dialog(page, "Roll back")
        expect(get_row(get_panel(page, "Aliases"), "staging")).to_contain_text(
            f"{expected_names[0]}Predicts"
        )
    expect(page.get_by_role("button", name="Roll back staging")).to_have_count(0)
    assert assert_success(client.get("/aliases/staging"))["model_id"] == cards[0]["id"]


def test_model_page_refreshes_when_alias_moves(page, server):
    client = server.client
    old_card, new_card = (
        fit_named_model(client, 940, "old"),
        fit_named_model(client, 941, "new", ignore=["sex"]),
    )
    force_alias(client, "watched", old_card)
    page.clock.install()
    open_model_page(page, server, "watched")
    get_field(page, "sex").select_option("f")
    force_alias(client, "watched", new_card)
    expect(page.get_by_role("heading", level=1)).to_have_text("new")
    wait_for_prediction(page)
    page.clock.pause_at(page.evaluate("Date.now() / 1000") + 1)  # stops polling
    force_alias(client, "watched", old_card)
    get_field(page, "age").fill("52")
    expect(page.get_by_role("heading", level=1)).to_have_text("old")
    wait_for_prediction(page)
    expect(get_field(page, "age")).to_have_value("52")
    curl_response = run_shell_command(copy_curl_command(page))
    assert (curl_response["model_id"], curl_response["predictions"][0]["observed"]) == (
        old_card["id"],
        2,
    )


def test_threshold_follows_alias_or_is_reported(page, server):
    client = server.client
    cards = [fit_named_model(client, 942 + index, f"v{index}") for index in range(2)]
    cards.append(fit_named_model(client, 944, "v2", target="sex"))
    force_alias(client, "decided", cards[0])
    open_model_page(page, server, "decided")
    tab_to(page.get_by_role("slider", name="Threshold"))
    page.keyboard.press("ArrowLeft")
    decision = f"Decision at {page.locator('.rule b').text_content()}"
    force_alias(client, "decided", cards[1])
    expect(page.get_by_role("heading", level=1)).to_have_text("v1")
    expect(get_panel(page, "Answer")).to_contain_text(decision)
    force_alias(client, "decided", cards[2])
    expect(page.locator("#toast")).to_contain_text("does not apply to this model")


def test_open_dialog_does_not_overwrite_concurrent_move(page, server):
    client, dialog = server.client, page.get_by_role("dialog")
    cards = [fit_named_model(client, 946 + index, f"v{index}") for index in range(3)]
    force_alias(client, "contested", cards[0])
    open_model_page(page, server, cards[2]["id"])
    for name in ("contested", "created"):
        press_button(page, "Set alias")
        type_into(dialog.get_by_label("Alias"), name)
        force_alias(client, name, cards[1])
        page.keyboard.press("Enter")
        expect(dialog.get_by_role("alert")).to_contain_text("has changed since this dialog opened")
        expect(dialog.get_by_label("Force the move")).to_be_hidden()
        assert assert_success(client.get(f"/aliases/{name}"))["model_id"] == cards[1]["id"]
        press_button(dialog, "Cancel")


def test_invalid_alias_name_and_pending_move(page, server):
    card, pending_routes = fit_named_model(server.client, 945, "pending"), []
    open_model_page(page, server, card["id"])
    press_button(page, "Set alias")
    dialog = page.get_by_role("dialog")
    type_into(dialog.get_by_label("Alias"), "a/b\n")
    expect(dialog.get_by_role("alert")).to_contain_text("Invalid alias name 'a/b'")
    page.route(
        "**/aliases/a",
        lambda route: (
            pending_routes.append(route) if route.request.method == "PUT" else route.continue_()
        ),
    )
    page.keyboard.press("Backspace")
    page.keyboard.press("Backspace")
    with page.expect_request(lambda request: request.method == "PUT"):
        page.keyboard.press("Enter")
    page.keyboard.press("Escape")
    expect(dialog.get_by_role("button", name="Cancel")).to_be_disabled()
    pending_routes[0].continue_()
    expect(page.locator("#toast")).to_have_text("a now names pending.")


def test_alias_dialog_compares_models(page, server):
    client = server.client
    better_card, worse_card = (
        fit_named_model(client, 950, "better"),
        fit_named_model(client, 951, "worse", ignore=["age", "chol"]),
    )
    force_alias(client, "compared", better_card)
    open_model_page(page, server, worse_card["id"])
    click_button(page, "Set alias")
    dialog = page.get_by_role("dialog")
    dialog.get_by_label("Alias").fill("compared")
    expect(get_row(dialog, "Name").get_by_role("cell")).to_have_text(["better", "worse"])
    upload_file(dialog, to_csv(make_patients(950)))
    expect(dialog.get_by_role("alert")).to_contain_text("neither model learned from")
    upload_file(dialog, to_csv([{"sex": "f", "outcome": "ill"}, {"sex": "m", "outcome": "well"}]))
    expect(dialog).to_contain_text("This file cannot compare the models. It lacks age, chol,")
    expect(dialog).not_to_contain_text("The move gives")
    test_records = [record | {"sex": None} for record in make_patients(952, row_count=200)]
    upload_file(dialog, to_csv(test_records))
    comparison = assert_success(
        client.post(
            f"/models/{worse_card['id']}/evaluate?against=compared", json={"records": test_records}
        )
    )["comparison"]
    expect(dialog).to_contain_text("The move gives worse answers.")
    expect(dialog).to_contain_text(
        f"interval {comparison['low']:+.3f} to {comparison['high']:+.3f}"
    )
    assert assert_success(client.get("/aliases/compared"))["model_id"] == better_card["id"]
