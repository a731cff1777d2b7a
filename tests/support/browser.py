"""Headless Chromium that can reach nothing but loopback."""

import shutil
from contextlib import contextmanager

from playwright.sync_api import sync_playwright


@contextmanager
def browser_page(width=1180, height=800):
    """`page.problems` collects script errors, and `page.fetched` the URLs."""
    chromium = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    assert chromium, "these tests need Chromium: make chromium"
    offline = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--disable-quic", "--no-proxy-server"]
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=chromium, args=offline) as browser:
        page = browser.new_page(viewport={"width": width, "height": height})
        page.problems, page.fetched = [], []
        page.on("pageerror", lambda error: page.problems.append(error.message))
        page.on("request", lambda request: page.fetched.append(request.url))
        yield page
