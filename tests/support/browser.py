"""A real browser, kept off the network. Where there is none, its tests skip."""

import contextlib
import shutil

import pytest

FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-domain-reliability",
    "--disable-sync",
    "--no-pings",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND",
]
# Counts the plots that are empty, or reach beyond their edges.
OUTSIDE_THEIR_FRAMES = """svgs => svgs.filter(svg => {
    const frame = svg.getBoundingClientRect(), parts = [...svg.querySelectorAll("path, circle")];
    return !frame.width || !parts.length || parts.map(part => part.getBoundingClientRect()).some(box =>
        box.left < frame.left - 1 || box.right > frame.right + 1
        || box.top < frame.top - 1 || box.bottom > frame.bottom + 1);
}).length"""


@contextlib.contextmanager
def opened(path, **options):
    """Open an HTML file and yield the playwright page. `options` are those of a browser context.

    On leaving, it checks that the page ran without an error or a dialog, and asked for nothing but itself.
    """
    playwright = pytest.importorskip("playwright.sync_api")
    found = filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"]))
    if (program := next(found, None)) is None:
        pytest.skip("there is no chromium on PATH")
    url, problems = path.resolve().as_uri(), []
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=program, args=FLAGS)
        page = browser.new_page(offline=True, permissions=["clipboard-read", "clipboard-write"], **options)
        page.on("pageerror", lambda error: problems.append(f"script error: {error}"))
        page.on("console", lambda said: said.type == "error" and problems.append(f"console: {said.text}"))
        page.on("dialog", lambda dialog: (problems.append(f"dialog: {dialog.message}"), dialog.dismiss()))
        page.on("request", lambda asked: asked.url != url and problems.append(f"request: {asked.url}"))
        try:
            page.goto(url)
            yield page
        finally:
            browser.close()
    assert not problems, problems


def copied(page, button):
    """Click a copy button, and return what reached the clipboard."""
    page.evaluate("document.getElementById('toast').replaceChildren()")
    button.click()
    page.locator("#toast", has_text="Copied").wait_for()
    return page.evaluate("navigator.clipboard.readText()")
