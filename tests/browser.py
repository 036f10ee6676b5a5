"""A real Chromium, and what it shows of a report."""

import os
import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest

FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
PATIENCE_MS = 180_000


@contextmanager
def chromium():
    path = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not path:
        pytest.skip("Chromium is not on PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=[*FLAGS, "--no-first-run", "--disable-sync"])
        yield browser
        browser.close()


def new_window(browser, **options):
    window = browser.new_context(viewport={"width": 1150, "height": 800}, **options)
    window.set_default_timeout(PATIENCE_MS)
    return window


def wait_until_drawn(page):
    page.locator("h1").wait_for()
    page.wait_for_load_state()
    for chart in page.locator("[data-figure]").all():
        chart.locator(".main-svg").first.wait_for()


def photograph(page, name):
    """For a person to look at, if SPATIAL_SKEW_SCREENSHOTS names a folder."""
    if folder := os.environ.get("SPATIAL_SKEW_SCREENSHOTS"):
        page.screenshot(path=Path(folder) / f"{name}.png", full_page=True)
