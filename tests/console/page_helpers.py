"""Locators and user actions for the browser tests."""

import csv
import io
import json
import os
import subprocess

import pandas as pd
from playwright.sync_api import expect

from tests.api_helpers import assert_success

PHONE_VIEWPORT = {"width": 320, "height": 640}


def click_button(scope, name):
    scope.get_by_role("button", name=name, exact=True).click()


def tab_to(control, max_presses=80):
    """Press Tab until `control` has the focus."""
    control.wait_for()
    for _ in range(max_presses):
        if control.evaluate("control => control === document.activeElement"):
            return
        control.page.keyboard.press("Tab")
    raise AssertionError(f"{control} was not focused after {max_presses} Tab presses")


def press_button(scope, name):
    button = scope.get_by_role("button", name=name, exact=True)
    expect(button).to_be_enabled()
    tab_to(button)
    button.page.keyboard.press("Enter")


def type_into(control, text):
    """Reach `control` with Tab and type. In a select, that chooses the option with this prefix."""
    tab_to(control)
    control.page.keyboard.type(text)


def submit_dialog(page, button_name):
    click_button(page.get_by_role("dialog"), button_name)
    expect(page.get_by_role("dialog")).to_have_count(0)


def get_panel(page, title):
    return page.get_by_role("region", name=title, exact=True)


def get_field(page, name):
    return get_panel(page, "Try a record").get_by_label(name, exact=True)


def get_row(scope, name):
    page = getattr(scope, "page", scope)
    return scope.get_by_role("row").filter(has=page.get_by_role("rowheader", name=name, exact=True))


def upload_file(scope, content, name="table.csv"):
    content = content.encode() if isinstance(content, str) else content
    file = {"name": name, "mimeType": "application/octet-stream", "buffer": content}
    scope.locator("input[type=file]").set_input_files(file)


def build_workbook(**sheets):
    file = io.BytesIO()
    with pd.ExcelWriter(file) as writer:
        for name, records in sheets.items():
            pd.DataFrame(records).to_excel(writer, sheet_name=name, index=False)
    return file.getvalue()


def open_model_page(page, server, reference):
    page.goto(f"{server.url}/#/models/{reference}")
    wait_for_prediction(page)


def wait_for_prediction(page):
    expect(get_panel(page, "Answer")).to_contain_text("known")
    expect(page.locator("[aria-busy=true]")).to_have_count(0)


def get_displayed_card(page, client):
    wait_for_prediction(page)
    return assert_success(client.get(page.url.partition("#")[2]))


def get_bar_labels(page, title):
    return get_panel(page, title).locator(".bar-label .name").all_text_contents()


def click_download(page, scope, button_name):
    with page.expect_download() as download:
        click_button(scope, button_name)
    return download.value


def download_scored_rows(page):
    with click_download(page, page, "Score and download").path().open() as file:
        return [*csv.DictReader(file)]


def copy_curl_command(page):
    click_button(page, "Copy as curl")
    expect(page.locator("#toast")).to_have_text("Copied.")
    return page.evaluate("navigator.clipboard.readText()")


def run_shell_command(command, **variables):
    environment = {"PATH": os.environ["PATH"], **variables}
    return json.loads(subprocess.check_output(["sh", "-c", command], env=environment))


def has_horizontal_overflow(page):
    return page.evaluate("document.documentElement.scrollWidth > innerWidth")
