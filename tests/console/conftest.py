"""Chromium fixtures. A script error or a Content-Security-Policy violation fails the test."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.servers import Server

TIMEOUT_MS = 60_000
expect.set_options(timeout=TIMEOUT_MS)


# Module scope: Playwright's event loop must be closed before other tests start their own.
@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium")
    assert chromium, "chromium was not found on the PATH."
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def page(browser):
    context = browser.new_context(
        permissions=["clipboard-read", "clipboard-write"], reduced_motion="reduce"
    )
    context.set_default_timeout(TIMEOUT_MS)
    page = context.new_page()
    errors = []
    page.on("pageerror", errors.append)
    page.on("console", lambda message: message.type == "error" and errors.append(message.text))
    yield page
    context.close()
    assert [error for error in errors if "Failed to load resource" not in str(error)] == []


@pytest.fixture
def dedicated_server(tmp_path):
    """An empty server, for a test that lists all models or kills the process."""
    with Server(tmp_path, lease_seconds=0.1) as server:
        yield server
